"""Preserve two things that pickle loses, and fork keeps: a set's order, and a NaN's identity.

A set's order follows its members' hashes, and each interpreter hashes strings differently. Only a
subclass can keep the order, so ours pass for `set` and `frozenset` wherever Python lets them. A NaN
equals nothing, so a list or a dict finds one only by identity.

The C pickler's one hook for sets and floats is `persistent_id`, which costs a call for every
object. So data is pickled without that hook, and again with it if it holds such a set or a NaN.
"""

from __future__ import annotations

import functools
import gc
import importlib
import io
import itertools
import operator
import pickle
import struct
from collections.abc import Iterable, Iterator
from typing import Any

from nbsafeloader.base.objects import object_graph, origins
from nbsafeloader.base.pickle_steps import Reduced
from nbsafeloader.pickling import modules

_HASHED_ALIKE = frozenset({bool, int, float})  # types whose hashes are equal in every process


class _EqualsItsBase(type):
    """Makes a class equal to its base, for `type(x) == set` and for tables keyed by type."""

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.__base__

    def __hash__(cls) -> int:
        return hash(cls.__base__)


class OrderedSet(set[Any], metaclass=_EqualsItsBase):
    """A set with a given order, after which come the members that are added later.

    Only `empty_set` creates one. Operators, and calling the class, give a plain set.
    """

    __slots__ = ("_last_first",)
    _last_first: list[Any]  # the order, reversed. It may list members that were removed since.

    def __new__(cls, *members: Iterable[Any]) -> Any:
        return set(*members)

    def __iter__(self) -> Iterator[Any]:
        kept = filter(self.__contains__, reversed(self._last_first))
        in_order = itertools.chain(kept, self._added())
        # The set's own iterator ends the loop, and raises if the loop changes the set's size.
        return map(operator.itemgetter(1), zip(set.__iter__(self), in_order, strict=False))

    def _added(self) -> Iterator[Any]:
        yield from self.difference(self._last_first)

    def pop(self) -> Any:
        while self._last_first:
            if (member := self._last_first.pop()) in self:
                self.remove(member)
                return member
        return set.pop(self)

    def copy(self) -> Any:
        fill(copied := empty_set(), list(self))
        return copied

    def __reduce__(self) -> Reduced:
        return set, (list(self),)  # a file that a child saves must not name this class

    def __repr__(self) -> str:
        return f"{{{repr(list(self))[1:-1]}}}" if self else "set()"


class OrderedFrozenSet(frozenset[Any], metaclass=_EqualsItsBase):
    """A frozenset with a given order. Only `frozen_set` creates one."""

    __slots__ = ("_members",)
    _members: list[Any]

    def __new__(cls, *members: Iterable[Any]) -> Any:
        return frozenset(*members)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._members)

    def copy(self) -> Any:
        return self

    def __reduce__(self) -> Reduced:
        return frozenset, (self._members,)

    def __repr__(self) -> str:
        return f"frozenset({{{repr(self._members)[1:-1]}}})"


OrderedSet.__name__, OrderedFrozenSet.__name__ = "set", "frozenset"  # as error messages show them


def would_lose_its_order(members: Any) -> bool:
    """Return whether a pickle of this plain set or frozenset may load in another order."""
    if len(members) < 2:
        return False
    listed = list(members)
    is_alike = _HASHED_ALIKE.issuperset(map(type, listed)) and all(map(operator.eq, listed, listed))
    return not is_alike or list(set(listed)) != listed


def reduce_in_order(members: Any) -> Reduced:
    """Return a `__reduce__` value that rebuilds a set or frozenset with its present order."""
    if isinstance(members, frozenset):
        return frozen_set, (list(members),)
    return empty_set, (), list(members), None, None, fill  # a member may refer to the set


def empty_set() -> OrderedSet:
    made = set.__new__(OrderedSet)
    made._last_first = []
    return made


def fill(empty: OrderedSet, members: list[Any]) -> None:
    """Add `members` to a new OrderedSet, in this order."""
    empty.update(members)
    empty._last_first = members[::-1]


def frozen_set(members: list[Any]) -> OrderedFrozenSet:
    made = frozenset.__new__(OrderedFrozenSet, members)
    made._members = members
    return made


_HOOKED_TYPES = frozenset({float, set, frozenset})
_NAN_MODULES = ("math", "cmath", "numpy")  # `x is np.nan` must hold with the child's own
_DOUBLE = struct.Struct(">d")
_PICKLED_NANS = (pickle.BINFLOAT + b"\x7f\xf8" + bytes(6), pickle.BINFLOAT + b"\xff\xf8" + bytes(6))
_PICKLED_SETS = (pickle.EMPTY_SET + pickle.MEMOIZE + pickle.MARK, pickle.FROZENSET + pickle.MEMOIZE)
_MAX_SEARCHED_OBJECTS, _MAX_SEARCHED_ITEMS = 300, 20


class SetInOrder:
    """Loads as a set that iterates in the order that `members` has here."""

    def __init__(self, members: Any) -> None:
        self.members = members

    def __reduce__(self) -> Reduced:
        return reduce_in_order(self.members)


class SetAndNanHook:
    """One pickler's `persistent_id` method, and the ids that it has given out."""

    def __init__(self) -> None:
        # Each object and its persistent id, by `id()`. The object is held, so `id()` stays unique.
        self.persistent_ids: dict[int, tuple[Any, Any]] = {}
        self._nan_modules = {id(origins.find_loaded(name, "nan")): name for name in _NAN_MODULES}

    def persistent_id(self, value: Any) -> Any:
        kind = type(value)
        if kind is float:
            if value == value:
                return None
        elif kind is not set and kind is not frozenset:
            return None
        if id(value) not in self.persistent_ids:
            self.persistent_ids[id(value)] = value, self._make_id(value)
        return self.persistent_ids[id(value)][1]

    def _make_id(self, value: Any) -> Any:
        """Return a `SetInOrder`, a NaN's module, a NaN's bits with a serial number, or None."""
        if type(value) is not float:
            return SetInOrder(value) if would_lose_its_order(value) else None
        serial = b"%d" % len(self.persistent_ids)
        return self._nan_modules.get(id(value)) or _DOUBLE.pack(value) + serial

    def exempt_native_state(self, kind: type, state: tuple[Any, ...]) -> None:
        """Keep plain the sets in the state of a compiled class, which may accept no subclass."""
        parts = [*state, *_in_tuples(state)]
        found = [each for each in (*parts, *_in_tuples(parts)) if type(each) in (set, frozenset)]
        if found and any(modules.is_extension_module(base.__module__) for base in kind.__mro__):
            self.persistent_ids.update({id(each): (each, None) for each in found})


def load_persistent_id(persistent_id: Any, nans: dict[bytes, float]) -> Any:
    """Return the value for a persistent id. `nans` holds those that this unpickler has made."""
    if type(persistent_id) is str:
        return importlib.import_module(persistent_id).nan
    if type(persistent_id) is not bytes:
        return persistent_id
    if persistent_id not in nans:
        (nans[persistent_id],) = _DOUBLE.unpack_from(persistent_id)
    return nans[persistent_id]


def found_near_roots(roots: dict[str, Any]) -> bool:
    """Whether the nearest objects need the hook. This quick look usually saves pickling twice."""

    def parts_of(owner: Any) -> Iterator[tuple[object_graph.PathStep, Any]]:
        for step, part in object_graph.all_parts(owner, _MAX_SEARCHED_ITEMS):
            if type(part) not in object_graph.SCALAR_TYPES or part != part:
                yield step, part

    nearby = object_graph.nearest_objects(roots, _MAX_SEARCHED_OBJECTS, opening=parts_of)
    return any(map(_needs_hook, (each for each in nearby if type(each) in _HOOKED_TYPES)))


def found_in_pickle(pickled: bytes, start: int, pickler: pickle.Pickler) -> bool:
    """Whether what was written from `start` on, without the hook, needed the hook."""
    if any(pickled.find(each, start) >= 0 for each in _PICKLED_NANS):
        return True
    if all(pickled.find(each, start) < 0 for each in _PICKLED_SETS):
        return False
    # Numbers and text may hold those few bytes by chance. The memo has every set that was written.
    if _gc_sees_memo():
        written = gc.get_referents(pickler)
    else:
        written = [value for _, value in pickler.memo.copy().values()]
    are_sets = map(_HOOKED_TYPES.__contains__, map(type, written))
    return any(map(_needs_hook, itertools.compress(written, are_sets)))


@functools.cache
def _gc_sees_memo() -> bool:
    """Whether `gc` lists a pickler's memo, as later Pythons do. That is quicker than a copy."""
    (pickler := pickle.Pickler(io.BytesIO())).dump(sample := bytearray())
    return any(each is sample for each in gc.get_referents(pickler))


def _needs_hook(value: Any) -> bool:
    if type(value) is float:
        return value != value
    return would_lose_its_order(value)


def _in_tuples(values: Iterable[Any]) -> Iterator[Any]:
    return itertools.chain.from_iterable(each for each in values if type(each) is tuple)
