"""Read and write an instance's attributes directly, bypassing its class's hooks and properties."""

from __future__ import annotations

import contextlib
import sys
import types
from collections.abc import Iterable
from typing import Any

from nbsafeloader.base.objects import origins

PICKLING_METHODS = ("__reduce_ex__", "__reduce__", "__getstate__")
_GETATTRIBUTE = object.__getattribute__


def read_all(instance: Any) -> dict[str, Any]:
    """Return a new dict of everything in the instance's `__dict__` and slots."""
    return {**origins.namespace_of(instance), **read_slots(instance)}


def read_slots(instance: Any) -> dict[str, Any]:
    held = {}
    for name, slot in slot_descriptors(type(instance)).items():
        with contextlib.suppress(AttributeError):  # the slot is empty
            held[name] = slot.__get__(instance)
    return held


def write(instance: Any, attributes: dict[str, Any]) -> None:
    """Store each attribute in its slot, if it has one, or else in the instance's `__dict__`."""
    members, namespace = slot_descriptors(type(instance)), origins.namespace_of(instance)
    for name, value in attributes.items():
        if name in members:
            members[name].__set__(instance, value)
        else:
            namespace[name] = value


def shares_its_dict(instance: Any) -> bool:
    """Return whether something else holds the instance's `__dict__`, as after `x = vars(args)`."""
    try:  # without a call of namespace_of, since this runs for every instance that is sent
        # The instance holds one reference, and getrefcount's argument another.
        return sys.getrefcount(_GETATTRIBUTE(instance, "__dict__")) > 2
    except AttributeError:
        return False


def slot_descriptors(kind: type) -> dict[str, Any]:
    """Return the descriptor of each slot of the class and its bases, by name."""
    return {
        name: member
        for base in reversed(kind.__mro__)
        if vars(base).get("__slots__")
        for name, member in vars(base).copy().items()
        if type(member) is types.MemberDescriptorType
    }


def defines_pickling(kind: type) -> bool:
    """Return whether the class itself, and not just a base, defines a pickling method."""
    return any(method in vars(kind) for method in PICKLING_METHODS)


def methods_of(classes: Iterable[type]) -> list[types.FunctionType]:
    """Return the Python functions that these classes define, static and class methods included."""
    members = (member for each in classes for member in list(vars(each).values()))
    plain = (m.__func__ if type(m) in (staticmethod, classmethod) else m for m in members)
    return [each for each in plain if type(each) is types.FunctionType]
