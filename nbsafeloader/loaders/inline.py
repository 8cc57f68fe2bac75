"""Tensors and arrays inside a batch's message. They are most of most batches, so calls are few."""

from __future__ import annotations

import functools
import sys
from typing import Any

from nbsafeloader.memory import storages
from nbsafeloader.objects.steps import Call, Reduced

Sent = bytearray | Call  # a storage's bytes, or a step that arrives as the storage

_STOCK_PROTOCOL = 4  # multiprocessing's, until Python 3.14
_OWNED_ARRAY_BYTES = 1000  # up to here, NumPy unpickles an array into memory of its own


def as_storage(sent: Sent) -> Call:
    return sent if isinstance(sent, Call) else Call(storages.storage_over, sent)


def tensor_over(sent: Sent, dtype: Any, layout: tuple[Any, ...]) -> Reduced:
    name, itemsize = _name_and_size(dtype)
    if type(sent) is bytearray and len(sent) % itemsize == 0:
        offset, shape, strides = layout
        arguments = sent, name, shape, strides
        return small_tensor, (*arguments, offset) if offset else arguments  # quicker to parse
    return storages.over, (as_storage(sent), dtype, layout)


def small_tensor(content: bytearray, dtype: str, *layout: Any) -> Any:
    torch = sys.modules["torch"]
    return torch.frombuffer(content, dtype=getattr(torch, dtype)).as_strided_(*layout)


@functools.cache
def _name_and_size(dtype: Any) -> tuple[str, int]:
    return str(dtype).removeprefix("torch."), dtype.itemsize


def reduce_array(array: Any, protocol: int) -> Reduced:
    """As under fork: a copy that is writable, in C or Fortran order and the machine's byte order.

    Protocol 5 spares a copy, but keeps an array read-only, transposed or byte-swapped.
    """
    flags, dtype = array.flags, array.dtype
    if array.nbytes > _OWNED_ARRAY_BYTES:
        if flags.writeable and flags.forc and dtype.isnative:
            return array.__reduce_ex__(protocol)
    elif type(array) is sys.modules["numpy"].ndarray and flags.c_contiguous and _is_number(dtype):
        return small_array, (array.tobytes(), dtype.str, array.shape)
    return array.__reduce_ex__(_STOCK_PROTOCOL)


def _is_number(dtype: Any) -> bool:
    return (
        dtype.kind in "biufc" and dtype.isnative and dtype.metadata is None and dtype.isbuiltin < 2
    )


def small_array(content: bytes, dtype: str, shape: tuple[int, ...]) -> Any:
    import numpy as np

    return np.ndarray(shape, dtype, content).copy()
