"""Time one epoch's batches, as the training loop takes them.

What is noted about each loader. Figures are gathered only when someone looks.
"""

from __future__ import annotations

import itertools
import math
import time
from dataclasses import dataclass, field
from time import perf_counter, process_time, thread_time
from typing import NamedTuple

import psutil

from nbsafeloader.base.system import system
from nbsafeloader.base.this_process import this_process
from nbsafeloader.status import frames
from nbsafeloader.status.child_entry import ChildEntry, LineProfile, Timeline
from nbsafeloader.status.records import Latecomer, LoaderRecord, Timing
from nbsafeloader.status.shared_status import LOADING

_MOST_MARKS, _LEAST_MARK_SECONDS = 128, 0.001
_IDLE_READ_EVERY = 0.25


@dataclass(slots=True)
class EpochTimer:
    """Only the thread that iterates writes to it. Sums begin after the first batch.

    A batch may take only microseconds, so most cost two looks at the clock. Dearer clocks are read
    at *marks*: about once a batch or a millisecond at first, and more rarely as the epoch goes on.
    """

    has_workers: bool = True
    done: int = 0
    last_refused: float = 0.0  # when the loop last got no batch: at the end, or by an error
    waiting_since: float | None = None
    first_asked: float = 0.0
    first_batch: float = 0.0
    last_batch: float = 0.0
    waited: float = 0.0
    longest_wait: float = 0.0
    blocked: float = 0.0  # the part of `waited` in which no worker had a batch ready
    unanswered: float = 0.0  # waits that ended in an error or an interrupt
    last_unanswered: float = 0.0
    cpu_for_each_batch: float = 0.0  # of this whole process
    _next_mark: int = 0
    _batches_between_marks: int = 1
    _waited_at_marks: list[float] = field(default_factory=list)
    _first_cpu: float = 0.0
    _thread_cpu_when_asked: float = 0.0
    _cpu_in_marked_waits: float = 0.0
    _marked_waits: float = 0.0
    _idle: list[tuple[float, float]] = field(default_factory=list)  # the first and latest reading

    def begin_wait(self) -> None:
        if self.done == self._next_mark:
            self._thread_cpu_when_asked = thread_time()
        self.waiting_since = perf_counter()

    def count_batch(self) -> None:
        self.last_batch = now = perf_counter()
        asked, self.waiting_since = self.waiting_since or now, None
        self.waited += (wait := now - asked)
        if wait > self.longest_wait:
            self.longest_wait = wait
        if self.done == self._next_mark:
            self._mark(asked, now)
        self.done += 1

    def count_no_batch(self, is_the_end: bool) -> None:
        self.last_refused = perf_counter()
        if self.done and not is_the_end:
            self.last_unanswered = self.last_refused
            self.unanswered += self.present_wait
        self.waiting_since = None

    def _mark(self, asked: float, now: float) -> None:
        marks = self._waited_at_marks
        if not self.done:
            self.first_asked, self.first_batch, self._first_cpu = asked, now, process_time()
            self.waited = self.blocked = self.longest_wait = 0.0
            if not self.has_workers:  # so the first batch shows how quick they are
                self._batches_between_marks = math.ceil(_LEAST_MARK_SECONDS / (now - asked + 1e-5))
        else:
            self._cpu_in_marked_waits += thread_time() - self._thread_cpu_when_asked
            self._marked_waits += now - asked
            self.cpu_for_each_batch = (process_time() - self._first_cpu) / self.done
            if now - (self._idle[-1][0] if self._idle else self.first_batch) > _IDLE_READ_EVERY:
                self._idle[1:] = [(now, psutil.cpu_times().idle)]
        marks.append(self.waited)
        if len(marks) > _MOST_MARKS:
            del marks[1::2]
            self._batches_between_marks *= 2
        self._next_mark += self._batches_between_marks

    @property
    def waits(self) -> tuple[float, ...]:
        pairs = itertools.pairwise(self._waited_at_marks.copy())
        return tuple((after - before) / self._batches_between_marks for before, after in pairs)

    @property
    def cpu_share_of_waits(self) -> float:
        """With num_workers=0, how much of loading is computing."""
        waits = self._marked_waits
        return min(self._cpu_in_marked_waits / waits, 1.0) if waits else 1.0

    @property
    def idle_cores(self) -> float | None:
        if len(readings := self._idle.copy()) < 2:
            return None
        (start, before), (end, after) = readings
        return (after - before) / (end - start)

    @property
    def present_wait(self) -> float:
        return 0.0 if (since := self.waiting_since) is None else perf_counter() - since

    @property
    def until(self) -> float:
        """When the loop last waited."""
        is_waiting = self.waiting_since is not None
        return perf_counter() if is_waiting else max(self.last_batch, self.last_unanswered)

    @property
    def waiting_share(self) -> float | None:
        if self.done < 2 or (seconds := self.until - self.first_batch) <= 0:
            return None
        return min((self.waited + self.unanswered + self.present_wait) / seconds, 1.0)


_COLD_SECONDS = 0.5
_LATE_SECONDS = 0.3
_MEASURING_SECONDS = 1  # before that, an epoch's figures still swing
_PAUSE_SECONDS, _PAUSE_BATCHES = 2, 3  # a loop that asks for nothing for longer has been left
_START_PARTS = {
    "starting": "starting a process",
    "unpacking": "imports and unpickling",
    "initializing": "worker_init_fn",
}


class _Pace(NamedTuple):
    """The figures of one epoch that a verdict rests on."""

    waiting_share: float | None = None
    timing: Timing | None = None
    start_seconds: float = 0.0  # 0 in a cell's first epoch, whose start is often slow only once
    flowing_seconds: float = 0.0
    start_parts: tuple[tuple[str, float], ...] = ()


@dataclass(frozen=True)
class FallbackReason:
    """Why a loader loads as with num_workers=0, and how to tell that this still holds."""

    cause: str
    used_type: tuple[str, str]  # the module and name of the type that a worker used
    signature: object


@dataclass(eq=False)
class LoaderEntry:
    """One DataLoader, over all its epochs. Only its latest workers are kept."""

    name: str
    workers: list[ChildEntry] = field(default_factory=list)
    epoch: int = 0
    total: int | None = None
    batch_size: int | None = None
    num_workers: int = 0
    prefetch_factor: int = 2
    is_iterable: bool = False
    is_persistent: bool = False
    is_starting: bool = False
    is_internal: bool = False  # as compare's is. It neither shows in the panel nor falls back.
    sent_bytes: int | None = None
    largest_part: tuple[int, str | None] = (0, None)  # with the size at which it was looked for
    began: float = 0.0
    workers_ready_at: float = 0.0  # when the workers had their first tasks
    cell_ended: float = 0.0  # a loop that was left in mid-epoch tells nobody
    pickling_seconds: dict[str, float] = field(default_factory=dict)
    timer: EpochTimer = field(default_factory=EpochTimer)
    fallback: FallbackReason | None = None
    _cell: str = ""
    _cell_number: int | None = None
    _earlier_profile: LineProfile = field(default_factory=LineProfile)
    _earlier_pace: _Pace | None = None
    _timelines: dict[int, Timeline] = field(default_factory=dict)  # by the worker's number
    _first_in_cell: float = 0.0
    _epochs_before_cell: int = 0

    def prepare_epoch(self) -> None:
        """Short epochs add up to one picture. Another cell may have changed the code."""
        now = time.perf_counter()
        if self._cell_number != this_process.cell_number:
            self._cell, self._cell_number = frames.running_cell(), this_process.cell_number
            self._earlier_profile, self._earlier_pace = LineProfile(), None
            self._first_in_cell, self._epochs_before_cell = now, self.epoch
        elif this_process.has_panel and self.timer.done > 1:
            for worker in self.workers:
                worker.refresh()
            self._earlier_pace = self._pace()
        self.began = now

    def replace_workers(self) -> None:
        if any(worker.started > self._first_in_cell for worker in self.workers):
            self._earlier_profile = self._profile()
        self.workers, self.sent_bytes, self.pickling_seconds = [], None, {}

    def add_worker(self, worker: ChildEntry) -> None:
        """It continues the timeline of the last epoch's worker with its number."""
        worker.timeline = self._timelines.setdefault(len(self.workers), worker.timeline)
        self.workers.append(worker)

    def begin_epoch(self, total: int | None) -> None:
        if self.timer.done or not self.epoch:  # tqdm.auto makes an iterator that it never reads
            self.epoch += 1
        self.total, self.timer = total, EpochTimer(has_workers=bool(self.num_workers))
        for worker in self.workers:
            if worker.started < self.began and not worker.ended:
                worker.error = None  # a persistent worker outlives an exception

    @property
    def is_running(self) -> bool:
        flow = self.timer
        if self.is_starting or flow.waiting_since is not None:
            return True
        has_lost_its_workers = bool(self.workers) and all(each.ended for each in self.workers)
        if flow.last_refused > flow.last_batch or flow.done == self.total or has_lost_its_workers:
            return False
        period = (flow.last_batch - flow.first_batch) / max(flow.done - 1, 1)
        last_used = max(self.workers_ready_at, self.began, flow.last_batch)
        patience = max(_PAUSE_SECONDS, _PAUSE_BATCHES * period)
        return max(self.cell_ended, time.perf_counter() - patience) < last_used

    def record(self) -> LoaderRecord:
        flow, children, is_running = self.timer, list(self.workers), self.is_running
        last_active = time.perf_counter() if is_running else max(self.began, flow.until)
        shown_until = max([last_active, *(each.timeline.last_active for each in children)])
        workers = tuple(each.record(self.name, shown_until) for each in children)
        is_early = is_running and (
            self.is_starting
            or flow.done <= len(workers) + 1
            or flow.until - flow.first_batch < _MEASURING_SECONDS
        )
        earlier = self._earlier_pace if is_running else None
        pace, start = (is_early and earlier) or self._pace(), self._start_seconds()
        whole = pace.start_seconds + max(each.flowing_seconds for each in (pace, earlier or pace))
        return LoaderRecord(
            name=self.name,
            cell=self._cell,
            batch_size=self.batch_size,
            num_workers=self.num_workers,
            prefetch_factor=self.prefetch_factor,
            is_iterable=self.is_iterable,
            epoch=self.epoch,
            done=flow.done,
            total=self.total,
            start_seconds=start,
            sent_bytes=self.sent_bytes,
            waiting_share=pace.waiting_share,
            whole_epoch_seconds=whole,
            start_share=pace.start_seconds / (whole or 1),
            present_wait=flow.present_wait,
            epoch_seconds=max(flow.until - self.began, 0.0),
            cores=system.count_cores(),
            workers=workers,
            fallback=self.fallback.cause if self.fallback else None,
            cold_start=self._why_cold(start),
            began=self.began,
            first_began=self._first_in_cell,
            last_active=last_active,
            is_running=is_running,
            is_measuring=is_early and not earlier,
            is_persistent=self.is_persistent,
            timing=pace.timing,
            latecomer=self._latecomer(),
            outlier=self._outlier(),
            hot_lines=self._profile().hot_lines(),
            waits=flow.waits,
            start_parts=pace.start_parts,
            largest_part=self.largest_part[1] if self.sent_bytes else None,
        )

    def _profile(self) -> LineProfile:
        own = (worker.profile for worker in list(self.workers))
        return LineProfile.total([self._earlier_profile, *own])

    def _latecomer(self) -> Latecomer | None:
        ready = {
            each: each.started + sum(each.counters.seconds[state] for state in _START_PARTS)
            for each in list(self.workers)
            if each.started >= self.began
        }
        if not ready:
            return None
        first, last = next(iter(ready)), max(ready, key=ready.__getitem__)
        seconds = min(ready[last] - ready[first], self.timer.blocked, self.timer.waited)
        if seconds < _LATE_SECONDS:
            return None
        longest = max(_START_PARTS, key=last.counters.seconds.__getitem__)
        return Latecomer(last.name, seconds, _START_PARTS[longest])

    def _outlier(self) -> str | None:
        workers = list(self.workers)
        loading = sum(each.counters.seconds[state] for each in workers for state in LOADING)
        for worker in workers if self.timer.done > 2 * len(workers) else ():
            if (long := worker.long_sample(self.began)) and loading / 2 < long.seconds < loading:
                return f"{worker.name} spent {long}"
        return None

    def _pace(self) -> _Pace:
        flow, start = self.timer, self._start_seconds() or 0.0
        parts = self._start_parts(start) if start else ()
        if flow.done < 2:
            return _Pace(start_parts=parts)
        timing = self._timing_of_workers() if self.num_workers else self._timing_without_workers()
        recurring = start if self.epoch > self._epochs_before_cell + 1 else 0.0
        return _Pace(flow.waiting_share, timing, recurring, flow.until - flow.first_batch, parts)

    def _timing_of_workers(self) -> Timing | None:
        flow, figures = self.timer, [worker.counters for worker in list(self.workers)]
        batches, steps = sum(each.batches_in_epoch for each in figures), flow.done - 1
        late = latecomer.seconds if (latecomer := self._latecomer()) else 0.0
        if not batches or steps < 1 or flow.last_batch - late <= flow.first_batch:
            return None
        return Timing(
            **{state: sum(each.seconds[state] for each in figures) / batches for state in LOADING},
            worker_cpu=sum(each.cpu_seconds for each in figures) / batches,
            longest_wait=flow.longest_wait,
            queued=sum(each.queued_seconds for each in figures) / batches,
            notebook_cpu=flow.cpu_for_each_batch,
            period=(flow.last_batch - flow.first_batch - late) / steps,
            blocked=(min(flow.blocked, flow.waited) - late) / steps,
            idle_cores=flow.idle_cores,
        )

    def _timing_without_workers(self) -> Timing:
        """All of the loop's wait is work that a worker could take over."""
        flow = self.timer
        steps = max(flow.done - 1, 1)
        loading = flow.waited / steps
        cpu = loading * flow.cpu_share_of_waits
        return Timing(
            reading=loading,
            collating=0.0,
            sending=0.0,
            worker_cpu=cpu,
            notebook_cpu=max(flow.cpu_for_each_batch - cpu, 0.0),
            period=max((flow.last_batch - flow.first_batch) / steps, 1e-9),
            blocked=loading,
            idle_cores=flow.idle_cores,
        )

    def _start_seconds(self) -> float | None:
        """Without the time that the first batch lay there before it was asked for."""
        if not (flow := self.timer).done or flow.first_batch < self.began:
            return None
        made = max(
            [self.workers_ready_at, self.began, *(e.counters.first_batch for e in self.workers[:1])]
        )
        return flow.first_batch - self.began - max(flow.first_asked - made, 0)

    def _start_parts(self, whole: float) -> tuple[tuple[str, float], ...]:
        """The first batch is the first worker's."""
        if not (workers := self.workers[:1]):
            return ()
        figures, parts = workers[0].counters, {}
        if workers[0].started >= self.began:
            own = {words: figures.seconds[state] for state, words in _START_PARTS.items()}
            parts = {**self.pickling_seconds, **own}
        parts["the first batch"] = figures.first_batch_seconds
        parts["the sampler and other set-up"] = max(whole - sum(parts.values()), 0)
        return tuple(sorted(parts.items(), key=lambda part: part[1], reverse=True))

    def _why_cold(self, start_seconds: float | None) -> str | None:
        """An interpreter that was launched well ahead is ready in time."""
        seconds = time.perf_counter() - self.began if start_seconds is None else start_seconds
        new = (each.cold_start_reason for each in list(self.workers) if each.started >= self.began)
        return next(filter(None, new), None) if seconds > _COLD_SECONDS else None
