"""A process's private folder, and files that are never seen half written."""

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
    """A folder that only the owner can open. Any thread may ask for it."""

    def __init__(self) -> None:
        self._name = f"{os.getpid()}-{uuid.uuid4().hex[:12]}"
        self._path: Path | None = None

    def path(self) -> Path:
        """Made on first use, and again if it has been cleaned away. Raises OSError."""
        if self._path is None:
            _sweep()
            self._path = system_folder().absolute() / f"{_prefix()}{self._name}"
        self._path.mkdir(0o700, parents=True, exist_ok=True)
        return self._path

    def remove(self) -> None:
        if self._path:
            shutil.rmtree(self._path, ignore_errors=True)


def system_folder() -> Path:
    """Python goes on naming it after it has been deleted."""
    folder = Path(tempfile.gettempdir())
    folder.mkdir(0o700, parents=True, exist_ok=True)
    return folder


def is_in_temp_folder(path: str) -> bool:
    """Whether it lies in the private folder of any process."""
    return f"{os.sep}{_prefix()}" in path


def write_atomically(path: Path, content: bytes) -> None:
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}")
    try:
        draft.write_bytes(content)
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _prefix() -> str:
    """A pid means something only to one user, machine and container, and they may share /tmp."""
    return f"{PREFIX}{zlib.crc32(repr(system.pid_scope()).encode()):08x}-"


def _sweep() -> None:
    """Remove the folders of processes that were killed."""
    for folder in Path(tempfile.gettempdir()).glob(f"{_prefix()}*-*"):
        pid = folder.name.split("-")[2]
        if pid.isdigit() and not psutil.pid_exists(int(pid)):
            shutil.rmtree(folder, ignore_errors=True)
