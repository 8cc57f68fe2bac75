"""Whether a rank gets anywhere. It has no batches to count, and may be on one line all the time."""

from __future__ import annotations

import ast
import contextlib
import ctypes
import functools
import linecache
import re

from nbsafeloader.status.frames import Frame

_IDLE_CALL = re.compile(r"[\w.]*\b(sleep|print)\(")
_UNANSWERED: set[object] = set()  # the main thread empties it as soon as it runs any Python


def of_rank(line: Frame | None) -> object:
    """The same value for as long as it stays in one call into C, or in a loop that only polls."""
    if line and (loop := next((each for each in _polls(line.file) if line.line in each), None)):
        return line.file, loop
    if asked := list(_UNANSWERED):
        return asked[0]
    _UNANSWERED.add(question := object())
    api = ctypes.pythonapi
    if api.Py_AddPendingCall(api.PySet_Clear, ctypes.py_object(_UNANSWERED)):  # its queue is full
        _UNANSWERED.clear()
    return question


@functools.lru_cache(maxsize=32)
def _polls(file: str) -> list[range]:
    """The lines of each `while` loop that only tests, sleeps and prints."""
    with contextlib.suppress(SyntaxError, ValueError):
        return [
            range(loop.lineno, (loop.end_lineno or 0) + 1)
            for loop in ast.walk(ast.parse("".join(linecache.getlines(file))))
            if isinstance(loop, ast.While) and not any(map(_is_work, ast.walk(loop)))
        ]
    return []


def _is_work(node: ast.AST) -> bool:
    if isinstance(node, ast.Expr):
        return not _IDLE_CALL.match(ast.unparse(node))
    return isinstance(node, ast.Store | ast.Del)
