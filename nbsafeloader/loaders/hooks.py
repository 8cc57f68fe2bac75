"""Hooks on the loader and its iterator: warm up early, time the waits, and raise our errors."""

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
from nbsafeloader.base.backends import default_start_method
from nbsafeloader.base.errors import NotShippableError, WorkerError
from nbsafeloader.base.patches import Patches
from nbsafeloader.base.this_process import this_process
from nbsafeloader.loaders import early_ends, fallback, timeouts, tracking
from nbsafeloader.loaders.failures import FailedSample, LoaderSettings
from nbsafeloader.loaders.fallback import Epoch
from nbsafeloader.loaders.worker_group import WorkerGroup, sent_parts
from nbsafeloader.objects import origins
from nbsafeloader.processes.parent import start
from nbsafeloader.processes.parent.supervisor import supervisor
from nbsafeloader.processes.protocol import Role
from nbsafeloader.shipping.code import implicit_globals
from nbsafeloader.status.entries import LoaderEntry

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
        owner, terms = supervisor(), start.terms_for(Role.WORKER)
        with owner.starting, contextlib.suppress(OSError):  # the start will say what is short
            if not owner.libraries().is_unread:  # it may show that the warm ones are outdated
                owner.libraries().ask_ahead()
            libraries = implicit_globals.likely_libraries(sent_parts(loader), _ALWAYS_NEEDED)
            owner.warm().prepare(Role.WORKER, loader.num_workers, libraries, terms)
            # While the interpreters boot, fill the caches that the first start needs.
            origins.user_modules()
            torch_private.look_up_ahead()
            owner.libraries().compare_ahead()  # with what all that has imported


def _iterate(original: Any, loader: Any) -> Any:
    __tracebackhide__ = True
    if not loader.num_workers:
        iterator = original(loader)
        if this_process.has_panel and torch_private.INLINE_ITERATOR.is_type_of(iterator):
            tracking.time_without_workers(iterator, loader)
        return iterator
    entry = tracking.prepare_epoch(loader)
    entry.is_starting = True
    try:
        return _iterate_with_workers(original, loader, entry)
    finally:
        entry.is_starting = False


def _iterate_with_workers(original: Any, loader: Any, entry: LoaderEntry) -> Any:
    __tracebackhide__ = True
    iterator = torch_private.KEPT_ITERATOR.of(loader)
    group = _group_of(iterator)
    if group and not group.was_stopped():
        group.warn_if_stale()
        try:
            return group.read(original, loader)
        except (NotShippableError, WorkerError) as failure:  # in what the last epoch left unread
            if (epoch := Epoch.of(iterator)) is None:
                raise
            epoch.leave_workers(group, failure, has_yielded=False)
    if group:
        torch_private.KEPT_ITERATOR.clear(loader)  # persistent workers that are gone
    if fallback.still_holds(loader, entry):
        iterator = fallback.load_here(loader, Epoch.of(iterator))
        entry.begin_epoch(tracking.count_batches(iterator, loader))
        return iterator
    if supervisor().warm().are_taken(loader.num_workers):
        gc.collect()  # cheaper than a cold start, and tqdm.auto leaves iterators in cycles
    with supervisor().all_or_none(Role.WORKER):
        iterator = original(loader)
    if group := _group_of(iterator):
        group.entry.ready, group.settings = time.perf_counter(), LoaderSettings.of(loader)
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
        tracking.prepare_epoch(loader)
    has_fallen_back = entry.fallback and torch_private.INLINE_ITERATOR.is_type_of(iterator)
    if has_fallen_back or fallback.is_possible(iterator, entry):
        Epoch(iterator, loader, entry)
    return None


def _begin_epoch(original: Any, iterator: Any, loader: Any, first_iter: bool = False) -> None:
    original(iterator, loader, first_iter)
    if group := _group_of(iterator):
        if not (first_iter or group.entry.is_starting):  # a subclass has its own __iter__
            tracking.prepare_epoch(loader)
        group.entry.begin_epoch(tracking.count_batches(iterator, loader))
        pinned = torch_private.PINNED_QUEUE.of(iterator)
        if first_iter and isinstance(pinned, queue.Queue):
            group.answer_for_pinned(pinned)
        if epoch := Epoch.of(iterator):
            epoch.follow_sampler(iterator)


def _next_batch(original: Any, iterator: Any) -> Any:
    __tracebackhide__ = True
    group = epoch = None
    if (flow := iterator.__dict__.get(tracking.FLOW)) is None:
        group, epoch = _group_of(iterator), Epoch.of(iterator)
        flow = group.entry.flow if group else epoch.entry.flow if epoch else None
    try:  # Stop may come at any point, and must not leave a wait open
        if flow:
            flow.ask()
        if group and epoch:
            batch = epoch.next_batch(original, iterator, group)
        else:
            batch = group.read(original, iterator) if group else original(iterator)
        if flow:
            flow.count_batch()
    except BaseException as error:
        if flow:
            flow.count_no_batch(is_the_end=isinstance(error, StopIteration))
        if isinstance(error, StopIteration) and tracking.is_in_the_users_loop():
            early_ends.tell_if_from_a_sample(error)
        if group is None or not isinstance(error, Exception):
            raise
        if isinstance(error, WorkerError) and not _is_from_a_worker(error):
            supervisor().board.failed_sample = WorkerError  # it might end the notebook too
        if not (_is_from_a_worker(error) or timeouts.is_one(error)):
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
    if group.entry.is_ours or not (group.settings and (culprit := group.take_culprit(error))):
        return
    name = group.entry.name
    for number, worker in enumerate(group.pipes.workers):
        worker.entry.has_raised = number == culprit.worker
    supervisor().board.failed_sample = FailedSample.of(group.settings, name, culprit, error)
    if isinstance(error, StopIteration):
        early_ends.tell(name, culprit.words, culprit.line)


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
