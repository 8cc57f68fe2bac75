"""torchcodec's decoders and encoders keep a C++ pointer in a tensor, which would pickle."""

from __future__ import annotations

from typing import Any

from nbsafeloader.base.errors import Obstacle
from nbsafeloader.objects import origins
from nbsafeloader.objects.steps import Reduced
from nbsafeloader.shipping.destination import Destination
from nbsafeloader.shipping.reducers import Family, reduces


def _is_torchcodecs(cls: type) -> bool:
    return origins.within(cls.__module__, ("torchcodec",))


@reduces(Family("torchcodec", _is_torchcodecs), messages=True)
def refuse_native(codec: Any, _destination: Destination) -> Reduced:
    if any(map(_is_pointer, origins.namespace_of(codec).values())):
        raise Obstacle("it holds a pointer into the process that opened it")
    return NotImplemented


def _is_pointer(value: Any) -> bool:
    import torch

    is_numbers = type(value) is torch.Tensor and value.dtype is torch.int64
    return is_numbers and not value.untyped_storage().resizable()  # torch did not allocate it
