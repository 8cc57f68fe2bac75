"""Slices in a batch. The rest of their storage stays behind, and those that overlap still do."""

from __future__ import annotations

import mmap
from collections.abc import Callable
from typing import Any

from nbsafeloader.loaders.inline import Sent, as_storage, tensor_over
from nbsafeloader.memory import blocks, regions, storages
from nbsafeloader.memory.blocks import Block, Footprint
from nbsafeloader.objects.steps import Call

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

    def settle(self, whole: Callable[[Any], Sent], copy: Callable[[Any], Sent]) -> list[Call]:
        """What the numbers stand for. `whole` sends a storage, and `copy` some bytes."""
        steps: dict[int, Call] = {}
        for storage, views in self.waiting.values():
            places = {
                number: storages.footprint(view, 0)
                for number, view in views.items()
                if view is not None
            }
            if any(view is None or not is_slice(view, storage) for view in views.values()):
                sent = whole(storage)
                steps.update(dict.fromkeys(views, as_storage(sent)))
                parts = [(sent, places)]
            else:
                found = blocks.gather(places, _SLACK_BYTES)
                parts = [(_send(block, storage, views, copy), block.views) for block in found]
            for sent, inside in parts:
                for number, place in inside.items():
                    make, arguments = tensor_over(
                        sent, views[number].dtype, storages.layout_at(place)
                    )
                    steps[number] = Call(make, *arguments)
        return [steps[number] for number in range(self._count)]


def is_slice(tensor: Any, storage: Any) -> bool:
    """Whether its storage is too large to be sent for its sake."""
    return bool(storage.nbytes() > 2 * storages.bytes_used(tensor) + _SLACK_BYTES)


def _send(block: Block, storage: Any, views: dict[int, Any], copy: Callable[[Any], Sent]) -> Sent:
    is_vast = block.size > _SCATTERED_FROM_BYTES
    if is_vast and block.size > 8 * sum(map(Footprint.nbytes, block.views.values())):
        parts = []
        for number, place in block.views.items():
            items = storages.without_repeats(views[number]).contiguous()
            content = as_storage(copy(bytearray(regions.memory_at(items.data_ptr(), items.nbytes))))
            parts.append((content, items.dtype, place._replace(shape=tuple(items.shape))))
        return Call(_scattered, block.size, parts)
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
        storages.copy_into(storages.over(content, dtype, (0, place.shape)), memory, place)
    return storages.storage_over(memory)
