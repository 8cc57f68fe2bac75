"""Reducers for torch's tensors, storages and generators.

A tensor in private memory is sent as bytes, through `MemoryClaims`. One in shared memory remains
shared, and one over a mapped file is mapped again. A tensor with a `grad_fn` keeps its values, but
its graph cannot be sent. loaders/batches.py uses the public helpers here for batches.
In them, `data` is `as_base_tensor(tensor)`.
"""

from __future__ import annotations

import functools
import mmap
import pickle
import sys
import warnings
from typing import Any

from nbsafeloader.base import torch_private
from nbsafeloader.base.errors import SendProblem
from nbsafeloader.base.pickle_steps import CallOnLoad, Reduced
from nbsafeloader.base.system import system
from nbsafeloader.base.system.interface import DELETED
from nbsafeloader.memory import regions, storages
from nbsafeloader.memory.view_blocks import Footprint
from nbsafeloader.pickling import array_memory, job_state, placeholders, reducer_registry
from nbsafeloader.pickling.array_memory import MemoryClaims
from nbsafeloader.pickling.destination import Destination, ToLoaderWorker
from nbsafeloader.pickling.placeholders import Placeholder
from nbsafeloader.pickling.reducer_registry import reducer_for
from nbsafeloader.reducers import memory_maps

_SUBCLASS_HOOKS = "__reduce_ex__ __getstate__ __setstate__ __slots__ __torch_dispatch__".split()
_IN_A_GRAPH = SendProblem(
    "it is part of an autograd graph", "Keep tensor.detach() in place of the tensor."
)


@reducer_for("torch:Tensor", "torch.nn:Parameter", subclasses=True)
def reduce_tensor(tensor: Any, destination: Destination) -> Reduced:
    if (data := as_base_tensor(tensor)) is None:
        return NotImplemented
    if tensor.requires_grad and not tensor.is_leaf:
        if data is not tensor:  # as_subclass() alone makes a non-leaf, which torch pickles
            return NotImplemented
        if not destination.accepts_placeholders:
            raise _IN_A_GRAPH.copy_with()
        graph = CallOnLoad(Placeholder, SendProblem.for_type(type(tensor), _IN_A_GRAPH))
        return _with_state(tensor, _rebuild_non_leaf, tensor.detach(), graph)
    if data.device.type not in ("cpu", "meta"):
        return _reduce_on_device(tensor, destination)
    if not is_dense_on_cpu(data):
        return reduce_special(tensor)
    storage, claims = data.untyped_storage(), MemoryClaims.of(destination)
    if (
        claims is None
        or array_memory.is_worth_sending_whole(storage.nbytes(), storages.bytes_used(data))
        or storage.is_shared()
        or _remap_storage(storage, destination)
    ):
        return reduce_over_storage(tensor, data, storage)
    if not data.numel():
        return reduce_empty(tensor, data)
    # A small slice of a large storage: only its own items are sent.
    place = storages.footprint(data, storage.data_ptr())
    number = claims.claim(storage, place, data, storages.copy_into)
    shape = tuple(data.shape)
    return reduce_over(tensor, _rebuild_slice, number, storage.resizable(), data.dtype, shape)


@reducer_for("torch:UntypedStorage")
def reduce_storage(storage: Any, destination: Destination) -> Reduced:
    from torch.multiprocessing.reductions import reduce_storage as share

    if storage.device.type != "cpu":
        raise SendProblem(f"it is on the device {storage.device}", "Keep a tensor instead.")
    if remapped := _remap_storage(storage, destination):
        return _rebuild_mapped_storage, (*remapped, storage.nbytes())
    if storage.is_shared() and storage.nbytes() and not destination.copies_tensors:
        if destination.handles is None:
            raise memory_maps.pool_started_without()
        return destination.handles.for_each_child(share, storage)
    if (claims := MemoryClaims.of(destination)) is None or not storage.nbytes():
        return storages.copy_to_storage, (bytes(storages.bytes_of(storage)),)
    number = claims.claim_all(storage, storage.data_ptr(), storage.nbytes())
    return _rebuild_claimed_storage, (number, storage.resizable() or storage.is_shared())


@reducer_for("torch:TypedStorage")
def reduce_typed_storage(storage: Any, _destination: Destination) -> Reduced:
    from torch.multiprocessing.reductions import reduce_typed_storage as split

    return split(storage)


@reducer_for("torch:Generator", messages=True)
def reduce_generator(generator: Any, _destination: Destination) -> Reduced:
    import torch

    if generator is torch.default_generator:
        return getattr, (torch, "default_generator")
    # As bytes: a tensor made here could be freed before the child maps it.
    return _rebuild_generator, (str(generator.device), bytes(generator.get_state().tolist()))


def as_base_tensor(tensor: Any) -> Any:
    """Return `tensor` with torch's own methods, or None if its subclass must pickle it."""
    import torch

    kind, ordinary = type(tensor), (torch.Tensor, torch.nn.Parameter)
    if kind in ordinary:
        return tensor
    added = (base for base in kind.__mro__ if base not in torch.nn.Parameter.__mro__)
    if any(vars(base).get(name) for base in added for name in _SUBCLASS_HOOKS):
        return None
    if reducer_registry.find_multiprocessing_reducer(kind) or not is_dense_on_cpu(tensor):
        return None
    return torch.Tensor.as_subclass(tensor, torch.Tensor)


def is_dense_on_cpu(tensor: Any) -> bool:
    """Return whether a CPU storage and strides describe the tensor in full."""
    special = tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg()
    return tensor.layout is sys.modules["torch"].strided and tensor.is_cpu and not special


def reduce_special(tensor: Any) -> Reduced:
    """Reduce a sparse, nested, quantised or similar tensor to parts that are plain tensors."""
    parts = _sparse_parts(tensor)
    if parts is None:
        return tensor.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
    # torch's own unpickling keeps each sparse tensor in a list, until the next torch.load().
    form = str(tensor.layout), tuple(tensor.shape), tensor.is_sparse and tensor.is_coalesced()
    return _with_state(tensor, _rebuild_sparse, type(tensor), parts, *form, tensor.requires_grad)


def _sparse_parts(tensor: Any) -> tuple[Any, ...] | None:
    import torch

    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return tensor.crow_indices(), tensor.col_indices(), tensor.detach().values()
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return tensor.ccol_indices(), tensor.row_indices(), tensor.detach().values()
    indices, values = torch_private.SPARSE_INDICES.find(), torch_private.SPARSE_VALUES.find()
    return (indices(tensor), values(tensor)) if tensor.is_sparse and indices and values else None


def reduce_over_storage(tensor: Any, data: Any, storage: Any) -> Reduced:
    """Reduce `tensor` to a view of `storage`, with the dtype, shape and strides of `data`."""
    layout = data.storage_offset(), tuple(data.shape), data.stride()
    return reduce_over(tensor, storages.tensor_over, storage, data.dtype, layout)


def reduce_empty(tensor: Any, data: Any) -> Reduced:
    """Reduce a tensor with no items, without its storage."""
    layout = 0, tuple(data.shape), data.stride()
    no_storage = CallOnLoad(storages.copy_to_storage, b"")
    return reduce_over(tensor, storages.tensor_over, no_storage, data.dtype, layout)


def reduce_over(tensor: Any, make: Any, *arguments: Any) -> Reduced:
    """Reduce `tensor` to its type and attributes, on the plain tensor from `make(*arguments)`."""
    kind = type(tensor)
    return _with_state(tensor, _rebuild_tensor, kind, tensor.requires_grad, make, *arguments)


def _with_state(tensor: Any, rebuild: Any, *arguments: Any) -> Reduced:
    """Reduce `tensor` to `rebuild(*arguments)`, with its attributes and gradient if it has any."""
    state = vars(tensor), tensor.grad if tensor.is_leaf else None
    if state[0] or state[1] is not None:
        return rebuild, arguments, state, None, None, _set_state
    return rebuild, arguments


def _remap_storage(storage: Any, destination: Destination) -> tuple[CallOnLoad, int] | None:
    """Return a step that maps a storage's file again, and the storage's offset in that map.

    Such storages come from torch.from_numpy(memmap) or torch.load(mmap=True). Returns None if the
    storage is not mapped, or if a copy will do.
    """
    size = storage.nbytes()
    if storage.resizable() or not size or not regions.is_worth_a_search(size):
        return None
    if (region := regions.map_containing(storage.data_ptr(), size, destination.scratch)) is None:
        return None
    if region.access != mmap.ACCESS_COPY:
        if region.path.startswith(("/memfd:", "/dev/shm/torch_")):  # torch shares these itself
            return None
    elif size < array_memory.SMALL_BYTES and not region.path.endswith(DELETED):
        return None  # no write is shared, and each of many small files would take a descriptor
    remapped = memory_maps.remap_once(region, destination)
    return remapped and (remapped[0], storage.data_ptr() - remapped[1])


def _reduce_on_device(tensor: Any, destination: Destination) -> Reduced:
    """Share a GPU tensor that goes to a worker, or is a child's argument. Copy any other."""
    from torch.multiprocessing.reductions import reduce_tensor as share

    can_share = tensor.is_cuda and system.shares_gpu_tensors
    if isinstance(destination, ToLoaderWorker) and not can_share:
        raise SendProblem(
            f"it is on {tensor.device}, which workers on this system cannot share",
            "Keep the dataset's tensors on the CPU, and move each batch in the training loop.",
        )
    wanted = isinstance(destination, ToLoaderWorker) or id(tensor) in destination.passed_tensors
    if can_share and wanted and destination.handles:
        return destination.handles.for_each_child(share, tensor)
    return reduce_by_copy(tensor)


def reduce_by_copy(tensor: Any) -> Reduced:
    """Reduce a tensor to a CPU copy, which the receiver moves to the same device."""
    values = tensor.detach().cpu()
    return _rebuild_on_device, (type(tensor), values, tensor.device, tensor.requires_grad)


def _rebuild_mapped_storage(mapped: Any, lead: int, size: int) -> Any:
    len(mapped)  # if this is a placeholder it raises, and the tensor becomes one with its reason
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the parent has had the warning about read-only memory
        return storages.storage_over(memoryview(mapped)[lead : lead + size])


def _rebuild_claimed_storage(number: int, was_resizable: bool) -> Any:
    """Return the one storage that all tensors over the memory of claim `number` share."""
    area = array_memory.received_claim(number)[0]
    if area.storage is None:
        is_copied = was_resizable and area.may_copy
        make = storages.copy_to_storage if is_copied else storages.storage_over
        area.storage = make(area.memory)
    return area.storage


def _rebuild_slice(number: int, was_resizable: bool, dtype: Any, shape: tuple[int, ...]) -> Any:
    _, offset, strides = array_memory.received_claim(number)
    layout = storages.layout_at(Footprint(offset, dtype.itemsize, shape, strides))
    return storages.tensor_over(_rebuild_claimed_storage(number, was_resizable), dtype, layout)


def _rebuild_tensor(kind: Any, requires_grad: bool, make: Any, *arguments: Any) -> Any:
    return _with_type_and_grad(kind, make(*arguments), requires_grad)


def _rebuild_sparse(
    kind: Any, parts: Any, layout: str, shape: Any, is_coalesced: bool, requires_grad: bool
) -> Any:
    import torch

    options: Any = {"size": shape, "device": parts[-1].device, "check_invariants": False}
    if (form := getattr(torch, layout.removeprefix("torch."))) is torch.sparse_coo:
        tensor = torch.sparse_coo_tensor(*parts, is_coalesced=is_coalesced, **options)
    else:
        tensor = torch.sparse_compressed_tensor(*parts, layout=form, **options)
    return _with_type_and_grad(kind, tensor, requires_grad)


def _rebuild_on_device(kind: Any, tensor: Any, device: Any, requires_grad: bool) -> Any:
    return _with_type_and_grad(kind, tensor.to(device), requires_grad)


def _with_type_and_grad(kind: Any, tensor: Any, requires_grad: bool) -> Any:
    """Turn a plain tensor into an instance of `kind`, with `requires_grad` as given."""
    import torch

    if kind is not type(tensor):  # this makes a leaf of any subclass, and runs none of its code
        tensor = torch.nn.Parameter.__new__(kind, tensor, requires_grad)
    elif requires_grad:
        tensor.requires_grad_()
    return _record_differentiable(tensor) if requires_grad else tensor


def _set_state(tensor: Any, state: tuple[dict[str, Any], Any]) -> None:
    attributes, grad = state
    vars(tensor).update(attributes)
    if grad is not None:
        tensor.grad = grad


def _rebuild_generator(device: str, state: bytes) -> Any:
    import torch

    return torch.Generator(device).set_state(torch.ByteTensor(list(state)))


def _rebuild_non_leaf(values: Any, graph: Placeholder) -> Any:
    """Rebuild a tensor that requires grad and is not a leaf, although its graph was not sent.

    A backward pass that reaches the tensor counts as a use of the placeholder `graph`.
    """
    import torch

    if not (job := job_state.current()).watches_gradients:
        job.watches_gradients = True
        torch_private.RUN_BACKWARD.wrap(job.rollback, _check_graph)
    with torch.inference_mode(False), torch.enable_grad():
        leaf = torch.zeros((), requires_grad=True)
        return _record_differentiable(_unsent_graph_function().apply(leaf, [values, graph]))


def _record_differentiable(tensor: Any) -> Any:
    """Record that `tensor` was sent, since only such a tensor can be in a graph that was not."""
    job_state.current().differentiable.add(id(tensor))
    return tensor


def _check_graph(run: Any, outputs: Any, *args: Any, **kwargs: Any) -> Any:
    """Run a backward pass, unless a graph that was not sent may lead to one of its `inputs`.

    When only some inputs are asked for, torch would skip our node, and return a partial gradient.
    """
    inputs = args[3] if len(args) > 3 else kwargs.get("inputs", ())
    sent = [each for each in inputs if id(each) in job_state.current().differentiable]
    nodes, seen = [getattr(each, "grad_fn", None) for each in outputs if sent], set()
    for node in nodes:
        if node is not None and node not in seen:
            seen.add(node)
            graph = getattr(node, "graph", None)
            if type(graph) is Placeholder and any(each.grad_fn is not node for each in sent):
                placeholders.raise_for_use(graph)
            nodes += (earlier for earlier, _ in node.next_functions)
    return run(outputs, *args, **kwargs)


@functools.cache
def _unsent_graph_function() -> Any:
    """Return the autograd function that takes the place of a graph, and raises in `backward`."""
    import torch

    class UnsentGraph(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, _leaf: Any, hidden: list[Any]) -> Any:
            values, context.graph = hidden  # in a list, or the result would count as a view
            return values

        @staticmethod
        def backward(context: Any, *_gradients: Any) -> Any:
            placeholders.raise_for_use(context.graph)

    return UnsentGraph
