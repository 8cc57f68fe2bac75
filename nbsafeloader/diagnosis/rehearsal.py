"""The notebook plays each worker in turn, as it would have run under fork."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch.utils.data import IterDataPipe, MapDataPipe
from torch.utils.data.graph_settings import apply_sharding

from nbsafeloader.base import torch_private
from nbsafeloader.base.patches import Patches
from nbsafeloader.diagnosis import contents, generators
from nbsafeloader.diagnosis.trial import Failure, Load, Trial
from nbsafeloader.loaders.simulation import random_state
from nbsafeloader.loaders.simulation.worker import SimulatedWorker, begin_worker
from nbsafeloader.loaders.worker_group import sent_parts
from nbsafeloader.objects import paths
from nbsafeloader.shipping import received

_TRACED_SAMPLES = 16
_ADDRESSES_KNOWN = 10_000

Parts = dict[str, Any]  # the dataset, collate_fn and worker_init_fn, as one worker has them
Result = TypeVar("Result")


class Rehearsal:
    """It lasts for one compare(). Each worker that it plays starts from the notebook's state."""

    def __init__(self, trial: Trial, starts: dict[int, generators.States]) -> None:
        self._trial, self._starts = trial, starts
        self.seeded_afresh: dict[str, None] = {}  # generators that took on a real worker's state
        self.has_private_generators = False

    def load(self, count: int) -> Load:
        workers = range(self._trial.workers)
        each = math.ceil(count / len(workers))
        if (indices := self._trial.indices) is not None:
            shares = (indices[:count][worker :: len(workers)] for worker in workers)
            loads = [self._play(n, share, each) for n, share in enumerate(shares) if share]
            return in_turn(loads, count)
        load = in_turn([self._play(worker, None, each) for worker in workers], count)
        if len(load.batches) < count and each < count:  # some ran out, and others take their turns
            load = in_turn([self._play(worker, None, count) for worker in workers], count)
        return load

    def trace(self, worker: int, epoch: int) -> list[generators.States]:
        """The states of private generators as a worker begins, and after each of a few samples."""
        trial, states = self._trial, list[generators.States]()
        options = {}
        if (indices := trial.indices) is None and trial.is_batched:
            options["batch_size"] = 1
        elif indices and trial.is_batched:
            indices = [[index] for batch in indices for index in batch]

        def record(parts: Parts) -> None:
            states.append(generators.states_of(generators.private(parts)))
            samples = self._batches(parts, worker, indices, epoch, **options)
            for _ in itertools.islice(samples, _TRACED_SAMPLES):
                states.append(generators.states_of(generators.private(parts)))

        try:
            self._as_worker(worker, epoch, record)
        except Exception:  # a collate_fn may refuse a batch of one. What was traced still holds.
            return states or [{}]
        return states

    def _play(self, worker: int, indices: list[Any] | None, count: int) -> Load:
        load = Load()

        def read(parts: Parts) -> None:
            self._adopt_states(parts, worker)
            addresses = set(map(id, paths.nearby(parts, _ADDRESSES_KNOWN)))
            for batch in itertools.islice(self._batches(parts, worker, indices, epoch=0), count):
                if load.spared:  # the dataset has swallowed the placeholder's error
                    break
                load.batches.append(contents.read(batch, addresses))
            self.has_private_generators |= bool(generators.private(parts))

        def note_spared(use: Any) -> None:
            load.spared = load.spared or use.path

        try:
            self._as_worker(worker, 0, read, note_spared)
        except (Exception, SystemExit) as error:
            load.failure = None if load.spared else Failure.of(error)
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
        found = generators.in_use(parts)
        fresh = generators.seeded_afresh(worker, self._starts, generators.states_of(found))
        for path, state in fresh.items():
            random_state.set_state(found[path], state)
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
            patches.set(received.current(), "alarm", alarm)
            patches.set(received.current(), "roots", simulated.parts)
            as_worker(simulated, worker, trial.workers, trial.worker_seed(worker, epoch), work)


def as_worker(
    simulated: SimulatedWorker, number: int, count: int, seed: int, work: Callable[[Parts], Result]
) -> Result:
    """Call `work` with one thread, get_worker_info(), and worker_init_fn done."""
    __tracebackhide__ = True
    parts = simulated.parts

    def begin() -> None:
        torch.set_num_threads(1)
        begin_worker(number, seed, parts["worker_init_fn"])

    with Patches() as patches:
        torch_private.pose_as_worker(
            patches, id=number, num_workers=count, seed=seed, dataset=parts["dataset"]
        )
        simulated.run(begin)
        return simulated.run(lambda: work(parts))


def in_turn(loads: Sequence[Load], count: int) -> Load:
    """The order in which a DataLoader takes its workers' batches, up to the first error."""
    merged = Load()
    for turn, load in itertools.product(range(count), loads):
        if len(merged.batches) == count or merged.failure or merged.spared:
            break
        merged.batches += load.batches[turn : turn + 1]
        if turn == len(load.batches):
            merged.failure, merged.spared = load.failure, load.spared
    return merged
