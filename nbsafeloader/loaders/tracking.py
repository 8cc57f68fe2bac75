"""Enter a DataLoader's epochs on the status board."""

from __future__ import annotations

import contextlib
import sys
from typing import Any

from nbsafeloader.objects import origins
from nbsafeloader.processes.parent.supervisor import supervisor
from nbsafeloader.status.entries import LoaderEntry

FLOW = "_nbsafeloader_flow"  # on an iterator with num_workers=0, if a panel was open as it began


def time_without_workers(iterator: Any, loader: Any) -> None:
    if is_in_the_users_loop():
        entry = prepare_epoch(loader)
        entry.begin_epoch(count_batches(iterator, loader))
        vars(iterator)[FLOW] = entry.flow


def prepare_epoch(loader: Any) -> LoaderEntry:
    board = supervisor().board
    entry = board.entry_of(loader)
    entry.prepare_epoch()
    entry.name, entry.num_workers = entry.name or _name_of(loader), loader.num_workers
    given = vars(loader)  # fastai's imitation of a DataLoader lacks some attributes
    batch_sampler = origins.namespace_of(given.get("batch_sampler"))
    size = given.get("batch_size") or batch_sampler.get("batch_size")
    entry.batch_size = size if type(size) is int else None
    entry.is_iterable = isinstance(loader.dataset, sys.modules["torch.utils.data"].IterableDataset)
    entry.is_persistent = loader.persistent_workers
    entry.prefetch_factor = given.get("prefetch_factor") or 2
    board.add_loader(entry)
    return entry


def count_batches(iterator: Any, loader: Any) -> int | None:
    if isinstance(loader.dataset, sys.modules["torch.utils.data"].IterableDataset):
        return None
    # A sampler's own __len__ may draw random numbers, and an open panel must change no result.
    homes = (type(vars(loader).get(name)).__module__ for name in ("sampler", "batch_sampler"))
    if loader.num_workers or not any(map(origins.is_user_module, homes)):
        with contextlib.suppress(Exception):  # a sampler of no length
            return len(iterator)
    return None


def is_in_the_users_loop() -> bool:
    """And not in a worker's, be it one that compare or replay plays."""
    return sys.modules["torch.utils.data"].get_worker_info() is None


def _name_of(loader: Any) -> str:
    kind = type(loader.dataset).__name__
    for name, value in list(origins.main_globals().items()):
        if value is loader and not name.startswith("_"):
            return f"{name} ({kind})"
    return f"DataLoader({kind})"
