"""C code that checks a type never touches a stand-in. The error that it raises counts as a use.

The caller may swallow that error, so it is seen as it is raised. That starts only once a stand-in
for a native object has arrived, since before Python 3.12 it takes a trace function.
"""

from __future__ import annotations

import collections
import dis
import functools
import itertools
import sys
import threading
import traceback
import types
from collections.abc import Iterator
from typing import Any

from nbsafeloader.base.errors import NotShippableError
from nbsafeloader.base.objects import object_graph
from nbsafeloader.base.patches import Patches
from nbsafeloader.pickling import classes, job_state, placeholders
from nbsafeloader.pickling.placeholders import Placeholder

_OTHER_MATTERS = (
    StopIteration,
    LookupError,
    AttributeError,
    ImportError,
    OSError,
    NotShippableError,
)
_ONLY_RUN = (types.GeneratorType, types.CoroutineType, types.AsyncGeneratorType)
_STORES = ("STORE_ATTR", "STORE_SUBSCR")  # as into a ctypes structure or array
_SEARCHED_PARTS = 5000
_TOOL_IDS = (4, 3)  # those that Python has not set aside
_CAUSE = "a library's C code then tried to use it, and raised "


def may_be_passed_to_c(kind: type) -> bool:
    if kind is Placeholder:  # one that is passed on
        return job_state.current().watches_errors
    is_native = any(map(classes.is_native, kind.__mro__[:-1]))
    return is_native and not issubclass(kind, _ONLY_RUN)


def start_watching() -> None:
    """Until the job ends."""
    job = job_state.current()
    if job.is_spawned and not job.watches_errors:
        job.watches_errors = True
        _start(job.rollback)


if sys.version_info >= (3, 12):

    def _start(patches: Patches) -> None:
        monitoring, raised = sys.monitoring, sys.monitoring.events.RAISE
        for tool in [each for each in _TOOL_IDS if monitoring.get_tool(each) is None][:1]:
            monitoring.use_tool_id(tool, "nbsafeloader")
            patches.callback(monitoring.free_tool_id, tool)
            monitoring.register_callback(tool, raised, _on_raise)
            monitoring.set_events(tool, raised)
            patches.callback(monitoring.set_events, tool, 0)

    def _on_raise(_code: types.CodeType, _offset: int, error: BaseException) -> None:
        if (trace := error.__traceback__) and trace.tb_next is None:
            _inspect(error, trace)

else:

    def _start(patches: Patches) -> None:
        if sys.gettrace() is None:  # a debugger or a coverage tool keeps its place
            for install in (sys.settrace, threading.settrace):
                install(_on_call)
                patches.callback(install, None)
            for frame, _ in traceback.walk_stack(None):  # such as a pool worker's loop
                frame.f_trace = _on_call(frame, "call", None)

    def _on_call(frame: types.FrameType, _event: str, _argument: None) -> Any:
        """An error passes through whichever frame catches it, so only those are followed."""
        if getattr(frame.f_code, "co_exceptiontable", True):
            frame.f_trace_lines = False
            return _in_frame
        return None

    def _in_frame(_frame: types.FrameType, event: str, argument: Any) -> Any:
        if event == "exception":
            _inspect(*argument[1:])
        return _in_frame


def _inspect(error: BaseException, trace: types.TracebackType | None) -> None:
    job, text = job_state.current(), error.args[0] if error.args else None
    if isinstance(error, _OTHER_MATTERS) or type(text) is not str or _CAUSE in text:
        return
    if job.report_placeholder_use is None or job.loading.active or trace is None:
        return
    while trace.tb_next:
        trace = trace.tb_next
    if (rejected := _rejected(text, trace)) is not None:
        finding = placeholders.locate_problem(rejected)
        job.report_placeholder_use(finding)
        error.args = (f"{finding}\n\n{_CAUSE}{text}", *error.args[1:])


def _rejected(text: str, trace: types.TracebackType) -> Placeholder | None:
    """A call or a store that fails with no frame of its own fails in C, which may name no type."""
    frame = trace.tb_frame
    hands_over, names = _operation_at(frame.f_code, trace.tb_lasti)
    names_ours = Placeholder.__name__ in text or placeholders.REPR_ENDS in text
    if (names_ours or hands_over) and (named := list(itertools.islice(_named(frame, names), 1))):
        return named[0]
    roots = {**frame.f_locals, **job_state.current().roots} if names_ours else {}
    return next((part for _, part in object_graph.walk(roots) if type(part) is Placeholder), None)


@functools.lru_cache(maxsize=256)
def _operation_at(code: types.CodeType, offset: int) -> tuple[bool, frozenset[str]]:
    """Whether it is a call or a store, and the names and texts in its expression or statement."""
    line_at = {at: line for start, end, line in code.co_lines() for at in range(start, end, 2)}

    def is_inside(step: dis.Instruction, call: dis.Instruction) -> bool:
        inner, outer = (getattr(each, "positions", (None,)) for each in (step, call))
        # Python 3.10 knows only lines, and a store's position leaves out what is stored.
        if None in (*inner, *outer) or call.opname in _STORES:
            return (line_at[step.offset] or sys.maxsize) >= (line_at[call.offset] or 0)
        # Each is a first line, a last line, a first column and a last one.
        return bool(inner[::2] >= outer[::2] and inner[1::2] <= outer[1::2])

    steps = [step for step in dis.get_instructions(code) if step.offset <= offset]
    inside = itertools.takewhile(lambda step: is_inside(step, steps[-1]), steps[::-1])
    # From Python 3.13, one instruction may load two locals.
    given = (step.argval if type(step.argval) is tuple else [step.argval] for step in inside)
    names = frozenset(each for values in given for each in values if type(each) is str)
    return "CALL" in steps[-1].opname or steps[-1].opname in _STORES, names


def _named(frame: types.FrameType, names: frozenset[str]) -> Iterator[Placeholder]:
    """Among those variables, with those attributes and any items."""
    variables = collections.ChainMap(dict(frame.f_locals), frame.f_globals)
    waiting, seen = [variables[name] for name in names if name in variables], set()
    for value in itertools.islice(waiting, _SEARCHED_PARTS):
        if type(value) is Placeholder:
            yield value
        elif id(value) not in seen and type(value) is not types.FunctionType:
            seen.add(id(value))
            held = list(itertools.islice(object_graph.all_parts(value), _SEARCHED_PARTS))
            chosen = [part for (_, key), part in held if type(key) is str and key in names]
            waiting += chosen or (part for (form, _), part in held if form in ("key", "[{}]"))
