"""Reading and refilling a functools.lru_cache."""

import functools
import gc
import pickle

import pytest

from nbsafeloader.base.objects import cpython_tables

CALLS = [
    ((), {}),
    ((1,), {}),
    (("a",), {}),
    (((1, 2),), {}),
    ((1, 2.5), {}),
    ((), {"x": 1}),
    ((1, None), {"y": "b", "x": 2.0}),
]


def counting(maxsize, typed=False):
    calls = []

    @functools.lru_cache(maxsize, typed)
    def number(*args, **kwargs):
        calls.append((args, kwargs))
        return len(calls)

    return number, calls


@pytest.mark.parametrize("typed", [False, True])
@pytest.mark.parametrize("maxsize", [None, 7, 100])
def test_a_refilled_cache_answers_without_running_its_function(maxsize, typed):
    source, _ = counting(maxsize, typed)
    expected = [source(*args, **kwargs) for args, kwargs in CALLS]
    entries = pickle.loads(pickle.dumps(cpython_tables.lru_entries(source)))
    assert [cpython_tables.arguments_of_lru_key(key, typed) for key, _ in entries] == CALLS

    target, calls = counting(maxsize, typed)
    target("stale")
    calls.clear()
    cpython_tables.refill_lru_cache(target, entries)
    gc.collect()
    assert cpython_tables.lru_entries(target) == entries
    assert [target(*args, **kwargs) for args, kwargs in CALLS] == expected
    assert calls == []


def test_a_refilled_cache_evicts_in_the_same_order():
    source, _ = counting(3)
    for word in "abca":
        source(word)
    target, _ = counting(3)
    cpython_tables.refill_lru_cache(target, cpython_tables.lru_entries(source))
    target("d")
    assert [key for key, _ in cpython_tables.lru_entries(target)] == ["c", "a", "d"]


@pytest.mark.parametrize(("maxsize", "kept"), [(0, []), (2, [("b", 2), ("c", 3)])])
def test_a_smaller_cache_takes_the_newest_entries(maxsize, kept):
    target = functools.lru_cache(maxsize)(len)
    cpython_tables.refill_lru_cache(target, [("a", 1), ("b", 2), ("c", 3)])
    assert cpython_tables.lru_entries(target) == kept


def test_a_key_whose_hash_changes_or_that_repeats_does_not_run_the_function():
    class Restless:
        hashes = iter(range(100))

        def __hash__(self):
            return next(self.hashes)

    target, calls = counting(5)
    cpython_tables.refill_lru_cache(target, [((Restless(),), 0), ("a", 1), ("a", 2)])
    assert (target("a"), calls) == (1, [])
