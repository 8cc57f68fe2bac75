"""Load the same few batches for `compare()`, in real workers and in simulated ones.

Both sides get the same indices and seeds. A random generator that a worker seeds in a way that the
notebook cannot repeat, as from its pid, would still differ. So each real worker reports the states
that its generators began with, and its simulated twin adopts those.
"""

from __future__ import annotations

import copy
import itertools
import math
import re
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, IterDataPipe, MapDataPipe
from torch.utils.data.graph_settings import apply_sharding

from nbsafeloader.base import torch_private
from nbsafeloader.base.errors import SendProblem, describe_error
from nbsafeloader.base.objects import object_graph
from nbsafeloader.base.patches import Patches
from nbsafeloader.base.this_process import default_start_method
from nbsafeloader.diagnosis import batch_diff
from nbsafeloader.loaders.simulation.array_copies import ArrayFiles
from nbsafeloader.loaders.simulation.copier import generator_behind, is_channel
from nbsafeloader.loaders.simulation.simulated_worker import SimulatedWorker, seed_and_init_worker
from nbsafeloader.loaders.simulation.switched_state import (
    get_rng_state,
    global_generators,
    set_rng_state,
)
from nbsafeloader.loaders.simulation.worker_objects import PROTECTED_STREAM_REASON
from nbsafeloader.loaders.worker_group import sent_parts
from nbsafeloader.pickling import job_state
from nbsafeloader.processes.parent.supervisor import supervisor

_DEFAULT_WORKER_COUNT = 2  # for a loader with num_workers=0
_SAMPLES_TRACED = 16
# How many of the dataset's objects are looked at.
_SEARCHED_FOR_CHANNELS = 1000
_SEARCHED_FOR_GENERATORS = _SEARCHED_FOR_IDS = 10_000
_RAISED_IN_WORKER = re.compile(r"Caught (\w+) in DataLoader worker")

WorkerParts = dict[str, Any]  # the dataset, collate_fn and worker_init_fn, as one worker has them
RngStates = dict[str, Any]  # the state of each random generator, by the path that leads to it


@dataclass(frozen=True)
class BatchError:
    """An exception that came in place of a batch, as text."""

    type: str
    text: str
    # A worker died, hung, or used what cannot be sent. Loading that batch might harm the notebook.
    is_fatal: bool = False

    @classmethod
    def from_notebook(cls, error: BaseException) -> BatchError:
        return cls(type(error).__name__, describe_error(error))

    @classmethod
    def from_workers(cls, error: Exception) -> BatchError:
        """Recover the worker's own error. torch raises it again with its traceback as message."""
        if not (caught := _RAISED_IN_WORKER.match(message := str(error))):
            return cls(type(error).__name__, describe_error(error), is_fatal=True)
        last_line = re.split(rf"^(?:\S+\.)?(?={caught[1]}\b)", message, flags=re.MULTILINE)[-1]
        return cls(caught[1], last_line.strip())


@dataclass
class LoadedBatches:
    """The batches of one run, and what ended it early, if anything."""

    batches: list[batch_diff.BatchNode] = field(default_factory=list)
    error: BatchError | None = None
    protected_stream: str = ""  # a stream of the notebook's that the next batch would have used up


class ComparedLoader:
    """The user's loader with the indices of its first batches, which can be loaded many times.

    Each run has a new DataLoader, so the user's keeps its workers and its position.
    """

    def __init__(self, loader: Any, batch_count: int) -> None:
        self.loader, self.batch_count = loader, batch_count
        self.worker_count: int = loader.num_workers or _DEFAULT_WORKER_COUNT
        self.context = loader.multiprocessing_context or default_start_method()
        self.is_batched = loader.batch_sampler is not None
        self.array_files = ArrayFiles()  # so that a large array is copied once for all runs
        self.indices: list[Any] | None = None  # an IterableDataset has none
        self.has_single_use_sampler = False
        if not isinstance(loader.dataset, IterableDataset):
            self.indices = self._first_indices()

    @property
    def start_method(self) -> str:
        return self.context if isinstance(self.context, str) else self.context.get_start_method()

    def new_loader(
        self, dataset: Any, indices: list[Any] | None, epoch: int = 0, **options: Any
    ) -> Any:
        """Return a DataLoader over `indices` that batches as the user's does, with fixed seeds."""
        if indices is None:
            options.setdefault("batch_size", self.loader.batch_size)
            options["drop_last"] = self.loader.drop_last
        elif self.is_batched:
            options["batch_sampler"] = copy.deepcopy(indices)
        else:
            options.update(sampler=copy.deepcopy(indices), batch_size=None)
        return DataLoader(dataset, generator=_seed_generator(epoch), **options)

    def worker_seed(self, worker_id: int, epoch: int) -> int:
        """Return the seed that torch gives this worker of a `new_loader`."""
        generator, drawn = _seed_generator(epoch), torch.empty((), dtype=torch.int64)
        # For a DataPipe, torch first draws the seed of its shuffling.
        for _ in range(1 + isinstance(self.loader.dataset, IterDataPipe)):
            drawn.random_(generator=generator)
        return int(drawn) + worker_id

    def load_in_workers(self, count: int) -> tuple[LoadedBatches, dict[int, RngStates]]:
        """Load batches in real workers. Also return each worker's initial random states.

        The workers are started from simulated state, since a pickling hook may change the object
        that it pickles. Where they would read the notebook's own streams, as forked workers do,
        they get placeholders.
        """
        parts = sent_parts(self.loader)
        shares_streams = self.start_method == "fork" or any(
            map(is_channel, object_graph.nearest_objects(parts, _SEARCHED_FOR_CHANNELS))
        )
        parent = SimulatedWorker(
            parts,
            protects_streams=shares_streams,
            array_files=self.array_files,
            starts_workers=True,
        )
        return parent.run(lambda: self._iterate_with_workers(parent.roots, count))

    def _iterate_with_workers(
        self, parts: WorkerParts, count: int
    ) -> tuple[LoadedBatches, dict[int, RngStates]]:
        reporter = _StateReporter(parts["collate_fn"], parts["worker_init_fn"])
        loader = self.new_loader(
            parts["dataset"],
            self.indices,
            collate_fn=reporter.collate,
            worker_init_fn=reporter.init_worker,
            num_workers=self.worker_count,
            multiprocessing_context=self.context,
            timeout=self.loader.timeout,
            prefetch_factor=1,
        )
        # An internal loader never falls back, which would hide all differences.
        supervisor().board.entry_of(loader).is_internal = True
        loaded, initial_states, arrived = LoadedBatches(), {}, list[Any]()
        try:
            arrived.extend(itertools.islice(loader, count))
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # they hold the iterator, and its workers
            if not isinstance(error, Exception):
                raise
            if PROTECTED_STREAM_REASON in (failure := BatchError.from_workers(error)).text:
                loaded.protected_stream = "a generator or stream that the notebook holds open"
            else:
                loaded.error = failure
        for states, batch in arrived:
            initial_states.update(states)
            loaded.batches.append(batch_diff.copy_batch(batch))
        return loaded, initial_states

    def _first_indices(self) -> list[Any]:
        """Draw the indices of the first batches, and leave the user's sampler as it was."""
        loader = self.loader
        sampler = loader.batch_sampler if self.is_batched else loader.sampler
        simulated = SimulatedWorker(
            {"sampler": sampler}, protects_streams=True, array_files=self.array_files
        )

        def first(indices: Any) -> list[Any]:
            drawn = itertools.islice(indices, self.batch_count)
            return list(map(copy.deepcopy, drawn))  # a sampler may refill one list

        try:
            return simulated.run(lambda: first(simulated.roots["sampler"]))
        except SendProblem:  # the sampler reads a protected stream, such as a Python generator
            self.has_single_use_sampler = True
        in_order: Any = range(len(loader.dataset))
        if self.is_batched:
            in_order = torch.utils.data.BatchSampler(in_order, loader.batch_size or 1, False)
        return first(in_order)


class _StateReporter:
    """Runs in each real worker, and sends its initial random states along with its first batch."""

    def __init__(self, collate_fn: Any, worker_init_fn: Any) -> None:
        self.collate_fn, self.worker_init_fn = collate_fn, worker_init_fn
        self._unreported: dict[int, RngStates] = {}

    def init_worker(self, worker_id: int) -> None:
        info: Any = torch.utils.data.get_worker_info()
        # Seed again, so that both sides are seeded by the very same code.
        seed_and_init_worker(worker_id, info.seed, self.worker_init_fn)
        parts = {
            "dataset": info.dataset,
            "collate_fn": self.collate_fn,
            "worker_init_fn": self.worker_init_fn,
        }
        self._unreported = {worker_id: rng_states(all_generators(parts))}

    def collate(self, samples: Any) -> tuple[dict[int, RngStates], Any]:
        states, self._unreported = self._unreported, {}
        return states, self.collate_fn(samples)


def _seed_generator(epoch: int) -> torch.Generator:
    return torch.Generator(torch.get_default_device()).manual_seed(epoch)


class NotebookRuns:
    """Loads batches in the notebook for one `compare()`, by simulating each worker in turn.

    Every simulated worker starts from the notebook's state, as a forked worker would.
    """

    def __init__(self, compared: ComparedLoader, initial_states: dict[int, RngStates]) -> None:
        """`initial_states` are those that the real workers have reported, by worker id."""
        self._compared, self._initial_states = compared, initial_states
        self.adopted_generators: dict[str, None] = {}  # paths of those given a real worker's state
        self.has_private_generators = False

    def load(self, count: int) -> LoadedBatches:
        """Load the first `count` batches, each in the worker that torch would give it to."""
        ids = range(self._compared.worker_count)
        share = math.ceil(count / len(ids))
        if (indices := self._compared.indices) is not None:
            tasks = {n: indices[:count][n :: len(ids)] for n in ids}
            return interleave([self._load_one(n, tasks[n], share) for n in ids if tasks[n]], count)
        loaded = interleave([self._load_one(n, None, share) for n in ids], count)
        if len(loaded.batches) < count and share < count:  # some ran out, so others give more
            loaded = interleave([self._load_one(n, None, count) for n in ids], count)
        return loaded

    def trace_generators(self, worker_id: int, epoch: int) -> list[RngStates]:
        """Return the private generators' states as a worker begins, and after its first samples."""
        compared, trace = self._compared, list[RngStates]()
        options = {}
        if (indices := compared.indices) is None and compared.is_batched:
            options["batch_size"] = 1
        elif indices and compared.is_batched:
            indices = [[index] for batch in indices for index in batch]

        def record(parts: WorkerParts) -> None:
            trace.append(rng_states(private_generators(parts)))
            samples = self._iterate(parts, worker_id, indices, epoch, **options)
            for _ in itertools.islice(samples, _SAMPLES_TRACED):
                trace.append(rng_states(private_generators(parts)))

        try:
            self._simulate(worker_id, epoch, record)
        except Exception:  # a collate_fn may refuse a batch of one. What was traced still holds.
            return trace or [{}]
        return trace

    def _load_one(self, worker_id: int, indices: list[Any] | None, count: int) -> LoadedBatches:
        """Load up to `count` batches in one simulated worker."""
        loaded = LoadedBatches()

        def read(parts: WorkerParts) -> None:
            self._adopt_states(parts, worker_id)
            object_ids = set(map(id, object_graph.nearest_objects(parts, _SEARCHED_FOR_IDS)))
            for batch in itertools.islice(self._iterate(parts, worker_id, indices, epoch=0), count):
                if loaded.protected_stream:  # the dataset has swallowed the placeholder's error
                    break
                loaded.batches.append(batch_diff.copy_batch(batch, object_ids))
            self.has_private_generators |= bool(private_generators(parts))

        def on_placeholder_use(problem: Any) -> None:
            loaded.protected_stream = loaded.protected_stream or problem.path

        try:
            self._simulate(worker_id, 0, read, on_placeholder_use)
        except (Exception, SystemExit) as error:
            loaded.error = None if loaded.protected_stream else BatchError.from_notebook(error)
        return loaded

    def _iterate(
        self,
        parts: WorkerParts,
        worker_id: int,
        indices: list[Any] | None,
        epoch: int,
        **options: Any,
    ) -> Any:
        dataset, options["collate_fn"] = parts["dataset"], parts["collate_fn"]
        batches = iter(self._compared.new_loader(dataset, indices, epoch, **options))
        if isinstance(dataset, IterDataPipe | MapDataPipe):  # iter() has made it a single shard
            apply_sharding(dataset, self._compared.worker_count, worker_id)
        return batches

    def _adopt_states(self, parts: WorkerParts, worker_id: int) -> None:
        generators = all_generators(parts)
        states = unreproducible_states(worker_id, self._initial_states, rng_states(generators))
        for path, state in states.items():
            set_rng_state(generators[path], state)
            self.adopted_generators[path] = None

    def _simulate(
        self,
        worker_id: int,
        epoch: int,
        work: Callable[[WorkerParts], None],
        on_placeholder_use: Callable[[Any], None] | None = None,
    ) -> None:
        """Call `work` in a new simulated worker."""
        compared = self._compared
        simulated = SimulatedWorker(
            sent_parts(compared.loader), protects_streams=True, array_files=compared.array_files
        )
        seed = compared.worker_seed(worker_id, epoch)
        with Patches() as patches:
            patches.set(job_state.current(), "report_placeholder_use", on_placeholder_use)
            patches.set(job_state.current(), "roots", simulated.roots)
            run_as_worker(simulated, worker_id, compared.worker_count, seed, work)


def run_as_worker(
    simulated: SimulatedWorker,
    worker_id: int,
    worker_count: int,
    seed: int,
    work: Callable[[WorkerParts], None],
) -> None:
    """Set up as torch does (seeds, one thread, worker info, worker_init_fn), and call `work`."""
    __tracebackhide__ = True
    parts = simulated.roots

    def begin() -> None:
        torch.set_num_threads(1)
        seed_and_init_worker(worker_id, seed, parts["worker_init_fn"])

    with Patches() as patches:
        torch_private.simulate_worker_info(
            patches, id=worker_id, num_workers=worker_count, seed=seed, dataset=parts["dataset"]
        )
        simulated.run(begin)
        simulated.run(lambda: work(parts))


def interleave(by_worker: Sequence[LoadedBatches], count: int) -> LoadedBatches:
    """Merge the workers' batches in the order of a DataLoader, up to the first error."""
    merged = LoadedBatches()
    for turn, loaded in itertools.product(range(count), by_worker):
        if len(merged.batches) == count or merged.error or merged.protected_stream:
            break
        merged.batches += loaded.batches[turn : turn + 1]
        if turn == len(loaded.batches):
            merged.error, merged.protected_stream = loaded.error, loaded.protected_stream
    return merged


def private_generators(roots: dict[str, Any]) -> dict[str, Any]:
    """Return, by path, the random generators that `roots` lead to, other than the global ones."""
    found, seen = {}, set(map(id, global_generators().values()))
    for trail, part in itertools.islice(object_graph.walk(roots), _SEARCHED_FOR_GENERATORS):
        if (generator := generator_behind(part)) is not None and id(generator) not in seen:
            seen.add(id(generator))
            found[object_graph.format_path(trail)] = generator
    return found


def all_generators(roots: dict[str, Any]) -> dict[str, Any]:
    return global_generators() | private_generators(roots)


def rng_states(generators: Mapping[str, Any]) -> RngStates:
    return {path: get_rng_state(generator) for path, generator in generators.items()}


def unreproducible_states(
    worker_id: int, in_workers: Mapping[int, RngStates], in_notebook: RngStates
) -> RngStates:
    """Return the states that a worker took from a source that the notebook lacks, such as its pid.

    A state that two workers have in common is not fresh entropy. The notebook's state was lost in
    sending, and the comparison must show that.
    """
    others = [states for number, states in in_workers.items() if number != worker_id]
    return {
        path: state
        for path, state in in_workers.get(worker_id, {}).items()
        if in_notebook.get(path, state) != state
        and all(states.get(path) != state for states in others)
    }


def repeating_generators(one: Sequence[RngStates], other: Sequence[RngStates]) -> list[str]:
    """Return the paths of generators that were drawn from, and reached the same state in two runs.

    Each run is a result of `NotebookRuns.trace_generators`.
    """

    def reached(run: Sequence[RngStates], path: str) -> list[Any]:
        return [states[path] for states in run if states.get(path) not in (None, run[0].get(path))]

    return [
        path
        for path in one[-1]
        if any(state in reached(other, path) for state in reached(one, path))
    ]
