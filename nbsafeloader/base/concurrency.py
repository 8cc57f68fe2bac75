"""Background threads that the user's code does not see.

Programs count their threads, or join all that `threading.enumerate()` lists. Ours never end by
themselves, so such a program would wait for ever.

For a thread that must never wait for a lock.

Put off a KeyboardInterrupt until a step is over, or let one end a wait.
"""

from __future__ import annotations

import _thread
import contextlib
import os
import queue
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any


class HiddenThread:
    """A daemon thread that `threading` does not list. It starts at once."""

    def __init__(self, target: Callable[[], object]) -> None:
        self._target, self._pid = target, os.getpid()
        self._ident: int | None = None
        self._ended = threading.Event()
        _thread.start_new_thread(self._run, ())

    @property
    def is_current(self) -> bool:
        return self._ident == threading.get_ident() and self.is_alive()

    def is_alive(self) -> bool:
        return self._pid == os.getpid() and not self._ended.is_set()  # a fork has no such thread

    def join(self, timeout: float | None = None) -> None:
        if self.is_alive():
            self._ended.wait(timeout)

    def _run(self) -> None:
        self._ident = threading.get_ident()
        try:
            self._target()
        finally:
            del self._target  # whoever joins may expect its objects to be free
            hide_current_thread()
            self._ended.set()


def is_gil_enabled() -> bool:
    """Without the GIL, another thread's frames change as they are read, which can crash Python."""
    return bool(getattr(sys, "_is_gil_enabled", lambda: True)())


def hide_current_thread() -> None:
    """A HiddenThread calls this before it waits.

    `threading` lists any thread that asks for `current_thread()`, as logging does. The garbage
    collector can run such code on any thread.
    """
    vars(threading).get("_active", {}).pop(threading.get_ident(), None)


def run_if_unlocked(lock: threading.RLock, action: Callable[[], object]) -> bool:
    """Whether it ran."""
    if not lock.acquire(blocking=False):
        return False
    try:
        action()
    finally:
        lock.release()
    return True


_SLICE_SECONDS = 0.1


class _DeferringHandler:
    """Stands in for the handler of SIGINT. A second interrupt goes through, in case we hang."""

    def __init__(self, handler: Callable[..., Any]) -> None:
        self.handler, self.is_pending = handler, False

    def __call__(self, *_: object) -> None:
        if self.is_pending:
            self.deliver()
        else:
            self.is_pending = True

    def deliver(self) -> None:
        if self.is_pending:
            self.is_pending = False
            self.handler(signal.SIGINT, None)


@contextlib.contextmanager
def defer_interrupts() -> Iterator[None]:
    """An interrupt that comes in here is raised at the end, or at a `checkpoint`."""
    handler = _sigint_handler()
    if not callable(handler) or isinstance(handler, _DeferringHandler):
        yield
        return
    deferral = _DeferringHandler(handler)
    try:
        signal.signal(signal.SIGINT, deferral)
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        deferral.deliver()


def deliver_deferred_interrupt() -> None:
    """For a wait, at a moment when it can be given up."""
    if isinstance(deferral := _sigint_handler(), _DeferringHandler):
        deferral.deliver()


def wait_interruptibly(wait: Callable[[float], object], timeout: float | None) -> bool:
    """Call `wait(seconds)` until it answers true. On Windows, no interrupt wakes a longer wait."""
    deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
    while not wait(min(max(deadline - time.monotonic(), 0), _SLICE_SECONDS)):
        if time.monotonic() >= deadline:
            return False
        deliver_deferred_interrupt()
    return True


def get_interruptibly(
    get: Callable[[float], Any], timeout: float | None, too_early: type[Exception] = queue.Empty
) -> Any:
    """The same, for a wait that returns a value or raises."""
    deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
    while True:
        try:
            return get(min(max(deadline - time.monotonic(), 0), _SLICE_SECONDS))
        except too_early as error:
            if time.monotonic() >= deadline or error.__cause__:  # a pool's task has raised it
                raise
        deliver_deferred_interrupt()


def stop_deferring_interrupts() -> None:
    """For a process that was forked inside `deferred`, and so never leaves it."""
    if isinstance(deferral := _sigint_handler(), _DeferringHandler):
        signal.signal(signal.SIGINT, deferral.handler)


def _sigint_handler() -> Any:
    """Only the main thread is ever interrupted."""
    is_main = threading.get_ident() == threading.main_thread().ident  # see `threads.hide_again`
    return signal.getsignal(signal.SIGINT) if is_main else None
