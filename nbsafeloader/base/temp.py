"""Private temp folders that are cleaned up even after a kill, and atomic writes of files."""

from __future__ import annotations

import os
import shutil
import tempfile
import uuid
import zlib
from pathlib import Path

import psutil

from nbsafeloader.base.system import system

PREFIX = "nbsafeloader-"


class TempFolder:
    """A folder of this process's that only its user can open. Any thread may call `path`."""

    def __init__(self) -> None:
        self._name = f"{os.getpid()}-{uuid.uuid4().hex[:12]}"
        self._path: Path | None = None

    def path(self) -> Path:
        """Return the folder, creating it if it is new or was cleaned away. May raise OSError."""
        if self._path is None:
            _remove_orphaned_folders()
            self._path = system_folder().absolute() / f"{_folder_prefix()}{self._name}"
        self._path.mkdir(0o700, parents=True, exist_ok=True)
        return self._path

    def remove(self) -> None:
        if self._path:
            shutil.rmtree(self._path, ignore_errors=True)


def system_folder() -> Path:
    """Return the system's temp folder, creating it again if it has been deleted.

    `tempfile` goes on naming a folder that no longer exists.
    """
    folder = Path(tempfile.gettempdir())
    folder.mkdir(0o700, parents=True, exist_ok=True)
    return folder


def is_in_temp_folder(path: str) -> bool:
    """Return whether `path` lies in the TempFolder of this or another of the user's processes."""
    return f"{os.sep}{_folder_prefix()}" in path


def write_atomically(path: Path, content: bytes) -> None:
    """Replace the file's content so that no reader sees it half written. Its permissions stay."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}")
    try:
        draft.write_bytes(content)
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _folder_prefix() -> str:
    """Return the start of our folders' names, which is specific to the user, machine and container.

    The names hold a pid, which means nothing outside that scope, and several scopes may share /tmp.
    """
    return f"{PREFIX}{zlib.crc32(repr(system.pid_scope()).encode()):08x}-"


def _remove_orphaned_folders() -> None:
    """Remove the folders that killed processes have left behind."""
    for folder in Path(tempfile.gettempdir()).glob(f"{_folder_prefix()}*-*"):
        pid = folder.name.split("-")[2]
        if pid.isdigit() and not psutil.pid_exists(int(pid)):
            shutil.rmtree(folder, ignore_errors=True)
