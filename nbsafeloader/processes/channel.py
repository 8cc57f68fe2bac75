"""A private two-way pipe between two of our processes, which carries messages and OS handles."""

from __future__ import annotations

import contextlib
import pickle
import struct
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

from nbsafeloader.base import concurrency
from nbsafeloader.base.system import system
from nbsafeloader.base.this_process import this_process
from nbsafeloader.memory import handles
from nbsafeloader.processes.protocol import Message

_HANDLE_COUNT = struct.Struct("I")
# A Job must fit in the pipe, or each start would wait for its child to read it. The default on
# Windows and macOS is 8 kB.
_BUFFER_BYTES = 256 * 1024
_ONE_WRITE_BYTES = 16_000  # up to here, multiprocessing sends the length and the data together


class Packet(NamedTuple):
    """A message that has arrived whole, with its handles, and has not been unpickled yet."""

    data: memoryview
    handles: list[int]

    def load(self) -> Message:
        with handles.receiving(self.handles) if self.handles else contextlib.nullcontext():
            message: Message = pickle.loads(self.data)
        return message


class Channel:
    """One end of the pipe. Any thread may send; one thread receives, and closes.

    A message and its handles arrive whole or not at all. A KeyboardInterrupt waits until all has
    been sent. Anything else that stops a message midway breaks the channel, which then carries no
    more.
    """

    def __init__(self, pipe: Any) -> None:
        self.pipe = pipe
        self.peer_pid = 0
        self.is_broken = False
        self._send_lock = threading.RLock()

    @classmethod
    def pair(cls) -> tuple[Channel, Channel]:
        """Return this process's end, and the end for a child."""
        ours, theirs = map(cls, system.pipe(_BUFFER_BYTES))
        return ours.closed_in_forks(), theirs

    def closed_in_forks(self) -> Channel:
        """Have each fork of this process close its copy of this end, and return the channel.

        An open copy would hide from the peer that this process has gone.
        """
        this_process.closed_at_fork.add(self)
        return self

    def send(self, message: Message, outgoing: handles.OutgoingHandles | None = None) -> None:
        """Send a message. One that holds handles needs `outgoing`, which may have some already."""
        with outgoing.collecting() if outgoing else contextlib.nullcontext():
            data = pickle.dumps(message)
        self.send_pickled(data, outgoing.numbers if outgoing else ())

    def send_pickled(self, data: bytes | memoryview, numbers: Sequence[int] = ()) -> None:
        frame = b"".join([_HANDLE_COUNT.pack(len(numbers)), data])
        with self._send_lock:
            self._raise_if_ended()
            if not numbers and len(frame) <= _ONE_WRITE_BYTES:
                self.pipe.send_bytes(frame)
                return
            with concurrency.defer_interrupts():
                try:
                    self.pipe.send_bytes(frame)
                    if numbers:
                        system.send_handles(self.pipe, numbers, self.peer_pid)
                except BaseException as error:
                    self._stop_midway(error)
                    raise

    def receive(self) -> Packet:
        """Wait for a message. Raises EOFError or OSError at the end, even inside a message."""
        self._raise_if_ended()
        try:
            frame = memoryview(self.pipe.recv_bytes())
            (count,) = _HANDLE_COUNT.unpack_from(frame)
            numbers = system.receive_handles(self.pipe, count) if count else []
            return Packet(frame[_HANDLE_COUNT.size :], numbers)
        except BaseException as error:
            self._stop_midway(error)
            raise

    def close(self) -> None:
        self.pipe.close()

    def hang_up(self) -> None:
        """Close while other threads may be sending, so that none writes to a reused descriptor."""
        self._break()
        with self._send_lock:
            self.close()

    def _raise_if_ended(self) -> None:
        if self.is_broken or self.pipe.closed:
            raise BrokenPipeError("the channel has ended")

    def _stop_midway(self, error: BaseException) -> None:
        if not isinstance(error, ConnectionError):  # what a peer sent before it went can be read
            self._break()

    def _break(self) -> None:
        self.is_broken = True
        system.shut_down_pipe(self.pipe)

    def __reduce__(self) -> Any:
        """Pass this end to a child, while that is being started or sent a message."""
        passed = system.pass_to_child(self.pipe.fileno(), handles.spawning_popen())
        return _rebuild_channel, (type(self.pipe), passed)


def _rebuild_channel(kind: Any, passed: Any) -> Channel:
    return Channel(kind(system.take_from_parent(passed)))
