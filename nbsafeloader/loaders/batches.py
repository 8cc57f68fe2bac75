"""Results on their way home: one message each, with large tensors beside it in shared memory."""

from __future__ import annotations

import functools
import pickle
import sys
from collections.abc import Callable
from typing import Any

from nbsafeloader.loaders import inline, slices
from nbsafeloader.loaders.inline import Sent
from nbsafeloader.memory import deferred, regions, storages
from nbsafeloader.memory.handles import Handles
from nbsafeloader.memory.recycling import BatchMemory
from nbsafeloader.objects import origins
from nbsafeloader.objects.steps import Call, Reduced, last
from nbsafeloader.processes.parent.supervisor import supervisor
from nbsafeloader.processes.protocol import Batch
from nbsafeloader.shipping import received, reducers
from nbsafeloader.shipping.messages import ToParent, explain_failure
from nbsafeloader.shipping.pickler import Pickler
from nbsafeloader.shipping.resources import arrays, tensors

# Below this, a copy through the pipe is quicker than making and mapping a segment.
SHARED_FROM_BYTES = 128 * 1024
_MOST_KEPT_SHARED = 64  # each holds a descriptor


class ResultPacker:
    """Packs one child's results, on its main thread. Without `memory`, all goes in the message."""

    def __init__(self, memory: BatchMemory | None = None) -> None:
        self.memory, self.supplies = memory, supervisor().supplies
        # Choosing them takes longer than a batch does. Our own message needs no choice.
        self.handlers: dict[type, Any] = {Batch: _reduce_batch}
        ours = Batch, inline.small_tensor, inline.small_array, deferred.take
        self.by_name: dict[int, Any] = {id(each): each for each in ours}
        self.made_for_sending: set[Any] = set()
        self.reducer_given_for: Callable[[Any], Any] = functools.cache(_reducer_given_for)

    def new_storage(self, size: int) -> Any:
        """A shared one that the next result can take along with no copy, or None."""
        storage = self.memory.new_storage(size) if self.memory else None
        if storage is not None:
            self.made_for_sending.add(_weak(storage))
        return storage

    def pack(self, value: Any, roots: dict[str, Any]) -> tuple[bytes, ToLoader]:
        """Keep the destination until its envelope has been sent: it holds the memory open."""
        destination = ToLoader(self)
        try:
            return destination.with_slices(bytes(Pickler(destination).dumps(value))), destination
        except Exception as error:
            raise explain_failure(roots, error, self.supplies) from error
        finally:
            self.made_for_sending.clear()


def _reduce_batch(_pickler: Pickler, batch: Batch) -> Reduced:
    return Batch, (batch.index, batch.content)


def _reducer_given_for(kind: Any) -> Callable[[Any], Reduced] | None:
    """By the user or by a library, for a kind of array or a subclass of Tensor. It comes first."""
    is_torchs = kind is origins.look_up("torch.nn", "Parameter")  # whose own would share it
    return reducers.registered_for(kind) or (None if is_torchs else reducers.forking_reducer(kind))


class ToLoader(ToParent):
    """The loader or launch() that started us. It has all that it sent. Tensors are copied."""

    protocol = 5

    def __init__(self, packer: ResultPacker) -> None:
        super().__init__(packer.supplies)
        self.envelope, self.packer = Handles(), packer
        self.handlers, self.by_name = packer.handlers, packer.by_name
        self.slices = slices.Slices()
        # By the id of each storage that is sent whole: the storage, and its bytes or its step.
        self.wholes: dict[int, tuple[Any, Sent]] = {}
        self.shared: list[Any] = []

    def reduce_definition(self, definition: Any) -> Reduced:
        is_closure = getattr(definition, "__closure__", None)
        has_state = is_closure and not origins.found_by_name(definition)
        if not has_state and (token := received.current().definitions.inherited_token(definition)):
            return received.recall, (token, definition.__qualname__)
        return super().reduce_definition(definition)

    def in_place_of(self, reducer: Callable[..., Reduced]) -> Callable[..., Reduced] | None:
        if reducer is tensors.reduce_typed_storage:
            return reducer
        if reducer is tensors.reduce_storage:
            return lambda storage, destination: (last, (destination.pack_storage(storage),))
        if reducer is arrays.reduce_array:
            return _reduce_array
        return _reduce_tensor if reducer is tensors.reduce_tensor else None

    def with_slices(self, pickled: bytes) -> bytes:
        """The last step of packing."""
        if not self.slices.waiting:
            return pickled
        steps = self.slices.settle(self.whole, self._copy)
        return pickle.dumps(Call(deferred.load, pickled, steps), self.protocol)

    def pack_storage(self, storage: Any) -> Call:
        if id(storage) in self.slices.waiting:
            return Call(deferred.take, self.slices.defer(storage))
        return inline.as_storage(self.whole(storage))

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
        return Call(storages.storage_from, pickle.PickleBuffer(memory))

    def _share(self, storage: Any) -> Call:
        from torch.multiprocessing.reductions import reduce_storage

        self.shared.append(storage)
        with self.envelope.collecting():
            rebuild, arguments = reduce_storage(storage)
        return Call(_within_budget, Call(rebuild, *arguments))


def _reduce_tensor(tensor: Any, destination: ToLoader) -> Reduced:
    kind = type(tensor)
    is_exact = kind is sys.modules["torch"].Tensor
    if not is_exact and (given := destination.packer.reducer_given_for(kind)):
        return given(tensor)
    if (data := tensor if is_exact else tensors.data_of(tensor)) is None:
        return NotImplemented
    if not tensors.is_plain(data):
        on_device = data.device.type not in ("cpu", "meta")
        return tensors.reduce_by_copy(tensor) if on_device else tensors.reduce_special(tensor)
    storage = data.untyped_storage()
    is_bare = is_exact and not tensor.requires_grad and not vars(tensor)
    key = id(storage)
    must_wait = key in destination.slices.waiting or slices.is_slice(data, storage)
    if not must_wait or key in destination.wholes:
        layout = data.storage_offset(), tuple(data.shape), data.stride()
        make, arguments = inline.tensor_over(destination.whole(storage), data.dtype, layout)
    elif not data.numel():
        return tensors.reduce_empty(tensor, data)
    else:
        make, arguments = deferred.take, (destination.slices.defer(storage, data),)
    return (make, arguments) if is_bare else tensors.reduce_over(tensor, make, *arguments)


def _reduce_array(array: Any, destination: ToLoader) -> Reduced:
    if given := destination.packer.reducer_given_for(type(array)):
        return given(array)
    if origins.is_user_module(type(array).__module__):
        return NotImplemented  # the pickler keeps what a subclass adds
    return inline.reduce_array(array, destination.protocol)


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
