"""A little shared memory in which a child notes what it is doing. It costs no messages."""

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

LAUNCHING = ("starting", "unpacking")
STARTING = (*LAUNCHING, "initializing")
LOADING = ("reading", "collating", "sending")
BUSY = ("initializing", *LOADING, "running")
STATES = (*STARTING, *LOADING, "waiting", "running", "finished", "interrupted")
_NUMBERS = {state: number for number, state in enumerate(STATES)}
# The figures follow the seconds spent in each state. Times are perf_counter()'s, which all share.
_STATE, _SINCE, _BATCHES, _READ, _EARLIER_BATCHES, _CPU, _QUEUED, _WHOLE_BATCH = range(12, 20)
_FIRST_BATCH, _FIRST_BATCH_SECONDS, _EARLIER_LOADING, _HEARTBEAT = range(20, 24)
_SAMPLE_AT, _KEY_AT, _LINE_AT, _NOTES_AT, _LOG_AT, _SIZE = 248, 256, 512, 1024, 16384, 49152
_NO_SAMPLE, _SAMPLE_BY_KEY = -(2**63), 1 - 2**63
_QUEUE_READ_EVERY = 0.05


@dataclass
class Counters:
    """A copy, which outlasts the child. Those of loading are for the present epoch."""

    state: str = "finished"
    since: float = 0.0
    seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(STATES, 0.0))
    batches: int = 0
    batches_in_epoch: int = 0
    first_batch: float = 0.0
    first_batch_seconds: float = 0.0
    loading_in_all_epochs: float = 0.0
    cpu_seconds: float = 0.0
    queued_seconds: float = 0.0
    sample: str = ""
    heartbeat: float = 0.0  # when its watch thread last ran; 0 if it has none


class SharedStatus:
    """One child's state, times, sample, notes and crash log. It pickles as its file.

    The child writes and the parent reads, with no lock: a torn figure is right at the next look.
    """

    def __init__(self, fd: int) -> None:
        self.close_file = weakref.finalize(self, os.close, fd)  # the map does not need it
        self.close_file.atexit = False
        self.fd, self._memory = fd, memoryview(system.map_shared(fd, _SIZE))
        os.lseek(fd, _LOG_AT, os.SEEK_SET)  # on Windows a new map rewinds each copy of the file
        self._figures: Any = self._memory[:_SAMPLE_AT].cast("d")
        self.sample_slot = self._memory[_SAMPLE_AT:_KEY_AT].cast("q")
        self._cpu_before = self._queued_before = self._queue_read = 0.0

    @classmethod
    def create(cls) -> SharedStatus:
        file, _ = allocation.create_nameless_file(_SIZE, lambda empty: empty.write(bytes(_SIZE)))
        with file:
            status = cls(os.dup(file.fileno()))
        status._figures[_SINCE], status.sample_slot[0] = time.perf_counter(), _NO_SAMPLE
        return status

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedStatus, (handles.spawning_popen().descriptor(self.fd),)

    def log_crashes(self) -> None:
        """Call this again after anyone else has set handlers for fatal signals."""
        faulthandler.disable()
        faulthandler.enable(self.fd, all_threads=False)

    def beat(self) -> None:
        self._figures[_HEARTBEAT] = time.perf_counter()

    def stop_beating(self) -> None:
        self._figures[_HEARTBEAT] = 0

    def enter(self, state: str) -> None:
        figures, now = self._figures, time.perf_counter()
        figures[int(figures[_STATE])] += now - figures[_SINCE]
        figures[_STATE], figures[_SINCE] = _NUMBERS[state], now
        self._memory[_LINE_AT] = 0

    def record_interrupt(self) -> None:
        """The time of the batch that it cut short does not count."""
        self._figures[_STATE] = _NUMBERS["interrupted"]

    def call_recording_interrupt(self, function: Callable[..., Any], *args: Any) -> Any:
        """For a rank, whose exit code does not tell."""
        try:
            return function(*args)
        except KeyboardInterrupt:
            self.record_interrupt()
            raise

    def begin_epoch(self) -> None:
        figures = self._figures
        figures[_EARLIER_LOADING] = _loading_in_all_epochs(figures)
        for number in (*map(_NUMBERS.get, LOADING), _FIRST_BATCH, _CPU, _QUEUED):
            figures[number] = 0
        figures[_EARLIER_BATCHES], self._cpu_before = figures[_BATCHES], time.process_time()
        self._queued_before, self._queue_read = (
            system.seconds_waiting_for_cpu(),
            time.perf_counter(),
        )

    def count_batch(self) -> None:
        figures = self._figures
        figures[_BATCHES] += 1
        now = time.perf_counter()
        if not figures[_FIRST_BATCH]:
            figures[_FIRST_BATCH] = now
            figures[_FIRST_BATCH_SECONDS] = sum(figures[_NUMBERS[state]] for state in LOADING)
        figures[_CPU] = time.process_time() - self._cpu_before
        if now - self._queue_read > _QUEUE_READ_EVERY:
            figures[_QUEUED], self._queue_read = (
                system.seconds_waiting_for_cpu() - self._queued_before,
                now,
            )

    def count_read(self) -> None:
        """The one figure that the parent writes."""
        self._figures[_READ] += 1

    def record_sample(self, index: Any, stands_for_its_batch: bool = False) -> None:
        """After one call, a loop in a hurry may put plain integers into `sample_slot` itself."""
        self._figures[_WHOLE_BATCH] = stands_for_its_batch
        if index is None or (type(index) is int and abs(index) < 2**62):
            self.sample_slot[0] = _NO_SAMPLE if index is None else index
        else:
            self._write(_KEY_AT, _LINE_AT, format_index(index))
            self.sample_slot[0] = _SAMPLE_BY_KEY

    @property
    def sample(self) -> str:
        if find := this_process.find_sample:
            return f"sample {format_index(find())}"
        if (index := self.sample_slot[0]) == _NO_SAMPLE:
            return ""
        name = self._text(_KEY_AT, _LINE_AT) if index == _SAMPLE_BY_KEY else index
        return f"{'the batch that begins with ' * int(self._figures[_WHOLE_BATCH])}sample {name}"

    @property
    def batches_read(self) -> int:
        return int(self._figures[_READ])

    @property
    def state(self) -> str:
        return STATES[int(self._figures[_STATE])]

    @property
    def batches(self) -> int:
        return int(self._figures[_BATCHES])

    def read_counters(self) -> Counters:
        now = self._figures.tolist()
        return Counters(
            state=STATES[int(now[_STATE])],
            since=now[_SINCE],
            seconds=dict(zip(STATES, now, strict=False)),
            batches=int(now[_BATCHES]),
            batches_in_epoch=int(now[_BATCHES] - now[_EARLIER_BATCHES]),
            first_batch=now[_FIRST_BATCH],
            first_batch_seconds=now[_FIRST_BATCH_SECONDS],
            loading_in_all_epochs=_loading_in_all_epochs(now),
            cpu_seconds=now[_CPU],
            queued_seconds=now[_QUEUED],
            sample=self.sample,
            heartbeat=now[_HEARTBEAT],
        )

    @property
    def task_label(self) -> str:
        """A word for the parent, should this process die in its present state."""
        return self._text(_LINE_AT, _NOTES_AT)

    @task_label.setter
    def task_label(self, text: str) -> None:
        self._write(_LINE_AT, _NOTES_AT, text)

    def write_stack_report(self, notes: dict[str, Any]) -> None:
        self._write(_NOTES_AT, _LOG_AT, json.dumps(notes, ensure_ascii=False))

    def read_stack_report(self) -> dict[str, Any] | None:
        try:
            return dict(json.loads(self._text(_NOTES_AT, _LOG_AT)))
        except ValueError:  # there are none yet, or they are being written
            return None

    def read_crash_log(self) -> str:
        return self._text(_LOG_AT, _SIZE)

    def _write(self, start: int, end: int, text: str) -> None:
        encoded = text.encode(errors="replace")[: end - start - 1] + b"\0"
        self._memory[start : start + len(encoded)] = encoded

    def _text(self, start: int, end: int) -> str:
        return bytes(self._memory[start:end]).partition(b"\0")[0].decode(errors="replace")


def _loading_in_all_epochs(figures: Any) -> float:
    return float(figures[_EARLIER_LOADING] + sum(figures[_NUMBERS[state]] for state in LOADING))


def format_index(index: Any) -> str:
    """NumPy's and torch's numbers read as plain ones."""
    if type(index) is str:
        return repr(index[-200:])
    is_array = type(index).__module__ in ("numpy", "torch") and hasattr(index, "tolist")
    return reprlib.repr(index.tolist() if is_array else index)
