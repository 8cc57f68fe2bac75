"""Refuse torchcodec's decoders and encoders.

They keep a C++ pointer in a tensor, which would pickle without complaint and be invalid in a child.
"""

from __future__ import annotations

from typing import Any

from nbsafeloader.base.errors import SendProblem
from nbsafeloader.base.objects import origins
from nbsafeloader.base.pickle_steps import Reduced
from nbsafeloader.pickling.destination import Destination
from nbsafeloader.pickling.reducer_registry import TypeFamily, reducer_for


def _is_from_torchcodec(cls: type) -> bool:
    return origins.is_in_packages(cls.__module__, ("torchcodec",))


@reducer_for(TypeFamily("torchcodec", _is_from_torchcodec), messages=True)
def refuse_codec(codec: Any, _destination: Destination) -> Reduced:
    if any(map(_is_pointer, origins.namespace_of(codec).values())):
        raise SendProblem("it holds a pointer into the process that opened it")
    return NotImplemented


def _is_pointer(value: Any) -> bool:
    import torch

    is_numbers = type(value) is torch.Tensor and value.dtype is torch.int64
    return is_numbers and not value.untyped_storage().resizable()  # torch did not allocate it
