"""A pointer that an instance of the user's class keeps as an integer, as ctypes returns one.

Nothing tells it from another address, such as an `id()`. So only a class that uses ctypes or cffi
is looked at. The attribute arrives as a stand-in, where the number would crash the child.
"""

from __future__ import annotations

import copyreg
import sys
import threading
from types import FunctionType, ModuleType
from typing import Any

from nbsafeloader.base.errors import Obstacle
from nbsafeloader.objects import attributes, names, origins
from nbsafeloader.objects.steps import Call, Reduced
from nbsafeloader.shipping.destination import Destination
from nbsafeloader.shipping.standins import StandIn

_FOREIGN = ("ctypes", "_ctypes", "cffi", "_cffi_backend")
_LOWEST_ADDRESS, _NEAR, _ALIGNMENT = 2**32, 2**38, 8
_ADDRESS = Obstacle("it is an address in the memory of the process that made it")


def may_be_kept_by(kind: type) -> bool:
    own = (base for base in kind.__mro__ if origins.is_user_module(base.__module__))
    members = (member for base in own for member in list(vars(base).values()))
    return any(_uses_c(member) for member in members if type(member) is FunctionType)


def reduce_holder(holder: Any, destination: Destination) -> Reduced:
    """For an instance that is only its attributes."""
    held = attributes.held_by(holder)
    if not (found := [name for name, value in held.items() if _is_address(value)]):
        return NotImplemented
    for name in found:
        destination.obstacles.append((held[name], obstacle := Obstacle.of(int, _ADDRESS)))
        held[name] = Call(StandIn, obstacle)
    return copyreg.__newobj__, (type(holder),), held, None, None, attributes.put  # type: ignore[attr-defined]


def _uses_c(function: FunctionType) -> bool:
    used = names.used_by(function.__code__)
    homes = [name for _, name in used.imports]
    for value in map(function.__globals__.get, used.globals):
        if issubclass(type(value), ModuleType):
            homes.append(origins.namespace_of(value).get("__name__", ""))
        else:
            homes.append((value if type(value) is FunctionType else type(value)).__module__)
    return any(origins.within(home, _FOREIGN) for home in homes)


def _is_address(value: Any) -> bool:
    """Whether it lies near one of this process's heaps, and is no thread's id."""
    if type(value) is not int or value < _LOWEST_ADDRESS or value % _ALIGNMENT:
        return False
    is_near = any(abs(value - id(sample)) < _NEAR for sample in (object(), bytes(4096), sys))
    return is_near and all(thread.ident != value for thread in threading.enumerate())
