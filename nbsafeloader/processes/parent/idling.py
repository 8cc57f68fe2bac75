"""Let kept processes go once they have been unused for `idle_seconds`, or memory runs short."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterable
from typing import Protocol

from nbsafeloader.base.concurrency import run_if_unlocked
from nbsafeloader.base.this_process import this_process
from nbsafeloader.processes.parent.child_handle import Child
from nbsafeloader.processes.parent.listener import Listener
from nbsafeloader.processes.protocol import Role

_CHECK_SECONDS = 0.5


class Kept(Protocol):
    last_used: float
    is_closed: bool

    def make_room(self) -> None:
        """Let go of what no longer fits the budget."""

    def close(self) -> None: ...


def close_when_unused(
    kept: Kept, listener: Listener, starting: threading.RLock, users: Iterable[Child] = ()
) -> None:
    """The listener closes it, but not while `starting` is held. A worker or rank is a use."""

    def check(patience: float) -> None:
        if in_use := any(each.role in (Role.WORKER, Role.RANK) for each in list(users)):
            kept.last_used = time.monotonic()
        is_due = not in_use and time.monotonic() - kept.last_used >= patience
        if not kept.is_closed:
            with contextlib.suppress(OSError):  # no descriptor is left to read free memory with
                run_if_unlocked(starting, kept.close if is_due else kept.make_room)
        if not kept.is_closed:
            check_later(patience)

    def check_later(patience: float) -> None:
        with contextlib.suppress(ValueError):  # a loader's next start says what is wrong with it
            patience = this_process.settings.read("idle_seconds")
        listener.call_soon(lambda: check(patience), min(max(patience / 4, 0.1), _CHECK_SECONDS))

    check_later(1)
