"""Which reducer serves a type: the user's, ours, multiprocessing's or cloudpickle's."""

from __future__ import annotations

import copyreg
import functools
import importlib
import multiprocessing.reduction
import pkgutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cloudpickle

from nbsafeloader.base.objects import origins
from nbsafeloader.base.objects.attributes import PICKLING_METHODS, defines_pickling
from nbsafeloader.base.pickle_steps import Reduced
from nbsafeloader.base.stable_names import stable_name
from nbsafeloader.base.this_process import BACKENDS
from nbsafeloader.pickling import job_state
from nbsafeloader.pickling.destination import Destination

Reducer = Callable[[Any, Destination], Reduced]


@dataclass(frozen=True)
class BuiltinReducer:
    reducer: Reducer
    subclasses: bool
    messages: bool


@dataclass(frozen=True)
class TypeFamily:
    """Classes that no one name covers, and their subclasses. Nothing is asked of `includes`
    until `module` has been imported."""

    module: str
    includes: Callable[[type], object]


# Filled as the files in resources/ are imported.
_DECLARED: dict[type | str | TypeFamily, BuiltinReducer] = {}


@stable_name
def register(cls: type, reducer: Callable[[Any], Any]) -> None:
    """Say how to rebuild instances of `cls`, and of its subclasses, in another process.

    `reducer(instance)` returns what `__reduce__` would, such as `(cls, (instance.path,))`.
    Plain `pickle` and `torch.save` are not affected.
    """
    if not isinstance(cls, type):
        raise TypeError(f"register() needs a class first, not an instance of {type(cls).__name__}.")
    if not callable(reducer):
        raise TypeError("register() needs a function second, such as lambda x: (cls, (x.path,)).")
    job_state.current().reducers[cls] = reducer
    job_state.current().cached_handlers.clear()


def reducer_for(
    *kinds: type | str | TypeFamily, subclasses: bool = False, messages: bool = False
) -> Callable[[Reducer], Reducer]:
    """Declare the reducer for a kind of resource.

    A kind written as "module:Name" waits until the user has imported that module. With
    `messages`, it also serves queue messages and results, which otherwise carry no handles.
    """

    def declare(reducer: Reducer) -> Reducer:
        _DECLARED.update(dict.fromkeys(kinds, BuiltinReducer(reducer, subclasses, messages)))
        return reducer

    return declare


def find_user_reducer(kind: type) -> Callable[[Any], Reduced] | None:
    if not (registered := job_state.current().reducers):
        return None
    return next((registered[base] for base in kind.__mro__ if base in registered), None)


def registry_version() -> tuple[int, ...]:
    """It changes when a library may have given some type a reducer."""
    forking = multiprocessing.reduction.ForkingPickler._extra_reducers  # type: ignore[attr-defined]
    return len(sys.modules), len(copyreg.dispatch_table), len(forking)


def find_builtin_reducer(kind: type) -> BuiltinReducer | None:
    resources, families = _resources(len(sys.modules))
    for base in kind.__mro__:
        if resource := resources.get(base):
            return resource if base is kind or resource.subclasses else None
        for family, resource in families:
            if family.includes(base):
                return resource
        if origins.is_user_module(base.__module__) and defines_pickling(base):
            break
    return None


def overrides_reduce(kind: type) -> bool:
    """As opposed to one that has only a __getstate__."""
    return any(getattr(kind, name) is not getattr(object, name) for name in PICKLING_METHODS[:2])


def find_multiprocessing_reducer(kind: type) -> Callable[[Any], Reduced] | None:
    for backend in BACKENDS:
        table = origins.find_loaded(f"{backend}.reduction", "ForkingPickler._extra_reducers")
        if table and kind in table:
            return table[kind]  # type: ignore[no-any-return]
    return None


def find_stock_reducer(kind: type) -> Any:
    return find_multiprocessing_reducer(kind) or cloudpickle.Pickler.dispatch_table.get(kind)


@functools.lru_cache(maxsize=1)
def _resources(
    _imported: int,
) -> tuple[dict[type, BuiltinReducer], list[tuple[TypeFamily, BuiltinReducer]]]:
    """Those whose library has been imported."""
    _discover()
    by_class, families = {}, []
    for kind, resource in list(_DECLARED.items()):
        if not isinstance(kind, TypeFamily):
            by_class[origins.find_loaded(*kind.split(":")) if isinstance(kind, str) else kind] = (
                resource
            )
        elif kind.module in sys.modules:
            families.append((kind, resource))
    return by_class, families


@functools.cache
def _discover() -> None:
    package = importlib.import_module("nbsafeloader.reducers")
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        importlib.import_module(module.name)
