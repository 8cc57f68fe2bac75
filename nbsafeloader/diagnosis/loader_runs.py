"""Find the generators of random numbers that a dataset holds, and tell what their states mean.

A few of a loader's batches, set up so that they can be loaded again and again.

The notebook plays each worker in turn, as it would have run under fork.
"""

from __future__ import annotations

import copy
import itertools
import math
import re
import traceback
import types
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, IterableDataset, IterDataPipe, MapDataPipe
from torch.utils.data.graph_settings import apply_sharding

from nbsafeloader.base import torch_private
from nbsafeloader.base.errors import SendProblem, describe_error
from nbsafeloader.base.objects import object_graph, origins
from nbsafeloader.base.patches import Patches
from nbsafeloader.base.this_process import default_start_method
from nbsafeloader.diagnosis import batch_diff
from nbsafeloader.loaders.simulation import switched_state
from nbsafeloader.loaders.simulation.array_copies import ArrayFiles
from nbsafeloader.loaders.simulation.copier import generator_behind, is_channel
from nbsafeloader.loaders.simulation.simulated_worker import SimulatedWorker, begin_worker
from nbsafeloader.loaders.simulation.switched_state import get_rng_state, global_generators
from nbsafeloader.loaders.simulation.worker_objects import SPARED
from nbsafeloader.loaders.worker_group import sent_parts
from nbsafeloader.pickling import job_state
from nbsafeloader.processes.parent.supervisor import supervisor

_SEARCHED_PARTS = 10_000

States = dict[str, Any]  # plain data, by each generator's path


def private_generators(roots: dict[str, Any]) -> dict[str, Any]:
    found, known = {}, set(map(id, global_generators().values()))
    for trail, part in itertools.islice(object_graph.walk(roots), _SEARCHED_PARTS):
        if (generator := generator_behind(part)) is not None and id(generator) not in known:
            known.add(id(generator))
            found[object_graph.format_path(trail)] = generator
    return found


def all_generators(roots: dict[str, Any]) -> dict[str, Any]:
    return global_generators() | private_generators(roots)


def states_of(generators: Mapping[str, Any]) -> States:
    return {path: get_rng_state(generator) for path, generator in generators.items()}


def unreproducible_states(
    worker: int, in_workers: Mapping[int, States], in_notebook: States
) -> States:
    """The states that a worker took from somewhere that the notebook cannot, such as its pid.

    A state that two workers have in common is no chance: it was lost on the way, and must show.
    """
    others = [states for number, states in in_workers.items() if number != worker]
    return {
        path: state
        for path, state in in_workers.get(worker, {}).items()
        if in_notebook.get(path, state) != state
        and all(states.get(path) != state for states in others)
    }


def repeating_generators(one: Sequence[States], other: Sequence[States]) -> list[str]:
    """The generators that passed through the same state in two runs, other than by lying idle.

    A run has the states before its first sample, and after each one.
    """

    def reached(run: Sequence[States], path: str) -> list[Any]:
        return [states[path] for states in run if states.get(path) not in (None, run[0].get(path))]

    return [
        path
        for path in one[-1]
        if any(state in reached(other, path) for state in reached(one, path))
    ]


_WORKERS_IF_NONE = 2
_SEARCHED = 1000
_RAISED_IN_WORKER = re.compile(r"Caught (\w+) in DataLoader worker")


@dataclass(frozen=True)
class BatchError:
    type: str
    text: str
    # A worker died, hung, or used what cannot be sent. Loading that batch might harm the notebook.
    is_fatal: bool = False

    @classmethod
    def of(cls, error: BaseException) -> BatchError:
        return cls(type(error).__name__, describe_error(error))

    @classmethod
    def of_workers(cls, error: Exception) -> BatchError:
        """torch raises a worker's error again, with the whole traceback for a message."""
        if not (caught := _RAISED_IN_WORKER.match(message := str(error))):
            return cls(type(error).__name__, describe_error(error), is_fatal=True)
        last_line = re.split(rf"^(?:\S+\.)?(?={caught[1]}\b)", message, flags=re.MULTILINE)[-1]
        return cls(caught[1], last_line.strip())


@dataclass
class LoadedBatches:
    """The batches that arrived, and the error that ended them."""

    batches: list[batch_diff.BatchNode] = field(default_factory=list)
    failure: BatchError | None = None
    spared: str = ""  # a stream of the notebook's that the next batch would have read


class ComparedLoader:
    """It iterates over loaders of its own, so the user's keeps its workers and its place."""

    def __init__(self, loader: Any, count: int) -> None:
        self.loader, self.count = loader, count
        self.workers: int = loader.num_workers or _WORKERS_IF_NONE
        self.context = loader.multiprocessing_context or default_start_method()
        self.is_batched = loader.batch_sampler is not None
        self.files = ArrayFiles()  # so that a large array is copied once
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
        return origins.is_in_packages(process.__module__, ("nbsafeloader",))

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

    def load_in_workers(self, count: int) -> tuple[LoadedBatches, dict[int, States]]:
        """With the states of each worker's generators as it began."""
        parts = sent_parts(self.loader)
        # Pickling hooks may change what they pickle. Workers that would read the notebook's own
        # streams, as forked ones do, get placeholders.
        spares = self.start_method == "fork" or any(
            map(is_channel, object_graph.nearest_objects(parts, _SEARCHED))
        )
        parent = SimulatedWorker(
            parts, spares_streams=spares, files=self.files, starts_workers=True
        )
        return parent.run(lambda: self._load_in_workers(parent.parts, count))

    def _load_in_workers(
        self, parts: dict[str, Any], count: int
    ) -> tuple[LoadedBatches, dict[int, States]]:
        witness, load, starts = (
            _StateReporter(parts["collate_fn"], parts["worker_init_fn"]),
            LoadedBatches(),
            {},
        )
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
        supervisor().board.entry_of(
            loader
        ).is_internal = True  # a fallback would hide all differences
        arrived: list[Any] = []
        try:
            arrived.extend(itertools.islice(loader, count))
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # they hold the iterator, and its workers
            if not isinstance(error, Exception):
                raise
            load.failure = BatchError.of_workers(error)
            if SPARED in load.failure.text:
                load.failure, load.spared = (
                    None,
                    "a generator or stream that the notebook holds open",
                )
        for start, batch in arrived:
            starts.update(start)
            load.batches.append(batch_diff.copy_batch(batch))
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
        except SendProblem:  # from the placeholder for a generator
            self.spares_sampler = True
        in_order: Any = range(len(loader.dataset))
        if self.is_batched:
            in_order = torch.utils.data.BatchSampler(in_order, loader.batch_size or 1, False)
        return first(in_order)


class _StateReporter:
    """Goes to each worker, and sends the states that it began with along with its first batch."""

    def __init__(self, collate_fn: Any, worker_init_fn: Any) -> None:
        self.collate_fn, self.worker_init_fn = collate_fn, worker_init_fn
        self._start: dict[int, States] = {}

    def begin(self, worker: int) -> None:
        info: Any = torch.utils.data.get_worker_info()
        begin_worker(worker, info.seed, self.worker_init_fn)  # seeded just as the notebook will be
        parts = types.SimpleNamespace(**vars(self), dataset=info.dataset)
        self._start = {worker: states_of(all_generators(sent_parts(parts)))}

    def collate(self, samples: Any) -> tuple[dict[int, States], Any]:
        start, self._start = self._start, {}
        return start, self.collate_fn(samples)


def _generator(epoch: int) -> torch.Generator:
    return torch.Generator(torch.get_default_device()).manual_seed(epoch)


_TRACED_SAMPLES = 16
_ADDRESSES_KNOWN = 10_000

Parts = dict[str, Any]  # the dataset, collate_fn and worker_init_fn, as one worker has them
Result = TypeVar("Result")


class NotebookRuns:
    """It lasts for one compare(). Each worker that it plays starts from the notebook's state."""

    def __init__(self, trial: ComparedLoader, starts: dict[int, States]) -> None:
        self._trial, self._starts = trial, starts
        self.seeded_afresh: dict[str, None] = {}  # generators that took on a real worker's state
        self.has_private_generators = False

    def load(self, count: int) -> LoadedBatches:
        workers = range(self._trial.workers)
        each = math.ceil(count / len(workers))
        if (indices := self._trial.indices) is not None:
            shares = (indices[:count][worker :: len(workers)] for worker in workers)
            loads = [self._play(n, share, each) for n, share in enumerate(shares) if share]
            return interleave(loads, count)
        load = interleave([self._play(worker, None, each) for worker in workers], count)
        if len(load.batches) < count and each < count:  # some ran out, and others take their turns
            load = interleave([self._play(worker, None, count) for worker in workers], count)
        return load

    def trace(self, worker: int, epoch: int) -> list[States]:
        """The states of private generators as a worker begins, and after each of a few samples."""
        trial, states = self._trial, list[States]()
        options = {}
        if (indices := trial.indices) is None and trial.is_batched:
            options["batch_size"] = 1
        elif indices and trial.is_batched:
            indices = [[index] for batch in indices for index in batch]

        def record(parts: Parts) -> None:
            states.append(states_of(private_generators(parts)))
            samples = self._batches(parts, worker, indices, epoch, **options)
            for _ in itertools.islice(samples, _TRACED_SAMPLES):
                states.append(states_of(private_generators(parts)))

        try:
            self._as_worker(worker, epoch, record)
        except Exception:  # a collate_fn may refuse a batch of one. What was traced still holds.
            return states or [{}]
        return states

    def _play(self, worker: int, indices: list[Any] | None, count: int) -> LoadedBatches:
        load = LoadedBatches()

        def read(parts: Parts) -> None:
            self._adopt_states(parts, worker)
            addresses = set(map(id, object_graph.nearest_objects(parts, _ADDRESSES_KNOWN)))
            for batch in itertools.islice(self._batches(parts, worker, indices, epoch=0), count):
                if load.spared:  # the dataset has swallowed the placeholder's error
                    break
                load.batches.append(batch_diff.copy_batch(batch, addresses))
            self.has_private_generators |= bool(private_generators(parts))

        def note_spared(use: Any) -> None:
            load.spared = load.spared or use.path

        try:
            self._as_worker(worker, 0, read, note_spared)
        except (Exception, SystemExit) as error:
            load.failure = None if load.spared else BatchError.of(error)
        return load

    def _batches(
        self, parts: Parts, worker: int, indices: list[Any] | None, epoch: int, **options: Any
    ) -> Any:
        dataset, options["collate_fn"] = parts["dataset"], parts["collate_fn"]
        batches = iter(self._trial.new_loader(dataset, indices, epoch, **options))
        if isinstance(dataset, IterDataPipe | MapDataPipe):  # iter() has made it one shard
            apply_sharding(dataset, self._trial.workers, worker)
        return batches

    def _adopt_states(self, parts: Parts, worker: int) -> None:
        found = all_generators(parts)
        fresh = unreproducible_states(worker, self._starts, states_of(found))
        for path, state in fresh.items():
            switched_state.set_rng_state(found[path], state)
            self.seeded_afresh[path] = None

    def _as_worker(
        self, worker: int, epoch: int, work: Callable[[Parts], None], alarm: Any = None
    ) -> None:
        """`alarm` is told when a placeholder is used."""
        trial = self._trial
        simulated = SimulatedWorker(
            sent_parts(trial.loader), spares_streams=True, files=trial.files
        )
        with Patches() as patches:
            patches.set(job_state.current(), "report_placeholder_use", alarm)
            patches.set(job_state.current(), "roots", simulated.parts)
            run_as_worker(simulated, worker, trial.workers, trial.worker_seed(worker, epoch), work)


def run_as_worker(
    simulated: SimulatedWorker, number: int, count: int, seed: int, work: Callable[[Parts], Result]
) -> Result:
    """Call `work` with one thread, get_worker_info(), and worker_init_fn done."""
    __tracebackhide__ = True
    parts = simulated.parts

    def begin() -> None:
        torch.set_num_threads(1)
        begin_worker(number, seed, parts["worker_init_fn"])

    with Patches() as patches:
        torch_private.simulate_worker_info(
            patches, id=number, num_workers=count, seed=seed, dataset=parts["dataset"]
        )
        simulated.run(begin)
        return simulated.run(lambda: work(parts))


def interleave(loads: Sequence[LoadedBatches], count: int) -> LoadedBatches:
    """The order in which a DataLoader takes its workers' batches, up to the first error."""
    merged = LoadedBatches()
    for turn, load in itertools.product(range(count), loads):
        if len(merged.batches) == count or merged.failure or merged.spared:
            break
        merged.batches += load.batches[turn : turn + 1]
        if turn == len(load.batches):
            merged.failure, merged.spared = load.failure, load.spared
    return merged
