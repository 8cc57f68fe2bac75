"""A thread that looks at a worker's or a rank's stack now and then: where it is, and since when."""

from __future__ import annotations

import collections
import contextlib
import random
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

from nbsafeloader.processes.child import progress
from nbsafeloader.processes.child.watchdog import Watchdog
from nbsafeloader.status import frames, source_calls
from nbsafeloader.status.frames import Frame
from nbsafeloader.status.shared_status import LOADING, SharedStatus

_FIRST_PAUSE, _LONGEST_PAUSE, _SLOWING = 0.02, 0.1, 1.03
_LONG_SECONDS = 1
_LINES_TOLD = 8
_USUAL_TURN, _SHORT_TURN = 0.005, 0.0001  # with the GIL, as sys.setswitchinterval() has it


class Watch:
    """It lasts for one job, and writes the notes that `status.children` reads."""

    def __init__(self, status: SharedStatus, watchdog: Watchdog | None) -> None:
        self._status, self._watchdog = status, watchdog
        self._main = threading.get_ident()
        self._ended = threading.Event()
        self._chance = random.Random(time.perf_counter_ns())  # or it might keep step with a loop
        self._calls: dict[Frame, dict[str, float]] = {}  # seconds, by line and by the call under it
        self._step: object = None
        self._notes: dict[str, Any] = {"seen": time.perf_counter(), "looks": 0, "seconds": 0.0}
        self._thread = threading.Thread(None, self._run, "nbsafeloader-watch", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._ended.set()
        self._thread.join()

    def _run(self) -> None:
        pause = _FIRST_PAUSE
        while not self._ended.wait(pause * self._chance.uniform(0.5, 1.5)):
            if self._watchdog:
                self._watchdog.put_off()
            with _short_turns(self._status.state in LOADING) as are_short:
                if are_short and self._ended.wait(self._chance.uniform(0.001, 0.01)):
                    return
                innermost = sys._current_frames()[self._main]
                state, sample = self._status.state, self._status.sample
                place = innermost.f_code, innermost.f_lasti
                stack = _stack(innermost) if state != "waiting" else []
            del innermost  # it holds the user's objects
            self._note(state, sample, stack, place)
            pause = min(pause * _SLOWING, _LONGEST_PAUSE)

    def _note(self, state: str, sample: str, stack: list[Frame], place: tuple[Any, int]) -> None:
        notes, now = self._notes, time.perf_counter()
        line = frames.users_line(stack) if state == "unpacking" else frames.best_line(stack)
        call = frames.call_under(line, stack) if line else ""
        if state in LOADING:
            seconds = now - notes["seen"]
            notes.update(looks=notes["looks"] + 1, seconds=notes["seconds"] + seconds)
            if line and state != "sending":
                self._count(line, call or source_calls.called_at(*place), seconds)
        step = progress.of_rank(line) if state == "running" else (self._status.batches, sample)
        if (state, step) != self._step:
            self._step, notes["since"] = (state, step), now
        notes["seen"], notes["state"], notes["sample"] = now, state, sample
        notes["line"] = f"{line}{f' (in {call})' * bool(call)}" if line else ""
        if line and now - notes["since"] > _LONG_SECONDS:  # an interrupt must not erase this
            notes["long"] = {
                key: notes[key] for key in ("since", "seen", "state", "sample", "line")
            }
        self._status.write_notes(notes)

    def _count(self, line: Frame, call: str, seconds: float) -> None:
        self._calls.setdefault(line, collections.defaultdict(float))[call] += seconds
        totals = [(sum(calls.values()), each, calls) for each, calls in self._calls.items()]
        self._notes["lines"] = [
            (each.place, each.code, max(calls, key=calls.__getitem__), total)
            for total, each, calls in sorted(totals, reverse=True)[:_LINES_TOLD]
        ]


def _stack(innermost: FrameType) -> list[Frame]:
    return frames.of_the_job(
        Frame(frame.f_code.co_filename, line or 0, frame.f_code.co_name)
        for frame, line in traceback.walk_stack(innermost)
    )


@contextlib.contextmanager
def _short_turns(are_wanted: bool) -> Iterator[bool]:
    """With usual ones we would get the GIL mostly where the worker lets go of it, as in a read."""
    if not are_wanted or round(sys.getswitchinterval(), 5) != _USUAL_TURN:
        yield False
        return
    sys.setswitchinterval(_SHORT_TURN)
    ours = sys.getswitchinterval()
    try:
        yield True
    finally:
        if sys.getswitchinterval() == ours:
            sys.setswitchinterval(_USUAL_TURN)
