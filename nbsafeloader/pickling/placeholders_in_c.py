"""Detect, in a child, that C code has rejected a placeholder, and count that as a use.

C code that checks an argument's type calls no method of the placeholder, and just raises. The
caller may swallow that error, so each error is inspected as it is raised. Before Python 3.12 that
takes a trace function, so it starts only once a placeholder for a native object has arrived.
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
from typing import Any

from nbsafeloader.base.errors import NotShippableError
from nbsafeloader.base.objects import object_graph
from nbsafeloader.base.patches import Patches
from nbsafeloader.pickling import classes, job_state, placeholders
from nbsafeloader.pickling.placeholders import Placeholder

_UNRELATED_ERRORS = (
    StopIteration,
    LookupError,
    AttributeError,
    ImportError,
    OSError,
    NotShippableError,
)
# These are native, but are only ever run, which a placeholder notices itself.
_GENERATOR_TYPES = (types.GeneratorType, types.CoroutineType, types.AsyncGeneratorType)
_STORE_OPERATIONS = ("STORE_ATTR", "STORE_SUBSCR")  # as into a ctypes structure or array
_MAX_SEARCHED_OBJECTS = 5000
_FREE_TOOL_IDS = (4, 3)  # the ids of `sys.monitoring` that Python has not reserved
_CAUSE = "a library's C code then tried to use it, and raised "


def may_be_passed_to_c(kind: type) -> bool:
    """Whether a placeholder for this type is a reason for the receiver to `start_watching`."""
    if kind is Placeholder:  # this process received it, and is passing it on
        return job_state.current().watches_errors
    is_native = any(map(classes.is_native, kind.__mro__[:-1]))
    return is_native and not issubclass(kind, _GENERATOR_TYPES)


def start_watching() -> None:
    """Inspect every error that is raised, until the job ends."""
    job = job_state.current()
    if job.is_spawned and not job.watches_errors:
        job.watches_errors = True
        _install_error_hook(job.rollback)


if sys.version_info >= (3, 12):

    def _install_error_hook(patches: Patches) -> None:
        monitoring, raised = sys.monitoring, sys.monitoring.events.RAISE
        for tool in [each for each in _FREE_TOOL_IDS if monitoring.get_tool(each) is None][:1]:
            monitoring.use_tool_id(tool, "nbsafeloader")
            patches.callback(monitoring.free_tool_id, tool)
            monitoring.register_callback(tool, raised, _on_raise)
            monitoring.set_events(tool, raised)
            patches.callback(monitoring.set_events, tool, 0)

    def _on_raise(_code: types.CodeType, _offset: int, error: BaseException) -> None:
        if (trace := error.__traceback__) and trace.tb_next is None:
            _inspect_error(error, trace)

else:

    def _install_error_hook(patches: Patches) -> None:
        if sys.gettrace() is None:  # a debugger or a coverage tool keeps its place
            for install in (sys.settrace, threading.settrace):
                install(_on_call)
                patches.callback(install, None)
            for frame, _ in traceback.walk_stack(None):  # such as a pool worker's loop
                frame.f_trace = _on_call(frame, "call", None)

    def _on_call(frame: types.FrameType, _event: str, _argument: None) -> Any:
        """Trace only frames that can catch an error. Each error passes through its catcher."""
        if getattr(frame.f_code, "co_exceptiontable", True):
            frame.f_trace_lines = False
            return _on_frame_event
        return None

    def _on_frame_event(_frame: types.FrameType, event: str, argument: Any) -> Any:
        if event == "exception":
            _inspect_error(*argument[1:])
        return _on_frame_event


def _inspect_error(error: BaseException, trace: types.TracebackType | None) -> None:
    """If a placeholder caused the error, report the use, and explain it in the error's text."""
    job, text = job_state.current(), error.args[0] if error.args else None
    if isinstance(error, _UNRELATED_ERRORS) or type(text) is not str or _CAUSE in text:
        return
    if job.report_placeholder_use is None or job.loading.active or trace is None:
        return
    while trace.tb_next:
        trace = trace.tb_next
    if (rejected := _find_rejected(text, trace)) is not None:
        located = placeholders.locate_problem(rejected)
        job.report_placeholder_use(located)
        error.args = (f"{located}\n\n{_CAUSE}{text}", *error.args[1:])


def _find_rejected(text: str, trace: types.TracebackType) -> Placeholder | None:
    """Return the placeholder to blame for an error with this text and innermost frame, if any.

    A call or a store that fails with no frame of its own has failed in C. Its text may not name
    a type, so any placeholder in the failing expression is blamed.
    """
    frame = trace.tb_frame
    failed_in_c, names = _operation_at(frame.f_code, trace.tb_lasti)
    is_mentioned = Placeholder.__name__ in text or placeholders.REPR_SUFFIX in text
    if (is_mentioned or failed_in_c) and (found := _find_by_names(frame, names)) is not None:
        return found
    roots = {**frame.f_locals, **job_state.current().roots} if is_mentioned else {}
    return next((part for _, part in object_graph.walk(roots) if type(part) is Placeholder), None)


@functools.lru_cache(maxsize=256)
def _operation_at(code: types.CodeType, offset: int) -> tuple[bool, frozenset[str]]:
    """Return whether an instruction calls or stores, and the names and texts in its expression."""
    line_at = {at: line for start, end, line in code.co_lines() for at in range(start, end, 2)}

    def is_inside(step: dis.Instruction, call: dis.Instruction) -> bool:
        inner, outer = (getattr(each, "positions", (None,)) for each in (step, call))
        # Python 3.10 knows only lines, and a store's position leaves out what is stored.
        if None in (*inner, *outer) or call.opname in _STORE_OPERATIONS:
            return (line_at[step.offset] or sys.maxsize) >= (line_at[call.offset] or 0)
        # A position is a first line, a last line, a first column and a last column.
        return bool(inner[::2] >= outer[::2] and inner[1::2] <= outer[1::2])

    steps = [step for step in dis.get_instructions(code) if step.offset <= offset]
    inside = itertools.takewhile(lambda step: is_inside(step, steps[-1]), steps[::-1])
    # From Python 3.13, one instruction may load two locals.
    operands = (step.argval if type(step.argval) is tuple else [step.argval] for step in inside)
    names = frozenset(each for values in operands for each in values if type(each) is str)
    return "CALL" in steps[-1].opname or steps[-1].opname in _STORE_OPERATIONS, names


def _find_by_names(frame: types.FrameType, names: frozenset[str]) -> Placeholder | None:
    """Search the variables in `names`, following the attributes in `names`, or else any items."""
    variables = collections.ChainMap(dict(frame.f_locals), frame.f_globals)
    waiting, seen = [variables[name] for name in names if name in variables], set()
    for value in itertools.islice(waiting, _MAX_SEARCHED_OBJECTS):
        if type(value) is Placeholder:
            return value
        if id(value) not in seen and type(value) is not types.FunctionType:
            seen.add(id(value))
            parts = list(itertools.islice(object_graph.all_parts(value), _MAX_SEARCHED_OBJECTS))
            named = [part for (_, key), part in parts if type(key) is str and key in names]
            waiting += named or (part for (form, _), part in parts if form in ("key", "[{}]"))
    return None
