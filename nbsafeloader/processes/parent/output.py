"""Children's output, on its way into the cell that is running."""

from __future__ import annotations

import contextvars
import sys
import time

_BURST = 200_000
_PER_SECOND = 4_000
_COST_OF_A_LINE = 40
_NOTICE = "[nbsafeloader: too much output from workers, so some of it is left out]\n"


class Allowance:
    """Lets a burst of text through, and after that a trickle."""

    def __init__(self) -> None:
        self._left, self._counted = float(_BURST), time.monotonic()
        self._noticed = False

    def admit(self, text: str) -> str:
        now = time.monotonic()
        self._left = min(self._left + (now - self._counted) * _PER_SECOND, _BURST)
        self._counted = now
        cost = len(text) + _COST_OF_A_LINE * max(text.count("\n"), 1)
        if cost <= self._left:
            self._left -= cost
            self._noticed &= self._left < _BURST / 2
            return text
        if self._noticed:
            return ""
        head = text[: int(len(text) * self._left / cost)]
        self._noticed, self._left = True, 0
        return (head[: head.rfind("\n") + 1] or (head and f"{head}\n")) + _NOTICE


class _Cell:
    def __init__(self) -> None:
        # ipykernel decides by a context variable which cell a write belongs to.
        self.context = contextvars.copy_context()
        self.allowances = {"stdout": Allowance(), "stderr": Allowance()}
        self.unfinished_line_of: dict[str, int] = {}


_cell = _Cell()


def begin_cell() -> None:
    global _cell
    _cell = _Cell()


def show(pid: int, stream: str, text: str) -> None:
    cell = _cell
    if text := cell.allowances[stream].admit(text):
        if cell.unfinished_line_of.pop(stream, pid) != pid and not text.startswith("\r"):
            text = f"\n{text}"
        if not text.endswith("\n"):
            cell.unfinished_line_of[stream] = pid
        cell.context.copy().run(getattr(sys, stream).write, text)


def notify(text: str) -> None:
    show(0, "stderr", f"nbsafeloader: {text}\n")
