"""Find the reducer for a type: the user's, ours, multiprocessing's or cloudpickle's.

A reducer returns what `__reduce__` would. Users add theirs with `register`. Ours are declared with
`@reducer_for` in the files of `nbsafeloader.reducers`, which are all imported at the first lookup.
"""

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
from nbsafeloader.base.objects.attributes import defines_pickling
from nbsafeloader.base.pickle_steps import Reduced
from nbsafeloader.base.stable_names import stable_name
from nbsafeloader.base.this_process import BACKENDS
from nbsafeloader.pickling import job_state
from nbsafeloader.pickling.destination import Destination

Reducer = Callable[[Any, Destination], Reduced]


@dataclass(frozen=True)
class BuiltinReducer:
    """One of our reducers, with the options that `reducer_for` was given."""

    reducer: Reducer
    subclasses: bool
    messages: bool


@dataclass(frozen=True)
class TypeFamily:
    """The classes that `includes` accepts, and their subclasses, where no one name covers them.

    `includes` is not called until `module` has been imported.
    """

    module: str
    includes: Callable[[type], object]


_DECLARED: dict[type | str | TypeFamily, BuiltinReducer] = {}  # filled by `reducer_for`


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
    """Declare the decorated function as our reducer for these types.

    The function takes the value and the `Destination`. It returns what `__reduce__` would, or
    NotImplemented to leave the value to the next reducer, or it raises a `SendProblem`.

    A type written as "module:Name" takes effect once the user has imported that module. With
    `subclasses`, the reducer also serves subclasses, unless the user gave them pickling hooks.
    With `messages`, it also serves queue messages and results, which otherwise carry no handles.
    """

    def declare(reducer: Reducer) -> Reducer:
        _DECLARED.update(dict.fromkeys(kinds, BuiltinReducer(reducer, subclasses, messages)))
        return reducer

    return declare


def find_user_reducer(kind: type) -> Callable[[Any], Reduced] | None:
    if not (registered := job_state.current().reducers):
        return None
    return next((registered[base] for base in kind.__mro__ if base in registered), None)


def find_builtin_reducer(kind: type) -> BuiltinReducer | None:
    by_class, by_family = _reducers_of_imported_types(len(sys.modules))
    for base in kind.__mro__:
        if builtin := by_class.get(base):
            return builtin if base is kind or builtin.subclasses else None
        for family, builtin in by_family:
            if family.includes(base):
                return builtin
        if origins.is_user_module(base.__module__) and defines_pickling(base):
            break  # the user's own hooks win
    return None


def find_stock_reducer(kind: type) -> Any:
    """Return multiprocessing's or cloudpickle's reducer for exactly this type, or None."""
    return find_multiprocessing_reducer(kind) or cloudpickle.Pickler.dispatch_table.get(kind)


def find_multiprocessing_reducer(kind: type) -> Callable[[Any], Reduced] | None:
    """Return the reducer that `ForkingPickler.register` was given, as by torch for tensors."""
    for backend in BACKENDS:
        table = origins.find_loaded(f"{backend}.reduction", "ForkingPickler._extra_reducers")
        if table and kind in table:
            return table[kind]  # type: ignore[no-any-return]
    return None


def overrides_reduce(kind: type) -> bool:
    """Whether the class has its own `__reduce__` or `__reduce_ex__`, not only a `__getstate__`."""
    hooks = ("__reduce_ex__", "__reduce__")
    return any(getattr(kind, name) is not getattr(object, name) for name in hooks)


def registry_version() -> tuple[int, ...]:
    """Return a value that changes whenever a library may have given some type a reducer."""
    forking = multiprocessing.reduction.ForkingPickler._extra_reducers  # type: ignore[attr-defined]
    return len(sys.modules), len(copyreg.dispatch_table), len(forking)


@functools.lru_cache(maxsize=1)
def _reducers_of_imported_types(
    _module_count: int,
) -> tuple[dict[type, BuiltinReducer], list[tuple[TypeFamily, BuiltinReducer]]]:
    """Return our reducers by class and by family. The argument renews the cache after imports."""
    _import_builtin_reducers()
    by_class, by_family = {}, []
    for kind, builtin in list(_DECLARED.items()):
        if not isinstance(kind, TypeFamily):
            cls = origins.find_loaded(*kind.split(":")) if isinstance(kind, str) else kind
            by_class[cls] = builtin
        elif kind.module in sys.modules:
            by_family.append((kind, builtin))
    return by_class, by_family


@functools.cache
def _import_builtin_reducers() -> None:
    package = importlib.import_module("nbsafeloader.reducers")
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        importlib.import_module(module.name)
