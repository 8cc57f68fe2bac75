"""Who will read a pickle, and so what in it may be shared, replaced or refused."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container
from types import ModuleType
from typing import Any

from nbsafeloader.base.errors import Obstacle
from nbsafeloader.memory.handles import Handles
from nbsafeloader.objects.steps import Reduced
from nbsafeloader.shipping import received
from nbsafeloader.shipping.code.bindings import Stamps
from nbsafeloader.shipping.code.definitions import Definitions


class Destination:
    """The rules and the state of one packing. Every reducer is given it.

    One thread packs with it, once. Each kind of reader is a subclass, and these defaults are
    those of a process that is starting on this machine.
    """

    protocol = 5
    is_starting = True  # so it can be handed descriptors, and join shared memory
    is_remote = False
    copies_tensors = False  # even those in shared memory
    gets_stand_ins = True  # or else what cannot travel raises
    gets_fixes = True  # for its stand-ins, with the pickle
    gets_resources = True  # files, locks and the like

    def __init__(
        self, passed_tensors: frozenset[int] = frozenset(), stamps: Stamps | None = None
    ) -> None:
        """`passed_tensors` are the ids of arguments. A reader of later messages needs `stamps`."""
        self.passed_tensors, self.stamps = passed_tensors, stamps
        self.handles = Handles() if self.is_starting else None
        self.obstacles: list[tuple[Any, Obstacle]] = []  # each value that was replaced, and why
        self.by_value: set[int] = set()  # ids of those whose name leads elsewhere
        self.library_kinds: Container[int] = ()  # ids of the types that `reference_to` may know
        self.reference_to: Any = None  # reduces a library's own instance
        self.roots: dict[str, Any] = {}  # the arguments of a start, by name
        self.caches: list[Any] = []  # lru_caches whose entries are yet to be written
        self.scratch: dict[Any, Any] = {}  # for reducers
        self.handlers: dict[type, Any] = {}  # the pickler's choice for each type
        self.by_name: dict[int, Any] = {}  # definitions that need no decision, by id

    def anew(self) -> Destination:
        """For another attempt."""
        fresh = type(self)(self.passed_tensors, self.stamps)
        fresh.roots = self.roots
        return fresh

    @property
    def is_sending_globals(self) -> bool:
        """Whether the pickler is now inside something that an import would make."""
        return self.definitions.is_inside

    @functools.cached_property
    def definitions(self) -> Definitions:
        return Definitions(self.obstacles, self.stamps)

    def reduce_definition(self, definition: Any) -> Reduced:
        """A function or class that no import would find."""
        job = received.current()
        if isinstance(definition, type):
            is_only_here = job.is_spawned and job.definitions.is_made_here(definition)
            return self.definitions.reduce_class(definition, is_only_here)
        return self.definitions.reduce_function(definition, job.definitions.token_of(definition))

    def reduce_module(self, module: ModuleType) -> Reduced:
        return self.definitions.reduce_module(module)

    def in_place_of(self, reducer: Callable[..., Reduced]) -> Callable[..., Reduced] | None:
        """What this reader needs instead of a resource's usual reducer."""
        return None


class ToWorker(Destination):
    """A DataLoader's worker. torch seeds it, and it may not copy from a GPU."""

    gets_fixes = False  # its loader looks one up if a stand-in is used


class ToRank(Destination):
    """A rank of mp.spawn, which shares the tensors among its arguments."""


class ToLaunchedRank(Destination):
    """A rank of launch(), which works alike on every back end."""

    copies_tensors = True


class ToMachine(ToLaunchedRank):
    """A rank that may be on another machine."""

    is_starting, is_remote = False, True


class ToProcess(Destination):
    """A plain Process, which may be sent more code through a queue."""


class ToPool(ToProcess):
    """A pool's worker, whose later tasks may name any global."""
