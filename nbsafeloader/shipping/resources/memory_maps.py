"""mmap objects."""

from __future__ import annotations

import ctypes
import mmap

from nbsafeloader.base.system import LINUX
from nbsafeloader.shipping import mappings
from nbsafeloader.shipping.pickler import Pickler
from nbsafeloader.shipping.reducers import reduces
from nbsafeloader.shipping.standins import CannotTravel
from nbsafeloader.shipping.steps import Reduced


class _Buffer(ctypes.Structure):
    """Py_buffer, the only way to the address of read-only memory."""

    _fields_ = (("address", ctypes.c_void_p), ("rest", ctypes.c_void_p * 16))


@reduces(mmap.mmap)
def reduce_mmap(mapped: mmap.mmap, pickler: Pickler) -> Reduced:
    if mapped.closed:
        return _closed, ()
    region = mappings.region_at(_address(mapped), len(mapped), pickler)
    if region and (remapped := mappings.remapping(region, pickler)):
        return _at, (remapped, mapped.tell())
    with memoryview(mapped) as memory:
        private = memory.readonly or "ACCESS_COPY" in repr(mapped)
    if not private and not (region is None and LINUX):
        raise CannotTravel(
            "it is writable, and its file cannot be found, so a copy would lose the writes",
            "Use np.memmap on a named file, or multiprocessing.shared_memory.",
        )
    return _copy, (mapped[:], mapped.tell())


def _address(mapped: mmap.mmap) -> int:
    buffer = _Buffer()
    ctypes.pythonapi.PyObject_GetBuffer(ctypes.py_object(mapped), ctypes.byref(buffer), 0)
    address = int(buffer.address)
    ctypes.pythonapi.PyBuffer_Release(ctypes.byref(buffer))
    return address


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
