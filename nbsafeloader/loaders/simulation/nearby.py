"""The objects nearest to a dataset, and what else refers to them."""

from __future__ import annotations

import collections
import contextlib
import ctypes
import gc
import sys
import types
from collections.abc import Iterable
from typing import Any

from nbsafeloader.loaders.simulation.kinds import PLAIN, Kind, Kinds, is_users_code
from nbsafeloader.memory import regions
from nbsafeloader.objects import origins, paths
from nbsafeloader.shipping.state import parts

MOST_OBJECTS, FIRST_ITEMS = 1000, 16
SMALL_CONTAINER = 1000
_LEAD_EVERYWHERE = ("nbsafeloader", "logging")


def objects_of(roots: dict[str, Any]) -> list[Any]:
    """Each comes after what holds it."""

    def opening(part: Any) -> Iterable[tuple[paths.Step, Any]]:
        module = type(part).__module__
        is_shut = origins.is_front_end(module) or origins.within(module, _LEAD_EVERYWHERE)
        return () if is_shut else paths.first_parts(part, FIRST_ITEMS)

    return paths.nearby(roots, MOST_OBJECTS, opening=opening)


def held_elsewhere(near: list[Any], kinds: Kinds) -> set[int]:
    """The ids of those that something other than the user's variables and attributes holds.

    It may be a library or a handle, which would not see a copy. C code shows only in the count of
    references, so the caller must hold these objects through `near` alone.
    """
    known: collections.Counter[int] = collections.Counter()
    holders = {id(each): each for each in _known_holders(near, kinds)}
    while holders:  # so that none is left to add to a count
        known.update(map(id, _held_by(holders.popitem()[1])))
    near.append([])  # its count is what counting itself adds
    *counts, least = map(sys.getrefcount, near)
    near.pop()
    found = set()
    for part, count in zip(near, counts, strict=True):
        if count - least > known[id(part)]:
            found.add(id(part))
        elif type(part) in PLAIN and len(part) <= SMALL_CONTAINER:
            known.update(map(id, _held_by(part)))
    return found


def pointers(near: list[Any]) -> list[int]:
    """The addresses that they lead to, other than as arrays or tensors."""
    found = []
    for part in near:
        if issubclass(type(part), (ctypes._Pointer, ctypes.c_void_p)):
            found.append(ctypes.c_size_t.from_buffer(part).value)
        elif type(part) in (bytearray, memoryview) or issubclass(type(part), ctypes.Array):
            with contextlib.suppress(ValueError, BufferError):  # it is released, or has gaps
                found.append(regions.address_of(part))
    return found


def _known_holders(near: list[Any], kinds: Kinds) -> Iterable[Any]:
    yield origins.main_globals()
    for part in near:
        if type(part) is types.FunctionType and is_users_code(part):
            yield from (part.__globals__, *(part.__closure__ or ()))
            yield vars(part) | {"": part.__defaults__}
        elif is_users_code(part) or kinds.of(part) in (Kind.OWN, Kind.LIBRARY):
            yield parts.namespace(part)


def _held_by(holder: Any) -> list[Any]:
    return list(dict.values(holder)) if isinstance(holder, dict) else gc.get_referents(holder)
