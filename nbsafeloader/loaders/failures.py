"""The last sample that raised in a worker, kept for %nbsafeloader replay."""

from __future__ import annotations

import contextlib
import operator
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from types import CodeType, FunctionType
from typing import Any

from nbsafeloader.base.this_process import this_process
from nbsafeloader.loaders.samples import Culprit
from nbsafeloader.objects import origins, paths
from nbsafeloader.shipping.code import modules
from nbsafeloader.status import frames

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
        held = paths.nearby(parts, _SEARCHED_PARTS)
        classes = (base for value in held for base in type(value).__mro__)
        return [*filter(_is_users, {id(each): each for each in (*held, *classes)}.values())]


@dataclass(frozen=True)
class FailedSample:
    culprit: Culprit
    error_type: str
    loader_name: str
    cell: str
    _settings: LoaderSettings
    _dataset: Callable[[], Any]
    _code: dict[Name, list[CodeType]]  # what the names that the workers used stood for

    @classmethod
    def of(
        cls, settings: LoaderSettings, loader_name: str, culprit: Culprit, error: Exception
    ) -> FailedSample | None:
        """A dataset that has a name goes when its name does. Others stay until the next failure."""
        if not this_process.interactive or this_process.notebook_above:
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
            if not is_same(then, _code_of(origins.look_up(*name)))
        }


def name_of(definition: Any) -> Name:
    return definition.__module__, definition.__qualname__


def _is_users(value: Any) -> bool:
    is_definition = issubclass(type(value), (type, FunctionType))
    return is_definition and origins.is_user_module(value.__module__)


def _code_of(definition: Any) -> list[CodeType]:
    return [*modules.live_code({"": definition})]


def _with_all_that_they_name(definitions: list[Any]) -> dict[Name, list[CodeType]]:
    found, waiting = {}, definitions.copy()
    for definition in waiting:
        if (name := name_of(definition)) not in found:
            found[name] = code = _code_of(definition)
            nested = (inner for each in code for inner in modules.nested_code(each))
            home = origins.namespace_of(sys.modules.get(name[0]))
            named = (home.get(word) for each in nested for word in each.co_names)
            waiting += filter(_is_users, named)
    return {name: code for name, code in found.items() if origins.look_up(*name) is not None}
