"""Convert between torch's CPU tensors and storages, and the plain memory under them.

Both the sender and the receiver of a dataset or a batch use these. A *layout* is the arguments that
`Tensor.set_` takes after the storage: offset, shape and strides, counted in items.
"""

from __future__ import annotations

from typing import Any

from nbsafeloader.memory import regions
from nbsafeloader.memory.view_blocks import Footprint


def bytes_of(storage: Any) -> memoryview:
    """Return a view of a storage's bytes. The caller must keep the storage alive."""
    return regions.memory_at(storage.data_ptr(), storage.nbytes())


def copy_to_storage(buffer: Any) -> Any:
    """Return a storage with a copy of `buffer`. It can be resized."""
    import torch

    storage = torch.UntypedStorage(len(buffer), device="cpu")
    if len(buffer):
        bytes_of(storage)[:] = buffer
    return storage


def storage_over(buffer: Any) -> Any:
    """Return a storage that shares memory with `buffer`. It cannot be resized."""
    import torch

    return torch.frombuffer(buffer, dtype=torch.uint8).untyped_storage()


def tensor_over(storage: Any, dtype: Any, layout: tuple[Any, ...]) -> Any:
    import torch

    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, *layout)


def footprint(tensor: Any, storage_address: int) -> Footprint:
    """Return where a tensor's items lie, if its storage starts at `storage_address`."""
    size = tensor.element_size()
    strides = tuple([stride * size for stride in tensor.stride()])
    start = storage_address + tensor.storage_offset() * size
    return Footprint(start, size, tuple(tensor.shape), strides)


def bytes_used(tensor: Any) -> int:
    return int(tensor.nbytes) if tensor.is_contiguous() else footprint(tensor, 0).nbytes()


def layout_at(place: Footprint) -> tuple[Any, ...]:
    """Convert a footprint, counted from the start of a storage, to a layout."""
    size = place.itemsize
    return place.start // size, place.shape, tuple([stride // size for stride in place.strides])


def without_repeats(tensor: Any) -> Any:
    """Undo `expand()`: return a view in which each axis with stride 0 has length 1."""
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    return tensor.detach().as_strided([n if stride else 1 for n, stride in axes], tensor.stride())


def copy_into(tensor: Any, memory: Any, place: Footprint) -> None:
    """Copy a tensor's items into the buffer `memory`, at the offset and strides of `place`."""
    import torch

    items, count = without_repeats(tensor), (len(memory) - place.start) // place.itemsize
    flat = torch.frombuffer(memory, dtype=tensor.dtype, count=count, offset=place.start)
    flat.as_strided(items.shape, layout_at(place)[2]).copy_(items)
