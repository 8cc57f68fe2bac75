"""A private two-way pipe that carries messages, and handles with them."""

from __future__ import annotations

import pickle
import struct
import threading
import weakref
from collections.abc import Sequence
from typing import Any

from nbsafeloader.base.system import system
from nbsafeloader.base.this_process import after_fork
from nbsafeloader.memory import handles

_COUNT = struct.Struct("I")
# A job must fit, or each start would wait for its child. Windows and macOS give 8 kB.
_BUFFER_BYTES = 256 * 1024
_closed_at_fork: weakref.WeakSet[Channel] = weakref.WeakSet()

Raw = tuple[memoryview, list[int]]


class Channel:
    def __init__(self, pipe: Any) -> None:
        self.pipe = pipe
        self.peer_pid = 0
        self._sending = threading.RLock()

    @classmethod
    def pair(cls) -> tuple[Channel, Channel]:
        """Our end, and the end for a child."""
        ours, theirs = map(cls, system.pipe(_BUFFER_BYTES))
        return ours.kept_from_forks(), theirs

    def kept_from_forks(self) -> Channel:
        """A copy in a forked process would hide from the peer that we have gone."""
        _closed_at_fork.add(self)
        return self

    def send(self, *message: Any, envelope: handles.Handles | None = None) -> None:
        data = pickle.dumps(message)
        self.send_raw(data, envelope.numbers if envelope else [])

    def receive(self) -> Any:
        return load(self.receive_raw())

    def send_raw(self, data: bytes | memoryview, numbers: Sequence[int]) -> None:
        with self._sending:
            self.pipe.send_bytes(b"".join([_COUNT.pack(len(numbers)), data]))
            if numbers:
                system.send_handles(self.pipe, numbers, self.peer_pid)

    def receive_raw(self) -> Raw:
        data = memoryview(self.pipe.recv_bytes())
        (count,) = _COUNT.unpack_from(data)
        return data[_COUNT.size :], system.receive_handles(self.pipe, count) if count else []

    def close(self) -> None:
        self.pipe.close()

    def __reduce__(self) -> Any:
        popen = handles.spawning_popen()
        return _adopt, (type(self.pipe), system.pass_to_child(self.pipe.fileno(), popen))


def load(raw: Raw) -> Any:
    with handles.delivering(raw[1]):
        return pickle.loads(raw[0])


def _adopt(kind: Any, passed: Any) -> Channel:
    return Channel(kind(system.take_from_parent(passed)))


def _close_inherited() -> None:
    for channel in list(_closed_at_fork):
        channel.close()


after_fork(_close_inherited)
