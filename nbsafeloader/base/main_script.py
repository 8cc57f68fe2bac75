"""Decide how a child gets `__main__`: by running the script again, or sent as a notebook's is.

Running it again is what stock spawn does. That is safe only if the script keeps every start of a
process inside an `if __name__ == "__main__":` guard.
"""

from __future__ import annotations

import ast
import functools
import linecache
import multiprocessing
import sys
import threading
import traceback
from typing import Any

from nbsafeloader.base.objects import code_analysis, origins
from nbsafeloader.base.this_process import this_process


class UnguardedProcessStart(BaseException):
    """Ends a child's run of the script, at a line that its parent has yet to come to."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        super().__init__(
            "A child process ran the script, which starts processes at its top level. Put that "
            "code under if __name__ == '__main__':"
        )
        self.namespace = namespace


def is_rerun_in_child() -> bool:
    """Whether a spawned child of this process runs the file of `__main__`."""
    if this_process.interactive or this_process.main_is_sent:
        return False
    spec = origins.main_globals().get("__spec__")
    is_a_package = spec and spec.name.rpartition(".")[2] == "__main__"  # which spawn never runs
    return not is_a_package and bool(_guarded_lines())


def ends_with_its_guard() -> bool:
    """If so, multiprocessing itself may run the script, since no start can follow the guard."""
    return is_rerun_in_child() and _tree().body[-1].lineno in _guarded_lines()


def record_process_start() -> None:
    """After one start outside the guard, any child that ran the script would start itself."""
    if hasattr(multiprocessing.current_process(), "_inheriting"):
        for frame, _ in traceback.walk_stack(None):
            if (frame.f_code.co_name, frame.f_globals.get("__name__")) == (
                "<module>",
                "__mp_main__",
            ):
                raise UnguardedProcessStart(frame.f_globals)
    if not is_rerun_in_child():
        return
    innermost = sys._current_frames().get(threading.main_thread().ident or 0)
    stack = traceback.walk_stack(innermost) if innermost else ()
    own = [(frame, line) for frame, line in stack if frame.f_globals is origins.main_globals()]
    if any(frame.f_code.co_name == "<module>" for frame, _ in own):
        this_process.main_is_sent = _guarded_lines().isdisjoint(line for _, line in own)


def initial_globals() -> dict[str, Any] | None:
    """What a child's blank `__main__` starts with, or None if the child runs the script."""
    if is_rerun_in_child():
        return None
    names = () if this_process.interactive else ("__file__", "__package__")
    return {name: value for name in names if (value := origins.main_globals().get(name))}


def _guarded_lines() -> frozenset[int]:
    return _guarded_lines_of(_tree())


def _tree() -> ast.Module:
    return _tree_of(str(origins.main_globals().get("__file__")))


@functools.cache
def _tree_of(file: str) -> ast.Module:
    return code_analysis.parse_source("".join(linecache.getlines(file)))


@functools.cache
def _guarded_lines_of(script: ast.Module) -> frozenset[int]:
    """The lines of each `if` that tests `__name__`."""
    return frozenset(
        line
        for node in ast.walk(script)
        if isinstance(node, ast.If)
        and any(getattr(part, "id", None) == "__name__" for part in ast.walk(node.test))
        for line in range(node.lineno, (node.end_lineno or node.lineno) + 1)
    )
