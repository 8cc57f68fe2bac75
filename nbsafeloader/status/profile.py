"""The lines that workers were seen at, added up."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from nbsafeloader.status import frames
from nbsafeloader.status.records import HotLine

LINES_SHOWN = 3
_LEAST_LOOKS, _LEAST_SHARE = 5, 0.05


@dataclass
class Profile:
    looks: int = 0
    seconds: float = 0.0
    lines: dict[tuple[str, str], tuple[float, str]] = field(default_factory=dict)

    @classmethod
    def of(cls, notes: dict[str, Any]) -> Profile:
        lines = {(place, code): (time, call) for place, code, call, time in notes.get("lines", ())}
        return cls(notes.get("looks", 0), notes.get("seconds", 0.0), lines)

    @classmethod
    def total(cls, profiles: Iterable[Profile]) -> Profile:
        whole = cls()
        for each in profiles:
            whole.looks, whole.seconds = whole.looks + each.looks, whole.seconds + each.seconds
            for line, (seconds, call) in each.lines.items():
                so_far = whole.lines.get(line, (0.0, ""))
                whole.lines[line] = so_far[0] + seconds, max(so_far, (seconds, call))[1]
        return whole

    def hot_lines(self) -> tuple[HotLine, ...]:
        if self.looks < _LEAST_LOOKS:
            return ()
        hottest = sorted(self.lines.items(), key=lambda item: item[1], reverse=True)[:LINES_SHOWN]
        return tuple(
            HotLine(frames.name_cells(place), code, call, seconds / self.seconds)
            for (place, code), (seconds, call) in hottest
            if seconds > _LEAST_SHARE * self.seconds
        )
