"""Load a payload in a child: map its file, import and patch libraries, and unpickle the value.

The parent fills in the dataclasses here, and their methods run in the child.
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
from nbsafeloader.payload.large_containers import PayloadUnpickler
from nbsafeloader.pickling import (
    array_memory,
    job_state,
    modules,
    placeholders,
    placeholders_in_c,
    plugins,
    problem_paths,
)
from nbsafeloader.pickling.problem_paths import LocatedProblem


@dataclass
class PayloadHandles:
    """The files of a payload, and the OS handles that its pickle refers to, for one child.

    In the parent, each descriptor or handle is a `CallOnLoad`. The child gets its own number.
    """

    fd: Any
    manifest_at: int
    containers_fd: Any  # or None, if the payload has no large containers
    segment_fds: list[Any]  # the segments of a loader's cache, which hold buffers
    pickle_handles: list[Any]
    single_use: bytes  # a pickle of the values that must be reduced anew for each child
    single_use_handles: list[Any]

    def load(self, preloaded: PayloadUnpickler | None = None) -> Any:
        """Return the payload's value, and close its files.

        `preloaded` is the unpickler that has read this payload's large containers already, here or
        in the process that forked this one.
        """
        try:
            whole = memoryview(mmap.mmap(self.fd, 0, access=mmap.ACCESS_READ))
            manifest: Manifest = pickle.loads(whole[self.manifest_at :])
            graph, buffers = whole[: manifest.graph_end], self._map_buffers(manifest)
        finally:
            for fd in (self.fd, *self.segment_fds):
                os.close(fd)
        unpickler, end_of_job = preloaded, job_state.current().rollback
        if preloaded:
            os.close(self.containers_fd)
            end_of_job.callback(preloaded.forget, manifest.job_memos)
        elif self.containers_fd is not None:
            unpickler = large_containers.load(self.containers_fd)
        with handles.receiving(self.single_use_handles):
            single_use = pickle.loads(self.single_use)
        # Extra definitions may be loaded at any time during the job, and may need handles too.
        until = end_of_job if manifest.extra_definitions else None
        with handles.receiving(self.pickle_handles, single_use, until):
            return load_payload(manifest, graph, buffers, unpickler)

    def _map_buffers(self, manifest: Manifest) -> list[memoryview]:
        # Windows counts a copy-on-write view against its commit limit, so leave the pickle out.
        first = manifest.graph_end - manifest.graph_end % mmap.ALLOCATIONGRANULARITY
        length = self.manifest_at - first
        own = memoryview(mmap.mmap(self.fd, length, access=mmap.ACCESS_COPY, offset=first))
        cached = [memoryview(mmap.mmap(fd, 0, access=mmap.ACCESS_COPY)) for fd in self.segment_fds]
        return [
            own[start - first : end - first] if segment is None else cached[segment][start:end]
            for segment, start, end in manifest.buffer_spans
        ]


@dataclass
class Manifest:
    """What a child needs to know before it reads a payload's main pickle."""

    libraries: list[str]  # to import first
    from_files: list[str]  # the user's modules that could not be pickled whole
    deferred_plugins: list[str]  # large libraries that a cell may have imported for their effect
    early_state: state_capture.EarlyState | None  # only in a child's first payload
    extra_definitions: ExtraDefinitions | None
    job_memos: range  # the entries of the unpickler's memo that follow the large containers'
    placeholder_info: PlaceholderInfo | None = None
    # These two are set as the file is written.
    graph_end: int = 0
    buffer_spans: list[BufferSpan] = field(default_factory=list)


def load_payload(
    manifest: Manifest, graph: Any, buffers: list[Any], unpickler: PayloadUnpickler | None = None
) -> Any:
    """Import and patch what `manifest` lists, then unpickle `graph` and return its value.

    If the payload has large containers, `unpickler` is the one that has read them.
    """
    job = job_state.current()
    if job.can_restart:  # so it tries without the large plugins first
        job.deferred_plugins += manifest.deferred_plugins
    large_plugins = [] if job.can_restart else manifest.deferred_plugins
    patch_applier.pending_patches().imports.import_as_one([*manifest.libraries, *large_plugins])
    modules.import_from_files(manifest.from_files)
    if manifest.early_state:
        manifest.early_state.apply()
    unpickler = unpickler or PayloadUnpickler()
    unpickler.set_input(graph, buffers)
    with array_memory.delivering(buffers), gc_control.paused():
        _, _, _, value, _, _ = unpickler.load()  # the others are loaded for their effects
        if manifest.extra_definitions:
            manifest.extra_definitions.install(unpickler)
    # As under fork, nothing that the child has inherited is freed during the job.
    job.kept_alive.append(unpickler)
    # Once more, since a library's import may have failed for want of a patch of the parent's.
    modules.import_libraries(manifest.libraries)
    plugins.import_plugins(large_plugins, job.parent_pid or 0)
    if manifest.placeholder_info:
        manifest.placeholder_info.apply()
    if job.load_failures:
        placeholders_in_c.start_watching()
    return value


@dataclass(frozen=True)
class ExtraDefinitions:
    """The notebook's functions and classes that no sent code names, but that a pickle file might.

    They follow the main pickle as a second one with the same memo. They may need any library, so a
    child can leave them unread until something looks for one in `__main__`.
    """

    names: list[str]
    libraries: list[str]
    from_files: list[str]
    is_lazy: bool

    def install(self, unpickler: PayloadUnpickler) -> None:
        """Load the definitions, or give `__main__` a `__getattr__` that loads them on demand.

        Call this while the payload's buffers and handles are being delivered. They are found
        through context variables, so a later load runs in a copy of the present context.
        """
        if not self.is_lazy:
            self._load(unpickler)
            return
        main, unused_context = origins.main_globals(), [contextvars.copy_context()]

        def load_on_demand(name: str) -> Any:
            with (definitions := job_state.current().definitions).lock:
                if name in self.names and unused_context:
                    unused_context.pop().run(self._load, unpickler)
                    definitions.mark_all_inherited()
            if name not in main:
                raise AttributeError(f"module '__main__' has no attribute {name!r}")
            return main[name]

        main["__getattr__"] = load_on_demand

    def _load(self, unpickler: PayloadUnpickler) -> None:
        modules.import_libraries(self.libraries)
        modules.import_from_files(self.from_files)
        unpickler.load()


class LoadFailure(NotShippableError):
    """Objects of a payload could not be rebuilt in the child."""

    def __init__(self, found: list[LocatedProblem]) -> None:
        super().__init__(found)
        self.found = found

    def __str__(self) -> str:
        return "\n".join(map(str, self.found))


def raise_load_failures() -> None:
    """Raise LoadFailure if loading has left an object half built.

    An object that became a placeholder instead raises only when it is used, except under `strict`.
    """
    job = job_state.current()
    found = problem_paths.locate_problems(job.roots, job.half_built)
    if this_process.settings.read("strict"):
        found += map(placeholders.locate_problem, job.load_failures)
    job.half_built, job.load_failures = [], []
    if found:
        raise LoadFailure(found)
