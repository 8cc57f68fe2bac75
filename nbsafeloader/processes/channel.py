"""A private two-way pipe that carries messages, and handles with them."""

from __future__ import annotations

import os
import pickle
import socket
import struct
import sys
import threading
import time
import weakref
from collections.abc import Sequence
from multiprocessing import connection
from typing import Any

from nbsafeloader.base.system import after_fork
from nbsafeloader.memory import handles

_COUNT = struct.Struct("I")
_FDS_PER_MESSAGE = 200
# A job must fit, or each start would wait for its child. Windows and macOS give 8 kB.
_BUFFER_BYTES = 256 * 1024
_WINDOWS_WAIT_LIMIT = 60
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
        ours, theirs = map(cls, _roomy_pipe())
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
                _send_handles(self, numbers)

    def receive_raw(self) -> Raw:
        data = memoryview(self.pipe.recv_bytes())
        (count,) = _COUNT.unpack_from(data)
        return data[_COUNT.size :], _receive_handles(self, count) if count else []

    def close(self) -> None:
        self.pipe.close()

    def __reduce__(self) -> Any:
        popen = handles.spawning_popen()
        handle = popen.duplicate_for_child(self.pipe.fileno())
        return _adopt, (type(self.pipe), handle if sys.platform == "win32" else popen.DupFd(handle))


def load(raw: Raw) -> Any:
    with handles.delivering(raw[1]):
        return pickle.loads(raw[0])


def copies_to_hold(numbers: list[int]) -> list[Any]:
    """macOS can lose a descriptor that its sender closes before it has been received."""
    if sys.platform == "darwin":
        return [connection.Connection(os.dup(number)) for number in numbers]
    return []


def wait_for(sources: list[Any], timeout: float | None) -> list[Any]:
    if sys.platform != "win32" or len(sources) <= _WINDOWS_WAIT_LIMIT:
        return connection.wait(sources, timeout)
    deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
    while True:
        starts = range(0, len(sources), _WINDOWS_WAIT_LIMIT)
        groups = (sources[start : start + _WINDOWS_WAIT_LIMIT] for start in starts)
        ready = [source for group in groups for source in connection.wait(group, 0.001)]
        if ready or time.monotonic() > deadline:
            return ready


def _adopt(kind: Any, handle: Any) -> Channel:
    if sys.platform != "win32":
        handle = handle.detach()
        os.set_inheritable(handle, False)
    return Channel(kind(handle))


if sys.platform == "win32":
    import _overlapped
    import _winapi
    from multiprocessing import reduction

    from nbsafeloader.base.patches import Patches

    class Flag:
        """Set once, and then ready for ever to connection.wait()."""

        def __init__(self) -> None:
            self.handle = _overlapped.CreateEvent(None, True, False, None)
            self.close = weakref.finalize(self, _winapi.CloseHandle, self.handle)
            self.close.atexit = False

        def set(self) -> None:
            _overlapped.SetEvent(self.handle)

    def _roomy_pipe() -> tuple[Any, Any]:
        with Patches() as patches:
            patches.set(connection, "BUFSIZE", _BUFFER_BYTES)
            return connection.Pipe()

    def _send_handles(channel: Channel, numbers: Sequence[int]) -> None:
        peer = _winapi.OpenProcess(_winapi.PROCESS_DUP_HANDLE, False, channel.peer_pid)
        try:
            channel.pipe.send_bytes(pickle.dumps([reduction.duplicate(n, peer) for n in numbers]))
        finally:
            _winapi.CloseHandle(peer)

    def _receive_handles(channel: Channel, _count: int) -> list[int]:
        return list(channel.pipe.recv())

else:

    class Flag:
        """Set once, and then ready for ever to connection.wait()."""

        def __init__(self) -> None:
            self._reader, self._writer = connection.Pipe(duplex=False)
            self.handle = self._reader.fileno()

        def set(self) -> None:
            self._writer.send_bytes(b"")  # closing is not enough, as a fork may hold a copy
            self._writer.close()

        def close(self) -> None:
            self._reader.close()

    def _roomy_pipe() -> tuple[Any, Any]:
        ends = socket.socketpair()
        for end in ends:
            end.setblocking(True)
            for option in (socket.SO_SNDBUF, socket.SO_RCVBUF):
                end.setsockopt(socket.SOL_SOCKET, option, _BUFFER_BYTES)
        return connection.Connection(ends[0].detach()), connection.Connection(ends[1].detach())

    def _as_socket(channel: Channel) -> socket.socket:
        line = socket.fromfd(channel.pipe.fileno(), socket.AF_UNIX, socket.SOCK_STREAM)
        line.setblocking(True)  # whatever socket.setdefaulttimeout says
        return line

    def _send_handles(channel: Channel, numbers: Sequence[int]) -> None:
        with _as_socket(channel) as line:
            for start in range(0, len(numbers), _FDS_PER_MESSAGE):
                socket.send_fds(line, [b"."], numbers[start : start + _FDS_PER_MESSAGE])

    def _receive_handles(channel: Channel, count: int) -> list[int]:
        received: list[int] = []
        with _as_socket(channel) as line:
            while len(received) < count:
                mark, fds, flags, _ = socket.recv_fds(line, 1, _FDS_PER_MESSAGE)
                if not mark:
                    raise EOFError
                if flags & socket.MSG_CTRUNC:
                    raise OSError("too many open files. Raise the limit with ulimit -n")
                received += fds
        for fd in received:
            os.set_inheritable(fd, False)
        return received


def _close_inherited() -> None:
    for channel in list(_closed_at_fork):
        channel.close()


after_fork(_close_inherited)
