"""A thread that looks at a worker's or a rank's stack now and then: where it is, and for how long.

It only informs, so it changes nothing in the process, even where that would make it more precise.

Whether a rank gets anywhere. It has no batches to count, and may be on one line all the time.
"""

from __future__ import annotations

import ast
import collections
import contextlib
import functools
import gc
import itertools
import linecache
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
from nbsafeloader.base.system import system
from nbsafeloader.status import frames
from nbsafeloader.status.frames import Frame
from nbsafeloader.status.shared_status import BUSY, LOADING, SharedStatus

_FIRST_PAUSE, _LONGEST_PAUSE, _SLOWING = 0.02, 0.1, 1.03
_LONGEST_IDLE_GAP = 0.5  # between looks. In a longer one, the process was probably suspended.
_LONG_SECONDS = 1
_LINES_TOLD = 8
Stack = list[tuple[CodeType, int, int | None]]  # with each offset and line, innermost first


class StackSampler:
    """It lasts for one job, and writes the heartbeat and the notes that `status.children` reads."""

    def __init__(self, status: SharedStatus) -> None:
        self._status, self._main = status, threading.get_ident()
        self._ended = threading.Event()
        self._chance = random.Random(time.perf_counter_ns())  # or it might keep step with a loop
        self._calls: dict[Frame, dict[str, float]] = {}  # seconds, by line and by the call under it
        self._on_task, self._rank = Stopwatch(), RankProgress(self._main)
        self._cpu_seconds, self._has_seen_users_code = time.process_time(), False
        self._notes: dict[str, Any] = {"seen": time.perf_counter(), "looks": 0, "seconds": 0.0}
        status.beat()
        self._thread = concurrency.HiddenThread(self._run)

    def close(self) -> None:
        self._ended.set()
        self._thread.join()

    def _run(self) -> None:
        pause = _FIRST_PAUSE
        try:
            while not self._ended.wait(pause * self._chance.uniform(0.5, 1.5)):
                self._status.beat()
                self._look()
                concurrency.hide_current_thread()
                pause = min(pause * _SLOWING, _LONGEST_PAUSE)
        finally:
            self._status.stop_beating()

    def _look(self) -> None:
        notes, state, sample = self._notes, self._status.state, self._status.sample
        raw = read_stack(self._main) if state != "waiting" else []
        stack = frames.job_frames(Frame(c.co_filename, row or 0, c.co_name) for c, _, row in raw)
        line = (
            frames.innermost_user_frame(stack)
            if state == "unpacking"
            else frames.most_relevant_frame(stack)
        )
        call = frames.library_call_under(line, stack) if line else ""
        seconds = self._seconds_since_last_look()
        if state in LOADING:
            notes.update(looks=notes["looks"] + 1, seconds=notes["seconds"] + seconds)
            if line and state != "sending":
                self._count(line, call or frames.callee_at(*raw[0][:2]), seconds)
        if state == "running":
            notes["stayed"] = self._rank.seconds_without(line, raw or None, seconds)
        else:
            notes["stayed"] = self._on_task.add((state, self._status.batches, sample), seconds)
        notes["state"], notes["sample"] = state, sample
        unknown = (
            "" if concurrency.is_gil_enabled() else "a line that cannot be read without the GIL"
        )
        notes["line"] = f"{line}{f' (in {call})' * bool(call)}" if line else unknown
        if line and state in BUSY:
            self._note_last_line(is_users=frames.innermost_user_frame(stack) is not None)
        if notes["line"] and notes["stayed"] > _LONG_SECONDS:  # an interrupt must not erase this
            kept = "stayed", "seen", "state", "sample", "line"
            notes["long"] = {key: notes[key] for key in kept}
        self._status.write_stack_report(notes)

    def _seconds_since_last_look(self) -> float:
        """Without the time for which the process was suspended, or the machine slept."""
        now, cpu_seconds = time.perf_counter(), time.process_time()
        gap, computed = now - self._notes["seen"], cpu_seconds - self._cpu_seconds
        self._notes["seen"], self._cpu_seconds = now, cpu_seconds
        return float(min(gap, max(computed, _LONGEST_IDLE_GAP)))

    def _note_last_line(self, is_users: bool) -> None:
        """For the parent to show if this thread falls silent. The user's own line says most."""
        if is_users or not self._has_seen_users_code:
            self._notes["last_line"], self._has_seen_users_code = self._notes["line"], is_users

    def _count(self, line: Frame, call: str, seconds: float) -> None:
        self._calls.setdefault(line, collections.defaultdict(float))[call] += seconds
        totals = [(sum(calls.values()), each, calls) for each, calls in self._calls.items()]
        self._notes["lines"] = [
            (each.place, each.code, max(calls, key=calls.__getitem__), total)
            for total, each, calls in sorted(totals, reverse=True)[:_LINES_TOLD]
        ]


def read_stack(thread: int) -> Stack:
    """Another thread's stack, with no frame in it. It is empty where there is no GIL.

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
    return itertools.starmap(function, [()])


_IDLE_CALL = re.compile(r"[\w.]*\b(sleep|print)\(")
_SAME_STACK_SECONDS = 30


class Stopwatch:
    """How long something has stayed the same."""

    def __init__(self) -> None:
        self._value: object = None
        self._seconds = 0.0

    def add(self, value: object, seconds: float) -> float:
        """Another value starts it again, and so does None."""
        is_same = value is not None and value == self._value
        self._value, self._seconds = value, self._seconds + seconds if is_same else 0.0
        return self._seconds


class RankProgress:
    """Two looks cannot tell one long call from many at the same place, so it takes more signs."""

    def __init__(self, thread: int) -> None:
        self._thread = thread
        self._waiting, self._same_stack = Stopwatch(), Stopwatch()

    def seconds_without(self, line: Frame | None, stack: object, seconds: float) -> float:
        """For how long it has only polled, or used no CPU, or had the very same stack.

        A loop of short calls is found at the same place for some seconds, but hardly for long. A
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
    """The lines of each `while` loop that only tests, sleeps and prints."""
    with contextlib.suppress(SyntaxError, ValueError):
        return [
            range(loop.lineno, (loop.end_lineno or 0) + 1)
            for loop in ast.walk(ast.parse("".join(linecache.getlines(file))))
            if isinstance(loop, ast.While) and not any(map(_is_work, ast.walk(loop)))
        ]
    return []


def _is_work(node: ast.AST) -> bool:
    if isinstance(node, ast.Expr):
        return not _IDLE_CALL.match(ast.unparse(node))
    return isinstance(node, ast.Store | ast.Del)
