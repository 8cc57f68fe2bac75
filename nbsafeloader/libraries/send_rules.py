"""Classifies the entries of a diff, so that the parent can decide what to do with each.

An entry may be in a cache, belong to this one process, or be a change that the user meant. That
decides whether it is sent, and whether the user is told when it cannot be.
"""

from __future__ import annotations

import dataclasses
import itertools
import re
import weakref
from collections.abc import Iterable, Iterator
from types import FunctionType
from typing import Any

from nbsafeloader.base.objects import object_graph, origins, process_local
from nbsafeloader.base.objects.attributes import defines_pickling
from nbsafeloader.base.this_process import BACKENDS
from nbsafeloader.libraries import init_flags, raw_access
from nbsafeloader.libraries.diff_entries import (
    WHOLE,
    DiffEntry,
    attribute_name,
    belongs_to_user,
    is_plain,
)
from nbsafeloader.libraries.differ import LibraryDiff, LibraryDiffer
from nbsafeloader.libraries.fingerprints import COMPOSITE, PID, Fingerprinter
from nbsafeloader.libraries.raw_access import ABSENT
from nbsafeloader.pickling import source_facts

# Only its name tells that a dict is a cache.
_CACHE_NAME = re.compile("cache|memo(?!ry)", re.IGNORECASE)
_LARGE_CACHE_BYTES = 1_000_000
_SEARCHED_PARTS = 200


# Caches. Their entries are data like any other, except that a child can do without them.


def is_cache(entry: DiffEntry) -> bool:
    """Whether the entry is in an `lru_cache`, a weak container, or a container named as a cache."""
    is_an_item = type(entry.location[-1]) is tuple
    is_a_table = is_an_item or issubclass(type(entry.value), raw_access.CONTAINERS)
    if is_a_table and _CACHE_NAME.search(attribute_name(entry.location)):
        return True
    return type(entry.owner) is raw_access.LRU_CACHE or weakly_held(entry) is not None


def is_costly_cache(entry: DiffEntry) -> bool:
    """Whether a cache's entry is large, or has a key that would bring along the user's class."""
    if not is_cache(entry):
        return False
    keys = [entry.item_key]
    if type(entry.owner) is raw_access.LRU_CACHE:
        calls = (key if type(key) is tuple else (key,) for key, _ in entry.value.values())
        keys = [*itertools.chain.from_iterable(calls)]
    if any(map(belongs_to_user, keys)):
        return True
    return object_graph.total_size(entry.contents, _LARGE_CACHE_BYTES) > _LARGE_CACHE_BYTES


def cache_removals(unsent: DiffEntry) -> list[DiffEntry]:
    """For a cache's entry that is not sent, return entries that remove the child's stale value."""
    if type(unsent.owner) is raw_access.LRU_CACHE or not is_cache(unsent):
        return []  # the diff of an lru_cache has a removal already
    if unsent.location[-1] == WHOLE:
        return [] if unsent.order else [dataclasses.replace(unsent, value=type(unsent.owner)())]
    if type(unsent.location[-1]) is tuple:
        removal = dataclasses.replace(unsent, value=ABSENT, item_key=None)
        return [] if unsent.before is ABSENT else [removal]
    if type(unsent.value) in (dict, list, set):
        return [dataclasses.replace(unsent, value=type(unsent.value)())]
    return []


def weakly_held(entry: DiffEntry) -> Any:
    """Return the object that a weak container has gained. None for code, or any other entry."""
    if not issubclass(type(entry.owner), raw_access.WEAK) or entry.value is ABSENT:
        return None
    held = entry.value if _has_weak_values(entry.owner) else entry.item_key
    return None if object_graph.is_code(held) or object_graph.is_code(entry.item_key) else held


def _has_weak_values(container: Any) -> bool:
    return issubclass(type(container), weakref.WeakValueDictionary)


# What a child should have for itself


def is_useless_to_child(entry: DiffEntry, differ: LibraryDiffer) -> bool:
    """Whether the value is an id, a handle or a cache that only this process can use."""
    if (held := weakly_held(entry)) is not None and not _has_weak_values(entry.owner):
        return not differ.is_paired(held)  # only code that has the object can look it up
    if entry.before == PID and init_flags.raises_if_different(entry):
        return True  # the library would think that it has been forked
    return entry.is_the_main_threads_id or _is_a_file_descriptor(entry) or is_costly_cache(entry)


def _is_a_file_descriptor(entry: DiffEntry) -> bool:
    # The value is checked first, since parsing a large module takes a tenth of a second.
    if not process_local.holds_open_descriptor(entry.value):
        return False
    cls = entry.owner if issubclass(type(entry.owner), type) else type(entry.owner)
    named = {attribute_name(entry.location): entry.value}
    modules = {entry.location[0], str(cls.__module__)}
    return any(process_local.has_descriptor_among(module, named) for module in modules)


def is_made_on_demand(entry: DiffEntry) -> bool:
    """Whether a child that lacks the value makes its own, as it should for a file or connection."""
    if is_cache(entry):
        return True
    return entry.before in (None, ABSENT) and init_flags.is_made_at_first_use(entry)


def entries_for_another_machine(diff: LibraryDiff) -> list[DiffEntry]:
    """Select numbers, the user's code and what the user assigned.

    A library's other text is often a local path or a token.
    """
    assigned = source_facts.assigned_names()

    def may_be_sent(entry: DiffEntry) -> bool:
        name = entry.item_key if type(entry.item_key) is str else entry.location[-1]
        is_a_number = type(entry.value) in (bool, int, float)
        return is_a_number or name in assigned or _holds_user_code(entry, diff.differ)

    return [*filter(may_be_sent, diff.entries)]


# What the user meant


def is_deliberate(entry: DiffEntry, differ: LibraryDiffer) -> bool:
    """Whether the user meant this change, as opposed to the library's own caches and machinery."""
    if is_cache(entry):
        return False
    if _holds_user_code(entry, differ) or any(map(_is_made_for_children, _top_level(entry))):
        return True
    if any_is_a_notebook_variable(entry.contents):
        return True
    name = attribute_name(entry.location)
    if not object_graph.is_code(entry.owner) or name != entry.location[-1]:
        return False
    names = [name]
    if type(entry.value) is FunctionType:  # whose private attributes are the library's bookkeeping
        public = (each for each in vars(entry.value) if each[0] != "_")
        names += [*raw_access.FUNCTION_FIELDS, *public]
    is_assigned = not source_facts.assigned_names().isdisjoint(names)
    return is_assigned or init_flags.is_an_argument_of_a_setter(entry)


def any_is_a_notebook_variable(values: Iterable[Any]) -> bool:
    """Whether a global of `__main__` holds one of these objects. Scalars do not count."""
    named = {*map(id, list(origins.main_globals().values()))}
    return any(id(value) in named for value in values if not is_plain(value))


def _is_made_for_children(value: Any) -> bool:
    """Whether `value` pickles itself with a multiprocessing queue or lock, as a log's sink may."""

    def is_of_multiprocessing(each: Any) -> bool:
        return origins.is_in_packages(type(each).__module__, BACKENDS)

    pickles_itself = not object_graph.is_code(value) and defines_pickling(type(value))
    held = origins.namespace_of(value).values() if pickles_itself else ()
    return any(map(is_of_multiprocessing, list(held))) and not is_of_multiprocessing(value)


def _top_level(entry: DiffEntry) -> Iterator[Any]:
    """Yield the new values, and the items directly in them. A library's machinery lies deeper."""
    for value in entry.contents:
        yield value
        if type(value) in (tuple, list, dict, set):
            for _, item in object_graph.first_non_scalar_parts(value, _SEARCHED_PARTS):
                yield item


def _holds_user_code(entry: DiffEntry, differ: LibraryDiffer) -> bool:
    """Whether the user's code is near the new value.

    The search does not pass through threads and other opaque objects, which lead to everything.
    """
    fingerprinter, queue = Fingerprinter(), entry.contents
    try:
        for value in itertools.islice(queue, _SEARCHED_PARTS):
            if belongs_to_user(value):
                return True
            if fingerprinter.category(value) is COMPOSITE and not differ.is_paired(value):
                queue += itertools.filterfalse(is_plain, fingerprinter.parts(value).values())
        return False
    finally:
        fingerprinter.clear()
