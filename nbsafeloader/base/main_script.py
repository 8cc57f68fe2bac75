"""Decide whether a child gets `__main__` by running the script again, or by value as from a cell.

Running it again is what stock spawn does. That is safe only if the script starts every process
inside an `if __name__ == "__main__":` guard. The parent decides, before each start.
"""

from __future__ import annotations

import ast
import functools
import multiprocessing
import sys
import threading
import traceback
from typing import Any

from nbsafeloader.base.objects import origins, source_index
from nbsafeloader.base.this_process import this_process


class UnguardedProcessStart(BaseException):
    """Stops a child that is running the script again, at an unguarded start of a process.

    The parent has not reached that line yet, so it could not know. `namespace` holds what the
    script has defined up to there.
    """

    def __init__(self, namespace: dict[str, Any]) -> None:
        super().__init__(
            "A child process ran the script, which starts processes at its top level. Put that "
            "code under if __name__ == '__main__':"
        )
        self.namespace = namespace


def is_rerun_in_child() -> bool:
    """Return whether a spawned child of this process runs the file of `__main__` again."""
    if this_process.interactive or this_process.main_is_sent:
        return False
    spec = origins.main_globals().get("__spec__")
    is_a_package = spec and spec.name.rpartition(".")[2] == "__main__"  # which spawn never runs
    return not is_a_package and bool(_guarded_lines())


def ends_with_its_guard() -> bool:
    """Return whether children run the script again, and its last statement is its guard.

    No unguarded start can follow then, so multiprocessing itself may run the script in the child.
    """
    return is_rerun_in_child() and _script_tree().body[-1].lineno in _guarded_lines()


def record_process_start() -> None:
    """Check whether the process that is being started comes from outside the script's guard.

    From then on `__main__` is sent by value, since a child that ran the script would start
    processes itself. In a child that is running the script now, raise UnguardedProcessStart.
    """
    if hasattr(multiprocessing.current_process(), "_inheriting"):  # a child that is starting up
        for frame, _ in traceback.walk_stack(None):
            is_top_level = frame.f_code.co_name == "<module>"
            if is_top_level and frame.f_globals.get("__name__") == "__mp_main__":
                raise UnguardedProcessStart(frame.f_globals)
    if not is_rerun_in_child():
        return
    innermost = sys._current_frames().get(threading.main_thread().ident or 0)
    stack = traceback.walk_stack(innermost) if innermost else ()
    in_main = [(frame, line) for frame, line in stack if frame.f_globals is origins.main_globals()]
    if any(frame.f_code.co_name == "<module>" for frame, _ in in_main):
        this_process.main_is_sent = _guarded_lines().isdisjoint(line for _, line in in_main)


def initial_globals() -> dict[str, Any] | None:
    """Return the first globals of a child's blank `__main__`, or None if it runs the script."""
    if is_rerun_in_child():
        return None
    names = () if this_process.interactive else ("__file__", "__package__")
    return {name: value for name in names if (value := origins.main_globals().get(name))}


def _guarded_lines() -> frozenset[int]:
    return _guarded_lines_of(_script_tree())


def _script_tree() -> ast.Module:
    return _parse_file(str(origins.main_globals().get("__file__")))


@functools.cache
def _parse_file(file: str) -> ast.Module:
    return source_index.parse(source_index.text_of(file))


@functools.cache
def _guarded_lines_of(script: ast.Module) -> frozenset[int]:
    """Return the line numbers of every `if` statement that tests `__name__`."""
    return frozenset(
        line
        for node in ast.walk(script)
        if isinstance(node, ast.If)
        and any(getattr(part, "id", None) == "__name__" for part in ast.walk(node.test))
        for line in range(node.lineno, (node.end_lineno or node.lineno) + 1)
    )
