"""Methods and wrapped functions that pickle by a name that may mean something else."""

from __future__ import annotations

import functools
import sys
import types
import typing
from typing import Any

from nbsafeloader.objects import lru_caches, origins
from nbsafeloader.objects.steps import Reduced
from nbsafeloader.shipping.code import references
from nbsafeloader.shipping.destination import Destination
from nbsafeloader.shipping.reducers import reduces


@reduces(types.MethodType, messages=True)
def reduce_method(method: Any, _destination: Destination) -> Reduced:
    owner, function = method.__self__, method.__func__
    if origins.within(type(owner).__module__, ("IPython", "ipykernel")):
        return getattr, (owner, function.__name__)  # spares the child importing IPython
    if type(function) is types.FunctionType:
        return types.MethodType, (function, owner)
    return NotImplemented


@reduces(types.BuiltinFunctionType)
def reduce_builtin(function: Any, _destination: Destination) -> Reduced:
    owner = function.__self__
    in_module = isinstance(owner, types.ModuleType) and owner.__name__ in sys.modules
    if in_module and getattr(owner, function.__name__, function) is not function:
        # By name alone fails if a cell has patched it. The child looks before it patches.
        return getattr, (owner, function.__name__)
    return NotImplemented


@reduces(lru_caches.CACHED, messages=True)
def reduce_cached(cached: Any, destination: Destination) -> Reduced:
    is_users = origins.is_user_module(getattr(cached, "__module__", None))
    if hasattr(cached, "__qualname__") and origins.found_by_name(cached):
        if not (is_users or id(cached) in destination.by_value):
            return NotImplemented
        if is_users and not destination.gets_stand_ins:  # every task must use the same cache
            home = origins.namespace_of(sys.modules[cached.__module__])
            return _first_named, (references.naming(home, (cached.__qualname__,)),)
    state = {name: value for name, value in vars(cached).items() if name != "cache_parameters"}
    destination.caches.append(cached)
    return _cached, (cached.__wrapped__, cached.cache_parameters()), state


@reduces(functools.partialmethod, subclasses=True, messages=True)
def reduce_partial_method(method: Any, _destination: Destination) -> Reduced:
    return object.__new__, (type(method),), vars(method)  # from Python 3.14 its own needs arguments


@reduces(typing.NewType, typing.ParamSpec, "typing:TypeVarTuple", "typing:TypeAliasType")
def reduce_type_marker(marker: Any, _destination: Destination) -> Reduced:
    found = origins.look_up(marker.__module__, marker.__name__) is marker
    if found and not origins.is_user_module(marker.__module__):
        return NotImplemented
    meaning = [
        getattr(marker, name) for name in ("__supertype__", "__value__") if hasattr(marker, name)
    ]
    return type(marker), (marker.__name__, *meaning)


def _first_named(naming: Any) -> Any:
    return naming()[0]


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)
