"""check(): what would stay behind, and what weighs most."""

from __future__ import annotations

from typing import Any

from nbsafeloader.base.errors import NotShippableError
from nbsafeloader.diagnosis.report import Part, Problem, Report
from nbsafeloader.objects import paths, sizes
from nbsafeloader.shipping import parcel
from nbsafeloader.shipping.advice import fixes
from nbsafeloader.shipping.destination import ToWorker

_LARGEST_SHOWN = 5
_PARTS_WEIGHED = 5000
_SMALLEST_SHOWN, _LARGE_ARRAY = 1000, 32 * 10**6


def check(obj: Any) -> Report:
    """Pack `obj` as for a worker, without starting one, and report on the result."""
    return check_named(obj, "obj")


def check_named(value: Any, name: str) -> Report:
    roots = {name: value}
    if any(kind.__name__ == "DataLoader" for kind in type(value).__mro__):
        sent = ("dataset", "collate_fn", "worker_init_fn")
        roots = {f"{name}.{part}": getattr(value, part, None) for part in sent}
    try:
        packed = parcel.pack(roots, roots, ToWorker())
    except NotShippableError as error:
        why, _, fix = str(error).partition(". ")
        whole = Problem(name, type(value).__qualname__, why, fix)
        return Report(name, 0, (whole,), ())
    problems = tuple(
        Problem(each.path, each.type_name, each.reason, each.obstacle.fix)
        for each in fixes.advised(roots, packed.obstacles, f"a part of {name}")
    )
    return Report(name, packed.size, problems, _largest(roots, packed))


def _largest(roots: dict[str, Any], whole: parcel.Packed) -> tuple[Part, ...]:
    """Each with the bytes that it adds to the smaller ones, so that what they share counts once."""
    sent = whole.pickler.written_ids()  # a __getstate__ may have left a part out
    likely = [part for part in sizes.parts_by_size(roots, _PARTS_WEIGHED) if id(part.value) in sent]
    parts, values, so_far = [], [], _size_of([])
    for _, trail, value in reversed(likely[:_LARGEST_SHOWN]):
        values.append(value)
        before, so_far = so_far, min(_size_of(values), whole.size)
        if (size := so_far - before) >= _SMALLEST_SHOWN:
            is_array = hasattr(type(value), "__array__")
            if is_array and 0 < size - paths.own_size(value) < _SMALLEST_SHOWN:
                size = paths.own_size(value)  # its nbytes, without the header
            parts.append(Part(paths.spell(trail), size, is_array and size >= _LARGE_ARRAY))
    return tuple(sorted(parts, key=lambda part: part.size, reverse=True))


def _size_of(values: list[Any]) -> int:
    return parcel.pack(values, {"parts": values}, ToWorker()).size
