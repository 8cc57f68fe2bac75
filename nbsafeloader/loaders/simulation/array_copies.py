"""Give a simulated worker its own NumPy arrays and tensors.

The worker gets one private version of each storage or base array: by switching its contents, by
copying it or by mapping it again. So views of the same memory stay views of each other.
"""

from __future__ import annotations

import bisect
import itertools
import mmap
import sys
from dataclasses import dataclass
from typing import IO, Any

from nbsafeloader.loaders.simulation import switched_state
from nbsafeloader.loaders.simulation.copier import ToThisProcess, is_a, reopen
from nbsafeloader.loaders.simulation.switched_state import SwitchedValue
from nbsafeloader.memory import allocation, regions, storages
from nbsafeloader.memory.view_blocks import Footprint
from nbsafeloader.reducers import memory_maps, tensors

# Switched memory is read twice for each batch, so there must be little of it.
_MOST_SWITCHED_BYTES, _MOST_SWITCHED_OWNERS = 2**20, 64
_MAPPED_FROM_BYTES = 4 * 2**20
_IN_A_FILE_FROM_BYTES = 256 * 2**20

Span = tuple[int, int]  # the first address, and the one after the last


class ArrayFiles(dict[Span, IO[bytes]]):
    """Files with copies of the notebook's largest arrays, which workers map copy-on-write.

    The files are closed with this object. Their maps stay valid.
    """

    def __del__(self) -> None:
        for file in self.values():
            file.close()


@dataclass(eq=False, slots=True)
class _WorkerMemory:
    """The worker's version of the memory of one storage or base array."""

    buffer: Any  # None if the notebook's memory is used, with its bytes switched
    original_address: int = 0  # of the byte in the notebook's memory that `buffer` begins with
    lazy_bytes: int = 0  # how much more may be copied view by view, before the whole is copied
    storage: Any = None  # torch's storage over `buffer`, once a tensor has needed one


class WorkerArrays:
    """The arrays and tensors of one simulated worker.

    The first small ones stay at their address, which C code may have kept, and their bytes are
    switched. Others are copied. Memory that a real worker would share with the notebook, or that
    C code owns, is shared.
    """

    def __init__(
        self, switched: list[SwitchedValue], raw_addresses: list[int], files: ArrayFiles
    ) -> None:
        """Switched memory is added to `switched`. Memory at `raw_addresses` never moves."""
        self._switched, self._raw_addresses, self._files = switched, raw_addresses, files
        self._memory_by_owner: dict[Span, _WorkerMemory | None] = {}  # None if it is shared
        self._switched_bytes = self._switched_owners = 0
        self._destination = ToThisProcess()
        self._remapped: dict[int, Any] = {}  # by the address of the notebook's map
        self._worker_spans: list[Span] = []  # of all the memory that is the worker's

    def workers_version(self, array: Any) -> Any:
        """Return the worker's array or tensor, without attributes, or `array` if it is shared."""
        if (found := _owner_of(array)) is None:
            return array
        (owner, may_be_mapped), (low, high) = found, _span(array)
        if (span := _span(owner)) not in self._memory_by_owner:
            self._memory_by_owner[span] = self._new_memory(owner, span, high - low, may_be_mapped)
        if (memory := self._memory_by_owner[span]) is None:
            return array
        if memory.lazy_bytes > 0:  # a small view of a large array takes only the pages it needs
            memory.lazy_bytes -= high - low
            low, high = (low, high) if memory.lazy_bytes > 0 else span
            start = memory.original_address
            memory.buffer[low - start : high - start] = _bytes_at((low, high))
        return _tensor_over(memory, array) if _is_tensor(array) else _array_over(memory, array)

    def share(self, array: Any) -> None:
        """Leave an array's memory shared with the notebook. Call this before `workers_version`."""
        if found := _owner_of(array):
            self._memory_by_owner.setdefault(_span(found[0]), None)

    def finish(self) -> None:
        """Prepare for `copy_if_in_worker_memory`. Call this after the last `workers_version`."""
        self._memory_by_owner.clear()
        spans = sorted(self._worker_spans)
        ends = itertools.accumulate((high for _, high in spans), max)  # spans may overlap
        self._worker_spans = [(low, end) for (low, _), end in zip(spans, ends, strict=True)]

    def copy_if_in_worker_memory(self, array: Any) -> Any:
        """Return a copy if `array` is a view of the worker's memory, and otherwise `array`."""
        is_tensor = _is_tensor(array)
        if is_tensor and (
            tensors.as_base_tensor(array) is None or not tensors.is_dense_on_cpu(array)
        ):
            return array
        address = _span(array)[0]
        position = bisect.bisect(self._worker_spans, (address, sys.maxsize)) - 1
        if position < 0 or address >= self._worker_spans[position][1]:
            return array
        if is_tensor:
            return array.detach().clone().requires_grad_(array.requires_grad)
        return array.copy("K")

    def _new_memory(
        self, owner: Any, span: Span, view_bytes: int, may_be_mapped: bool
    ) -> _WorkerMemory | None:
        """Map again, switch or copy the memory of `owner`. Return None to share it.

        `view_bytes` is how much of it the first view spans.
        """
        low, size, scratch = span[0], span[1] - span[0], self._destination.scratch
        if may_be_mapped and (region := regions.map_containing(low, size, scratch)):
            return self._map_again(region)
        has_room = self._switched_bytes + size <= _MOST_SWITCHED_BYTES
        if has_room and self._switched_owners < _MOST_SWITCHED_OWNERS:
            self._switched_bytes += size
            self._switched_owners += 1
            self._switched.append(_switch_bytes_of(owner))
            self._worker_spans.append(span)
            return _WorkerMemory(None)
        if any(low <= address < span[1] for address in self._raw_addresses):
            return None
        is_mostly_used = 2 * view_bytes > size
        if size < _MAPPED_FROM_BYTES:
            memory = _WorkerMemory(bytearray(_bytes_at(span)), low)
        elif is_mostly_used and (size >= _IN_A_FILE_FROM_BYTES or not allocation.has_room(size)):
            memory = _WorkerMemory(self._copy_through_file(span, size), low)
        else:
            empty = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
            memory = _WorkerMemory(empty, low, lazy_bytes=size)
        self._record_span(memory.buffer)
        return memory

    def _copy_through_file(self, span: Span, size: int) -> mmap.mmap:
        if span not in self._files:
            self._files[span], _ = allocation.create_nameless_file(
                size, lambda file: file.write(_bytes_at(span))
            )
        return mmap.mmap(self._files[span].fileno(), size, access=mmap.ACCESS_COPY)

    def _map_again(self, region: regions.Region) -> _WorkerMemory | None:
        """Map a copy-on-write file a second time. Real workers share any other kind of map."""
        if region.access != mmap.ACCESS_COPY:
            return None
        if region.address not in self._remapped:
            recipe, address = memory_maps.remap_once(region, self._destination) or (None, 0)
            is_mapped = type(buffer := reopen(recipe)) is mmap.mmap
            self._remapped[region.address] = (buffer, address) if is_mapped else None
            if is_mapped:
                self._record_span(buffer)
        return (found := self._remapped[region.address]) and _WorkerMemory(*found)

    def _record_span(self, buffer: Any) -> None:
        address = regions.address_of(buffer)
        self._worker_spans.append((address, address + len(buffer)))


def _owner_of(array: Any) -> tuple[Any, bool] | None:
    """Return the storage or base array with the memory, and whether that may be a mapped file.

    Return None if the memory is to be shared, as when it is read-only, on a GPU or owned by C code.
    """
    if _is_tensor(array):
        data = tensors.as_base_tensor(array)
        if data is None or not (tensors.is_dense_on_cpu(data) and array.is_leaf and data.numel()):
            return None
        storage = data.untyped_storage()
        return None if storage.is_shared() else (storage, not storage.resizable())
    if not (array.flags.writeable and array.nbytes):
        return None
    root = source = array
    while (is_array := is_a(source, "numpy", "ndarray")) or type(source).__name__ == "DummyArray":
        root, source = source if is_array else root, source.base  # as_strided adds a DummyArray
    source = source.obj if type(source) is memoryview else source
    if _is_tensor(source):
        return _owner_of(source)
    if type(source) is mmap.mmap:
        return (root, True) if regions.describe_mmap(source).access == mmap.ACCESS_COPY else None
    return (root, False) if source is None or type(source) in (bytes, bytearray) else None


def _span(value: Any) -> Span:
    """Return the addresses that an array, a tensor or a storage covers."""
    if _is_tensor(value):
        return storages.footprint(value, value.untyped_storage().data_ptr()).span()
    if is_a(value, "torch", "UntypedStorage"):
        return (address := value.data_ptr()), address + value.nbytes()
    return Footprint(_address(value), value.itemsize, value.shape, value.strides).span()


def _address(array: Any) -> int:
    return int(array.__array_interface__["data"][0])


def _bytes_at(span: Span) -> memoryview:
    return regions.memory_at(span[0], span[1] - span[0])


def _switch_bytes_of(owner: Any) -> SwitchedValue:
    # The address is looked up each time, since resize_() and share_memory_() move a storage.
    def write(content: bytes) -> None:
        target = _bytes_at(_span(owner))
        target[: len(content)] = content[: len(target)]

    return switched_state.of_plain_data(lambda: bytes(_bytes_at(_span(owner))), write)


def _tensor_over(memory: _WorkerMemory, tensor: Any) -> Any:
    """Return a tensor with the layout of `tensor`, over the worker's memory."""
    data = tensors.as_base_tensor(tensor)
    storage = data.untyped_storage()
    if memory.buffer is not None and memory.storage is None:
        rest = memoryview(memory.buffer)[storage.data_ptr() - memory.original_address :]
        memory.storage = storages.storage_over(rest[: storage.nbytes()])
    storage = storage if memory.storage is None else memory.storage
    build, arguments, *_ = tensors.reduce_over_storage(tensor, data, storage)
    view = build(*arguments)
    view.grad = tensor.grad
    return view


def _array_over(memory: _WorkerMemory, array: Any) -> Any:
    """Return an array with the layout of `array`, over the worker's memory."""
    ndarray = sys.modules["numpy"].ndarray
    if memory.buffer is None:
        return ndarray.view(array)
    offset, cls = _address(array) - memory.original_address, type(array)
    return ndarray.__new__(cls, array.shape, array.dtype, memory.buffer, offset, array.strides)


def _is_tensor(value: Any) -> bool:
    return is_a(value, "torch", "Tensor")
