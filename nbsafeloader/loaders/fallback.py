"""A loader whose workers need something that cannot be sent carries on in the notebook.

Whether loading here can give what is left of an epoch, with each item once.

What loads in the notebook, in place of a loader's workers.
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
    Settings,
    SimulatedWorker,
    begin_worker,
    read_settings,
)
from nbsafeloader.loaders.worker_group import WorkerGroup, sent_parts
from nbsafeloader.payload import sender
from nbsafeloader.pickling.destination import ToLoaderWorker
from nbsafeloader.status.loader_entry import FallbackReason, LoaderEntry

_ATTRIBUTE = "_nbsafeloader_epoch"


class FallbackState:
    """What one of torch's iterators needs to go on without its workers.

    The iterator holds it, and so does a persistent loader that has fallen back. Only the thread
    that iterates calls it.
    """

    def __init__(self, iterator: Any, loader: Any, entry: LoaderEntry) -> None:
        """As soon as the part that all of torch's iterators share has been set up."""
        self.entry = entry
        self._substitute: Any = None  # the iterator that loads here
        self._shared_part = dict(vars(iterator))
        self._sent, self._settings = sent_parts(loader), read_settings()
        self._worker_count, self._is_persistent = loader.num_workers, loader.persistent_workers
        self._prefetched = loader.num_workers * (loader.prefetch_factor or 2)
        self._pipe_seed = torch_private.PIPE_SEED.of(iterator)  # of a DataPipe's shuffling
        self._indices: Iterator[Any] = iter(())
        self._handed_out: dict[int, Any] = {}  # by torch's number for the task
        self._epochs_begun = 0
        self._kept: _FallbackWorkers | None = None  # for later epochs
        vars(iterator)[_ATTRIBUTE] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a copy of a loader starts workers of its own

    @staticmethod
    def of(holder: Any) -> FallbackState | None:
        return getattr(holder, "__dict__", {}).get(_ATTRIBUTE)

    def follow_sampler(self, iterator: Any) -> None:
        """torch does not keep the indices that it has handed to workers."""
        self._indices, self._handed_out = torch_private.SAMPLER_ITERATOR.of(iterator), {}
        noted = _noting(self._indices, self._handed_out)
        torch_private.SAMPLER_ITERATOR.put(iterator, noted)
        self._count_epoch(iterator)

    def _count_epoch(self, iterator: Any) -> None:
        if self._epochs_begun:  # workers begin with the seed from before their first epoch
            self._pipe_seed = torch_private.PIPE_SEED.of(iterator)
        self._epochs_begun += 1

    def next_batch(self, step: Callable[[Any], Any], iterator: Any, group: WorkerGroup) -> Any:
        __tracebackhide__ = True
        if self._substitute is None:
            for task in self._handed_out.keys() - torch_private.OPEN_TASKS.of(iterator).keys():
                del self._handed_out[task]  # it has been delivered
            try:
                return group.read(step, iterator)
            except (NotShippableError, WorkerError) as failure:
                has_yielded = bool(torch_private.YIELDED.of(iterator))
                self.leave_workers(group, failure, has_yielded)
            rest = itertools.chain(self._handed_out.values(), self._indices)
            self._substitute = self._serve(self._bare_iterator(), rest, has_yielded)
        return step(self._substitute)

    def load_here(self, loader: Any) -> Any:
        """A whole epoch, with the draws that the notebook makes for workers."""
        iterator = self._bare_iterator()
        vars(iterator)[_ATTRIBUTE] = self
        torch_private.begin_epoch(iterator, loader)
        self._count_epoch(iterator)
        if self._is_persistent:
            vars(loader)[_ATTRIBUTE] = self
        return self._serve(iterator, torch_private.SAMPLER_ITERATOR.of(iterator), False)

    def _bare_iterator(self) -> Any:
        iterator = object.__new__(torch_private.INLINE_ITERATOR.find())
        vars(iterator).update(self._shared_part)
        return iterator

    def _serve(self, iterator: Any, indices: Iterator[Any], has_yielded: bool) -> Any:
        # The numbers that real workers have drawn for delivered batches must not come again.
        is_seed_used = has_yielded or self._epochs_begun > 1
        seed = torch_private.BASE_SEED.of(iterator) + self._worker_count * is_seed_used
        workers = self._kept or _FallbackWorkers(
            self._sent, self._settings, self._worker_count, seed
        )
        self._kept = workers if self._is_persistent else None
        workers.serve(iterator, indices, self._prefetched, self._pipe_seed)
        return iterator

    def leave_workers(self, group: WorkerGroup, failure: Exception, has_yielded: bool) -> None:
        """Say so, and remember it for later epochs. If that cannot be done, raise `failure`."""
        __tracebackhide__ = True
        if (use := group.use) is None or use.problem.is_final or not _is_on(self.entry):
            raise failure
        if why := _why_not_exact(self._sent, has_yielded):
            raise type(failure)(
                f"{failure}\nnbsafeloader did not fall back to num_workers=0, because {why}."
            ) from None
        culprit = use.problem.type_label
        cause = f"{use.path} ({use.type_name})"
        earlier, self.entry.workers = self.entry.fallback, []
        self.entry.fallback = FallbackReason(cause, culprit, _signature(group.kinds, culprit))
        notice = (
            f"{self.entry.name} is loading as with num_workers=0, because its workers use an "
            "object that cannot be sent to them. The batches are right, but loading may be slow. "
            f"To get the workers back, apply this fix:\n{use}"
        )
        # A cell may build a loader for each epoch.
        if earlier is None and is_new_notice(f"{this_process.cell_number} {notice}"):
            print_notice(notice)


def is_possible(iterator: Any, entry: LoaderEntry) -> bool:
    return torch_private.WORKERS_ITERATOR.is_type_of(iterator) and _is_on(entry)


def still_holds(loader: Any, entry: LoaderEntry) -> bool:
    """Whether workers would get the same stand-ins as those that failed."""
    if (known := entry.fallback) is None:
        return False
    sent = sent_parts(loader)
    is_strict = this_process.settings.read("strict")
    if _is_on(entry) and not (is_strict or _is_custom_init(loader.worker_init_fn)):
        kinds = sender.pickle_payload(sent, sent, ToLoaderWorker()).type_summary
        if _signature(kinds, known.used_type) == known.signature:
            return True
    entry.fallback = None
    vars(loader).pop(_ATTRIBUTE, None)
    return False


def load_here(loader: Any, earlier: FallbackState | None) -> Any:
    """`earlier` is that of persistent workers which have just ended."""
    if (epoch := earlier or FallbackState.of(loader)) is None:
        iterator = object.__new__(kind := torch_private.INLINE_ITERATOR.find())
        super(kind, iterator).__init__(loader)  # the shared part, to which our hook adds an Epoch
        epoch = vars(iterator)[_ATTRIBUTE]
    return epoch.load_here(loader)


def without_workers(iterator: Any) -> None:
    """torch's iterator for num_workers=0 insists on both."""
    for name in (torch_private.WORKER_COUNT, torch_private.TIMEOUT):
        name.put(iterator, 0)


def _is_on(entry: LoaderEntry) -> bool:
    chosen = this_process.settings.read("fallback")
    is_on = this_process.interactive if chosen is None else chosen
    return (
        is_on and not entry.is_internal and all(name.find() for name in torch_private.FOR_FALLBACK)
    )


def _noting(indices: Iterator[Any], handed_out: dict[int, Any]) -> Iterator[Any]:
    def note(task: int, index: Any) -> Any:
        handed_out[task] = _copy_indices(index)
        return index

    return map(note, itertools.count(), indices)


def _signature(kinds: sender.TypeSummary, culprit: tuple[str, str]) -> object:
    """One that failed as it loaded is no stand-in here, so look for its type as well."""
    labels = {(str(each.__module__), each.__qualname__) for each in kinds.pickled_types}
    return kinds.placeholder_counts, culprit in labels


_ASKING = "get_worker_info"


def _why_not_exact(sent: dict[str, Any], has_yielded: bool) -> str | None:
    data = sys.modules["torch.utils.data"]
    if has_yielded and isinstance(sent["dataset"], data.IterableDataset):
        return "its IterableDataset would repeat the items that it has given"
    if _is_custom_init(sent["worker_init_fn"]):
        return "its worker_init_fn would not run"
    for function in _functions_of(sent, data.Dataset):
        used = code_analysis.names_used_by(function.__code__)
        renamed = (function.__globals__.get(name) is data.get_worker_info for name in used.globals)
        if _ASKING in used.mentioned or any(renamed):
            return f"{function.__qualname__} names {_ASKING}"
    return None


def _is_custom_init(init: Any) -> bool:
    while type(init) is functools.partial:
        init = init.func
    return init is not None and not random_seeds.is_framework_seed_function(init)


def _functions_of(sent: dict[str, Any], dataset: type) -> Iterator[FunctionType]:
    """All of the user's that workers could reach, and the methods of a library's datasets."""
    for _, part in object_graph.walk(sent):
        found = [part]
        if issubclass(type(part), type) and issubclass(part, dataset):
            found = [member for base in part.__mro__ for member in list(vars(base).values())]
        for each in found:
            if type(each) is FunctionType and not origins.is_in_packages(
                each.__module__, ("torch",)
            ):
                yield each


class _FallbackWorkers:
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
        self, workers: _FallbackWorkers, fetcher: Any, indices: Iterator[Any], ahead: int
    ) -> None:
        self._workers: _FallbackWorkers | None = workers
        self._fetcher, self._numbers = fetcher, itertools.cycle(range(workers.count))
        self._indices = map(_copy_indices, indices)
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


def _copy_indices(index: Any) -> Any:
    """A sampler may refill the list that it has yielded."""
    return index[:] if type(index) is list else index
