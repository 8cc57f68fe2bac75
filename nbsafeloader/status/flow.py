"""Time one epoch's batches, as the training loop takes them."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, field
from time import perf_counter, process_time, thread_time

import psutil

_MOST_MARKS, _LEAST_MARK_SECONDS = 128, 0.001
_IDLE_READ_EVERY = 0.25


@dataclass(slots=True)
class Flow:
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

    def ask(self) -> None:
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
