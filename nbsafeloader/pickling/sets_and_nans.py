"""What pickle loses of built-in values: the order of a set, and which NaN is which.

A NaN equals nothing, so a list or a dict finds one only by identity. The C pickler's one hook for
sets and floats is `persistent_id`, which costs a call for every object. So data is pickled without
that hook, and again with it if the pickle turns out to hold one of them.
"""

from __future__ import annotations

import functools
import gc
import importlib
import io
import itertools
import pickle
import struct
import sys
from collections.abc import Iterable, Iterator
from importlib.machinery import EXTENSION_SUFFIXES
from typing import Any

from nbsafeloader.base.objects import object_graph, origins
from nbsafeloader.base.pickle_steps import Reduced
from nbsafeloader.pickling import ordered_sets

_HOOKED = frozenset({float, set, frozenset})
_HOMES_OF_NAN = ("math", "cmath", "numpy")  # `x is np.nan` must hold with the child's own
_DOUBLE = struct.Struct(">d")
_PICKLED_NANS = (pickle.BINFLOAT + b"\x7f\xf8" + bytes(6), pickle.BINFLOAT + b"\xff\xf8" + bytes(6))
_PICKLED_SETS = (pickle.EMPTY_SET + pickle.MEMOIZE + pickle.MARK, pickle.FROZENSET + pickle.MEMOIZE)
_SEARCHED_PARTS, _SEARCHED_ITEMS = 300, 20


class SetInOrder:
    """Arrives as a set that iterates as `members` does here."""

    def __init__(self, members: Any) -> None:
        self.members = members

    def __reduce__(self) -> Reduced:
        return ordered_sets.reduce_in_order(self.members)


class SetAndNanHook:
    """One pickler's `persistent_id`, with what it has answered."""

    def __init__(self) -> None:
        # By id. Each entry keeps its object alive, so that the id is not used again.
        self.answers: dict[int, tuple[Any, Any]] = {}
        self._homes = {id(origins.find_loaded(name, "nan")): name for name in _HOMES_OF_NAN}

    def persistent_id(self, value: Any) -> Any:
        kind = type(value)
        if kind is float:
            if value == value:
                return None
        elif kind is not set and kind is not frozenset:
            return None
        if id(value) not in self.answers:
            self.answers[id(value)] = value, self._answer(value)
        return self.answers[id(value)][1]

    def _answer(self, value: Any) -> Any:
        if type(value) is not float:
            return SetInOrder(value) if ordered_sets.would_lose_its_order(value) else None
        return self._homes.get(id(value)) or _DOUBLE.pack(value) + b"%d" % len(self.answers)

    def spare_compiled(self, kind: type, state: tuple[Any, ...]) -> None:
        """Compiled code may accept no subclass, so the sets in its own state stay plain."""
        parts = [*state, *_in_tuples(state)]
        found = [each for each in (*parts, *_in_tuples(parts)) if type(each) in (set, frozenset)]
        if found and any(map(_is_compiled, kind.__mro__)):
            self.answers.update({id(each): (each, None) for each in found})


def load(answer: Any, nans: dict[bytes, float]) -> Any:
    """The value for an answer of the hook. `nans` has those that this unpickler has made."""
    if type(answer) is str:
        return importlib.import_module(answer).nan
    if type(answer) is not bytes:
        return answer
    if answer not in nans:
        (nans[answer],) = _DOUBLE.unpack_from(answer)
    return nans[answer]


def found_near_roots(roots: dict[str, Any]) -> bool:
    """A quick look at the nearest objects, which usually spares pickling twice."""

    def opening(owner: Any) -> Iterator[tuple[object_graph.PathStep, Any]]:
        for step, part in object_graph.all_parts(owner, _SEARCHED_ITEMS):
            if type(part) not in object_graph.SCALAR_TYPES or part != part:
                yield step, part

    nearby = object_graph.nearest_objects(roots, _SEARCHED_PARTS, opening=opening)
    return any(map(_needs_hook, (each for each in nearby if type(each) in _HOOKED)))


def are_in(pickled: bytes, start: int, pickler: pickle.Pickler) -> bool:
    """Whether what was written from `start` on, without the hook, needed it."""
    if any(pickled.find(each, start) >= 0 for each in _PICKLED_NANS):
        return True
    if all(pickled.find(each, start) < 0 for each in _PICKLED_SETS):
        return False
    # Numbers and text may hold so few bytes by chance. The memo has every set that was written.
    if _collector_lists_memos():
        written = gc.get_referents(pickler)
    else:
        written = [value for _, value in pickler.memo.copy().values()]
    are_sets = map(_HOOKED.__contains__, map(type, written))
    return any(map(_needs_hook, itertools.compress(written, are_sets)))


@functools.cache
def _collector_lists_memos() -> bool:
    """Later releases of Python do, which is much quicker than copying a memo."""
    (pickler := pickle.Pickler(io.BytesIO())).dump(sample := bytearray())
    return any(each is sample for each in gc.get_referents(pickler))


def _needs_hook(value: Any) -> bool:
    if type(value) is float:
        return value != value
    return ordered_sets.would_lose_its_order(value)


def _in_tuples(values: Iterable[Any]) -> Iterator[Any]:
    return itertools.chain.from_iterable(each for each in values if type(each) is tuple)


def _is_compiled(cls: type) -> bool:
    file = origins.namespace_of(sys.modules.get(cls.__module__)).get("__file__")
    return str(file).endswith(tuple(EXTENSION_SUFFIXES))
