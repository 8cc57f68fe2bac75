"""A loader's *bulk*: its large built-in containers and texts, with nothing else inside.

Loading them runs none of the user's code, so it can be done once, ahead of many workers. They are
pickled first, and the rest of the payload carries on with the same memo. So whatever else holds them
or a part of them still does, and equal bytes mean that nothing in them has changed.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import gc
import itertools
import mmap
import os
import pickle
import pickletools
import re
import struct
import sys
from collections.abc import Iterator
from typing import Any, NoReturn

from nbsafeloader.base import gc_control
from nbsafeloader.base.objects import object_graph
from nbsafeloader.base.objects.attributes import defines_pickling
from nbsafeloader.pickling import reducer_registry, sets_and_nans
from nbsafeloader.pickling.pickler import Pickler
from nbsafeloader.pickling.unpickler import Unpickler

_CONTAINERS = (list, tuple, dict, set, frozenset)
_TEXTS = (str, bytes, bytearray)
_NUMBERS = frozenset({type(None), bool, int, float})  # a pickle never keeps their identity
_FIXED = frozenset({tuple, str, bytes})
_ITEMS_AT_ONCE = 2000  # which fit the processor's cache
_LARGE_BYTES = 2**20
_SEARCHED_PARTS, _SAMPLED_ITEMS, _SAMPLED_DEPTH = 300, 3, 5
_FEW_ITEMS = 20  # so few may be of any kinds, and are looked at one by one
_ATTEMPTS = 4
_PUT = struct.Struct("<cI")


def write(pickler: Pickler, roots: dict[str, Any]) -> int:
    """The first thing that a pickler does. Returns how many objects its memo then has."""
    chosen = _find(roots) if roots else []
    if chosen and sets_and_nans.found_near_roots({"": chosen}):
        pickler.preserve_sets_and_nans()
    for _ in range(_ATTEMPTS):
        if not chosen:
            break
        unshared = {id(each): each for each in chosen if _shares_nothing(each)}
        try:
            for latest in unshared.values():
                _dump_without_memo(pickler, latest)
            pickler.memo = dict(zip(unshared, enumerate(unshared.values()), strict=True))
            for latest in chosen:
                _dump_plain(pickler, latest)
            if not pickler.has_altered_sets_or_nans():
                return count_memos(pickler)
            pickler.preserve_sets_and_nans()
        except (pickle.PicklingError, RecursionError):
            chosen = [each for each in chosen if each is not latest]
        pickler.clear_memo()
        pickler.file.seek(0)
        pickler.file.truncate()
    return 0


def _dump_plain(pickler: Pickler, value: Any) -> None:
    """Raises PicklingError at the first object that is no built-in container or atom."""
    usual, pickler.handlers = pickler.handlers, collections.defaultdict(lambda: _refuse)
    pickler.handlers[sets_and_nans.SetInOrder] = None
    try:
        pickler.dumps(value).release()
    finally:
        pickler.handlers = usual


def _refuse(_pickler: Pickler, _value: Any) -> NoReturn:
    raise pickle.PicklingError("it is not plain")


def _dump_without_memo(pickler: Pickler, rows: Any) -> None:
    """Five times as fast. Only `rows` itself goes into the reader's memo."""
    pickler.fast = True
    try:
        _dump_plain(pickler, rows)
    finally:
        pickler.fast = False
    pickler.file.seek(-len(pickle.STOP), os.SEEK_END)
    pickler.file.write(pickle.MEMOIZE + pickle.STOP)


def _shares_nothing(rows: Any) -> bool:
    """Whether it is a sequence of numbers, and of texts and tuples that nothing else holds."""
    if type(rows) not in (list, tuple):
        return False
    held_once = max(map(sys.getrefcount, [object()])) + 1  # by its container, and by `level`
    for start in range(0, len(rows), _ITEMS_AT_ONCE):
        level = list(rows[start : start + _ITEMS_AT_ONCE])
        while level := [each for each in level if type(each) not in _NUMBERS]:
            if max(map(sys.getrefcount, level)) > held_once or not _FIXED.issuperset(
                map(type, level)
            ):
                return False
            level = gc.get_referents(*level)
    return True


def count_memos(pickler: Pickler) -> int:
    """A pickler tells only by how it refers to an object that it meets again."""
    start, marker = pickler.file.tell(), bytearray()
    with pickler.dumps((marker, marker)) as whole:
        steps = pickletools.genops(bytes(whole[start:]))
    return next(number for step, number, _ in steps if step.name.endswith("GET")) + 2  # type: ignore[operator]


def preload(fd: int) -> PayloadUnpickler:
    """Before a job has begun. No collection will look at it, or at anything else that exists."""
    with gc_control.paused():
        loaded = load(fd)
        gc.freeze()
    return loaded


def load(fd: int) -> PayloadUnpickler:
    try:
        memory = mmap.mmap(fd, 0, access=mmap.ACCESS_READ)
    finally:
        os.close(fd)
    with gc_control.paused():
        (loaded := PayloadUnpickler()).load_all(memory)
    return loaded


class PayloadUnpickler(Unpickler):
    """Reads one pickle after another from mapped memory, with one memo."""

    def __init__(self) -> None:
        self._reader, self._buffers = _PickleStream(), list[Any]()
        super().__init__(self._reader, buffers=self._buffers)

    def set_input(self, memory: Any, buffers: list[Any]) -> None:
        self._reader.rest, self._buffers[:] = memoryview(memory), buffers

    def load_all(self, memory: Any) -> None:
        self.set_input(memory, [])
        while self._reader.rest:
            self.load()
        self.set_input(b"", [])

    def forget(self, memos: range) -> None:
        """Let go of a job's objects. Touching the bulk's would make a fork copy their pages."""
        puts = b"".join(map(functools.partial(_PUT.pack, pickle.LONG_BINPUT), memos))
        frame = pickle.NONE + puts + pickle.STOP
        self.load_all(pickle.FRAME + len(frame).to_bytes(8, "little") + frame)


class _PickleStream:
    """BytesIO would copy the memory whole."""

    rest = memoryview(b"")

    def read(self, count: int, /) -> bytes:
        chunk, self.rest = self.rest[:count], self.rest[count:]
        return bytes(chunk)

    def readline(self) -> bytes:
        newline = re.search(b"\n", self.rest)
        return self.read(newline.end() if newline else len(self.rest))


def _find(roots: dict[str, Any]) -> list[Any]:
    """A quick search, which keeps out of objects that choose what they send."""
    sends_all: Any = functools.cache(_sends_all_attributes)

    def opening(owner: Any) -> Iterator[tuple[object_graph.PathStep, Any]]:
        is_open = (
            type(owner) in _CONTAINERS or object_graph.is_code(owner) or sends_all(type(owner))
        )
        if is_open and not _is_large_and_plain(owner):
            for step, part in object_graph.all_parts(owner, _FEW_ITEMS):
                if type(part) not in object_graph.SCALAR_TYPES or _is_large_and_plain(part):
                    yield step, part

    return [
        *filter(
            _is_large_and_plain,
            object_graph.nearest_objects(roots, _SEARCHED_PARTS, opening=opening),
        )
    ]


def _sends_all_attributes(kind: type) -> bool:
    """Whether an instance is sure to go as it stands, with none of its code run here."""
    return not (
        any(map(defines_pickling, kind.__mro__[:-1]))
        or reducer_registry.find_builtin_reducer(kind)
        or reducer_registry.find_user_reducer(kind)
        or reducer_registry.find_stock_reducer(kind)
    )


def _is_large_and_plain(value: Any) -> bool:
    """By its first items. Pickling it tells for certain."""
    if type(value) in _TEXTS or (type(value) in _CONTAINERS and len(value) > _FEW_ITEMS):
        with contextlib.suppress(pickle.PicklingError):
            return _likely_size(value, _SAMPLED_DEPTH) >= _LARGE_BYTES
    return False


def _likely_size(value: Any, depth: int) -> float:
    kind = type(value)
    if kind not in _CONTAINERS and kind not in _TEXTS and kind not in object_graph.SCALAR_TYPES:
        raise pickle.PicklingError
    if kind not in _CONTAINERS or not (depth and value):
        return sys.getsizeof(value)
    sample = object_graph.list_atomically(
        dict.values if kind is dict else iter, value, _SAMPLED_ITEMS
    )
    each = sum(map(_likely_size, sample, itertools.repeat(depth - 1))) / max(len(sample), 1)
    return sys.getsizeof(value) + len(value) * each
