"""Whether a rank gets anywhere. It has no batches to count, and may be on one line all the time."""

from __future__ import annotations

import ast
import contextlib
import functools
import linecache
import re

from nbsafeloader.base.system import system
from nbsafeloader.status.frames import Frame

_IDLE_CALL = re.compile(r"[\w.]*\b(sleep|print)\(")
_SAME_STACK_SECONDS = 30


class Stopwatch:
    """How long something has stayed the same."""

    def __init__(self) -> None:
        self._value: object = None
        self._seconds = 0.0

    def add(self, value: object, seconds: float) -> float:
        """Another value starts it again, and so does None."""
        is_same = value is not None and value == self._value
        self._value, self._seconds = value, self._seconds + seconds if is_same else 0.0
        return self._seconds


class RankProgress:
    """Two looks cannot tell one long call from many at the same place, so it takes more signs."""

    def __init__(self, thread: int) -> None:
        self._thread = thread
        self._waiting, self._same_stack = Stopwatch(), Stopwatch()

    def seconds_without(self, line: Frame | None, stack: object, seconds: float) -> float:
        """For how long it has only polled, or used no CPU, or had the very same stack.

        A loop of short calls is found at the same place for some seconds, but hardly for long. A
        call that spins, as a wait for a GPU does, shows in no other way.
        """
        loops = (each for each in _polls(line.file) if line.line in each) if line else iter(())
        sign = next(loops, None) or system.cpu_time_of_thread(self._thread)
        waiting = self._waiting.add(sign, seconds)
        same = self._same_stack.add(stack, seconds)
        return max(waiting, same if same > _SAME_STACK_SECONDS else 0.0)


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
