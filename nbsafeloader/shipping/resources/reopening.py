"""What the reducers of files and of maps share: how such a thing is opened again in a child."""

from __future__ import annotations

import mmap
import os
from typing import Any

from nbsafeloader.base.errors import Obstacle
from nbsafeloader.base.system import system
from nbsafeloader.base.system.interface import DELETED
from nbsafeloader.memory import filerefs, mappings
from nbsafeloader.memory.regions import Region
from nbsafeloader.objects.steps import Call, RiskyCall
from nbsafeloader.shipping import unpickler
from nbsafeloader.shipping.destination import Destination

UNMAPPABLE = Obstacle(
    "it is writable, and its file cannot be found, so a copy would lose the writes",
    "Use np.memmap on a named file, or multiprocessing.shared_memory.",
)


def started_without() -> Obstacle:
    return Obstacle(
        "it is in shared memory, and the pool's processes started without it",
        "Create it before the pool, and keep it in a global variable of its own.",
    )


def of_descriptor(fd: int, name: object, flags: int, destination: Destination) -> Call:
    """Arrives as a new descriptor for the file. `flags` never create or truncate."""
    if system.descriptor_path(fd) and destination.handles:  # even if the file has no name left
        return RiskyCall(filerefs.reopen_descriptor, destination.handles.descriptor(fd), flags)
    if (path := filerefs.path_of(fd, name)) is None:
        raise filerefs.gone()
    return RiskyCall(filerefs.FileRef.at(path, destination.is_remote).open, flags)


def of_map(region: Region, destination: Destination) -> tuple[Call, int] | None:
    """One step for all that lie in a map, and the address here of the first byte it gives."""
    key = "map", region.address, region.length
    if key not in destination.scratch:
        remapped = of_region(region, destination, within_file=True)
        destination.scratch[key] = remapped and (remapped, region.address - region.lead)
    return destination.scratch[key]  # type: ignore[no-any-return]


def of_region(region: Region, destination: Destination, within_file: bool = False) -> Call | None:
    """Arrives as an mmap with the region at its `lead`. None if only a copy can travel."""
    if region.is_inherited_only and not (destination.handles or destination.is_remote):
        raise started_without()
    if region.segment:
        return RiskyCall(_map_of_segment, *region.segment) if destination.handles else None
    flags = os.O_RDWR if region.access == mmap.ACCESS_WRITE else os.O_RDONLY
    if os.path.isfile(region.path) and not region.path.endswith(DELETED):
        source = region.path
        descriptor: Call = RiskyCall(filerefs.FileRef.at(source, destination.is_remote).open, flags)
    elif destination.handles and (fd := system.descriptor_of_deleted(region.inode)) is not None:
        source = str(system.descriptor_path(fd))  # the one that every mmap keeps
        descriptor = of_descriptor(fd, None, flags, destination)
    else:
        return None
    # A listed map ends on a page, and may reach far beyond its file.
    if within_file and 0 < (length := os.stat(source).st_size - region.offset) < region.length:
        region = region._replace(length=length)
    if not system.lists_maps and not mappings.starts_alike(region):
        return None
    edits = mappings.edits_of(region, source) if region.access == mmap.ACCESS_COPY else []
    return RiskyCall(mappings.map_again, descriptor, region, edits)


def _map_of_segment(holder: Any, attribute: str) -> object:
    def close() -> None:
        """A SharedMemory would complain of the arrays over its map, so the map goes with them."""
        setattr(holder, attribute, None)
        type(holder).close(holder)

    if hasattr(holder, "close"):
        holder.close = close
    return getattr(unpickler.keep(holder), attribute)
