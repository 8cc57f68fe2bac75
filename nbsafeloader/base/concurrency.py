"""Hidden background threads, and control over when a KeyboardInterrupt is raised.

Used in parents and children alike. A step that must not be cut in half defers interrupts, and a
long wait is done in short turns so that an interrupt can end it.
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

_POLL_SECONDS = 0.1  # the longest that an interrupt waits to be noticed


class HiddenThread:
    """A daemon thread that `threading.enumerate()` does not list. It starts at once.

    Programs count their threads, or join all that are listed. Our background threads never end by
    themselves, so such a program would wait for ever.
    """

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


def hide_current_thread() -> None:
    """Remove the calling thread from `threading`'s list. A HiddenThread calls this before it waits.

    `threading` lists any thread that calls `current_thread()`, as logging does, and the garbage
    collector can run such code on any thread.
    """
    vars(threading).get("_active", {}).pop(threading.get_ident(), None)


def is_main_thread() -> bool:
    # Not current_thread(), which would make `threading` list a HiddenThread.
    return threading.get_ident() == threading.main_thread().ident


def is_gil_enabled() -> bool:
    """Return whether the GIL is on, which makes it safe to read another thread's stack.

    Without the GIL, frames change while they are read, which can crash Python.
    """
    return bool(getattr(sys, "_is_gil_enabled", lambda: True)())


def run_if_unlocked(lock: threading.RLock, action: Callable[[], object]) -> bool:
    """Run `action` under `lock` if that needs no wait, and return whether it ran."""
    if not lock.acquire(blocking=False):
        return False
    try:
        action()
    finally:
        lock.release()
    return True


@contextlib.contextmanager
def defer_interrupts() -> Iterator[None]:
    """Hold back a KeyboardInterrupt until the block ends or calls `deliver_deferred_interrupt`.

    A second interrupt is raised at once, in case the block hangs. Nested blocks leave the delivery
    to the outermost one. On other threads than the main one, this does nothing.
    """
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
    """Raise the interrupt that is being held back, if any. Call it where giving up is safe."""
    if isinstance(deferral := _sigint_handler(), _DeferringHandler):
        deferral.deliver()


def stop_deferring_interrupts() -> None:
    """Restore the SIGINT handler in a fork, which never leaves its `defer_interrupts` block."""
    if isinstance(deferral := _sigint_handler(), _DeferringHandler):
        signal.signal(signal.SIGINT, deferral.handler)


def wait_interruptibly(wait: Callable[[float], object], timeout: float | None) -> bool:
    """Call `wait(seconds)` until it returns a true value, or return False after `timeout`.

    Each call is short, because on Windows an interrupt does not wake a blocking wait.
    """
    deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
    while not wait(min(max(deadline - time.monotonic(), 0), _POLL_SECONDS)):
        if time.monotonic() >= deadline:
            return False
        deliver_deferred_interrupt()
    return True


def get_interruptibly(
    get: Callable[[float], Any], timeout: float | None, too_early: type[Exception] = queue.Empty
) -> Any:
    """Like `wait_interruptibly`, for a `get(seconds)` that returns or raises `too_early`."""
    deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
    while True:
        try:
            return get(min(max(deadline - time.monotonic(), 0), _POLL_SECONDS))
        except too_early as error:
            # An error with a cause was raised by a pool's task, and is no timeout of ours.
            if time.monotonic() >= deadline or error.__cause__:
                raise
        deliver_deferred_interrupt()


class _DeferringHandler:
    """A SIGINT handler that remembers the first interrupt, and passes a second to `handler`."""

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


def _sigint_handler() -> Any:
    """Return the SIGINT handler, or None off the main thread, which is never interrupted."""
    return signal.getsignal(signal.SIGINT) if is_main_thread() else None
