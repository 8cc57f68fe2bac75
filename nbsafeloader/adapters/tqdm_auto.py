"""End the workers of the DataLoader iterator that `tqdm.auto` makes and never uses.

`tqdm.auto(loader)` makes an iterator for `async for`, and a plain loop then makes another. The
first must still be made, since that draws seeds, as under fork. But under `warm="reuse"` its
workers must not keep the interpreters that the second one needs.
"""

from __future__ import annotations

import sys
from typing import Any

from nbsafeloader.base import torch_private
from nbsafeloader.base.patches import Patches
from nbsafeloader.loaders.worker_group import WorkerGroup
from nbsafeloader.processes.parent.supervisor import supervisor


def _patch(patches: Patches) -> None:
    patches.wrap("tqdm.std:tqdm.__iter__", _iterate)


PATCHES = {"tqdm.asyncio": _patch}


def _iterate(original: Any, bar: Any) -> Any:
    if "iterable_iterator" in vars(bar) and _holds_interpreters(bar.iterable_iterator):
        del bar.iterable_iterator, bar.iterable_next  # which ends its workers
    return original(bar)


def _holds_interpreters(iterator: Any) -> bool:
    """Whether the workers of `iterator` occupy the reused interpreters.

    If so, this first waits for them to load, since torch would kill a worker that is slow to end.
    """
    if not ("torch" in sys.modules and torch_private.WORKERS_ITERATOR.is_type_of(iterator)):
        return False
    group = WorkerGroup.of(torch_private.RESULT_QUEUE.of(iterator))
    workers = group.pipes.workers if group and not group.entry.is_persistent else []
    if not (workers and supervisor().warm().are_all_busy(len(workers))):
        return False
    for worker in workers:
        worker.listener.wait(worker.has_loaded, None)
    return True
