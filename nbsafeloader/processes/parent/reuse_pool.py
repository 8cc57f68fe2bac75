"""The parent's side of `warm="reuse"`, in which an interpreter runs one worker after another.

What a `worker_init_fn` did in C cannot be undone. So an interpreter serves only workers whose
function has the same *init key*. The interpreter's side is `child.reuse`.
"""

from __future__ import annotations

import time
from collections.abc import Hashable
from types import FunctionType
from typing import Any

from nbsafeloader.base.objects import object_graph, random_seeds
from nbsafeloader.libraries.library_modules import first_stale_file
from nbsafeloader.libraries.process_state import first_changed_variable, without_library_variables
from nbsafeloader.memory.loader_cache import Segment
from nbsafeloader.processes import protocol
from nbsafeloader.processes.parent.warm_pool import (
    ENDED_BADLY,
    SHORT_OF_MEMORY,
    WarmInterpreter,
    WarmPool,
)

_SEARCHED_PARTS = 50
_MOST_INIT_KEYS = 3  # a training, a validation and a test loader
_OTHER_INIT_FN = "the earlier workers ran another worker_init_fn"
CANNOT_RUN_TWICE = "worker_init_fn or an on_child_start function cannot run twice in one process"


class ReusePool(WarmPool):
    """Interpreters for DataLoader workers, each of which comes back to `idle` after its job.

    It keeps interpreters for the last three init keys.
    """

    mode = "reuse"

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        self._recent_keys: list[Hashable] = []  # the latest first

    def usable(self) -> list[WarmInterpreter]:
        """Return the idle interpreters that have run the next init key, then the unused ones."""
        usable = (each for each in list(self.idle) if each.init_key in (self.init_key, None))
        return sorted(usable, key=lambda each: each.init_key is None)

    def expect(self, count: int, containers: Segment | None) -> None:
        """Have the next `count` interpreters unpickle `containers`, and the others drop theirs."""
        next_ones = self.usable()[:count]
        for waiting in list(self.idle):
            waiting.load_containers(containers if waiting in next_ones else None)

    def take(self, count: int, containers: Segment | None) -> WarmInterpreter | None:
        self._recent_keys = [*dict.fromkeys([self.init_key, *self._recent_keys])][:_MOST_INIT_KEYS]
        if len(self.usable()) < min(count, len(self.idle)):
            self.next_cold_reason = _OTHER_INIT_FN
        kept = None, *self._recent_keys
        self._dismiss(each for each in list(self.idle) if each.init_key not in kept)
        environment = without_library_variables(self.state.environment)
        while (usable := self.usable()) and (why := _why_stale(usable[0], environment)):
            self.next_cold_reason = why
            self._dismiss(each for each in usable if each.last_job == usable[0].last_job)
        if chosen := super().take(count, containers):
            chosen.init_key, chosen.environment = self.init_key, environment
            chosen.load_containers(containers)
        self.expect(count - 1, containers)
        return chosen

    def take_back(
        self, used: WarmInterpreter, ended: protocol.JobEnded, was_signalled: bool
    ) -> None:
        self.last_used, used.is_reused, used.last_job = time.monotonic(), True, ended
        self.idle_bytes = ended.idle_bytes or self.idle_bytes
        if used.init_key in self.single_use_keys:
            self.next_cold_reason = CANNOT_RUN_TWICE
            used.dismiss()
        elif ended.idle_bytes and not (was_signalled or self.is_closed) and self._has_room():
            self.idle.appendleft(used)
        else:
            otherwise = ENDED_BADLY if was_signalled else SHORT_OF_MEMORY
            self.next_cold_reason = ended.why_retired or otherwise
            used.dismiss()

    def cancel_start(self) -> None:
        self.expect(0, None)


def worker_init_key(worker_init_fn: Any) -> Hashable:
    """Return a key that is equal for two functions with the same code, texts and booleans.

    Numbers do not count, since a seed or an epoch changes what is set and not where. The key is
    None for a function that leaves nothing behind.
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


def _why_stale(idle: WarmInterpreter, environment: dict[str, str]) -> str | None:
    """Say why a package that only workers import is outdated in `idle`, or return None.

    Under fork, each worker would import such a package anew, and that may read any variable.
    """
    variable = first_changed_variable(idle.environment, environment)
    if variable and idle.last_job.worker_only_packages:
        package = min(idle.last_job.worker_only_packages)
        return f"the environment variable {variable} has changed, and only workers import {package}"
    file = first_stale_file(idle.last_job.files)
    return file and f"{file} has changed on disk"
