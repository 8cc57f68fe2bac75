"""What is noted about each child. Figures are gathered only when someone looks."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import psutil

from nbsafeloader.base.this_process import this_process
from nbsafeloader.status import frames
from nbsafeloader.status.profile import Profile
from nbsafeloader.status.records import Snapshot, Worker
from nbsafeloader.status.shared_status import BUSY, LOADING, STARTING, Figures, SharedStatus
from nbsafeloader.status.timeline import Timeline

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
    why_cold: str | None = None  # if it had to wait for a new interpreter
    below: Snapshot = field(default_factory=Snapshot)
    started: float = field(default_factory=time.perf_counter)
    ended: float | None = None
    stopped_in_cell: int | None = None
    figures: Figures = field(default_factory=Figures)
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
        self.look()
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

    def look(self) -> None:
        if status := self.status:
            self.figures, self._notes = status.figures(), status.read_notes() or self._notes

    def check_heartbeat(self, call_later: Callable[[Callable[[], None], float], None]) -> None:
        """Now, and then regularly until the child ends.

        Silence is counted in checks and not read from a clock, so a machine's sleep adds nothing.
        """
        if self.status is None:
            return
        self.look()
        sign, figures = self._sign_of_life(), self.figures
        if sign != self._last_sign or figures.state not in BUSY or not figures.heartbeat:
            self._last_sign, self._silent_seconds = sign, 0.0
        elif not self._is_suspended():
            self._silent_seconds += _CHECK_SECONDS
            if self.is_silent:
                self._last_silence = self._in_native_code(), time.perf_counter()
        self._extend_timeline()
        call_later(lambda: self.check_heartbeat(call_later), _CHECK_SECONDS)

    def _extend_timeline(self) -> None:
        now, figures = time.perf_counter(), self.figures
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
    def knows_its_line(self) -> bool:
        is_fresh = time.perf_counter() - float(self._notes.get("seen", 0.0)) < _FRESH_SECONDS
        return is_fresh or self.is_silent

    def position(self) -> Position | None:
        """As of the last look."""
        if self.is_silent:
            return self._in_native_code()
        is_current = self._notes.get("state") == self.figures.state and self._notes["line"]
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
        task = task_of(self.figures.state, self.figures.sample)
        return Position(self._silent_seconds, task, where)

    @property
    def profile(self) -> Profile:
        return Profile.of(self._notes)

    def record(self, loader: str | None, shown_until: float | None = None) -> Worker:
        """A loader's workers end their timelines at the same moment, `shown_until`."""
        self.look()
        figures, stuck_at = self.figures, self._stuck_at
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
        return self.figures.heartbeat, self.figures.since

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
                self._memory_sampled = 0.0 if self.figures.state in STARTING else now


def task_of(state: str, sample: str) -> str:
    """To follow other words."""
    if state == "initializing":
        return " in worker_init_fn"
    if state == "interrupted" and sample:
        return f" on {sample}"
    return f" {state} {sample}" if state in LOADING and sample else ""


def _position(note: dict[str, Any]) -> Position:
    return Position(note["stayed"], task_of(note["state"], note["sample"]), f"at {note['line']}")


def memory_of(process: psutil.Process) -> int:
    """Its share of shared pages where the system tells, else only the pages that are its own."""
    try:
        memory = process.memory_full_info()
    except (psutil.AccessDenied, OSError):
        return int(process.memory_info().rss)
    return int(getattr(memory, "pss", memory.uss))
