"""Who will read a pickle, and so what in it may be shared, replaced or refused."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container
from types import ModuleType
from typing import Any

from nbsafeloader.base.errors import SendProblem
from nbsafeloader.base.pickle_steps import Reduced
from nbsafeloader.memory.handles import OutgoingHandles
from nbsafeloader.pickling import job_state
from nbsafeloader.pickling.definition_writer import DefinitionWriter
from nbsafeloader.pickling.global_bindings import BindingVersions


class Destination:
    """The rules and the state of one packing. Every reducer is given it.

    One thread packs with it, once. Each kind of reader is a subclass, and these defaults are
    those of a process that is starting on this machine.
    """

    protocol = 5
    is_starting = True  # so it can be handed descriptors, and join shared memory
    is_remote = False
    copies_tensors = False  # even those in shared memory
    accepts_placeholders = True  # or else what cannot travel raises
    includes_fixes = True  # for its stand-ins, with the pickle
    accepts_handles = True  # files, locks and the like

    def __init__(
        self, passed_tensors: frozenset[int] = frozenset(), stamps: BindingVersions | None = None
    ) -> None:
        """`passed_tensors` are the ids of arguments. A reader of later messages needs `stamps`."""
        self.passed_tensors, self.binding_versions = passed_tensors, stamps
        self.handles = OutgoingHandles() if self.is_starting else None
        self.problems: list[tuple[Any, SendProblem]] = []  # each value that was replaced, and why
        self.by_value: set[int] = set()  # ids of those whose name leads elsewhere
        self.library_type_ids: Container[int] = ()  # ids of the types that `reference_to` may know
        self.reduce_library_object: Any = None  # reduces a library's own instance
        self.roots: dict[str, Any] = {}  # the arguments of a start, by name
        self.pending_lru_caches: list[Any] = []  # lru_caches whose entries are yet to be written
        self.scratch: dict[Any, Any] = {}  # for reducers
        self.handlers: dict[type, Any] = {}  # the pickler's choice for each type
        self.by_name: dict[int, Any] = {}  # definitions that need no decision, by id

    def fresh_copy(self) -> Destination:
        """For another attempt."""
        fresh = type(self)(self.passed_tensors, self.binding_versions)
        fresh.roots = self.roots
        return fresh

    @property
    def is_sending_globals(self) -> bool:
        """Whether the pickler is now inside something that an import would make."""
        return self.definitions.is_inside

    @functools.cached_property
    def definitions(self) -> DefinitionWriter:
        return DefinitionWriter(self.problems, self.binding_versions)

    def reduce_definition(self, definition: Any) -> Reduced:
        """A function or class that no import would find."""
        job = job_state.current()
        if isinstance(definition, type):
            is_only_here = job.is_spawned and job.definitions.is_made_here(definition)
            return self.definitions.reduce_class(definition, is_only_here)
        return self.definitions.reduce_function(definition, job.definitions.token_of(definition))

    def reduce_module(self, module: ModuleType) -> Reduced:
        return self.definitions.reduce_module(module)

    def replacement_reducer(self, reducer: Callable[..., Reduced]) -> Callable[..., Reduced] | None:
        """What this reader needs instead of a resource's usual reducer."""
        return None


class ToLoaderWorker(Destination):
    """A DataLoader's worker. torch seeds it, and it may not copy from a GPU."""

    includes_fixes = False  # its loader looks one up if a stand-in is used


class ToSpawnRank(Destination):
    """A rank of mp.spawn, which shares the tensors among its arguments."""


class ToLaunchedRank(Destination):
    """A rank of launch(), which works alike on every back end."""

    copies_tensors = True


class ToRemoteRank(ToLaunchedRank):
    """A rank that may be on another machine."""

    is_starting, is_remote = False, True


class ToProcess(Destination):
    """A plain Process, which may be sent more code through a queue."""


class ToPoolWorker(ToProcess):
    """A pool's worker, whose later tasks may name any global."""
