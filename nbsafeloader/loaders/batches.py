"""Results on their way home: one message each, with large tensors beside it in shared memory."""

from __future__ import annotations

import pickle
import sys
from collections.abc import Callable
from typing import Any

from nbsafeloader.memory.handles import Handles
from nbsafeloader.memory.recycling import BatchMemory
from nbsafeloader.objects import origins
from nbsafeloader.objects.steps import Call, Reduced
from nbsafeloader.processes.parent.supervisor import supervisor
from nbsafeloader.processes.protocol import Batch
from nbsafeloader.shipping import received
from nbsafeloader.shipping.messages import ToParent, explain_failure
from nbsafeloader.shipping.pickler import Pickler
from nbsafeloader.shipping.resources import tensors

# Below this, a copy through the pipe is quicker than making and mapping a segment.
SHARED_FROM_BYTES = 128 * 1024
_MOST_KEPT_SHARED = 64  # each holds a descriptor


class ResultPacker:
    """Packs one child's results, on its main thread. Without `memory`, all goes in the message."""

    def __init__(self, memory: BatchMemory | None = None) -> None:
        self.memory, self.supplies = memory, supervisor().supplies
        # Choosing them takes longer than a batch does. Our own message needs none.
        self.handlers: dict[type, Any] = {Batch: None}
        self.made_for_sending: set[Any] = set()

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
            return bytes(Pickler(destination).dumps(value)), destination
        except Exception as error:
            raise explain_failure(roots, error, self.supplies) from error
        finally:
            self.made_for_sending.clear()


def _small_tensor(content: bytearray, dtype: str, layout: tuple[Any, ...]) -> Any:
    """Most tensors in most batches, so in as few calls as can be."""
    torch = sys.modules["torch"]
    return torch.frombuffer(
        content, dtype=getattr(torch, dtype.removeprefix("torch."))
    ).as_strided_(*layout)


class ToLoader(ToParent):
    """The loader or launch() that started us. It has all that it sent. Tensors are copied."""

    protocol = 5
    by_name = frozenset(map(id, (Batch, _small_tensor)))

    def __init__(self, packer: ResultPacker) -> None:
        super().__init__(packer.supplies)
        self.envelope, self.handlers, self._packer = Handles(), packer.handlers, packer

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
            return lambda storage, destination: destination.pack_storage(storage).__reduce__()
        return _reduce_tensor if reducer is tensors.reduce_tensor else None

    def inline(self, storage: Any) -> bytearray | None:
        """One copy for all the tensors over a small storage, which therefore still share memory."""
        if self._packer.memory is None or not 0 < storage.nbytes() < SHARED_FROM_BYTES:
            return None
        key = "bytes", id(storage)
        if key not in self.scratch:
            self.scratch[key] = bytearray(tensors.bytes_of(storage)), storage
        return self.scratch[key][0]  # type: ignore[no-any-return]

    def pack_storage(self, storage: Any) -> Call:
        key = "storage", id(storage)
        if key not in self.scratch:
            sent, size, ours = storage, storage.nbytes(), self._packer.made_for_sending
            if size >= SHARED_FROM_BYTES and _weak(storage) not in ours:
                # A copy, since the dataset may write to its own tensor again.
                sent = self._packer.new_storage(size)
                sent = storage if sent is None else sent.copy_(storage)
            if _weak(sent) in ours:
                from torch.multiprocessing.reductions import reduce_storage

                with self.envelope.collecting():
                    rebuild, arguments = reduce_storage(sent)
                step = Call(_within_budget, Call(rebuild, *arguments))
            else:
                step = Call(tensors.storage_from, pickle.PickleBuffer(tensors.bytes_of(sent)), size)
            self.scratch[key] = step, storage, sent
        return self.scratch[key][0]  # type: ignore[no-any-return]


def _reduce_tensor(tensor: Any, destination: ToLoader) -> Reduced:
    if not tensors.is_plain(tensor):
        on_device = tensor.device.type not in ("cpu", "meta")
        return tensors.reduce_by_copy(tensor) if on_device else tensors.reduce_special(tensor)
    data, storage = tensor, tensor.untyped_storage()
    if storage.nbytes() > 2 * tensor.nbytes + 1024:  # a slice
        data = tensor.detach().clone()
        storage = data.untyped_storage()
    bare = type(tensor).__name__ == "Tensor" and not tensor.requires_grad and not vars(tensor)
    whole_items = storage.nbytes() % data.element_size() == 0
    if bare and whole_items and (content := destination.inline(storage)):
        layout = tuple(data.shape), data.stride(), data.storage_offset()
        return _small_tensor, (content, str(data.dtype), layout)
    return tensors.reduce_layout(tensor, data, destination.pack_storage)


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
