"""Map a region of a file again in a child, so that it is never copied."""

from __future__ import annotations

import mmap
import os
from typing import TYPE_CHECKING, Any

from nbsafeloader.base.system import system
from nbsafeloader.base.system.interface import DELETED
from nbsafeloader.memory.regions import Region, memory_at
from nbsafeloader.objects.steps import Call, RiskyCall
from nbsafeloader.shipping import filerefs, unpickler
from nbsafeloader.shipping.standins import CannotTravel

if TYPE_CHECKING:
    from nbsafeloader.shipping.pickler import Pickler

_BLOCK = 2**20
STARTED_WITHOUT = CannotTravel(
    "it is in shared memory, which this process was started without",
    "Create it before the pool.",
)


def remapping(region: Region, pickler: Pickler) -> Call | None:
    """Arrives as an mmap with the region at its `lead`. None if only a copy can travel."""
    if region.is_inherited_only and not (pickler.handles or pickler.options.remote):
        raise STARTED_WITHOUT
    if region.segment:
        return RiskyCall(_map_of_segment, *region.segment) if pickler.handles else None
    flags = os.O_RDWR if region.access == mmap.ACCESS_WRITE else os.O_RDONLY
    if os.path.isfile(region.path) and not region.path.endswith(DELETED):
        source = region.path
        descriptor: Call = RiskyCall(filerefs.FileRef.at(source, pickler).open, flags)
    elif pickler.handles and (fd := system.descriptor_of_deleted(region.inode)) is not None:
        source = str(system.descriptor_path(fd))  # the one that every mmap keeps
        descriptor = filerefs.reopening(fd, None, flags, pickler)
    else:
        return None
    if not system.lists_maps and not _starts_alike(region):
        return None
    edits = _edits(region, source) if region.access == mmap.ACCESS_COPY else []
    return RiskyCall(_map, descriptor, region, edits)


def _map(fd: int, region: Region, edits: list[tuple[int, bytes]]) -> object:
    lead, offset, length = region.lead, region.offset, region.length
    try:
        if os.fstat(fd).st_size < offset + length:  # Windows would grow the file
            raise ValueError("the file is shorter than it was when it was mapped")
        mapped = mmap.mmap(fd, lead + length, access=region.access, offset=offset - lead)
    finally:
        os.close(fd)
    for start, content in edits:
        mapped[lead + start : lead + start + len(content)] = content
    return mapped


def _map_of_segment(holder: Any, attribute: str) -> object:
    def close() -> None:
        """A SharedMemory would complain of the arrays over its map, so the map goes with them."""
        setattr(holder, attribute, None)
        type(holder).close(holder)

    if hasattr(holder, "close"):
        holder.close = close
    return getattr(unpickler.keep(holder), attribute)


def _starts_alike(region: Region) -> bool:
    """Without /proc, a replaced file shows only by its content."""
    if region.access == mmap.ACCESS_COPY:
        return True  # every difference is sent as an edit
    length = min(region.length, _BLOCK)
    with open(region.path, "rb", opener=system.open_existing) as file:
        file.seek(region.offset)
        return file.read(length) == bytes(memory_at(region.address, length))


def _edits(region: Region, source: str) -> list[tuple[int, bytes]]:
    """What this process has written to a copy-on-write map."""
    memory = memory_at(region.address, region.length)
    if (spans := system.edited_spans(region.address, region.length)) is not None:
        return [(start, bytes(memory[start:end])) for start, end in spans]
    with open(source, "rb", opener=system.open_existing) as file:
        file.seek(region.offset)
        blocks = ((at, bytes(memory[at : at + _BLOCK])) for at in range(0, len(memory), _BLOCK))
        return [(at, block) for at, block in blocks if block != file.read(len(block))]
