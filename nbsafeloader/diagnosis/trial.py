"""A few of a loader's batches, set up so that they can be loaded again and again."""

from __future__ import annotations

import copy
import itertools
import re
import traceback
import types
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from nbsafeloader.base.backends import default_start_method
from nbsafeloader.base.errors import Obstacle, describe
from nbsafeloader.diagnosis import contents, generators
from nbsafeloader.loaders.simulation.arrays import Files
from nbsafeloader.loaders.simulation.kinds import is_channel
from nbsafeloader.loaders.simulation.objects import SPARED
from nbsafeloader.loaders.simulation.worker import SimulatedWorker, begin_worker
from nbsafeloader.loaders.worker_group import sent_parts
from nbsafeloader.objects import origins, paths
from nbsafeloader.processes.parent.supervisor import supervisor

_WORKERS_IF_NONE = 2
_SEARCHED = 1000
_RAISED_IN_WORKER = re.compile(r"Caught (\w+) in DataLoader worker")


@dataclass(frozen=True)
class Failure:
    type: str
    text: str
    # A worker died, hung, or used what cannot be sent. Loading that batch might harm the notebook.
    is_fatal: bool = False

    @classmethod
    def of(cls, error: BaseException) -> Failure:
        return cls(type(error).__name__, describe(error))

    @classmethod
    def of_workers(cls, error: Exception) -> Failure:
        """torch raises a worker's error again, with the whole traceback for a message."""
        if not (caught := _RAISED_IN_WORKER.match(message := str(error))):
            return cls(type(error).__name__, describe(error), is_fatal=True)
        last_line = re.split(rf"^(?:\S+\.)?(?={caught[1]}\b)", message, flags=re.MULTILINE)[-1]
        return cls(caught[1], last_line.strip())


@dataclass
class Load:
    """The batches that arrived, and the error that ended them."""

    batches: list[contents.Content] = field(default_factory=list)
    failure: Failure | None = None
    spared: str = ""  # a stream of the notebook's that the next batch would have read


class Trial:
    """It iterates over loaders of its own, so the user's keeps its workers and its place."""

    def __init__(self, loader: Any, count: int) -> None:
        self.loader, self.count = loader, count
        self.workers: int = loader.num_workers or _WORKERS_IF_NONE
        self.context = loader.multiprocessing_context or default_start_method()
        self.is_batched = loader.batch_sampler is not None
        self.files = Files()  # so that a large array is copied once
        self.indices: list[Any] | None = None  # an iterable dataset has none
        self.spares_sampler = False
        if not isinstance(loader.dataset, IterableDataset):
            self.indices = self._first_indices()

    @property
    def start_method(self) -> str:
        return self.context if isinstance(self.context, str) else self.context.get_start_method()

    @property
    def has_our_context(self) -> bool:
        process = getattr(self.context, "Process", object)
        return origins.within(process.__module__, ("nbsafeloader",))

    def worker_seed(self, worker: int, epoch: int) -> int:
        """As torch draws it, which for a DataPipe comes after the seed of its shuffling."""
        generator, drawn = _generator(epoch), torch.empty((), dtype=torch.int64)
        for _ in range(1 + isinstance(self.loader.dataset, torch.utils.data.IterDataPipe)):
            drawn.random_(generator=generator)
        return int(drawn) + worker

    def new_loader(
        self, dataset: Any, indices: list[Any] | None, epoch: int = 0, **options: Any
    ) -> Any:
        if indices is None:
            options = {
                "batch_size": self.loader.batch_size,
                "drop_last": self.loader.drop_last,
            } | options
        elif self.is_batched:
            options["batch_sampler"] = copy.deepcopy(indices)
        else:
            options.update(sampler=copy.deepcopy(indices), batch_size=None)
        return DataLoader(dataset, generator=_generator(epoch), **options)

    def load_in_workers(self, count: int) -> tuple[Load, dict[int, generators.States]]:
        """With the states of each worker's generators as it began."""
        parts = sent_parts(self.loader)
        # Pickling hooks may change what they pickle. Workers that would read the notebook's own
        # streams, as forked ones do, get placeholders.
        spares = self.start_method == "fork" or any(map(is_channel, paths.nearby(parts, _SEARCHED)))
        parent = SimulatedWorker(
            parts, spares_streams=spares, files=self.files, starts_workers=True
        )
        return parent.run(lambda: self._load_in_workers(parent.parts, count))

    def _load_in_workers(
        self, parts: dict[str, Any], count: int
    ) -> tuple[Load, dict[int, generators.States]]:
        witness, load, starts = _Witness(parts["collate_fn"], parts["worker_init_fn"]), Load(), {}
        loader = self.new_loader(
            parts["dataset"],
            self.indices,
            collate_fn=witness.collate,
            worker_init_fn=witness.begin,
            num_workers=self.workers,
            multiprocessing_context=self.context,
            timeout=self.loader.timeout,
            prefetch_factor=1,
        )
        supervisor().board.entry_of(loader).is_ours = True  # a fallback would hide all differences
        arrived: list[Any] = []
        try:
            arrived.extend(itertools.islice(loader, count))
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # they hold the iterator, and its workers
            if not isinstance(error, Exception):
                raise
            load.failure = Failure.of_workers(error)
            if SPARED in load.failure.text:
                load.failure, load.spared = (
                    None,
                    "a generator or stream that the notebook holds open",
                )
        for start, batch in arrived:
            starts.update(start)
            load.batches.append(contents.read(batch))
        return load, starts

    def _first_indices(self) -> list[Any]:
        loader = self.loader
        sampler = loader.batch_sampler if self.is_batched else loader.sampler
        drawer = SimulatedWorker({"sampler": sampler}, spares_streams=True, files=self.files)

        def first(indices: Any) -> list[Any]:
            drawn = itertools.islice(indices, self.count)
            return list(map(copy.deepcopy, drawn))  # a sampler may refill one list

        try:
            return drawer.run(lambda: first(drawer.parts["sampler"]))
        except Obstacle:  # from the placeholder for a generator
            self.spares_sampler = True
        in_order: Any = range(len(loader.dataset))
        if self.is_batched:
            in_order = torch.utils.data.BatchSampler(in_order, loader.batch_size or 1, False)
        return first(in_order)


class _Witness:
    """Goes to each worker, and sends the states that it began with along with its first batch."""

    def __init__(self, collate_fn: Any, worker_init_fn: Any) -> None:
        self.collate_fn, self.worker_init_fn = collate_fn, worker_init_fn
        self._start: dict[int, generators.States] = {}

    def begin(self, worker: int) -> None:
        info: Any = torch.utils.data.get_worker_info()
        begin_worker(worker, info.seed, self.worker_init_fn)  # seeded just as the notebook will be
        parts = types.SimpleNamespace(**vars(self), dataset=info.dataset)
        self._start = {worker: generators.states_of(generators.in_use(sent_parts(parts)))}

    def collate(self, samples: Any) -> tuple[dict[int, generators.States], Any]:
        start, self._start = self._start, {}
        return start, self.collate_fn(samples)


def _generator(epoch: int) -> torch.Generator:
    return torch.Generator(torch.get_default_device()).manual_seed(epoch)
