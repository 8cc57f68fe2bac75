"""Put off a KeyboardInterrupt until a step that must not be left half done is over."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any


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


def stop_deferring() -> None:
    """For a process that was forked inside `deferred`, and so never leaves it."""
    if isinstance(deferral := _handler(), _Deferral):
        signal.signal(signal.SIGINT, deferral.handler)


def _handler() -> Any:
    """Only the main thread is ever interrupted."""
    is_main = threading.current_thread() is threading.main_thread()
    return signal.getsignal(signal.SIGINT) if is_main else None
