"""What a worker or a rank did in each second of the last minute."""

from __future__ import annotations

import math
from collections.abc import Iterator

from nbsafeloader.status.records import Second

SECONDS_SHOWN = 60


class Timeline:
    """One thread adds to it, and any may read it. A second with no entry was spent waiting."""

    def __init__(self, began: float) -> None:
        self.last_active = began
        self._first = int(began)
        self._seconds: dict[int, dict[str, float]] = {}

    def add(self, activity: str, seconds: float, start: float, end: float) -> None:
        """So many of the seconds between `start` and `end` went on `activity`."""
        if seconds <= 0 or end <= start:
            return
        for second, overlap in _overlaps(start, end):
            spent = self._seconds.get(second, {})
            share = spent.get(activity, 0.0) + overlap * seconds / (end - start)
            self._seconds[second] = {**spent, activity: share}
        self.last_active = end
        for old in [each for each in list(self._seconds) if each < end - 2 * SECONDS_SHOWN]:
            self._seconds.pop(old, None)

    def mark_stuck(self, start: float, end: float) -> None:
        """In hindsight: until now it has looked like work."""
        for second, overlap in _overlaps(start, end):
            if overlap > 0.5:
                self._seconds[second] = {"stuck": math.inf}

    def minute_before(self, end: float) -> tuple[Second, ...]:
        """Oldest first. It is shorter if the timeline began less than a minute before."""
        seconds = range(max(int(end) + 1 - SECONDS_SHOWN, self._first), int(end) + 1)
        return tuple(_summary(self._seconds.get(second, {})) for second in seconds)


def _overlaps(start: float, end: float) -> Iterator[tuple[int, float]]:
    for second in range(int(max(start, end - SECONDS_SHOWN)), math.ceil(end)):
        yield second, min(end, second + 1) - max(start, second)


def _summary(spent: dict[str, float]) -> Second:
    activity = max(spent, key=spent.__getitem__, default="waiting")
    return Second(activity, min(sum(spent.values()), 1.0))
