"""Put off a KeyboardInterrupt until a step is over, or let one end a wait."""

from __future__ import annotations

import contextlib
import queue
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

_SLICE_SECONDS = 0.1


class _Deferral:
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
def deferred() -> Iterator[None]:
    """An interrupt that comes in here is raised at the end, or at a `checkpoint`."""
    handler = _handler()
    if not callable(handler) or isinstance(handler, _Deferral):
        yield
        return
    deferral = _Deferral(handler)
    try:
        signal.signal(signal.SIGINT, deferral)
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        deferral.deliver()


def checkpoint() -> None:
    """For a wait, at a moment when it can be given up."""
    if isinstance(deferral := _handler(), _Deferral):
        deferral.deliver()


def wait_in_slices(wait: Callable[[float], object], timeout: float | None) -> bool:
    """Call `wait(seconds)` until it answers true. On Windows, no interrupt wakes a longer wait."""
    deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
    while not wait(min(max(deadline - time.monotonic(), 0), _SLICE_SECONDS)):
        if time.monotonic() >= deadline:
            return False
        checkpoint()
    return True


def get_in_slices(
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
        checkpoint()


def stop_deferring() -> None:
    """For a process that was forked inside `deferred`, and so never leaves it."""
    if isinstance(deferral := _handler(), _Deferral):
        signal.signal(signal.SIGINT, deferral.handler)


def _handler() -> Any:
    """Only the main thread is ever interrupted."""
    is_main = threading.get_ident() == threading.main_thread().ident  # see `threads.hide_again`
    return signal.getsignal(signal.SIGINT) if is_main else None
