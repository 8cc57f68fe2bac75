"""Route what goes through queues, pipes and pools to our pickler."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from nbsafeloader.base.patches import Patches, when_imported
from nbsafeloader.base.this_process import BACKENDS, this_process


@contextlib.contextmanager
def patched() -> Iterator[None]:
    """All queues share one pickler. It stays patched while anyone, on any thread, is in here."""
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
    return _our_dumps()(*args, **kwargs)


@functools.cache
def _our_dumps() -> Any:
    from nbsafeloader.processes.parent.queue_messages import (
        dumps,
    )  # which needs most of the package

    return dumps
