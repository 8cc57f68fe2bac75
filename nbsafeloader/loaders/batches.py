"""Results on their way home: one message each, with large tensors beside it in shared memory.

Tensors and arrays inside a batch's message. They are most of most batches, so calls are few.

Slices in a batch. The rest of their storage stays behind, and those that overlap still do.
"""

from __future__ import annotations

import functools
import mmap
import pickle
import sys
from collections.abc import Callable
from typing import Any

from nbsafeloader.base.objects import origins
from nbsafeloader.base.pickle_steps import CallOnLoad, Reduced, return_last
from nbsafeloader.loaders.batch_memory import BatchMemory
from nbsafeloader.memory import regions, storages, view_blocks
from nbsafeloader.memory.handles import OutgoingHandles
from nbsafeloader.memory.view_blocks import Footprint, ViewBlock
from nbsafeloader.payload.messages import ToParent, explain_failure
from nbsafeloader.pickling import job_state, reducer_registry
from nbsafeloader.pickling.pickler import Pickler
from nbsafeloader.processes.parent.supervisor import supervisor
from nbsafeloader.processes.protocol import Batch
from nbsafeloader.reducers import arrays, tensors

# Below this, a copy through the pipe is quicker than making and mapping a segment.
SHARED_FROM_BYTES = 128 * 1024
_MOST_KEPT_SHARED = 64  # each holds a descriptor


class ResultPickler:
    """Packs one child's results, on its main thread. Without `memory`, all goes in the message."""

    def __init__(self, memory: BatchMemory | None = None) -> None:
        self.memory, self.definition_payloads = memory, supervisor().definition_payloads
        # Choosing them takes longer than a batch does. Our own message needs no choice.
        self.handlers: dict[type, Any] = {Batch: _reduce_batch}
        ours = Batch, small_tensor, small_array, view_blocks.deferred_value
        self.by_name: dict[int, Any] = {id(each): each for each in ours}
        self.made_for_sending: set[Any] = set()
        self.reducer_given_for: Callable[[Any], Any] = functools.cache(_reducer_given_for)

    def new_storage(self, size: int) -> Any:
        """A shared one that the next result can take along with no copy, or None."""
        storage = self.memory.new_storage(size) if self.memory else None
        if storage is not None:
            self.made_for_sending.add(_weak(storage))
        return storage

    def dumps(self, value: Any, roots: dict[str, Any]) -> tuple[bytes, ToLoader]:
        """Keep the destination until its envelope has been sent: it holds the memory open."""
        destination = ToLoader(self)
        try:
            return destination.with_slices(bytes(Pickler(destination).dumps(value))), destination
        except Exception as error:
            raise explain_failure(roots, error, self.definition_payloads) from error
        finally:
            self.made_for_sending.clear()


def _reduce_batch(_pickler: Pickler, batch: Batch) -> Reduced:
    return Batch, (batch.index, batch.content)


def _reducer_given_for(kind: Any) -> Callable[[Any], Reduced] | None:
    """By the user or by a library, for a kind of array or a subclass of Tensor. It comes first."""
    is_torchs = kind is origins.find_loaded("torch.nn", "Parameter")  # whose own would share it
    return reducer_registry.find_user_reducer(kind) or (
        None if is_torchs else reducer_registry.find_multiprocessing_reducer(kind)
    )


class ToLoader(ToParent):
    """The loader or launch() that started us. It has all that it sent. Tensors are copied."""

    protocol = 5

    def __init__(self, packer: ResultPickler) -> None:
        super().__init__(packer.definition_payloads)
        self.outgoing_handles, self.packer = OutgoingHandles(), packer
        self.handlers, self.by_name = packer.handlers, packer.by_name
        self.slices = Slices()
        # By the id of each storage that is sent whole: the storage, and its bytes or its step.
        self.wholes: dict[int, tuple[Any, Sent]] = {}
        self.shared_storages: list[Any] = []

    def reduce_definition(self, definition: Any) -> Reduced:
        is_closure = getattr(definition, "__closure__", None)
        has_state = is_closure and not origins.is_found_by_name(definition)
        if not has_state and (token := job_state.current().definitions.inherited_token(definition)):
            return job_state.definition_for_token, (token, definition.__qualname__)
        return super().reduce_definition(definition)

    def replacement_reducer(self, reducer: Callable[..., Reduced]) -> Callable[..., Reduced] | None:
        if reducer is tensors.reduce_typed_storage:
            return reducer
        if reducer is tensors.reduce_storage:
            return lambda storage, destination: (return_last, (destination.pack_storage(storage),))
        if reducer is arrays.reduce_array:
            return _reduce_batch_array
        return _reduce_tensor if reducer is tensors.reduce_tensor else None

    def with_slices(self, pickled: bytes) -> bytes:
        """The last step of packing."""
        if not self.slices.waiting:
            return pickled
        steps = self.slices.settle(self.whole, self._copy)
        return pickle.dumps(
            CallOnLoad(view_blocks.load_with_deferred, pickled, steps), self.protocol
        )

    def pack_storage(self, storage: Any) -> CallOnLoad:
        if id(storage) in self.slices.waiting:
            return CallOnLoad(view_blocks.deferred_value, self.slices.defer(storage))
        return _as_storage(self.whole(storage))

    def whole(self, storage: Any) -> Sent:
        """One copy for all the tensors over a storage, which therefore still share memory."""
        if known := self.wholes.get(id(storage)):
            return known[1]
        size = storage.nbytes()
        if size >= SHARED_FROM_BYTES and _weak(storage) in self.packer.made_for_sending:
            sent: Sent = self._share(storage)
        else:  # a copy, since the dataset may write to its own tensor again
            sent = self._copy(regions.memory_at(storage.data_ptr(), size))
        self.wholes[id(storage)] = storage, sent
        return sent

    def _copy(self, memory: Any) -> Sent:
        """`memory` must last until the batch has been pickled."""
        if len(memory) < SHARED_FROM_BYTES:
            if memory and self.packer.memory:
                return bytearray(memory)
        elif (storage := self.packer.new_storage(len(memory))) is not None:
            storages.bytes_of(storage)[:] = memory
            return self._share(storage)
        return CallOnLoad(storages.copy_to_storage, pickle.PickleBuffer(memory))

    def _share(self, storage: Any) -> CallOnLoad:
        from torch.multiprocessing.reductions import reduce_storage

        self.shared_storages.append(storage)
        with self.outgoing_handles.collecting():
            rebuild, arguments = reduce_storage(storage)
        return CallOnLoad(_within_budget, CallOnLoad(rebuild, *arguments))


def _reduce_tensor(tensor: Any, destination: ToLoader) -> Reduced:
    kind = type(tensor)
    is_exact = kind is sys.modules["torch"].Tensor
    if not is_exact and (given := destination.packer.reducer_given_for(kind)):
        return given(tensor)
    if (data := tensor if is_exact else tensors.as_base_tensor(tensor)) is None:
        return NotImplemented
    if not tensors.is_dense_on_cpu(data):
        on_device = data.device.type not in ("cpu", "meta")
        return tensors.reduce_by_copy(tensor) if on_device else tensors.reduce_special(tensor)
    storage = data.untyped_storage()
    is_bare = is_exact and not tensor.requires_grad and not vars(tensor)
    key = id(storage)
    must_wait = key in destination.slices.waiting or is_slice(data, storage)
    if not must_wait or key in destination.wholes:
        layout = data.storage_offset(), tuple(data.shape), data.stride()
        make, arguments = _reduce_tensor_over(destination.whole(storage), data.dtype, layout)
    elif not data.numel():
        return tensors.reduce_empty(tensor, data)
    else:
        make, arguments = view_blocks.deferred_value, (destination.slices.defer(storage, data),)
    return (make, arguments) if is_bare else tensors.reduce_over(tensor, make, *arguments)


def _reduce_batch_array(array: Any, destination: ToLoader) -> Reduced:
    if given := destination.packer.reducer_given_for(type(array)):
        return given(array)
    if origins.is_user_module(type(array).__module__):
        return NotImplemented  # the pickler keeps what a subclass adds
    return _reduce_plain_array(array, destination.protocol)


def _within_budget(storage: Any) -> Any:
    """Batches that pile up move to private memory, which needs no descriptor."""
    owner = supervisor()
    alive = [each for each in owner.shared_batches if not each.expired()]
    if len(alive) >= _MOST_KEPT_SHARED:
        return storage.clone()
    owner.shared_batches = [*alive, _weak(storage)]  # a pinning thread may be here too
    return storage


def _weak(storage: Any) -> Any:
    """In torch 2.4, a plain weak reference dies while tensors still use the storage."""
    from torch.multiprocessing.reductions import StorageWeakRef

    return StorageWeakRef(storage)


Sent = bytearray | CallOnLoad  # a storage's bytes, or a step that arrives as the storage

_STOCK_PROTOCOL = 4  # multiprocessing's, until Python 3.14
_OWNED_ARRAY_BYTES = 1000  # up to here, NumPy unpickles an array into memory of its own


def _as_storage(sent: Sent) -> CallOnLoad:
    return sent if isinstance(sent, CallOnLoad) else CallOnLoad(storages.storage_over, sent)


def _reduce_tensor_over(sent: Sent, dtype: Any, layout: tuple[Any, ...]) -> Reduced:
    name, itemsize = _name_and_size(dtype)
    if type(sent) is bytearray and len(sent) % itemsize == 0:
        offset, shape, strides = layout
        arguments = sent, name, shape, strides
        return small_tensor, (*arguments, offset) if offset else arguments  # quicker to parse
    return storages.tensor_over, (_as_storage(sent), dtype, layout)


def small_tensor(content: bytearray, dtype: str, *layout: Any) -> Any:
    torch = sys.modules["torch"]
    return torch.frombuffer(content, dtype=getattr(torch, dtype)).as_strided_(*layout)


@functools.cache
def _name_and_size(dtype: Any) -> tuple[str, int]:
    return str(dtype).removeprefix("torch."), dtype.itemsize


def _reduce_plain_array(array: Any, protocol: int) -> Reduced:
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


_SLACK_BYTES = 1024
_SCATTERED_FROM_BYTES = 2**20


class Slices:
    """Those of one batch. They wait for the end of its pickle, as their base may yet turn up."""

    def __init__(self) -> None:
        self._count = 0
        # By the id of each storage: the storage, and by number its tensors, or None for itself.
        self.waiting: dict[int, tuple[Any, dict[int, Any]]] = {}

    def defer(self, storage: Any, tensor: Any = None) -> int:
        """The number of what arrives as a plain tensor, or with no `tensor` as the storage."""
        self.waiting.setdefault(id(storage), (storage, {}))[1][self._count] = tensor
        self._count += 1
        return self._count - 1

    def settle(self, whole: Callable[[Any], Sent], copy: Callable[[Any], Sent]) -> list[CallOnLoad]:
        """What the numbers stand for. `whole` sends a storage, and `copy` some bytes."""
        steps: dict[int, CallOnLoad] = {}
        for storage, views in self.waiting.values():
            places = {
                number: storages.footprint(view, 0)
                for number, view in views.items()
                if view is not None
            }
            if any(view is None or not is_slice(view, storage) for view in views.values()):
                sent = whole(storage)
                steps.update(dict.fromkeys(views, _as_storage(sent)))
                parts = [(sent, places)]
            else:
                found = view_blocks.plan_blocks(places, _SLACK_BYTES)
                parts = [(_send(block, storage, views, copy), block.views) for block in found]
            for sent, inside in parts:
                for number, place in inside.items():
                    make, arguments = _reduce_tensor_over(
                        sent, views[number].dtype, storages.layout_at(place)
                    )
                    steps[number] = CallOnLoad(make, *arguments)
        return [steps[number] for number in range(self._count)]


def is_slice(tensor: Any, storage: Any) -> bool:
    """Whether its storage is too large to be sent for its sake."""
    return bool(storage.nbytes() > 2 * storages.bytes_used(tensor) + _SLACK_BYTES)


def _send(
    block: ViewBlock, storage: Any, views: dict[int, Any], copy: Callable[[Any], Sent]
) -> Sent:
    is_vast = block.size > _SCATTERED_FROM_BYTES
    if is_vast and block.size > 8 * sum(map(Footprint.nbytes, block.views.values())):
        parts = []
        for number, place in block.views.items():
            items = storages.without_repeats(views[number]).contiguous()
            content = _as_storage(
                copy(bytearray(regions.memory_at(items.data_ptr(), items.nbytes)))
            )
            parts.append((content, items.dtype, place._replace(shape=tuple(items.shape))))
        return CallOnLoad(_scattered, block.size, parts)
    if block.source is not None:
        return copy(regions.memory_at(storage.data_ptr() + block.source, block.size))
    memory = bytearray(block.size)
    for number, place in block.views.items():
        storages.copy_into(views[number], memory, place)
    return copy(memory)


def _scattered(size: int, parts: list[tuple[Any, Any, Footprint]]) -> Any:
    """Views that cross, as a row and a column do, span all. Pages that they miss cost nothing."""
    memory = memoryview(mmap.mmap(-1, size))
    for content, dtype, place in parts:
        storages.copy_into(storages.tensor_over(content, dtype, (0, place.shape)), memory, place)
    return storages.storage_over(memory)
