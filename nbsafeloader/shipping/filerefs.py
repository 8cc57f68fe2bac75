"""Open the very same file again in a child, with an offset of its own."""

from __future__ import annotations

import contextlib
import os
import socket
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING

import psutil

from nbsafeloader.base.system import LINUX
from nbsafeloader.objects.steps import Call, RiskyCall
from nbsafeloader.shipping.standins import CannotTravel

if TYPE_CHECKING:
    from nbsafeloader.shipping.pickler import Pickler

GONE = CannotTravel(
    "its file has been deleted or replaced since it was opened",
    "Open it again from a file that exists, or read it into memory.",
)


@dataclass(frozen=True)
class FileRef:
    path: str
    identity: tuple[int, int] | None  # unknown on another machine

    @classmethod
    def at(cls, path: str, pickler: Pickler) -> FileRef:
        status = os.stat(path)
        remote = pickler.options.remote
        return cls(os.path.abspath(path), None if remote else (status.st_dev, status.st_ino))

    def verified(self) -> str:
        try:
            status = os.stat(self.path)
        except FileNotFoundError:
            message = f"{self.path} does not exist on the node {socket.gethostname()}"
            raise CannotTravel(message, "Put the file at that path on every node.") from None
        if self.identity not in (None, (status.st_dev, status.st_ino)):
            raise GONE
        return self.path

    def open(self, flags: int) -> int:
        return open_existing(self.verified(), flags)


if sys.platform == "win32":
    import _winapi
    import ctypes
    import msvcrt

    _SHARE_EVERYTHING = 7
    _create_file = ctypes.WinDLL("kernel32", use_last_error=True).CreateFileW
    _create_file.argtypes = (
        *(ctypes.c_wchar_p, ctypes.c_ulong, ctypes.c_ulong, ctypes.c_void_p),
        *(ctypes.c_ulong, ctypes.c_ulong, ctypes.c_void_p),
    )
    _create_file.restype = ctypes.c_ssize_t

    def open_existing(path: str, flags: int) -> int:
        """os.open cannot join a temp file, and would stop the notebook from deleting any other."""
        access = _winapi.GENERIC_READ | (_winapi.GENERIC_WRITE if flags & os.O_RDWR else 0)
        handle = _create_file(path, access, _SHARE_EVERYTHING, None, _winapi.OPEN_EXISTING, 0, None)
        if handle == -1:
            raise OSError(None, ctypes.FormatError(code := ctypes.get_last_error()), path, code)
        return msvcrt.open_osfhandle(handle, flags & os.O_APPEND | os.O_NOINHERIT)

else:
    open_existing = os.open


def path_of(fd: int, name: object) -> str | None:
    """Where the open file is now. Its name may be relative to a folder since left."""
    with contextlib.suppress(OSError):
        path = os.readlink(f"/proc/self/fd/{fd}") if LINUX else name
        if isinstance(path, str | bytes | os.PathLike) and _names(path, fd):
            return os.fsdecode(path)
    return next((path for path in open_paths() if _names(path, fd)), None)


def open_paths() -> list[str]:
    if LINUX:  # psutil would report a deleted file under the name of its replacement
        return [os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")]
    try:
        return [file.path for file in psutil.Process().open_files()]
    except (psutil.Error, OSError):
        return []


def reopening(fd: int, name: object, flags: int, pickler: Pickler) -> Call:
    """Arrives as a new descriptor for the file. `flags` never create or truncate."""
    if LINUX and pickler.handles:  # works even if the file has no name left
        return RiskyCall(_reopen_descriptor, pickler.handles.descriptor(fd), flags)
    if (path := path_of(fd, name)) is None:
        raise GONE
    return RiskyCall(FileRef.at(path, pickler).open, flags)


def _names(path: str | bytes | os.PathLike[str], fd: int) -> bool:
    try:
        return os.path.samestat(os.stat(path), os.fstat(fd))
    except OSError:
        return False


def _reopen_descriptor(fd: int, flags: int) -> int:
    try:
        return os.open(f"/proc/self/fd/{fd}", flags)
    finally:
        os.close(fd)
