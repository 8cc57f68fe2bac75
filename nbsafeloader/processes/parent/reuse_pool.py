"""A worker's set-up, which is its `worker_init_fn`, in a reused interpreter.

What that function did in C cannot be undone. So the interpreter serves only workers with the same
set-up, and a set-up that cannot run twice is tried again in a new interpreter.
"""

from __future__ import annotations

import weakref
from collections.abc import Hashable
from types import FunctionType
from typing import Any

from nbsafeloader.base.objects import object_graph, random_seeds
from nbsafeloader.base.system import system

_SEARCHED_PARTS = 50


def worker_init_key(worker_init_fn: Any) -> Hashable:
    """Equal for the same code with the same options, and None for one that leaves nothing behind.

    Numbers do not count, since a seed or an epoch changes what is set and not where.
    """
    if worker_init_fn is None or random_seeds.only_seeds_global_generators(worker_init_fn):
        return None
    key: set[Hashable] = {getattr(worker_init_fn, "__qualname__", None)}
    for part in object_graph.nearest_objects({"": worker_init_fn}, _SEARCHED_PARTS):
        if type(part) is FunctionType:
            key.add(part.__code__)
        for (_, name), held in object_graph.all_parts(part, _SEARCHED_PARTS):
            if type(held) in (str, bool):
                key.add((name if type(name) in object_graph.SCALAR_TYPES else None, held))
    return frozenset(key)


class SpareJob:
    """A pickled job with copies of its handles, for as long as its set-up may fail."""

    def __init__(self, pickled: bytes, handles: list[int], payloads: Any) -> None:
        self.pickled, self._payloads = pickled, payloads  # which keep its locks and files alive
        self.handles: list[int] = []
        weakref.finalize(self, _close, self.handles)
        self.handles += map(system.duplicate_handle, handles)


def _close(handles: list[int]) -> None:
    for handle in handles:
        system.close_handle(handle)
