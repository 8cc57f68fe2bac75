"""Reducers for methods, cached functions and typing's markers.

Plain pickle sends these by name, and in the child that name may be missing or mean something else.
"""

from __future__ import annotations

import functools
import sys
import types
import typing
from typing import Any

from nbsafeloader.base.objects import cpython_tables, origins
from nbsafeloader.base.pickle_steps import Reduced
from nbsafeloader.pickling import functions
from nbsafeloader.pickling.destination import Destination
from nbsafeloader.pickling.reducer_registry import reducer_for


@reducer_for(types.MethodType, messages=True)
def reduce_method(method: Any, _destination: Destination) -> Reduced:
    owner, function = method.__self__, method.__func__
    if origins.is_in_packages(type(owner).__module__, ("IPython", "ipykernel")):
        return getattr, (owner, function.__name__)  # so the child need not import IPython
    if type(function) is types.FunctionType:
        return types.MethodType, (function, owner)
    return NotImplemented


@reducer_for(types.BuiltinFunctionType)
def reduce_builtin(function: Any, _destination: Destination) -> Reduced:
    owner = function.__self__
    in_module = isinstance(owner, types.ModuleType) and owner.__name__ in sys.modules
    if in_module and getattr(owner, function.__name__, function) is not function:
        # A cell has patched its name, so pickle would refuse it. The child fetches the original
        # before it applies the same patch.
        return getattr, (owner, function.__name__)
    return NotImplemented


@reducer_for(cpython_tables.LRU_CACHE_TYPE, messages=True)
def reduce_cached(cached: Any, destination: Destination) -> Reduced:
    is_users = origins.is_user_module(getattr(cached, "__module__", None))
    if hasattr(cached, "__qualname__") and origins.is_found_by_name(cached):
        if not (is_users or id(cached) in destination.by_value):
            return NotImplemented
        if is_users and not destination.accepts_placeholders:  # every task must use the same cache
            namespace = origins.namespace_of(sys.modules[cached.__module__])
            look_up = functions.function_naming_globals(namespace, (cached.__qualname__,))
            return _look_up_cached, (look_up,)
    state = {name: value for name, value in vars(cached).items() if name != "cache_parameters"}
    destination.pending_lru_caches.append(cached)
    return _rebuild_cached, (cached.__wrapped__, cached.cache_parameters()), state


@reducer_for(functools.partialmethod, subclasses=True, messages=True)
def reduce_partial_method(method: Any, _destination: Destination) -> Reduced:
    # From Python 3.14, its own __new__ needs arguments.
    return object.__new__, (type(method),), vars(method)


@reducer_for(typing.NewType, typing.ParamSpec, "typing:TypeVarTuple", "typing:TypeAliasType")
def reduce_type_marker(marker: Any, _destination: Destination) -> Reduced:
    found = origins.find_loaded(marker.__module__, marker.__name__) is marker
    if found and not origins.is_user_module(marker.__module__):
        return NotImplemented
    meaning = [
        getattr(marker, name) for name in ("__supertype__", "__value__") if hasattr(marker, name)
    ]
    return type(marker), (marker.__name__, *meaning)


def _look_up_cached(look_up_names: Any) -> Any:
    """Return the child's own cached function, through a function that names it as a global."""
    return look_up_names()[0]


def _rebuild_cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)
