"""How much output a child may send, and a cell may show."""

from __future__ import annotations

import time

_BURST = 200_000
_PER_SECOND = 4_000
_COST_OF_A_LINE = 40
_NOTICE = (
    "[nbsafeloader: too much output from workers, so some is hidden. Print less, or log to a "
    "file]\n"
)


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
