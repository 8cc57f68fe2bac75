"""Sample a worker's or a rank's stack from a thread inside it, to show where its time goes.

This only informs, so it changes nothing in the process, even where that would make it more precise.
"""

from __future__ import annotations

import ast
import collections
import contextlib
import functools
import gc
import itertools
import operator
import random
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

from nbsafeloader.base import concurrency
from nbsafeloader.base.objects import source_index
from nbsafeloader.base.system import system
from nbsafeloader.status import frames
from nbsafeloader.status.frames import Frame
from nbsafeloader.status.shared_status import BUSY, LOADING, SharedStatus

_FIRST_PAUSE, _LONGEST_PAUSE, _SLOWING = 0.02, 0.1, 1.03
_LONGEST_IDLE_GAP = 0.5  # between samples. In a longer one, the process was probably suspended.
_LONG_SECONDS = 1
_REPORTED_LINES = 8
Stack = list[tuple[CodeType, int, int | None]]  # with each offset and line, innermost first

_IDLE_CALL = re.compile(r"[\w.]*\b(sleep|print)\(")
_SAME_STACK_SECONDS = 30


class StackSampler:
    """A thread that writes the heartbeat and the stack report to a child's shared status.

    It lasts for one job. The parent reads both in `status.child_entry`.
    """

    def __init__(self, status: SharedStatus) -> None:
        self._status, self._job_thread = status, threading.get_ident()
        self._ended = threading.Event()
        self._jitter = random.Random(time.perf_counter_ns())  # not to keep step with a loop
        self._calls: dict[Frame, dict[str, float]] = {}  # seconds, by line and by the call under it
        self._on_task, self._rank = _UnchangedTimer(), RankProgress(self._job_thread)
        self._cpu_seconds, self._has_seen_users_code = time.process_time(), False
        self._report: dict[str, Any] = {"seen": time.perf_counter(), "looks": 0, "seconds": 0.0}
        status.beat()
        self._thread = concurrency.HiddenThread(self._run)

    def close(self) -> None:
        self._ended.set()
        self._thread.join()

    def _run(self) -> None:
        pause = _FIRST_PAUSE
        try:
            while not self._ended.wait(pause * self._jitter.uniform(0.5, 1.5)):
                self._status.beat()
                self._sample()
                concurrency.hide_current_thread()
                pause = min(pause * _SLOWING, _LONGEST_PAUSE)
        finally:
            self._status.stop_beating()

    def _sample(self) -> None:
        report, state, sample = self._report, self._status.state, self._status.sample
        raw = read_stack(self._job_thread) if state != "waiting" else []
        stack = frames.job_frames(Frame(c.co_filename, row or 0, c.co_name) for c, _, row in raw)
        users_line = frames.innermost_user_frame(stack)
        line = users_line if state == "unpickling" else frames.most_relevant_frame(stack)
        call = frames.library_call_under(line, stack) if line else ""
        seconds = self._seconds_since_last_sample()
        if state in LOADING:
            report.update(looks=report["looks"] + 1, seconds=report["seconds"] + seconds)
            if line and state != "sending":
                self._add_time(line, call or frames.callee_at(*raw[0][:2]), seconds)
        if state == "running":
            report["stayed"] = self._rank.seconds_stalled(line, raw or None, seconds)
        else:
            report["stayed"] = self._on_task.add((state, self._status.batches, sample), seconds)
        report["state"], report["sample"] = state, sample
        unknown = (
            "" if concurrency.is_gil_enabled() else "a line that cannot be read without the GIL"
        )
        report["line"] = f"{line}{f' (in {call})' * bool(call)}" if line else unknown
        # Keep a line, the user's if possible, for the parent to show if this thread stops.
        if line and state in BUSY and (users_line or not self._has_seen_users_code):
            report["last_line"], self._has_seen_users_code = report["line"], bool(users_line)
        if report["line"] and report["stayed"] > _LONG_SECONDS:  # an interrupt must not erase this
            kept = "stayed", "seen", "state", "sample", "line"
            report["long"] = {key: report[key] for key in kept}
        self._status.write_stack_report(report)

    def _seconds_since_last_sample(self) -> float:
        """Return the time elapsed, without any suspension of the process or the machine."""
        now, cpu_seconds = time.perf_counter(), time.process_time()
        gap, computed = now - self._report["seen"], cpu_seconds - self._cpu_seconds
        self._report["seen"], self._cpu_seconds = now, cpu_seconds
        return float(min(gap, max(computed, _LONGEST_IDLE_GAP)))

    def _add_time(self, line: Frame, call: str, seconds: float) -> None:
        """Add `seconds` to a line and the call under it, and report the costliest lines."""
        self._calls.setdefault(line, collections.defaultdict(float))[call] += seconds
        totals = [(sum(calls.values()), each, calls) for each, calls in self._calls.items()]
        self._report["lines"] = [
            (each.place, each.code, max(calls, key=calls.__getitem__), total)
            for total, each, calls in sorted(totals, reverse=True)[:_REPORTED_LINES]
        ]


def read_stack(thread: int) -> Stack:
    """Return another thread's stack, without holding any of its frames. Empty without a GIL.

    If that thread ran while we held one of its frames, the frame's locals would outlive their call.
    Threads take turns only between bytecodes, so these steps are lazy iterators, which the last
    line runs in one call into C. The collector is off for that call, since a finalizer is bytecode.
    """
    if not concurrency.is_gil_enabled():
        return []
    innermost = map(operator.methodcaller("get", thread), _lazily(sys._current_frames))
    outward = itertools.accumulate(itertools.chain(innermost, itertools.repeat("f_back")), getattr)
    describe = operator.attrgetter("f_code", "f_lasti", "f_lineno")
    was_collecting: list[bool] = []
    steps = itertools.chain(
        map(was_collecting.append, _lazily(gc.isenabled)),
        _lazily(gc.disable),
        map(describe, itertools.takewhile(bool, outward)),
        itertools.starmap(gc.enable, itertools.compress([()], was_collecting)),
    )
    return list(filter(None, steps))


def _lazily(function: Callable[[], Any]) -> Iterator[Any]:
    """Return an iterator that calls `function` once, when it is advanced."""
    return itertools.starmap(function, [()])


class _UnchangedTimer:
    """Adds up how long a value has stayed the same."""

    def __init__(self) -> None:
        self._value: object = None
        self._seconds = 0.0

    def add(self, value: object, seconds: float) -> float:
        """Add `seconds` and return the total. Another value resets it to zero, and so does None."""
        is_same = value is not None and value == self._value
        self._value, self._seconds = value, self._seconds + seconds if is_same else 0.0
        return self._seconds


class RankProgress:
    """Judges whether a rank is stuck. A rank has no batches to count.

    It may be on one line all the time, and two samples cannot tell one long call from many at the
    same place. So this uses several signs.
    """

    def __init__(self, thread: int) -> None:
        self._thread = thread
        self._waiting, self._same_stack = _UnchangedTimer(), _UnchangedTimer()

    def seconds_stalled(self, line: Frame | None, stack: object, seconds: float) -> float:
        """Return for how long the rank has only polled, used no CPU, or had the very same stack.

        A loop of short calls is found with the same stack for some seconds, but hardly for long. A
        call that spins, as a wait for a GPU does, shows in no other way.
        """
        loops = (
            (each for each in _polling_loops(line.file) if line.line in each) if line else iter(())
        )
        sign = next(loops, None) or system.cpu_time_of_thread(self._thread)
        waiting = self._waiting.add(sign, seconds)
        same = self._same_stack.add(stack, seconds)
        return max(waiting, same if same > _SAME_STACK_SECONDS else 0.0)


@functools.lru_cache(maxsize=32)
def _polling_loops(file: str) -> list[range]:
    """Return the lines of each `while` loop in the file that only tests, sleeps and prints."""
    # Not source_index.parse, which changes the warning filters, while the user's code is running.
    with contextlib.suppress(SyntaxError, ValueError):
        return [
            range(loop.lineno, (loop.end_lineno or 0) + 1)
            for loop in ast.walk(ast.parse(source_index.text_of(file)))
            if isinstance(loop, ast.While) and not any(map(_is_work, ast.walk(loop)))
        ]
    return []


def _is_work(node: ast.AST) -> bool:
    if isinstance(node, ast.Expr):
        return not _IDLE_CALL.match(ast.unparse(node))
    return isinstance(node, ast.Store | ast.Del)
