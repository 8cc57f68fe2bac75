"""Compares this process's libraries with the baseline. It runs in the parent, at each start.

The walk begins at each module, and follows the live objects and the baseline's graph in step. Each
*composite* object, meaning one with parts that can change, is *paired* with one node of that graph,
and no node with two objects. A part differs if its fingerprint does, or if the part is not the
object paired with the baseline's part.

Once a pair has been compared, `ChangeDetector` watches it, and it is read again only if it changes.
"""

from __future__ import annotations

import collections
import contextlib
import enum
import functools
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
from nbsafeloader.libraries.fingerprints import Fingerprint, Fingerprinter, Key, ObjectDescription
from nbsafeloader.libraries.raw_access import ABSENT

_MOST_NEW_ITEMS = 1000  # a container that has gained more is sent whole


class LibraryDiff(NamedTuple):
    """The result of one comparison. It is valid only inside `LibraryDiffer.diff()`."""

    differ: LibraryDiffer
    entries: list[DiffEntry]


class _Pair:
    """A live object, its node in the baseline, and the parent and key under which it was found.

    A module has no parent, and its key is its name. `owner` is ABSENT while the node is unpaired.
    """

    __slots__ = ("is_shared", "key", "node", "owner", "parent")

    def __init__(self, owner: Any, node: Node, parent: _Pair | None, key: Key) -> None:
        self.owner, self.node, self.parent, self.key = owner, node, parent, key
        self.is_shared = False  # whether the object has been met at another location too

    @property
    def location(self) -> Location:
        keys, pair = [self.key], self.parent
        while pair:
            keys.append(pair.key)
            pair = pair.parent
        return tuple(reversed(keys))

    @property
    def is_anchor(self) -> bool:
        """Whether this is a module or a class, which stays paired when its parts are released."""
        return not self.parent or issubclass(type(self.owner), (type, types.ModuleType))


# A step that the walk has yet to take: a parent, a key, and the live part and the node there.
_Edge = tuple[_Pair, Key, Any, Node]


class LibraryDiffer:
    """Owns a baseline, and the pairing of this process's objects with it.

    It lives as long as that baseline is valid, and one thread at a time calls it. It keeps none of
    the user's objects alive: a pair that may lead to one is released after each diff, and the next
    diff finds it again from its module or class.
    """

    def __init__(self) -> None:
        self.baseline = Baseline()
        self._modules_by_package: dict[str, list[str]] = {}
        self.modules_registered_in = functools.cache(self.baseline.modules_registered_in)
        self._is_in_background = False
        self._reset()

    def _reset(self) -> None:
        """Forget all pairs, so that the next diff compares everything."""
        self.type_ids: set[int] = set()  # of the objects that may have a location
        self._by_node: dict[Node, _Pair] = {}
        self._by_id: dict[int, _Pair] = {}
        # Objects that are never paired, but have a location. By id, each one's owner and key.
        self._generators: dict[int, tuple[_Pair, Key]] = {}
        self._opaque: dict[int, tuple[_Pair, Key]] = {}
        self._detector: ChangeDetector[_Pair] = ChangeDetector()
        self._unwatched: dict[_Pair, None] = {}  # so the next diff compares them in any case
        self._new_modules = dict(self.baseline.modules)  # which have yet to be walked
        self._entries: dict[_Pair, list[DiffEntry]] = {}
        self._released: dict[Node, int] = {}  # with the id of the object that each node had
        # The rest is for one diff.
        self._fingerprinter = Fingerprinter()
        self._differing_keys: dict[_Pair, set[Key]] = {}
        self._with_new_entries: list[_Pair] = []
        self._edges: collections.deque[_Edge] = collections.deque()
        self._deferred_edges: collections.deque[_Edge] = collections.deque()

    def extend_baseline(self, addition: Baseline) -> None:
        self._new_modules.update(addition.modules)
        self.baseline.modules.update(addition.modules)
        self.baseline.nodes.update(addition.nodes)
        self.baseline.failures.update(addition.failures)
        self.baseline.loggers.update(addition.loggers)
        redescribed = (self._by_node[node] for node in addition.nodes if node in self._by_node)
        self._unwatched.update(dict.fromkeys(redescribed))
        self.modules_registered_in.cache_clear()
        for name in addition.modules:
            self._modules_by_package.setdefault(library_modules.package_of(name), []).append(name)

    @contextlib.contextmanager
    def diff(self, left_out: Container[str]) -> Iterator[LibraryDiff]:
        """Compare the libraries, and yield what differs outside the top-level packages `left_out`.

        When the block ends, whatever may keep the user's objects alive is released.
        """
        with self._updating():
            entries = self._compare()
        try:
            entries = [
                each for each in entries if each.location[0].partition(".")[0] not in left_out
            ]
            yield LibraryDiff(self, entries)
        finally:
            with self._updating():
                self._release_user_objects()

    def compare_ahead(self, is_still_true: Callable[[], bool]) -> None:
        """Run a diff on a background thread, so that the next one is quick.

        The work is thrown away unless the baseline `is_still_true` at the end.
        """
        self._is_in_background = True
        try:
            with self.diff(()):
                pass
        finally:
            self._is_in_background = False
        if not is_still_true():
            self._reset()

    # Questions about the last diff

    def is_paired(self, value: Any) -> bool:
        """Whether `value` is a mutable object that a child's import of its library makes too."""
        return id(value) in self._by_id and not issubclass(type(value), raw_access.IMMUTABLE)

    def location_of(self, value: Any) -> Location | None:
        """Return where a freshly imported library has the counterpart of `value`, if anywhere."""
        return self._by_id[id(value)].location if self.is_paired(value) else None

    def location_of_generator(self, generator: Any) -> Location | None:
        """Return the library attribute that holds this random generator now, if any does."""
        return self._location_among(self._generators, generator)

    def location_of_opaque(self, value: Any) -> Location | None:
        """Return where an import has put a value that may not pickle, such as an iterator."""
        return self._location_among(self._opaque, value)

    def _location_among(
        self, owners: Mapping[int, tuple[_Pair, Key]], value: Any
    ) -> Location | None:
        pair, key = owners.get(id(value), (None, ""))
        if not pair or self._by_id.get(id(pair.owner)) is not pair:
            return None
        fingerprinter = Fingerprinter()
        is_still_there = diff_entries.get_part(pair.owner, key, fingerprinter) is value
        fingerprinter.clear()
        return (*pair.location, key) if is_still_there else None

    def loaded_modules_of(self, package: str) -> list[str]:
        """Return the modules of `package` that both the baseline and this process have."""
        names = self._modules_by_package.get(package, ())
        return [name for name in names if self.baseline.modules[name] in self._by_node]

    # The walk

    @contextlib.contextmanager
    def _updating(self) -> Iterator[None]:
        """Guard a change to the pairs. After an error or an interrupt, they are all forgotten."""
        # A first diff makes many objects and no garbage, so the collector is paused. In the
        # background it is not, since the user's code would notice.
        with contextlib.nullcontext() if self._is_in_background else gc_control.paused():
            try:
                yield
            except BaseException:
                self._reset()
                raise

    def _compare(self) -> list[DiffEntry]:
        """Compare the pairs that may have changed and the new modules, and return all entries."""
        self._explore([*self._unwatched, *self._detector.take_suspects()])
        if self._new_modules:
            for name, module in library_modules.compared_modules().items():
                if (node := self._new_modules.get(name)) and node not in self._by_node:
                    self._explore([self._pair(module, node, None, name)])
        if any(self._by_id.get(was) is not self._by_node[n] for n, was in self._released.items()):
            # A released object has been replaced, and any other object may still hold the old one.
            self._explore(self._detector.take_all())
        self._detector.watch_functions(self._fingerprinter.simple_functions)
        self._make_entries()
        self._fingerprinter.clear()
        self._new_modules = {
            name: node for name, node in self._new_modules.items() if name not in sys.modules
        }
        self._released = {}
        entries = [entry for of_pair in self._entries.values() for entry in of_pair]
        return diff_entries.without_hash_order_noise(entries)

    def _explore(self, pairs: list[_Pair]) -> None:
        """Compare these pairs, and walk on to all the unpaired objects that they lead to.

        Objects that equal their nodes are paired first, and the others are deferred. Otherwise
        `library.mode = modes.B` could pair B with the baseline's A, and the child would edit its A.
        """
        for pair in dict.fromkeys(pairs):
            self._unwatched.pop(pair, None)
            if pair.owner is not ABSENT:
                self._compare_pair(pair)
            while self._edges or self._deferred_edges:
                is_deferred = not self._edges
                self._follow(*(self._edges or self._deferred_edges).popleft(), is_deferred)

    def _follow(self, parent: _Pair, key: Key, value: Any, node: Node, is_deferred: bool) -> None:
        """Pair `value` with `node` if both are free. Otherwise check that they are a pair."""
        of_value, of_node = self._by_id.get(id(value)), self._by_node.get(node)
        if of_node and not (of_value or is_deferred) and _has_been_replaced(of_node, parent, key):
            self._unpair(of_node)
        if of_value and of_value is of_node:
            of_value.is_shared |= (parent, key) != (of_value.parent, of_value.key)
            if not parent.parent and of_value.parent and _is_a_better_parent(parent, of_value):
                of_value.parent, of_value.key = parent, key
        elif of_value or (of_node and of_node.owner is not ABSENT):
            self._differing_keys.setdefault(parent, set()).add(key)
        else:
            is_certain = is_deferred or issubclass(type(value), type)
            pair = self._pair(value, node, parent, key)
            if not self._compare_pair(pair, only_if_equal=not is_certain):
                self._unpair(pair)
                if self._is_a_replacement(value, node):
                    self._differing_keys.setdefault(parent, set()).add(key)
                else:
                    self._deferred_edges.append((parent, key, value, node))

    def _compare_pair(self, pair: _Pair, only_if_equal: bool = False) -> bool:
        """Record which keys of a pair differ, watch its object, and queue its composite parts.

        With `only_if_equal`, do none of that for a pair that differs, and return False.
        """
        owner, (before, child_nodes) = pair.owner, self.baseline.read(pair.node)
        self._entries.pop(pair, None)
        self._differing_keys.pop(pair, None)
        is_per_thread = issubclass(type(owner), raw_access.PER_THREAD)
        if self._is_in_background and is_per_thread:
            self._unwatched[pair] = None  # only the values of the thread that starts a child count
            return True
        if type(owner) in (dict, list, set) and len(owner) > len(before) + _MOST_NEW_ITEMS:
            if not only_if_equal:
                self._differing_keys[pair] = {WHOLE}
            return not only_if_equal

        self._detector.watch(pair, owner)
        description = self._fingerprinter.describe(owner)
        now, is_ordered = description.fingerprints, issubclass(type(owner), raw_access.ORDERED)
        is_equal = now == before and not (is_ordered and [*now] != [*before])
        if only_if_equal and not is_equal:
            self._detector.unwatch_last()
            return False
        if is_per_thread:
            self._detector.unwatch_last()
            self._unwatched[pair] = None
        else:
            self._detector.watch_natives(description.natives)
        if description.natives or description.opaque_keys:
            self._locate_unpaired_parts(pair, description, before)
        if not is_equal:
            keys = now.keys() | before.keys()
            self._differing_keys[pair] = {
                key for key in keys if now.get(key, ABSENT) != before.get(key, ABSENT)
            }

        for key in description.composite_keys:
            if key in child_nodes and (is_equal or now[key] == before[key]):
                edge = pair, key, description.parts[key], child_nodes[key]
                if not _is_ambiguous(key, before, now):
                    self._edges.append(edge)
                elif issubclass(type(owner), raw_access.SEQUENCES):
                    # In other containers, hashes decide the order of items with one label.
                    self._deferred_edges.append(edge)
        return True

    def _locate_unpaired_parts(
        self, pair: _Pair, description: ObjectDescription, before: dict[Key, Fingerprint]
    ) -> None:
        """Record a pair's random generators, and those opaque parts that the baseline has too."""
        for key, part in description.parts.items() if description.natives else ():
            if type(key) is str and random_seeds.engine_of(part) is not None:
                self._generators[id(part)] = pair, key
                self.type_ids.add(id(type(part)))
        for key in description.opaque_keys:
            if description.fingerprints[key] == before.get(key):
                self._opaque[id(description.parts[key])] = pair, key

    def _is_a_replacement(self, value: Any, node: Node) -> bool:
        """Whether `value`, which differs from `node`, is another object and not an edited one.

        An object that hashes by its contents is never edited. It may only have filled its caches,
        which are absent or None in the baseline.
        """
        if not checksums.hashes_by_value(value) or issubclass(type(value), enum.Enum):
            return False
        now = self._fingerprinter.describe(value).fingerprints
        before, _ = self.baseline.read(node)
        return any(now.get(key, old) != old for key, old in before.items() if old is not None)

    def _pair(self, owner: Any, node: Node, parent: _Pair | None, key: Key) -> _Pair:
        pair = self._by_node.setdefault(node, _Pair(owner, node, parent, key))
        pair.owner, pair.parent, pair.key = owner, parent, key
        self._by_id[id(owner)] = pair
        self.type_ids.add(id(type(owner)))
        return pair

    def _unpair(self, pair: _Pair) -> None:
        self._by_id.pop(id(pair.owner), None)
        self._entries.pop(pair, None)
        self._differing_keys.pop(pair, None)
        pair.owner = ABSENT

    # After the walk

    def _make_entries(self) -> None:
        """Turn the differing keys that the walk has found into `DiffEntry` objects."""
        differing, self._differing_keys = self._differing_keys, {}
        for pair in list(differing):
            # A child cannot edit a tuple or the like, so it must replace that in its parent.
            while pair.parent and issubclass(type(pair.owner), raw_access.IMMUTABLE):
                differing.pop(pair, None)
                self._unwatched[pair] = None
                earlier = (entry.location[-1] for entry in self._entries.get(pair.parent, ()))
                differing.setdefault(pair.parent, set(earlier)).add(pair.key)
                pair = pair.parent
        self._with_new_entries = [*differing]
        for pair, keys in differing.items():
            self._detector.mark_volatile(pair)
            before, child_nodes = self.baseline.read(pair.node)
            if WHOLE not in keys and not issubclass(type(pair.owner), raw_access.SEQUENCES):
                keys = self._resolve_labels(pair.owner, keys, before, child_nodes)
            self._entries[pair] = diff_entries.entries_at(
                pair.location, pair.owner, keys, before, self._fingerprinter
            )

    def _resolve_labels(
        self, owner: Any, keys: set[Key], before: dict[Key, Fingerprint], nodes: dict[Key, Node]
    ) -> set[Key]:
        """Correct the differing `keys` of a set or a mapping whose members or keys are objects.

        Labels can mislead there: two objects may share one, and editing an object changes its own.
        """
        if not issubclass(type(owner), raw_access.CONTAINERS):
            return keys
        now = self._fingerprinter.items(owner)
        unsure = {key for key in keys if _is_ambiguous(key, before, now) and (key[0], 0) in before}
        if type(owner) is not set:
            return keys - (unsure & before.keys())
        pairs = {key: self._by_id.get(id(member)) for key, (member, _) in now.items()}
        # A member that has been edited has a new label, but is still the same member.
        gone = {nodes[key]: key for key in keys - now.keys() if key in nodes}
        edited = {key: gone[pair.node] for key, pair in pairs.items() if pair and pair.node in gone}
        # Where a label has more members than before, the unpaired ones are new.
        grown_labels = {key[0] for key in unsure if key not in before}
        new = {key for key, pair in pairs.items() if key[0] in grown_labels and not pair}
        return keys - unsure - {*edited, *edited.values()} | new

    def _release_user_objects(self) -> None:
        """Drop the entries that may keep the user's objects alive, and the pairs that hold them."""
        released: dict[_Pair, None] = {}
        pairs, self._with_new_entries = self._with_new_entries, []
        for pair in pairs:
            if not all(entry.is_safe_to_keep(self._by_id) for entry in self._entries[pair]):
                while pair.parent and not pair.is_anchor:
                    released[pair], pair = None, pair.parent
                released[pair] = None
        for pair in released:
            self._entries.pop(pair, None)
            self._detector.mark_volatile(pair)
            if pair.is_anchor:
                self._unwatched[pair] = None
            else:
                self._released[pair.node] = id(pair.owner)
                self._unpair(pair)
        self._unwatched.update(dict.fromkeys(self._detector.unwatch(released.keys())))


def _is_ambiguous(key: Key, before: Container[Key], now: Container[Key]) -> bool:
    """Whether `key` is that of an item whose label another item has too."""
    return type(key) is tuple and ((key[0], 1) in before or (key[0], 1) in now)


def _has_been_replaced(pair: _Pair, parent: _Pair, key: Key) -> bool:
    """Whether a pair's only location is this one, where another object has now been found.

    The node then goes to that other object, as it would have in a first diff. Code keeps its node.
    """
    is_data = not object_graph.is_code(pair.owner)
    return is_data and not pair.is_shared and (parent, key) == (pair.parent, pair.key)


def _is_a_better_parent(module: _Pair, pair: _Pair) -> bool:
    """Whether an attribute of `module` is a better location for a pair than the one that it has.

    The defining module is better than another library's registry, and any module is better than a
    location that only an object's label leads to.
    """
    value = pair.owner
    definition = value if issubclass(type(value), (type, types.FunctionType)) else type(value)
    is_by_label = any(type(key) is tuple and type(key[0]) is tuple for key in pair.location)
    return is_by_label or bool(module.key == definition.__module__)
