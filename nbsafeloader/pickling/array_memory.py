"""The bytes of arrays and tensors. They follow the pickle, so that shared ones are sent once.

A reducer claims the memory under its value, and puts the claim's number in the pickle. Once all
have, claims that overlap get one block between them, whichever came first and whatever they are.
"""

from __future__ import annotations

import collections
import contextlib
import pickle
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from nbsafeloader.memory import regions, view_blocks
from nbsafeloader.memory.view_blocks import Footprint, ViewBlock
from nbsafeloader.pickling.destination import Destination

SMALL_BYTES = 2**20
_TINY_BYTES = 4096
_MOST_COPIED_BYTES = 64 * 2**20

Copier = Callable[[Any, Any, Footprint], None]  # of a view, into memory, at a place in it


class _Claim(NamedTuple):
    owner: Any
    view: Any = None  # or else all of the owner is claimed
    copy: Copier | None = None


class ReceivedArea:
    """What has arrived of one owner's memory, or of one part of it."""

    __slots__ = ("may_copy", "memory", "storage")

    def __init__(self, memory: memoryview, may_copy: bool) -> None:
        self.memory, self.may_copy = memory, may_copy
        self.storage: Any = None  # one for all the tensors over it


ReceivedClaim = tuple[
    ReceivedArea, int, tuple[int, ...]
]  # a claim's area, with its offset and strides there


class MemoryClaims:
    """The claims of one packing. Whoever packs sends what `settle` returns after other buffers."""

    def __init__(self, destination: Destination) -> None:
        destination.scratch[MemoryClaims] = self
        self._claims: list[_Claim] = []
        self._footprints: view_blocks.Footprints = {}
        self._wholes: dict[int, int] = {}  # the claim's number, by its owner's id

    @staticmethod
    def of(destination: Destination) -> MemoryClaims | None:
        """None for a message, which is a pickle and no more."""
        return destination.scratch.get(MemoryClaims)

    def claim_all(self, owner: Any, address: int, size: int) -> int:
        if id(owner) not in self._wholes:
            self._wholes[id(owner)] = self.claim(owner, Footprint(address, size))
        return self._wholes[id(owner)]

    def claim(
        self, owner: Any, footprint: Footprint, view: Any = None, copy: Copier | None = None
    ) -> int:
        self._footprints[len(self._claims)] = footprint
        self._claims.append(_Claim(owner, view, copy))
        return len(self._claims) - 1

    def collect_buffers(self) -> list[pickle.PickleBuffer]:
        """The blocks and their index. The pickler's memo must keep what was claimed alive."""
        pool = bytearray()  # of the tiny blocks
        memories, bounds, is_alone = [pool], list[tuple[int, int, int]](), []
        places: list[Any] = [None] * len(self._claims)
        for block in view_blocks.plan_blocks(self._footprints, SMALL_BYTES):
            if block.size < _TINY_BYTES:
                pool += bytes(-len(pool) % view_blocks.WIDEST_ALIGNMENT)
                position, lead = 0, len(pool)
                pool += self._fill(block)
            else:
                position, lead = len(memories), 0
                memories.append(self._fill(block))
            areas: dict[tuple[int, int, int], int] = {}
            for number, view in block.views.items():
                owner = id(self._claims[number].owner)
                if (whole := block.views.get(self._wholes.get(owner, -1))) is not None:
                    start, end = whole.start, whole.start + whole.itemsize
                else:  # torch counts a view's offset in items
                    start, end = view.span()[0] % view.itemsize, block.size
                if (area := areas.setdefault((owner, start, end), len(bounds))) == len(bounds):
                    bounds.append((position, lead + start, lead + end))
                places[number] = area, view.start - start, view.strides
            is_alone += [len(areas) == 1] * len(areas)
        copied = _cheap_to_copy([end - start for _, start, end in bounds], is_alone)
        index = pickle.dumps((len(memories), bounds, copied, places))
        # They would hold the user's objects for as long as the destination lives.
        self._claims, self._footprints, self._wholes = [], {}, {}
        return [*map(pickle.PickleBuffer, memories), pickle.PickleBuffer(index)]

    def _fill(self, block: ViewBlock) -> Any:
        if block.source is not None:
            return regions.memory_at(block.source, block.size)
        memory = bytearray(block.size)
        for number, place in block.views.items():
            _, view, copy = self._claims[number]
            if copy:
                copy(view, memory, place)
            else:
                content = regions.memory_at(*self._footprints[number][:2])
                memory[place.start : place.start + place.itemsize] = content
        return memory


def delivering(buffers: Sequence[Any]) -> contextlib.AbstractContextManager[None]:
    """Around the loading of a pickle. `buffers` end with those that `settle` returned."""
    count, bounds, copied, places = pickle.loads(buffers[-1])
    memories = [memoryview(buffer) for buffer in buffers[-1 - count : -1]]
    areas = [
        ReceivedArea(memories[position][start:end], may_copy)
        for (position, start, end), may_copy in zip(bounds, copied, strict=True)
    ]
    return view_blocks.providing_deferred(
        [(areas[at], offset, strides) for at, offset, strides in places]
    )


def received_claim(number: int) -> ReceivedClaim:
    found: ReceivedClaim = view_blocks.deferred_value(number)
    return found


def is_worth_sending_whole(owner_bytes: int, view_bytes: int) -> bool:
    return owner_bytes <= max(SMALL_BYTES, 4 * view_bytes)


def _cheap_to_copy(sizes: list[int], is_alone: list[bool]) -> list[bool]:
    """Which areas may move to memory of their own, where they can be resized.

    Each child pays for that. So a crowd of small values, such as a list of images, stays mapped.
    """
    sizes = [size if alone else SMALL_BYTES for size, alone in zip(sizes, is_alone, strict=True)]
    counts = collections.Counter(size for size in sizes if _TINY_BYTES <= size < SMALL_BYTES)
    chosen, left = set(), _MOST_COPIED_BYTES
    for total, size in sorted((size * count, size) for size, count in counts.items()):
        if (left := left - total) >= 0:
            chosen.add(size)
    return [size < _TINY_BYTES or size in chosen for size in sizes]
