"""What is noted about each child. Figures are gathered only when someone looks."""

from __future__ import annotations

import contextlib
import time
from dataclasses import dataclass, field
from typing import Any

import psutil

from nbsafeloader.base.this_process import this_process
from nbsafeloader.status import frames
from nbsafeloader.status.profile import Profile
from nbsafeloader.status.records import Snapshot, Worker
from nbsafeloader.status.shared_status import LOADING, STARTING, Figures, SharedStatus

_STUCK_SECONDS, _STUCK_IF_STOPPED_SECONDS = 5, 1
_SILENT_SECONDS = 1  # a watch that is this late cannot get the GIL
_FRESH_SECONDS = 0.2
_UNWINDING_SECONDS = 1.5
_CPU_SAMPLE_SECONDS = 0.4
_MEMORY_SAMPLE_SECONDS = 5.0  # reading a page table stalls its process for milliseconds
_SHOWN_STATES = dict.fromkeys(STARTING, "starting") | dict.fromkeys(LOADING, "loading")


@dataclass(frozen=True)
class Position:
    """Where a busy child is."""

    seconds: float
    task: str
    line: str

    def __str__(self) -> str:
        return frames.name_cells(f"{self.seconds:.0f} s{self.task} at {self.line}")


@dataclass(eq=False)
class ChildEntry:
    """One child."""

    name: str
    status: SharedStatus | None
    rank: int | None = None
    pid: int = 0
    error: str | None = None
    why_cold: str | None = None  # if it had to wait for a new interpreter
    below: Snapshot = field(default_factory=Snapshot)
    started: float = field(default_factory=time.perf_counter)
    ended: float | None = None
    stopped_in_cell: int | None = None
    figures: Figures = field(default_factory=Figures)
    cpu: float | None = None  # it takes two looks
    memory: int = 0
    _notes: dict[str, Any] = field(default_factory=dict)  # by `processes.child.watch`
    _stuck_at: str | None = None
    _cpu_sample: tuple[float, float] | None = None
    _memory_sampled: float = 0.0

    def end(self, error: str | None, was_stopped: bool = False) -> None:
        self.look()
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

    @property
    def is_silent(self) -> bool:
        """Whether its own thread has stopped looking, although it is busy."""
        is_busy = self.figures.state in ("initializing", *LOADING, "running")
        return is_busy and time.perf_counter() - self._last_sign() > _SILENT_SECONDS

    @property
    def knows_its_line(self) -> bool:
        if self.is_silent:
            return bool(self.status and self.status.read_log()[0])
        return time.perf_counter() - float(self._notes.get("seen", 0.0)) < _FRESH_SECONDS

    def position(self) -> Position | None:
        """As of the last look."""
        if self.is_silent:
            return self._holding_the_gil(since=self._last_sign())
        is_current = self._notes.get("state") == self.figures.state and self._notes["line"]
        return _position(self._notes, time.perf_counter()) if is_current else None

    def long_sample(self, since: float) -> Position | None:
        """The last one that took over a second."""
        long = self._notes.get("long")
        is_new = long and long["state"] in LOADING and long["since"] > since
        return _position(long, long["seen"]) if long and is_new else None

    def _position_before_stop(self) -> Position | None:
        """The interrupt has probably got it out of there."""
        if self.status and self.status.read_log()[0]:
            return self._holding_the_gil(since=self.status.log_cleared)
        long = None if self.is_silent else self._notes.get("long")
        if long and self._notes["seen"] - long["seen"] < _UNWINDING_SECONDS:
            return _position(long, long["seen"])
        return self.position()

    def _holding_the_gil(self, since: float) -> Position:
        status, task = self.status, task_of(self.figures.state, self.figures.sample)
        line = frames.best_line(frames.in_dump(status.read_log()[0])) if status else None
        where = f"{line} (it holds the GIL)" if line else "a line that holds the GIL"
        return Position(time.perf_counter() - since, task, where)

    @property
    def profile(self) -> Profile:
        return Profile.of(self._notes)

    def record(self, loader: str | None) -> Worker:
        self.look()
        figures, stuck_at = self.figures, self._stuck_at
        busy = max(figures.last_batch - self.started, 1e-3)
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
            rate=figures.batches / busy,
            cpu=average_cpu if self.ended or self.cpu is None else self.cpu,
            memory=self.memory,
            error=self.error,
            stuck_at=stuck_at,
            hot_lines=self.profile.hot_lines(),
        )

    def _last_sign(self) -> float:
        return float(max(self._notes.get("seen", 0.0), self.figures.since))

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


def _position(note: dict[str, Any], until: float) -> Position:
    return Position(until - note["since"], task_of(note["state"], note["sample"]), note["line"])


def memory_of(process: psutil.Process) -> int:
    """Its share of shared pages where the system tells, else only the pages that are its own."""
    try:
        memory = process.memory_full_info()
    except (psutil.AccessDenied, OSError):
        return int(process.memory_info().rss)
    return int(getattr(memory, "pss", memory.uss))
