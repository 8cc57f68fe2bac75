"""Shared memory in which a child records what it is doing, so that the parent needs no messages."""

from __future__ import annotations

import faulthandler
import json
import os
import reprlib
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from nbsafeloader.base.system import system
from nbsafeloader.base.this_process import this_process
from nbsafeloader.memory import allocation, handles

# The states of a child. In "unpickling" it imports and unpickles, and in "initializing" it runs
# worker_init_fn. Workers then alternate between LOADING and "waiting", and ranks are "running".
LAUNCHING = ("starting", "unpickling")
STARTING = (*LAUNCHING, "initializing")
LOADING = ("reading", "collating", "sending")
BUSY = ("initializing", *LOADING, "running")
STATES = (*STARTING, *LOADING, "waiting", "running", "finished", "interrupted")
_STATE_NUMBERS = {state: number for number, state in enumerate(STATES)}
# The memory begins with an array of doubles: the seconds spent in each state, and then these
# counters. Times are perf_counter()'s, which all processes share.
_STATE, _SINCE, _BATCHES, _BATCHES_READ, _EARLIER_BATCHES, _CPU, _QUEUED = range(12, 19)
_WHOLE_BATCH, _FIRST_BATCH, _FIRST_BATCH_SECONDS, _EARLIER_LOADING, _HEARTBEAT = range(19, 24)
# The byte offsets of the rest: the sample's index, or its key as text; the task label; the stack
# report as JSON; and faulthandler's crash log.
_SAMPLE_AT, _KEY_AT, _LABEL_AT, _REPORT_AT, _LOG_AT, _SIZE = 248, 256, 512, 1024, 16384, 49152
_NO_SAMPLE, _SAMPLE_BY_KEY = -(2**63), 1 - 2**63
_QUEUE_READ_EVERY = 0.05


@dataclass
class Counters:
    """A copy of a child's counters, which outlasts the child.

    The seconds of loading, the CPU times and the first batch are those of the current epoch.
    """

    state: str = "finished"
    since: float = 0.0  # when it entered that state
    seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(STATES, 0.0))
    batches: int = 0
    batches_in_epoch: int = 0
    first_batch: float = 0.0  # when it was loaded
    first_batch_seconds: float = 0.0
    loading_in_all_epochs: float = 0.0
    cpu_seconds: float = 0.0
    queued_seconds: float = 0.0  # spent waiting for a CPU core
    sample: str = ""
    heartbeat: float = 0.0  # when the thread that samples its stack last ran; 0 if there is none


class SharedStatus:
    """One child's state, times, current sample, stack report and crash log.

    The parent creates it, and it pickles as its file descriptor. The child writes and the parent
    reads, with no lock: a value that is read half-written is right at the next reading.
    """

    def __init__(self, fd: int) -> None:
        self.close_file = weakref.finalize(self, os.close, fd)  # the map does not need it
        self.close_file.atexit = False
        self.fd, self._memory = fd, memoryview(system.map_shared(fd, _SIZE))
        os.lseek(fd, _LOG_AT, os.SEEK_SET)  # on Windows a new map rewinds each copy of the file
        self._counters: Any = self._memory[:_SAMPLE_AT].cast("d")
        self.sample_slot = self._memory[_SAMPLE_AT:_KEY_AT].cast("q")
        self._cpu_before = self._queued_before = self._queue_read = 0.0

    @classmethod
    def create(cls) -> SharedStatus:
        file, _ = allocation.create_nameless_file(_SIZE, lambda empty: empty.write(bytes(_SIZE)))
        with file:
            status = cls(os.dup(file.fileno()))
        status._counters[_SINCE], status.sample_slot[0] = time.perf_counter(), _NO_SAMPLE
        return status

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedStatus, (handles.spawning_popen().descriptor(self.fd),)

    def log_crashes(self) -> None:
        """Have faulthandler write the stack of a crash into this memory.

        Call this again after anyone else has set handlers for fatal signals.
        """
        faulthandler.disable()
        faulthandler.enable(self.fd, all_threads=False)

    def beat(self) -> None:
        self._counters[_HEARTBEAT] = time.perf_counter()

    def stop_beating(self) -> None:
        self._counters[_HEARTBEAT] = 0

    def enter(self, state: str) -> None:
        """Change the state, add the elapsed time to the last one, and clear `task_label`."""
        counters, now = self._counters, time.perf_counter()
        counters[int(counters[_STATE])] += now - counters[_SINCE]
        counters[_STATE], counters[_SINCE] = _STATE_NUMBERS[state], now
        self._memory[_LABEL_AT] = 0

    def record_interrupt(self) -> None:
        """Enter "interrupted", without counting the time of the batch that was cut short."""
        self._counters[_STATE] = _STATE_NUMBERS["interrupted"]

    def call_recording_interrupt(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call a rank's function, and record an interrupt, which its exit code hides."""
        try:
            return function(*args)
        except KeyboardInterrupt:
            self.record_interrupt()
            raise

    def begin_epoch(self) -> None:
        """Reset the counters that are for one epoch."""
        counters = self._counters
        counters[_EARLIER_LOADING] += _loading_in_this_epoch(counters)
        for number in (*map(_STATE_NUMBERS.get, LOADING), _FIRST_BATCH, _CPU, _QUEUED):
            counters[number] = 0
        counters[_EARLIER_BATCHES], self._cpu_before = counters[_BATCHES], time.process_time()
        self._queued_before = system.seconds_waiting_for_cpu()
        self._queue_read = time.perf_counter()

    def count_batch(self) -> None:
        counters = self._counters
        counters[_BATCHES] += 1
        now = time.perf_counter()
        if not counters[_FIRST_BATCH]:
            counters[_FIRST_BATCH] = now
            counters[_FIRST_BATCH_SECONDS] = _loading_in_this_epoch(counters)
        counters[_CPU] = time.process_time() - self._cpu_before
        if now - self._queue_read > _QUEUE_READ_EVERY:
            counters[_QUEUED] = system.seconds_waiting_for_cpu() - self._queued_before
            self._queue_read = now

    def count_read(self) -> None:
        """Count a batch that the parent has received. The parent writes nothing else."""
        self._counters[_BATCHES_READ] += 1

    def record_sample(self, index: Any, stands_for_its_batch: bool = False) -> None:
        """Record the index that is being loaded, or None.

        After one call, a fast loop may write plain integers straight into `sample_slot`.
        """
        self._counters[_WHOLE_BATCH] = stands_for_its_batch
        if index is None or (type(index) is int and abs(index) < 2**62):
            self.sample_slot[0] = _NO_SAMPLE if index is None else index
        else:
            self._write_text(_KEY_AT, _LABEL_AT, format_index(index))
            self.sample_slot[0] = _SAMPLE_BY_KEY

    @property
    def sample(self) -> str:
        """Words for what is being loaded, such as "sample 3", or ""."""
        if find := this_process.find_sample:
            return f"sample {format_index(find())}"
        if (index := self.sample_slot[0]) == _NO_SAMPLE:
            return ""
        name = self._read_text(_KEY_AT, _LABEL_AT) if index == _SAMPLE_BY_KEY else index
        return f"{'the batch that begins with ' * int(self._counters[_WHOLE_BATCH])}sample {name}"

    @property
    def batches_read(self) -> int:
        return int(self._counters[_BATCHES_READ])

    @property
    def state(self) -> str:
        return STATES[int(self._counters[_STATE])]

    @property
    def batches(self) -> int:
        return int(self._counters[_BATCHES])

    def read_counters(self) -> Counters:
        now = self._counters.tolist()
        return Counters(
            state=STATES[int(now[_STATE])],
            since=now[_SINCE],
            seconds=dict(zip(STATES, now, strict=False)),
            batches=int(now[_BATCHES]),
            batches_in_epoch=int(now[_BATCHES] - now[_EARLIER_BATCHES]),
            first_batch=now[_FIRST_BATCH],
            first_batch_seconds=now[_FIRST_BATCH_SECONDS],
            loading_in_all_epochs=now[_EARLIER_LOADING] + _loading_in_this_epoch(now),
            cpu_seconds=now[_CPU],
            queued_seconds=now[_QUEUED],
            sample=self.sample,
            heartbeat=now[_HEARTBEAT],
        )

    @property
    def task_label(self) -> str:
        """Text that tells the parent which task was lost, should the child die in it."""
        return self._read_text(_LABEL_AT, _REPORT_AT)

    @task_label.setter
    def task_label(self, text: str) -> None:
        self._write_text(_LABEL_AT, _REPORT_AT, text)

    def write_stack_report(self, report: dict[str, Any]) -> None:
        self._write_text(_REPORT_AT, _LOG_AT, json.dumps(report, ensure_ascii=False))

    def read_stack_report(self) -> dict[str, Any] | None:
        try:
            return dict(json.loads(self._read_text(_REPORT_AT, _LOG_AT)))
        except ValueError:  # there is none yet, or it is being written
            return None

    def read_crash_log(self) -> str:
        return self._read_text(_LOG_AT, _SIZE)

    def _write_text(self, start: int, end: int, text: str) -> None:
        encoded = text.encode(errors="replace")[: end - start - 1] + b"\0"
        self._memory[start : start + len(encoded)] = encoded

    def _read_text(self, start: int, end: int) -> str:
        return bytes(self._memory[start:end]).partition(b"\0")[0].decode(errors="replace")


def _loading_in_this_epoch(counters: Any) -> float:
    return float(sum(counters[_STATE_NUMBERS[state]] for state in LOADING))


def format_index(index: Any) -> str:
    """Return a short repr of a sample's index, with NumPy and torch numbers as plain ones."""
    if type(index) is str:
        return repr(index[-200:])
    is_array = type(index).__module__ in ("numpy", "torch") and hasattr(index, "tolist")
    return reprlib.repr(index.tolist() if is_array else index)
