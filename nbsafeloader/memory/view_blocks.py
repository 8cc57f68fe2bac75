"""Find the least memory to send for some array and tensor views, keeping their overlaps.

Datasets (pickling/array_memory.py) and batches (loaders/batches.py) both send views this way:

1. A reducer notes its view's `Footprint`, and writes only a number into the pickle.
2. Once the pickle is written and all views are known, `plan_blocks` groups them into blocks, and
   `read_block` gives the bytes of each.
3. The receiver loads the pickle inside `providing_deferred`, where `deferred_value` turns each
   number into that view's part of a block.

Views whose spans overlap go into one block. A block that would be mostly gaps, as under a few
columns of a matrix, has its gaps narrowed. They are never closed: a view that turned contiguous
would be edited in place by code that counts on `contiguous()` or `reshape()` to copy it.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from nbsafeloader.memory import regions

WIDEST_ALIGNMENT = 16  # in bytes, of any dtype


class Footprint(NamedTuple):
    """Where the items of a non-empty view lie, in bytes.

    With no shape, it is one item: a plain run of `itemsize` bytes.
    """

    start: int
    itemsize: int
    shape: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()

    def span(self) -> tuple[int, int]:
        """Return the lowest address of the view, and the one after its highest."""
        low = high = self.start
        for count, stride in zip(self.shape, self.strides, strict=True):
            if stride < 0:
                low += (count - 1) * stride
            else:
                high += (count - 1) * stride
        return low, high + self.itemsize

    def nbytes(self) -> int:
        """Return the bytes that the view uses.

        Items that a broadcast or a sliding window repeats count for no more than the view's span.
        """
        low, high = self.span()
        count = math.prod(itertools.compress(self.shape, self.strides))
        return min(count * self.itemsize, high - low)


Footprints = dict[int, Footprint]  # by a number that the caller gives each view


class ViewBlock(NamedTuple):
    """A piece of memory to send, and the views that the receiver will find in it."""

    size: int
    source: int | None  # the address that it copies, or None if its gaps are narrowed
    views: Footprints  # counted from the start of the block


def plan_blocks(views: Footprints, slack: int = 0) -> Iterator[ViewBlock]:
    """Group `views` into blocks, so that views which share a byte still do.

    A block keeps its views' strides if it wastes no more than half of its size plus `slack` bytes.
    """
    for low, high, group in _overlapping_groups(views):
        # By far the commonest case.
        if len(group) == 1 and not group[key := next(iter(group))].shape:
            yield ViewBlock(high - low, low, {key: Footprint(0, high - low)})
            continue
        wanted, alignment = 0, 1
        for view in group.values():
            wanted += view.nbytes()
            alignment = max(alignment, math.gcd(WIDEST_ALIGNMENT, view.itemsize, *view.strides))
        rows = high - low > 2 * wanted + slack and _find_rows(group, alignment)
        if rows and (narrowed := _narrow_gaps(group, *rows, alignment)):
            yield from narrowed
        else:
            low -= low % alignment  # stays on the same page, so it can be read
            moved = {key: Footprint(view.start - low, *view[1:]) for key, view in group.items()}
            yield ViewBlock(high - low, low, moved)


def read_block(
    block: ViewBlock, copy_view: Callable[[int, bytearray, Footprint], None], origin: int = 0
) -> memoryview | bytearray:
    """Return the bytes of a block whose footprints were counted from the address `origin`.

    They are not copied if they lie in memory as they are. For a narrowed block,
    `copy_view(number, memory, place)` must write each view to its new place.
    """
    if block.source is not None:
        return regions.memory_at(origin + block.source, block.size)
    memory = bytearray(block.size)
    for number, place in block.views.items():
        copy_view(number, memory, place)
    return memory


# Set only while a pickle loads.
_DEFERRED: ContextVar[Sequence[Any]] = ContextVar("deferred")


@contextlib.contextmanager
def providing_deferred(values: Sequence[Any]) -> Iterator[None]:
    """Let a pickle that loads inside this block fetch `values` with `deferred_value`."""
    outer = _DEFERRED.set(values)
    try:
        yield
    finally:
        _DEFERRED.reset(outer)


def load_with_deferred(pickled: bytes, values: Sequence[Any]) -> Any:
    with providing_deferred(values):
        return pickle.loads(pickled)


def deferred_value(number: int) -> Any:
    """Return a value that the sender could choose only after it had written the pickle."""
    return _DEFERRED.get()[number]


def _overlapping_groups(views: Footprints) -> Iterator[tuple[int, int, Footprints]]:
    """Yield each group of views whose spans overlap, after the start and end of its span."""
    group: Footprints = {}
    low = high = 0
    for (start, end), key in sorted([(view.span(), key) for key, view in views.items()]):
        if group and start >= high:
            yield low, high, group
            group = {}
        low, high = (low, max(high, end)) if group else (start, end)
        group[key] = views[key]
    if group:
        yield low, high, group


def _find_rows(group: Footprints, alignment: int) -> tuple[int, int] | None:
    """Find a way to see the memory under `group` as rows of a matrix, or return None.

    Returns the pitch (the bytes from one row to the next) and the offset at which rows begin. Apart
    from strides that are whole multiples of the pitch, no view may cross from one row into another.
    """
    strides = {
        abs(stride)
        for view in group.values()
        for count, stride in zip(view.shape, view.strides, strict=True)
        if count > 1 and stride
    }
    for pitch in dict.fromkeys(itertools.accumulate(sorted(strides, reverse=True), math.gcd)):
        if pitch % alignment:
            break
        spans = (_in_one_row(view, pitch).span() for view in group.values())
        columns = sorted((low % pitch, low % pitch + high - low) for low, high in spans)
        reach = max(end for _, end in columns) - pitch  # of the columns that wrap around
        for start, end in columns:
            if start >= reach:
                return pitch, start
            reach = max(reach, end)
    return None


def _in_one_row(view: Footprint, pitch: int) -> Footprint:
    """Return the part of `view` in one row, by zeroing the strides that step over whole rows."""
    return view._replace(strides=tuple(stride if stride % pitch else 0 for stride in view.strides))


def _narrow_gaps(group: Footprints, pitch: int, origin: int, alignment: int) -> list[ViewBlock]:
    """Return blocks for `group` with shorter rows, or an empty list if that saves nothing.

    It plans one row, with every view moved into it, and repeats that row.
    """
    flat, rows = {}, {}
    for key, view in group.items():
        inside = _in_one_row(view, pitch)
        row = (inside.span()[0] - origin) // pitch
        flat[key] = inside._replace(start=view.start - row * pitch)
        steps = tuple(0 if stride % pitch else stride // pitch for stride in view.strides)
        rows[key] = Footprint(row, 1, view.shape, steps)
    parts = list(plan_blocks(flat))
    if len(parts) > 1:  # these views only interleave
        apart = ({key: group[key] for key in part.views} for part in parts)
        return [block for views in apart for block in plan_blocks(views)]
    if (narrow := _narrow_pitch(flat, parts[0], pitch, alignment)) >= pitch:
        return []
    firsts, ends = zip(*(each.span() for each in rows.values()), strict=True)
    first, count = min(firsts), max(ends) - min(firsts)
    views = {
        key: view._replace(
            start=view.start + (rows[key].start - first) * narrow,
            strides=tuple(
                step * narrow + stride
                for step, stride in zip(rows[key].strides, view.strides, strict=True)
            ),
        )
        for key, view in parts[0].views.items()
    }
    return [ViewBlock((count - 1) * narrow + parts[0].size, None, views)]


def _narrow_pitch(before: Footprints, row: ViewBlock, pitch: int, alignment: int) -> int:
    """Return the new pitch for a narrowed `row`, whose views were at `before`.

    An axis runs on into the next row if its length times its stride equals the pitch, which lets
    `reshape()` return a view. The new pitch keeps that true or false, as it was.
    """
    longest = row.size
    for key, view in row.views.items():
        for count, old, new in zip(view.shape, before[key].strides, view.strides, strict=True):
            length = count * abs(new) if count > 1 else 0
            if count * abs(old) == pitch and length >= row.size and length % alignment == 0:
                return length
            longest = max(longest, length)
    return (longest // alignment + 1) * alignment
