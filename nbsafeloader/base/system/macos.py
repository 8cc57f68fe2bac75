"""macOS: no /proc, no memory files, no safe fork once libraries have loaded, and 256 descriptors.

torch uses five descriptors for each worker, so we use as few as we can.
"""

from __future__ import annotations

import ctypes
import errno
import mmap
import os
import resource
import socket
import threading
import time
import weakref
from collections.abc import Sequence
from multiprocessing import connection
from typing import Any

import psutil

from nbsafeloader.base.system.interface import DELETED, WaitableFlag
from nbsafeloader.base.system.posix import Posix

_FDS_FOR_ONE_START = 48


class MacOS(Posix):
    def hold_in_flight(self, handles: Sequence[int]) -> list[Any]:
        """Keep duplicates: macOS can lose a descriptor that is closed before it is received."""
        return [connection.Connection(os.dup(fd)) for fd in handles]

    def _send_in_one_message(self, sock: socket.socket, fds: Sequence[int]) -> None:
        """Retry while the buffer has too little room, since macOS refuses where Linux waits."""
        while True:
            try:
                return super()._send_in_one_message(sock, fds)
            except OSError as error:
                if error.errno != errno.EMSGSIZE:
                    raise
            time.sleep(0.002)

    def is_short_of_handles(self) -> bool:
        most, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        return most != resource.RLIM_INFINITY and self.count_handles() > most - _FDS_FOR_ONE_START

    def new_lazy_flag(self) -> WaitableFlag:
        return _LazyFlag(self)

    def release_sentinel(self, popen: Any) -> None:
        finalizer, sentinel = popen.finalizer, popen.sentinel
        finalizer._args = [fd for fd in finalizer._args if fd != sentinel]
        popen.sentinel = None
        os.close(sentinel)

    def open_paths(self) -> list[str]:
        try:
            files = psutil.Process().open_files()
        except (psutil.Error, OSError):
            return []
        return [file.path + DELETED * _is_replaced(file.path, file.fd) for file in files]

    def map_shared(self, fd: int, size: int) -> memoryview:
        """Call the C library directly, since Python's `mmap` would keep a descriptor open."""
        libc, pointer, word = ctypes.CDLL(None, use_errno=True), ctypes.c_void_p, ctypes.c_ssize_t
        libc.mmap.restype = word
        rights = mmap.PROT_READ | mmap.PROT_WRITE
        if (address := libc.mmap(None, word(size), rights, mmap.MAP_SHARED, fd, word(0))) == -1:
            raise OSError(code := ctypes.get_errno(), os.strerror(code))
        memory = (ctypes.c_char * size).from_address(address)
        weakref.finalize(memory, libc.munmap, pointer(address), word(size)).atexit = False
        return memoryview(memory).cast("B")


def _is_replaced(path: str, fd: int) -> bool:
    try:
        return not os.path.samestat(os.stat(path), os.fstat(fd))
    except OSError:  # it has been closed since
        return False


class _LazyFlag:
    """A WaitableFlag that is its own handle, and opens a pipe only once somebody waits for it."""

    def __init__(self, system: Posix) -> None:
        self._system, self._lock, self._is_set = system, threading.Lock(), False
        self._made: WaitableFlag | None = None

    @property
    def handle(self) -> Any:
        return self

    def fileno(self) -> Any:
        with self._lock:
            if self._made is None:
                self._made = self._system.new_flag()
                if self._is_set:
                    self._made.set()
            return self._made.handle

    def set(self) -> None:
        with self._lock:
            self._is_set = True
            if self._made:
                self._made.set()

    def close(self) -> None:
        if self._made:
            self._made.close()
