"""Keep a loader's large data between epochs, so that only what has changed is written again.

This runs in the parent, as it builds the payload for a loader's workers. The data is kept in
nameless files called segments, which workers map. Each start compares every byte with what is kept.
No segment is ever changed, since the workers of an older iterator may have it mapped.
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
_PIECE_BYTES, _THREADS = 2**25, 4  # for comparing a large buffer in parallel
_MOST_SEGMENTS = 4  # the old segments that one payload may use, since each costs descriptors


class LoaderCacheRegistry:
    """The caches of all live loaders. The Supervisor owns it, and closes it when it is idle.

    A thread that is starting workers fills a cache. Any thread may drop one, which only gives up a
    reference to it.
    """

    def __init__(self) -> None:
        self.caches: dict[int, LoaderCache] = {}  # by the loader's id, least recently used first
        self.buffer_segments: weakref.WeakSet[Segment] = weakref.WeakSet()
        self.container_segments: weakref.WeakSet[Segment] = weakref.WeakSet()
        self.last_used, self.is_closed = time.monotonic(), False
        self._loaders: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def cache_for(self, loader: Any) -> LoaderCache:
        """Return the loader's cache. For None, return a new cache that will not be kept."""
        self.last_used, key = time.monotonic(), id(loader)
        cache = self.caches.pop(key, None) or LoaderCache(self)
        if loader is not None:
            self.caches[key] = cache
            if key not in self._loaders:
                self._loaders[key] = loader
                weakref.finalize(loader, self.caches.pop, key, None).atexit = False
        return cache

    def make_room(self) -> None:
        """Drop the least recently used caches, until the rest are within the memory budget."""
        for key in list(self.caches):
            kept = ((c.large_containers, *c.segments) for c in list(self.caches.values()))
            held = {segment for segments in kept for segment in segments if segment}
            if not held or allocation.has_room(sum(each.memory_bytes for each in held)):
                return
            self.caches.pop(key, None)

    def close(self) -> None:
        self.is_closed = True
        self.caches.clear()


class LoaderCache:
    """The segments that one loader's latest payload used.

    It lasts until the loader is collected, or the registry drops it. Loaders over equal data share
    their segments. Only a thread that is starting workers calls it.
    """

    def __init__(self, registry: LoaderCacheRegistry) -> None:
        self.large_containers: Segment | None = None
        self.segments: list[Segment] = []
        self._registry = registry

    def store(
        self, containers: memoryview | None, buffers: list[memoryview]
    ) -> list[BufferSpan | None]:
        """Find or write segments for `buffers` and for the pickle of the large `containers`.

        Returns the span of each buffer, or None for a buffer that the payload must carry itself.
        """
        self.large_containers = self._segment_with_containers(containers) if containers else None
        places: list[BufferSpan | None] = [None] * len(buffers)
        segments: list[Segment] = []
        unplaced = {key: buffer for key, buffer in enumerate(buffers) if len(buffer)}

        def use(segment: Segment, spans: dict[int, tuple[int, int]]) -> None:
            for key, span in spans.items():
                places[key] = BufferSpan(len(segments), *span)
                del unplaced[key]
            segments.append(segment)

        for old in sorted(self._registry.buffer_segments, key=lambda each: each.size, reverse=True):
            found = dict(old.find(unplaced)) if len(segments) < _MOST_SEGMENTS else {}
            if 2 * sum(len(unplaced[key]) for key in found) >= old.size:  # or it is mostly waste
                use(old, found)
        self.segments = [*segments]  # frees outdated segments before more is written
        if sum(map(len, unplaced.values())) >= _WORTH_KEEPING_BYTES:
            self._registry.buffer_segments.add(new := Segment([*unplaced.values()], self._registry))
            use(new, dict(zip(unplaced, new.spans, strict=True)))
        self.segments = segments
        return places

    def keep_if_there_is_room(self) -> bool:
        """Apply the memory budget, and return whether this cache stays for the next epoch."""
        self._registry.make_room()
        if is_kept := self in self._registry.caches.values():
            for segment in self.segments:
                segment.address()  # map it now, while the first start is slow anyway
        return is_kept

    def _segment_with_containers(self, containers: memoryview) -> Segment:
        for old in list(self._registry.container_segments):
            if any(old.find({0: containers})):
                return old
        self._registry.container_segments.add(new := Segment([containers], self._registry))
        return new


class BufferSpan(NamedTuple):
    """Where a worker finds one of a payload's buffers."""

    segment: int | None  # an index into the payload's segments, or None for its own file
    start: int
    end: int


class Segment:
    """A nameless file with copies of some buffers. It closes when its last user drops it."""

    def __init__(self, buffers: list[memoryview], registry: LoaderCacheRegistry) -> None:
        self._registry, self.size = registry, sum(map(len, buffers))
        self.memory_bytes = self.size  # the file, and any objects unpickled from it
        file, self.spans = allocation.create_nameless_file(
            self.size, lambda f: allocation.write_aligned(f, buffers)
        )
        weakref.finalize(self, file.close).atexit = False
        self.fileno = file.fileno
        self._map: mmap.mmap | None = None

    def find(self, buffers: dict[int, memoryview]) -> Iterator[tuple[int, tuple[int, int]]]:
        """Yield the key and span of each of `buffers` whose bytes are in this segment.

        No span is given to two buffers, since they would then share memory in the worker. Buffers
        of one size come in the same order at each start, so each is compared with only one span.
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
        """Count the memory that a dataset fork server spends on this segment's objects."""
        self.memory_bytes += size
        self._registry.make_room()

    def address(self) -> int:
        """Map the file for comparing, unless that has been done, and return its address."""
        if self._map is None:
            self._map = system.map_for_reading(self.fileno())
        return regions.address_of(self._map)


def _are_equal(one: int, other: int, size: int) -> bool:
    """Compare `size` bytes at two addresses.

    Large buffers are split among threads, since one core cannot read as fast as memory delivers.
    """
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
    """Return C's memcmp. Python's own comparison of two memoryviews goes item by item."""
    signature = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)
    return signature(("memcmp", system.c_library()))
