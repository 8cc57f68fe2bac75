"""Tells in milliseconds which of very many library objects may have changed since they were read.

The parent uses this at each start, a reused interpreter after each job, and the reference
interpreter after it imports more. It never misses a change. But it checks objects in blocks of up
to 100, and so may also report the unchanged ones in the block of a changed one.
"""

from __future__ import annotations

import ctypes
import gc
import itertools
import operator
import sys
from collections.abc import Set
from types import CellType, FunctionType, ModuleType
from typing import Any, Generic, TypeVar

from nbsafeloader.libraries import checksums, raw_access

Tag = TypeVar("Tag")  # what the caller knows a watched object by
_BLOCK_SIZE = 100
_DEEPEST_WRAPPING = 3
_FUNCTION_STATE = operator.attrgetter("__code__", "__defaults__", "__kwdefaults__", "__dict__")
_CODE_AND_DEFAULTS = operator.attrgetter("__code__", "__defaults__")

# The public way to see a change is to list what an object refers to, with `gc.get_referents`. With
# transformers and Lightning imported, that visits over a million objects and takes 90 ms, at each
# start and again in each reused worker. Comparing the bytes of a few types' own C structs brings
# it to 35 ms. The bytes are never written or interpreted, and no pointer in them is followed.
#
# A function or a cell has all its references in its struct. A dict has a counter there that each
# change raises (PEP 509), but from Python 3.13 assigning an instance's attribute skips it. Later
# releases than those named here take the public way until test_change_detector.py has passed there.
_HEADER_BYTES = object.__basicsize__  # left out, since they hold the reference count
_STRUCT_TYPES: dict[int, Any] = {
    id(kind): ctypes.c_char * (kind.__basicsize__ - _HEADER_BYTES)
    for kind, last_release in [(FunctionType, (3, 14)), (CellType, (3, 14)), (dict, (3, 12))]
    if sys.implementation.name == "cpython" and sys.version_info[:2] <= last_release
}


class ChangeDetector(Generic[Tag]):
    """Watches objects for any change in what they hold directly. One thread at a time calls it.

    It keeps the objects and their parts alive, so comparing identities is an exact test. Objects
    are checked in blocks, which makes a check of all of them a few loops in C. A `take_` method
    stops watching what it returns: the caller reads those objects anew, and watches them again.
    """

    def __init__(self) -> None:
        self._blocks: list[_ObjectBlock[Tag]] = []
        self._volatile: set[int] = set()  # ids of the tags that have changed, if only back again
        self._function_states: dict[FunctionType, tuple[Any, ...]] = {}
        self._function_blocks: list[_FunctionBlock] = []  # a quicker check of the same functions
        self._loose_functions: list[FunctionType] = []  # in no block yet

    def watch(self, tag: Tag, owner: Any) -> None:
        """Start watching `owner`. Call this before reading it, as another thread may change it."""
        is_volatile = id(tag) in self._volatile
        if is_volatile or not self._blocks or self._blocks[-1].is_full():
            self._blocks.append(_ObjectBlock(1 if is_volatile else _BLOCK_SIZE))
        self._blocks[-1].add(tag, owner)

    def watch_natives(self, natives: list[tuple[Any, Any]]) -> None:
        """Add the last object's parts that C code may change, each with its checksum."""
        self._blocks[-1].natives += natives

    def watch_functions(self, functions: dict[FunctionType, tuple[Any, ...]]) -> None:
        """Start watching `Fingerprinter.simple_functions`, which have no tags of their own."""
        self._loose_functions += (each for each in functions if each not in self._function_states)
        self._function_states.update(functions)

    def mark_volatile(self, tag: Tag) -> None:
        """Give an object that may change again a block to itself, which spares its neighbours."""
        self._volatile.add(id(tag))

    def unwatch_last(self) -> None:
        self._blocks[-1].remove_last()
        if not self._blocks[-1].tags:
            self._blocks.pop()

    def unwatch(self, tags: Set[Tag]) -> list[Tag]:
        """Release these objects, and return their neighbours, which are no longer watched."""
        holders, remaining = set(), set(tags)
        for block in reversed(self._blocks):  # they are mostly in the last blocks
            if remaining and (inside := remaining.intersection(block.tags)):
                holders.add(block)
                remaining -= inside
        return [tag for tag in self._take_blocks(holders) if tag not in tags]

    def take_suspects(self) -> list[Tag]:
        """Return the objects that have changed or hold a changed function, and their neighbours."""
        return self.take_suspect_objects({*map(id, self.take_changed_functions())})

    def take_suspect_objects(self, changed_functions: Set[int] = frozenset()) -> list[Tag]:
        """As `take_suspects`, but check no functions: the caller gives the changed ones' ids."""
        suspects = {
            block
            for block in self._blocks
            if not block.is_unchanged()
            or (changed_functions and block.holds_any(changed_functions))
        }
        for block in suspects:
            self._volatile.update(map(id, block.tags_with_changed_structs()))
        return self._take_blocks(suspects)

    def take_changed_functions(self) -> dict[FunctionType, tuple[Any, ...]]:
        """Return each changed function, with its former code, defaults and keyword defaults."""
        blocks, suspects, changed = [], [*self._loose_functions], {}
        for block in self._function_blocks:
            if block.is_unchanged():
                blocks.append(block)
            else:
                suspects += block.functions
        self._function_blocks, self._loose_functions = blocks, []
        for start in range(0, len(suspects), _BLOCK_SIZE):
            # The block is made before the functions are read, for the reason given in `watch`.
            block = _FunctionBlock(suspects[start : start + _BLOCK_SIZE])
            found = [f for f in block.functions if not _has_state(f, self._function_states[f])]
            changed.update({each: self._function_states.pop(each)[:3] for each in found})
            if found:
                self._loose_functions += (each for each in block.functions if each not in changed)
            else:
                blocks.append(block)
        return changed

    def take_all(self) -> list[Tag]:
        self._function_states, self._function_blocks, self._loose_functions = {}, [], []
        return self._take_blocks(set(self._blocks))

    def _take_blocks(self, dropped: set[_ObjectBlock[Tag]]) -> list[Tag]:
        """Drop these blocks, and return their tags in the order in which they were watched."""
        tags = [tag for block in self._blocks if block in dropped for tag in block.tags]
        self._blocks = [block for block in self._blocks if block not in dropped]
        return tags


class _ObjectBlock(Generic[Tag]):
    """A snapshot of a few objects' stores (see `raw_access.stores`), which are checked together."""

    def __init__(self, capacity: int) -> None:
        self.tags: list[Tag] = []
        # The stores that are checked by their C structs.
        self._viewed: list[Any] = []
        self._viewed_tags: list[Tag] = []
        self._views: list[Any] = []
        self._struct_bytes = bytearray()
        self._kept_alive: list[Any] = []  # or a new object could get an address in those bytes
        # The stores that are checked by what they refer to.
        self._listed: list[Any] = []
        self._referents: list[Any] = []
        self._sized: list[Any] = []
        self._sizes: list[int] = []
        # `gc.get_referents` skips keys that are strings, so those are checked apart. For the
        # namespace of a class, module or function the last key will do: a new name comes last.
        self._key_views: list[Any] = []
        self._keys: list[Any] = []
        self._namespaces: list[dict[str, Any]] = []
        self._last_names: list[str] = []

        self._columns = tuple(vars(self).values())  # all of the above, for `remove_last`
        self._lengths_before_last: list[int] = []
        self._capacity = capacity
        self.natives: list[tuple[Any, Any]] = []

    def is_full(self) -> bool:
        return len(self.tags) >= self._capacity

    def add(self, tag: Tag, owner: Any) -> None:
        self._lengths_before_last = [*map(len, self._columns)]
        self.tags.append(tag)
        for store in raw_access.stores(owner):
            if (view := _struct_view(store)) is None:
                self._add_by_referents(store, owner)
                continue
            self._viewed.append(store)
            self._viewed_tags.append(tag)
            self._views.append(view)
            self._struct_bytes += view
            if type(store) is not dict:
                self._kept_alive += gc.get_referents(store)

    def _add_by_referents(self, store: Any, owner: Any) -> None:
        self._listed.append(store)
        self._referents += gc.get_referents(store)
        if type(store) in (dict, list, set):
            self._sized.append(store)
            self._sizes.append(len(store))
        if not (issubclass(type(store), dict) and dict.__len__(store)):
            return
        if issubclass(type(owner), (type, ModuleType, FunctionType)):
            self._namespaces.append(store)
            self._last_names += _last_keys([store])
        else:
            self._key_views.append(dict.keys(store))
            self._keys += self._key_views[-1]

    def remove_last(self) -> None:
        for column, length in zip(self._columns, self._lengths_before_last, strict=True):
            del column[length:]

    def is_unchanged(self) -> bool:
        return (
            b"".join(self._views) == self._struct_bytes
            and raw_access.are_identical(gc.get_referents(*self._listed), self._referents)
            and raw_access.are_identical([*itertools.chain(*self._key_views)], self._keys)
            and [*map(len, self._sized)] == self._sizes
            and _last_keys(self._namespaces) == self._last_names
            and all(checksums.of_native(value) == checksum for value, checksum in self.natives)
        )

    def tags_with_changed_structs(self) -> list[Tag]:
        starts = itertools.accumulate(map(len, self._views), initial=0)
        viewed = zip(self._viewed_tags, self._views, starts, strict=False)
        return [tag for tag, view, at in viewed if not self._struct_bytes.startswith(view, at)]

    def holds_any(self, function_ids: Set[int]) -> bool:
        """Whether an object here holds one of the functions, if only in a property or a tuple."""
        held = self._referents + gc.get_referents(*self._viewed)
        for _ in range(_DEEPEST_WRAPPING):
            if not function_ids.isdisjoint(map(id, held)):
                return True
            held = gc.get_referents(*(each for each in held if type(each) in raw_access.IMMUTABLE))
        return False


class _FunctionBlock:
    """A snapshot of a few simple functions, which are checked together."""

    def __init__(self, functions: list[FunctionType]) -> None:
        self.functions = functions
        self._attributes = [*map(vars, functions)]  # all empty, or they would not be simple
        self._kwdefaults = [f.__kwdefaults__ for f in functions if f.__kwdefaults__ is not None]
        self._views = [*filter(None, map(_struct_view, functions))]
        self._listed = self._kwdefaults if self._views else [*self._kwdefaults, *functions]
        self._referents = self._read_referents()
        self._struct_bytes = b"".join(self._views)
        self._kept_alive = [*map(_CODE_AND_DEFAULTS, functions)]

    def is_unchanged(self) -> bool:
        return (
            b"".join(self._views) == self._struct_bytes
            and raw_access.are_identical(self._read_referents(), self._referents)
            and not any(self._attributes)
        )

    def _read_referents(self) -> list[Any]:
        return [*gc.get_referents(*self._listed), *itertools.chain(*self._kwdefaults)]


def _struct_view(value: Any) -> Any:
    """Return a live view of bytes that change whenever `value` does, or None if there are none.

    The caller must keep `value` alive for as long as it keeps the view.
    """
    struct_type = _STRUCT_TYPES.get(id(type(value)))
    return struct_type and struct_type.from_address(id(value) + _HEADER_BYTES)


def _has_state(function: FunctionType, state: tuple[Any, ...]) -> bool:
    try:
        return bool(_FUNCTION_STATE(function) == state)
    except Exception:  # a new default, such as an array, refuses to be compared
        return False


def _last_keys(namespaces: list[dict[str, Any]]) -> list[str]:
    return [*map(next, map(reversed, namespaces))]
