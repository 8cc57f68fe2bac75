"""Pickle a worker's batches, and the results of `launch()`, for the parent.

Each batch is one message. Small tensors and arrays are inside it, and large tensors are beside it
in shared memory. Of a slice of a large tensor, only the part in use is sent: see
memory/view_blocks.py. This code runs for every tensor of every batch, so it makes few calls. The
pickling runs in the child, and the `_rebuild` functions in the parent.
"""

from __future__ import annotations

import collections
import functools
import mmap
import pickle
import re
import sys
from collections.abc import Callable, Iterator
from typing import IO, Any

from nbsafeloader.base import torch_private
from nbsafeloader.base.errors import print_notice_once
from nbsafeloader.base.objects import origins
from nbsafeloader.base.pickle_steps import CallOnLoad, Reduced, return_last
from nbsafeloader.base.system import system
from nbsafeloader.memory import regions, storages, view_blocks
from nbsafeloader.memory.handles import OutgoingHandles
from nbsafeloader.memory.view_blocks import Footprint, Footprints, ViewBlock
from nbsafeloader.payload.messages import ToParent, explain_failure
from nbsafeloader.pickling import job_state, reducer_registry
from nbsafeloader.pickling.pickler import Pickler
from nbsafeloader.processes.parent.supervisor import supervisor
from nbsafeloader.processes.protocol import Batch
from nbsafeloader.reducers import arrays, tensors

# Below this, a copy through the pipe is quicker than making and mapping shared memory.
SHARED_FROM_BYTES = 128 * 1024
_MOST_KEPT_SHARED = 64  # shared storages alive in the parent, each of which holds a descriptor
_MOST_BATCH_FILES = 8  # that a worker keeps for reuse

SentStorage = bytearray | CallOnLoad  # a storage's bytes, or a step that unpickles as the storage

_STOCK_PROTOCOL = 4  # multiprocessing's, until Python 3.14
_OWNED_ARRAY_BYTES = 1000  # up to here, NumPy unpickles an array into memory of its own

_SLACK_BYTES = 1024  # a slice may bring this much more than twice its own size
_SCATTERED_FROM_BYTES = 2**20  # a smaller block is sent with its gaps


class BatchMemory:
    """One worker's memory files for batches, kept until the worker is idle or ends.

    A file is used again because fresh pages cost more than filling them does. Whoever holds a
    batch, in any process, holds a lease on its file, so a file with no lease can be overwritten
    safely. Only the worker's main thread calls this class.
    """

    def __init__(self) -> None:
        self._files: collections.deque[IO[bytes]] = collections.deque()

    def new_storage(self, size: int) -> Any:
        """Return a torch storage of `size` bytes in shared memory, or None if there is no room.

        The memory is reserved now, so using it cannot cause a bus error.
        """
        try:
            if (storage := self._recycled_storage(size)) is not None:
                return storage
            new_shared = torch_private.NEW_SHARED.find()
            return new_shared and new_shared(size)
        except (OSError, RuntimeError) as error:
            if leftover := re.search(r"</(torch_\w+)>", str(error)):
                system.remove_shared_memory(leftover[1])
            print_notice_once(
                "shared memory is nearly full, so batches are copied through a pipe, which is "
                "slower. Lower batch_size or prefetch_factor or, in Docker, raise --shm-size."
            )
            return None

    def release(self) -> None:
        """Close the files. The memory of each is freed with the last batch in it."""
        while self._files:
            self._files.pop().close()

    def _recycled_storage(self, size: int) -> Any:
        """Return a storage over an unused or new file, or None where that is not supported."""
        over_file = torch_private.SHARED_OVER_FILE.find()
        strategy = sys.modules["torch"].multiprocessing.get_sharing_strategy()
        if not over_file or strategy != "file_descriptor":
            return None
        if file := next((each for each in self._files if not system.is_leased(each)), None):
            self._files.remove(file)
        elif (file := system.memory_file()) is None:
            return None
        self._files.append(file)
        if len(self._files) > _MOST_BATCH_FILES:
            self._files.popleft().close()
        with system.lease(file, size) as lease:
            storage = over_file(lease.fileno(), size)
        system.populate(storage.data_ptr(), size)
        return storage


class ResultPickler:
    """Pickles the results of one job, and caches what is the same for them all.

    Only the child's main thread calls it. Without `memory`, every tensor goes inside the message.
    """

    def __init__(self, memory: BatchMemory | None = None) -> None:
        self.memory, self.definition_payloads = memory, supervisor().definition_payloads
        # Choosing a handler for each type takes longer than pickling a batch, so the choices last.
        self.handlers: dict[type, Any] = {Batch: _reduce_batch}
        ours = Batch, _rebuild_small_tensor, _rebuild_small_array, view_blocks.deferred_value
        self.by_name: dict[int, Any] = {id(each): each for each in ours}
        self.own_storages: set[Any] = set()  # weak references to those from `new_storage`
        self.find_custom_reducer: Callable[[Any], Any] = functools.cache(_find_custom_reducer)

    def new_storage(self, size: int) -> Any:
        """Return a shared storage that the next result can send with no copy, or None."""
        storage = self.memory.new_storage(size) if self.memory else None
        if storage is not None:
            self.own_storages.add(_weak_ref(storage))
        return storage

    def dumps(self, value: Any, roots: dict[str, Any]) -> tuple[bytes, ToLoader]:
        """Return the pickle of `value`, and a destination with the handles to send beside it.

        Keep the destination until those have been sent, since it holds their memory open. `roots`
        names the parts of `value` for an error message.
        """
        destination = ToLoader(self)
        try:
            return destination.add_deferred(bytes(Pickler(destination).dumps(value))), destination
        except Exception as error:
            raise explain_failure(roots, error, self.definition_payloads) from error
        finally:
            self.own_storages.clear()


class ToLoader(ToParent):
    """The destination of one result: the parent that started this worker or rank.

    That process still has the code that it sent us, so such code goes back as a token. Tensors are
    copied, and never shared with the dataset.
    """

    protocol = 5

    def __init__(self, results: ResultPickler) -> None:
        super().__init__(results.definition_payloads)
        self.outgoing_handles, self.results = OutgoingHandles(), results
        self.handlers, self.by_name = results.handlers, results.by_name
        # Slices wait until the pickle is written, since the tensor that they slice may yet turn up.
        # By a storage's id: the storage, and by number its tensors, or None for the storage itself.
        self.deferred: dict[int, tuple[Any, dict[int, Any]]] = {}
        self._deferred_count = 0
        # By the id of each storage that is sent whole: the storage, and how it is sent.
        self.whole_storages: dict[int, tuple[Any, SentStorage]] = {}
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
            return _reduce_storage
        if reducer is arrays.reduce_array:
            return _reduce_array
        return _reduce_tensor if reducer is tensors.reduce_tensor else None

    def add_deferred(self, pickled: bytes) -> bytes:
        """Return the finished pickle: `pickled`, together with its deferred values."""
        if not self.deferred:
            return pickled
        steps: dict[int, CallOnLoad] = {}
        for storage, views in self.deferred.values():
            steps.update(self._send_views(storage, views))
        values = [steps[number] for number in range(self._deferred_count)]
        load = CallOnLoad(view_blocks.load_with_deferred, pickled, values)
        return pickle.dumps(load, self.protocol)

    def defer(self, storage: Any, tensor: Any = None) -> int:
        """Return the number of a deferred value: a plain `tensor`, or else the storage itself."""
        number = self._deferred_count
        self._deferred_count += 1
        self.deferred.setdefault(id(storage), (storage, {}))[1][number] = tensor
        return number

    def send_whole(self, storage: Any) -> SentStorage:
        """Send all of a storage, once, so that the tensors over it still share memory."""
        if known := self.whole_storages.get(id(storage)):
            return known[1]
        size = storage.nbytes()
        if size >= SHARED_FROM_BYTES and _weak_ref(storage) in self.results.own_storages:
            sent: SentStorage = self._send_shared(storage)
        else:  # a copy, since the dataset may write to its own tensor again
            sent = self._send_copy(regions.memory_at(storage.data_ptr(), size))
        self.whole_storages[id(storage)] = storage, sent
        return sent

    def _send_views(self, storage: Any, views: dict[int, Any]) -> dict[int, CallOnLoad]:
        """Return a step that rebuilds each of the deferred values over one storage."""
        places = {n: storages.footprint(view, 0) for n, view in views.items() if view is not None}
        steps = {}
        if any(view is None or not _is_slice(view, storage) for view in views.values()):
            sent = self.send_whole(storage)
            steps = dict.fromkeys(views, _storage_step(sent))
            parts = [(sent, places)]
        else:
            parts = list(self._send_blocks(storage, views, places))
        for sent, inside in parts:
            for number, place in inside.items():
                layout = storages.layout_at(place)
                make, arguments = _reduce_tensor_over(sent, views[number].dtype, layout)
                steps[number] = CallOnLoad(make, *arguments)
        return steps

    def _send_blocks(
        self, storage: Any, views: dict[int, Any], places: Footprints
    ) -> Iterator[tuple[SentStorage, Footprints]]:
        """Send the parts of a storage that `views` use. Yield each, with its views' new places."""

        def copy_view(number: int, memory: bytearray, place: Footprint) -> None:
            storages.copy_into(views[number], memory, place)

        origin = storage.data_ptr()
        for block in view_blocks.plan_blocks(places, _SLACK_BYTES):
            is_large = block.size > _SCATTERED_FROM_BYTES
            if is_large and block.size > 8 * sum(map(Footprint.nbytes, block.views.values())):
                yield self._send_scattered(block, views), block.views
            else:
                yield self._send_copy(view_blocks.read_block(block, copy_view, origin)), block.views

    def _send_scattered(self, block: ViewBlock, views: dict[int, Any]) -> CallOnLoad:
        """Send only the items of a block that is mostly gaps, and cannot be narrowed.

        That happens if views cross, as a row and a column of a matrix do.
        """
        parts = []
        for number, place in block.views.items():
            items = storages.without_repeats(views[number]).contiguous()
            content = bytearray(regions.memory_at(items.data_ptr(), items.nbytes))
            sent = _storage_step(self._send_copy(content))
            parts.append((sent, items.dtype, place._replace(shape=tuple(items.shape))))
        return CallOnLoad(_rebuild_scattered, block.size, parts)

    def _send_copy(self, memory: Any) -> SentStorage:
        """Send a copy of a buffer, which must stay alive until the batch has been pickled."""
        if len(memory) < SHARED_FROM_BYTES:
            if memory and self.results.memory:
                return bytearray(memory)
        elif (storage := self.results.new_storage(len(memory))) is not None:
            storages.bytes_of(storage)[:] = memory
            return self._send_shared(storage)
        return CallOnLoad(storages.copy_to_storage, pickle.PickleBuffer(memory))

    def _send_shared(self, storage: Any) -> CallOnLoad:
        """Send a storage that is in shared memory, by its handle."""
        from torch.multiprocessing.reductions import reduce_storage

        self.shared_storages.append(storage)
        with self.outgoing_handles.collecting():
            rebuild, arguments = reduce_storage(storage)
        return CallOnLoad(_limit_shared_storages, CallOnLoad(rebuild, *arguments))


def _reduce_batch(_pickler: Pickler, batch: Batch) -> Reduced:
    return Batch, (batch.index, batch.content)


def _reduce_tensor(tensor: Any, destination: ToLoader) -> Reduced:
    kind = type(tensor)
    is_exact = kind is sys.modules["torch"].Tensor
    if not is_exact and (custom := destination.results.find_custom_reducer(kind)):
        return custom(tensor)
    if (data := tensor if is_exact else tensors.as_base_tensor(tensor)) is None:
        return NotImplemented
    if not tensors.is_dense_on_cpu(data):
        on_device = data.device.type not in ("cpu", "meta")
        return tensors.reduce_by_copy(tensor) if on_device else tensors.reduce_special(tensor)
    storage = data.untyped_storage()
    is_bare = is_exact and not tensor.requires_grad and not vars(tensor)
    key = id(storage)
    is_deferred = key in destination.deferred or _is_slice(data, storage)
    if not is_deferred or key in destination.whole_storages:
        layout = data.storage_offset(), tuple(data.shape), data.stride()
        make, arguments = _reduce_tensor_over(destination.send_whole(storage), data.dtype, layout)
    elif not data.numel():
        return tensors.reduce_empty(tensor, data)
    else:
        make, arguments = view_blocks.deferred_value, (destination.defer(storage, data),)
    return (make, arguments) if is_bare else tensors.reduce_over(tensor, make, *arguments)


def _reduce_storage(storage: Any, destination: ToLoader) -> Reduced:
    if id(storage) in destination.deferred:
        return view_blocks.deferred_value, (destination.defer(storage),)
    return return_last, (_storage_step(destination.send_whole(storage)),)


def _is_slice(tensor: Any, storage: Any) -> bool:
    """Return whether the tensor uses so little of its storage that the rest is not sent."""
    return bool(storage.nbytes() > 2 * storages.bytes_used(tensor) + _SLACK_BYTES)


def _storage_step(sent: SentStorage) -> CallOnLoad:
    return sent if isinstance(sent, CallOnLoad) else CallOnLoad(storages.storage_over, sent)


def _reduce_tensor_over(sent: SentStorage, dtype: Any, layout: tuple[Any, ...]) -> Reduced:
    """Reduce a plain tensor with this dtype and layout, over a storage that is being sent."""
    name, itemsize = _name_and_size(dtype)
    if type(sent) is bytearray and len(sent) % itemsize == 0:
        offset, shape, strides = layout
        if offset:  # otherwise it is left out, which torch parses more quickly
            return _rebuild_small_tensor, (sent, name, shape, strides, offset)
        return _rebuild_small_tensor, (sent, name, shape, strides)
    return storages.tensor_over, (_storage_step(sent), dtype, layout)


@functools.cache
def _name_and_size(dtype: Any) -> tuple[str, int]:
    return str(dtype).removeprefix("torch."), dtype.itemsize


def _reduce_array(array: Any, destination: ToLoader) -> Reduced:
    if custom := destination.results.find_custom_reducer(type(array)):
        return custom(array)
    if origins.is_user_module(type(array).__module__):
        return NotImplemented  # the pickler keeps what a subclass adds
    return _reduce_plain_array(array, destination.protocol)


def _reduce_plain_array(array: Any, protocol: int) -> Reduced:
    """Reduce an array to what a forked worker's batch would hold.

    That is a writable copy, in C or Fortran order and the machine's byte order. Protocol 5 saves a
    copy, but would keep an array read-only, transposed or byte-swapped.
    """
    flags, dtype = array.flags, array.dtype
    if array.nbytes > _OWNED_ARRAY_BYTES:
        if flags.writeable and flags.forc and dtype.isnative:
            return array.__reduce_ex__(protocol)
    elif type(array) is sys.modules["numpy"].ndarray and flags.c_contiguous and _is_number(dtype):
        return _rebuild_small_array, (array.tobytes(), dtype.str, array.shape)
    return array.__reduce_ex__(_STOCK_PROTOCOL)


def _is_number(dtype: Any) -> bool:
    """Return whether `dtype` is a plain numeric one, which `dtype.str` describes in full."""
    return (
        dtype.kind in "biufc" and dtype.isnative and dtype.metadata is None and dtype.isbuiltin < 2
    )


def _find_custom_reducer(kind: Any) -> Callable[[Any], Reduced] | None:
    """Return a reducer that the user or a library gave an array or tensor type, or None."""
    is_parameter = kind is origins.find_loaded("torch.nn", "Parameter")  # torch's would share it
    return reducer_registry.find_user_reducer(kind) or (
        None if is_parameter else reducer_registry.find_multiprocessing_reducer(kind)
    )


def _rebuild_small_tensor(content: bytearray, dtype: str, *layout: Any) -> Any:
    torch = sys.modules["torch"]
    return torch.frombuffer(content, dtype=getattr(torch, dtype)).as_strided_(*layout)


def _rebuild_small_array(content: bytes, dtype: str, shape: tuple[int, ...]) -> Any:
    import numpy as np

    return np.ndarray(shape, dtype, content).copy()


def _rebuild_scattered(size: int, parts: list[tuple[Any, Any, Footprint]]) -> Any:
    """Put views at their places in a new anonymous map, whose untouched pages cost nothing."""
    memory = memoryview(mmap.mmap(-1, size))
    for content, dtype, place in parts:
        storages.copy_into(storages.tensor_over(content, dtype, (0, place.shape)), memory, place)
    return storages.storage_over(memory)


def _limit_shared_storages(storage: Any) -> Any:
    """Return a received storage, or a private copy if the parent holds too many shared ones.

    Private memory needs no descriptor, so a loop may keep any number of batches.
    """
    owner = supervisor()
    alive = [each for each in owner.shared_batches if not each.expired()]
    if len(alive) >= _MOST_KEPT_SHARED:
        return storage.clone()
    owner.shared_batches = [*alive, _weak_ref(storage)]  # a pinning thread may be here too
    return storage


def _weak_ref(storage: Any) -> Any:
    """Refer to a storage weakly. In torch 2.4, a plain weakref dies while tensors still use it."""
    from torch.multiprocessing.reductions import StorageWeakRef

    return StorageWeakRef(storage)
