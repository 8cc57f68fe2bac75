"""A child's end of its channel to the parent, and the thread that reads it."""

from __future__ import annotations

import contextlib
import queue
import threading
import time
from typing import Any

from nbsafeloader.base import concurrency
from nbsafeloader.base.system import system
from nbsafeloader.processes import protocol
from nbsafeloader.processes.channel import Channel, Packet
from nbsafeloader.processes.child import streams
from nbsafeloader.processes.protocol import Message, Reporting

_UPDATE_SECONDS = 0.5
_EXIT_SECONDS = 5


class Uplink:
    """Queues the parent's messages, sends the child's, and ends the process if the parent goes.

    It lasts as long as the process. Its thread alone receives, and also sends unfinished lines and
    a rank's status twice a second. Any thread may send.
    """

    def __init__(
        self, channel: Channel, exits_with_parent: bool, parent_sentinel: int | None
    ) -> None:
        self.parent_sentinel = parent_sentinel
        self.reporting = Reporting()  # the running job's
        self.is_between_jobs = False  # if so, it gets time for exit handlers when dismissed
        self._channel, self._exits_with_parent = channel.closed_in_forks(), exits_with_parent
        self._packets: queue.SimpleQueue[Packet | None] = queue.SimpleQueue()
        self._ask_lock = threading.Lock()
        if exits_with_parent:
            system.die_with_parent(parent_sentinel)
        concurrency.HiddenThread(self._run)

    def send(self, message: Message) -> None:
        with contextlib.suppress(OSError):  # nobody is listening any more
            self._channel.send(message)

    def send_pickled(self, message: bytes) -> None:
        with contextlib.suppress(OSError):
            self._channel.send_pickled(message)

    def next_packet(self) -> Packet | None:
        """Wait for the parent's next message. Returns None if the parent has hung up."""
        return self._packets.get()

    def ask(self, question: protocol.Question) -> Any:
        """Return the parent's answer, or None. Only for a job, as no other message comes."""
        with self._ask_lock:
            self.send(question)
            if (packet := self.next_packet()) is None:
                self._packets.put(None)
        answer = packet and packet.load()
        return answer.pickled if isinstance(answer, protocol.Answer) else None

    def report_status(self) -> None:
        """In a rank, send the status of its loaders."""
        take_snapshot = self.reporting.take_snapshot
        if take_snapshot and (snapshot := take_snapshot()).loaders:
            self.send(protocol.RankStatus(snapshot))

    def _run(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                if self._channel.pipe.poll(_UPDATE_SECONDS):
                    self._receive()
                else:
                    streams.release_unfinished_lines(older_than=_UPDATE_SECONDS)
                    self.report_status()
                concurrency.hide_current_thread()
        self._packets.put(None)
        if self._exits_with_parent:
            deadline = time.monotonic() + _EXIT_SECONDS
            while self.is_between_jobs and time.monotonic() < deadline:
                time.sleep(0.01)
            system.exit_at_once(1)

    def _receive(self) -> None:
        packet = self._channel.receive()
        if packet.handles:  # answer now, since an import may occupy the main thread for seconds
            self.send(protocol.HandlesReceived())
        self._packets.put(packet)
