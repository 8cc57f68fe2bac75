"""A child's end of its channel: orders in, reports out, and the end if the parent goes."""

from __future__ import annotations

import contextlib
import os
import queue
import sys
import threading
import traceback
from typing import Any

from nbsafeloader.base.system import system
from nbsafeloader.base.this_process import after_fork
from nbsafeloader.objects import origins
from nbsafeloader.processes.channel import Channel, Raw, load
from nbsafeloader.processes.child import streams
from nbsafeloader.status import board
from nbsafeloader.status.shared_status import SharedStatus

_BEAT_SECONDS = 0.5
_STUCK_SECONDS = 5


class Uplink:
    def __init__(self, channel: Channel, tied: bool, parent_sentinel: int | None) -> None:
        """`tied`: this process must not outlive its parent."""
        self.channel, self.parent_sentinel = channel.kept_from_forks(), parent_sentinel
        self.status: SharedStatus | None = None
        self.is_rank = False
        self.handles_received = 0  # with the latest order
        self._tied = tied
        self._orders: queue.SimpleQueue[Raw | None] = queue.SimpleQueue()
        if tied:
            system.die_with(parent_sentinel)
        current[:] = [self]
        threading.Thread(target=self._attend, name="nbsafeloader-uplink", daemon=True).start()

    def send(self, *message: Any) -> None:
        with contextlib.suppress(OSError):  # nobody is listening any more
            self.channel.send(*message)

    def next_order(self) -> Any:
        if (raw := self._orders.get()) is None:
            os._exit(1)
        self.handles_received = len(raw[1])
        return load(raw)

    def report_status(self) -> None:
        if self.is_rank and (snapshot := board.snapshot()).loaders:
            self.send("status", snapshot)

    def _attend(self) -> None:
        try:
            while True:
                if self.channel.pipe.poll(_BEAT_SECONDS):
                    self._orders.put(self.channel.receive_raw())
                else:
                    self._beat()
        except (EOFError, OSError):
            if self._tied:
                os._exit(1)
            self._orders.put(None)

    def _beat(self) -> None:
        streams.release_unfinished_lines(all_of_them=False)
        self.report_status()
        status = self.status
        if status and status.state == "loading" and status.seconds_in_state > _STUCK_SECONDS:
            status.line = _current_line()


current: list[Uplink] = []


def _current_line() -> str:
    """The innermost line of the user's own code, or else the innermost of all."""
    frame = sys._current_frames()[threading.main_thread().ident or 0]
    frames = [outer for outer, _ in traceback.walk_stack(frame)]
    own = next((each for each in frames if origins.is_user_namespace(each.f_globals)), frame)
    place = traceback.extract_stack(own, limit=1)[0]
    return f"{place.name}, line {place.lineno}: {place.line}"


after_fork(current.clear)
