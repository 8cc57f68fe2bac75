"""Reach tables that Python has no interface for, by asking the garbage collector.

These are the entries of a `functools.lru_cache`, which can also be refilled, and the interpreter's
registries of codecs and fork hooks, which Python lets us add to but not read. A fork inherits them
all, so a spawned child has to be sent them.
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
_FUNCTOOLS_MARKER = next(
    each for each in gc.get_referents(functools.cache(len)) if type(each) is object
)


class KeywordMarker:
    """Separates positional from keyword arguments in a cache's key, in any process.

    functools uses a plain `object()` for that, which would lose its identity in a pickle.
    """


def lru_entries(cached: Any) -> list[tuple[Any, Any]]:
    """Return a cache's (key, result) pairs, least recently used first, with portable keys."""
    return [(portable_lru_key(key), result) for key, result in raw_lru_entries(cached)]


def raw_lru_entries(cached: Any) -> list[tuple[Any, Any]]:
    """Like `lru_entries`, but with the cache's own keys, which are valid only in this process."""
    *links, table = _links_and_table(cached)
    return list(zip(links[::3], links[1::3], strict=True) if links else table.copy().items())


def portable_lru_key(key: Any) -> Any:
    """Return a cache's key in a form that means the same in another process."""
    if type(key) is tuple and any(each is _FUNCTOOLS_MARKER for each in key):
        return tuple(KeywordMarker if each is _FUNCTOOLS_MARKER else each for each in key)
    return key


def refill_lru_cache(cached: Any, entries: Iterable[tuple[Any, Any]]) -> None:
    """Make the cache hold just these entries from `lru_entries`, without running its function."""
    cached.cache_clear()
    maxsize, typed = cached.cache_info().maxsize, cached.cache_parameters()["typed"]
    if maxsize == 0:
        return
    # Only a cache can create an entry, so a second cache creates each one, and we move it over.
    pending: list[Any] = []
    donor = functools.lru_cache(maxsize, typed)(lambda *args, **kwargs: pending[0])
    table, made = _links_and_table(cached)[-1], _links_and_table(donor)[-1]
    for key, result in list(entries)[-(maxsize or 0) :]:
        args, kwargs = arguments_of_lru_key(portable_lru_key(key), typed)
        pending[:] = [result]
        donor(*args, **kwargs)
        donor(*args, **kwargs)
        # Skip a key whose hash changes, which the second call missed, and a key that is in already.
        if donor.cache_info().hits and table.keys().isdisjoint(made):
            table.update(made)
            if maxsize is not None:
                cached(*args, **kwargs)  # a hit moves the entry into this cache's order of use
        donor.cache_clear()


def arguments_of_lru_key(key: Any, typed: bool = False) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return the positional and keyword arguments of the call that a portable key stands for."""
    if type(key) is not tuple:
        return (key,), {}
    # A typed cache ends its keys with the type of each argument.
    marker = next((index for index, each in enumerate(key) if each is KeywordMarker), None)
    if marker is None:
        return (key[: len(key) // 2] if typed else key), {}
    count = (len(key) - 2 * marker - 1) // 3 if typed else len(key)
    named = key[marker + 1 :][: 2 * count]
    return key[:marker], dict(zip(named[::2], named[1::2], strict=True))


def _links_and_table(cached: Any) -> list[Any]:
    """Return three objects for each entry of a bounded cache, followed by the cache's dict.

    The garbage collector lists a cache's referents in this order: its type; the key, the result and
    a type for each entry of a bounded cache, oldest first; its dict; its function; and functools'
    marker.
    """
    held = gc.get_referents(cached)
    end = next(index for index in reversed(range(len(held))) if held[index] is _FUNCTOOLS_MARKER)
    return held[1 : end - 1]


def _fork_marker() -> None:
    """A fork hook that does nothing, and only shows which list holds the hooks."""


def _find_registries() -> tuple[dict[str, Any], list[Any], list[Any]]:
    """Return the codecs' error handlers, their search functions, and the hooks for a forked child.

    Each is an ordinary dict or list, so the garbage collector finds it from one item that it holds.
    """
    after_fork(_fork_marker)
    strict = codecs.lookup_error("strict")
    holders = gc.get_referrers(strict, encodings.search_function, _fork_marker)

    def list_with(item: Any) -> list[Any]:
        lists = (each for each in holders if type(each) is list)
        return next((each for each in lists if id(item) in map(id, each)), [])

    handlers = (each for each in holders if type(each) is dict and each.get("strict") is strict)
    return next(handlers, {}), list_with(encodings.search_function), list_with(_fork_marker)


# Found at import, since the garbage collector does not search objects that have been frozen.
CODEC_ERROR_HANDLERS, CODEC_SEARCHES, FORK_HOOKS = _find_registries()
