"""Caches in libraries. Their entries are data, except that a child can do without them.

Whether the user meant a difference. That decides who is told when it stays behind.
"""

from __future__ import annotations

import dataclasses
import itertools
import re
import weakref
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

from nbsafeloader.base.objects import object_graph, origins
from nbsafeloader.base.objects.attributes import defines_pickling
from nbsafeloader.base.this_process import BACKENDS
from nbsafeloader.libraries import diff_entries, init_flags, raw_access
from nbsafeloader.libraries.diff_entries import WHOLE, DiffEntry, is_plain, is_users
from nbsafeloader.libraries.differ import LibraryDiffer
from nbsafeloader.libraries.fingerprints import OPEN, Fingerprinter
from nbsafeloader.libraries.raw_access import ABSENT
from nbsafeloader.pickling import source_text

_LARGE_BYTES = 1_000_000
_NAME = re.compile("cache|memo(?!ry)", re.IGNORECASE)  # nothing else tells a dict that is one


def is_cache(found: DiffEntry) -> bool:
    is_a_table = type(found.location[-1]) is tuple or issubclass(
        type(found.value), raw_access.CONTAINERS
    )
    is_named_so = is_a_table and _NAME.search(diff_entries.name_at(found.location))
    return (
        bool(is_named_so)
        or type(found.owner) is raw_access.CACHED
        or weakly_held(found) is not None
    )


def is_costly_cache(found: DiffEntry) -> bool:
    """It is large, or would bring a class of the user's that the child may not need."""
    if not is_cache(found):
        return False
    keys = [found.item_key]
    if type(found.owner) is raw_access.CACHED:
        keys = [each for key, _ in found.value.values() for each in _arguments_in(key)]
    return (
        any(map(is_users, keys))
        or object_graph.total_size(found.contents, _LARGE_BYTES) > _LARGE_BYTES
    )


def emptied(found: DiffEntry) -> list[DiffEntry]:
    """For a cache that stays behind: what takes out the child's own entries, which are stale."""
    if type(found.owner) is raw_access.CACHED or not is_cache(found):
        return []  # those of an lru_cache go by a difference of their own
    if found.location[-1] == WHOLE:
        return [] if found.order else [dataclasses.replace(found, value=type(found.owner)())]
    if type(found.location[-1]) is tuple:
        gone = dataclasses.replace(found, value=ABSENT, item_key=None)
        return [gone] * (found.before is not ABSENT)
    is_bare = type(found.value) in (dict, list, set)
    return [dataclasses.replace(found, value=type(found.value)())] if is_bare else []


def weakly_held(found: DiffEntry) -> Any:
    """The object that a weak table has gained, unless that is code or a plain value."""
    if not issubclass(type(found.owner), raw_access.WEAK) or found.value is ABSENT:
        return None
    held = found.value if is_by_name(found) else found.item_key
    return None if object_graph.is_code(held) or object_graph.is_code(found.item_key) else held


def is_by_name(found: DiffEntry) -> bool:
    """Whether a weak table finds the object for code that does not have it."""
    return issubclass(type(found.owner), weakref.WeakValueDictionary)


def _arguments_in(key: Any) -> tuple[Any, ...]:
    return key if type(key) is tuple else (key,)


_SEARCHED_PARTS = 200


def is_deliberate(found: DiffEntry, surveyor: LibraryDiffer) -> bool:
    """As opposed to a cache, or machinery that the library has set up for itself."""
    if is_cache(found):
        return False
    if _holds_users_code(found, surveyor) or any(map(_is_made_for_children, _with_members(found))):
        return True
    named = {*map(id, list(origins.main_globals().values()))}
    if any(id(value) in named for value in found.contents if not is_plain(value)):
        return True
    name = diff_entries.name_at(found.location)
    if not object_graph.is_code(found.owner) or name != found.location[-1]:
        return False
    names = [name]
    if type(found.value) is FunctionType:  # whose private attributes are the library's notes
        names += [
            *raw_access.OF_A_FUNCTION,
            *(each for each in vars(found.value) if each[0] != "_"),
        ]
    is_assigned = not source_text.assigned_names().isdisjoint(names)
    return is_assigned or init_flags.is_an_argument_of_a_setter(found)


def is_made_on_demand(found: DiffEntry) -> bool:
    """Whether a child that lacks it makes its own, as it should for a file or a connection."""
    if is_cache(found):
        return True
    return found.before in (None, ABSENT) and init_flags.is_made_at_first_use(found)


def for_another_machine(surveyor: LibraryDiffer) -> Callable[[DiffEntry], bool]:
    """Numbers, the user's code and what they assigned. Other text may be a path or a token."""
    names = source_text.assigned_names()

    def may_go(found: DiffEntry) -> bool:
        name = found.item_key if type(found.item_key) is str else found.location[-1]
        is_a_number = type(found.value) in (bool, int, float)
        return is_a_number or name in names or _holds_users_code(found, surveyor)

    return may_go


def _is_made_for_children(value: Any) -> bool:
    """Whether it pickles itself with a queue or a lock of multiprocessing, as a log's sink may."""

    def is_of_multiprocessing(each: Any) -> bool:
        return origins.is_in_packages(type(each).__module__, BACKENDS)

    has_a_hook = not object_graph.is_code(value) and defines_pickling(type(value))
    held = origins.namespace_of(value).values() if has_a_hook else ()
    return any(map(is_of_multiprocessing, list(held))) and not is_of_multiprocessing(value)


def _with_members(found: DiffEntry) -> Iterator[Any]:
    """The new values, and what is directly in them. A library's machinery lies deeper."""
    for value in found.contents:
        yield value
        if type(value) in (tuple, list, dict, set):
            yield from (
                part for _, part in object_graph.first_non_scalar_parts(value, _SEARCHED_PARTS)
            )


def _holds_users_code(found: DiffEntry, surveyor: LibraryDiffer) -> bool:
    """Nearby, and not by way of a thread or the like, which lead to everything."""
    reader, waiting = Fingerprinter(), found.contents
    try:
        for value in itertools.islice(waiting, _SEARCHED_PARTS):
            if is_users(value):
                return True
            if reader.nature(value) is OPEN and not surveyor.place_of(value):
                waiting += (part for part in reader.parts(value).values() if not is_plain(part))
        return False
    finally:
        reader.forget()
