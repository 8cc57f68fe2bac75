"""What the parent measures of each DataLoader, and the record that it makes of that on request.

The loader's hooks fill in a `LoaderEntry`, and time each batch with its `EpochTimer`.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, field
from time import perf_counter, process_time, thread_time
from typing import NamedTuple

import psutil

from nbsafeloader.base.system import system
from nbsafeloader.base.this_process import this_process
from nbsafeloader.status import frames
from nbsafeloader.status.advice import LoaderRecord
from nbsafeloader.status.child_entry import ChildEntry, LineProfile, Timeline
from nbsafeloader.status.records import Latecomer, Timing
from nbsafeloader.status.shared_status import LOADING

_MOST_MARKS, _LEAST_MARK_SECONDS = 128, 0.001
_IDLE_READ_EVERY = 0.25
_COLD_SECONDS = 0.5  # a start that takes longer says why it needed new interpreters
_LATE_SECONDS = 0.3  # a worker that holds training up for this long by starting late is named
_MEASURING_SECONDS = 1  # until then, an epoch's figures still swing
# A training loop that asks for no batch for longer than both of these has been left.
_PAUSE_SECONDS, _PAUSE_BATCHES = 2, 3
_START_PARTS = {
    "starting": "starting a process",
    "unpickling": "imports and unpickling",
    "initializing": "worker_init_fn",
}


@dataclass(slots=True)
class EpochTimer:
    """Times one epoch's batches, as the training loop takes them.

    Only the thread that iterates writes to it. Sums begin after the first batch.

    A batch may take only microseconds, so most batches cost just two calls of perf_counter(). The
    slower CPU clocks are read at *marks*: about once a batch or a millisecond at first, and more
    rarely as the epoch goes on.
    """

    has_workers: bool = True
    done: int = 0
    last_no_batch: float = 0.0  # when the loop last got no batch: at the end, or by an error
    waiting_since: float | None = None
    first_asked: float = 0.0
    first_batch: float = 0.0
    last_batch: float = 0.0
    waited: float = 0.0
    longest_wait: float = 0.0
    blocked: float = 0.0  # the part of `waited` in which no worker had a batch ready
    failed_waits: float = 0.0  # seconds of waits that ended in an error or an interrupt
    last_failed_wait: float = 0.0
    cpu_for_each_batch: float = 0.0  # of this whole process
    _next_mark: int = 0
    _batches_between_marks: int = 1
    _waited_at_marks: list[float] = field(default_factory=list)
    _first_cpu: float = 0.0
    _thread_cpu_when_asked: float = 0.0
    _cpu_in_marked_waits: float = 0.0
    _marked_waits: float = 0.0
    # The first and the latest reading of the machine's idle CPU time, each as (when, seconds).
    _idle: list[tuple[float, float]] = field(default_factory=list)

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
        """End a wait that gave no batch: at the end of the epoch, or by an exception."""
        self.last_no_batch = perf_counter()
        if self.done and not is_the_end:
            self.last_failed_wait = self.last_no_batch
            self.failed_waits += self.present_wait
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
        """The mean wait for a batch between each two marks."""
        pairs = itertools.pairwise(self._waited_at_marks.copy())
        return tuple((after - before) / self._batches_between_marks for before, after in pairs)

    @property
    def cpu_share_of_waits(self) -> float:
        """With num_workers=0, the share of the loading time that is spent on the CPU."""
        waits = self._marked_waits
        return min(self._cpu_in_marked_waits / waits, 1.0) if waits else 1.0

    @property
    def idle_cores(self) -> float | None:
        """How many of the machine's cores were idle on average, if that has been measured."""
        if len(readings := self._idle.copy()) < 2:
            return None
        (start, before), (end, after) = readings
        return (after - before) / (end - start)

    @property
    def present_wait(self) -> float:
        return 0.0 if (since := self.waiting_since) is None else perf_counter() - since

    @property
    def last_waited(self) -> float:
        """When the training loop last waited for a batch, which is now if it is waiting."""
        is_waiting = self.waiting_since is not None
        return perf_counter() if is_waiting else max(self.last_batch, self.last_failed_wait)

    @property
    def waiting_share(self) -> float | None:
        if self.done < 2 or (seconds := self.last_waited - self.first_batch) <= 0:
            return None
        return min((self.waited + self.failed_waits + self.present_wait) / seconds, 1.0)


@dataclass(frozen=True)
class FallbackReason:
    """Why a loader loads as with num_workers=0, and how to tell that this still holds."""

    cause: str
    used_type: tuple[str, str]  # the module and name of the type that a worker used
    signature: object


class _Pace(NamedTuple):
    """The figures of one epoch that a verdict rests on."""

    waiting_share: float | None = None
    timing: Timing | None = None
    start_seconds: float = 0.0  # 0 in a cell's first epoch, whose start is often slow only once
    seconds_after_first_batch: float = 0.0
    start_parts: tuple[tuple[str, float], ...] = ()


@dataclass(eq=False)
class LoaderEntry:
    """The settings and measurements of one DataLoader, over all its epochs.

    It keeps only the latest workers. The thread that iterates writes to it, and any thread may call
    `record`. Times are perf_counter()'s.
    """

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
    is_internal: bool = False  # one of compare()'s, which is not in the panel and never falls back
    sent_bytes: int | None = None
    # The payload's size when its largest part was last looked for, and that part's name.
    largest_part: tuple[int, str | None] = (0, None)
    began: float = 0.0
    workers_ready_at: float = 0.0  # when the workers had their first tasks
    # When the last cell ended. A loop that is left in mid-epoch gives no other sign of that.
    cell_ended: float = 0.0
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
        """Start the clock of an epoch, before its workers start.

        Epochs in one cell add up, so that short ones give one steady picture. A new cell starts
        afresh, since it may have changed the code.
        """
        now = perf_counter()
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
        """Forget the last epoch's workers, but keep their profile if they ran in this cell."""
        if any(worker.started > self._first_in_cell for worker in self.workers):
            self._earlier_profile = self._profile()
        self.workers, self.sent_bytes, self.pickling_seconds = [], None, {}

    def add_worker(self, worker: ChildEntry) -> None:
        """Add a worker, which continues the timeline of the last worker with its number."""
        worker.timeline = self._timelines.setdefault(len(self.workers), worker.timeline)
        self.workers.append(worker)

    def begin_epoch(self, total: int | None) -> None:
        """Start to count and time batches, of which the epoch will have `total`."""
        if self.timer.done or not self.epoch:  # tqdm.auto makes an iterator that it never reads
            self.epoch += 1
        self.total, self.timer = total, EpochTimer(has_workers=bool(self.num_workers))
        for worker in self.workers:
            if worker.started < self.began and not worker.ended:
                worker.error = None  # a persistent worker outlives an exception

    @property
    def is_running(self) -> bool:
        """Whether a training loop seems to be taking batches from the loader."""
        timer = self.timer
        if self.is_starting or timer.waiting_since is not None:
            return True
        has_lost_its_workers = bool(self.workers) and all(each.ended for each in self.workers)
        has_ended = timer.last_no_batch > timer.last_batch or timer.done == self.total
        if has_ended or has_lost_its_workers:
            return False
        period = (timer.last_batch - timer.first_batch) / max(timer.done - 1, 1)
        last_used = max(self.workers_ready_at, self.began, timer.last_batch)
        patience = max(_PAUSE_SECONDS, _PAUSE_BATCHES * period)
        return max(self.cell_ended, perf_counter() - patience) < last_used

    def record(self) -> LoaderRecord:
        """Return the loader's record. Early in an epoch, it has the pace of the last one."""
        timer, children, is_running = self.timer, list(self.workers), self.is_running
        last_active = perf_counter() if is_running else max(self.began, timer.last_waited)
        shown_until = max([last_active, *(each.timeline.last_active for each in children)])
        workers = tuple(each.record(self.name, shown_until) for each in children)
        is_early = is_running and (
            self.is_starting
            or timer.done <= len(workers) + 1
            or timer.last_waited - timer.first_batch < _MEASURING_SECONDS
        )
        earlier = self._earlier_pace if is_running else None
        pace, start = (is_early and earlier) or self._pace(), self._start_seconds()
        rest = max(pace.seconds_after_first_batch, (earlier or pace).seconds_after_first_batch)
        whole = pace.start_seconds + rest
        return LoaderRecord(
            name=self.name,
            cell=self._cell,
            batch_size=self.batch_size,
            num_workers=self.num_workers,
            prefetch_factor=self.prefetch_factor,
            is_iterable=self.is_iterable,
            epoch=self.epoch,
            done=timer.done,
            total=self.total,
            start_seconds=start,
            sent_bytes=self.sent_bytes,
            waiting_share=pace.waiting_share,
            whole_epoch_seconds=whole,
            start_share=pace.start_seconds / (whole or 1),
            present_wait=timer.present_wait,
            epoch_seconds=max(timer.last_waited - self.began, 0.0),
            cores=system.count_cores(),
            workers=workers,
            fallback=self.fallback.cause if self.fallback else None,
            cold_start=self._cold_start_reason(start),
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
            waits=timer.waits,
            start_parts=pace.start_parts,
            largest_part=self.largest_part[1] if self.sent_bytes else None,
        )

    def _profile(self) -> LineProfile:
        own = (worker.profile for worker in list(self.workers))
        return LineProfile.total([self._earlier_profile, *own])

    def _latecomer(self) -> Latecomer | None:
        """Return the worker that was ready last, if training had to wait long for it."""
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
        """Describe the one sample that took over half of this epoch's loading, if any did."""
        workers = list(self.workers)
        loading = sum(each.counters.seconds[state] for each in workers for state in LOADING)
        for worker in workers if self.timer.done > 2 * len(workers) else ():
            if (long := worker.long_sample(self.began)) and loading / 2 < long.seconds < loading:
                return f"{worker.name} spent {long}"
        return None

    def _pace(self) -> _Pace:
        timer, start = self.timer, self._start_seconds() or 0.0
        parts = self._start_parts(start) if start else ()
        if timer.done < 2:
            return _Pace(start_parts=parts)
        timing = self._timing_of_workers() if self.num_workers else self._timing_without_workers()
        recurring = start if self.epoch > self._epochs_before_cell + 1 else 0.0
        return _Pace(
            timer.waiting_share, timing, recurring, timer.last_waited - timer.first_batch, parts
        )

    def _timing_of_workers(self) -> Timing | None:
        timer, counters = self.timer, [worker.counters for worker in list(self.workers)]
        batches, steps = sum(each.batches_in_epoch for each in counters), timer.done - 1
        late = latecomer.seconds if (latecomer := self._latecomer()) else 0.0
        if not batches or steps < 1 or timer.last_batch - late <= timer.first_batch:
            return None
        return Timing(
            **{state: sum(each.seconds[state] for each in counters) / batches for state in LOADING},
            worker_cpu=sum(each.cpu_seconds for each in counters) / batches,
            longest_wait=timer.longest_wait,
            queued=sum(each.queued_seconds for each in counters) / batches,
            notebook_cpu=timer.cpu_for_each_batch,
            period=(timer.last_batch - timer.first_batch - late) / steps,
            blocked=(min(timer.blocked, timer.waited) - late) / steps,
            idle_cores=timer.idle_cores,
        )

    def _timing_without_workers(self) -> Timing:
        """Return the timing for num_workers=0, where every wait is work for a worker."""
        timer = self.timer
        steps = max(timer.done - 1, 1)
        loading = timer.waited / steps
        cpu = loading * timer.cpu_share_of_waits
        return Timing(
            reading=loading,
            collating=0.0,
            sending=0.0,
            worker_cpu=cpu,
            notebook_cpu=max(timer.cpu_for_each_batch - cpu, 0.0),
            period=max((timer.last_batch - timer.first_batch) / steps, 1e-9),
            blocked=loading,
            idle_cores=timer.idle_cores,
        )

    def _start_seconds(self) -> float | None:
        """Return the wait for the first batch, less the time it lay ready unasked for."""
        if not (timer := self.timer).done or timer.first_batch < self.began:
            return None
        loaded = [worker.counters.first_batch for worker in self.workers[:1]]
        made = max([self.workers_ready_at, self.began, *loaded])
        return timer.first_batch - self.began - max(timer.first_asked - made, 0)

    def _start_parts(self, whole: float) -> tuple[tuple[str, float], ...]:
        """Split the wait for the first batch into parts, as the first worker spent it.

        That worker is the one that loads the first batch.
        """
        if not (workers := self.workers[:1]):
            return ()
        counters, parts = workers[0].counters, {}
        if workers[0].started >= self.began:
            own = {words: counters.seconds[state] for state, words in _START_PARTS.items()}
            parts = {**self.pickling_seconds, **own}
        parts["the first batch"] = counters.first_batch_seconds
        parts["the sampler and other set-up"] = max(whole - sum(parts.values()), 0)
        return tuple(sorted(parts.items(), key=lambda part: part[1], reverse=True))

    def _cold_start_reason(self, start_seconds: float | None) -> str | None:
        """Return why new interpreters had to start, if the start was slow.

        An interpreter that was launched well ahead is ready in time, and needs no explanation.
        """
        seconds = perf_counter() - self.began if start_seconds is None else start_seconds
        new = (each.cold_start_reason for each in list(self.workers) if each.started >= self.began)
        return next(filter(None, new), None) if seconds > _COLD_SECONDS else None
