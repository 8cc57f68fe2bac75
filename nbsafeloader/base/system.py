"""What kind of process this is."""

from __future__ import annotations

import builtins
import contextlib
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil

WINDOWS = sys.platform == "win32"
LINUX = sys.platform == "linux"


@dataclass
class Session:
    """Facts that the rooms share. A child is told them by its parent."""

    parent_pid: int | None = None  # set in a child that was spawned through us
    notebook_above: bool = False
    forked: bool = False
    cell_number: int = 0
    hash_seed: str = ""  # one for all children, at any depth

    @property
    def spawned(self) -> bool:
        return self.parent_pid is not None

    @property
    def interactive(self) -> bool:
        """Whether `__main__` is a notebook's, which no import can bring back."""
        return self.notebook_above or hasattr(builtins, "__IPYTHON__")


session = Session()


def free_memory() -> int:
    """In bytes. A container's limit counts, which the machine's own figure ignores."""
    free = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError):  # no such group, or no limit
        group = Path("/sys/fs/cgroup")
        used = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        room = int((group / "memory.max").read_text()) - int(used["anon"]) - int(used["shmem"])
        free = min(free, room)
    return free


def after_fork(reset: Callable[[], object]) -> None:
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=reset)


def _note_fork() -> None:
    session.parent_pid, session.forked = None, True


after_fork(_note_fork)
