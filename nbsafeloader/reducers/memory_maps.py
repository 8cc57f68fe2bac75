"""mmap objects and memory views.

What the reducers of files and of maps share: how such a thing is opened again in a child.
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


@reducer_for(mmap.mmap)
def reduce_mmap(mapped: mmap.mmap, destination: Destination) -> Reduced:
    if mapped.closed:
        return _closed, ()
    region = regions.region_at(regions.address_of(mapped), len(mapped), destination.scratch)
    if region and (remapped := _remap(region, destination)):
        return _at, (remapped, mapped.tell())
    with memoryview(mapped) as memory:
        private = memory.readonly or regions.describe_mmap(mapped).access == mmap.ACCESS_COPY
    if not private and not (region is None and system.lists_maps):
        raise UNMAPPABLE.copy_with()
    return _copy, (mapped[:], mapped.tell())


@reducer_for(memoryview)
def reduce_view(view: memoryview, _destination: Destination) -> Reduced:
    """cloudpickle would turn it into bytes, whatever its items are."""
    owner: Any = view.obj
    if len(view.format.lstrip("@")) > 1:
        raise SendProblem(f"it has the format {view.format!r}", "Keep an array in its place.")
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


UNMAPPABLE = SendProblem(
    "it is writable, and its file cannot be found, so a copy would lose the writes",
    "Use np.memmap on a named file, or multiprocessing.shared_memory.",
)


def pool_started_without() -> SendProblem:
    return SendProblem(
        "it is in shared memory, and the pool's processes started without it",
        "Create it before the pool, and keep it in a global variable of its own.",
    )


def reopen_in_child(fd: int, name: object, flags: int, destination: Destination) -> CallOnLoad:
    """Arrives as a new descriptor for the file. `flags` never create or truncate."""
    if system.descriptor_path(fd) and destination.handles:  # even if the file has no name left
        return FallibleCallOnLoad(
            open_files.reopen_descriptor, destination.handles.descriptor(fd), flags
        )
    if (path := open_files.path_of(fd, name)) is None:
        raise open_files.file_gone()
    return FallibleCallOnLoad(open_files.FileRef.at(path, destination.is_remote).open, flags)


def remap_once(region: Region, destination: Destination) -> tuple[CallOnLoad, int] | None:
    """One step for all that lie in a map, and the address here of the first byte it gives."""
    key = "map", region.address, region.length
    if key not in destination.scratch:
        remapped = _remap(region, destination, within_file=True)
        destination.scratch[key] = remapped and (remapped, region.address - region.lead)
    return destination.scratch[key]  # type: ignore[no-any-return]


def _remap(
    region: Region, destination: Destination, within_file: bool = False
) -> CallOnLoad | None:
    """Arrives as an mmap with the region at its `lead`. None if only a copy can travel."""
    if region.is_inherited_only and not (destination.handles or destination.is_remote):
        raise pool_started_without()
    if region.segment:
        return FallibleCallOnLoad(_map_of_segment, *region.segment) if destination.handles else None
    flags = os.O_RDWR if region.access == mmap.ACCESS_WRITE else os.O_RDONLY
    if os.path.isfile(region.path) and not region.path.endswith(DELETED):
        source = region.path
        descriptor: CallOnLoad = FallibleCallOnLoad(
            open_files.FileRef.at(source, destination.is_remote).open, flags
        )
    elif destination.handles and (fd := system.descriptor_of_deleted(region.inode)) is not None:
        source = str(system.descriptor_path(fd))  # the one that every mmap keeps
        descriptor = reopen_in_child(fd, None, flags, destination)
    else:
        return None
    # A listed map ends on a page, and may reach far beyond its file.
    if within_file and 0 < (length := os.stat(source).st_size - region.offset) < region.length:
        region = region._replace(length=length)
    if not system.lists_maps and not regions.starts_alike(region):
        return None
    edits = regions.edits_of(region, source) if region.access == mmap.ACCESS_COPY else []
    return FallibleCallOnLoad(regions.map_again, descriptor, region, edits)


def _map_of_segment(holder: Any, attribute: str) -> object:
    def close() -> None:
        """A SharedMemory would complain of the arrays over its map, so the map goes with them."""
        setattr(holder, attribute, None)
        type(holder).close(holder)

    if hasattr(holder, "close"):
        holder.close = close
    return getattr(unpickler.keep_alive(holder), attribute)
