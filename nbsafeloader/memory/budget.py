"""How much memory may be kept for later, where nothing needs it now."""

from __future__ import annotations

from nbsafeloader.base.system import system

_SHARE_OF_FREE_MEMORY = 0.25


def has_room(size: int) -> bool:
    return size <= _SHARE_OF_FREE_MEMORY * system.free_memory()
