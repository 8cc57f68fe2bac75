"""mmap objects and memory views."""

from __future__ import annotations

import mmap
from typing import Any

from nbsafeloader.base.errors import Obstacle
from nbsafeloader.base.system import system
from nbsafeloader.memory import regions
from nbsafeloader.objects.steps import Reduced
from nbsafeloader.shipping.destination import Destination
from nbsafeloader.shipping.reducers import reduces
from nbsafeloader.shipping.resources import reopening


@reduces(mmap.mmap)
def reduce_mmap(mapped: mmap.mmap, destination: Destination) -> Reduced:
    if mapped.closed:
        return _closed, ()
    region = regions.at(regions.address_of(mapped), len(mapped), destination.scratch)
    if region and (remapped := reopening.of_region(region, destination)):
        return _at, (remapped, mapped.tell())
    with memoryview(mapped) as memory:
        private = memory.readonly or regions.of_mmap(mapped).access == mmap.ACCESS_COPY
    if not private and not (region is None and system.lists_maps):
        raise reopening.UNMAPPABLE.but()
    return _copy, (mapped[:], mapped.tell())


@reduces(memoryview)
def reduce_view(view: memoryview, _destination: Destination) -> Reduced:
    """cloudpickle would turn it into bytes, whatever its items are."""
    owner: Any = view.obj
    if len(view.format.lstrip("@")) > 1:
        raise Obstacle(f"it has the format {view.format!r}", "Keep an array in its place.")
    if view.c_contiguous and view.nbytes and _keeps_its_layout(owner):
        start = regions.address_of(view) - regions.address_of(owner)
    else:
        owner, start = bytearray(view), 0
    return _view, (owner, slice(start, start + view.nbytes), view.format, view.shape, view.readonly)


def _keeps_its_layout(owner: Any) -> bool:
    kinds = {kind.__name__ for kind in type(owner).__mro__}
    buffers = {"bytes", "bytearray", "array", "mmap", "ndarray"}
    return bool(kinds & buffers) and (whole := memoryview(owner)).c_contiguous and whole.ndim > 0


def _view(owner: Any, part: slice, form: Any, shape: tuple[int, ...], readonly: bool) -> Any:
    len(owner)  # a stand-in trips here, and so gives the view its reason
    view = memoryview(owner).cast("B")[part]
    view = view.cast(form, shape) if view.nbytes else view
    return view.toreadonly() if readonly else view


def _at(mapped: mmap.mmap, position: int) -> mmap.mmap:
    mapped.seek(position)
    return mapped


def _copy(content: bytes, position: int) -> mmap.mmap:
    mapped = mmap.mmap(-1, len(content))
    mapped.write(content)
    return _at(mapped, position)


def _closed() -> mmap.mmap:
    with mmap.mmap(-1, 1) as mapped:
        return mapped
