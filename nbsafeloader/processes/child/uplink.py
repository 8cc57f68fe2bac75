"""A child's end of its channel: orders in, reports out, and the end if the parent goes."""

from __future__ import annotations

import contextlib
import queue
import threading
import time

from nbsafeloader.base import concurrency
from nbsafeloader.base.system import system
from nbsafeloader.processes.channel import Channel, Packet
from nbsafeloader.processes.child import streams
from nbsafeloader.processes.protocol import HandlesReceived, Message, RankStatus, Reporting

_BEAT_SECONDS = 0.5
_LEAVING_SECONDS = 5


class Uplink:
    """It lasts as long as the process. Its thread alone receives; any thread may send."""

    def __init__(self, channel: Channel, tied: bool, parent_sentinel: int | None) -> None:
        """`tied`: this process must not outlive its parent."""
        self.parent_sentinel = parent_sentinel
        self.reporting = Reporting()  # the running job's
        self.is_between_jobs = False  # and so has exit handlers to run when it is dismissed
        self._channel, self._tied = channel.closed_in_forks(), tied
        self._orders: queue.SimpleQueue[Packet | None] = queue.SimpleQueue()
        self._asking = threading.Lock()
        if tied:
            system.die_with_parent(parent_sentinel)
        concurrency.HiddenThread(self._attend)

    def send(self, message: Message) -> None:
        with contextlib.suppress(OSError):  # nobody is listening any more
            self._channel.send(message)

    def send_pickled(self, message: bytes) -> None:
        with contextlib.suppress(OSError):
            self._channel.send_pickled(message)

    def next_order(self) -> Packet | None:
        """None if the parent has hung up."""
        return self._orders.get()

    def ask(self, question: Message) -> Message | None:
        """During a job, when no other order comes."""
        with self._asking:
            self.send(question)
            if (packet := self.next_order()) is None:
                self._orders.put(None)
        return packet.load() if packet else None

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
                concurrency.hide_current_thread()
        self._orders.put(None)
        if self._tied:
            deadline = time.monotonic() + _LEAVING_SECONDS
            while self.is_between_jobs and time.monotonic() < deadline:
                time.sleep(0.01)
            system.exit_at_once(1)

    def _take_order(self) -> None:
        packet = self._channel.receive()
        if packet.handles:  # now, since an import may keep the main thread for seconds
            self.send(HandlesReceived())
        self._orders.put(packet)

    def _beat(self) -> None:
        streams.release_unfinished_lines(older_than=_BEAT_SECONDS)
        self.report_status()
