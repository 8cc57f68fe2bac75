"""Map a region of a file again in a child, so that it is never copied."""

from __future__ import annotations

import mmap
import os

from nbsafeloader.base.system import system
from nbsafeloader.memory.regions import Region, memory_at

_BLOCK = 2**20


def map_again(fd: int, region: Region, edits: list[tuple[int, bytes]]) -> object:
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


def starts_alike(region: Region) -> bool:
    """Where the system does not list maps, a replaced file shows only by its content."""
    if region.access == mmap.ACCESS_COPY:
        return True  # every difference is sent as an edit
    length = min(region.length, _BLOCK)
    with open(region.path, "rb", opener=system.open_existing) as file:
        file.seek(region.offset)
        return file.read(length) == bytes(memory_at(region.address, length))


def edits_of(region: Region, source: str) -> list[tuple[int, bytes]]:
    """What this process has written to a copy-on-write map."""
    memory = memory_at(region.address, region.length)
    if (spans := system.edited_spans(region.address, region.length)) is not None:
        return [(start, bytes(memory[start:end])) for start, end in spans]
    with open(source, "rb", opener=system.open_existing) as file:
        file.seek(region.offset)
        blocks = ((at, bytes(memory[at : at + _BLOCK])) for at in range(0, len(memory), _BLOCK))
        return [(at, block) for at, block in blocks if block != file.read(len(block))]
