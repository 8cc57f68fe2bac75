"""Definitions that no code names, for a pickle that the child may read. They may need any library.

They follow the payload's pickle as a second one with the same memo, so a child can leave them
unread until something looks for one in `__main__`.

The child's side of a payload: map it, take on the state in it, and load its value.
"""

from __future__ import annotations

import contextvars
import mmap
import os
import pickle
from dataclasses import dataclass, field
from typing import Any

from nbsafeloader.base import gc_control
from nbsafeloader.base.errors import NotShippableError
from nbsafeloader.base.objects import origins
from nbsafeloader.base.this_process import this_process
from nbsafeloader.libraries import patch_applier, state_capture
from nbsafeloader.memory import handles
from nbsafeloader.memory.loader_cache import BufferSpan
from nbsafeloader.payload import large_containers
from nbsafeloader.payload.fixes import PlaceholderInfo
from nbsafeloader.pickling import (
    array_memory,
    implicit_globals,
    job_state,
    modules,
    placeholders,
    placeholders_in_c,
    plugins,
    problem_paths,
)
from nbsafeloader.pickling import pickler as cache_entries
from nbsafeloader.pickling.destination import ToLoaderWorker, ToPoolWorker
from nbsafeloader.pickling.pickler import Pickler
from nbsafeloader.pickling.problem_paths import LocatedProblem
from nbsafeloader.pickling.unpickler import Unpickler


@dataclass(frozen=True)
class ExtraDefinitions:
    names: list[str]
    libraries: list[str]
    from_files: list[str]
    can_wait: bool  # a child whose own code unpickles may pass them on, unless it is a worker

    @classmethod
    def write(cls, pickler: Pickler) -> ExtraDefinitions | None:
        """What it needs stays out of the payload's own lists."""
        destination, definitions = pickler.destination, pickler.destination.definitions
        # Nobody knows yet what a pool's tasks will read. Most read no pickle, and must not suffer.
        is_precaution = isinstance(destination, ToPoolWorker) and not definitions.may_unpickle
        is_wanted = definitions.may_unpickle or is_precaution
        if not (is_wanted and (names := implicit_globals.unsent_definition_names(definitions))):
            return None
        definitions.weighs_by_pickling = is_precaution
        can_wait = is_precaution or isinstance(destination, ToLoaderWorker)
        before = definitions.libraries, definitions.incomplete_modules
        definitions.libraries, definitions.incomplete_modules = {}, {}
        steps = [
            implicit_globals.step_sending_globals(definitions, names),
            cache_entries.lru_cache_step(pickler),
        ]
        try:
            pickler.dumps(steps).release()
        except Exception:
            if is_precaution:  # what has been written of it is never read
                return None
            raise
        finally:
            libraries, incomplete = definitions.libraries, definitions.incomplete_modules
            definitions.libraries, definitions.incomplete_modules = before
        from_files = (
            [] if destination.is_remote else filter(modules.is_importable_unchanged, incomplete)
        )
        return cls(names, list(libraries), list(from_files), can_wait)

    def offer(self, loader: Unpickler) -> None:
        """While the payload's buffers and handles are being delivered."""
        if not self.can_wait:
            return self._load(loader)
        main, waiting = origins.main_globals(), [contextvars.copy_context()]

        def look_for(name: str) -> Any:
            with (definitions := job_state.current().definitions).lock:
                if name in self.names and waiting:
                    waiting.pop().run(self._load, loader)
                    definitions.mark_all_inherited()
            if name not in main:
                raise AttributeError(f"module '__main__' has no attribute {name!r}")
            return main[name]

        main["__getattr__"] = look_for
        return None

    def _load(self, loader: Unpickler) -> None:
        modules.import_libraries(self.libraries)
        modules.import_from_files(self.from_files)
        loader.load()


@dataclass
class Manifest:
    """What a child needs before it reads the pickle."""

    libraries: list[str]
    from_files: list[str]
    state: state_capture.EarlyState | None
    appendix: ExtraDefinitions | None
    notes: PlaceholderInfo | None = None
    deferred_plugins: list[str] = field(default_factory=list)
    own_memos: range = range(0)  # those that follow the bulk's
    graph_end: int = 0
    places: list[BufferSpan] = field(default_factory=list)  # of the buffers


@dataclass
class PayloadHandles:
    """The child's side of a payload: its file, and the handles that the pickle refers to."""

    fd: Any
    manifest_at: int
    bulk_fd: Any
    segment_fds: list[Any]
    shared_handles: list[Any]
    single_use: bytes
    own_handles: list[Any]

    def load(self, held: large_containers.PayloadUnpickler | None = None) -> Any:
        """`held` is this payload's bulk, if the process that forked us has loaded it."""
        try:
            whole = memoryview(mmap.mmap(self.fd, 0, access=mmap.ACCESS_READ))
            manifest: Manifest = pickle.loads(whole[self.manifest_at :])
            graph, buffers = whole[: manifest.graph_end], self._map_buffers(manifest)
        finally:
            for fd in (self.fd, *self.segment_fds):
                os.close(fd)
        if held:
            os.close(self.bulk_fd)
            job_state.current().rollback.callback(held.forget, manifest.own_memos)
        elif self.bulk_fd is not None:
            held = large_containers.load(self.bulk_fd)
        with handles.receiving(self.own_handles):
            single_use = pickle.loads(self.single_use)
        until = job_state.current().rollback if manifest.appendix else None
        with handles.receiving(self.shared_handles, single_use, until):
            return load_payload(manifest, graph, buffers, held)

    def _map_buffers(self, manifest: Manifest) -> list[memoryview]:
        # Windows counts such a view against its commit limit, so it leaves the pickle out.
        first = manifest.graph_end - manifest.graph_end % mmap.ALLOCATIONGRANULARITY
        length = self.manifest_at - first
        own = memoryview(mmap.mmap(self.fd, length, access=mmap.ACCESS_COPY, offset=first))
        kept = [memoryview(mmap.mmap(fd, 0, access=mmap.ACCESS_COPY)) for fd in self.segment_fds]
        return [
            own[start - first : end - first] if segment is None else kept[segment][start:end]
            for segment, start, end in manifest.places
        ]


def load_payload(
    manifest: Manifest,
    graph: Any,
    buffers: list[Any],
    held: large_containers.PayloadUnpickler | None = None,
) -> Any:
    job = job_state.current()
    large_plugins = [] if job.can_restart else manifest.deferred_plugins
    job.deferred_plugins += manifest.deferred_plugins if job.can_restart else []
    patch_applier.pending_patches().imports.import_as_one([*manifest.libraries, *large_plugins])
    modules.import_from_files(manifest.from_files)
    if manifest.state:
        manifest.state.apply()
    loader = held or large_containers.PayloadUnpickler()
    loader.set_input(graph, buffers)
    with array_memory.delivering(buffers), gc_control.paused():
        _, _, _, value, _, _ = loader.load()
        if manifest.appendix:
            manifest.appendix.offer(loader)
    job.kept_alive.append(
        loader
    )  # as under fork, nothing that was inherited is freed during the job
    modules.import_libraries(manifest.libraries)  # one may have needed a patch of the parent's
    plugins.import_plugins(large_plugins, job.parent_pid or 0)
    if manifest.notes:
        manifest.notes.take()
    if job.load_failures:
        placeholders_in_c.start_watching()
    return value


class LoadFailure(NotShippableError):
    def __init__(self, found: list[LocatedProblem]) -> None:
        super().__init__(found)
        self.found = found

    def __str__(self) -> str:
        return "\n".join(map(str, self.found))


def raise_load_failures() -> None:
    """A stand-in can wait until it is used. A half-built object cannot."""
    job = job_state.current()
    found = problem_paths.locate_problems(
        job.roots, job.half_built, problem_paths.fallback_path(job.roots)
    )
    if this_process.settings.read("strict"):
        found += map(placeholders.locate_problem, job.load_failures)
    job.half_built, job.load_failures = [], []
    if found:
        raise LoadFailure(found)
