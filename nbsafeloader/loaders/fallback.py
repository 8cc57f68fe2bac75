"""A loader whose workers need something that cannot be sent carries on in the notebook."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from nbsafeloader.base import torch_private
from nbsafeloader.base.errors import NotShippableError, WorkerError, is_new_notice, say
from nbsafeloader.base.this_process import this_process
from nbsafeloader.loaders import exactness
from nbsafeloader.loaders.fallback_workers import FallbackWorkers, unshared
from nbsafeloader.loaders.simulation.worker import read_settings
from nbsafeloader.loaders.worker_group import WorkerGroup, sent_parts
from nbsafeloader.shipping import parcel
from nbsafeloader.shipping.destination import ToWorker
from nbsafeloader.status.entries import Fallback, LoaderEntry

_ATTRIBUTE = "_nbsafeloader_epoch"


class Epoch:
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
        self._kept: FallbackWorkers | None = None  # for later epochs
        vars(iterator)[_ATTRIBUTE] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a copy of a loader starts workers of its own

    @staticmethod
    def of(holder: Any) -> Epoch | None:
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
        workers = self._kept or FallbackWorkers(
            self._sent, self._settings, self._worker_count, seed
        )
        self._kept = workers if self._is_persistent else None
        workers.serve(iterator, indices, self._prefetched, self._pipe_seed)
        return iterator

    def leave_workers(self, group: WorkerGroup, failure: Exception, has_yielded: bool) -> None:
        """Say so, and remember it for later epochs. If that cannot be done, raise `failure`."""
        __tracebackhide__ = True
        if (use := group.use) is None or use.obstacle.is_final or not _is_on(self.entry):
            raise failure
        if why := exactness.why_not(self._sent, has_yielded):
            raise type(failure)(
                f"{failure}\nnbsafeloader did not fall back to num_workers=0, because {why}."
            ) from None
        culprit = use.obstacle.label
        cause = f"{use.path} ({use.type_name})"
        earlier, self.entry.workers = self.entry.fallback, []
        self.entry.fallback = Fallback(cause, culprit, _signature(group.kinds, culprit))
        notice = (
            f"{self.entry.name} is loading as with num_workers=0, because its workers use an "
            "object that cannot be sent to them. The batches are right, but loading may be slow. "
            f"To get the workers back, apply this fix:\n{use}"
        )
        # A cell may build a loader for each epoch.
        if earlier is None and is_new_notice(f"{this_process.cell_number} {notice}"):
            say(notice)


def is_possible(iterator: Any, entry: LoaderEntry) -> bool:
    return torch_private.WORKERS_ITERATOR.is_type_of(iterator) and _is_on(entry)


def still_holds(loader: Any, entry: LoaderEntry) -> bool:
    """Whether workers would get the same stand-ins as those that failed."""
    if (known := entry.fallback) is None:
        return False
    sent = sent_parts(loader)
    is_strict = this_process.settings.read("strict")
    if _is_on(entry) and not (is_strict or exactness.has_own_start(loader.worker_init_fn)):
        kinds = parcel.pack(sent, sent, ToWorker()).kinds
        if _signature(kinds, known.culprit) == known.signature:
            return True
    entry.fallback = None
    vars(loader).pop(_ATTRIBUTE, None)
    return False


def load_here(loader: Any, earlier: Epoch | None) -> Any:
    """`earlier` is that of persistent workers which have just ended."""
    if (epoch := earlier or Epoch.of(loader)) is None:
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
    return is_on and not entry.is_ours and all(name.find() for name in torch_private.FOR_FALLBACK)


def _noting(indices: Iterator[Any], handed_out: dict[int, Any]) -> Iterator[Any]:
    def note(task: int, index: Any) -> Any:
        handed_out[task] = unshared(index)
        return index

    return map(note, itertools.count(), indices)


def _signature(kinds: parcel.Kinds, culprit: tuple[str, str]) -> object:
    """One that failed as it loaded is no stand-in here, so look for its type as well."""
    labels = {(str(each.__module__), each.__qualname__) for each in kinds.met}
    return kinds.stayed, culprit in labels
