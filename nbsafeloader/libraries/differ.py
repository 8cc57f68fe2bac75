"""Walk this process's libraries in step with a baseline, and find what differs.

Each open object here is paired with its counterpart there, one to one. A part differs if its token
does, or if it is not paired with the baseline's part. After that, a pair is only watched.
"""

from __future__ import annotations

import collections
import contextlib
import enum
import sys
import types
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any, NamedTuple

from nbsafeloader.base import gc_control
from nbsafeloader.base.objects import object_graph, random_seeds
from nbsafeloader.libraries import checksums, diff_entries, library_modules, raw_access
from nbsafeloader.libraries.baseline import Baseline, Node
from nbsafeloader.libraries.change_detector import ChangeDetector
from nbsafeloader.libraries.diff_entries import WHOLE, DiffEntry, Location
from nbsafeloader.libraries.fingerprints import Fingerprint, Fingerprinter, Key
from nbsafeloader.libraries.raw_access import ABSENT

_MOST_NEW_ITEMS = 1000  # a container with more goes whole
_ANCHORS = (type, types.ModuleType)


class _Pair:
    """An object, its node, and where it was first met. A module's key is its name."""

    __slots__ = ("holder", "is_shared", "key", "node", "owner")

    def __init__(self, owner: Any, node: Node, holder: _Pair | None, key: Key) -> None:
        self.owner, self.node, self.holder, self.key = owner, node, holder, key
        self.is_shared = False  # whether it has been met at another place too

    @property
    def place(self) -> Location:
        keys, pair = [self.key], self.holder
        while pair:
            keys.append(pair.key)
            pair = pair.holder
        return tuple(reversed(keys))


class LibraryDiff(NamedTuple):
    differ: LibraryDiffer
    entries: list[DiffEntry]


class LibraryDiffer:
    """It lasts as long as its baseline is true. One thread at a time calls it.

    It keeps none of the user's objects alive. A pair that may lead to one is let go after each
    pass, and is found again from its module or class.
    """

    def __init__(self) -> None:
        self.baseline = Baseline()
        self._packages: dict[str, list[str]] = {}
        self._contributors: dict[str, list[str]] = {}
        self._is_ahead = False
        self._begin()

    def _begin(self) -> None:
        self.kinds: set[int] = set()  # ids of the types that have been paired
        self._pairs: dict[Node, _Pair] = {}
        self._by_id: dict[int, _Pair] = {}
        self._generators: dict[int, tuple[_Pair, str]] = {}  # by id: a holder, and its attribute
        self._opaque: dict[int, tuple[_Pair, Key]] = {}  # the same, if the baseline has one there
        self._watch: ChangeDetector[_Pair] = ChangeDetector()
        self._suspects: dict[_Pair, None] = {}
        self._new_modules = dict(self.baseline.modules)
        self._found: dict[_Pair, list[DiffEntry]] = {}
        self._released: dict[Node, int] = {}  # with the id that each had
        # For one pass.
        self._reader = Fingerprinter()
        self._fresh: list[_Pair] = []  # whose differences it has found
        self._differing: dict[_Pair, set[Key]] = {}
        self._edges: collections.deque[tuple[_Pair, Key, Any, Node]] = collections.deque()
        self._doubtful: collections.deque[tuple[_Pair, Key, Any, Node]] = collections.deque()

    def extend_baseline(self, news: Baseline) -> None:
        self._new_modules.update(news.modules)
        self.baseline.modules.update(news.modules)
        self.baseline.nodes.update(news.nodes)
        self.baseline.failures.update(news.failures)
        self.baseline.loggers.update(news.loggers)
        self._suspects.update((self._pairs[n], None) for n in news.nodes if n in self._pairs)
        self._contributors.clear()
        for name in news.modules:
            self._packages.setdefault(library_modules.package_of(name), []).append(name)

    def modules_of(self, package: str) -> list[str]:
        return [
            name
            for name in self._packages.get(package, ())
            if self.baseline.modules[name] in self._pairs
        ]

    def contributors(self, module: str) -> list[str]:
        if module not in self._contributors:
            self._contributors[module] = self.baseline.contributors(module)
        return self._contributors[module]

    def is_paired(self, value: Any) -> bool:
        return id(value) in self._by_id and not issubclass(type(value), raw_access.FROZEN)

    def place_of(self, value: Any) -> Location | None:
        """Where a clean interpreter has its counterpart."""
        return self._by_id[id(value)].place if self.is_paired(value) else None

    def holder_of(self, generator: Any) -> Location | None:
        """An attribute that now holds this generator of random numbers. Those are not paired."""
        return self._place_among(self._generators, generator)

    def place_of_opaque(self, value: Any) -> Location | None:
        """Where an import has put something that may not pickle, such as an iterator."""
        return self._place_among(self._opaque, value)

    def _place_among(self, holders: Mapping[int, tuple[_Pair, Key]], value: Any) -> Location | None:
        pair, key = holders.get(id(value), (None, ""))
        if pair and self._by_id.get(id(pair.owner)) is pair:
            is_there = diff_entries.part_of(pair.owner, key, reader := Fingerprinter()) is value
            reader.forget()
            return (*pair.place, key) if is_there else None
        return None

    @contextlib.contextmanager
    def diff(self, left_out: Container[str]) -> Iterator[LibraryDiff]:
        """`left_out` are top-level packages."""
        with self._whole_or_anew():
            found = self._differences()
        try:
            yield LibraryDiff(
                self, [each for each in found if each.location[0].partition(".")[0] not in left_out]
            )
        finally:
            with self._whole_or_anew():
                self._let_go()

    def compare_ahead(self, is_still_true: Callable[[], bool]) -> None:
        """A pass on a thread of its own, so that the next survey is quick.

        It is thrown away unless the baseline `is_still_true` at its end.
        """
        self._is_ahead = True
        try:
            with self.diff(()):
                pass
        finally:
            self._is_ahead = False
        if not is_still_true():
            self._begin()

    @contextlib.contextmanager
    def _whole_or_anew(self) -> Iterator[None]:
        # A first pass makes many objects, and no garbage. The user's code would notice a pause.
        with contextlib.nullcontext() if self._is_ahead else gc_control.paused():
            try:
                yield
            except BaseException:
                self._begin()
                raise

    def _differences(self) -> list[DiffEntry]:
        self._explore([*self._suspects, *self._watch.take_suspects()])
        for name, module in library_modules.compared_modules().items() if self._new_modules else ():
            if (node := self._new_modules.get(name)) and node not in self._pairs:
                self._explore([self._pair(module, node, None, name)])
        if any(
            self._by_id.get(was) is not self._pairs.get(n, n) for n, was in self._released.items()
        ):
            self._explore(self._watch.take_all())  # they may still hold the one that was replaced
        self._watch.add_functions(self._reader.plain_functions)
        self._conclude()
        self._reader.forget()
        self._new_modules = {
            n: node for n, node in self._new_modules.items() if n not in sys.modules
        }
        self._released = {}
        return diff_entries.without_hash_order(
            [each for found in self._found.values() for each in found]
        )

    def _let_go(self) -> None:
        exposed: dict[_Pair, None] = {}
        fresh, self._fresh = self._fresh, []
        for pair in fresh:
            if not all(difference.is_harmless(self._by_id) for difference in self._found[pair]):
                while pair.holder and not issubclass(type(pair.owner), _ANCHORS):
                    exposed[pair], pair = None, pair.holder
                exposed[pair] = None
        for pair in exposed:
            self._found.pop(pair, None)
            self._watch.note_restless(pair)
            if pair.holder and not issubclass(type(pair.owner), _ANCHORS):
                self._released[pair.node] = id(pair.owner)
                self._unpair(pair)
            else:
                self._suspects[pair] = None
        self._suspects.update(dict.fromkeys(self._watch.drop(exposed.keys())))

    def _pair(self, owner: Any, node: Node, holder: _Pair | None, key: Key) -> _Pair:
        pair = self._pairs.setdefault(node, _Pair(owner, node, holder, key))
        pair.owner, pair.holder, pair.key = owner, holder, key
        self._by_id[id(owner)] = pair
        self.kinds.add(id(type(owner)))
        return pair

    def _unpair(self, pair: _Pair) -> None:
        self._by_id.pop(id(pair.owner), None)
        self._found.pop(pair, None)
        self._differing.pop(pair, None)
        pair.owner = ABSENT

    def _explore(self, suspects: list[_Pair]) -> None:
        """Objects that agree with their counterparts are paired first.

        Otherwise `library.mode = modes.B` could pair B with the baseline's A, and edit A to match.
        """
        for pair in dict.fromkeys(suspects):
            self._suspects.pop(pair, None)
            if pair.owner is not ABSENT:
                self._examine(pair)
            while self._edges or self._doubtful:
                is_last_call = not self._edges
                self._follow(*(self._edges or self._doubtful).popleft(), is_last_call)

    def _follow(self, holder: _Pair, key: Key, value: Any, node: Node, is_last_call: bool) -> None:
        pair, rival = self._by_id.get(id(value)), self._pairs.get(node)
        if rival and not (pair or is_last_call) and _gives_way(rival, holder, key):
            self._unpair(rival)
        if pair and pair is rival:
            pair.is_shared |= (holder, key) != (pair.holder, pair.key)
            if not holder.holder and pair.holder and _is_a_better_home(holder, pair):
                pair.holder, pair.key = holder, key
        elif pair or (rival and rival.owner is not ABSENT):
            self._differing.setdefault(holder, set()).add(key)
        else:
            is_sure = is_last_call or issubclass(type(value), type)
            pair = self._pair(value, node, holder, key)
            if not self._examine(pair, only_if_alike=not is_sure):
                self._unpair(pair)
                if self._is_another_value(value, node):
                    self._differing.setdefault(holder, set()).add(key)
                else:
                    self._doubtful.append((holder, key, value, node))

    def _examine(self, pair: _Pair, only_if_alike: bool = False) -> bool:
        owner, (before, nodes) = pair.owner, self.baseline.read(pair.node)
        self._found.pop(pair, None)
        self._differing.pop(pair, None)
        if self._is_ahead and issubclass(type(owner), raw_access.PER_THREAD):
            self._suspects[pair] = None  # only the starting thread's values count
            return True
        if type(owner) in (dict, list, set) and len(owner) > len(before) + _MOST_NEW_ITEMS:
            if not only_if_alike:
                self._differing[pair] = {WHOLE}
            return not only_if_alike
        self._watch.add(pair, owner)
        seen = self._reader.describe(owner)
        is_ordered = issubclass(type(owner), raw_access.ORDERED)
        is_alike = seen.tokens == before and not (is_ordered and [*seen.tokens] != [*before])
        if only_if_alike and not is_alike:
            self._watch.drop_last()
            return False
        if seen.is_per_thread:
            self._watch.drop_last()
            self._suspects[pair] = None
        else:
            self._watch.add_to_last(seen.natives)
        for name, part in seen.parts.items() if seen.natives else ():
            if type(name) is str and random_seeds.engine_of(part) is not None:
                self._generators[id(part)] = pair, name
                self.kinds.add(id(type(part)))
        for key in seen.opaque:
            if seen.tokens[key] == before.get(key):
                self._opaque[id(seen.parts[key])] = pair, key
        if not is_alike:
            keys = seen.tokens.keys() | before.keys()
            self._differing[pair] = {
                k for k in keys if seen.tokens.get(k, ABSENT) != before.get(k, ABSENT)
            }
        for key in seen.open:
            if key in nodes and (is_alike or seen.tokens[key] == before[key]):
                edge = pair, key, seen.parts[key], nodes[key]
                if not _has_namesakes(key, before, seen.tokens):
                    self._edges.append(edge)
                elif issubclass(
                    type(owner), raw_access.SEQUENCES
                ):  # elsewhere, hashes decide the order
                    self._doubtful.append(edge)
        return True

    def _is_another_value(self, value: Any, node: Node) -> bool:
        """What hashes by its contents is replaced, not edited. It may only have filled caches."""
        if not checksums.hashes_by_value(value) or issubclass(type(value), enum.Enum):
            return False
        now, (before, _) = self._reader.describe(value).tokens, self.baseline.read(node)
        return any(
            now.get(key, token) != token for key, token in before.items() if token is not None
        )

    def _conclude(self) -> None:
        differing, self._differing = self._differing, {}
        for pair in list(differing):
            while pair.holder and issubclass(type(pair.owner), raw_access.FROZEN):
                differing.pop(pair, None)  # another must take the place of a tuple
                self._suspects[pair] = None
                earlier = (found.location[-1] for found in self._found.get(pair.holder, ()))
                differing.setdefault(pair.holder, set(earlier)).add(pair.key)
                pair = pair.holder
        self._fresh = [*differing]
        for pair, keys in differing.items():
            self._watch.note_restless(pair)
            before, nodes = self.baseline.read(pair.node)
            if WHOLE not in keys and not issubclass(type(pair.owner), raw_access.SEQUENCES):
                keys = self._true_keys(pair.owner, keys, before, nodes)
            self._found[pair] = diff_entries.entries_at(
                pair.place, pair.owner, keys, before, self._reader
            )

    def _true_keys(
        self, owner: Any, keys: set[Key], before: dict[Key, Fingerprint], nodes: dict[Key, Node]
    ) -> set[Key]:
        """Labels can mislead where the members of a set, or the keys of a table, are objects."""
        if not issubclass(type(owner), raw_access.CONTAINERS):
            return keys
        now = self._reader.items(owner)
        unsure = {key for key in keys if _has_namesakes(key, before, now) and (key[0], 0) in before}
        grown = {key[0] for key in unsure if key not in before}
        if type(owner) is not set:
            return keys - (unsure & before.keys())
        pairs = {key: self._by_id.get(id(member)) for key, (member, _) in now.items()}
        gone = {nodes[key]: key for key in keys - now.keys() if key in nodes}
        # One that has changed inside is the same member still.
        kept = {key: gone[pair.node] for key, pair in pairs.items() if pair and pair.node in gone}
        new = {key for key, pair in pairs.items() if key[0] in grown and not pair}
        return keys - unsure - {*kept, *kept.values()} | new


def _has_namesakes(key: Key, before: Container[Key], now: Container[Key]) -> bool:
    return type(key) is tuple and ((key[0], 1) in before or (key[0], 1) in now)


def _gives_way(replaced: _Pair, holder: _Pair, key: Key) -> bool:
    """To what is now at its only place, which a first pass would have paired instead."""
    is_data = not object_graph.is_code(replaced.owner)
    return is_data and not replaced.is_shared and (holder, key) == (replaced.holder, replaced.key)


def _is_a_better_home(module: _Pair, pair: _Pair) -> bool:
    """Than another library's registry, or a place that only a label leads to."""
    value = pair.owner
    definition = value if issubclass(type(value), (type, types.FunctionType)) else type(value)
    by_label = any(type(key) is tuple and type(key[0]) is tuple for key in pair.place)
    return by_label or bool(module.key == definition.__module__)
