"""The one background thread of a parent. It reads every channel, and runs the timers."""

from __future__ import annotations

import collections
import heapq
import itertools
import threading
import time
import traceback
from collections.abc import Callable
from multiprocessing import connection
from typing import Any

from nbsafeloader.base.errors import say
from nbsafeloader.base.system import system
from nbsafeloader.base.this_process import after_fork

Action = Callable[[], object]


class _Listener:
    def __init__(self) -> None:
        self.sources: dict[Any, Action] = {}
        self.timers: list[tuple[float, int, Action]] = []
        self.requests: collections.deque[tuple[float, Action]] = collections.deque()
        self.order = itertools.count()
        self.bell, self.ringer = connection.Pipe(duplex=False)
        self.thread = threading.Thread(target=self.run, name="nbsafeloader", daemon=True)
        self.thread.start()

    def run(self) -> None:
        while True:
            self.step(None)

    def step(self, longest: float | None) -> None:
        while self.requests:
            due, action = self.requests.popleft()
            heapq.heappush(self.timers, (due, next(self.order), action))
        if self.timers and self.timers[0][0] <= time.monotonic():
            _attempt(heapq.heappop(self.timers)[2])
            longest = 0
        elif self.timers:
            longest = min(
                self.timers[0][0] - time.monotonic(), 3600 if longest is None else longest
            )
        for source in system.wait_for([self.bell, *self.sources], 0 if self.requests else longest):
            if source is self.bell:
                self.bell.recv_bytes()
            elif source in self.sources:
                _attempt(self.sources[source])


_current: list[_Listener] = []
_lock = threading.RLock()


def call_soon(action: Action, delay: float = 0) -> None:
    if not _current:
        with _lock:
            if not _current:
                _current.append(_Listener())
    _current[0].requests.append((time.monotonic() + delay, action))
    if threading.current_thread() is not _current[0].thread:
        with _lock:
            _current[0].ringer.send_bytes(b"")


def watch(source: Any, action: Action) -> None:
    call_soon(lambda: _current[0].sources.__setitem__(source, action))


def unwatch(source: Any) -> None:
    """On the listener's thread only, which is also the one to close the source."""
    _current[0].sources.pop(source, None)


def wait(event: threading.Event, timeout: float | None) -> bool:
    """Wait for something that the listener will bring about."""
    deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
    # Garbage collection can run a DataLoader's shutdown on the listener's own thread.
    inside = bool(_current) and threading.current_thread() is _current[0].thread
    while not event.is_set() and (left := deadline - time.monotonic()) > 0:
        # In slices, since Windows does not interrupt a wait.
        _current[0].step(min(left, 0.1)) if inside else event.wait(min(left, 0.1))
    return event.is_set()


def catch_up(timeout: float = 1.0) -> None:
    """Return once everything that children have sent so far has been dealt with."""
    if _current and _current[0].sources:
        done, deadline = threading.Event(), time.monotonic() + timeout

        def check() -> None:
            if system.wait_for(list(_current[0].sources), 0) and time.monotonic() < deadline:
                call_soon(check)
            else:
                done.set()

        call_soon(check)
        wait(done, timeout)


def _attempt(action: Action) -> None:
    try:
        action()
    except Exception:  # every join depends on this thread, so it carries on
        say(f"unexpected error in the background:\n{traceback.format_exc()}")


def _reset() -> None:
    global _lock
    _lock = threading.RLock()
    _current.clear()


after_fork(_reset)
