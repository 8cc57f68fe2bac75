"""Tensors: private ones go as buffers, shared ones stay shared, mapped ones are mapped."""

from __future__ import annotations

import pickle
import warnings
from typing import Any

from nbsafeloader.base import torch_private
from nbsafeloader.base.errors import Obstacle
from nbsafeloader.base.system import system
from nbsafeloader.memory import regions
from nbsafeloader.objects.steps import Call, Reduced
from nbsafeloader.shipping.destination import Destination, ToWorker
from nbsafeloader.shipping.reducers import reduces
from nbsafeloader.shipping.resources import reopening

_SMALL_STORAGE_BYTES = 2**20


@reduces("torch:Tensor", "torch.nn:Parameter")
def reduce_tensor(tensor: Any, destination: Destination) -> Reduced:
    if tensor.requires_grad and not tensor.is_leaf:
        raise Obstacle(
            "it is part of an autograd graph", "Keep tensor.detach() in place of the tensor."
        )
    if tensor.device.type not in ("cpu", "meta"):
        return _reduce_on_device(tensor, destination)
    if not is_plain(tensor):
        return reduce_special(tensor)
    storage = tensor.untyped_storage()
    # A small view of a large tensor is cheaper to copy than the tensor is to send.
    sparing = storage.nbytes() > max(_SMALL_STORAGE_BYTES, 4 * tensor.nbytes)
    if sparing and not storage.is_shared() and not _mapped(storage, destination):
        return reduce_layout(tensor, tensor.detach().clone(), lambda copy: copy)
    return reduce_layout(tensor, tensor, lambda kept: _canonical(kept, destination))


def is_plain(tensor: Any) -> bool:
    import torch

    special = tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg()
    return tensor.layout is torch.strided and tensor.is_cpu and not special


def reduce_special(tensor: Any) -> Reduced:
    """Sparse, nested, quantized and the like. Their parts come back to the pickler."""
    parts = _sparse_parts(tensor)
    if parts is None:
        return tensor.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
    # torch's own way back keeps each sparse tensor in a list, until the next torch.load().
    form = str(tensor.layout), tuple(tensor.shape), tensor.is_sparse and tensor.is_coalesced()
    return _with_state(tensor, (_sparse, (type(tensor), parts, *form, tensor.requires_grad)))


def _sparse_parts(tensor: Any) -> tuple[Any, ...] | None:
    import torch

    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return tensor.crow_indices(), tensor.col_indices(), tensor.detach().values()
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return tensor.ccol_indices(), tensor.row_indices(), tensor.detach().values()
    indices, values = torch_private.SPARSE_INDICES.find(), torch_private.SPARSE_VALUES.find()
    return (indices(tensor), values(tensor)) if tensor.is_sparse and indices and values else None


def reduce_layout(tensor: Any, data: Any, pack_storage: Any) -> Reduced:
    """`tensor`'s type and attributes, over the storage of `data`."""
    layout = data.storage_offset(), tuple(data.shape), data.stride()
    storage = pack_storage(data.untyped_storage())
    arguments = type(tensor), storage, tensor.dtype, layout, tensor.requires_grad
    return _with_state(tensor, (_tensor, arguments))


def _with_state(tensor: Any, reduced: tuple[Any, ...]) -> Reduced:
    state = dict(vars(tensor))
    if tensor.is_leaf and tensor.grad is not None:
        state["grad"] = tensor.grad
    return (*reduced, state, None, None, _set_all) if state else reduced


@reduces("torch:UntypedStorage")
def reduce_storage(storage: Any, destination: Destination) -> Reduced:
    from torch.multiprocessing.reductions import reduce_storage as share

    if storage.device.type != "cpu":
        raise Obstacle(f"it is on the device {storage.device}", "Keep a tensor instead.")
    if remapped := _mapped(storage, destination):
        return _storage_of_map, (*remapped, storage.nbytes())
    if storage.is_shared() and storage.nbytes() and not destination.copies_tensors:
        if destination.handles is None:
            raise reopening.started_without()
        return destination.handles.for_each_child(share, storage)
    destination.scratch.setdefault("storages", []).append(storage)  # the buffer does not hold it
    return storage_from, (pickle.PickleBuffer(bytes_of(storage)), storage.nbytes())


@reduces("torch:TypedStorage")
def reduce_typed_storage(storage: Any, _destination: Destination) -> Reduced:
    from torch.multiprocessing.reductions import reduce_typed_storage as split

    return split(storage)


@reduces("torch:Generator", messages=True)
def reduce_generator(generator: Any, _destination: Destination) -> Reduced:
    import torch

    if generator is torch.default_generator:
        return getattr, (torch, "default_generator")
    # As bytes: a tensor made here could be freed before the child maps it.
    return _generator, (str(generator.device), bytes(generator.get_state().tolist()))


def bytes_of(storage: Any) -> memoryview:
    return regions.memory_at(storage.data_ptr(), storage.nbytes())


def storage_from(buffer: Any, size: int) -> Any:
    import torch

    if isinstance(buffer, memoryview):  # part of a parcel's map, and used in place
        return torch.frombuffer(buffer, dtype=torch.uint8).untyped_storage()
    storage = torch.UntypedStorage(size, device="cpu")
    if size:
        bytes_of(storage)[:] = buffer
    return storage


def _canonical(storage: Any, destination: Destination) -> Any:
    """One object for each storage, so that views of it still share memory."""
    return destination.scratch.setdefault(("storage", id(storage)), storage)


def _mapped(storage: Any, destination: Destination) -> tuple[Call, int] | None:
    """Such as torch.from_numpy(memmap), or torch.load(mmap=True)."""
    if (
        storage.resizable()
        or not storage.nbytes()
        or not regions.is_worth_a_search(storage.nbytes())
    ):
        return None
    key = "map", id(storage)
    if key not in destination.scratch:
        region = regions.at(storage.data_ptr(), storage.nbytes(), destination.scratch)
        named = region and not region.path.startswith(("/memfd:", "/dev/shm/torch_"))
        remapped = region and named and reopening.of_region(region, destination)
        destination.scratch[key] = storage, region and remapped and (remapped, region.lead)
    return destination.scratch[key][1] or None


def _reduce_on_device(tensor: Any, destination: Destination) -> Reduced:
    from torch.multiprocessing.reductions import reduce_tensor as share

    can_share = tensor.is_cuda and system.shares_gpu_tensors
    if isinstance(destination, ToWorker) and not can_share:
        raise Obstacle(
            f"it is on {tensor.device}, which workers on this system cannot share",
            "Keep the dataset's tensors on the CPU, and move each batch in the training loop.",
        )
    wanted = isinstance(destination, ToWorker) or id(tensor) in destination.passed_tensors
    if can_share and wanted and destination.handles:
        return destination.handles.for_each_child(share, tensor)
    return reduce_by_copy(tensor)


def reduce_by_copy(tensor: Any) -> Reduced:
    return _to_device, (type(tensor), tensor.detach().cpu(), tensor.device, tensor.requires_grad)


def _storage_of_map(mapped: Any, lead: int, size: int) -> Any:
    len(mapped)  # a stand-in trips here, and so gives the tensor its reason
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that it is read-only, as the notebook was told
        return storage_from(memoryview(mapped)[lead : lead + size], size)


def _tensor(kind: Any, storage: Any, dtype: Any, layout: Any, requires_grad: bool) -> Any:
    import torch

    tensor = torch.empty(0, dtype=dtype, device="cpu").set_(storage, *layout)
    return _dressed(kind, tensor, requires_grad)


def _sparse(
    kind: Any, parts: Any, layout: str, shape: Any, is_coalesced: bool, requires_grad: bool
) -> Any:
    import torch

    options: Any = {"size": shape, "device": parts[-1].device, "check_invariants": False}
    if (form := getattr(torch, layout.removeprefix("torch."))) is torch.sparse_coo:
        tensor = torch.sparse_coo_tensor(*parts, is_coalesced=is_coalesced, **options)
    else:
        tensor = torch.sparse_compressed_tensor(*parts, layout=form, **options)
    return _dressed(kind, tensor, requires_grad)


def _to_device(kind: Any, tensor: Any, device: Any, requires_grad: bool) -> Any:
    return _dressed(kind, tensor.to(device), requires_grad)


def _dressed(kind: Any, tensor: Any, requires_grad: bool) -> Any:
    if kind is not type(tensor):
        return kind(tensor, requires_grad)  # a Parameter
    return tensor.requires_grad_() if requires_grad else tensor


def _set_all(tensor: Any, state: dict[str, Any]) -> None:
    for name, value in state.items():
        setattr(tensor, name, value)


def _generator(device: str, state: bytes) -> Any:
    import torch

    return torch.Generator(device).set_state(torch.ByteTensor(list(state)))
