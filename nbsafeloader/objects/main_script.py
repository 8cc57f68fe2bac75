"""Decide how a child gets `__main__`: by running the script again, or sent as a notebook's is.

Running it again is what stock spawn does. That is safe only if the script keeps every start of a
process inside an `if __name__ == "__main__":` guard.
"""

from __future__ import annotations

import ast
import functools
import linecache
import sys
import threading
import traceback
from typing import Any

from nbsafeloader.base.this_process import this_process
from nbsafeloader.objects import assignments, origins


def runs_again() -> bool:
    """Whether a spawned child of this process runs the file of `__main__`."""
    if this_process.interactive or this_process.main_is_sent:
        return False
    spec = origins.main_globals().get("__spec__")
    is_a_package = spec and spec.name.rpartition(".")[2] == "__main__"  # which spawn never runs
    return not is_a_package and bool(_guarded_lines())


def note_start() -> None:
    """After one start outside the guard, any child that ran the script would start itself."""
    if not runs_again():
        return
    innermost = sys._current_frames().get(threading.main_thread().ident or 0)
    stack = traceback.walk_stack(innermost) if innermost else ()
    own = [(frame, line) for frame, line in stack if frame.f_globals is origins.main_globals()]
    if any(frame.f_code.co_name == "<module>" for frame, _ in own):
        this_process.main_is_sent = _guarded_lines().isdisjoint(line for _, line in own)


def labels() -> dict[str, Any] | None:
    """What a child's blank `__main__` starts with, or None if the child runs the script."""
    if runs_again():
        return None
    names = () if this_process.interactive else ("__file__", "__package__")
    return {name: value for name in names if (value := origins.main_globals().get(name))}


def _guarded_lines() -> frozenset[int]:
    return _guarded_lines_of(str(origins.main_globals().get("__file__")))


@functools.cache
def _guarded_lines_of(file: str) -> frozenset[int]:
    """The lines of each `if` that tests `__name__`."""
    return frozenset(
        line
        for node in ast.walk(assignments.tree_of("".join(linecache.getlines(file))))
        if isinstance(node, ast.If)
        and any(getattr(part, "id", None) == "__name__" for part in ast.walk(node.test))
        for line in range(node.lineno, (node.end_lineno or node.lineno) + 1)
    )
