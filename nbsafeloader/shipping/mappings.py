"""Map a region of a file again in a child, so that it is never copied."""

from __future__ import annotations

import bisect
import contextlib
import ctypes
import mmap
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from nbsafeloader.base.system import LINUX
from nbsafeloader.shipping import filerefs
from nbsafeloader.shipping.steps import Call, RiskyCall

if TYPE_CHECKING:
    from nbsafeloader.shipping.pickler import Pickler

_BLOCK = 2**20
_DELETED = " (deleted)"
_MAPS_LINE = re.compile(r"(\w+)-(\w+) (\S+) (\w+) \S+ (\d+) +(/.*)")
# In the top byte of a /proc/self/pagemap entry: swapped out, or present and not the file's.
_PRIVATE_PAGES = re.compile(rb"[\x40-\x5f\x80-\x9f\xc0-\xdf]+")


@dataclass(frozen=True)
class Region:
    """`length` bytes at `address`, which show `path` from `offset` on."""

    address: int
    length: int
    path: str
    offset: int
    access: int
    inode: int = 0


def region_at(address: int, length: int, pickler: Pickler) -> Region | None:
    """Ask Linux which file is mapped there. It follows renames, and knows of deletions."""
    if not LINUX:
        return None
    if "maps" not in pickler.scratch:
        text = os.fsdecode(Path("/proc/self/maps").read_bytes())
        rows = _MAPS_LINE.findall(text)
        pickler.scratch["maps"] = [(int(start, 16), int(end, 16), *r) for start, end, *r in rows]
    rows = pickler.scratch["maps"]
    position = bisect.bisect(rows, address, key=lambda row: row[0]) - 1
    if position < 0 or address >= rows[position][1]:
        return None
    start, _, rights, offset, inode, path = rows[position]
    shared = mmap.ACCESS_WRITE if rights[3] == "s" else mmap.ACCESS_COPY
    access = shared if rights[1] == "w" else mmap.ACCESS_READ
    return Region(address, length, path, int(offset, 16) + address - start, access, int(inode))


def remapping(region: Region, pickler: Pickler) -> Call | None:
    """Arrives as an mmap that ends where the region does. None if only a copy can travel."""
    flags = os.O_RDWR if region.access == mmap.ACCESS_WRITE else os.O_RDONLY
    if os.path.isfile(region.path) and not region.path.endswith(_DELETED):
        source = region.path
        descriptor: Call = RiskyCall(filerefs.FileRef.at(source, pickler).open, flags)
    elif pickler.handles and (fd := _descriptor_with(region.inode)) is not None:
        source = f"/proc/self/fd/{fd}"
        descriptor = filerefs.reopening(fd, None, flags, pickler)
    else:
        return None
    if not LINUX and not _starts_alike(region):
        return None
    edits = _edits(region, source) if region.access == mmap.ACCESS_COPY else []
    return RiskyCall(_map, descriptor, region.offset, region.length, region.access, edits)


def offset_of(mapped: mmap.mmap) -> int:
    """An mmap gives its offset and access only in its repr."""
    found = re.search(r"offset=(\d+)", repr(mapped))
    return int(found[1]) if found else 0


def memory_at(address: int, length: int) -> memoryview:
    return memoryview((ctypes.c_char * length).from_address(address)).cast("B")


def _map(fd: int, offset: int, length: int, access: int, edits: list[tuple[int, bytes]]) -> object:
    lead = offset % mmap.ALLOCATIONGRANULARITY
    try:
        if os.fstat(fd).st_size < offset + length:  # Windows would grow the file
            raise ValueError("the file is shorter than it was when it was mapped")
        mapped = mmap.mmap(fd, lead + length, access=access, offset=offset - lead)
    finally:
        os.close(fd)
    for start, content in edits:
        mapped[lead + start : lead + start + len(content)] = content
    return mapped


def _descriptor_with(inode: int) -> int | None:
    """An mmap keeps a descriptor of its own, which outlives the file's name."""
    for name in os.listdir("/proc/self/fd") if LINUX else ():
        with contextlib.suppress(OSError):
            nameless = os.readlink(f"/proc/self/fd/{name}").endswith(_DELETED)
            if nameless and os.fstat(int(name)).st_ino == inode:
                return int(name)
    return None


def _starts_alike(region: Region) -> bool:
    """Without /proc, a replaced file shows only by its content."""
    if region.access == mmap.ACCESS_COPY:
        return True  # every difference is sent as an edit
    length = min(region.length, _BLOCK)
    with open(region.path, "rb") as file:
        file.seek(region.offset)
        return file.read(length) == bytes(memory_at(region.address, length))


def _edits(region: Region, source: str) -> list[tuple[int, bytes]]:
    """What this process has written to a copy-on-write map."""
    memory = memory_at(region.address, region.length)
    if LINUX:
        with contextlib.suppress(OSError):
            return [(start, bytes(memory[start:end])) for start, end in _private_spans(region)]
    with open(source, "rb") as file:
        file.seek(region.offset)
        blocks = ((at, bytes(memory[at : at + _BLOCK])) for at in range(0, len(memory), _BLOCK))
        return [(at, block) for at, block in blocks if block != file.read(len(block))]


def _private_spans(region: Region) -> list[tuple[int, int]]:
    """Read from the page table, which spares us reading gigabytes to compare them."""
    first, lead = divmod(region.address, mmap.PAGESIZE)
    count = -(-(lead + region.length) // mmap.PAGESIZE)
    with open("/proc/self/pagemap", "rb") as table:
        table.seek(first * 8)
        flags = table.read(count * 8)[7::8]
    if len(flags) != count:
        raise OSError("the page table is incomplete")
    spans = (found.span() for found in _PRIVATE_PAGES.finditer(flags))
    return [(max(a * mmap.PAGESIZE - lead, 0), b * mmap.PAGESIZE - lead) for a, b in spans]
