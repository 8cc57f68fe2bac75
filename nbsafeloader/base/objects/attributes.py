"""Read and write what an instance holds, past any hook or property of its class."""

from __future__ import annotations

import contextlib
import sys
import types
from collections.abc import Iterable
from typing import Any

from nbsafeloader.base.objects import origins

PICKLING_METHODS = ("__reduce_ex__", "__reduce__", "__getstate__")
_READ = object.__getattribute__


def read_all(instance: Any) -> dict[str, Any]:
    return {**origins.namespace_of(instance), **read_slots(instance)}


def read_slots(instance: Any) -> dict[str, Any]:
    held = {}
    for name, slot in slot_descriptors(type(instance)).items():
        with contextlib.suppress(AttributeError):  # it is empty
            held[name] = slot.__get__(instance)
    return held


def write(instance: Any, attributes: dict[str, Any]) -> None:
    members, namespace = slot_descriptors(type(instance)), origins.namespace_of(instance)
    for name, value in attributes.items():
        if name in members:
            members[name].__set__(instance, value)
        else:
            namespace[name] = value


def shares_its_dict(instance: Any) -> bool:
    """Whether something else holds its `__dict__`, as after `options = vars(arguments)`."""
    try:  # it is asked of every instance that is sent, so it spares a call of namespace_of
        return sys.getrefcount(_READ(instance, "__dict__")) > 2  # the instance, and this argument
    except AttributeError:
        return False


def defines_pickling(kind: type) -> bool:
    return any(method in vars(kind) for method in PICKLING_METHODS)


def methods_of(classes: Iterable[type]) -> list[types.FunctionType]:
    """With their static and class methods."""
    members = (member for each in classes for member in list(vars(each).values()))
    plain = (m.__func__ if type(m) in (staticmethod, classmethod) else m for m in members)
    return [each for each in plain if type(each) is types.FunctionType]


def slot_descriptors(kind: type) -> dict[str, Any]:
    return {
        name: member
        for base in reversed(kind.__mro__)
        if vars(base).get("__slots__")
        for name, member in vars(base).copy().items()
        if type(member) is types.MemberDescriptorType
    }
