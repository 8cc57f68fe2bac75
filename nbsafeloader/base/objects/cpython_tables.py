"""Read and refill a `functools.lru_cache`, which has no interface for either.

The garbage collector lists what a cache holds: its type; the key, the result and a type for each
entry of a bounded cache, oldest first; its table; its function; and a mark that keys contain.

The interpreter's own lists of codecs and fork hooks, which Python lets us add to but not read.

They are ordinary lists and dicts, so the garbage collector finds each from one thing that it holds.
"""

from __future__ import annotations

import codecs
import encodings
import functools
import gc
from collections.abc import Iterable
from typing import Any

from nbsafeloader.base.this_process import after_fork

LRU_CACHE_TYPE: type[Any] = type(functools.cache(len))
_MARK = next(each for each in gc.get_referents(functools.cache(len)) if type(each) is object)


class KeywordMarker:
    """In a key, what comes before the keyword arguments. functools' own mark is one process's."""


def lru_entries(cached: Any) -> list[tuple[Any, Any]]:
    """Each key with its result, least recently used first. `refill` takes them in any process."""
    return [(portable_lru_key(key), result) for key, result in raw_lru_entries(cached)]


def raw_lru_entries(cached: Any) -> list[tuple[Any, Any]]:
    """The same with the cache's very keys, for this process only."""
    *links, table = _held_by(cached)
    return list(zip(links[::3], links[1::3], strict=True) if links else table.copy().items())


def arguments_of_lru_key(key: Any, typed: bool = False) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The call that one of the keys of `entries` stands for."""
    if type(key) is not tuple:
        return (key,), {}
    # A typed cache ends its keys with the type of each argument.
    at = next((index for index, each in enumerate(key) if each is KeywordMarker), None)
    if at is None:
        return (key[: len(key) // 2] if typed else key), {}
    count = (len(key) - 2 * at - 1) // 3 if typed else len(key)
    named = key[at + 1 :][: 2 * count]
    return key[:at], dict(zip(named[::2], named[1::2], strict=True))


def refill_lru_cache(cached: Any, entries: Iterable[tuple[Any, Any]]) -> None:
    """Make `cached` hold just these entries, without running its function."""
    cached.cache_clear()
    maxsize, typed = cached.cache_info().maxsize, cached.cache_parameters()["typed"]
    if maxsize == 0:
        return
    # Only a cache can make an entry, so a second one makes each, and hands it over.
    pending: list[Any] = []
    donor = functools.lru_cache(maxsize, typed)(lambda *args, **kwargs: pending[0])
    table, made = _held_by(cached)[-1], _held_by(donor)[-1]
    for key, result in list(entries)[-(maxsize or 0) :]:
        args, kwargs = arguments_of_lru_key(portable_lru_key(key), typed)
        pending[:] = [result]
        donor(*args, **kwargs)
        donor(*args, **kwargs)
        # A key whose hash changes could never be found again. Nor may one be entered twice.
        if donor.cache_info().hits and table.keys().isdisjoint(made):
            table.update(made)
            if maxsize is not None:
                cached(*args, **kwargs)  # a hit moves the entry into this cache's order of use
        donor.cache_clear()


def _held_by(cached: Any) -> list[Any]:
    """Three objects for each entry of a bounded cache, and then the table."""
    held = gc.get_referents(cached)
    end = next(index for index in reversed(range(len(held))) if held[index] is _MARK)
    return held[1 : end - 1]


def portable_lru_key(key: Any) -> Any:
    if type(key) is tuple and any(each is _MARK for each in key):
        return tuple(KeywordMarker if each is _MARK else each for each in key)
    return key


def _fork_marker() -> None:
    """Shows which list holds the hooks."""


def _find_registries() -> tuple[dict[str, Any], list[Any], list[Any]]:
    after_fork(_fork_marker)
    strict = codecs.lookup_error("strict")
    holders = gc.get_referrers(strict, encodings.search_function, _fork_marker)

    def list_with(item: Any) -> list[Any]:
        lists = (each for each in holders if type(each) is list)
        return next((each for each in lists if id(item) in map(id, each)), [])

    handlers = (each for each in holders if type(each) is dict and each.get("strict") is strict)
    return next(handlers, {}), list_with(encodings.search_function), list_with(_fork_marker)


# Found now, since the collector does not search what has been frozen.
CODEC_ERROR_HANDLERS, CODEC_SEARCHES, FORK_HOOKS = _find_registries()
