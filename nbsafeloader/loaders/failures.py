"""The last sample that raised in a worker, kept for %nbsafeloader replay.

Say which worker a loader's `timeout` ran out on, and where that worker is.

A StopIteration that escapes a dataset ends the loop, as if the epoch were over. Say so.

Some datasets mean it to, so it stays what it is without us, and does not become an error.
"""

from __future__ import annotations

import contextlib
import operator
import sys
import time
import traceback
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from types import CodeType, FunctionType
from typing import Any

from nbsafeloader.base import torch_private
from nbsafeloader.base.errors import is_new_notice, print_notice
from nbsafeloader.base.objects import object_graph, origins
from nbsafeloader.base.this_process import this_process
from nbsafeloader.loaders.sample_tracker import FailedFetch
from nbsafeloader.pickling import modules
from nbsafeloader.processes.parent.child_handle import Child
from nbsafeloader.status import frames
from nbsafeloader.status.child_entry import ChildEntry
from nbsafeloader.status.shared_status import LAUNCHING, STARTING, format_index

_SEARCHED_PARTS = 1000
Name = tuple[str, str]  # a definition's module and qualified name


@dataclass(frozen=True)
class LoaderSettings:
    """All of a loader that a worker goes by. The loader itself would keep its workers alive."""

    dataset: Any
    collate_fn: Any
    worker_init_fn: Any
    num_workers: int
    batch_size: int | None
    drop_last: bool
    is_batched: bool
    address: int

    @classmethod
    def of(cls, loader: Any) -> LoaderSettings:
        parts = loader.dataset, loader.collate_fn, loader.worker_init_fn
        sizes = loader.num_workers, loader.batch_size, loader.drop_last
        return cls(*parts, *sizes, loader.batch_sampler is not None, id(loader))

    def held_definitions(self) -> list[Any]:
        """The user's functions among its objects, and the user's classes that those are of."""
        parts = {"parts": (self.dataset, self.collate_fn, self.worker_init_fn)}
        held = object_graph.nearest_objects(parts, _SEARCHED_PARTS)
        classes = (base for value in held for base in type(value).__mro__)
        return [*filter(_is_users, {id(each): each for each in (*held, *classes)}.values())]


@dataclass(frozen=True)
class FailedSample:
    culprit: FailedFetch
    error_type: str
    loader_name: str
    cell: str
    _settings: LoaderSettings
    _dataset: Callable[[], Any]
    _code: dict[Name, list[CodeType]]  # what the names that the workers used stood for

    @classmethod
    def of(
        cls, settings: LoaderSettings, loader_name: str, culprit: FailedFetch, error: Exception
    ) -> FailedSample | None:
        """A dataset that has a name goes when its name does. Others stay until the next failure."""
        if not this_process.interactive or this_process.has_notebook_ancestor:
            return None
        dataset = settings.dataset

        def held() -> Any:
            return dataset

        if {id(dataset), settings.address} & set(map(id, list(origins.main_globals().values()))):
            with contextlib.suppress(TypeError):  # as for a list
                held = weakref.ref(dataset)
        code = _with_all_that_they_name(settings.held_definitions())
        about = culprit, type(error).__name__, loader_name, frames.running_cell()
        return cls(*about, replace(settings, dataset=None), held, code)

    def settings(self) -> LoaderSettings | None:
        dataset = self._dataset()
        return None if dataset is None else replace(self._settings, dataset=dataset)

    def redefined(self) -> set[Name]:
        """The classes and functions whose names now stand for other code."""

        def is_same(then: list[CodeType], now: list[CodeType]) -> bool:
            return len(then) == len(now) and all(map(operator.is_, then, now))

        return {
            name
            for name, then in self._code.items()
            if not is_same(then, _code_of(origins.find_loaded(*name)))
        }


def name_of(definition: Any) -> Name:
    return definition.__module__, definition.__qualname__


def _is_users(value: Any) -> bool:
    is_definition = issubclass(type(value), (type, FunctionType))
    return is_definition and origins.is_user_module(value.__module__)


def _code_of(definition: Any) -> list[CodeType]:
    return [*modules.loaded_code({"": definition})]


def _with_all_that_they_name(definitions: list[Any]) -> dict[Name, list[CodeType]]:
    found, waiting = {}, definitions.copy()
    for definition in waiting:
        if (name := name_of(definition)) not in found:
            found[name] = code = _code_of(definition)
            nested = (inner for each in code for inner in modules.nested_code(each))
            home = origins.namespace_of(sys.modules.get(name[0]))
            named = (home.get(word) for each in nested for word in each.co_names)
            waiting += filter(_is_users, named)
    return {name: code for name, code in found.items() if origins.find_loaded(*name) is not None}


_LONGEST_LOOK = 3


def is_timeout(error: Exception) -> bool:
    return type(error) is RuntimeError and str(error).startswith("DataLoader timed out")


def explain_timeout(error: Exception, workers: list[Child], are_persistent: bool) -> list[Child]:
    """It stays torch's error, and begins with torch's words. Returns the workers that hang."""
    for worker in workers:
        worker.entry.refresh()
    busy = [
        each for each in workers if each.entry.status and each.entry.counters.state != "waiting"
    ]
    now = time.perf_counter()
    longest = max((now - each.entry.counters.since for each in busy), default=0)
    late = [each for each in busy if now - each.entry.counters.since >= longest / 2]
    deadline = now + _LONGEST_LOOK
    lines = [f"{each} {_whereabouts(each.entry, deadline)}" for each in late]
    hanging = [each for each in late if each.entry.counters.state not in LAUNCHING]
    if hanging and are_persistent:
        lines.append(
            "A persistent worker stays stuck. Build the DataLoader again to get new workers."
        )
    error.args = ("\n".join([str(error), *lines]),)
    return hanging


def _whereabouts(entry: ChildEntry, deadline: float) -> str:
    """It takes a second to tell that a worker's heartbeat is missing."""
    while entry.counters.state not in (*LAUNCHING, "waiting") and time.perf_counter() < deadline:
        if entry.has_current_position or not entry.status:
            break
        time.sleep(0.05)
        entry.refresh()
    if position := entry.position():
        return f"has spent {position}"
    is_starting = entry.counters.state in STARTING
    return (
        "is still starting. Raise the timeout."
        if is_starting
        else "was slow, but has moved on since."
    )


def warn_if_sample_ended_epoch(error: StopIteration) -> None:
    """For a loader that has no workers. As a rule the error is the sampler's, at the true end."""
    stack = [*traceback.walk_tb(error.__traceback__)]
    fetch = torch_private.FETCH.find()
    at = next((at for at, (f, _) in enumerate(stack) if fetch and f.f_code is fetch.__code__), None)
    if at is None:
        return
    inside = stack[at + 1 :]
    reads = (f for f, _ in inside if f.f_code.co_name == "__getitem__" and f.f_code.co_argcount > 1)
    doing = "making a batch"
    if read := next(reads, None):
        doing = f"reading sample {format_index(read.f_locals.get(read.f_code.co_varnames[1]))}"
    places = [frames.Frame(f.f_code.co_filename, row, f.f_code.co_name) for f, row in inside]
    line = frames.most_relevant_frame(places[::-1])
    name = type(stack[at][0].f_locals["self"].dataset).__name__
    warn_of_early_end(f"DataLoader({name})", doing, frames.name_cells(str(line or "")))


def warn_of_early_end(loader_name: str, doing: str, line: str) -> None:
    if is_new_notice(f"{this_process.cell_number} {loader_name} StopIteration"):
        print_notice(
            f"the epoch of {loader_name} ended early, because StopIteration was raised while "
            f"{doing}. The remaining samples were skipped.\n"
            + f"  {line}\n" * bool(line)
            + "Unless you meant that, handle the empty case there, as with next(iterator, None)."
        )
