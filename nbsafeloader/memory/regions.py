"""Find which file or shared memory is mapped at an address, and map it again in a child.

Reducers use this to send an array, a tensor or an mmap without copying it. Only `map_again` runs in
the child. `address_of` and `memory_at` convert between buffers and addresses in any process.
"""

from __future__ import annotations

import bisect
import ctypes
import gc
import mmap
import multiprocessing
import os
import re
from typing import Any, NamedTuple

from nbsafeloader.base import temp
from nbsafeloader.base.objects import origins
from nbsafeloader.base.system import system
from nbsafeloader.base.system.interface import DELETED
from nbsafeloader.base.this_process import BACKENDS

_MMAP_REPR = re.compile(r"access=(\w+).*offset=(\d+)")
# The classes of multiprocessing that own shared memory, each with the attribute for its mmap.
_SHARED_MEMORY_TYPES = {
    ("multiprocessing.shared_memory", "SharedMemory"): "_mmap",
    **{(f"{backend}.heap", "Arena"): "buffer" for backend in BACKENDS},
}
_WORTH_A_SEARCH_BYTES = 2**20
_VIEW_OF_MEMORY = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int
)(("PyMemoryView_FromMemory", ctypes.pythonapi))
_WRITABLE = 0x200  # PyBUF_WRITE

_CHUNK_BYTES = 2**20


class Region(NamedTuple):
    """`length` mapped bytes at `address`, which show a file or shared memory from `offset` on."""

    address: int
    length: int
    path: str
    offset: int
    access: int  # one of mmap's ACCESS_ constants
    inode: int = 0
    # For shared memory that has no path: a picklable owner, and the attribute for its mmap.
    shared_owner: tuple[Any, str] | None = None

    @property
    def lead(self) -> int:
        """The offset of the region in the map that a child makes, which must start on a page."""
        return self.offset if self.shared_owner else self.offset % mmap.ALLOCATIONGRANULARITY

    @property
    def is_inherited_only(self) -> bool:
        """Whether it is writable and has no path, so only a starting process can share it."""
        nameless = bool(self.shared_owner) or self.path.endswith(DELETED)
        return nameless and self.access == mmap.ACCESS_WRITE


def region_at(address: int, length: int, scratch: dict[Any, Any]) -> Region | None:
    """Like `map_containing`, but return only the part of the map that these bytes take up."""
    if (whole := map_containing(address, length, scratch)) is None:
        return None
    offset = whole.offset + address - whole.address
    return whole._replace(address=address, length=length, offset=offset)


def map_containing(address: int, length: int, scratch: dict[Any, Any]) -> Region | None:
    """Return the whole map that holds these bytes, or None if they are in no mapped file.

    The list of this process's maps is cached in `scratch`, for further calls.
    """
    if "maps" not in scratch:
        listed = system.maps() if system.lists_maps else _find_maps_with_gc()
        scratch["maps"] = [Region(*each) for each in listed]
    maps: list[Region] = scratch["maps"]
    position = bisect.bisect(maps, address, key=lambda region: region.address) - 1
    if position < 0 or address >= (whole := maps[position]).address + whole.length:
        return None
    # The system lists a map in pieces after a madvise() on a part of it.
    return whole._replace(length=max(whole.length, address + length - whole.address))


def is_worth_a_search(length: int) -> bool:
    """Return whether to look for a map under `length` bytes, before copying them.

    Where the system does not list maps, a search is slow. So small memory is copied there, unless
    it could be multiprocessing's shared memory.
    """
    return system.lists_maps or length >= _WORTH_A_SEARCH_BYTES or bool(_shared_memory_types())


def describe_mmap(mapped: mmap.mmap, path: str = "") -> Region:
    """Return an mmap's region. It shows its offset and access only in its repr, and no path."""
    access, offset = _MMAP_REPR.findall(repr(mapped))[0]
    known = getattr(mmap, access) or mmap.ACCESS_WRITE
    return Region(address_of(mapped), len(mapped), path, int(offset), known)


def map_again(fd: int, region: Region, edits: list[tuple[int, bytes]]) -> object:
    """Map `region` from the file `fd`, apply `private_edits` to it, and close `fd`."""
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


def matches_file_start(region: Region) -> bool:
    """Return whether the region begins with the same bytes as the file at its path.

    Where the system does not list maps, this is the only sign that a file has been replaced.
    """
    if region.access == mmap.ACCESS_COPY:
        return True  # every difference is sent as an edit
    length = min(region.length, _CHUNK_BYTES)
    with open(region.path, "rb", opener=system.open_existing) as file:
        file.seek(region.offset)
        return file.read(length) == bytes(memory_at(region.address, length))


def private_edits(region: Region, source: str) -> list[tuple[int, bytes]]:
    """Return what this process has written to a copy-on-write map, as offsets and bytes."""
    memory = memory_at(region.address, region.length)
    if (spans := system.edited_spans(region.address, region.length)) is not None:
        return [(start, bytes(memory[start:end])) for start, end in spans]
    with open(source, "rb", opener=system.open_existing) as file:
        file.seek(region.offset)
        blocks = (
            (at, bytes(memory[at : at + _CHUNK_BYTES]))
            for at in range(0, len(memory), _CHUNK_BYTES)
        )
        return [(at, block) for at, block in blocks if block != file.read(len(block))]


class _PyBuffer(ctypes.Structure):
    """C's Py_buffer, which is the only way to the address of read-only memory."""

    _fields_ = (("address", ctypes.c_size_t), ("rest", ctypes.c_void_p * 16))


def address_of(memory: Any) -> int:
    """Return the address of the first byte of a contiguous buffer."""
    buffer = _PyBuffer()
    ctypes.pythonapi.PyObject_GetBuffer(ctypes.py_object(memory), ctypes.byref(buffer), 0)
    address = int(buffer.address)
    ctypes.pythonapi.PyBuffer_Release(ctypes.byref(buffer))
    return address


def memory_at(address: int, length: int) -> memoryview:
    """Return a writable view of the bytes at an address. The caller must keep them alive.

    A ctypes array would do the same, but needs a new class for each length.
    """
    view: memoryview = _VIEW_OF_MEMORY(address, length, _WRITABLE) if length else memoryview(b"")
    return view


def _find_maps_with_gc() -> list[Region]:
    """List the maps where the system does not, from every mmap object and its owner."""
    if not multiprocessing.parent_process():  # a child freezes only the libraries' objects
        gc.unfreeze()  # the search skips frozen objects, and a copy would lose the child's writes
    attributes, memmap = _shared_memory_types(), origins.find_loaded("numpy", "memmap")
    found = gc.get_referrers(mmap.mmap, *attributes, *filter(None, [memmap]))
    names = {id(each._mmap): each.filename for each in found if type(each) is memmap}
    owners = {
        id(vars(each).get(attribute)): (each, attribute)
        for each in found
        if (attribute := attributes.get(type(each)))
    }
    listed = system.paths_of_maps()
    maps = []
    for mapped in (each for each in found if type(each) is mmap.mmap and not each.closed):
        path = str(listed.get(address_of(mapped)) or names.get(id(mapped)) or "")
        if shared_owner := owners.get(id(mapped)):
            maps.append(describe_mmap(mapped)._replace(shared_owner=shared_owner))
        elif path and not os.path.basename(path).startswith(temp.PREFIX):
            maps.append(describe_mmap(mapped, path))
    return sorted(maps, key=lambda region: region.address)


def _shared_memory_types() -> dict[type, str]:
    return {
        kind: held
        for name, held in _SHARED_MEMORY_TYPES.items()
        if (kind := origins.find_loaded(*name))
    }
