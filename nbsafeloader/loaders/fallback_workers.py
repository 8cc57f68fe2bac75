"""What loads in the notebook, in place of a loader's workers."""

from __future__ import annotations

import collections
import functools
import itertools
import sys
from collections.abc import Iterator
from typing import Any

from nbsafeloader.base import torch_private
from nbsafeloader.loaders.simulation.worker import Settings, SimulatedWorker, begin_worker


class FallbackWorkers:
    """They last as long as real ones would: for an epoch, or with a persistent loader.

    All share one version of the dataset. Each has the global generators of the worker that it
    replaces, so a seeded run gets the same augmentations as from real ones.
    """

    def __init__(self, sent: dict[str, Any], settings: Settings, count: int, seed: int) -> None:
        self.simulated = SimulatedWorker(sent, settings)
        is_iterable = isinstance(sent["dataset"], sys.modules["torch.utils.data"].IterableDataset)
        self.count = 1 if is_iterable else count  # each item must come once
        for number in range(self.count):
            init = self.simulated.parts["worker_init_fn"]
            self.simulated.run(functools.partial(begin_worker, number, seed + number, init), number)

    def serve(self, iterator: Any, indices: Iterator[Any], ahead: int, pipe_seed: int) -> None:
        """Finish setting up one of torch's iterators for num_workers=0, to load through these."""
        parts, dataset = self.simulated.parts, torch_private.DATASET.of(iterator)

        def set_up() -> None:
            torch_private.DATASET.put(iterator, parts["dataset"])
            torch_private.COLLATE_FN.put(iterator, parts["collate_fn"])
            if pipe_seed is not None:
                torch = sys.modules["torch"]
                shuffling = torch.Generator().manual_seed(pipe_seed)
                torch.utils.data.graph_settings.apply_random_seed(parts["dataset"], shuffling)
            type(iterator).__init__(iterator, None)  # our hook skips the part that draws seeds

        self.simulated.run(set_up)
        fetcher = _Fetcher(self, torch_private.FETCHER.of(iterator), indices, ahead)
        torch_private.FETCHER.put(iterator, fetcher)
        torch_private.SAMPLER_ITERATOR.put(iterator, fetcher)
        torch_private.DATASET.put(iterator, dataset)


class _Fetcher:
    """Plays an iterator's sampler and its fetcher, for one epoch.

    The sampler runs on the notebook's state, and as far ahead as it would for real workers.
    """

    def __init__(
        self, workers: FallbackWorkers, fetcher: Any, indices: Iterator[Any], ahead: int
    ) -> None:
        self._workers: FallbackWorkers | None = workers
        self._fetcher, self._numbers = fetcher, itertools.cycle(range(workers.count))
        self._indices = map(unshared, indices)
        self._drawn = collections.deque(itertools.islice(self._indices, ahead))

    def __next__(self) -> Any:
        if not (self._drawn and self._workers):
            self._finish()
            raise StopIteration
        self._drawn.extend(itertools.islice(self._indices, 1))
        return self._drawn.popleft()

    def fetch(self, index: Any) -> Any:
        __tracebackhide__ = True
        assert self._workers is not None
        simulated = self._workers.simulated
        try:
            return simulated.run(
                lambda: simulated.send(self._fetcher.fetch(index)), next(self._numbers)
            )
        except StopIteration:
            self._finish()
            raise

    def _finish(self) -> None:
        """A generator that has not ended runs its `finally` and leaves its `with` as it goes."""
        workers, self._workers = self._workers, None
        if workers and not sys.is_finalizing():
            workers.simulated.run_if_free(lambda: setattr(self, "_fetcher", None))

    __del__ = _finish


def unshared(index: Any) -> Any:
    """A sampler may refill the list that it has yielded."""
    return index[:] if type(index) is list else index
