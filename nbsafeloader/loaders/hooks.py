"""Patches on torch's DataLoader and its iterators, in the process that iterates.

They warm up interpreters when a loader is built, record each epoch for the status panel, time the
wait for each batch, and hand over to `failures` or `fallback` when workers fail. Each hook is
called with the function that it wraps, as `original`.
"""

from __future__ import annotations

import contextlib
import gc
import multiprocessing
import queue
import sys
import time
import traceback
import weakref
from typing import Any, NoReturn, cast

from nbsafeloader.base import torch_private
from nbsafeloader.base.errors import NotShippableError, WorkerError
from nbsafeloader.base.objects import origins
from nbsafeloader.base.patches import Patches
from nbsafeloader.base.this_process import default_start_method, this_process
from nbsafeloader.loaders import failures, fallback
from nbsafeloader.loaders.failures import FailedSample, LoaderSettings
from nbsafeloader.loaders.fallback import FallbackState
from nbsafeloader.loaders.worker_group import WorkerGroup, sent_parts
from nbsafeloader.pickling import implicit_globals
from nbsafeloader.processes.parent import start
from nbsafeloader.processes.parent.supervisor import supervisor
from nbsafeloader.processes.protocol import Role
from nbsafeloader.status.loader_entry import LoaderEntry

_MODULE = "torch.utils.data.dataloader"
_IMPORTED_BY_EVERY_WORKER = (
    "torch",
    "numpy.random",
    "torch.utils.data.graph_settings",
    "multiprocessing.queues",
    "multiprocessing.synchronize",
)
# An iterator with num_workers=0 has this attribute if a status panel was open when it was made.
_TIMER_ATTRIBUTE = "_nbsafeloader_timer"


def _patch(patches: Patches) -> None:
    patches.wrap(f"{_MODULE}:DataLoader.__init__", _create_loader)
    patches.wrap(f"{_MODULE}:DataLoader.__iter__", _iterate)
    torch_private.ITERATOR_INIT.wrap(patches, _create_iterator)
    torch_private.ITERATOR_RESET.wrap(patches, _begin_epoch)
    torch_private.ITERATOR_NEXT.wrap(patches, _next_batch)
    torch_private.SET_WORKER_PIDS.wrap(patches, _set_worker_pids)


PATCHES = {"torch.utils.data": _patch}


def _create_loader(original: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
    """Wrap `DataLoader.__init__`, to get ready for a loader that will spawn workers."""
    original(loader, *args, **kwargs)
    current = multiprocessing.current_process()
    cannot_have_children = current.daemon or hasattr(current, "_inheriting")
    if not loader.num_workers or cannot_have_children:
        return
    context = loader.multiprocessing_context
    method = context.get_start_method(allow_none=True) if context else None
    if (method or default_start_method()) in ("spawn", "forkserver"):
        _warm_up(loader)


def _warm_up(loader: Any) -> None:
    """Begin the slow parts of starting workers, so that they overlap with the user's next steps."""
    owner, options = supervisor(), start.child_options_for(Role.WORKER)
    # If a resource is short, the real start fails too, and says which.
    with owner.start_lock, contextlib.suppress(OSError):
        if not owner.baseline_manager().lacks_baseline:
            # This comes first, since it may show that the warm interpreters are outdated.
            owner.baseline_manager().describe_in_background()
        libraries = implicit_globals.likely_libraries(sent_parts(loader), _IMPORTED_BY_EVERY_WORKER)
        owner.warm().prepare(Role.WORKER, loader.num_workers, libraries, options)
        # While the interpreters boot, fill the caches that the first start needs.
        origins.user_modules()
        torch_private.resolve_names_now()
        # This comes last, so that it covers the modules that the steps above have imported.
        owner.baseline_manager().compare_in_background()


def _iterate(original: Any, loader: Any) -> Any:
    """Wrap `DataLoader.__iter__`. Every epoch begins here, unless a subclass overrides that."""
    __tracebackhide__ = True
    if not loader.num_workers:
        iterator = original(loader)
        is_timed = this_process.has_panel and torch_private.INLINE_ITERATOR.is_type_of(iterator)
        if is_timed and _is_outside_workers():
            entry = _register_epoch(loader)
            entry.begin_epoch(_count_batches(iterator, loader))
            vars(iterator)[_TIMER_ATTRIBUTE] = entry.timer
        return iterator
    entry = _register_epoch(loader)
    entry.is_starting = True
    try:
        return _iterate_with_workers(original, loader, entry)
    finally:
        entry.is_starting = False


def _iterate_with_workers(original: Any, loader: Any, entry: LoaderEntry) -> Any:
    """Return an iterator that uses the persistent workers, the fallback, or new workers."""
    __tracebackhide__ = True
    iterator = torch_private.PERSISTENT_ITERATOR.of(loader)
    group = _group_of(iterator)
    if group and not group.was_stopped():
        group.sent_code.warn_if_redefined(group.entry.name)
        try:
            return group.call_torch(original, loader)
        except (NotShippableError, WorkerError) as failure:
            # A batch that the workers prefetched, and the last epoch never read, has failed.
            if (fallback_state := FallbackState.of(iterator)) is None:
                raise
            fallback_state.fall_back_or_raise(group, failure, has_yielded=False)
    if group:
        torch_private.PERSISTENT_ITERATOR.clear(loader)  # its workers are gone
    if fallback.is_still_needed(loader, entry):
        iterator = fallback.iterate_in_parent(loader, FallbackState.of(iterator))
        entry.begin_epoch(_count_batches(iterator, loader))
        return iterator
    if supervisor().warm().are_all_busy(loader.num_workers):
        # tqdm.auto leaves iterators in reference cycles. Collecting them frees their interpreters,
        # and is cheaper than a cold start.
        gc.collect()
    with supervisor().stop_children_on_error(Role.WORKER):
        iterator = original(loader)  # each worker's start goes through `worker_start.plan`
    if group := _group_of(iterator):
        group.entry.workers_ready_at = time.perf_counter()
        group.settings = LoaderSettings.of(loader)
    return iterator


def _create_iterator(original: Any, iterator: Any, loader: Any) -> None:
    """Wrap `_BaseDataLoaderIter.__init__`, which torch calls just before it starts workers.

    `loader` is None when the fallback builds an iterator. That one has copied its attributes from
    the iterator that it replaces, and must not draw new seeds.
    """
    if loader is None:
        for option in (torch_private.WORKER_COUNT, torch_private.TIMEOUT):
            option.put(iterator, 0)  # as torch's iterator for num_workers=0 asserts
        return
    original(iterator, loader)
    if not loader.num_workers:
        return
    board = supervisor().board
    # torch gives a worker's Process no reference to the loader, so `worker_start` looks here.
    entry = board.starting.loader = board.entry_of(loader)
    board.starting.owner = weakref.ref(loader)
    if not entry.is_starting:  # a subclass has made its iterator without DataLoader.__iter__
        _register_epoch(loader)
    has_fallen_back = entry.fallback and torch_private.INLINE_ITERATOR.is_type_of(iterator)
    if has_fallen_back or fallback.is_possible(iterator, entry):
        FallbackState(iterator, loader, entry).attach_to(iterator)


def _begin_epoch(original: Any, iterator: Any, loader: Any, first_iter: bool = False) -> None:
    """Wrap `_BaseDataLoaderIter._reset`, which torch calls before an epoch's first indices."""
    original(iterator, loader, first_iter)
    if group := _group_of(iterator):
        if not (first_iter or group.entry.is_starting):  # a subclass has its own __iter__
            _register_epoch(loader)
        group.entry.begin_epoch(_count_batches(iterator, loader))
        pinned = torch_private.PINNED_QUEUE.of(iterator)
        if first_iter and isinstance(pinned, queue.Queue):
            group.patch_pinned_queue(pinned)
        if fallback_state := FallbackState.of(iterator):
            fallback_state.record_indices(iterator)


def _next_batch(original: Any, iterator: Any) -> Any:
    """Wrap `_BaseDataLoaderIter.__next__`, to time the wait for a batch.

    This runs for every batch of every loader, so it makes as few calls as it can.
    """
    __tracebackhide__ = True
    group = fallback_state = None
    if (timer := iterator.__dict__.get(_TIMER_ATTRIBUTE)) is None:
        group, fallback_state = _group_of(iterator), FallbackState.of(iterator)
        if group:
            timer = group.entry.timer
        elif fallback_state:
            timer = fallback_state.entry.timer
    try:  # an interrupt may come at any point, and must not leave the timer running
        if timer:
            timer.begin_wait()
        if group and fallback_state:
            batch = fallback_state.next_batch(original, iterator, group)
        else:
            batch = group.call_torch(original, iterator) if group else original(iterator)
        if timer:
            timer.count_batch()
    except BaseException as error:
        if timer:
            timer.count_no_batch(is_the_end=isinstance(error, StopIteration))
        _record_error(error, group)
        if not (group and (failures.is_from_a_worker(error) or failures.is_timeout(error))):
            raise
        # A notebook keeps the last traceback. Its frames would keep the iterator, and so the
        # workers, alive. We assign None because IPython cannot show a frame after `del iterator`.
        traceback.clear_frames(error.__traceback__)
        iterator = group = fallback_state = None
        _raise_for_worker()
    return batch


# Raises the current exception again, without torch's frames. A variable for the exception would
# form a reference cycle with its traceback. A docstring here would show in the user's traceback.
def _raise_for_worker() -> NoReturn:
    # This error comes from a DataLoader worker.
    # The message below says where that worker was.
    raise cast(Exception, sys.exc_info()[1]).with_traceback(None)


def _record_error(error: BaseException, group: WorkerGroup | None) -> None:
    """Keep what `%nbsafeloader replay` needs, and warn if a sample has ended the epoch early."""
    if isinstance(error, StopIteration) and _is_outside_workers():
        failures.warn_if_sample_ended_epoch(error)
    if group is None:
        return
    if failures.is_from_a_worker(error):
        _record_failed_sample(error, group)
    elif isinstance(error, WorkerError):
        supervisor().board.failed_sample = WorkerError  # a replay might crash the notebook too


def _record_failed_sample(error: BaseException, group: WorkerGroup) -> None:
    if group.entry.is_internal or not group.settings:
        return
    if (fetch := group.exceptions.pop_failed_fetch(error)) is None:
        return
    loader_name = group.entry.name
    for number, worker in enumerate(group.pipes.workers):
        worker.entry.has_raised = number == fetch.worker
    supervisor().board.failed_sample = FailedSample.of(group.settings, loader_name, fetch, error)
    if isinstance(error, StopIteration):
        failures.warn_of_early_end(loader_name, fetch.activity, fetch.line)


def _set_worker_pids(original: Any, key: int, pids: tuple[int, ...]) -> None:
    """Wrap torch's `_set_worker_pids`, to hide our workers from its SIGCHLD handler.

    That handler raises wherever the notebook happens to be, and says less than `WorkerGroup` does.
    `key` is the id of the iterator.
    """
    entry = supervisor().board.starting.loader
    ours = {worker.pid for worker in entry.workers} if entry else set()
    if remove := torch_private.REMOVE_WORKER_PIDS.find():
        with contextlib.suppress(ValueError):  # as a rule the key is new
            remove(key)  # an interrupted iterator with the same id may have left its entry
    original(key, tuple(pid for pid in pids if pid not in ours))


def _group_of(iterator: Any) -> WorkerGroup | None:
    return WorkerGroup.of(torch_private.RESULT_QUEUE.of(iterator))


def _register_epoch(loader: Any) -> LoaderEntry:
    """Bring the loader's entry on the status board up to date for a new epoch, and return it."""
    board = supervisor().board
    entry = board.entry_of(loader)
    entry.prepare_epoch()
    entry.name, entry.num_workers = entry.name or _display_name(loader), loader.num_workers
    options = vars(loader)  # fastai's imitation of a DataLoader lacks some attributes
    batch_sampler = origins.namespace_of(options.get("batch_sampler"))
    size = options.get("batch_size") or batch_sampler.get("batch_size")
    entry.batch_size = size if type(size) is int else None
    entry.is_iterable = isinstance(loader.dataset, sys.modules["torch.utils.data"].IterableDataset)
    entry.is_persistent = loader.persistent_workers
    entry.prefetch_factor = options.get("prefetch_factor") or 2
    board.add_loader(entry)
    return entry


def _count_batches(iterator: Any, loader: Any) -> int | None:
    """Return the length of the epoch, or None if it is unknown or unsafe to ask for."""
    if isinstance(loader.dataset, sys.modules["torch.utils.data"].IterableDataset):
        return None
    # A sampler's own __len__ may draw random numbers, and an open panel must change no result.
    modules = (type(vars(loader).get(name)).__module__ for name in ("sampler", "batch_sampler"))
    if loader.num_workers or not any(map(origins.is_user_module, modules)):
        with contextlib.suppress(Exception):  # the sampler has no length
            return len(iterator)
    return None


def _is_outside_workers() -> bool:
    """Whether the caller is in no worker, not even one that `compare` or replay simulates."""
    return sys.modules["torch.utils.data"].get_worker_info() is None


def _display_name(loader: Any) -> str:
    """Return a name such as "train_loader (Images)", or else "DataLoader(Images)"."""
    dataset_type = type(loader.dataset).__name__
    for name, value in list(origins.main_globals().items()):
        if value is loader and not name.startswith("_"):
            return f"{name} ({dataset_type})"
    return f"DataLoader({dataset_type})"
