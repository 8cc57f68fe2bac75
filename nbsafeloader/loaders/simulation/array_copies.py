"""A simulated worker's arrays and tensors. Views of the same memory stay views of each other."""

from __future__ import annotations

import bisect
import itertools
import mmap
import sys
from dataclasses import dataclass
from typing import IO, Any

from nbsafeloader.loaders.simulation import switched_state
from nbsafeloader.loaders.simulation.copier import ToThisProcess, is_a, reopen
from nbsafeloader.memory import allocation, regions, storages
from nbsafeloader.memory.view_blocks import Footprint
from nbsafeloader.reducers import memory_maps, tensors

# Memory that stays in place is read twice for each batch, so there is little of it.
_MOST_BYTES_IN_PLACE, _MOST_BLOCKS_IN_PLACE = 2**20, 64
_MAPPED_FROM_BYTES = 4 * 2**20
_IN_A_FILE_FROM_BYTES = 256 * 2**20

Span = tuple[int, int]  # the first address, and the one after the last


class ArrayFiles(dict[Span, IO[bytes]]):
    """Copies of the notebook's largest arrays. A map of one outlives its file object."""

    def __del__(self) -> None:
        for file in self.values():
            file.close()


@dataclass(eq=False, slots=True)
class _WorkerMemory:
    """What a worker has for the memory of one storage, or of one array and its views."""

    memory: Any  # None if it uses the notebook's
    first: int = 0  # the notebook's address that `memory` begins with
    unfilled: int = 0  # how much may yet be copied view by view, before all is copied
    storage: Any = None


class WorkerArrays:
    """The first small ones stay at their address, which C code may have kept. Others are copied.

    Memory that a worker would share with the notebook, or that C code owns, is left alone.
    """

    def __init__(
        self, places: list[switched_state.SwitchedValue], pointers: list[int], copies: ArrayFiles
    ) -> None:
        """`pointers` are addresses that the dataset reaches other than through an array."""
        self._places, self._pointers, self._files = places, pointers, copies
        self._blocks: dict[Span, _WorkerMemory | None] = {}
        self._bytes_in_place = self._blocks_in_place = 0
        self._destination = ToThisProcess()
        self._remapped: dict[int, Any] = {}  # by the address of the notebook's map
        self._spans: list[Span] = []  # of all the memory that is the worker's

    def view_of(self, array: Any) -> Any:
        """The worker's, as yet without its attributes. `array` itself if it is left alone."""
        if (found := _owner_of(array)) is None:
            return array
        (owner, may_be_mapped), (low, high) = found, _span(array)
        if (span := _span(owner)) not in self._blocks:
            self._blocks[span] = self._new_block(owner, span, high - low, may_be_mapped)
        if (block := self._blocks[span]) is None:
            return array
        if block.unfilled > 0:  # a small view of a large array takes only the pages that it needs
            block.unfilled -= high - low
            low, high = (low, high) if block.unfilled > 0 else span
            block.memory[low - block.first : high - block.first] = _memory((low, high))
        return _tensor_over(block, array) if _is_tensor(array) else _array_over(block, array)

    def leave_alone(self, array: Any) -> None:
        """Before any `view_of` its memory."""
        if found := _owner_of(array):
            self._blocks.setdefault(_span(found[0]), None)

    def finish(self) -> None:
        """After the last `view_of`."""
        self._blocks.clear()
        self._spans.sort()
        ends = itertools.accumulate((high for _, high in self._spans), max)
        self._spans = [(low, end) for (low, _), end in zip(self._spans, ends, strict=True)]

    def detached(self, array: Any) -> Any:
        """A copy if `array` looks into the worker's memory, and otherwise `array` itself."""
        if _is_tensor(array) and (
            tensors.as_base_tensor(array) is None or not tensors.is_dense_on_cpu(array)
        ):
            return array
        address = _span(array)[0]
        position = bisect.bisect(self._spans, (address, sys.maxsize)) - 1
        if position < 0 or address >= self._spans[position][1]:
            return array
        if _is_tensor(array):
            return array.detach().clone().requires_grad_(array.requires_grad)
        return array.copy("K")

    def _new_block(
        self, owner: Any, span: Span, used: int, may_be_mapped: bool
    ) -> _WorkerMemory | None:
        low, size = span[0], span[1] - span[0]
        if may_be_mapped and (
            region := regions.map_containing(low, size, self._destination.scratch)
        ):
            return self._map_again(region)
        has_room = self._bytes_in_place + size <= _MOST_BYTES_IN_PLACE
        if has_room and self._blocks_in_place < _MOST_BLOCKS_IN_PLACE:
            self._bytes_in_place += size
            self._blocks_in_place += 1
            self._places.append(_swap_of(owner))
            self._spans.append(span)
            return _WorkerMemory(None)
        if any(low <= pointer < span[1] for pointer in self._pointers):
            return None
        if size < _MAPPED_FROM_BYTES:
            block = _WorkerMemory(bytearray(_memory(span)), low)
        elif 2 * used > size and (size >= _IN_A_FILE_FROM_BYTES or not allocation.has_room(size)):
            if span not in self._files:
                self._files[span], _ = allocation.create_nameless_file(
                    size, lambda file: file.write(_memory(span))
                )
            block = _WorkerMemory(
                mmap.mmap(self._files[span].fileno(), size, access=mmap.ACCESS_COPY), low
            )
        else:
            block = _WorkerMemory(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), low, unfilled=size)
        self._note(block.memory)
        return block

    def _map_again(self, region: regions.Region) -> _WorkerMemory | None:
        """Only a copy-on-write map is a process's own."""
        if region.access != mmap.ACCESS_COPY:
            return None
        if region.address not in self._remapped:
            step, first = memory_maps.remap_once(region, self._destination) or (None, 0)
            is_mapped = type(memory := reopen(step)) is mmap.mmap
            self._remapped[region.address] = (memory, first) if is_mapped else None
            if is_mapped:
                self._note(memory)
        return (found := self._remapped[region.address]) and _WorkerMemory(*found)

    def _note(self, memory: Any) -> None:
        self._spans.append((address := regions.address_of(memory), address + len(memory)))


def _owner_of(array: Any) -> tuple[Any, bool] | None:
    """The storage or the array that has the memory, and whether that may be a mapped file."""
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


def _span(holder: Any) -> Span:
    """Of an array, a tensor or a storage."""
    if _is_tensor(holder):
        return storages.footprint(holder, holder.untyped_storage().data_ptr()).span()
    if is_a(holder, "torch", "UntypedStorage"):
        return (address := holder.data_ptr()), address + holder.nbytes()
    return Footprint(_address(holder), holder.itemsize, holder.shape, holder.strides).span()


def _address(array: Any) -> int:
    return int(array.__array_interface__["data"][0])


def _memory(span: Span) -> memoryview:
    return regions.memory_at(span[0], span[1] - span[0])


def _swap_of(owner: Any) -> switched_state.SwitchedValue:
    """The address is looked up each time, since resize_() and share_memory_() move a storage."""

    def write(content: bytes) -> None:
        memory = _memory(_span(owner))
        memory[: len(content)] = content[: len(memory)]

    return switched_state.of_value(lambda: bytes(_memory(_span(owner))), write)


def _tensor_over(block: _WorkerMemory, tensor: Any) -> Any:
    data = tensors.as_base_tensor(tensor)
    storage = data.untyped_storage()
    if block.memory is not None and block.storage is None:
        start = storage.data_ptr() - block.first
        block.storage = storages.storage_over(memoryview(block.memory)[start:][: storage.nbytes()])
    storage = storage if block.storage is None else block.storage
    make, arguments, *_ = tensors.reduce_over_storage(tensor, data, storage)
    view = make(*arguments)
    view.grad = tensor.grad
    return view


def _array_over(block: _WorkerMemory, array: Any) -> Any:
    ndarray = sys.modules["numpy"].ndarray
    if block.memory is None:
        return ndarray.view(array)
    place = block.memory, _address(array) - block.first, array.strides
    return ndarray.__new__(type(array), array.shape, array.dtype, *place)


def _is_tensor(value: Any) -> bool:
    return is_a(value, "torch", "Tensor")
