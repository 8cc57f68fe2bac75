"""Tensors that are passed to a process as arguments are shared with it, as PyTorch documents."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from typing import Any

from nbsafeloader.shipping.resources import tensors

_DEPTH = 2  # the arguments, and a list or dict among them


def share_tensors(arguments: Iterable[Any]) -> frozenset[int]:
    """Move them to shared memory, and return their ids. Those inside other objects stay private."""
    found = list(_tensors_in(tuple(arguments), _DEPTH)) if "torch" in sys.modules else []
    for tensor in found:
        if tensors.is_plain(tensor) and not tensor.is_shared():
            tensor.share_memory_()
    return frozenset(map(id, found))


def _tensors_in(value: Any, depth: int) -> Iterator[Any]:
    torch, kind = sys.modules["torch"], type(value)
    if issubclass(kind, torch.Tensor):
        yield value
    elif issubclass(kind, torch.nn.Module):
        yield from (each for each in (*value.parameters(), *value.buffers()) if not _lazy(each))
    elif depth and kind in (tuple, list, dict):
        for part in list(value.values()) if kind is dict else value:
            yield from _tensors_in(part, depth - 1)


def _lazy(tensor: Any) -> bool:
    return bool(sys.modules["torch"].nn.parameter.is_lazy(tensor))
