"""Hooks on the loader and its iterator: warm up early, time the waits, and raise our errors.

Enter a DataLoader's epochs on the status board.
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
_ALWAYS_NEEDED = (
    "torch",
    "numpy.random",
    "torch.utils.data.graph_settings",
    "multiprocessing.queues",
    "multiprocessing.synchronize",
)


def _patch(patches: Patches) -> None:
    patches.wrap(f"{_MODULE}:DataLoader.__init__", _create_loader)
    patches.wrap(f"{_MODULE}:DataLoader.__iter__", _iterate)
    torch_private.ITERATOR_INIT.wrap(patches, _create_iterator)
    torch_private.ITERATOR_RESET.wrap(patches, _begin_epoch)
    torch_private.ITERATOR_NEXT.wrap(patches, _next_batch)
    torch_private.SET_WORKER_PIDS.wrap(patches, _leave_deaths_to_us)


PATCHES = {"torch.utils.data": _patch}


def _create_loader(original: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
    original(loader, *args, **kwargs)
    current = multiprocessing.current_process()
    if not loader.num_workers or current.daemon or hasattr(current, "_inheriting"):
        return
    context = loader.multiprocessing_context
    method = context.get_start_method(allow_none=True) if context else None
    if (method or default_start_method()) in ("spawn", "forkserver"):
        owner, terms = supervisor(), start.child_options_for(Role.WORKER)
        with owner.start_lock, contextlib.suppress(OSError):  # the start will say what is short
            if (
                not owner.baseline_manager().lacks_baseline
            ):  # it may show that the warm ones are outdated
                owner.baseline_manager().describe_in_background()
            libraries = implicit_globals.likely_libraries(sent_parts(loader), _ALWAYS_NEEDED)
            owner.warm().prepare(Role.WORKER, loader.num_workers, libraries, terms)
            # While the interpreters boot, fill the caches that the first start needs.
            origins.user_modules()
            torch_private.resolve_names_now()
            owner.baseline_manager().compare_in_background()  # with what all that has imported


def _iterate(original: Any, loader: Any) -> Any:
    __tracebackhide__ = True
    if not loader.num_workers:
        iterator = original(loader)
        if this_process.has_panel and torch_private.INLINE_ITERATOR.is_type_of(iterator):
            _time_without_workers(iterator, loader)
        return iterator
    entry = _register_epoch(loader)
    entry.is_starting = True
    try:
        return _iterate_with_workers(original, loader, entry)
    finally:
        entry.is_starting = False


def _iterate_with_workers(original: Any, loader: Any, entry: LoaderEntry) -> Any:
    __tracebackhide__ = True
    iterator = torch_private.PERSISTENT_ITERATOR.of(loader)
    group = _group_of(iterator)
    if group and not group.was_stopped():
        group.warn_if_stale()
        try:
            return group.read(original, loader)
        except (NotShippableError, WorkerError) as failure:  # in what the last epoch left unread
            if (epoch := FallbackState.of(iterator)) is None:
                raise
            epoch.leave_workers(group, failure, has_yielded=False)
    if group:
        torch_private.PERSISTENT_ITERATOR.clear(loader)  # persistent workers that are gone
    if fallback.still_holds(loader, entry):
        iterator = fallback.load_here(loader, FallbackState.of(iterator))
        entry.begin_epoch(_count_batches(iterator, loader))
        return iterator
    if supervisor().warm().are_all_busy(loader.num_workers):
        gc.collect()  # cheaper than a cold start, and tqdm.auto leaves iterators in cycles
    with supervisor().stop_children_on_error(Role.WORKER):
        iterator = original(loader)
    if group := _group_of(iterator):
        group.entry.workers_ready_at, group.settings = (
            time.perf_counter(),
            LoaderSettings.of(loader),
        )
    return iterator


def _create_iterator(original: Any, iterator: Any, loader: Any) -> None:
    if loader is None:  # it takes over from workers, with what their iterator began with
        return fallback.without_workers(iterator)
    original(iterator, loader)
    if not loader.num_workers:
        return None
    board = supervisor().board
    entry = board.starting.loader = board.entry_of(loader)
    board.starting.owner = weakref.ref(loader)
    if not entry.is_starting:  # a subclass has made its iterator without DataLoader.__iter__
        _register_epoch(loader)
    has_fallen_back = entry.fallback and torch_private.INLINE_ITERATOR.is_type_of(iterator)
    if has_fallen_back or fallback.is_possible(iterator, entry):
        FallbackState(iterator, loader, entry)
    return None


def _begin_epoch(original: Any, iterator: Any, loader: Any, first_iter: bool = False) -> None:
    original(iterator, loader, first_iter)
    if group := _group_of(iterator):
        if not (first_iter or group.entry.is_starting):  # a subclass has its own __iter__
            _register_epoch(loader)
        group.entry.begin_epoch(_count_batches(iterator, loader))
        pinned = torch_private.PINNED_QUEUE.of(iterator)
        if first_iter and isinstance(pinned, queue.Queue):
            group.answer_for_pinned(pinned)
        if epoch := FallbackState.of(iterator):
            epoch.follow_sampler(iterator)


def _next_batch(original: Any, iterator: Any) -> Any:
    __tracebackhide__ = True
    group = epoch = None
    if (flow := iterator.__dict__.get(_FLOW_ATTRIBUTE)) is None:
        group, epoch = _group_of(iterator), FallbackState.of(iterator)
        flow = group.entry.timer if group else epoch.entry.timer if epoch else None
    try:  # Stop may come at any point, and must not leave a wait open
        if flow:
            flow.begin_wait()
        if group and epoch:
            batch = epoch.next_batch(original, iterator, group)
        else:
            batch = group.read(original, iterator) if group else original(iterator)
        if flow:
            flow.count_batch()
    except BaseException as error:
        if flow:
            flow.count_no_batch(is_the_end=isinstance(error, StopIteration))
        if isinstance(error, StopIteration) and _is_outside_workers():
            failures.warn_if_sample_ended_epoch(error)
        if group is None or not isinstance(error, Exception):
            raise
        if isinstance(error, WorkerError) and not _is_from_a_worker(error):
            supervisor().board.failed_sample = WorkerError  # it might end the notebook too
        if not (_is_from_a_worker(error) or failures.is_timeout(error)):
            raise
        _keep_for_replay(group, error)
        # A notebook keeps the last traceback, and torch's frames would keep the workers busy.
        traceback.clear_frames(error.__traceback__)
        iterator = group = epoch = None  # IPython cannot show a frame whose argument is deleted
        _raise_for_worker()
    return batch


def _raise_for_worker() -> NoReturn:
    """A frame that named the error would form a cycle with it. Users see the next three lines."""
    # This error comes from a DataLoader worker.
    # The message below says where that worker was.
    raise cast(Exception, sys.exc_info()[1]).with_traceback(None)


def _keep_for_replay(group: WorkerGroup, error: Exception) -> None:
    if group.entry.is_internal or not (group.settings and (culprit := group.take_culprit(error))):
        return
    name = group.entry.name
    for number, worker in enumerate(group.pipes.workers):
        worker.entry.has_raised = number == culprit.worker
    supervisor().board.failed_sample = FailedSample.of(group.settings, name, culprit, error)
    if isinstance(error, StopIteration):
        failures.warn_of_early_end(name, culprit.words, culprit.line)


def _is_from_a_worker(error: Exception) -> bool:
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    home = frame.f_globals.get("__name__"), frame.f_code.co_name
    return home == (torch_private.ERROR_IN_WORKER.module, "reraise")


def _leave_deaths_to_us(original: Any, key: int, pids: tuple[int, ...]) -> None:
    """torch's SIGCHLD handler raises wherever the notebook happens to be, and says less."""
    entry = supervisor().board.starting.loader
    watched = {worker.pid for worker in entry.workers} if entry else set()
    if remove := torch_private.REMOVE_WORKER_PIDS.find():
        with contextlib.suppress(ValueError):  # as a rule there is none
            remove(key)  # the entry of an interrupted iterator that had this address
    original(key, tuple(pid for pid in pids if pid not in watched))


def _group_of(iterator: Any) -> WorkerGroup | None:
    return WorkerGroup.of(torch_private.RESULT_QUEUE.of(iterator))


_FLOW_ATTRIBUTE = (
    "_nbsafeloader_flow"  # on an iterator with num_workers=0, if a panel was open as it began
)


def _time_without_workers(iterator: Any, loader: Any) -> None:
    if _is_outside_workers():
        entry = _register_epoch(loader)
        entry.begin_epoch(_count_batches(iterator, loader))
        vars(iterator)[_FLOW_ATTRIBUTE] = entry.timer


def _register_epoch(loader: Any) -> LoaderEntry:
    board = supervisor().board
    entry = board.entry_of(loader)
    entry.prepare_epoch()
    entry.name, entry.num_workers = entry.name or _name_of(loader), loader.num_workers
    given = vars(loader)  # fastai's imitation of a DataLoader lacks some attributes
    batch_sampler = origins.namespace_of(given.get("batch_sampler"))
    size = given.get("batch_size") or batch_sampler.get("batch_size")
    entry.batch_size = size if type(size) is int else None
    entry.is_iterable = isinstance(loader.dataset, sys.modules["torch.utils.data"].IterableDataset)
    entry.is_persistent = loader.persistent_workers
    entry.prefetch_factor = given.get("prefetch_factor") or 2
    board.add_loader(entry)
    return entry


def _count_batches(iterator: Any, loader: Any) -> int | None:
    if isinstance(loader.dataset, sys.modules["torch.utils.data"].IterableDataset):
        return None
    # A sampler's own __len__ may draw random numbers, and an open panel must change no result.
    homes = (type(vars(loader).get(name)).__module__ for name in ("sampler", "batch_sampler"))
    if loader.num_workers or not any(map(origins.is_user_module, homes)):
        with contextlib.suppress(Exception):  # a sampler of no length
            return len(iterator)
    return None


def _is_outside_workers() -> bool:
    """And not in a worker's, be it one that compare or replay plays."""
    return sys.modules["torch.utils.data"].get_worker_info() is None


def _name_of(loader: Any) -> str:
    kind = type(loader.dataset).__name__
    for name, value in list(origins.main_globals().items()):
        if value is loader and not name.startswith("_"):
            return f"{name} ({kind})"
    return f"DataLoader({kind})"
