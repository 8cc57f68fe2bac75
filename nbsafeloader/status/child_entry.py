"""What a worker or a rank did in each second of the last minute.

The lines that workers were seen at, added up.

What is noted about each child. Figures are gathered only when someone looks.
"""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import psutil

from nbsafeloader.base.this_process import this_process
from nbsafeloader.status import frames
from nbsafeloader.status.records import HotLine, Second, StatusSnapshot, Worker
from nbsafeloader.status.shared_status import BUSY, LOADING, STARTING, Counters, SharedStatus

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


LINES_SHOWN = 3
_LEAST_LOOKS, _LEAST_SHARE = 5, 0.05


@dataclass
class LineProfile:
    looks: int = 0
    seconds: float = 0.0
    lines: dict[tuple[str, str], tuple[float, str]] = field(default_factory=dict)

    @classmethod
    def of(cls, notes: dict[str, Any]) -> LineProfile:
        lines = {(place, code): (time, call) for place, code, call, time in notes.get("lines", ())}
        return cls(notes.get("looks", 0), notes.get("seconds", 0.0), lines)

    @classmethod
    def total(cls, profiles: Iterable[LineProfile]) -> LineProfile:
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


_STUCK_SECONDS, _STUCK_IF_STOPPED_SECONDS = 5, 1
_SILENT_SECONDS = 1  # a heartbeat that is this late cannot get the GIL
_CHECK_SECONDS = 0.25
_SUSPENDED = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
_FRESH_SECONDS = 0.2
_TIMELINE_LAG = 1 + _CHECK_SECONDS
_UNWINDING_SECONDS = 1.5
_CPU_SAMPLE_SECONDS = 0.4
_MEMORY_SAMPLE_SECONDS = 5.0  # reading a page table stalls its process for milliseconds
_SHOWN_STATES = dict.fromkeys(STARTING, "starting") | dict.fromkeys(LOADING, "loading")
_ACTIVITIES = _SHOWN_STATES | dict.fromkeys(LOADING, "reading") | {"running": "running"}


@dataclass(frozen=True)
class Position:
    """Where a busy child is."""

    seconds: float
    task: str
    where: str

    def __str__(self) -> str:
        return frames.name_cells(f"{self.seconds:.0f} s{self.task} {self.where}")


@dataclass(eq=False)
class ChildEntry:
    """One child. The listener checks its heartbeat and ends it, and any thread may look."""

    name: str
    status: SharedStatus | None
    rank: int | None = None
    pid: int = 0
    error: str | None = None
    has_raised: bool = False
    cold_start_reason: str | None = None  # if it had to wait for a new interpreter
    reported_snapshot: StatusSnapshot = field(default_factory=StatusSnapshot)
    started: float = field(default_factory=time.perf_counter)
    ended: float | None = None
    stopped_in_cell: int | None = None
    counters: Counters = field(default_factory=Counters)
    cpu: float | None = None  # it takes two looks
    memory: int = 0
    timeline: Timeline = field(default_factory=lambda: Timeline(time.perf_counter()))
    _last_tick: tuple[float, dict[str, float]] | None = None  # with each activity's seconds by then
    _notes: dict[str, Any] = field(default_factory=dict)  # by `processes.child.watch`
    _stuck_at: str | None = None
    _last_sign: tuple[float, float] | None = None  # of life, as of the last check
    _silent_seconds: float = 0.0
    _last_silence: tuple[Position, float] | None = None  # with the time of its last check
    _cpu_sample: tuple[float, float] | None = None
    _memory_sampled: float = 0.0

    def end(self, error: str | None, was_stopped: bool = False) -> None:
        self.refresh()
        if self._last_tick:
            self._extend_timeline()
        if was_stopped:
            position = self._position_before_stop()
            if position and position.seconds > _STUCK_IF_STOPPED_SECONDS:
                self._stuck_at = str(position)
            self.stopped_in_cell = this_process.cell_number
        self.error, self.ended, self.status = error, time.perf_counter(), None

    @property
    def was_stopped(self) -> bool:
        return self.stopped_in_cell is not None

    def refresh(self) -> None:
        if status := self.status:
            self.counters, self._notes = (
                status.read_counters(),
                status.read_stack_report() or self._notes,
            )

    def check_heartbeat(self, call_later: Callable[[Callable[[], None], float], None]) -> None:
        """Now, and then regularly until the child ends.

        Silence is counted in checks and not read from a clock, so a machine's sleep adds nothing.
        """
        if self.status is None:
            return
        self.refresh()
        sign, figures = self._sign_of_life(), self.counters
        if sign != self._last_sign or figures.state not in BUSY or not figures.heartbeat:
            self._last_sign, self._silent_seconds = sign, 0.0
        elif not self._is_suspended():
            self._silent_seconds += _CHECK_SECONDS
            if self.is_silent:
                self._last_silence = self._in_native_code(), time.perf_counter()
        self._extend_timeline()
        call_later(lambda: self.check_heartbeat(call_later), _CHECK_SECONDS)

    def _extend_timeline(self) -> None:
        now, figures = time.perf_counter(), self.counters
        totals = {
            "starting": sum(figures.seconds[state] for state in STARTING),
            "reading": figures.loading_in_all_epochs,
            "running": figures.seconds["running"],
        }
        if activity := _ACTIVITIES.get(figures.state):
            totals[activity] += now - figures.since
        then, before = self._last_tick or (self.started, {})
        for activity, seconds in totals.items():
            self.timeline.add(activity, seconds - before.get(activity, 0.0), then, now)
        self._last_tick = now, totals
        if (position := self.position()) and position.seconds > _STUCK_SECONDS:
            self.timeline.mark_stuck(now - position.seconds, now)

    @property
    def is_silent(self) -> bool:
        """Whether its heartbeat is missing although it is busy: native code holds the GIL."""
        return self._silent_seconds >= _SILENT_SECONDS and self._sign_of_life() == self._last_sign

    @property
    def has_current_position(self) -> bool:
        is_fresh = time.perf_counter() - float(self._notes.get("seen", 0.0)) < _FRESH_SECONDS
        return is_fresh or self.is_silent

    def position(self) -> Position | None:
        """As of the last look."""
        if self.is_silent:
            return self._in_native_code()
        is_current = self._notes.get("state") == self.counters.state and self._notes["line"]
        return _position(self._notes) if is_current else None

    def long_sample(self, since: float) -> Position | None:
        """The last one that took over a second."""
        long = self._notes.get("long")
        is_new = long and long["state"] in LOADING and long["seen"] - long["stayed"] > since
        return _position(long) if long and is_new else None

    def _position_before_stop(self) -> Position | None:
        """The interrupt has probably got it out of there."""
        long, seen = self._notes.get("long"), self._notes.get("seen", 0.0)
        recent = [self._last_silence, (_position(long), long["seen"]) if long else None]
        for position, until in filter(None, recent):
            if seen - until < _UNWINDING_SECONDS:
                return position
        return self.position()

    def _in_native_code(self) -> Position:
        line = self._notes.get("last_line")
        where = "in native code that holds the GIL" + f", last seen at {line}" * bool(line)
        task = describe_task(self.counters.state, self.counters.sample)
        return Position(self._silent_seconds, task, where)

    @property
    def profile(self) -> LineProfile:
        return LineProfile.of(self._notes)

    def record(self, loader: str | None, shown_until: float | None = None) -> Worker:
        """A loader's workers end their timelines at the same moment, `shown_until`."""
        self.refresh()
        figures, stuck_at = self.counters, self._stuck_at
        # The present second is left out while it is still being filled in.
        until = min(shown_until or self.timeline.last_active, time.perf_counter() - _TIMELINE_LAG)
        if self.status:
            self._sample()
            state = _SHOWN_STATES.get(
                figures.state, figures.state.replace("interrupted", "stopped")
            )
            if (position := self.position()) and position.seconds > _STUCK_SECONDS:
                stuck_at = str(position)
        else:
            state = "stopped" if self.was_stopped else "finished"
        loading = sum(figures.seconds[each] for each in LOADING)
        average_cpu = 100 * figures.cpu_seconds / loading if loading else 0.0
        return Worker(
            pid=self.pid,
            name=self.name,
            state="failed" if self.error else state,
            loader=loader,
            rank=self.rank,
            batches=figures.batches,
            rate=figures.batches / max(figures.loading_in_all_epochs, 1e-6),
            cpu=average_cpu if self.ended or self.cpu is None else self.cpu,
            memory=self.memory,
            error=self.error,
            stuck_at=stuck_at,
            hot_lines=self.profile.hot_lines(),
            timeline=self.timeline.minute_before(until),
            has_raised=self.has_raised,
        )

    def _sign_of_life(self) -> tuple[float, float]:
        return self.counters.heartbeat, self.counters.since

    def _is_suspended(self) -> bool:
        try:
            return psutil.Process(self.pid).status() in _SUSPENDED
        except (psutil.Error, OSError):  # it has just ended
            return False

    def _sample(self) -> None:
        now = time.perf_counter()
        with contextlib.suppress(psutil.Error, OSError):  # it has just ended
            process = psutil.Process(self.pid)
            if not self._cpu_sample or now - self._cpu_sample[0] > _CPU_SAMPLE_SECONDS:
                used = sum(process.cpu_times()[:2])
                if self._cpu_sample:
                    self.cpu = 100 * (used - self._cpu_sample[1]) / (now - self._cpu_sample[0])
                self._cpu_sample = now, used
            if now - self._memory_sampled > _MEMORY_SAMPLE_SECONDS:
                self.memory = memory_of(process)
                self._memory_sampled = 0.0 if self.counters.state in STARTING else now


def describe_task(state: str, sample: str) -> str:
    """To follow other words."""
    if state == "initializing":
        return " in worker_init_fn"
    if state == "interrupted" and sample:
        return f" on {sample}"
    return f" {state} {sample}" if state in LOADING and sample else ""


def _position(note: dict[str, Any]) -> Position:
    return Position(
        note["stayed"], describe_task(note["state"], note["sample"]), f"at {note['line']}"
    )


def memory_of(process: psutil.Process) -> int:
    """Its share of shared pages where the system tells, else only the pages that are its own."""
    try:
        memory = process.memory_full_info()
    except (psutil.AccessDenied, OSError):
        return int(process.memory_info().rss)
    return int(getattr(memory, "pss", memory.uss))
