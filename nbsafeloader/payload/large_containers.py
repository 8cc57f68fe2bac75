"""A DataLoader's large containers: built-in containers and texts with only such things inside.

Loading them runs none of the user's code, so a child can do it once, ahead of many workers. The
parent pickles them first, and the rest of the payload continues with the same memo. So an object
that refers to a container or to one of its items still does so in the child, and the containers are
unchanged whenever their pickle is.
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
_IMMUTABLE = frozenset({tuple, str, bytes})
_ITEMS_AT_ONCE = 2000  # few enough to fit the processor's cache
_LARGE_BYTES = 2**20
_SEARCHED_PARTS, _SAMPLED_ITEMS, _SAMPLED_DEPTH = 300, 3, 5
_FEW_ITEMS = 20  # a container this short may hold anything, so each of its items is searched
_ATTEMPTS = 4
_PUT = struct.Struct("<cI")  # the opcode LONG_BINPUT, and a position in the memo


# Pickling, in the parent


def write(pickler: Pickler, roots: dict[str, Any]) -> int:
    """Pickle the large containers near `roots`, and return how many objects the memo then has.

    `pickler` must have written nothing yet. A container that turns out to hold some other kind of
    object is left to the main pickle.
    """
    chosen = _find_candidates(roots) if roots else []
    if chosen and sets_and_nans.found_near_roots({"": chosen}):
        pickler.preserve_sets_and_nans()
    for _ in range(_ATTEMPTS):
        if not chosen:
            break
        unshared = {id(each): each for each in chosen if _shares_nothing(each)}
        try:
            for latest in unshared.values():
                _dump_without_memo(pickler, latest)
            # The reader's memo now holds just these containers, so make the pickler's agree.
            pickler.memo = dict(zip(unshared, enumerate(unshared.values()), strict=True))
            for latest in chosen:
                _dump_plain(pickler, latest)
            if not pickler.has_altered_sets_or_nans():
                return count_memos(pickler)
            pickler.preserve_sets_and_nans()
        except (pickle.PicklingError, RecursionError):
            chosen = [each for each in chosen if each is not latest]
        pickler.clear_memo()  # and start again
        pickler.file.seek(0)
        pickler.file.truncate()
    return 0


def count_memos(pickler: Pickler) -> int:
    """Return the size of the pickler's memo, without copying the memo.

    This pickles a new object twice, and reads the position by which the second refers to the first.
    """
    start, marker = pickler.file.tell(), bytearray()
    with pickler.dumps((marker, marker)) as whole:
        steps = pickletools.genops(bytes(whole[start:]))
    return next(number for step, number, _ in steps if step.name.endswith("GET")) + 2  # type: ignore[operator]


def _find_candidates(roots: dict[str, Any]) -> list[Any]:
    """Search the objects nearest to `roots` for what look like large containers.

    The search keeps out of objects with pickling hooks, which may alter a container or omit it.
    """
    sends_all: Any = functools.cache(_sends_all_attributes)

    def parts_to_search(owner: Any) -> Iterator[tuple[object_graph.PathStep, Any]]:
        kind = type(owner)
        is_open = kind in _CONTAINERS or object_graph.is_code(owner) or sends_all(kind)
        if is_open and not _is_large_and_plain(owner):
            for step, part in object_graph.all_parts(owner, _FEW_ITEMS):
                if type(part) not in object_graph.SCALAR_TYPES or _is_large_and_plain(part):
                    yield step, part

    nearest = object_graph.nearest_objects(roots, _SEARCHED_PARTS, opening=parts_to_search)
    return [*filter(_is_large_and_plain, nearest)]


def _sends_all_attributes(kind: type) -> bool:
    """Whether an instance of `kind` is sure to be pickled as it is, with no hook or reducer."""
    return not (
        any(map(defines_pickling, kind.__mro__[:-1]))
        or reducer_registry.find_builtin_reducer(kind)
        or reducer_registry.find_user_reducer(kind)
        or reducer_registry.find_stock_reducer(kind)
    )


def _is_large_and_plain(value: Any) -> bool:
    """Guess from its first items whether `value` is a large container. Only pickling can tell."""
    if type(value) in _TEXTS or (type(value) in _CONTAINERS and len(value) > _FEW_ITEMS):
        with contextlib.suppress(pickle.PicklingError):
            return _estimate_size(value, _SAMPLED_DEPTH) >= _LARGE_BYTES
    return False


def _estimate_size(value: Any, depth: int) -> float:
    """Estimate the bytes in `value` from a sample. Raise PicklingError if that is not plain."""
    kind = type(value)
    if kind not in _CONTAINERS and kind not in _TEXTS and kind not in object_graph.SCALAR_TYPES:
        raise pickle.PicklingError
    if kind not in _CONTAINERS or not (depth and value):
        return sys.getsizeof(value)
    sample = object_graph.list_atomically(
        dict.values if kind is dict else iter, value, _SAMPLED_ITEMS
    )
    each = sum(map(_estimate_size, sample, itertools.repeat(depth - 1))) / max(len(sample), 1)
    return sys.getsizeof(value) + len(value) * each


def _dump_plain(pickler: Pickler, value: Any) -> None:
    """Pickle `value`. Raise PicklingError at any object but a built-in container or scalar."""
    usual, pickler.handlers = pickler.handlers, collections.defaultdict(lambda: _refuse)
    pickler.handlers[sets_and_nans.SetInOrder] = None
    try:
        pickler.dumps(value).release()
    finally:
        pickler.handlers = usual


def _refuse(_pickler: Pickler, _value: Any) -> NoReturn:
    raise pickle.PicklingError("it is not plain")


def _dump_without_memo(pickler: Pickler, rows: Any) -> None:
    """Pickle `rows` five times as fast, by not recording its items in the memo.

    Only `rows` itself goes into the reader's memo.
    """
    pickler.fast = True
    try:
        _dump_plain(pickler, rows)
    finally:
        pickler.fast = False
    pickler.file.seek(-len(pickle.STOP), os.SEEK_END)
    pickler.file.write(pickle.MEMOIZE + pickle.STOP)


def _shares_nothing(rows: Any) -> bool:
    """Whether `rows` is a sequence of numbers, and of texts and tuples that nothing else holds."""
    if type(rows) not in (list, tuple):
        return False
    held_once = max(map(sys.getrefcount, [object()])) + 1  # by its container, and by `level`
    for start in range(0, len(rows), _ITEMS_AT_ONCE):
        level = list(rows[start : start + _ITEMS_AT_ONCE])
        while level := [each for each in level if type(each) not in _NUMBERS]:
            is_shared = max(map(sys.getrefcount, level)) > held_once
            if is_shared or not _IMMUTABLE.issuperset(map(type, level)):
                return False
            level = gc.get_referents(*level)
    return True


# Loading, in a child


def preload(fd: int) -> PayloadUnpickler:
    """Load large containers before a job has begun, and close `fd`.

    The garbage collector will never look at them, nor at anything else that exists by now.
    """
    with gc_control.paused():
        unpickler = load(fd)
        gc.freeze()
    return unpickler


def load(fd: int) -> PayloadUnpickler:
    """Load large containers, close `fd`, and return the unpickler that must read the rest."""
    try:
        memory = mmap.mmap(fd, 0, access=mmap.ACCESS_READ)
    finally:
        os.close(fd)
    with gc_control.paused():
        (unpickler := PayloadUnpickler()).load_all(memory)
    return unpickler


class PayloadUnpickler(Unpickler):
    """Reads a payload's pickles one after another from mapped memory, with one memo."""

    def __init__(self) -> None:
        self._stream, self._buffers = _PickleStream(), list[Any]()
        super().__init__(self._stream, buffers=self._buffers)

    def set_input(self, memory: Any, buffers: list[Any]) -> None:
        """Have the next `load()` read from `memory`, with these out-of-band buffers."""
        self._stream.rest, self._buffers[:] = memoryview(memory), buffers

    def load_all(self, memory: Any) -> None:
        self.set_input(memory, [])
        while self._stream.rest:
            self.load()
        self.set_input(b"", [])

    def forget(self, memos: range) -> None:
        """Free a job's objects, by overwriting these entries of the memo with None.

        Clearing the whole memo would touch the large containers, and a fork would copy their pages.
        """
        puts = b"".join(map(functools.partial(_PUT.pack, pickle.LONG_BINPUT), memos))
        frame = pickle.NONE + puts + pickle.STOP
        self.load_all(pickle.FRAME + len(frame).to_bytes(8, "little") + frame)


class _PickleStream:
    """A readable file over a memoryview. BytesIO would copy the memory whole."""

    rest = memoryview(b"")

    def read(self, count: int, /) -> bytes:
        chunk, self.rest = self.rest[:count], self.rest[count:]
        return bytes(chunk)

    def readline(self) -> bytes:
        newline = re.search(b"\n", self.rest)
        return self.read(newline.end() if newline else len(self.rest))
