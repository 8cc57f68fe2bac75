"""Seeded families of views, and all that can be seen of them, for kernels and their workers."""

from __future__ import annotations

import pickle
import random
import zlib
from typing import Any

import numpy as np
import torch

# On both sides of each size at which memory is sent in another way.
SIZES = [60, 960, 1100, 4000, 4200, 130_000, 133_000, 1_040_000, 1_070_000, 2_500_000]
TENSOR_TYPES = ["u1", "i2", "i4", "f8", "c16"]
ARRAY_TYPES = [*TENSOR_TYPES, ">i4", "i4,>f8", "M8[s]", "S3"]


class Tagged(torch.Tensor):
    pass


class TaggedArray(np.ndarray):
    pass


def draw_views(seed: int) -> list[Any]:
    """Views of one piece of memory, in any order, with or without their base."""
    chance = random.Random(seed)
    of_tensors = chance.random() < 0.6
    dtype = np.dtype(chance.choice(TENSOR_TYPES if of_tensors else ARRAY_TYPES))
    count, shape = SIZES[seed % len(SIZES)] // dtype.itemsize, []
    for _ in range(chance.randrange(3)):
        shape.append(chance.randint(1, int(count**0.6)))
        count //= shape[-1]
    shape.append(count)
    noise = np.random.default_rng(seed).bytes(dtype.itemsize * int(np.prod(shape)))
    base = np.frombuffer(noise, dtype).reshape(shape).copy(chance.choice("CCF"))
    base = torch.from_numpy(base).clone() if of_tensors else base
    near = [chance.randrange(length) for length in shape]  # so that many overlap
    views = [_view(base, near, chance) for _ in range(chance.randint(1, 4))]
    if chance.random() < 0.25:
        views.insert(chance.randint(0, len(views)), base)
    return views


def _view(base: Any, near: list[int], chance: random.Random) -> Any:
    index = []
    for middle in near:
        start = max(middle - chance.randrange(3), 0)
        short = slice(start, start + chance.choice([0, 1, 3, 3, 9, 40]), chance.choice([1, 1, 2]))
        stepped = slice(middle % 7, None, chance.choice([2, 7, 14]))
        index.append(chance.choice([start, short, short, short, stepped, slice(None)]))
    view = base[(*index, ...)]
    for _ in range(chance.randrange(3)):
        if torch.is_tensor(view):
            view = chance.choice(_TENSOR_STEPS)(view.detach())
        else:
            view = chance.choice(_ARRAY_STEPS)(view)
    return view


def _read_only(array: Any) -> Any:
    view = array.view()
    view.flags.writeable = False
    return view


def _is_packed(strides: tuple[int, ...], item: int) -> bool:
    return bool(strides) and strides[-1] == item


def _fits_torch(array: Any) -> bool:
    is_known = type(array) is np.ndarray and array.dtype in map(np.dtype, TENSOR_TYPES)
    return is_known and array.flags.writeable and min(array.strides, default=0) >= 0


_windows = np.lib.stride_tricks.sliding_window_view
_TENSOR_STEPS = [
    lambda t: t.transpose(0, -1),
    lambda t: t.expand(2, *t.shape),
    lambda t: t.unfold(0, 2, 1) if t.ndim and len(t) > 1 else t,
    lambda t: t.view(torch.uint8) if _is_packed(t.stride(), 1) else t,
    lambda t: t.as_subclass(Tagged),
    lambda t: t.requires_grad_(t.is_floating_point() and type(t) is torch.Tensor),
    lambda t: torch.nn.Parameter(t.as_subclass(torch.Tensor), t.is_floating_point()),
    lambda t: t.numpy(),
]
_ARRAY_STEPS = [
    lambda a: a.T,
    lambda a: a[::-1] if a.ndim else a,
    lambda a: np.broadcast_to(a, (2, *a.shape)),
    lambda a: _windows(a, 2, 0) if a.ndim and len(a) > 1 else a,
    lambda a: a.view("u1") if _is_packed(a.strides, a.itemsize) else a,
    lambda a: a[a.dtype.names[-1]] if a.dtype.names else a,
    lambda a: a.view(TaggedArray),
    lambda a: torch.from_numpy(a) if _fits_torch(a) else a,
    _read_only,
]


def behaviour(views: list[Any]) -> list[Any]:
    """What each is, and then what all hold after a write to each in turn. It changes them."""
    arrays = [view.detach().numpy() if torch.is_tensor(view) else view for view in views]
    seen = []
    for view, array in zip(views, arrays, strict=True):
        flags = array.flags.writeable, array.flags.c_contiguous, array.flags.f_contiguous
        flattens_in_place = np.may_share_memory(array, array.reshape(-1))
        grad = getattr(view, "requires_grad", None)
        seen.append((type(view).__name__, array.dtype, array.shape, flags, flattens_in_place, grad))
    for number, array in enumerate([None, *arrays]):
        if array is not None and array.flags.writeable:
            array[...] = np.frombuffer(bytes([number]) * array.itemsize, array.dtype)[0]
        seen.append([zlib.crc32(each.tobytes()) for each in arrays])
    return seen


def as_fork_returns(views: list[Any]) -> list[Any]:
    """Tensors come home over the same storages, and arrays as copies made by plain pickle."""
    copies = [v if torch.is_tensor(v) else pickle.loads(pickle.dumps(v, 4)) for v in views]
    storages: dict[int, Any] = {}
    for tensor in filter(torch.is_tensor, copies):
        storage = tensor.untyped_storage()
        own = storages.setdefault(id(storage), (storage, storage.clone()))[1]
        tensor.data = tensor.new_empty(0).set_(
            own, tensor.storage_offset(), tensor.shape, tensor.stride()
        )
    return copies
