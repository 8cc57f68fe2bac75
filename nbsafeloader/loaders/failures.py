"""In the parent: explain why a loader gave no batch.

This covers an exception in a worker, which is also kept for `%nbsafeloader replay`, the loader's
`timeout`, and a StopIteration that escapes a dataset. `WorkerGroup` reports workers that die.
"""

from __future__ import annotations

import contextlib
import time
import traceback
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from nbsafeloader.base import torch_private
from nbsafeloader.base.errors import is_new_notice, print_notice
from nbsafeloader.base.objects import object_graph, origins
from nbsafeloader.base.this_process import this_process
from nbsafeloader.loaders.code_versions import CodeVersions, is_user_definition, with_dependencies
from nbsafeloader.loaders.sample_tracker import FailedFetch
from nbsafeloader.processes.parent.child_handle import Child
from nbsafeloader.status import frames
from nbsafeloader.status.child_entry import ChildEntry
from nbsafeloader.status.shared_status import LAUNCHING, STARTING, format_index

_OBJECTS_SEARCHED = 1000
_LOCATING_SECONDS = 3  # the longest wait to learn where slow workers are


class WorkerExceptions:
    """The exceptions that one group of workers has sent, until torch raises them.

    A worker sends torch's ExceptionWrapper in place of a batch. torch raises it only when it is
    that batch's turn, so several may be waiting.
    """

    def __init__(self) -> None:
        # By the wrapper's `where`, which is a part of the error's message.
        self._fetches: dict[str, FailedFetch] = {}

    def receive(self, wrapper: Any) -> str:
        """Tidy an ExceptionWrapper in place, and return a summary for the status panel."""
        wrapper.exc_type = _type_that_takes_a_message(wrapper.exc_type)
        summary = frames.summarise_traceback(wrapper.exc_msg)
        wrapper.exc_msg = frames.tidy_traceback(wrapper.exc_msg)
        if fetch := getattr(wrapper, "failed_fetch", None):
            self._fetches[wrapper.where] = replace(fetch, line=summary.partition("\n")[0])
            summary += f"\nIt was {fetch.activity}."
        return summary

    def pop_failed_fetch(self, error: BaseException) -> FailedFetch | None:
        """Return what the worker was doing, given the error that torch has raised for it."""
        message = error.args[0] if error.args and isinstance(error.args[0], str) else ""
        message = message or getattr(error, "message", "")
        keys = (where for where in list(self._fetches) if f" {where}.\n" in message)
        return self._fetches.pop(next(keys, ""), None)


def is_from_a_worker(error: BaseException) -> bool:
    """Whether torch has raised `error` to repeat a worker's exception."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    raised_in = frame.f_globals.get("__name__"), frame.f_code.co_name
    is_reraised = raised_in == (torch_private.ERROR_IN_WORKER.module, "reraise")
    return is_reraised and isinstance(error, Exception)


def _type_that_takes_a_message(error_type: Any) -> Any:
    """Return `error_type`, or a subclass with its name, that can be built from one string.

    torch raises a RuntimeError in place of a type that needs other arguments, and the user's
    `except` clause would miss that.
    """
    try:
        error_type("")
    except Exception:
        members = {name: getattr(BaseException, name) for name in ("__init__", "__str__")}
        members["__module__"] = error_type.__module__
        with contextlib.suppress(TypeError):  # the type cannot be subclassed
            return type(error_type.__name__, (error_type,), members)
    return error_type


@dataclass(frozen=True)
class LoaderSettings:
    """What a replay needs of a loader. Holding the loader itself would keep its workers alive."""

    dataset: Any
    collate_fn: Any
    worker_init_fn: Any
    num_workers: int
    batch_size: int | None
    drop_last: bool
    is_batched: bool
    loader_id: int

    @classmethod
    def of(cls, loader: Any) -> LoaderSettings:
        parts = loader.dataset, loader.collate_fn, loader.worker_init_fn
        sizes = loader.num_workers, loader.batch_size, loader.drop_last
        return cls(*parts, *sizes, loader.batch_sampler is not None, id(loader))

    def held_definitions(self) -> list[Any]:
        """Return the user's functions and classes that the loader holds, or holds instances of."""
        roots = {"parts": (self.dataset, self.collate_fn, self.worker_init_fn)}
        held = object_graph.nearest_objects(roots, _OBJECTS_SEARCHED)
        classes = (base for value in held for base in type(value).__mro__)
        distinct = {id(each): each for each in (*held, *classes)}
        return [*filter(is_user_definition, distinct.values())]


@dataclass(frozen=True)
class FailedSample:
    """The latest exception from a worker, with what `%nbsafeloader replay` needs to repeat it."""

    fetch: FailedFetch
    error_type: str
    loader_name: str
    cell: str
    code: CodeVersions  # of the classes and functions that the workers used
    _settings: LoaderSettings  # without the dataset
    _get_dataset: Callable[[], Any]

    @classmethod
    def of(
        cls, settings: LoaderSettings, loader_name: str, fetch: FailedFetch, error: BaseException
    ) -> FailedSample | None:
        """Return None outside the notebook's own process, where nobody can ask for a replay.

        If a notebook variable holds the dataset or the loader, deleting that variable still frees
        the dataset. Any other dataset is kept until the next failure.
        """
        if not this_process.interactive or this_process.has_notebook_ancestor:
            return None
        dataset = settings.dataset

        def get_dataset() -> Any:
            return dataset

        if {id(dataset), settings.loader_id} & set(map(id, list(origins.main_globals().values()))):
            with contextlib.suppress(TypeError):  # a list, for one, has no weak references
                get_dataset = weakref.ref(dataset)
        code = CodeVersions(with_dependencies(settings.held_definitions()))
        about = fetch, type(error).__name__, loader_name, frames.running_cell()
        return cls(*about, code, replace(settings, dataset=None), get_dataset)

    def settings(self) -> LoaderSettings | None:
        """Return the loader's settings, or None if its dataset has been freed."""
        dataset = self._get_dataset()
        return None if dataset is None else replace(self._settings, dataset=dataset)


def is_timeout(error: BaseException) -> bool:
    return type(error) is RuntimeError and str(error).startswith("DataLoader timed out")


def explain_timeout(error: Exception, workers: list[Child], are_persistent: bool) -> list[Child]:
    """Add to torch's timeout error where the slow workers are, and return those that hang.

    The error keeps its type, and its message still begins with torch's words.
    """
    for worker in workers:
        worker.entry.refresh()
    now = time.perf_counter()
    busy = [
        (now - worker.entry.counters.since, worker)
        for worker in workers
        if worker.entry.status and worker.entry.counters.state != "waiting"
    ]
    longest = max((seconds for seconds, _ in busy), default=0)
    slow = [worker for seconds, worker in busy if seconds >= longest / 2]
    deadline = now + _LOCATING_SECONDS
    lines = [f"{worker} {_describe_position(worker.entry, deadline)}" for worker in slow]
    hanging = [worker for worker in slow if worker.entry.counters.state not in LAUNCHING]
    if hanging and are_persistent:
        lines.append(
            "A persistent worker stays stuck. Build the DataLoader again to get new workers."
        )
    error.args = ("\n".join([str(error), *lines]),)
    return hanging


def _describe_position(entry: ChildEntry, deadline: float) -> str:
    """Say where a slow worker is. This may wait, as a missing heartbeat takes a second to show."""
    while entry.counters.state not in (*LAUNCHING, "waiting") and time.perf_counter() < deadline:
        if entry.has_current_position or not entry.status:
            break
        time.sleep(0.05)
        entry.refresh()
    if position := entry.position():
        return f"has spent {position}"
    if entry.counters.state in STARTING:
        return "is still starting. Raise the timeout."
    return "was slow, but has moved on since."


def warn_if_sample_ended_epoch(error: StopIteration) -> None:
    """Warn if `error` escaped a dataset that ran in this process, as with num_workers=0.

    As a rule it comes from the sampler, at the true end of the epoch. The sample is looked up in
    the traceback, because a `SampleTracker` here would slow every loader that has no workers.
    """
    if not (fetch := torch_private.FETCH.find()):
        return
    stack = [*traceback.walk_tb(error.__traceback__)]
    depths = (depth for depth, (frame, _) in enumerate(stack) if frame.f_code is fetch.__code__)
    if (depth := next(depths, None)) is None:
        return
    (fetch_frame, _), *inner = stack[depth:]
    activity = "making a batch"
    for frame, _ in inner:
        if frame.f_code.co_name == "__getitem__" and frame.f_code.co_argcount > 1:
            index = frame.f_locals.get(frame.f_code.co_varnames[1])
            activity = f"reading sample {format_index(index)}"
            break
    calls = [frames.Frame(f.f_code.co_filename, row, f.f_code.co_name) for f, row in inner]
    line = frames.name_cells(str(frames.most_relevant_frame(calls[::-1]) or ""))
    dataset_type = type(fetch_frame.f_locals["self"].dataset).__name__
    warn_of_early_end(f"DataLoader({dataset_type})", activity, line)


def warn_of_early_end(loader_name: str, activity: str, line: str) -> None:
    """Say, once for each cell, that a dataset's StopIteration has ended the user's loop.

    Some datasets mean to end an epoch that way, so it is not turned into an error.
    """
    if is_new_notice(f"{this_process.cell_number} {loader_name} StopIteration"):
        print_notice(
            f"the epoch of {loader_name} ended early, because StopIteration was raised while "
            f"{activity}. The remaining samples were skipped.\n"
            + f"  {line}\n" * bool(line)
            + "Unless you meant that, handle the empty case there, as with next(iterator, None)."
        )
