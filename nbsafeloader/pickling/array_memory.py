"""Send the bytes of arrays and tensors after the pickle, so that shared memory is sent once.

A reducer claims the memory under its value, and puts the claim's number in the pickle. When the
pickle is complete, claims that overlap get one block between them, whatever their order and type.
The receiver looks each claim up by its number, so views of one array are still views of one array.
"""

from __future__ import annotations

import collections
import contextlib
import pickle
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from nbsafeloader.memory import regions, view_blocks
from nbsafeloader.memory.view_blocks import Footprint
from nbsafeloader.pickling.destination import Destination

SMALL_BYTES = 2**20
_TINY_BYTES = 4096
_MAX_COPIED_BYTES = 64 * 2**20

Copier = Callable[[Any, Any, Footprint], None]  # copies a view into a buffer, at a place in it


class _Claim(NamedTuple):
    owner: Any  # the array or storage that owns the memory
    view: Any = None  # None if all of the owner is claimed
    copy: Copier | None = None


class ReceivedArea:
    """The memory that has arrived for one array or storage, or for a part of one."""

    __slots__ = ("may_copy", "memory", "storage")

    def __init__(self, memory: memoryview, may_copy: bool) -> None:
        self.memory = memory
        self.may_copy = may_copy  # it may move to memory of its own, where it can be resized
        self.storage: Any = None  # the one storage that all tensors over this area share


# A claim's area, with its offset and strides there.
ReceivedClaim = tuple[ReceivedArea, int, tuple[int, ...]]


class MemoryClaims:
    """The claims of one pickle. Creating it attaches it to the destination, for reducers to find.

    The caller sends what `collect_buffers` returns, after any other buffers of the pickle.
    """

    def __init__(self, destination: Destination) -> None:
        destination.scratch[MemoryClaims] = self
        self._claims: list[_Claim] = []
        self._footprints: view_blocks.Footprints = {}
        self._whole_claims: dict[int, int] = {}  # the claim's number, by its owner's id

    @staticmethod
    def of(destination: Destination) -> MemoryClaims | None:
        """Return the destination's claims. A message has none, since it is a pickle and no more."""
        return destination.scratch.get(MemoryClaims)

    def claim_all(self, owner: Any, address: int, size: int) -> int:
        """Claim all the memory of `owner`, once, and return the claim's number."""
        if id(owner) not in self._whole_claims:
            self._whole_claims[id(owner)] = self.claim(owner, Footprint(address, size))
        return self._whole_claims[id(owner)]

    def claim(
        self, owner: Any, footprint: Footprint, view: Any = None, copy: Copier | None = None
    ) -> int:
        """Claim the memory under one view of `owner`, and return the claim's number."""
        self._footprints[len(self._claims)] = footprint
        self._claims.append(_Claim(owner, view, copy))
        return len(self._claims) - 1

    def collect_buffers(self) -> list[pickle.PickleBuffer]:
        """Return the blocks of memory, and last an index of them for `delivering`.

        The pickler's memo must keep alive what was claimed, since a block may be that very memory.
        """
        pool: Any = bytearray()  # the tiny blocks share this buffer
        memories = [pool]
        bounds: list[tuple[int, int, int]] = []  # for each area: which memory, a start and an end
        is_alone: list[bool] = []  # for each area: whether its block has no other
        places: list[Any] = [None] * len(self._claims)  # for each claim: area, offset and strides
        for block in view_blocks.plan_blocks(self._footprints, SMALL_BYTES):
            if block.size < _TINY_BYTES:
                pool += bytes(-len(pool) % view_blocks.WIDEST_ALIGNMENT)
                position, lead = 0, len(pool)
                pool += view_blocks.read_block(block, self._copy_claim)
            else:
                position, lead = len(memories), 0
                memories.append(view_blocks.read_block(block, self._copy_claim))
            areas: dict[tuple[int, int, int], int] = {}
            for number, view in block.views.items():
                owner = id(self._claims[number].owner)
                if (whole := block.views.get(self._whole_claims.get(owner, -1))) is not None:
                    start, end = whole.start, whole.start + whole.itemsize
                else:  # torch counts a view's offset in items
                    start, end = view.span()[0] % view.itemsize, block.size
                if (area := areas.setdefault((owner, start, end), len(bounds))) == len(bounds):
                    bounds.append((position, lead + start, lead + end))
                places[number] = area, view.start - start, view.strides
            is_alone += [len(areas) == 1] * len(areas)
        copied = _choose_areas_to_copy([end - start for _, start, end in bounds], is_alone)
        index = pickle.dumps((len(memories), bounds, copied, places))
        # The claims would hold the user's objects for as long as the destination lives.
        self._claims, self._footprints, self._whole_claims = [], {}, {}
        return [*map(pickle.PickleBuffer, memories), pickle.PickleBuffer(index)]

    def _copy_claim(self, number: int, memory: bytearray, place: Footprint) -> None:
        """Write a claim's bytes to its place in a block whose gaps are narrowed."""
        _, view, copy = self._claims[number]
        if copy:
            copy(view, memory, place)
        else:
            content = regions.memory_at(*self._footprints[number][:2])
            memory[place.start : place.start + place.itemsize] = content


def delivering(buffers: Sequence[Any]) -> contextlib.AbstractContextManager[None]:
    """Let `received_claim` work while a pickle loads. `buffers` end with `collect_buffers()`."""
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
    """Whether to claim all of an array or storage, when only a view of it is being sent."""
    return owner_bytes <= max(SMALL_BYTES, 4 * view_bytes)


def _choose_areas_to_copy(sizes: list[int], is_alone: list[bool]) -> list[bool]:
    """Decide which areas may move to memory of their own, where they can be resized.

    Each child pays for the copy. So many small values, such as a list of images, stay mapped.
    """
    sizes = [size if alone else SMALL_BYTES for size, alone in zip(sizes, is_alone, strict=True)]
    counts = collections.Counter(size for size in sizes if _TINY_BYTES <= size < SMALL_BYTES)
    chosen, left = set(), _MAX_COPIED_BYTES
    for total, size in sorted((size * count, size) for size, count in counts.items()):
        if (left := left - total) >= 0:
            chosen.add(size)
    return [size < _TINY_BYTES or size in chosen for size in sizes]
