"""How much memory may be kept for later, where nothing needs it now."""

from __future__ import annotations

import os

from nbsafeloader.base.system import system

_SHARE_OF_FREE_MEMORY = 0.25
_LARGEST_IMPORTS = 10**9  # what a process holds beyond that is its data


def has_room(size: int) -> bool:
    return size <= _SHARE_OF_FREE_MEMORY * system.free_memory()


def has_room_for_our_imports() -> bool:
    """For a second process with all the libraries of this one."""
    return has_room(min(system.private_memory(os.getpid()), _LARGEST_IMPORTS))
