"""A pointer that an instance of the user's class keeps as an integer, as ctypes returns one.

Nothing tells it from another address, such as an `id()`. So only a class that uses ctypes or cffi
is looked at. The attribute arrives as a stand-in, where the number would crash the child.
"""

from __future__ import annotations

import copyreg
import threading
from types import FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

from nbsafeloader.base.errors import Obstacle
from nbsafeloader.objects import addresses, attributes, names, origins
from nbsafeloader.objects.steps import Call, Reduced
from nbsafeloader.shipping.standins import StandIn

if TYPE_CHECKING:
    from nbsafeloader.shipping.destination import Destination

_FOREIGN = ("ctypes", "_ctypes", "cffi", "_cffi_backend")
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


def in_a_global(namespace: dict[str, Any], value: Any) -> Obstacle | None:
    """The same for a global, of a module that has imported ctypes or cffi."""
    if not _is_address(value) or not any(map(_is_foreign, list(namespace.values()))):
        return None
    return Obstacle.of(int, _ADDRESS)


def _uses_c(function: FunctionType) -> bool:
    used = names.used_by(function.__code__)
    imports_it = any(origins.within(name, _FOREIGN) for _, name in used.imports)
    return imports_it or any(map(_is_foreign, map(function.__globals__.get, used.globals)))


def _is_foreign(value: Any) -> bool:
    if issubclass(type(value), ModuleType):
        return origins.within(origins.namespace_of(value).get("__name__"), _FOREIGN)
    return origins.within(
        (value if type(value) is FunctionType else type(value)).__module__, _FOREIGN
    )


def _is_address(value: Any) -> bool:
    """A thread's id is one too, but is never followed."""
    return addresses.is_address(value) and all(
        each.ident != value for each in threading.enumerate()
    )
