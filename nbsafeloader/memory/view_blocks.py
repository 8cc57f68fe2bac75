"""The least memory that holds some strided views, laid out so that they overlap as they do now.

Views whose spans overlap go into one block. A block that would be mostly gaps, as under a few
columns of a matrix, has its gaps narrowed. They are never closed: a view that turned contiguous
would be edited in place by code that counts on `contiguous()` or `reshape()` to copy it.

Values that a pickle names by number, because they can be chosen only once it is written.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import pickle
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

WIDEST_ALIGNMENT = 16


class Footprint(NamedTuple):
    """Where the items of a view lie, in bytes. It has one at least; with no shape, just one."""

    start: int
    itemsize: int
    shape: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()

    def span(self) -> tuple[int, int]:
        low = high = self.start
        for count, stride in zip(self.shape, self.strides, strict=True):
            if stride < 0:
                low += (count - 1) * stride
            else:
                high += (count - 1) * stride
        return low, high + self.itemsize

    def nbytes(self) -> int:
        """Items that a broadcast or a sliding window repeats count for no more than its span."""
        low, high = self.span()
        count = math.prod(itertools.compress(self.shape, self.strides))
        return min(count * self.itemsize, high - low)


Footprints = dict[int, Footprint]  # each under a number of the caller's


class ViewBlock(NamedTuple):
    size: int
    source: int | None  # the address that it is a plain copy of, or else each view is copied in
    views: Footprints  # from the start of the block


def plan_blocks(views: Footprints, slack: int = 0) -> Iterator[ViewBlock]:
    """A block may waste `slack` bytes, or half of its size, to leave the strides as they are."""
    for low, high, group in _overlapping(views):
        if len(group) == 1 and not group[key := next(iter(group))].shape:  # by far the commonest
            yield ViewBlock(high - low, low, {key: Footprint(0, high - low)})
            continue
        wanted, alignment = 0, 1
        for view in group.values():
            wanted += view.nbytes()
            alignment = max(alignment, math.gcd(WIDEST_ALIGNMENT, view.itemsize, *view.strides))
        rows = high - low > 2 * wanted + slack and _rows_of(group, alignment)
        if rows and (narrowed := _narrowed(group, *rows, alignment)):
            yield from narrowed
        else:
            low -= low % alignment  # stays on the same page, so it can be read
            moved = {key: Footprint(view.start - low, *view[1:]) for key, view in group.items()}
            yield ViewBlock(high - low, low, moved)


def _overlapping(views: Footprints) -> Iterator[tuple[int, int, Footprints]]:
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


def _rows_of(group: Footprints, alignment: int) -> tuple[int, int] | None:
    """The pitch and origin of rows such that, but for whole steps, no view leaves its own."""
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
        reach = max(end for _, end in columns) - pitch  # of those that wrap around
        for start, end in columns:
            if start >= reach:
                return pitch, start
            reach = max(reach, end)
    return None


def _in_one_row(view: Footprint, pitch: int) -> Footprint:
    return view._replace(strides=tuple(stride if stride % pitch else 0 for stride in view.strides))


def _narrowed(group: Footprints, pitch: int, origin: int, alignment: int) -> list[ViewBlock]:
    """Lay out one row, with every view moved into it, and repeat it. Empty if that is no gain."""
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
    """An axis runs on into the next row if its count times its stride is the pitch. Keep that."""
    longest = row.size
    for key, view in row.views.items():
        for count, old, new in zip(view.shape, before[key].strides, view.strides, strict=True):
            length = count * abs(new) if count > 1 else 0
            if count * abs(old) == pitch and length >= row.size and length % alignment == 0:
                return length
            longest = max(longest, length)
    return (longest // alignment + 1) * alignment


# Set only while a pickle loads.
_DEFERRED: ContextVar[Sequence[Any]] = ContextVar("deferred")


@contextlib.contextmanager
def providing_deferred(values: Sequence[Any]) -> Iterator[None]:
    outer = _DEFERRED.set(values)
    try:
        yield
    finally:
        _DEFERRED.reset(outer)


def load_with_deferred(pickled: bytes, values: Sequence[Any]) -> Any:
    with providing_deferred(values):
        return pickle.loads(pickled)


def deferred_value(number: int) -> Any:
    return _DEFERRED.get()[number]
