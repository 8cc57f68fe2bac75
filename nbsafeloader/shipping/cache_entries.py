"""The entries of the `lru_cache`s in a pickle. They come last, when their keys can be hashed.

A cache that is huge, or that holds something which cannot be sent, arrives empty. Its function
then runs again in the child, as it does under stock spawn.
"""

from __future__ import annotations

from typing import Any

from nbsafeloader.objects import lru_caches, paths, sizes
from nbsafeloader.objects.steps import Call, Later
from nbsafeloader.shipping import raw_handles, received
from nbsafeloader.shipping.destination import Destination
from nbsafeloader.shipping.pickler import Pickler
from nbsafeloader.shipping.standins import StandIn

_HUGE_BYTES = 64_000_000

Entries = list[tuple[Any, Any]]


def step(pickler: Pickler) -> Later:
    """The last step of a pickle. An entry may bring another cache, which waits for a next round."""
    destination = pickler.destination

    def next_round() -> list[Any] | None:
        waiting, destination.caches = destination.caches, []
        steps = [
            _refilling(cached, entries, destination)
            for cached in waiting
            if (entries := lru_caches.entries(cached))
            and not (_is_huge(entries, pickler) or raw_handles.are_results(cached, entries))
        ]
        return [destination.definitions.as_globals(steps), step(pickler)] if steps else None

    return Later(next_round)


def _refilling(cached: Any, entries: Entries, destination: Destination) -> Call:
    obstacles, before = destination.obstacles, 0

    def begin() -> Entries:
        nonlocal before
        before = len(obstacles)
        return entries

    def were_all_sent() -> bool:
        is_whole = len(obstacles) == before
        del obstacles[before:]  # nothing but this cache holds them
        return is_whole

    return Call(_refill, cached, Call(_count_failures), Later(begin), Later(were_all_sent))


def _is_huge(entries: Entries, pickler: Pickler) -> bool:
    """A cached method's keys hold instances: the one that is sent anyway, and any earlier ones."""
    room = _HUGE_BYTES - sizes.estimate([result for _, result in entries])
    parts = (part for key, _ in entries if type(key) is tuple for part in key)
    held = {id(part): part for part in parts if type(part) not in paths.ATOMS}
    if sizes.estimate(list(held.values())) <= room:
        return False
    return sizes.estimate([held[key] for key in held.keys() - pickler.written_ids()]) > room


def _count_failures() -> int:
    return len(received.current().failed)


def _refill(cached: Any, failures_before: int, entries: Entries, were_all_sent: bool) -> None:
    failed = received.current().failed
    is_whole = were_all_sent and len(failed) == failures_before
    del failed[failures_before:]
    if is_whole and all(type(result) is not StandIn for _, result in entries):
        try:
            lru_caches.refill(cached, entries)
        except Exception:  # a key could not be hashed here
            cached.cache_clear()
