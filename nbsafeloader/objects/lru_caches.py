"""Read and refill a `functools.lru_cache`, which has no interface for either.

The garbage collector lists what a cache holds: its type; the key, the result and a type for each
entry of a bounded cache, oldest first; its table; its function; and a mark that keys contain.
"""

from __future__ import annotations

import functools
import gc
from collections.abc import Iterable
from typing import Any

CACHED: type[Any] = type(functools.cache(len))
_MARK = next(each for each in gc.get_referents(functools.cache(len)) if type(each) is object)


class Keywords:
    """In a key, what comes before the keyword arguments. functools' own mark is one process's."""


def entries(cached: Any) -> list[tuple[Any, Any]]:
    """Each key with its result, least recently used first. `refill` takes them in any process."""
    *links, table = _held_by(cached)
    pairs = zip(links[::3], links[1::3], strict=True) if links else table.copy().items()
    return [(_portable(key), result) for key, result in pairs]


def arguments(key: Any, typed: bool = False) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The call that one of the keys of `entries` stands for."""
    if type(key) is not tuple:
        return (key,), {}
    # A typed cache ends its keys with the type of each argument.
    at = next((index for index, each in enumerate(key) if each is Keywords), None)
    if at is None:
        return (key[: len(key) // 2] if typed else key), {}
    count = (len(key) - 2 * at - 1) // 3 if typed else len(key)
    named = key[at + 1 :][: 2 * count]
    return key[:at], dict(zip(named[::2], named[1::2], strict=True))


def refill(cached: Any, entries: Iterable[tuple[Any, Any]]) -> None:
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
        args, kwargs = arguments(key, typed)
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


def _portable(key: Any) -> Any:
    if type(key) is tuple and any(each is _MARK for each in key):
        return tuple(Keywords if each is _MARK else each for each in key)
    return key
