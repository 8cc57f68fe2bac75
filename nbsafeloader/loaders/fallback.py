"""Carry on loading in the parent, when a loader's workers use an object that cannot be sent.

torch's own iterator for num_workers=0 takes over. It gets the indices of the undelivered batches,
then the rest of the sampler, and it draws no new seed. The dataset runs in a `SimulatedWorker`, so
it changes the notebook no more than a real worker would. If the batches might differ from those of
real workers, the error is raised instead.
"""

from __future__ import annotations

import collections
import functools
import itertools
import sys
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

from nbsafeloader.base import torch_private
from nbsafeloader.base.errors import NotShippableError, WorkerError, is_new_notice, print_notice
from nbsafeloader.base.objects import code_analysis, object_graph, origins, random_seeds
from nbsafeloader.base.this_process import this_process
from nbsafeloader.loaders.simulation.simulated_worker import (
    ProcessSettings,
    SimulatedWorker,
    read_process_settings,
    seed_and_init_worker,
)
from nbsafeloader.loaders.worker_group import WorkerGroup, sent_parts
from nbsafeloader.payload import builder
from nbsafeloader.pickling.destination import ToLoaderWorker
from nbsafeloader.status.loader_entry import FallbackReason, LoaderEntry

_STATE_ATTRIBUTE = "_nbsafeloader_fallback"


def is_possible(iterator: Any, entry: LoaderEntry) -> bool:
    """Whether the fallback is on, and `iterator` is torch's own, whose state we know."""
    return torch_private.WORKERS_ITERATOR.is_type_of(iterator) and _is_enabled(entry)


def is_still_needed(loader: Any, entry: LoaderEntry) -> bool:
    """Whether the loader has fallen back, and new workers would get the same placeholders again.

    If they would not, the loader's fallback is forgotten, so that it tries workers again.
    """
    if (reason := entry.fallback) is None:
        return False
    parts = sent_parts(loader)
    is_strict = this_process.settings.read("strict")
    if _is_enabled(entry) and not (is_strict or _is_custom_init(loader.worker_init_fn)):
        sent_types = builder.pickle_payload(parts, parts, ToLoaderWorker()).type_summary
        if _signature(sent_types, reason.used_type) == reason.signature:
            return True
    entry.fallback = None
    vars(loader).pop(_STATE_ATTRIBUTE, None)
    return False


def iterate_in_parent(loader: Any, earlier: FallbackState | None) -> Any:
    """Return an iterator for a whole epoch of a loader that has fallen back.

    `earlier` is the state of the loader's persistent workers, if those have just ended.
    """
    if (state := earlier or FallbackState.of(loader)) is None:
        iterator_type = torch_private.INLINE_ITERATOR.find()
        iterator = object.__new__(iterator_type)
        # Only the base class is initialised. `hooks._create_iterator` then attaches a new state.
        super(iterator_type, iterator).__init__(loader)
        state = vars(iterator)[_STATE_ATTRIBUTE]
    return state.iterate_whole_epoch(loader)


class FallbackState:
    """What one of torch's iterators needs to go on without its workers.

    Every iterator that may fall back holds one, and so does a persistent loader that has fallen
    back. Only the thread that iterates calls it.
    """

    def __init__(self, iterator: Any, loader: Any, entry: LoaderEntry) -> None:
        """Call this right after `_BaseDataLoaderIter.__init__`, whose attributes it copies."""
        self.entry = entry
        self._base_attributes = dict(vars(iterator))
        self._parts, self._settings = sent_parts(loader), read_process_settings()
        self._worker_count, self._is_persistent = loader.num_workers, loader.persistent_workers
        self._prefetch_count = loader.num_workers * (loader.prefetch_factor or 2)
        self._datapipe_seed = torch_private.PIPE_SEED.of(iterator)  # for a DataPipe's shuffling
        self._sampler_iterator: Iterator[Any] = iter(())
        self._undelivered: dict[int, Any] = {}  # indices given to workers, by torch's task number
        self._epochs_begun = 0
        self._replacement: Any = None  # the iterator that took over in the middle of an epoch
        self._persistent_workers: _FallbackWorkers | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a copy of a loader starts workers of its own

    @staticmethod
    def of(iterator_or_loader: Any) -> FallbackState | None:
        return getattr(iterator_or_loader, "__dict__", {}).get(_STATE_ATTRIBUTE)

    def attach_to(self, iterator_or_loader: Any) -> None:
        vars(iterator_or_loader)[_STATE_ATTRIBUTE] = self

    def record_indices(self, iterator: Any) -> None:
        """Keep the indices that torch gives to workers in this epoch, since torch does not."""
        undelivered: dict[int, Any] = {}

        def record(task_number: int, indices: Any) -> Any:
            undelivered[task_number] = _copy_indices(indices)
            return indices

        self._undelivered = undelivered
        self._sampler_iterator = torch_private.SAMPLER_ITERATOR.of(iterator)
        recording = map(record, itertools.count(), self._sampler_iterator)
        torch_private.SAMPLER_ITERATOR.put(iterator, recording)
        self._count_epoch(iterator)

    def next_batch(
        self, torch_next: Callable[[Any], Any], iterator: Any, group: WorkerGroup
    ) -> Any:
        """Return the next batch from the workers or, once they have failed, from this process."""
        __tracebackhide__ = True
        if self._replacement is None:
            for task in self._undelivered.keys() - torch_private.OPEN_TASKS.of(iterator).keys():
                del self._undelivered[task]
            try:
                return group.call_torch(torch_next, iterator)
            except (NotShippableError, WorkerError) as failure:
                has_yielded = bool(torch_private.YIELDED.of(iterator))
                self.fall_back_or_raise(group, failure, has_yielded)
            rest = itertools.chain(self._undelivered.values(), self._sampler_iterator)
            self._replacement = self._complete_iterator(self._new_iterator(), rest, has_yielded)
        return torch_next(self._replacement)

    def fall_back_or_raise(self, group: WorkerGroup, failure: Exception, has_yielded: bool) -> None:
        """Mark the loader as fallen back and tell the user, or raise the workers' `failure`."""
        __tracebackhide__ = True
        unsent = group.unsent_object
        if unsent is None or unsent.problem.is_final or not _is_enabled(self.entry):
            raise failure
        if why := _why_batches_would_differ(self._parts, has_yielded):
            raise type(failure)(
                f"{failure}\nnbsafeloader did not fall back to num_workers=0, because {why}."
            ) from None
        is_first_time, used_type = self.entry.fallback is None, unsent.problem.type_label
        self.entry.workers = []
        self.entry.fallback = FallbackReason(
            f"{unsent.path} ({unsent.type_name})",
            used_type,
            _signature(group.sent_types, used_type),
        )
        notice = (
            f"{self.entry.name} is loading as with num_workers=0, because its workers use an "
            "object that cannot be sent to them. The batches are right, but loading may be slow. "
            f"To get the workers back, apply this fix:\n{unsent}"
        )
        # Once for each cell too, since a cell may build a new loader for each epoch.
        if is_first_time and is_new_notice(f"{this_process.cell_number} {notice}"):
            print_notice(notice)

    def iterate_whole_epoch(self, loader: Any) -> Any:
        """Return an iterator for a new epoch, drawing the seeds that torch draws for workers."""
        iterator = self._new_iterator()
        self.attach_to(iterator)
        torch_private.begin_epoch(iterator, loader)
        self._count_epoch(iterator)
        if self._is_persistent:
            self.attach_to(loader)
        indices = torch_private.SAMPLER_ITERATOR.of(iterator)
        return self._complete_iterator(iterator, indices, has_yielded=False)

    def _count_epoch(self, iterator: Any) -> None:
        if self._epochs_begun:  # in their first epoch, workers use the seed that they started with
            self._datapipe_seed = torch_private.PIPE_SEED.of(iterator)
        self._epochs_begun += 1

    def _new_iterator(self) -> Any:
        """Return torch's iterator for num_workers=0, with only its base class's attributes set."""
        iterator = object.__new__(torch_private.INLINE_ITERATOR.find())
        vars(iterator).update(self._base_attributes)
        return iterator

    def _complete_iterator(self, iterator: Any, indices: Iterator[Any], has_yielded: bool) -> Any:
        """Make a `_new_iterator` load `indices` through simulated workers, and return it."""
        # The random numbers that real workers have drawn for delivered batches must not come again.
        is_seed_used = has_yielded or self._epochs_begun > 1
        seed = torch_private.BASE_SEED.of(iterator) + self._worker_count * is_seed_used
        workers = self._persistent_workers or _FallbackWorkers(
            self._parts, self._settings, self._worker_count, seed
        )
        self._persistent_workers = workers if self._is_persistent else None
        workers.connect(iterator, indices, self._prefetch_count, self._datapipe_seed)
        return iterator


class _FallbackWorkers:
    """Simulates a loader's workers for one epoch, or for as long as a persistent loader lives.

    All share one copy of the dataset. Each has the global random generators of the worker that it
    replaces, so a seeded run gets the same augmentations as from real workers.
    """

    def __init__(
        self, parts: dict[str, Any], settings: ProcessSettings, count: int, seed: int
    ) -> None:
        self.simulated = SimulatedWorker(parts, settings)
        is_iterable = isinstance(parts["dataset"], sys.modules["torch.utils.data"].IterableDataset)
        self.count = 1 if is_iterable else count  # each item must come once
        init = self.simulated.roots["worker_init_fn"]
        for worker_id in range(self.count):
            begin = functools.partial(seed_and_init_worker, worker_id, seed + worker_id, init)
            self.simulated.run(begin, worker_id)

    def connect(
        self, iterator: Any, indices: Iterator[Any], prefetch_count: int, datapipe_seed: int | None
    ) -> None:
        """Finish setting up torch's iterator for num_workers=0, to load through these workers."""
        parts, users_dataset = self.simulated.roots, torch_private.DATASET.of(iterator)

        def create_fetcher() -> None:
            torch_private.DATASET.put(iterator, parts["dataset"])
            torch_private.COLLATE_FN.put(iterator, parts["collate_fn"])
            if datapipe_seed is not None:
                torch = sys.modules["torch"]
                shuffling = torch.Generator().manual_seed(datapipe_seed)
                torch.utils.data.graph_settings.apply_random_seed(parts["dataset"], shuffling)
            # Given None, `hooks._create_iterator` skips the base class, which would draw seeds.
            type(iterator).__init__(iterator, None)

        self.simulated.run(create_fetcher)
        fetcher = _SimulatedFetcher(
            self, torch_private.FETCHER.of(iterator), indices, prefetch_count
        )
        torch_private.FETCHER.put(iterator, fetcher)
        torch_private.SAMPLER_ITERATOR.put(iterator, fetcher)
        torch_private.DATASET.put(iterator, users_dataset)


class _SimulatedFetcher:
    """Replaces both the sampler iterator and the fetcher of torch's iterator, for one epoch.

    The sampler runs on the notebook's state, as far ahead as it would for real workers. Each batch
    is fetched on the state of the worker whose turn it is.
    """

    def __init__(
        self, workers: _FallbackWorkers, fetcher: Any, indices: Iterator[Any], prefetch_count: int
    ) -> None:
        self._workers: _FallbackWorkers | None = workers
        self._fetcher, self._worker_ids = fetcher, itertools.cycle(range(workers.count))
        self._indices = map(_copy_indices, indices)
        self._prefetched = collections.deque(itertools.islice(self._indices, prefetch_count))

    def __next__(self) -> Any:
        if not (self._prefetched and self._workers):
            self._finish()
            raise StopIteration
        self._prefetched.extend(itertools.islice(self._indices, 1))
        return self._prefetched.popleft()

    def fetch(self, indices: Any) -> Any:
        __tracebackhide__ = True
        assert self._workers is not None
        simulated = self._workers.simulated
        try:
            return simulated.run(
                lambda: simulated.copy_out(self._fetcher.fetch(indices)), next(self._worker_ids)
            )
        except StopIteration:
            self._finish()
            raise

    def _finish(self) -> None:
        """Drop torch's fetcher, on the worker's state.

        If the dataset's generator is unfinished, that runs its `finally` and exits its `with`.
        """
        workers, self._workers = self._workers, None
        if workers and not sys.is_finalizing():
            workers.simulated.run_unless_busy(lambda: setattr(self, "_fetcher", None))

    __del__ = _finish


def _is_enabled(entry: LoaderEntry) -> bool:
    setting = this_process.settings.read("fallback")
    is_on = this_process.interactive if setting is None else setting
    if not is_on or entry.is_internal:
        return False
    return all(name.find() for name in torch_private.FOR_FALLBACK)


def _signature(sent_types: builder.TypeSummary, used_type: tuple[str, str]) -> object:
    """Return a value that stays equal for as long as workers would fail in the same way.

    An object that failed to unpickle is not counted as a placeholder in the parent. So the value
    also says whether the type that a worker used is still sent.
    """
    labels = {(str(each.__module__), each.__qualname__) for each in sent_types.pickled_types}
    return sent_types.placeholder_counts, used_type in labels


def _why_batches_would_differ(parts: dict[str, Any], has_yielded: bool) -> str | None:
    """Say why the fallback cannot give the rest of the epoch, each item once, or return None."""
    data = sys.modules["torch.utils.data"]
    if has_yielded and isinstance(parts["dataset"], data.IterableDataset):
        return "its IterableDataset would repeat the items that it has given"
    if _is_custom_init(parts["worker_init_fn"]):
        return "its worker_init_fn would not run"
    for function in _reachable_functions(parts, data.Dataset):
        used = code_analysis.names_used_by(function.__code__)
        aliases = (function.__globals__.get(name) is data.get_worker_info for name in used.globals)
        if "get_worker_info" in used.mentioned or any(aliases):
            return f"{function.__qualname__} names get_worker_info"
    return None


def _is_custom_init(init: Any) -> bool:
    """Whether there is a worker_init_fn, other than a framework's function that only seeds."""
    while type(init) is functools.partial:
        init = init.func
    return init is not None and not random_seeds.is_framework_seed_function(init)


def _reachable_functions(parts: dict[str, Any], dataset_base: type) -> Iterator[FunctionType]:
    """Yield the functions that workers could reach and all methods of datasets, except torch's."""
    for _, part in object_graph.walk(parts):
        members = [part]
        if issubclass(type(part), type) and issubclass(part, dataset_base):
            members = [member for base in part.__mro__ for member in list(vars(base).values())]
        functions = (member for member in members if type(member) is FunctionType)
        yield from (f for f in functions if not origins.is_in_packages(f.__module__, ("torch",)))


def _copy_indices(indices: Any) -> Any:
    """Copy a list of indices, since a sampler may refill the list that it has yielded."""
    return indices[:] if type(indices) is list else indices
