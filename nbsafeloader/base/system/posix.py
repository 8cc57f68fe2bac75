"""What Linux and macOS have in common: descriptors, Unix sockets, signals and resource limits."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import mmap
import os
import resource
import signal
import socket
import time
from collections.abc import Iterator, Sequence
from multiprocessing import connection, resource_tracker
from typing import IO, Any

import psutil

from nbsafeloader.base.system.interface import Limits, System, WaitableFlag

_FDS_PER_MESSAGE = 200
_MSYNC, _MS_ASYNC = ctypes.CDLL(None)["msync"], 1  # msync fails only where nothing is mapped
_MSYNC.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
_LIMITS = frozenset(value for name, value in vars(resource).items() if name.startswith("RLIMIT_"))


class Posix(System):
    spawn_module = "popen_spawn_posix"
    shares_gpu_tensors = opens_locks_by_name = has_resource_tracker = True

    def pipe(self, buffer_bytes: int) -> tuple[Any, Any]:
        ends = socket.socketpair()
        for end in ends:
            end.setblocking(True)
            for option in (socket.SO_SNDBUF, socket.SO_RCVBUF):
                end.setsockopt(socket.SOL_SOCKET, option, buffer_bytes)
        return connection.Connection(ends[0].detach()), connection.Connection(ends[1].detach())

    def pass_to_child(self, handle: int, popen: Any) -> Any:
        return popen.DupFd(popen.duplicate_for_child(handle))

    def take_from_parent(self, passed: Any) -> int:
        fd: int = passed.detach()
        os.set_inheritable(fd, False)
        return fd

    def send_handles(self, pipe: Any, handles: Sequence[int], peer_pid: int) -> None:
        with _BorrowedSocket(pipe) as sock:
            for start in range(0, len(handles), _FDS_PER_MESSAGE):
                self._send_in_one_message(sock, handles[start : start + _FDS_PER_MESSAGE])

    def _send_in_one_message(self, sock: socket.socket, fds: Sequence[int]) -> None:
        socket.send_fds(sock, [b"."], fds)

    def receive_handles(self, pipe: Any, count: int) -> list[int]:
        received: list[int] = []
        try:
            with _BorrowedSocket(pipe) as sock:
                while len(received) < count:
                    mark, fds, flags, _ = socket.recv_fds(sock, 1, _FDS_PER_MESSAGE)
                    received += fds
                    if not mark:
                        raise EOFError
                    if flags & socket.MSG_CTRUNC:
                        raise OSError("too many open files. Raise the limit with ulimit -n")
        except BaseException:
            for fd in received:
                os.close(fd)
            raise
        for fd in received:
            os.set_inheritable(fd, False)
        return received

    def shut_down_pipe(self, pipe: Any) -> None:
        with contextlib.suppress(OSError), _BorrowedSocket(pipe) as sock:  # if it is closed already
            sock.shutdown(socket.SHUT_RDWR)

    def new_flag(self) -> WaitableFlag:
        return _PipeFlag()

    def count_handles(self) -> int:
        return psutil.Process().num_fds()

    def mode_of(self, fd: int) -> str:
        access = fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE
        return {os.O_RDONLY: "r", os.O_WRONLY: "w"}.get(access, "r+")

    def c_library(self) -> ctypes.CDLL:
        return ctypes.CDLL(None)

    def is_mapped(self, address: int) -> bool:
        page = address - address % mmap.PAGESIZE
        return not _MSYNC(page, mmap.PAGESIZE, _MS_ASYNC)

    def pid_scope(self) -> object:
        return [socket.gethostname(), os.getuid()]

    def limits(self) -> Limits:
        return {kind: resource.getrlimit(kind) for kind in _LIMITS}

    def set_limits(self, limits: Limits) -> None:
        for kind, limit in limits.items() - self.limits().items():
            with contextlib.suppress(ValueError, OSError):  # only root may raise a hard limit
                resource.setrlimit(kind, limit)

    def lock(self, file: IO[bytes]) -> None:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def is_private(self, folder: os.PathLike[str]) -> bool:
        status = os.lstat(folder)
        return status.st_uid == os.getuid() and not status.st_mode & 0o077

    def lift_handle_limit(self) -> None:
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        self.set_limits({resource.RLIMIT_NOFILE: (most, most)})

    @contextlib.contextmanager
    def block_sigint(self) -> Iterator[None]:
        resource_tracker.ensure_running()  # first, since starting the tracker unblocks signals
        before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            yield
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    def read_time_zone(self) -> None:
        time.tzset()

    def cancel_timers(self) -> None:
        for timer in (signal.ITIMER_REAL, signal.ITIMER_VIRTUAL, signal.ITIMER_PROF):
            signal.setitimer(timer, 0)

    def unblock_sigint(self) -> None:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])


class _PipeFlag:
    """A WaitableFlag whose handle is the reading end of a pipe."""

    def __init__(self) -> None:
        self._reader, self._writer = connection.Pipe(duplex=False)
        self.handle = self._reader.fileno()

    def set(self) -> None:
        self._writer.send_bytes(b"")  # closing is not enough, as a fork may hold a copy
        self._writer.close()

    def close(self) -> None:
        self._reader.close()


class _BorrowedSocket(socket.socket):
    """A socket over a pipe's own descriptor, which it never closes. There may be none to spare."""

    close = __del__ = socket.SocketType.detach  # type: ignore[assignment]

    def __init__(self, pipe: Any) -> None:
        super().__init__(socket.AF_UNIX, socket.SOCK_STREAM, 0, pipe.fileno())
        self.setblocking(True)  # whatever socket.setdefaulttimeout says
