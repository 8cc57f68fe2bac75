"""Patch multiprocessing's pickler, so that queues, pipes and pools can carry notebook code.

The patch lasts from `install()` to `uninstall()`, or while a child of `get_context()` is alive.
`%load_ext` imports this module and must be quick, so our pickler is imported at the first message.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from nbsafeloader.base.patches import Patches, when_imported
from nbsafeloader.base.this_process import BACKENDS, this_process


@contextlib.contextmanager
def patched() -> Iterator[None]:
    """Keep `ForkingPickler.dumps` patched for as long as any thread is inside this block."""
    with this_process.lock:
        if not this_process.queue_patch_users:
            patches = this_process.queue_patch = Patches()
            for backend in BACKENDS:
                around = functools.partial(_dumps, backend)
                target = f"{backend}.reduction:ForkingPickler.dumps"
                when_imported(backend, functools.partial(patches.wrap, target, around), patches)
        this_process.queue_patch_users += 1
    try:
        yield
    finally:
        with this_process.lock:
            this_process.queue_patch_users -= 1
            if not this_process.queue_patch_users:
                this_process.queue_patch.close()


def _dumps(*args: Any, **kwargs: Any) -> Any:
    return _load_pickler()(*args, **kwargs)


@functools.cache
def _load_pickler() -> Any:
    """Import our `dumps`, which needs most of the package."""
    from nbsafeloader.processes.parent.supervisor import pickle_queue_message

    return pickle_queue_message
