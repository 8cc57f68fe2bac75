"""The parent's one background thread, which reads every child's channel and runs the timers.

One such timer, `close_when_unused`, ends idle processes and caches.
"""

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
from nbsafeloader.base.this_process import this_process
from nbsafeloader.processes.parent.cell_output import CellOutput

Action = Callable[[], object]
_WAIT_ATTEMPTS = 3
_LONGEST_WAIT_SECONDS = 5.0  # a garbage collection may add a request just as the wait begins
_RETRY_SECONDS = 0.1
_IDLE_CHECK_SECONDS = 0.5


class Watcher(Protocol):
    """What the listener reads for. In practice, an `Interpreter`."""

    def read(self, source: Any) -> None: ...

    def dismiss(self) -> None:
        """Let the child process go, since the parent is exiting."""

    def abort(self, reason: str) -> None:
        """End the child process and wake all who wait for it, since nothing more will be read."""


class Listener:
    """An event loop on a hidden thread. The Supervisor has one, and replaces it if it fails.

    It runs until it is closed, or until its wait fails for good, which aborts every watcher. Its
    thread alone touches the sources and timers, and calls the watchers. Other threads come in
    through `call_soon`. No code on its thread may wait for the listener, or for a lock that a
    waiting thread holds.
    """

    def __init__(self, output: CellOutput) -> None:
        self.output = output  # where the watchers show what children write
        self.failure: str | None = None
        self._is_open = True
        self.watchers: set[Watcher] = set()
        self._sources: dict[Any, Watcher] = {}
        self._timers: list[tuple[float, int, Action]] = []
        self._requests: collections.deque[tuple[float, Action]] = collections.deque()
        self._sequence = itertools.count()
        self._wake_reader, self._wake_writer = connection.Pipe(duplex=False)
        self._wake_lock = threading.RLock()
        self._thread = concurrency.HiddenThread(self._run)

    @property
    def is_this_thread(self) -> bool:
        return self._thread.is_current

    def call_soon(self, action: Action, delay: float = 0) -> None:
        """Run `action` on the listener's thread after `delay` seconds. Any thread may call this."""
        if self.failure is None:
            self._requests.append((time.monotonic() + delay, action))
            if not self.is_this_thread:
                with self._wake_lock, contextlib.suppress(OSError):  # the listener is failing
                    self._wake_writer.send_bytes(b"")

    def watch(self, watcher: Watcher, *sources: Any) -> None:
        """Call `watcher.read(source)` whenever one of the `sources` is ready."""

        def add() -> None:
            if watcher in self.watchers:
                self._sources.update(dict.fromkeys(sources, watcher))

        self.watchers.add(watcher)
        self.call_soon(add)
        if self.failure:
            self.abort(watcher, self.failure)

    def unwatch(self, source: Any) -> None:
        """Stop watching `source`. Call this on the listener's thread, before closing the source."""
        self._sources.pop(source, None)

    def close(self) -> None:
        """End the thread. Call this on the listener's thread, once it has no watchers."""
        self._is_open = False

    def wait(self, event: threading.Event, timeout: float | None) -> bool:
        """Wait for an `event` that the listener will set. Raises WorkerError if the listener fails.

        Garbage collection can run a join on the listener's own thread, in the middle of a message.
        There this returns at once.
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
            with contextlib.suppress(WorkerError):  # the failure has been printed
                self.wait(done, timeout)

    def _run(self) -> None:
        try:
            while self._is_open:
                self._step()
            with self._wake_lock:
                self._wake_writer.close()
                self._wake_reader.close()
        except BaseException as error:
            self.failure = (
                f"the thread that watches child processes failed ({describe_error(error)}), so "
                "they were ended. Run the cell again. If this repeats, look for code that closes "
                "file descriptors which it did not open."
            )
            _print_notice(self.failure)
            for watcher in list(self.watchers):
                self.abort(watcher, self.failure)

    def _step(self) -> None:
        while self._requests:
            due, action = self._requests.popleft()
            heapq.heappush(self._timers, (due, next(self._sequence), action))
        while self._timers and self._timers[0][0] <= time.monotonic():
            self._call_guarded(heapq.heappop(self._timers)[2])
        left = self._timers[0][0] - time.monotonic() if self._timers else _LONGEST_WAIT_SECONDS
        may_wait = self._is_open and not self._requests
        timeout = min(max(left, 0), _LONGEST_WAIT_SECONDS) if may_wait else 0
        concurrency.hide_current_thread()
        for source in self._wait_for_sources(timeout):
            if source is self._wake_reader:
                self._wake_reader.recv_bytes()
            elif watcher := self._sources.get(source):
                error = self._call_guarded(watcher.read, source)
                if error:
                    why = f"its messages to this process arrived damaged ({describe_error(error)})."
                    self.abort(watcher, why)

    def _wait_for_sources(self, timeout: float) -> list[Any]:
        sources = [self._wake_reader, *self._sources]
        for _ in range(_WAIT_ATTEMPTS - 1):
            with contextlib.suppress(Exception):  # a brief failure must not cost a training run
                return system.wait_for(sources, timeout)
            time.sleep(_RETRY_SECONDS)
        return system.wait_for(sources, timeout)

    def abort(self, watcher: Watcher, reason: str) -> None:
        self._sources = {each: own for each, own in self._sources.items() if own is not watcher}
        self._call_guarded(watcher.abort, reason)
        self.watchers.discard(watcher)

    def _call_guarded(self, action: Callable[..., object], *args: Any) -> Exception | None:
        """Call `action`, and print and return any error, so that the loop goes on."""
        try:
            action(*args)
        except Exception as error:
            _print_notice(
                "a background thread of ours failed. If workers misbehave, restart the kernel. "
                f"Please report this error:\n{traceback.format_exc()}"
            )
            return error
        return None


class IdleResource(Protocol):
    """A process or cache that is kept only to make the next start quicker."""

    last_used: float
    is_closed: bool

    def make_room(self) -> None:
        """Drop whatever no longer fits in our share of free memory."""

    def close(self) -> None: ...


def close_when_unused(
    resource: IdleResource,
    listener: Listener,
    start_lock: threading.RLock,
    is_in_use: Callable[[], bool] = lambda: False,
) -> None:
    """Have the listener close `resource` once it has been unused for `idle_seconds`.

    Until then, the listener has it `make_room` twice a second. Neither happens while `start_lock`
    is held.
    """

    def check(idle_seconds: float) -> None:
        if in_use := is_in_use():
            resource.last_used = time.monotonic()
        is_due = not in_use and time.monotonic() - resource.last_used >= idle_seconds
        tend = resource.close if is_due else resource.make_room
        if not resource.is_closed:
            with contextlib.suppress(OSError):  # no descriptor is left to read free memory with
                concurrency.run_if_unlocked(start_lock, tend)
        if not resource.is_closed:
            check_later(idle_seconds)

    def check_later(idle_seconds: float) -> None:
        with contextlib.suppress(ValueError):  # a loader's next start says what is wrong with it
            idle_seconds = this_process.settings.read("idle_seconds")
        delay = min(max(idle_seconds / 4, 0.1), _IDLE_CHECK_SECONDS)
        listener.call_soon(lambda: check(idle_seconds), delay)

    check_later(1)


def _print_notice(text: str) -> None:
    with contextlib.suppress(OSError, ValueError):  # the user has closed the stream
        print_notice(text)
