"""This process's private folder, and files that are never seen half written."""

from __future__ import annotations

import atexit
import os
import shutil
import tempfile
import uuid
import zlib
from pathlib import Path

import psutil

from nbsafeloader.base.system import system

PREFIX = "nbsafeloader-"
_folders: dict[int, Path] = {}


def private_folder() -> Path:
    """A folder that only the owner can open, and that goes when this process does."""
    pid = os.getpid()
    if pid not in _folders:
        _sweep()
        _folders[pid] = Path(tempfile.mkdtemp(prefix=f"{_prefix()}{pid}-"))
        atexit.register(_remove, pid)
    _folders[pid].mkdir(0o700, exist_ok=True)  # systems clean their temp folders
    return _folders[pid]


def is_private(path: str) -> bool:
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


def _remove(pid: int) -> None:
    if pid == os.getpid():  # a forked child inherits our exit handlers
        shutil.rmtree(_folders[pid], ignore_errors=True)


def _prefix() -> str:
    """A pid means something only to one user, machine and container, and they may share /tmp."""
    return f"{PREFIX}{zlib.crc32(repr(system.pid_scope()).encode()):08x}-"


def _sweep() -> None:
    """Remove the folders of processes that were killed."""
    for folder in Path(tempfile.gettempdir()).glob(f"{_prefix()}*-*"):
        pid = folder.name.split("-")[2]
        if pid.isdigit() and not psutil.pid_exists(int(pid)):
            shutil.rmtree(folder, ignore_errors=True)
