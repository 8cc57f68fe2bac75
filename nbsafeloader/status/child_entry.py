"""What the parent knows of each child: its counters, where it is, its timeline and its profile.

The counters and the stack reports come from the child's `SharedStatus`. CPU and memory use are
measured only when someone asks for a record.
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
_LINES_SHOWN = 3
_LEAST_STACK_SAMPLES, _LEAST_SHARE = 5, 0.05
_STUCK_SECONDS, _STUCK_IF_STOPPED_SECONDS = 5, 1
_SILENT_SECONDS = 1  # a heartbeat this late means that its thread cannot get the GIL
_CHECK_SECONDS = 0.25
_SUSPENDED = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
_FRESH_SECONDS = 0.2  # a stack report of this age still counts as current
_TIMELINE_LAG = 1 + _CHECK_SECONDS
_UNWINDING_SECONDS = 1.5  # allowed for an interrupt to get a child out of where it was stuck
_CPU_SAMPLE_SECONDS = 0.4
_MEMORY_SAMPLE_SECONDS = 5.0  # reading a page table stalls its process for milliseconds
_STARTING = dict.fromkeys(STARTING, "starting")
_SHOWN_STATES = _STARTING | dict.fromkeys(LOADING, "loading") | {"interrupted": "stopped"}
_ACTIVITIES = _STARTING | dict.fromkeys(LOADING, "reading") | {"running": "running"}


@dataclass(eq=False)
class ChildEntry:
    """The parent's measurements of one child, which outlast the child.

    The listener thread checks the heartbeat and calls `end`. Any thread may refresh and read it.
    """

    name: str
    status: SharedStatus | None  # None once the child has ended
    rank: int | None = None
    pid: int = 0
    error: str | None = None
    has_raised: bool = False
    cold_start_reason: str | None = None  # if it had to wait for a new interpreter
    reported_snapshot: StatusSnapshot = field(default_factory=StatusSnapshot)  # by a rank
    started: float = field(default_factory=time.perf_counter)
    ended: float | None = None
    stopped_in_cell: int | None = None
    counters: Counters = field(default_factory=Counters)
    cpu: float | None = None  # percent of one core; None until it has been sampled twice
    memory: int = 0
    timeline: Timeline = field(default_factory=lambda: Timeline(time.perf_counter()))
    # When the timeline was last extended, and each activity's total seconds by then.
    _last_tick: tuple[float, dict[str, float]] | None = None
    # What the child's stack sampler last wrote; see processes/child/stack_sampler.py.
    _stack_report: dict[str, Any] = field(default_factory=dict)
    _stuck_at: str | None = None
    _last_sign_of_life: tuple[float, float] | None = None  # as of the last check
    _silent_seconds: float = 0.0
    # Where the child last held the GIL for long, and when that was last seen.
    _last_silence: tuple[Position, float] | None = None
    _cpu_sample: tuple[float, float] | None = None
    _memory_sampled: float = 0.0

    def end(self, error: str | None, was_stopped: bool = False) -> None:
        """Take the last figures. `was_stopped` means that an interrupt ended the child."""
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
        """Copy the counters and the stack report out of shared memory."""
        if status := self.status:
            counters, report = status.read_counters(), status.read_stack_report()
            self.counters, self._stack_report = counters, report or self._stack_report

    def check_heartbeat(self, call_later: Callable[[Callable[[], None], float], None]) -> None:
        """Check the heartbeat and extend the timeline, regularly until the child ends.

        Silence is counted in checks and not read from a clock, so a machine's sleep adds nothing.
        """
        if self.status is None:
            return
        self.refresh()
        sign, counters = self._sign_of_life(), self.counters
        if sign != self._last_sign_of_life or counters.state not in BUSY or not counters.heartbeat:
            self._last_sign_of_life, self._silent_seconds = sign, 0.0
        elif not self._is_suspended():
            self._silent_seconds += _CHECK_SECONDS
            if self.is_silent:
                self._last_silence = self._in_native_code(), time.perf_counter()
        self._extend_timeline()
        call_later(lambda: self.check_heartbeat(call_later), _CHECK_SECONDS)

    def _extend_timeline(self) -> None:
        now, counters = time.perf_counter(), self.counters
        totals = {
            "starting": sum(counters.seconds[state] for state in STARTING),
            "reading": counters.loading_in_all_epochs,
            "running": counters.seconds["running"],
        }
        if activity := _ACTIVITIES.get(counters.state):
            totals[activity] += now - counters.since
        then, before = self._last_tick or (self.started, {})
        for activity, seconds in totals.items():
            self.timeline.add(activity, seconds - before.get(activity, 0.0), then, now)
        self._last_tick = now, totals
        if (position := self.position()) and position.seconds > _STUCK_SECONDS:
            self.timeline.mark_stuck(now - position.seconds, now)

    @property
    def is_silent(self) -> bool:
        """Whether the child is busy with no heartbeat, because native code holds the GIL."""
        return (
            self._silent_seconds >= _SILENT_SECONDS
            and self._sign_of_life() == self._last_sign_of_life
        )

    @property
    def has_current_position(self) -> bool:
        """Whether the stack report is fresh, or no fresher one can come."""
        is_fresh = time.perf_counter() - float(self._stack_report.get("seen", 0.0)) < _FRESH_SECONDS
        return is_fresh or self.is_silent

    def position(self) -> Position | None:
        """Return where the child was busy at the last refresh, if that is known."""
        if self.is_silent:
            return self._in_native_code()
        is_current = (
            self._stack_report.get("state") == self.counters.state and self._stack_report["line"]
        )
        return _reported_position(self._stack_report) if is_current else None

    def long_sample(self, since: float) -> Position | None:
        """Return the last sample that took over a second, if it began after `since`."""
        long = self._stack_report.get("long")
        is_new = long and long["state"] in LOADING and long["seen"] - long["stayed"] > since
        return _reported_position(long) if long and is_new else None

    def _position_before_stop(self) -> Position | None:
        """Return where the child was before the interrupt, which has probably moved it on."""
        long, seen = self._stack_report.get("long"), self._stack_report.get("seen", 0.0)
        recent = [self._last_silence, (_reported_position(long), long["seen"]) if long else None]
        for position, until in filter(None, recent):
            if seen - until < _UNWINDING_SECONDS:
                return position
        return self.position()

    def _in_native_code(self) -> Position:
        line = self._stack_report.get("last_line")
        where = "in native code that holds the GIL" + f", last seen at {line}" * bool(line)
        task = describe_task(self.counters.state, self.counters.sample)
        return Position(self._silent_seconds, task, where)

    @property
    def profile(self) -> LineProfile:
        report = self._stack_report
        lines = {(place, code): (time, call) for place, code, call, time in report.get("lines", ())}
        return LineProfile(report.get("looks", 0), report.get("seconds", 0.0), lines)

    def record(self, loader: str | None, shown_until: float | None = None) -> Worker:
        """Return the child's record, with the name of its loader if it is a worker.

        The timeline ends at `shown_until`, which is the same moment for all workers of a loader.
        """
        self.refresh()
        counters, stuck_at = self.counters, self._stuck_at
        # The present second is left out while it is still being filled in.
        until = min(shown_until or self.timeline.last_active, time.perf_counter() - _TIMELINE_LAG)
        if self.status:
            self._measure_cpu_and_memory()
            state = _SHOWN_STATES.get(counters.state, counters.state)
            if (position := self.position()) and position.seconds > _STUCK_SECONDS:
                stuck_at = str(position)
        else:
            state = "stopped" if self.was_stopped else "finished"
        loading = sum(counters.seconds[each] for each in LOADING)
        average_cpu = 100 * counters.cpu_seconds / loading if loading else 0.0
        return Worker(
            pid=self.pid,
            name=self.name,
            state="failed" if self.error else state,
            loader=loader,
            rank=self.rank,
            batches=counters.batches,
            rate=counters.batches / max(counters.loading_in_all_epochs, 1e-6),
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

    def _measure_cpu_and_memory(self) -> None:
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


@dataclass(frozen=True)
class Position:
    """Where a busy child is, and for how long it has been there."""

    seconds: float
    task: str  # from describe_task
    where: str  # "at" and a line of code, or "in native code ..."

    def __str__(self) -> str:
        place = f"{self.task} {self.where}".lstrip()
        return frames.name_cells(f"{self.seconds:.0f} s {place}")


class Timeline:
    """What a worker or a rank did in each second of the last minute.

    One thread adds to it, and any may read it. A second with no entry was spent waiting.
    """

    def __init__(self, began: float) -> None:
        self.last_active = began
        self._first = int(began)
        self._seconds: dict[int, dict[str, float]] = {}

    def add(self, activity: str, seconds: float, start: float, end: float) -> None:
        """Record `seconds` of `activity`, spread evenly from `start` to `end`."""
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
        """Relabel a stretch of time as stuck, which until now has looked like work."""
        for second, overlap in _overlaps(start, end):
            if overlap > 0.5:
                self._seconds[second] = {"stuck": math.inf}

    def minute_before(self, end: float) -> tuple[Second, ...]:
        """Return up to 60 seconds, oldest first, and none from before the timeline began."""
        seconds = range(max(int(end) + 1 - SECONDS_SHOWN, self._first), int(end) + 1)
        return tuple(_summarise_second(self._seconds.get(second, {})) for second in seconds)


@dataclass
class LineProfile:
    """The time that workers spent on each line, estimated by sampling their stacks."""

    stack_samples: int = 0
    seconds: float = 0.0
    # By place and code: the seconds, and the library function that took most of them.
    lines: dict[tuple[str, str], tuple[float, str]] = field(default_factory=dict)

    @classmethod
    def total(cls, profiles: Iterable[LineProfile]) -> LineProfile:
        whole = cls()
        for each in profiles:
            whole.stack_samples += each.stack_samples
            whole.seconds += each.seconds
            for line, (seconds, call) in each.lines.items():
                so_far = whole.lines.get(line, (0.0, ""))
                whole.lines[line] = so_far[0] + seconds, max(so_far, (seconds, call))[1]
        return whole

    def hot_lines(self) -> tuple[HotLine, ...]:
        """Return the lines that took most time, or none if there are too few samples."""
        if self.stack_samples < _LEAST_STACK_SAMPLES:
            return ()
        hottest = sorted(self.lines.items(), key=lambda item: item[1], reverse=True)[:_LINES_SHOWN]
        return tuple(
            HotLine(frames.name_cells(place), code, call, seconds / self.seconds)
            for (place, code), (seconds, call) in hottest
            if seconds > _LEAST_SHARE * self.seconds
        )


def describe_task(state: str, sample: str) -> str:
    """Return words such as " reading sample 3", with a leading space, or ""."""
    if state == "initializing":
        return " in worker_init_fn"
    if state == "interrupted" and sample:
        return f" on {sample}"
    return f" {state} {sample}" if state in LOADING and sample else ""


def _reported_position(report: dict[str, Any]) -> Position:
    task = describe_task(report["state"], report["sample"])
    return Position(report["stayed"], task, f"at {report['line']}")


def memory_of(process: psutil.Process) -> int:
    """Return a process's bytes: its own pages, and its share of shared ones if that is known."""
    try:
        memory = process.memory_full_info()
    except (psutil.AccessDenied, OSError):
        return int(process.memory_info().rss)
    return int(getattr(memory, "pss", memory.uss))


def _overlaps(start: float, end: float) -> Iterator[tuple[int, float]]:
    """Yield each whole second from `start` to `end`, and how much of it lies between them."""
    for second in range(int(max(start, end - SECONDS_SHOWN)), math.ceil(end)):
        yield second, min(end, second + 1) - max(start, second)


def _summarise_second(spent: dict[str, float]) -> Second:
    activity = max(spent, key=spent.__getitem__, default="waiting")
    return Second(activity, min(sum(spent.values()), 1.0))
