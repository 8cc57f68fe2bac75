"""The child's side of a parcel: map it, take on the state in it, and load its value."""

from __future__ import annotations

import mmap
import os
import pickle
from dataclasses import dataclass, field
from typing import Any

from nbsafeloader.base import collector
from nbsafeloader.base.errors import NotShippableError
from nbsafeloader.base.this_process import this_process
from nbsafeloader.memory import handles
from nbsafeloader.memory.segments import Place
from nbsafeloader.shipping import bulk, contents, findings, received, rejections, standins
from nbsafeloader.shipping.appendix import Appendix
from nbsafeloader.shipping.code import file_imports, modules, plugins
from nbsafeloader.shipping.findings import Finding
from nbsafeloader.shipping.stand_in_notes import StandInNotes
from nbsafeloader.shipping.state import ambient, incoming


@dataclass
class Manifest:
    """What a child needs before it reads the pickle."""

    libraries: list[str]
    from_files: list[str]
    state: ambient.Early | None
    appendix: Appendix | None
    notes: StandInNotes | None = None
    deferred_plugins: list[str] = field(default_factory=list)
    own_memos: range = range(0)  # those that follow the bulk's
    graph_end: int = 0
    places: list[Place] = field(default_factory=list)  # of the buffers


@dataclass
class Ticket:
    """The child's side of a parcel: its file, and the handles that the pickle refers to."""

    fd: Any
    manifest_at: int
    bulk_fd: Any
    segment_fds: list[Any]
    shared_handles: list[Any]
    single_use: bytes
    own_handles: list[Any]

    def open(self, held: bulk.Loaded | None = None) -> Any:
        """`held` is this parcel's bulk, if the process that forked us has loaded it."""
        try:
            whole = memoryview(mmap.mmap(self.fd, 0, access=mmap.ACCESS_READ))
            manifest: Manifest = pickle.loads(whole[self.manifest_at :])
            graph, buffers = whole[: manifest.graph_end], self._map_buffers(manifest)
        finally:
            for fd in (self.fd, *self.segment_fds):
                os.close(fd)
        if held:
            os.close(self.bulk_fd)
            received.current().changes.callback(held.forget, manifest.own_memos)
        elif self.bulk_fd is not None:
            held = bulk.load(self.bulk_fd)
        with handles.delivering(self.own_handles):
            single_use = pickle.loads(self.single_use)
        until = received.current().changes if manifest.appendix else None
        with handles.delivering(self.shared_handles, single_use, until):
            return unpack(manifest, graph, buffers, held)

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


def unpack(
    manifest: Manifest, graph: Any, buffers: list[Any], held: bulk.Loaded | None = None
) -> Any:
    job = received.current()
    large_plugins = [] if job.has_a_spare else manifest.deferred_plugins
    job.deferred_plugins += manifest.deferred_plugins if job.has_a_spare else []
    incoming.inheritance().imports.import_as_one([*manifest.libraries, *large_plugins])
    file_imports.import_all(manifest.from_files)
    if manifest.state:
        manifest.state.apply()
    loader = held or bulk.Loaded()
    loader.carry_on(graph, buffers)
    with contents.delivering(buffers), collector.paused():
        _, _, _, value, _, _ = loader.load()
        if manifest.appendix:
            manifest.appendix.offer(loader)
    job.kept.append(loader)  # as under fork, nothing that was inherited is freed during the job
    modules.import_libraries(manifest.libraries)  # one may have needed a patch of the parent's
    plugins.import_all(large_plugins, job.parent_pid or 0)
    if manifest.notes:
        manifest.notes.take()
    if job.failed:
        rejections.watch()
    return value


class LoadFailure(NotShippableError):
    def __init__(self, found: list[Finding]) -> None:
        super().__init__(found)
        self.found = found

    def __str__(self) -> str:
        return "\n".join(map(str, self.found))


def raise_load_failures() -> None:
    """A stand-in can wait until it is used. A half-built object cannot."""
    job = received.current()
    found = findings.find(job.roots, job.half_built, findings.a_part_of(job.roots))
    if this_process.settings.read("strict"):
        found += map(standins.finding_for, job.failed)
    job.half_built, job.failed = [], []
    if found:
        raise LoadFailure(found)
