"""The one background thread of a parent. It reads every channel, and runs the timers."""

from __future__ import annotations

import collections
import contextlib
import heapq
import itertools
import threading
import time
import traceback
from collections.abc import Callable
from multiprocessing import connection
from typing import Any, Protocol

from nbsafeloader.base import concurrency
from nbsafeloader.base.errors import WorkerError, describe_error, print_notice
from nbsafeloader.base.system import system

Action = Callable[[], object]
_WAIT_ATTEMPTS = 3
_LONGEST_WAIT_SECONDS = 5.0  # a garbage collection may add a request just as the wait begins
_RETRY_SECONDS = 0.1


class Watcher(Protocol):
    def read(self, source: Any) -> None:
        """`source` is ready."""

    def dismiss(self) -> None:
        """This process is ending."""

    def lose(self, reason: str) -> None:
        """Nothing more will be read for it. It must end its process, and wake all who wait."""


class Listener:
    """It lasts until it is closed, or its wait fails for good. Then every watcher is lost.

    Its thread alone touches the sources and timers, and calls the watchers. Other threads come in
    through `call_soon`. Nothing on its thread may wait for it, or for a lock that a waiter holds.
    """

    def __init__(self) -> None:
        self.failure: str | None = None
        self._is_open = True
        self.watchers: set[Watcher] = set()
        self._sources: dict[Any, Watcher] = {}
        self._timers: list[tuple[float, int, Action]] = []
        self._requests: collections.deque[tuple[float, Action]] = collections.deque()
        self._order = itertools.count()
        self._bell, self._ringer = connection.Pipe(duplex=False)
        self._ringing = threading.RLock()
        self._thread = concurrency.HiddenThread(self._run)

    @property
    def is_this_thread(self) -> bool:
        return self._thread.is_current

    def call_soon(self, action: Action, delay: float = 0) -> None:
        if self.failure is None:
            self._requests.append((time.monotonic() + delay, action))
            if not self.is_this_thread:
                with self._ringing, contextlib.suppress(OSError):  # it is failing
                    self._ringer.send_bytes(b"")

    def watch(self, watcher: Watcher, *sources: Any) -> None:
        def add() -> None:
            if watcher in self.watchers:
                self._sources.update(dict.fromkeys(sources, watcher))

        self.watchers.add(watcher)
        self.call_soon(add)
        if self.failure:
            self.lose(watcher, self.failure)

    def unwatch(self, source: Any) -> None:
        """On the listener's thread only, and before the source is closed."""
        self._sources.pop(source, None)

    def close(self) -> None:
        """On the listener's thread only, once it has no watchers."""
        self._is_open = False

    def wait(self, event: threading.Event, timeout: float | None) -> bool:
        """Wait for something that the listener will bring about.

        Garbage collection can run a join on the listener's own thread, in the middle of a
        message. That one does not wait.
        """

        def is_over(seconds: float) -> bool:
            if self.failure and not self._thread.is_alive() and not event.is_set():
                raise WorkerError(self.failure)
            return self.is_this_thread or event.wait(seconds)

        return event.is_set() or (
            concurrency.wait_interruptibly(is_over, timeout) and event.is_set()
        )

    def catch_up(self, timeout: float = 1.0) -> None:
        """Return once everything that children have sent so far has been dealt with."""
        done, deadline = threading.Event(), time.monotonic() + timeout

        def check() -> None:
            if system.wait_for(list(self._sources), 0) and time.monotonic() < deadline:
                self.call_soon(check)
            else:
                done.set()

        if self.watchers:
            self.call_soon(check)
            with contextlib.suppress(WorkerError):  # it has been said
                self.wait(done, timeout)

    def _run(self) -> None:
        try:
            while self._is_open:
                self._step()
            with self._ringing:
                self._ringer.close()
                self._bell.close()
        except BaseException as error:
            self.failure = (
                f"the thread that watches child processes failed ({describe_error(error)}), so they "
                "were ended. Run the cell again. If this repeats, look for code that closes file "
                "descriptors which it did not open."
            )
            _say(self.failure)
            for watcher in list(self.watchers):
                self.lose(watcher, self.failure)

    def _step(self) -> None:
        while self._requests:
            due, action = self._requests.popleft()
            heapq.heappush(self._timers, (due, next(self._order), action))
        while self._timers and self._timers[0][0] <= time.monotonic():
            self._attempt(heapq.heappop(self._timers)[2])
        left = self._timers[0][0] - time.monotonic() if self._timers else _LONGEST_WAIT_SECONDS
        may_wait = self._is_open and not self._requests
        longest = min(max(left, 0), _LONGEST_WAIT_SECONDS) if may_wait else 0
        concurrency.hide_current_thread()
        for source in self._ready(longest):
            if source is self._bell:
                self._bell.recv_bytes()
            elif (watcher := self._sources.get(source)) and (
                error := self._attempt(watcher.read, source)
            ):
                self.lose(
                    watcher,
                    f"its messages to this process arrived damaged ({describe_error(error)}).",
                )

    def _ready(self, longest: float) -> list[Any]:
        sources = [self._bell, *self._sources]
        for _ in range(_WAIT_ATTEMPTS - 1):
            with contextlib.suppress(Exception):  # a passing one must not cost a training run
                return system.wait_for(sources, longest)
            time.sleep(_RETRY_SECONDS)
        return system.wait_for(sources, longest)

    def lose(self, watcher: Watcher, reason: str) -> None:
        self._sources = {each: own for each, own in self._sources.items() if own is not watcher}
        self._attempt(watcher.lose, reason)
        self.watchers.discard(watcher)

    def _attempt(self, action: Callable[..., object], *args: Any) -> Exception | None:
        try:
            action(*args)
        except Exception as error:
            _say(
                "a background thread of ours failed. If workers misbehave, restart the kernel. "
                f"Please report this error:\n{traceback.format_exc()}"
            )
            return error
        return None


def _say(text: str) -> None:
    with contextlib.suppress(OSError, ValueError):  # the user has closed the stream
        print_notice(text)
