"""A private two-way pipe that carries messages, and handles with them."""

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

_COUNT = struct.Struct("I")
# A job must fit, or each start would wait for its child. Windows and macOS give 8 kB.
_BUFFER_BYTES = 256 * 1024
_ONE_WRITE_BYTES = 16_000  # up to here, multiprocessing sends the length and the data together


class Packet(NamedTuple):
    """A whole message that has not been unpickled yet."""

    data: memoryview
    handles: list[int]

    def load(self) -> Message:
        with handles.receiving(self.handles) if self.handles else contextlib.nullcontext():
            message: Message = pickle.loads(self.data)
        return message


class Channel:
    """One end. Any thread may send; one thread receives, and closes.

    A message and its handles arrive whole or not at all. An interrupt waits until all has been
    sent. Anything else that stops a message midway tears the channel, which then carries no more.
    """

    def __init__(self, pipe: Any) -> None:
        self.pipe = pipe
        self.peer_pid = 0
        self.is_torn = False
        self._sending = threading.RLock()

    @classmethod
    def pair(cls) -> tuple[Channel, Channel]:
        """Our end, and the end for a child."""
        ours, theirs = map(cls, system.pipe(_BUFFER_BYTES))
        return ours.closed_in_forks(), theirs

    def closed_in_forks(self) -> Channel:
        """A copy in a forked process would hide from the peer that we have gone."""
        this_process.closed_at_fork.add(self)
        return self

    def send(self, message: Message, envelope: handles.OutgoingHandles | None = None) -> None:
        """A message that has handles needs an `envelope`, which may hold some of them already."""
        with envelope.collecting() if envelope else contextlib.nullcontext():
            data = pickle.dumps(message)
        self.send_pickled(data, envelope.numbers if envelope else ())

    def send_pickled(self, data: bytes | memoryview, numbers: Sequence[int] = ()) -> None:
        frame = b"".join([_COUNT.pack(len(numbers)), data])
        with self._sending:
            self._check()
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
        """Raises EOFError or OSError at the end, also if that comes inside a message."""
        self._check()
        try:
            frame = memoryview(self.pipe.recv_bytes())
            (count,) = _COUNT.unpack_from(frame)
            numbers = system.receive_handles(self.pipe, count) if count else []
            return Packet(frame[_COUNT.size :], numbers)
        except BaseException as error:
            self._stop_midway(error)
            raise

    def close(self) -> None:
        self.pipe.close()

    def hang_up(self) -> None:
        """Close while other threads may be sending. They must not write to a reused descriptor."""
        self._tear()
        with self._sending:
            self.close()

    def _check(self) -> None:
        if self.is_torn or self.pipe.closed:
            raise BrokenPipeError("the channel has ended")

    def _stop_midway(self, error: BaseException) -> None:
        if not isinstance(error, ConnectionError):  # what a peer sent before it went can be read
            self._tear()

    def _tear(self) -> None:
        self.is_torn = True
        system.shut_down_pipe(self.pipe)

    def __reduce__(self) -> Any:
        passed = system.pass_to_child(self.pipe.fileno(), handles.spawning_popen())
        return _adopt, (type(self.pipe), passed)


def _adopt(kind: Any, passed: Any) -> Channel:
    return Channel(kind(system.take_from_parent(passed)))
