"""The notebook plays each worker in turn, as it would have run under fork."""

from __future__ import annotations

import contextlib
import itertools
import math
import signal
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils.data import IterDataPipe, MapDataPipe
from torch.utils.data.graph_settings import apply_sharding

from nbsafeloader.base import torch_private
from nbsafeloader.base.patches import Patches, ignore
from nbsafeloader.diagnosis import contents, generators
from nbsafeloader.diagnosis.snapshot import Snapshot
from nbsafeloader.diagnosis.trial import Failure, Load, Trial, begin_worker
from nbsafeloader.loaders.worker_group import sent_parts

_TRACED_SAMPLES = 16


class Rehearsal:
    """It lasts for one compare(). Each worker that it plays starts from the snapshot."""

    def __init__(
        self, trial: Trial, snapshot: Snapshot, starts: dict[int, generators.States]
    ) -> None:
        self._trial, self._snapshot, self._starts = trial, snapshot, starts
        self._roots = sent_parts(trial.loader)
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

        def record() -> None:
            states.append(generators.states_of(generators.private(self._roots)))

        try:
            with self._as_worker(worker, epoch):
                record()
                samples = self._batches(worker, indices, epoch, **options)
                for _ in itertools.islice(samples, _TRACED_SAMPLES):
                    record()
        except Exception:  # a collate_fn may refuse a batch of one. What was traced still holds.
            return states or [{}]
        return states

    def _play(self, worker: int, indices: list[Any] | None, count: int) -> Load:
        load = Load()
        try:
            with self._as_worker(worker, epoch=0):
                self._adopt_states(worker)
                for batch in itertools.islice(self._batches(worker, indices, epoch=0), count):
                    load.batches.append(contents.read(batch, self._snapshot.objects))
                self.has_private_generators |= bool(generators.private(self._roots))
        except (Exception, SystemExit) as error:
            load.failure = Failure.of(error)
        return load

    def _batches(self, worker: int, indices: list[Any] | None, epoch: int, **options: Any) -> Any:
        own = self._trial.loader
        batches = iter(self._trial.new_loader(indices, epoch, collate_fn=own.collate_fn, **options))
        if isinstance(own.dataset, IterDataPipe | MapDataPipe):  # iter() has made it one shard
            apply_sharding(own.dataset, self._trial.workers, worker)
        return batches

    def _adopt_states(self, worker: int) -> None:
        found = generators.shared() | generators.private(self._roots)
        fresh = generators.seeded_afresh(worker, self._starts, generators.states_of(found))
        for path, state in fresh.items():
            generators.set_state(found[path], state)
            self.seeded_afresh[path] = None

    def _as_worker(self, worker: int, epoch: int) -> contextlib.AbstractContextManager[None]:
        trial = self._trial
        seed = trial.worker_seed(worker, epoch)
        return as_worker(trial.loader, worker, trial.workers, seed, self._snapshot)


@contextlib.contextmanager
def as_worker(
    loader: Any, worker: int, count: int, seed: int, snapshot: Snapshot
) -> Iterator[None]:
    """Afterwards all is as in the snapshot again."""
    with Patches() as patches:
        patches.callback(torch.set_num_threads, torch.get_num_threads())
        patches.callback(snapshot.restore)
        torch.set_num_threads(1)
        snapshot.forget_per_worker_values()
        _spare_gpu_generators(patches)
        torch_private.pose_as_worker(
            patches, id=worker, num_workers=count, seed=seed, dataset=loader.dataset
        )
        with _keeping_interrupts():
            begin_worker(worker, seed, loader.worker_init_fn)
        yield


def in_turn(loads: Sequence[Load], count: int) -> Load:
    """The order in which a DataLoader takes its workers' batches, up to the first error."""
    merged = Load()
    for turn, load in itertools.product(range(count), loads):
        if len(merged.batches) == count or merged.failure:
            break
        merged.batches += load.batches[turn : turn + 1]
        if turn == len(load.batches):
            merged.failure = load.failure
    return merged


def _spare_gpu_generators(patches: Patches) -> None:
    """torch.manual_seed() seeds them too, and reading their states would start the GPU."""
    for device in (torch.cuda, torch.mps, torch.xpu):
        for name in ("manual_seed", "manual_seed_all"):
            if hasattr(device, name):
                patches.set(device, name, ignore)


@contextlib.contextmanager
def _keeping_interrupts() -> Iterator[None]:
    """Many a worker_init_fn turns them off."""
    handler = signal.getsignal(signal.SIGINT)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, handler)
