"""Describe the process that will read a pickle, which decides what may be shared or replaced.

These classes are for processes that are starting. `payload/messages.py` adds those for processes
that are already running. All are used in the sender.
"""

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
    """The rules for one pickle, and the state that builds up as it is written.

    The pickler and every reducer are given it. One thread uses it, for one pickle. Each kind of
    receiver is a subclass, and the defaults suit a process that is starting on this machine.
    """

    protocol = 5
    is_starting = True  # the receiver can inherit descriptors, and join shared memory
    is_remote = False  # the receiver may be on another machine
    copies_tensors = False  # tensors are copied even if they are in shared memory
    accepts_placeholders = True  # if False, a value that cannot be sent raises in the sender
    includes_fixes = True  # the suggested fix for each placeholder is sent with the pickle
    accepts_handles = True  # our reducers for files, locks and the like are used

    def __init__(
        self,
        passed_tensors: frozenset[int] = frozenset(),
        binding_versions: BindingVersions | None = None,
    ) -> None:
        """`passed_tensors` are the ids of the tensors among the arguments of the process.

        `binding_versions` are needed if later messages may bring the same globals again.
        """
        self.passed_tensors, self.binding_versions = passed_tensors, binding_versions
        self.handles = OutgoingHandles() if self.is_starting else None
        # What is being sent, by the names that errors show, such as "dataset".
        self.roots: dict[str, Any] = {}
        # Each value that a placeholder has replaced, and why.
        self.problems: list[tuple[Any, SendProblem]] = []
        self.pending_lru_caches: list[Any] = []  # their entries are yet to be written
        self.scratch: dict[Any, Any] = {}  # reducers keep their own state for this pickle here

        # Set by `nbsafeloader.libraries`. First, the ids of library objects that must go by value,
        # because their name leads to another object in the receiver.
        self.by_value: set[int] = set()
        # Then a reducer that refers to the receiver's own instance, and the types to try it on.
        self.reduce_library_object: Any = None
        self.library_type_ids: Container[int] = ()

        # The pickler's caches, which messages share from one pickle to the next.
        self.handlers: dict[type, Any] = {}  # how each type is pickled
        self.by_name: dict[int, Any] = {}  # definitions that are known to go by name, by id

    def fresh_copy(self) -> Destination:
        """Return an unused destination with the same rules and roots, for another attempt."""
        fresh = type(self)(self.passed_tensors, self.binding_versions)
        fresh.roots = self.roots
        return fresh

    @functools.cached_property
    def definitions(self) -> DefinitionWriter:
        return DefinitionWriter(self.problems, self.binding_versions)

    @property
    def is_sending_globals(self) -> bool:
        """Whether the pickler is inside a definition or a global, which an import would make."""
        return self.definitions.is_inside_global

    def reduce_definition(self, definition: Any) -> Reduced:
        """Reduce a function or class that the receiver could not import."""
        job = job_state.current()
        if isinstance(definition, type):
            is_only_here = job.is_spawned and job.definitions.is_made_here(definition)
            return self.definitions.reduce_class(definition, is_only_here)
        return self.definitions.reduce_function(definition, job.definitions.token_of(definition))

    def reduce_module(self, module: ModuleType) -> Reduced:
        return self.definitions.reduce_module(module)

    def replacement_reducer(self, reducer: Callable[..., Reduced]) -> Callable[..., Reduced] | None:
        """Return the only reducer to use where ours would be `reducer`, or None for the usual."""
        return None


class ToLoaderWorker(Destination):
    """A DataLoader's worker. torch seeds it, and it may not copy from a GPU."""

    includes_fixes = False  # the loader looks a fix up only once a placeholder has been used


class ToSpawnRank(Destination):
    """A rank of `torch.multiprocessing.spawn`, which shares the tensors among its arguments."""


class ToLaunchedRank(Destination):
    """A rank of `launch()`. It gets copies of tensors, so that every back end behaves alike."""

    copies_tensors = True


class ToRemoteRank(ToLaunchedRank):
    """A rank of `launch()` that may be on another machine."""

    is_starting, is_remote = False, True


class ToProcess(Destination):
    """A plain `Process`, which may be sent more code through a queue."""


class ToPoolWorker(ToProcess):
    """A pool's worker, whose later tasks may name any global."""
