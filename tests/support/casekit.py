"""Helpers for the code that tests type into a kernel that has torch."""

from __future__ import annotations

import contextlib
import os
import socket
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from plainkit import *  # noqa: F403  (a case imports all its helpers from here)
from torch.utils.data import DataLoader

import nbsafeloader


def batches(dataset: Any, workers: int = 2, **options: Any) -> list[Any]:
    options.setdefault("batch_size", 2)
    return list(DataLoader(dataset, num_workers=workers, **options))


def values(dataset: Any, workers: int = 2, **options: Any) -> list[Any]:
    """The dataset's items as they arrive, with no collation."""
    return batches(dataset, workers, batch_size=None, collate_fn=unchanged, **options)


def unchanged(item: Any) -> Any:
    return item


def assert_same_as_inline(dataset: Any, **options: Any) -> None:
    """Two workers must yield exactly what num_workers=0 yields."""
    from_workers = batches(dataset, 2, **options)
    assert from_workers, "the workers yielded nothing"
    torch.testing.assert_close(from_workers, batches(dataset, 0, **options), rtol=0, atol=0)


def assert_loaded_by_workers(dataset: Any) -> None:
    """Other processes fetch the items, which equal those of num_workers=0."""
    pids, items = zip(*batches(dataset, batch_size=None, collate_fn=with_pid), strict=True)
    assert os.getpid() not in pids, "it was loaded in the notebook"
    np.testing.assert_equal(list(items), values(dataset, 0))


def with_pid(item: Any) -> tuple[int, Any]:
    return os.getpid(), item


def worker_pids(loader: DataLoader[Any]) -> set[int]:
    """Runs one epoch. Under `reuse`, the same pids again mean that it started warm."""
    iterator: Any = iter(loader)
    pids = {worker.pid for worker in iterator._workers}
    list(iterator)
    return pids


def loader_workers() -> list[Any]:
    """`workers()` less the ranks, which it lists last even if an earlier test started them."""
    return [each for each in nbsafeloader.workers() if each.rank is None]


def allow_fallback() -> None:
    """Go back to the default, which test kernels turn off. Clearing the kernel turns it off again."""
    os.environ.pop("NBSAFELOADER_FALLBACK", None)


def use_free_port() -> None:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(probe.getsockname()[1]))


def mock_accelerator() -> contextlib.AbstractContextManager[Any]:
    """So that `pin_memory` starts its thread. The test needs the marker `with_pinning`."""
    from unittest import mock

    return mock.patch.multiple(
        getattr(torch, "accelerator", torch.cuda),
        create=True,
        is_available=lambda: True,
        current_accelerator=lambda: None,
        current_device=lambda: 0,
        current_device_index=lambda: 0,
        set_device_index=lambda index: None,
    )


class PinnableBatch:
    def __init__(self, rows: Any) -> None:
        self.rows, self.pinned = rows, False

    def pin_memory(self) -> PinnableBatch:
        self.pinned = True
        return self


def join_group(rank: int, size: int) -> None:
    """As init_process_group("gloo") does, but its store would listen on every interface."""
    address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    listening = socket.create_server(address).detach() if rank == 0 else None
    store = dist.TCPStore(*address, size, rank == 0, master_listen_fd=listening, use_libuv=False)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)


class Calls(torch.utils.data.Dataset):
    """Item `index` is `function(index)`."""

    def __init__(self, function: Callable[[int], Any], length: int = 2) -> None:
        self.function, self.length = function, length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Any:
        return self.function(index)


def in_worker(function: Callable[[], Any]) -> Any:
    return values(Calls(lambda _: function(), 1), 1)[0]


def pid_after(action: Callable[[], object]) -> int:
    return in_worker(lambda: (action(), os.getpid())[1])


def cold_start() -> str:
    """Why the last loader started cold, if it did."""
    loaders = (each.of_loader for each in nbsafeloader.workers() if each.of_loader)
    return max(loaders, key=lambda loader: loader.began).cold_start or ""


def same_in_worker(function: Callable[[], Any]) -> Any:
    """The worker goes first, so `function` may change what it reads."""
    there, here = in_worker(function), function()
    assert there == here, (there, here)
    return there
