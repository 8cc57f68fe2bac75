"""faulthandler's timer, for C code that holds the GIL and so keeps our own thread from looking.

It reads stacks without the GIL, which is safe only while no Python runs. So it is put off for as
long as any does.
"""

from __future__ import annotations

import faulthandler
import os
import threading
import time
from typing import Any

from nbsafeloader.base.patches import Patches
from nbsafeloader.status.shared_status import SharedStatus

_SECONDS = 3
_PUT_OFF_EVERY = 0.5
_DUMP_KEPT_SECONDS = 1.5  # it may have been an interrupt that ended the call


class Watchdog:
    """One for a spawned process. A forked one may have inherited a timer that it cannot cancel."""

    def __init__(self) -> None:
        self._status: SharedStatus | None = None
        self._set_timer = faulthandler.dump_traceback_later
        self._set_at = self._fired_at = 0.0
        self._lock = threading.RLock()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(
                before=self._before_fork,
                after_in_parent=lambda: self._lock.release(),
                after_in_child=self._after_fork,
            )

    def guard(self, status: SharedStatus, patches: Patches) -> None:
        def give_way(original: Any, *args: Any, **kwargs: Any) -> None:
            self._stand_down()  # there is one timer, and the user's comes first
            original(*args, **kwargs)

        patches.wrap("faulthandler:dump_traceback_later", give_way)
        patches.callback(self._stand_down)
        self._status, self._set_at = status, 0.0
        self.put_off()

    def put_off(self) -> None:
        with self._lock:
            now = time.perf_counter()
            if self._status and now - self._set_at > _PUT_OFF_EVERY:
                self._set_timer(_SECONDS, file=self._status.fd)
                if self._set_at and now - self._set_at > _SECONDS:
                    self._fired_at = now
                if now - self._fired_at > _DUMP_KEPT_SECONDS:
                    self._status.clear_log()
                self._set_at = now

    def _stand_down(self) -> None:
        with self._lock:
            if self._status:
                faulthandler.cancel_dump_traceback_later()
            self._status = None

    def _before_fork(self) -> None:
        self._lock.acquire()
        if self._status:
            faulthandler.cancel_dump_traceback_later()
            self._set_at = 0.0

    def _after_fork(self) -> None:
        self._status, self._lock = None, threading.RLock()
