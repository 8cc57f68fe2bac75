"""Tensors and arrays inside a batch's message. They are most of most batches, so calls are few."""

from __future__ import annotations

import sys
from typing import Any

from nbsafeloader.objects.steps import Call, Reduced
from nbsafeloader.shipping.resources import tensors

Sent = bytearray | Call  # a storage's bytes, or a step that arrives as the storage

_STOCK_PROTOCOL = 4  # multiprocessing's, until Python 3.14
_OWNED_ARRAY_BYTES = 1000  # up to here, NumPy unpickles an array into memory of its own


def as_storage(sent: Sent) -> Call:
    return sent if isinstance(sent, Call) else Call(tensors.storage_over, sent)


def tensor_over(sent: Sent, tensor: Any, layout: tuple[Any, ...]) -> Reduced:
    """A plain tensor of `tensor`'s dtype."""
    if type(sent) is bytearray and len(sent) % tensor.element_size() == 0:
        return small_tensor, (sent, str(tensor.dtype), *layout)
    return tensors.over, (as_storage(sent), tensor.dtype, layout)


def small_tensor(content: bytearray, dtype: str, offset: int, shape: Any, strides: Any) -> Any:
    torch = sys.modules["torch"]
    flat = torch.frombuffer(content, dtype=getattr(torch, dtype.removeprefix("torch.")))
    return flat.as_strided_(shape, strides, offset)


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
