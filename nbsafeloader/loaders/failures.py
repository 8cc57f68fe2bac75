"""The last sample that raised in a worker, kept for %nbsafeloader replay."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from nbsafeloader.base.this_process import this_process
from nbsafeloader.loaders.samples import Culprit
from nbsafeloader.objects import origins


@dataclass(frozen=True)
class LoaderSettings:
    """All of a loader that a worker goes by. The loader itself would keep its workers alive."""

    dataset: Any
    collate_fn: Any
    worker_init_fn: Any
    num_workers: int
    batch_size: int | None
    drop_last: bool
    is_batched: bool
    address: int

    @classmethod
    def of(cls, loader: Any) -> LoaderSettings:
        parts = loader.dataset, loader.collate_fn, loader.worker_init_fn
        sizes = loader.num_workers, loader.batch_size, loader.drop_last
        return cls(*parts, *sizes, loader.batch_sampler is not None, id(loader))


@dataclass(frozen=True)
class FailedSample:
    culprit: Culprit
    error_type: str
    _settings: LoaderSettings
    _dataset: Callable[[], Any]

    @classmethod
    def of(
        cls, settings: LoaderSettings, culprit: Culprit, error: Exception
    ) -> FailedSample | None:
        """A dataset that has a name goes when its name does. Others stay until the next failure."""
        if not this_process.interactive or this_process.notebook_above:
            return None
        dataset = settings.dataset

        def held() -> Any:
            return dataset

        if {id(dataset), settings.address} & set(map(id, list(origins.main_globals().values()))):
            with contextlib.suppress(TypeError):  # as for a list
                held = weakref.ref(dataset)
        return cls(culprit, type(error).__name__, replace(settings, dataset=None), held)

    def settings(self) -> LoaderSettings | None:
        dataset = self._dataset()
        return None if dataset is None else replace(self._settings, dataset=dataset)
