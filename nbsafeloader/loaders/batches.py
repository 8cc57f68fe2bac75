"""Results on their way home: one message each, with large tensors beside it in shared memory."""

from __future__ import annotations

import collections
import pickle
import re
import sys
import weakref
from typing import Any

from nbsafeloader.base import torch_private
from nbsafeloader.base.errors import say_once
from nbsafeloader.base.system import system
from nbsafeloader.memory import handles, recycling
from nbsafeloader.objects import origins
from nbsafeloader.objects.steps import Call, Reduced
from nbsafeloader.shipping import reducers
from nbsafeloader.shipping.code import identity
from nbsafeloader.shipping.messages import MessagePickler, explain_failure
from nbsafeloader.shipping.resources import tensors

# Below this, a copy through the pipe is quicker than making and mapping a segment.
SHARED_FROM_BYTES = 128 * 1024
_MOST_KEPT_SHARED = 64  # each holds a descriptor
_made_for_sending: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_kept_shared: collections.deque[Any] = collections.deque()


class ResultPickler(MessagePickler):
    """For the parent, who has every definition that it sent. Tensors are copied."""

    protocol = 5

    def __init__(self, sharing: handles.Handles | None, like: ResultPickler | None = None) -> None:
        """`like` lends its choice of reducer for each type, which takes longer than a batch."""
        super().__init__(homeward=True)
        self._sharing = sharing
        if like:
            self._handlers = like._handlers

    def reduce_definition(self, definition: Any) -> Reduced:
        has_state = getattr(definition, "__closure__", None) and not origins.found_by_name(
            definition
        )
        if not has_state and (token := identity.inherited_token(definition)):
            return identity.recall, (token, definition.__qualname__)
        return super().reduce_definition(definition)

    def reducers_for(self, kind: type) -> list[reducers.Reducer]:
        resource = reducers.resource_for(kind)
        own = _TENSOR_REDUCERS.get(resource.reducer) if resource else None
        return [own] if own else super().reducers_for(kind)

    def is_inline(self, storage: Any) -> bool:
        return self._sharing is not None and 0 < storage.nbytes() < SHARED_FROM_BYTES

    def inline(self, storage: Any) -> bytearray:
        """One copy for all the tensors over a storage, which therefore still share memory."""
        key = "bytes", id(storage)
        if key not in self.scratch:
            self.scratch[key] = bytearray(tensors.bytes_of(storage)), storage
        return self.scratch[key][0]  # type: ignore[no-any-return]

    def pack_storage(self, storage: Any) -> Call:
        key = "storage", id(storage)
        if key not in self.scratch:
            sent, size = storage, storage.nbytes()
            if self._sharing and size >= SHARED_FROM_BYTES and key[1] not in _made_for_sending:
                # A copy, since the dataset may write to its own tensor again.
                sent = new_shared_storage(size)
                sent = storage if sent is None else sent.copy_(storage)
            if self._sharing and id(sent) in _made_for_sending:
                from torch.multiprocessing.reductions import reduce_storage

                with self._sharing.collecting():
                    rebuild, arguments = reduce_storage(sent)
                step = Call(_within_budget, Call(rebuild, *arguments))
            else:
                step = Call(tensors.storage_from, pickle.PickleBuffer(tensors.bytes_of(sent)), size)
            self.scratch[key] = step, storage, sent
        return self.scratch[key][0]  # type: ignore[no-any-return]

    def pack(self, value: Any, roots: dict[str, Any]) -> bytes:
        try:
            return bytes(self.dumps(value))
        except Exception as error:
            raise explain_failure(roots, error) from error
        finally:
            _made_for_sending.clear()
            self.clear_memo()


def new_shared_storage(size: int) -> Any:
    """None if there is no room. The memory is reserved now, so using it cannot be a bus error."""
    torch = sys.modules["torch"]
    by_descriptor = torch.multiprocessing.get_sharing_strategy() == "file_descriptor"
    try:
        storage = recycling.storage(size) if by_descriptor else None
        if storage is None and (new_shared := torch_private.NEW_SHARED.find()):
            storage = new_shared(size)
    except (OSError, RuntimeError) as error:
        if leftover := re.search(r"</(torch_\w+)>", str(error)):
            system.remove_shared_memory(leftover[1])
        say_once("shared memory is short, so batches are copied through a pipe, which is slower.")
        return None
    if storage is not None:
        _made_for_sending[id(storage)] = storage
    return storage


def _reduce_tensor(tensor: Any, pickler: Any) -> Reduced:
    if tensor.device.type not in ("cpu", "meta"):
        return tensors.reduce_by_copy(tensor)
    if not tensors.is_plain(tensor):
        return tensor.__reduce_ex__(pickler.protocol)
    is_slice = tensor.untyped_storage().nbytes() > 2 * tensor.nbytes + 1024
    data = tensor.detach().clone() if is_slice else tensor
    storage = data.untyped_storage()
    bare = type(tensor).__name__ == "Tensor" and not tensor.requires_grad and not vars(tensor)
    if bare and pickler.is_inline(storage) and storage.nbytes() % data.element_size() == 0:
        layout = tuple(data.shape), data.stride(), data.storage_offset()
        return _small_tensor, (pickler.inline(storage), str(data.dtype), layout)
    return tensors.reduce_layout(tensor, data, pickler.pack_storage)


def _small_tensor(content: bytearray, dtype: str, layout: tuple[Any, ...]) -> Any:
    """Most tensors in most batches, so in as few calls as can be."""
    torch = sys.modules["torch"]
    return torch.frombuffer(
        content, dtype=getattr(torch, dtype.removeprefix("torch."))
    ).as_strided_(*layout)


def _reduce_storage(storage: Any, pickler: Any) -> Reduced:
    return pickler.pack_storage(storage).__reduce__()


_TENSOR_REDUCERS: dict[reducers.Reducer, reducers.Reducer] = {
    tensors.reduce_tensor: _reduce_tensor,
    tensors.reduce_storage: _reduce_storage,
    tensors.reduce_typed_storage: tensors.reduce_typed_storage,
}


def _within_budget(storage: Any) -> Any:
    """Batches that pile up move to private memory, which needs no descriptor."""
    from torch.multiprocessing.reductions import StorageWeakRef

    if len(_kept_shared) >= _MOST_KEPT_SHARED:
        for _ in range(len(_kept_shared)):
            if not (kept := _kept_shared.popleft()).expired():
                _kept_shared.append(kept)
    if len(_kept_shared) >= _MOST_KEPT_SHARED:
        return storage.clone()
    _kept_shared.append(StorageWeakRef(storage))
    return storage
