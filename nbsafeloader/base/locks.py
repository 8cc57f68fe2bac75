"""For a thread that must never wait for a lock."""

from __future__ import annotations

import threading
from collections.abc import Callable


def run_if_free(lock: threading.RLock, action: Callable[[], object]) -> bool:
    """Whether it ran."""
    if not lock.acquire(blocking=False):
        return False
    try:
        action()
    finally:
        lock.release()
    return True
