"""Reducers for mmap and memoryview, and the remapping that arrays and tensors use too.

Where it can, a child maps the same file or shared memory, so that nothing is copied.
"""

from __future__ import annotations

import mmap
import os
from typing import Any

from nbsafeloader.base.errors import SendProblem
from nbsafeloader.base.pickle_steps import CallOnLoad, FallibleCallOnLoad, Reduced
from nbsafeloader.base.system import system
from nbsafeloader.base.system.interface import DELETED
from nbsafeloader.memory import open_files, regions
from nbsafeloader.memory.regions import Region
from nbsafeloader.pickling import unpickler
from nbsafeloader.pickling.destination import Destination
from nbsafeloader.pickling.reducer_registry import reducer_for
from nbsafeloader.reducers import files

UNMAPPABLE = SendProblem(
    "it is writable, and its file cannot be found, so a copy would lose the writes",
    "Use np.memmap on a named file, or multiprocessing.shared_memory.",
)


@reducer_for(mmap.mmap)
def reduce_mmap(mapped: mmap.mmap, destination: Destination) -> Reduced:
    if mapped.closed:
        return _rebuild_closed, ()
    region = regions.region_at(regions.address_of(mapped), len(mapped), destination.scratch)
    if region and (remapped := _remap(region, destination)):
        return _seek, (remapped, mapped.tell())
    with memoryview(mapped) as memory:
        private = memory.readonly or regions.describe_mmap(mapped).access == mmap.ACCESS_COPY
    if not private and not (region is None and system.lists_maps):
        raise UNMAPPABLE.copy_with()
    return _rebuild_copy, (mapped[:], mapped.tell())


@reducer_for(memoryview)
def reduce_memoryview(view: memoryview, _destination: Destination) -> Reduced:
    """Send a view of the same owner. cloudpickle would send bytes, whatever the items are."""
    owner: Any = view.obj
    if len(view.format.lstrip("@")) > 1:
        raise SendProblem(f"it has the format {view.format!r}", "Keep an array in its place.")
    if view.c_contiguous and view.nbytes and _keeps_its_layout(owner):
        start = regions.address_of(view) - regions.address_of(owner)
    else:
        owner, start = bytearray(view), 0
    part = slice(start, start + view.nbytes)
    return _rebuild_memoryview, (owner, part, view.format, view.shape, view.readonly)


def remap_once(region: Region, destination: Destination) -> tuple[CallOnLoad, int] | None:
    """Return a step that unpickles as an mmap of `region`, and the address here of its first byte.

    All arrays and tensors in one map get the same step. Returns None if only a copy can be sent.
    """
    key = "map", region.address, region.length
    if key not in destination.scratch:
        remapped = _remap(region, destination, within_file=True)
        destination.scratch[key] = remapped and (remapped, region.address - region.lead)
    return destination.scratch[key]  # type: ignore[no-any-return]


def _remap(
    region: Region, destination: Destination, within_file: bool = False
) -> CallOnLoad | None:
    """Return a step that unpickles as an mmap, or None if only a copy can be sent.

    The region starts at `region.lead` in the new map. `within_file` ends it where its file ends.
    """
    if region.is_inherited_only and not (destination.handles or destination.is_remote):
        raise pool_started_without()
    if region.shared_owner:
        step = FallibleCallOnLoad(_mmap_of_owner, *region.shared_owner)
        return step if destination.handles else None
    flags = os.O_RDWR if region.access == mmap.ACCESS_WRITE else os.O_RDONLY
    if os.path.isfile(region.path) and not region.path.endswith(DELETED):
        source = region.path
        descriptor: CallOnLoad = FallibleCallOnLoad(
            open_files.FileRef.at(source, destination.is_remote).open, flags
        )
    elif destination.handles and (fd := system.descriptor_of_deleted(region.inode)) is not None:
        source = str(system.descriptor_path(fd))  # every mmap keeps a descriptor open
        descriptor = files.reopen_in_child(fd, None, flags, destination)
    else:
        return None
    # A listed map ends on a page, and may reach far beyond its file.
    if within_file and 0 < (length := os.stat(source).st_size - region.offset) < region.length:
        region = region._replace(length=length)
    if not system.lists_maps and not regions.matches_file_start(region):
        return None
    edits = regions.private_edits(region, source) if region.access == mmap.ACCESS_COPY else []
    return FallibleCallOnLoad(regions.map_again, descriptor, region, edits)


def _mmap_of_owner(owner: Any, attribute: str) -> object:
    """Return the mmap of a SharedMemory or an Arena, and keep that owner alive for the job."""

    def close() -> None:
        """Leave the map to be freed with the arrays over it. SharedMemory.close() would raise."""
        setattr(owner, attribute, None)
        type(owner).close(owner)

    if hasattr(owner, "close"):
        owner.close = close
    return getattr(unpickler.keep_alive(owner), attribute)


def pool_started_without() -> SendProblem:
    """Return the problem with shared memory in a task: only a starting process can join it."""
    return SendProblem(
        "it is in shared memory, and the pool's processes started without it",
        "Create it before the pool, and keep it in a global variable of its own.",
    )


def _keeps_its_layout(owner: Any) -> bool:
    """Return whether `owner` unpickles with its bytes in the same order, so that offsets hold."""
    kinds = {kind.__name__ for kind in type(owner).__mro__}
    buffers = {"bytes", "bytearray", "array", "mmap", "ndarray"}
    return bool(kinds & buffers) and (whole := memoryview(owner)).c_contiguous and whole.ndim > 0


def _rebuild_memoryview(
    owner: Any, part: slice, item_format: Any, shape: tuple[int, ...], readonly: bool
) -> Any:
    len(owner)  # if this is a placeholder it raises, and the view becomes one with its reason
    view = memoryview(owner).cast("B")[part]
    view = view.cast(item_format, shape) if view.nbytes else view
    return view.toreadonly() if readonly else view


def _seek(mapped: mmap.mmap, position: int) -> mmap.mmap:
    mapped.seek(position)
    return mapped


def _rebuild_copy(content: bytes, position: int) -> mmap.mmap:
    mapped = mmap.mmap(-1, len(content))
    mapped.write(content)
    return _seek(mapped, position)


def _rebuild_closed() -> mmap.mmap:
    with mmap.mmap(-1, 1) as mapped:
        return mapped
