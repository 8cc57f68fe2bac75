"""A child's end of its channel: orders in, reports out, and the end if the parent goes."""

from __future__ import annotations

import contextlib
import os
import queue
import sys
import threading
import time
import traceback

from nbsafeloader.base.system import system
from nbsafeloader.objects import origins
from nbsafeloader.processes.channel import Channel, Packet
from nbsafeloader.processes.child import streams
from nbsafeloader.processes.protocol import Delivered, Message, RankStatus, Reporting

_BEAT_SECONDS = 0.5
_STUCK_SECONDS = 5
_LEAVING_SECONDS = 5


class Uplink:
    """It lasts as long as the process. Its thread alone receives; any thread may send."""

    def __init__(self, channel: Channel, tied: bool, parent_sentinel: int | None) -> None:
        """`tied`: this process must not outlive its parent."""
        self.parent_sentinel = parent_sentinel
        self.reporting = Reporting()  # the running job's
        self.is_between_jobs = False  # and so has exit handlers to run when it is dismissed
        self._channel, self._tied = channel.kept_from_forks(), tied
        self._orders: queue.SimpleQueue[Packet | None] = queue.SimpleQueue()
        if tied:
            system.die_with(parent_sentinel)
        threading.Thread(target=self._attend, name="nbsafeloader-uplink", daemon=True).start()

    def send(self, message: Message) -> None:
        with contextlib.suppress(OSError):  # nobody is listening any more
            self._channel.send(message)

    def next_order(self) -> Packet | None:
        """None if the parent has hung up."""
        return self._orders.get()

    def report_status(self) -> None:
        if (look := self.reporting.own_children) and (snapshot := look()).loaders:
            self.send(RankStatus(snapshot))

    def _attend(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                if self._channel.pipe.poll(_BEAT_SECONDS):
                    self._take_order()
                else:
                    self._beat()
        self._orders.put(None)
        if self._tied:
            deadline = time.monotonic() + _LEAVING_SECONDS
            while self.is_between_jobs and time.monotonic() < deadline:
                time.sleep(0.01)
            os._exit(1)

    def _take_order(self) -> None:
        packet = self._channel.receive()
        if packet.handles:  # now, since an import may keep the main thread for seconds
            self.send(Delivered())
        self._orders.put(packet)

    def _beat(self) -> None:
        streams.release_unfinished_lines(older_than=_BEAT_SECONDS)
        self.report_status()
        status = self.reporting.status
        if status and status.state == "loading" and status.seconds_in_state > _STUCK_SECONDS:
            status.line = _current_line()


def _current_line() -> str:
    """The innermost line of the user's own code, or else the innermost of all."""
    frame = sys._current_frames()[threading.main_thread().ident or 0]
    frames = [outer for outer, _ in traceback.walk_stack(frame)]
    own = next((each for each in frames if origins.is_user_namespace(each.f_globals)), frame)
    place = traceback.extract_stack(own, limit=1)[0]
    return f"{place.name}, line {place.lineno}: {place.line}"
