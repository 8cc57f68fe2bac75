"""Tell quickly which of very many objects may hold something else than they did.

Views of the C structs of objects. Comparing one touches nothing that the object refers to.

They are only read, and whoever keeps one keeps its object alive.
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

Entry = TypeVar("Entry")
_SIZED = (dict, list, set)
_BLOCK = 100
_DEEPEST_WRAPPING = 3
_OF_A_FUNCTION = operator.attrgetter("__code__", "__defaults__", "__kwdefaults__", "__dict__")
_CODE_AND_DEFAULTS = operator.attrgetter("__code__", "__defaults__")


class ChangeDetector(Generic[Entry]):
    """It keeps alive all that the objects held, so identity is an exact test.

    They are watched in blocks, so that a look at all of them is a few loops in C.
    """

    def __init__(self) -> None:
        self._blocks: list[_WatchedObjects[Entry]] = []
        self._functions: dict[FunctionType, tuple[Any, ...]] = {}
        self._glances: list[_WatchedFunctions] = []  # at the same functions, which is quicker
        self._unglanced: list[FunctionType] = []
        self._restless: set[int] = set()  # ids of entries that were changed, if only back again

    def add(self, entry: Entry, owner: Any) -> None:
        """Call it before reading `owner`, which another thread may be changing."""
        singly = id(entry) in self._restless
        if singly or not self._blocks or len(self._blocks[-1].entries) >= self._blocks[-1].room:
            self._blocks.append(_WatchedObjects(1 if singly else _BLOCK))
        self._blocks[-1].add(entry, owner)

    def note_restless(self, entry: Entry) -> None:
        """It may well change again, so it will be watched singly, to spare its neighbours."""
        self._restless.add(id(entry))

    def drop_last(self) -> None:
        self._blocks[-1].drop_last()
        if not self._blocks[-1].entries:
            self._blocks.pop()

    def drop(self, entries: Set[Entry]) -> list[Entry]:
        """Let go of what these held. Returns their neighbours, which are watched no longer."""
        apart, left = [True] * len(self._blocks), set(entries)
        for position in reversed(range(len(apart))):  # they are mostly among the last
            if left and (inside := left.intersection(self._blocks[position].entries)):
                apart[position] = False
                left -= inside
        return [entry for entry in self._keep_only(apart) if entry not in entries]

    def add_to_last(self, natives: list[tuple[Any, Any]]) -> None:
        """Parts that C code may change, each with its digest."""
        self._blocks[-1].natives += natives

    def add_functions(self, functions: dict[FunctionType, tuple[Any, ...]]) -> None:
        """Those that are too plain to have entries of their own, from `Reader.plain_functions`."""
        self._unglanced += (each for each in functions if each not in self._functions)
        self._functions.update(functions)

    def take_suspects(self) -> list[Entry]:
        """All that have changed or hold a changed function, and their neighbours.

        They are watched no longer.
        """
        return self.take_changed_entries({*map(id, self.take_changed_functions())})

    def take_changed_entries(self, functions: Set[int] = frozenset()) -> list[Entry]:
        """The same, given the ids of the changed functions."""
        hold = [b.still_holds() and not (functions and b.leads_to(functions)) for b in self._blocks]
        for block in itertools.compress(self._blocks, map(operator.not_, hold)):
            self._restless.update(map(id, block.with_changed_structs()))
        return self._keep_only(hold)

    def take_changed_functions(self) -> dict[FunctionType, tuple[Any, ...]]:
        """Each with the code, defaults and keyword defaults that it had."""
        glances, doubtful, changed = [], [*self._unglanced], {}
        for glance in self._glances:
            if glance.still_holds():
                glances.append(glance)
            else:
                doubtful += glance.functions
        self._glances, self._unglanced = glances, []
        for start in range(0, len(doubtful), _BLOCK):
            glance = _WatchedFunctions(doubtful[start : start + _BLOCK])  # first, as in `add`
            found = [f for f in glance.functions if not _is_as_it_was(f, self._functions[f])]
            changed.update({each: self._functions.pop(each)[:3] for each in found})
            if found:
                self._unglanced += (each for each in glance.functions if each not in changed)
            else:
                glances.append(glance)
        return changed

    def take_all(self) -> list[Entry]:
        self._functions, self._glances, self._unglanced = {}, [], []
        return self._keep_only([False] * len(self._blocks))

    def _keep_only(self, chosen: list[bool]) -> list[Entry]:
        others = itertools.compress(self._blocks, map(operator.not_, chosen))
        self._blocks = list(itertools.compress(self._blocks, chosen))
        return [entry for block in others for entry in block.entries]


class _WatchedObjects(Generic[Entry]):
    def __init__(self, room: int) -> None:
        self.entries: list[Entry] = []
        # Stores whose structs show every change.
        self._viewed: list[Any] = []
        self._viewed_for: list[Entry] = []
        self._views: list[Any] = []
        self._structs = bytearray()
        self._pointed_at: list[Any] = []  # so that no other object gets its address
        # The others.
        self._stores: list[Any] = []
        self._held: list[Any] = []
        self._sized: list[Any] = []
        self._sizes: list[int] = []
        # The collector skips keys that are text. In a namespace, a new name comes last.
        self._tables: list[Any] = []
        self._keys: list[Any] = []
        self._namespaces: list[dict[str, Any]] = []
        self._last_names: list[str] = []
        self._lists = tuple(vars(self).values())
        self._before_last: list[int] = []
        self._ids: bytes | None = None  # of what the others held, worked out at the first look
        self.room = room
        self.natives: list[tuple[Any, Any]] = []

    def add(self, entry: Entry, owner: Any) -> None:
        self._before_last, self._ids = [*map(len, self._lists)], None
        self.entries.append(entry)
        for store in raw_access.stores(owner):
            if (view := view_of(store)) is None:
                self._add_by_contents(store, owner)
                continue
            self._viewed.append(store)
            self._viewed_for.append(entry)
            self._views.append(view)
            self._structs += view
            if type(store) is not dict:
                self._pointed_at += gc.get_referents(store)

    def _add_by_contents(self, store: Any, owner: Any) -> None:
        self._stores.append(store)
        self._held += gc.get_referents(store)
        if type(store) in _SIZED:
            self._sized.append(store)
            self._sizes.append(len(store))
        if not (issubclass(type(store), dict) and dict.__len__(store)):
            return
        if issubclass(type(owner), (type, ModuleType, FunctionType)):
            self._namespaces.append(store)
            self._last_names += _last_keys([store])
        else:
            self._tables.append(dict.keys(store))
            self._keys += self._tables[-1]

    def drop_last(self) -> None:
        self._ids = None
        for each, length in zip(self._lists, self._before_last, strict=True):
            del each[length:]

    def still_holds(self) -> bool:
        if self._ids is None:
            self._ids = ids_in(self._held + self._keys)
        now = gc.get_referents(*self._stores)
        now += itertools.chain.from_iterable(self._tables)
        return (
            _read_views(self._views) == self._structs
            and ids_in(now) == self._ids
            and [*map(len, self._sized)] == self._sizes
            and _last_keys(self._namespaces) == self._last_names
            and all(checksums.of_native(value) == digest for value, digest in self.natives)
        )

    def with_changed_structs(self) -> list[Entry]:
        starts = itertools.accumulate(map(len, self._views), initial=0)
        seen = zip(self._viewed_for, self._views, starts, strict=False)
        return [entry for entry, view, at in seen if not self._structs.startswith(view, at)]

    def leads_to(self, functions: Set[int]) -> bool:
        """Directly, or through the likes of a property or a tuple."""
        held = self._held + gc.get_referents(*self._viewed)
        for _ in range(_DEEPEST_WRAPPING):
            if not functions.isdisjoint(map(id, held)):
                return True
            held = gc.get_referents(*(each for each in held if type(each) in raw_access.FROZEN))
        return False


class _WatchedFunctions:
    """At a few plain functions. While it holds, none of them has changed."""

    def __init__(self, functions: list[FunctionType]) -> None:
        self.functions = functions
        self._views = views_of(functions)
        self._attributes = [*map(vars, functions)]
        self._tables = [f.__kwdefaults__ for f in functions if f.__kwdefaults__ is not None]
        self._pointed_at = self._in_tables()
        self._expected = _read_views(self._views), ids_in(self._pointed_at)
        self._pointed_at += map(_CODE_AND_DEFAULTS, functions)

    def still_holds(self) -> bool:
        now = _read_views(self._views), ids_in(self._in_tables())
        return now == self._expected and not any(self._attributes)

    def _in_tables(self) -> list[Any]:
        return [*gc.get_referents(*self._tables), *itertools.chain.from_iterable(self._tables)]


def _is_as_it_was(function: FunctionType, was: tuple[Any, ...]) -> bool:
    try:
        return bool(_OF_A_FUNCTION(function) == was)
    except Exception:  # a new default, such as an array, that refuses to be compared
        return False


def _last_keys(tables: list[dict[str, Any]]) -> list[str]:
    return [*map(next, map(reversed, tables))]


# A function or a cell has all its references in its struct. A dict has a number there that each
# change raises (PEP 509), but from Python 3.13 an instance's attributes get past that.
_TELLING = (FunctionType, CellType, *([dict] if sys.version_info < (3, 13) else []))
_HEAD_BYTES = object.__basicsize__  # with the count of references
_BODIES = {id(kind): ctypes.c_char * (kind.__basicsize__ - _HEAD_BYTES) for kind in _TELLING}
_ID_BYTES = ctypes.sizeof(ctypes.c_void_p)
_ITEMS_AT = list.__basicsize__ - 2 * _ID_BYTES  # a list ends with its items' address, and a size


def view_of(value: Any) -> Any:
    """Its bytes differ once `value` holds something else. None if they might not."""
    body = _BODIES.get(id(type(value)))
    return body and body.from_address(id(value) + _HEAD_BYTES)


def views_of(functions: list[FunctionType]) -> list[Any]:
    """The same for many, in loops that run in C."""
    bodies = map(_HEAD_BYTES.__add__, map(id, functions))
    return [*map(_BODIES[id(FunctionType)].from_address, bodies)]


def _read_views(views: list[Any]) -> bytes:
    return b"".join(views)


def ids_in(objects: list[Any]) -> bytes:
    """Copied from the list in one piece. No other thread may have that list."""
    first = ctypes.c_void_p.from_address(id(objects) + _ITEMS_AT).value or 0
    return ctypes.string_at(first, len(objects) * _ID_BYTES)
