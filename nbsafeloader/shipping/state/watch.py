"""Tell quickly which of very many objects may hold something else than they did."""

from __future__ import annotations

import gc
import itertools
import operator
from collections.abc import Set
from types import FunctionType, ModuleType
from typing import Any, Generic, TypeVar

from nbsafeloader.shipping.state import digests, parts

Entry = TypeVar("Entry")
_SIZED = (dict, list, set)
_BLOCK = 100
_DEEPEST_WRAPPING = 3
_OF_A_FUNCTION = operator.attrgetter("__code__", "__defaults__", "__kwdefaults__", "__dict__")


class Watch(Generic[Entry]):
    """It keeps alive all that the objects held, so identity is an exact test.

    They are watched in blocks, so that a look at all of them is a few loops in C.
    """

    def __init__(self) -> None:
        self._blocks: list[_Block[Entry]] = []
        self._functions: dict[FunctionType, tuple[Any, ...]] = {}

    def add(self, entry: Entry, owner: Any, singly: bool = False) -> None:
        """Call it before reading `owner`, which another thread may be changing."""
        if singly or not self._blocks or len(self._blocks[-1].entries) >= self._blocks[-1].room:
            self._blocks.append(_Block(1 if singly else _BLOCK))
        self._blocks[-1].add(entry, owner)

    def drop_last(self) -> None:
        self._blocks[-1].drop_last()
        if not self._blocks[-1].entries:
            self._blocks.pop()

    def drop(self, entries: Set[Entry]) -> list[Entry]:
        """Let go of what these held. Returns their neighbours, which are watched no longer."""
        if not entries:
            return []
        apart = [entries.isdisjoint(block.entries) for block in self._blocks]
        return [entry for entry in self._keep_only(apart) if entry not in entries]

    def add_to_last(self, natives: list[tuple[Any, Any]]) -> None:
        """Parts that C code may change, each with its digest."""
        self._blocks[-1].natives += natives

    def add_functions(self, functions: dict[FunctionType, tuple[Any, ...]]) -> None:
        """Those that are too plain to have entries of their own, from `Reader.plain_functions`."""
        self._functions.update(functions)

    def take_suspects(self) -> list[Entry]:
        """All that have changed or hold a changed function, and their neighbours.

        They are watched no longer.
        """
        functions = {*map(id, self.take_changed_functions())}
        return self._keep_only(
            [each.still_holds() and not each.leads_to(functions) for each in self._blocks]
        )

    def take_changed_functions(self) -> dict[FunctionType, tuple[Any, ...]]:
        """Each with the code, defaults and keyword defaults that it had."""
        if _are_as_they_were(self._functions):
            return {}
        changed = [
            each for each, was in self._functions.items() if not _are_as_they_were({each: was})
        ]
        return {each: self._functions.pop(each)[:3] for each in changed}

    def take_all(self) -> list[Entry]:
        self._functions = {}
        return self._keep_only([False] * len(self._blocks))

    def _keep_only(self, chosen: list[bool]) -> list[Entry]:
        others = itertools.compress(self._blocks, map(operator.not_, chosen))
        self._blocks = list(itertools.compress(self._blocks, chosen))
        return [entry for block in others for entry in block.entries]


class _Block(Generic[Entry]):
    def __init__(self, room: int) -> None:
        self.entries: list[Entry] = []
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
        self.room = room
        self.natives: list[tuple[Any, Any]] = []

    def add(self, entry: Entry, owner: Any) -> None:
        self._before_last = [*map(len, self._lists)]
        self.entries.append(entry)
        for store in parts.stores(owner):
            self._stores.append(store)
            self._held += gc.get_referents(store)
            if type(store) in _SIZED:
                self._sized.append(store)
                self._sizes.append(len(store))
            if not (issubclass(type(store), dict) and dict.__len__(store)):
                continue
            if issubclass(type(owner), (type, ModuleType, FunctionType)):
                self._namespaces.append(store)
                self._last_names += _last_keys([store])
            else:
                self._tables.append(dict.keys(store))
                self._keys += self._tables[-1]

    def drop_last(self) -> None:
        for each, length in zip(self._lists, self._before_last, strict=True):
            del each[length:]

    def still_holds(self) -> bool:
        return (
            [*map(len, self._sized)] == self._sizes
            and parts.are_identical(gc.get_referents(*self._stores), self._held)
            and parts.are_identical([*itertools.chain.from_iterable(self._tables)], self._keys)
            and _last_keys(self._namespaces) == self._last_names
            and all(digests.of_native(value) == digest for value, digest in self.natives)
        )

    def leads_to(self, functions: set[int]) -> bool:
        """Directly, or through the likes of a property or a tuple."""
        held = self._held if functions else []
        for _ in range(_DEEPEST_WRAPPING):
            if not functions.isdisjoint(map(id, held)):
                return True
            held = gc.get_referents(*(each for each in held if type(each) in parts.FROZEN))
        return False


def _are_as_they_were(functions: dict[FunctionType, tuple[Any, ...]]) -> bool:
    try:
        return all(map(operator.eq, map(_OF_A_FUNCTION, functions), functions.values()))
    except Exception:  # a new default, such as an array, that refuses to be compared
        return False


def _last_keys(tables: list[dict[str, Any]]) -> list[str]:
    return [*map(next, map(reversed, tables))]
