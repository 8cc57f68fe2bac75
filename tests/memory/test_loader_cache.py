import mmap
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nbsafeloader.memory import loader_cache
from nbsafeloader.memory.loader_cache import LoaderCacheRegistry


class Loader:
    pass


def read(cache, place):
    with mmap.mmap(cache.segments[place.segment].fileno(), 0, access=mmap.ACCESS_READ) as memory:
        return memory[place.start : place.end]


contents = st.lists(st.sampled_from([b"a", b"b", b"aa", b"ab", b"a" * 9, b""]), max_size=8)


@given(st.lists(contents, max_size=12))
def test_each_buffer_has_a_place_of_its_own_with_its_bytes(epochs):
    cache = LoaderCacheRegistry().cache_for(loader := Loader())
    for buffers in epochs:
        buffers = [each * (loader_cache._WORTH_KEEPING_BYTES // 2) for each in buffers]
        places = cache.store(None, [*map(memoryview, buffers)])
        kept = [(place, each) for place, each in zip(places, buffers, strict=True) if place]
        assert all(read(cache, place) == each for place, each in kept)
        assert len({place for place, _ in kept}) == len(kept)
        assert sum(each.size for each in cache.segments) <= 2 * sum(map(len, buffers))
        assert len(cache.segments) <= loader_cache._MOST_SEGMENTS + 1 and loader


def test_the_loader_that_was_used_longest_ago_makes_room(monkeypatch):
    monkeypatch.setattr(loader_cache.allocation, "has_room", lambda size: size <= 2**21)
    registry, loaders = LoaderCacheRegistry(), [Loader() for _ in range(3)]
    for number in (0, 1, 0, 2):
        cache = registry.cache_for(loaders[number])
        cache.store(None, [memoryview(bytes([number]) * 2**20)])
        assert cache.keep_if_there_is_room()
    assert [*registry.caches] == [id(loaders[0]), id(loaders[2])]


@pytest.mark.parametrize("edit, is_kept", [(0, True), (1, False)])
def test_large_buffers_are_compared_where_no_thread_can_start(monkeypatch, edit, is_kept):
    monkeypatch.setattr(loader_cache, "_PIECE_BYTES", 2**17)
    monkeypatch.setattr("threading.Thread.start", mock.Mock(side_effect=RuntimeError))
    cache, buffer = LoaderCacheRegistry().cache_for(None), memoryview(bytearray(2**20))
    cache.store(None, [buffer])
    before, buffer[-1] = cache.segments, edit
    assert read(cache, *cache.store(None, [buffer])) == buffer
    assert (cache.segments == before) is is_kept


@given(st.integers(0, 2**20))
def test_one_byte_anywhere_in_a_large_buffer_counts(position):
    with mock.patch.object(loader_cache, "_PIECE_BYTES", 2**17):
        cache, buffer = LoaderCacheRegistry().cache_for(None), memoryview(bytearray(2**20 + 1))
        cache.store(None, [buffer])
        [first] = cache.segments
        assert cache.store(None, [buffer]) and cache.segments == [first]
        buffer[-position] = 1
        assert read(cache, *cache.store(None, [buffer])) == buffer
