"""Windows: handles in place of descriptors, named pipes, and no fork."""

from __future__ import annotations

import _overlapped
import _winapi
import ctypes
import getpass
import importlib
import msvcrt
import os
import socket
import sys
import time
import weakref
from collections.abc import Sequence
from multiprocessing import connection, reduction
from typing import IO, Any

import psutil

from nbsafeloader.base.patches import Patches
from nbsafeloader.base.system.interface import System, WaitableFlag

assert sys.platform == "win32"  # for mypy

# Starting the reference interpreter imports these. If they were new to `sys.modules` at that
# point, the baseline that is cached on disk would lack them.
importlib.import_module("ctypes.wintypes")
importlib.import_module("multiprocessing.spawn")

_MOST_PER_WAIT = 60  # Windows waits for at most 64 handles in one call
_SHARE_EVERYTHING = 7
_LONGEST_PATH = 32768
_MEM_FREE = 0x10000
_OPEN_FOLDERS_TOO = 0x2000000
_FILE_TYPE_DISK = 1
_MAY_READ, _MAY_WRITE_OR_APPEND = 1, 6
_NS_FROM_1601_TO_1970 = 11_644_473_600 * 10**9
_HANDLE_STEP, _HANDLES_PER_BLOCK, _MOST_BLOCKS = 4, 1024, 64
_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
_create_file = _kernel32.CreateFileW
_create_file.argtypes = (
    *(ctypes.c_wchar_p, ctypes.c_ulong, ctypes.c_ulong, ctypes.c_void_p),
    *(ctypes.c_ulong, ctypes.c_ulong, ctypes.c_void_p),
)
_create_file.restype = ctypes.c_ssize_t


class Windows(System):
    spawn_module = "popen_spawn_win32"
    shares_a_socket_once = locks_working_folder = True
    interrupt_reaches_children = False
    handle_leak_allowance = 300  # each lock and thread counts, as does a batch in the notebook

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

    def shut_down_pipe(self, pipe: Any) -> None:
        """Do nothing: a pipe ends only when closed, which is up to the thread that reads it."""

    def new_flag(self) -> WaitableFlag:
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

    def mode_of(self, fd: int) -> str:
        facts = (ctypes.c_uint32 * 14)()  # a PUBLIC_OBJECT_BASIC_INFORMATION; rights come second
        handle = ctypes.c_void_p(self.handle_of(fd))
        ctypes.WinDLL("ntdll").NtQueryObject(handle, 0, facts, ctypes.sizeof(facts), None)
        return "w" if not facts[1] & _MAY_READ else "r+" if facts[1] & _MAY_WRITE_OR_APPEND else "r"

    def open_existing(self, path: str, flags: int) -> int:
        """Open the file with full sharing.

        `os.open` cannot open a temp file that is open already, and would stop the notebook from
        deleting any other file.
        """
        access = _winapi.GENERIC_READ | (_winapi.GENERIC_WRITE if flags & os.O_RDWR else 0)
        handle = _create_file(path, access, _SHARE_EVERYTHING, None, _winapi.OPEN_EXISTING, 0, None)
        if handle == -1:
            raise OSError(None, ctypes.FormatError(code := ctypes.get_last_error()), path, code)
        return msvcrt.open_osfhandle(handle, flags & os.O_APPEND | os.O_NOINHERIT)

    def open_paths(self) -> list[str]:
        """Ask only the handles of files on disks for their names, since a pipe may never answer.

        psutil asks every handle, from a thread that it kills when that takes too long.
        """
        on_disks = (h for h in self._handles() if _kernel32.GetFileType(h) == _FILE_TYPE_DISK)
        return [*filter(os.path.isfile, map(_path_of, on_disks))]

    def _handles(self) -> list[ctypes.c_void_p]:
        """Find the open handles by trial: they go up in steps of 4, and numbers are reused."""
        found, flags = list[ctypes.c_void_p](), ctypes.byref(ctypes.c_ulong())
        span = _HANDLE_STEP * _HANDLES_PER_BLOCK
        for start in range(0, span * _MOST_BLOCKS, span):
            block = map(ctypes.c_void_p, range(start, start + span, _HANDLE_STEP))
            found += (new := [h for h in block if _kernel32.GetHandleInformation(h, flags)])
            if not new and len(found) >= self.count_handles():
                break
        return found

    def change_time_ns(self, path: str | os.PathLike[str], status: os.stat_result) -> int:
        """Ask for the file's ChangeTime, since `st_ctime` is the time of creation on Windows."""
        how = _SHARE_EVERYTHING, None, _winapi.OPEN_EXISTING, _OPEN_FOLDERS_TOO, None
        times = (ctypes.c_int64 * 5)()  # a FILE_BASIC_INFO, with its ChangeTime fourth
        if (handle := _create_file(os.fspath(path), 0, *how)) != -1:
            size = ctypes.sizeof(times)
            _kernel32.GetFileInformationByHandleEx(ctypes.c_void_p(handle), 0, times, size)
            _winapi.CloseHandle(handle)
        # A FAT disk keeps no such time.
        return max(times[3] * 100 - _NS_FROM_1601_TO_1970, status.st_ctime_ns, status.st_mtime_ns)

    def lock(self, file: IO[bytes]) -> None:
        try:
            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        except PermissionError as error:
            raise BlockingIOError from error

    def path_for_c_code(self, path: str) -> str | bytes:
        """Encode the path in the ANSI code page, with the folder's short ASCII name, if any."""
        if path.isascii():
            return path
        folder, name = os.path.split(path)
        short = ctypes.create_unicode_buffer(_LONGEST_PATH)
        _kernel32.GetShortPathNameW(folder, short, _LONGEST_PATH)
        try:
            return os.path.join(short.value or folder, name).encode("mbcs")
        except UnicodeError:
            raise OSError(
                f"torch cannot open a file in {folder}, because of the letters in that path. "
                "Set TMP to a folder with an ASCII path, and restart the kernel."
            ) from None

    def folders_of_foreign_dlls(self) -> list[str]:
        roots = sys.prefix, sys.base_prefix, os.environ["SYSTEMROOT"]
        known = tuple(os.path.normcase(os.path.join(root, "")) for root in roots)
        mapped = map(os.path.normcase, self.paths_of_maps().values())
        found = (each for each in mapped if each.endswith(".dll") and not each.startswith(known))
        return [
            *dict.fromkeys(os.path.dirname(each) for each in found if "site-packages" not in each)
        ]

    def paths_of_maps(self) -> dict[int, str]:
        listed = psutil.Process().memory_maps(grouped=False)
        return {int(each.addr, 16): each.path for each in listed}

    def c_library(self) -> ctypes.CDLL:
        return ctypes.cdll.ucrtbase  # which Python and its extensions use, unlike msvcrt.dll

    def is_mapped(self, address: int) -> bool:
        region = (ctypes.c_uint32 * 12)()  # a MEMORY_BASIC_INFORMATION, with its State ninth
        size = ctypes.c_size_t(ctypes.sizeof(region))
        found = _kernel32.VirtualQuery(ctypes.c_void_p(address), region, size)
        return bool(found) and region[8] != _MEM_FREE

    def exit_at_once(self, code: int) -> None:
        """Skip the DLLs' clean-up, which may need the locks of threads that os._exit kills."""
        _winapi.TerminateProcess(_winapi.GetCurrentProcess(), code)

    def pid_scope(self) -> object:
        return [socket.gethostname(), getpass.getuser()]


def _path_of(handle: ctypes.c_void_p) -> str:
    """Return the file's path as `os.path.realpath` gives it, or "" if the handle is closed."""
    name = ctypes.create_unicode_buffer(_LONGEST_PATH)
    _kernel32.GetFinalPathNameByHandleW(handle, name, _LONGEST_PATH, 0)
    return name.value.replace("\\\\?\\UNC\\", "\\\\").removeprefix("\\\\?\\")


class _EventFlag:
    """A WaitableFlag whose handle is a manual-reset event."""

    def __init__(self) -> None:
        self.handle = _overlapped.CreateEvent(None, True, False, None)
        self._close = weakref.finalize(self, _winapi.CloseHandle, self.handle)
        self._close.atexit = False

    def set(self) -> None:
        _overlapped.SetEvent(self.handle)

    def close(self) -> None:
        self._close()
