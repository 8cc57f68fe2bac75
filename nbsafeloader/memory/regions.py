"""What is mapped at an address: part of a file, or of multiprocessing's shared memory.

Map a region of a file again in a child, so that it is never copied.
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

_SETUP = re.compile(r"access=(\w+).*offset=(\d+)")
_SEGMENTS = {
    ("multiprocessing.shared_memory", "SharedMemory"): "_mmap",
    **{(f"{backend}.heap", "Arena"): "buffer" for backend in BACKENDS},
}
_WORTH_A_SEARCH_BYTES = 2**20
_VIEW_OF_MEMORY = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int
)(("PyMemoryView_FromMemory", ctypes.pythonapi))
_WRITABLE = 0x200  # PyBUF_WRITE


class Region(NamedTuple):
    """`length` bytes at `address`, which show `path` or `segment` from `offset` on."""

    address: int
    length: int
    path: str
    offset: int
    access: int
    inode: int = 0
    segment: tuple[Any, str] | None = None  # an object that pickles, and its mmap's attribute

    @property
    def lead(self) -> int:
        """Where the region starts in the map that a child makes."""
        return self.offset if self.segment else self.offset % mmap.ALLOCATIONGRANULARITY

    @property
    def is_inherited_only(self) -> bool:
        """Whether its writes can be shared only with a process that is starting."""
        nameless = bool(self.segment) or self.path.endswith(DELETED)
        return nameless and self.access == mmap.ACCESS_WRITE


def region_at(address: int, length: int, scratch: dict[Any, Any]) -> Region | None:
    """`scratch` keeps the list of maps for further calls."""
    if (whole := map_containing(address, length, scratch)) is None:
        return None
    offset = whole.offset + address - whole.address
    return whole._replace(address=address, length=length, offset=offset)


def map_containing(address: int, length: int, scratch: dict[Any, Any]) -> Region | None:
    """All of the map that holds these bytes."""
    if "maps" not in scratch:
        listed = system.maps() if system.lists_maps else _found_among_objects()
        scratch["maps"] = [Region(*each) for each in listed]
    maps: list[Region] = scratch["maps"]
    position = bisect.bisect(maps, address, key=lambda region: region.address) - 1
    if position < 0 or address >= (whole := maps[position]).address + whole.length:
        return None
    # The system lists a map in pieces once it has been advised on a part of it.
    return whole._replace(length=max(whole.length, address + length - whole.address))


def is_worth_a_search(length: int) -> bool:
    """Where a search is slow, small memory is copied, unless it could be a segment's."""
    return system.lists_maps or length >= _WORTH_A_SEARCH_BYTES or bool(_segment_types())


def describe_mmap(mapped: mmap.mmap, path: str = "") -> Region:
    """An mmap gives its offset and access only in its repr, and its file nowhere."""
    access, offset = _SETUP.findall(repr(mapped))[0]
    known = getattr(mmap, access) or mmap.ACCESS_WRITE
    return Region(address_of(mapped), len(mapped), path, int(offset), known)


class _Buffer(ctypes.Structure):
    """Py_buffer, the only way to the address of read-only memory."""

    _fields_ = (("address", ctypes.c_size_t), ("rest", ctypes.c_void_p * 16))


def address_of(memory: Any) -> int:
    buffer = _Buffer()
    ctypes.pythonapi.PyObject_GetBuffer(ctypes.py_object(memory), ctypes.byref(buffer), 0)
    address = int(buffer.address)
    ctypes.pythonapi.PyBuffer_Release(ctypes.byref(buffer))
    return address


def memory_at(address: int, length: int) -> memoryview:
    """An array of ctypes would need a new class for each length."""
    view: memoryview = _VIEW_OF_MEMORY(address, length, _WRITABLE) if length else memoryview(b"")
    return view


def _found_among_objects() -> list[Region]:
    """Where the system does not list them, look at every mmap and at what holds it."""
    if not multiprocessing.parent_process():  # in a child, what is frozen is the libraries'
        gc.unfreeze()  # the search skips frozen objects, and a copy would lose the child's writes
    attributes, memmap = _segment_types(), origins.find_loaded("numpy", "memmap")
    found = gc.get_referrers(mmap.mmap, *attributes, *filter(None, [memmap]))
    names = {id(each._mmap): each.filename for each in found if type(each) is memmap}
    holders = {
        id(vars(each).get(attribute)): (each, attribute)
        for each in found
        if (attribute := attributes.get(type(each)))
    }
    listed = system.paths_of_maps()
    maps = []
    for mapped in (each for each in found if type(each) is mmap.mmap and not each.closed):
        path = str(listed.get(address_of(mapped)) or names.get(id(mapped)) or "")
        if segment := holders.get(id(mapped)):
            maps.append(describe_mmap(mapped)._replace(segment=segment))
        elif path and not os.path.basename(path).startswith(temp.PREFIX):
            maps.append(describe_mmap(mapped, path))
    return sorted(maps, key=lambda region: region.address)


def _segment_types() -> dict[type, str]:
    return {kind: held for name, held in _SEGMENTS.items() if (kind := origins.find_loaded(*name))}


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
