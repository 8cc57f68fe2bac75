"""Sets that iterate, in a child, in the order that they had in the parent, as they do under fork.

A set's order follows its members' hashes, and each interpreter hashes strings differently. Only a
subclass can keep the order, so these pass for `set` and `frozenset` wherever Python lets them.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Iterator
from typing import Any

from nbsafeloader.base.pickle_steps import Reduced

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
