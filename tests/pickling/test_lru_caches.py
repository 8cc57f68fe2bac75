"""The entries of the user's lru_caches reach a child."""

import functools

import pytest

from nbsafeloader.payload import builder
from nbsafeloader.pickling import pickler
from nbsafeloader.pickling.destination import ToLoaderWorker


@pytest.mark.no_torch
def test_a_child_gets_the_results_that_the_notebook_got(notebook):
    notebook.run("""
        import dataclasses, functools
        @functools.cache
        def token(word, *, case=None): return token.cache_info().currsize
        @dataclasses.dataclass(frozen=True)
        class Scan:
            name: str
            @functools.lru_cache(2)
            def reader(self, part): return os.getpid()
        @functools.cache
        def factory(): return functools.lru_cache(lambda: os.getpid())
        scan = Scan("a")
        def look(): return token("b", case=1), token("a"), scan.reader(0), factory()()
        token("a"), look()
        assert in_child(look) == in_prepared_child(look) == (1, 0, os.getpid(), os.getpid())
        with mp.Pool(1) as pool:
            assert pool.map(token, "acac", 1) == [0, 2, 0, 2]
            assert pool.apply(lambda: token) is token
    """)


@pytest.mark.no_torch
def test_a_cache_that_cannot_be_sent_arrives_empty(notebook):
    notebook.run("""
        import functools
        class Fragile:
            def __reduce__(self): return int, ("seven",)
        @functools.cache
        def stream(): return [os.getpid(), (n for n in ())]
        @functools.cache
        def fragile(): return [os.getpid(), Fragile()]
        def look(): return {stream()[0], fragile()[0]} == {os.getpid()}
        assert look() and in_prepared_child(look) and in_child(look)
        assert not nbsafeloader.check(look).problems
    """)


def test_only_what_a_cache_alone_holds_can_make_it_too_large(monkeypatch):
    monkeypatch.setattr(pickler, "_MAX_CACHE_BYTES", 50_000)

    def size(*value):
        return builder.pickle_payload(value, {"value": value}, ToLoaderWorker()).size

    images, lengths, table = functools.cache(bytes), functools.cache(len), (bytes(100_000),)
    before = size(images), size(lengths), size(lengths, table)
    images(100_000), lengths(table)
    assert (size(images), size(lengths)) == before[:2] and size(lengths, table) > before[2]
