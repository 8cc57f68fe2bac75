"""A loader's large data, kept between epochs so that only what has changed is written again.

Nothing is taken on trust: each start compares every byte. And nothing is changed in place, since
the workers of an older iterator may have it mapped.
"""

from __future__ import annotations

import collections
import ctypes
import functools
import mmap
import time
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from nbsafeloader.base.system import system
from nbsafeloader.memory import allocation, regions

_WORTH_KEEPING_BYTES = 2**20
_PIECE_BYTES, _THREADS = 2**25, 4
_MOST_SEGMENTS = 4  # that a payload goes on using. Each costs descriptors.


class BufferSpan(NamedTuple):
    segment: int | None  # its position among a payload's, or None for the payload's own file
    start: int
    end: int


class Segment:
    """A nameless file with some buffers in it. It closes with its last user."""

    def __init__(self, buffers: list[memoryview], kept: LoaderCacheRegistry) -> None:
        self._kept, self.size = kept, sum(map(len, buffers))
        self.cost = self.size  # in memory, with what has been unpickled from it
        file, self.spans = allocation.create_nameless_file(
            self.size, lambda f: allocation.write_aligned(f, buffers)
        )
        weakref.finalize(self, file.close).atexit = False
        self.fileno = file.fileno
        self._map: mmap.mmap | None = None

    def find(self, buffers: dict[int, memoryview]) -> Iterator[tuple[int, tuple[int, int]]]:
        """The key of each that is here, and its span. No span serves two, which would be one then.

        Buffers of one size come in the same order at each start, so each has one to be tried.
        """
        untried: dict[int, Any] = collections.defaultdict(collections.deque)
        for span in self.spans:
            untried[span[1] - span[0]].append(span)
        for key, buffer in buffers.items():
            if spans := untried.get(len(buffer)):
                span, address = spans.popleft(), regions.address_of(buffer)
                if _are_equal(self.address() + span[0], address, len(buffer)):
                    yield key, span

    def add_unpickled_size(self, size: int) -> None:
        self.cost += size
        self._kept.make_room()

    def address(self) -> int:
        """Where this process has it mapped, to compare with."""
        if self._map is None:
            self._map = system.map_for_reading(self.fileno())
        return regions.address_of(self._map)


class LoaderCache:
    """What one loader's last payload used. Loaders over the same data share their segments."""

    def __init__(self, kept: LoaderCacheRegistry) -> None:
        self.large_containers: Segment | None = None
        self.segments: list[Segment] = []
        self._kept = kept

    def store(self, bulk: memoryview | None, buffers: list[memoryview]) -> list[BufferSpan | None]:
        """Where each buffer is now. The payload itself must carry those that have no place."""
        self.large_containers = self._segment_of(bulk) if bulk else None
        places: list[BufferSpan | None] = [None] * len(buffers)
        segments: list[Segment] = []
        left = {key: buffer for key, buffer in enumerate(buffers) if len(buffer)}

        def use(segment: Segment, spans: dict[int, tuple[int, int]]) -> None:
            for key, span in spans.items():
                places[key] = BufferSpan(len(segments), *span)
                del left[key]
            segments.append(segment)

        for old in sorted(self._kept.of_buffers, key=lambda each: each.size, reverse=True):
            found = dict(old.find(left)) if len(segments) < _MOST_SEGMENTS else {}
            if 2 * sum(len(left[key]) for key in found) >= old.size:  # or it is mostly waste
                use(old, found)
        self.segments = [*segments]  # what is out of date goes before more is written
        if sum(map(len, left.values())) >= _WORTH_KEEPING_BYTES:
            self._kept.of_buffers.add(new := Segment([*left.values()], self._kept))
            use(new, dict(zip(left, new.spans, strict=True)))
        self.segments = segments
        return places

    def keep_if_there_is_room(self) -> bool:
        self._kept.make_room()
        if is_kept := self in self._kept.shelves.values():
            for segment in self.segments:
                segment.address()  # now, while the first start is slow anyway
        return is_kept

    def _segment_of(self, bulk: memoryview) -> Segment:
        for old in list(self._kept.of_bulks):
            if any(old.find({0: bulk})):
                return old
        self._kept.of_bulks.add(new := Segment([bulk], self._kept))
        return new


class LoaderCacheRegistry:
    """The shelves of the loaders that are alive. The Supervisor owns it.

    A starting thread stocks a shelf. Any thread may drop one, which only lets go of it.
    """

    def __init__(self) -> None:
        self.shelves: dict[int, LoaderCache] = {}  # by the id of the loader, last used last
        self.of_buffers: weakref.WeakSet[Segment] = weakref.WeakSet()
        self.of_bulks: weakref.WeakSet[Segment] = weakref.WeakSet()
        self.last_used, self.is_closed = time.monotonic(), False
        self._loaders: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def cache_for(self, loader: Any) -> LoaderCache:
        """That of None is not kept."""
        self.last_used, key = time.monotonic(), id(loader)
        shelf = self.shelves.pop(key, None) or LoaderCache(self)
        if loader is not None:
            self.shelves[key] = shelf
            if key not in self._loaders:
                self._loaders[key] = loader
                weakref.finalize(loader, self.shelves.pop, key, None).atexit = False
        return shelf

    def make_room(self) -> None:
        """Drop those that were used longest ago, until the rest are within the budget."""
        for key in list(self.shelves):
            shelves = list(self.shelves.values())
            held = {
                each
                for shelf in shelves
                for each in (shelf.large_containers, *shelf.segments)
                if each
            }
            if not held or allocation.has_room(sum(each.cost for each in held)):
                return
            self.shelves.pop(key, None)

    def close(self) -> None:
        self.is_closed = True
        self.shelves.clear()


def _are_equal(one: int, other: int, size: int) -> bool:
    """Of the bytes at two addresses. One core cannot read as fast as memory delivers."""
    if size <= _PIECE_BYTES:
        return not _memcmp()(one, other, size)

    def differs(at: int) -> int:
        return _memcmp()(one + at, other + at, min(_PIECE_BYTES, size - at))

    threads = ThreadPoolExecutor(_THREADS, "nbsafeloader-compare")
    try:
        return not any(threads.map(differs, range(0, size, _PIECE_BYTES)))
    except RuntimeError:  # no thread can start, as when the main one has ended
        return not _memcmp()(one, other, size)
    finally:
        threads.shutdown(cancel_futures=True)


@functools.cache
def _memcmp() -> Callable[[int, int, int], int]:
    """Python's own comparison of two memoryviews goes item by item."""
    signature = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)
    return signature(("memcmp", system.c_library()))
