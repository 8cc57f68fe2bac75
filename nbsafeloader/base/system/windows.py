"""Windows: handles in place of descriptors, named pipes, and no fork."""

from __future__ import annotations

import _overlapped
import _winapi
import ctypes
import getpass
import msvcrt
import os
import socket
import sys
import time
import weakref
from collections.abc import Sequence
from multiprocessing import connection, reduction
from typing import Any

import psutil

from nbsafeloader.base.patches import Patches
from nbsafeloader.base.system.interface import Flag, System

assert sys.platform == "win32"  # for mypy

_MOST_PER_WAIT = 60
_SHARE_EVERYTHING = 7
_SHARING_VIOLATION = 32
_LONGEST_PATH = 32768
_MEM_FREE = 0x10000
_create_file = ctypes.WinDLL("kernel32", use_last_error=True).CreateFileW
_create_file.argtypes = (
    *(ctypes.c_wchar_p, ctypes.c_ulong, ctypes.c_ulong, ctypes.c_void_p),
    *(ctypes.c_ulong, ctypes.c_ulong, ctypes.c_void_p),
)
_create_file.restype = ctypes.c_ssize_t


class Windows(System):
    spawn_module = "popen_spawn_win32"
    shares_a_socket_once = locks_working_folder = True
    stop_reaches_children = False
    spare_handles = 100  # every lock and thread counts, and libraries make theirs on first use

    def pipe(self, buffer_bytes: int) -> tuple[Any, Any]:
        with Patches() as patches:
            patches.set(connection, "BUFSIZE", buffer_bytes)
            return connection.Pipe()

    def pass_to_child(self, handle: int, popen: Any) -> Any:
        return popen.duplicate_for_child(handle)

    def take_from_parent(self, passed: Any) -> int:
        return int(passed)

    def send_handles(self, pipe: Any, handles: Sequence[int], peer_pid: int) -> None:
        peer = _winapi.OpenProcess(_winapi.PROCESS_DUP_HANDLE, False, peer_pid)
        try:
            theirs = [reduction.duplicate(handle, peer) for handle in handles]
            pipe.send_bytes(" ".join(map(str, theirs)).encode())
        finally:
            _winapi.CloseHandle(peer)

    def receive_handles(self, pipe: Any, count: int) -> list[int]:
        return [int(word) for word in pipe.recv_bytes().split()]

    def break_off(self, pipe: Any) -> None:
        """A pipe ends only when it is closed, which is for the thread that reads it to do."""

    def new_flag(self) -> Flag:
        return _EventFlag()

    def wait_for(self, sources: list[Any], timeout: float | None) -> list[Any]:
        if len(sources) <= _MOST_PER_WAIT:
            return connection.wait(sources, timeout)
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        while True:
            starts = range(0, len(sources), _MOST_PER_WAIT)
            groups = (sources[start : start + _MOST_PER_WAIT] for start in starts)
            ready = [source for group in groups for source in connection.wait(group, 0.001)]
            if ready or time.monotonic() > deadline:
                return ready

    def handle_of(self, fd: int) -> int:
        return msvcrt.get_osfhandle(fd)

    def descriptor_of(self, handle: int) -> int:
        return msvcrt.open_osfhandle(handle, os.O_NOINHERIT)

    def duplicate_handle(self, handle: int) -> int:
        return reduction.duplicate(handle)

    def close_handle(self, handle: int) -> None:
        _winapi.CloseHandle(handle)

    def count_handles(self) -> int:
        return psutil.Process().num_handles()

    def open_existing(self, path: str, flags: int) -> int:
        """os.open cannot join a temp file, and would stop the notebook from deleting any other."""
        access = _winapi.GENERIC_READ | (_winapi.GENERIC_WRITE if flags & os.O_RDWR else 0)
        handle = _create_file(path, access, _SHARE_EVERYTHING, None, _winapi.OPEN_EXISTING, 0, None)
        if handle == -1:
            raise OSError(None, ctypes.FormatError(code := ctypes.get_last_error()), path, code)
        return msvcrt.open_osfhandle(handle, flags & os.O_APPEND | os.O_NOINHERIT)

    def is_held_open(self, path: str) -> bool:
        """psutil lists the files of one drive at best. Only an unused file opens unshared."""
        handle = _create_file(path, _winapi.GENERIC_READ, 0, None, _winapi.OPEN_EXISTING, 0, None)
        if handle == -1:
            return ctypes.get_last_error() == _SHARING_VIOLATION
        _winapi.CloseHandle(handle)
        return False

    def for_narrow_code(self, path: str) -> str | bytes:
        """Such code reads it in the ANSI code page. A short name, if there is one, is ASCII."""
        if path.isascii():
            return path
        folder, name = os.path.split(path)
        short = ctypes.create_unicode_buffer(_LONGEST_PATH)
        ctypes.WinDLL("kernel32").GetShortPathNameW(folder, short, _LONGEST_PATH)
        try:
            return os.path.join(short.value or folder, name).encode("mbcs")
        except UnicodeError:
            raise OSError(
                f"torch cannot open a file in {folder}, because of the letters in that path. "
                "Set TMP to a folder with an ASCII path, and restart the kernel."
            ) from None

    def folders_of_foreign_dlls(self) -> list[str]:
        homes = sys.prefix, sys.base_prefix, os.environ["SYSTEMROOT"]
        known = tuple(os.path.normcase(os.path.join(home, "")) for home in homes)
        mapped = map(os.path.normcase, self.paths_of_maps().values())
        found = (each for each in mapped if each.endswith(".dll") and not each.startswith(known))
        return [
            *dict.fromkeys(os.path.dirname(each) for each in found if "site-packages" not in each)
        ]

    def paths_of_maps(self) -> dict[int, str]:
        listed = psutil.Process().memory_maps(grouped=False)
        return {int(each.addr, 16): each.path for each in listed}

    def c_library(self) -> ctypes.CDLL:
        return ctypes.cdll.msvcrt

    def is_mapped(self, address: int) -> bool:
        region = (ctypes.c_uint32 * 12)()  # a MEMORY_BASIC_INFORMATION, with its State ninth
        size = ctypes.c_size_t(ctypes.sizeof(region))
        found = ctypes.windll.kernel32.VirtualQuery(ctypes.c_void_p(address), region, size)
        return bool(found) and region[8] != _MEM_FREE

    def pid_scope(self) -> object:
        return [socket.gethostname(), getpass.getuser()]


class _EventFlag:
    def __init__(self) -> None:
        self.handle = _overlapped.CreateEvent(None, True, False, None)
        self._close = weakref.finalize(self, _winapi.CloseHandle, self.handle)
        self._close.atexit = False

    def set(self) -> None:
        _overlapped.SetEvent(self.handle)

    def close(self) -> None:
        self._close()
