"""Definitions for a process that is already running.

The sender cannot know what the receiver has. So a definition goes as its token, beside a
*supply*: a separate pickle of the definition and its globals, made once and read only by a
receiver that has not seen it. A large supply waits in a temp file. Each message that names the
file is signed for as it is read, and the file stays until all have been.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import hashlib
import io
import os
import pickle
import threading
import uuid
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any

from nbsafeloader.base import temp
from nbsafeloader.base.errors import NotShippableError
from nbsafeloader.base.objects import origins
from nbsafeloader.base.pickle_steps import CallOnLoad, LazyValue
from nbsafeloader.base.this_process import BACKENDS
from nbsafeloader.payload.fixes import PlaceholderInfo
from nbsafeloader.pickling import array_memory, implicit_globals, job_state, modules
from nbsafeloader.pickling import pickler as cache_entries
from nbsafeloader.pickling.destination import Destination
from nbsafeloader.pickling.global_bindings import BindingVersions
from nbsafeloader.pickling.job_state import BindingVersion
from nbsafeloader.pickling.pickler import Pickler
from nbsafeloader.pickling.unpickler import Unpickler
from nbsafeloader.reducers import per_worker

_SPILL_BYTES = 256_000
_MOST_KEPT = 256


@dataclass(frozen=True)
class PickledDefinition:
    """A supply, as a message carries it."""

    sender: int
    digest: bytes
    data: bytes | str  # or the path of its file
    libraries: list[str]
    from_files: list[str]

    def load(self) -> Any:
        job = job_state.current()
        with job.definitions.lock:
            if self.digest not in job.definition_payloads:
                modules.import_libraries(self.libraries)
                modules.import_from_files(self.from_files)
                notes, graph, *buffers = pickle.loads(self._read())
                with array_memory.delivering(buffers):
                    content = Unpickler(io.BytesIO(graph)).load()[0]
                if notes:
                    notes.take()
                _drop_earlier_versions(job.definition_payloads, content)
                job.definition_payloads[self.digest] = content
            return job.definition_payloads[self.digest]

    @contextlib.contextmanager
    def signed_for(self) -> Iterator[None]:
        """Around each use, whether or not it loads."""
        try:
            yield
        finally:
            if isinstance(self.data, str):
                with contextlib.suppress(OSError):  # then the file only stays longer
                    receipts = os.open(_receipts_of(self.data), os.O_WRONLY | os.O_APPEND)
                    with open(receipts, "wb") as file:
                        file.write(b".")

    def _read(self) -> bytes:
        try:
            return Path(self.data).read_bytes() if isinstance(self.data, str) else self.data
        except FileNotFoundError:
            raise NotShippableError(
                f"The global variables that a task needs were in the temporary file {self.data!s}, "
                "which is gone. Submit the task again."
            ) from None


class _ToSupplyReader(Destination):
    is_starting = False


@dataclass(eq=False)
class DefinitionPayload:
    """One definition with its globals, as they were when it was pickled."""

    key_object: weakref.ref[Any]  # its end drops the supply, before its id is used again
    stamps: list[tuple[dict[str, Any], str, BindingVersion]]
    source: PickledDefinition
    spill: _Spill | None = None

    @functools.cached_property
    def step(self) -> CallOnLoad:
        """A plain call is the quickest to pickle."""
        return CallOnLoad(PickledDefinition, *vars(self.source).values())


class _Spill:
    """A supply's file, and how many messages name it."""

    def __init__(self, path: Path, data: bytes, supply: DefinitionPayload) -> None:
        self.path, self._supply = path, weakref.ref(supply)
        self.sent: collections.Counter[threading.Thread] = collections.Counter()
        self._queue_threads: set[threading.Thread] = set()
        temp.write_atomically(path, data)

    def count_message(self) -> None:
        thread = threading.current_thread()
        self.sent[thread] += 1
        if origins.is_in_packages(
            getattr(getattr(thread, "_target", None), "__module__", ""), BACKENDS
        ):
            self._queue_threads.add(thread)

    def is_needed(self, has_readers: bool) -> bool:
        if self._supply() is not None:
            return True
        # A pool's or a queue's own thread ends when that is closed, with whatever it still holds.
        closed = {each for each in self._queue_threads if not each.is_alive()}
        if not has_readers and closed == self.sent.keys():
            return False
        receipts = _receipts_of(self.path)
        return receipts.exists() and receipts.stat().st_size < self.sent.total()

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)
        _receipts_of(self.path).unlink(missing_ok=True)


class DefinitionPayloadCache:
    """What a process has prepared for messages. The Supervisor owns it.

    Any thread may call it, with no lock: a supply that a sender holds keeps its file.
    """

    def __init__(self, folder: temp.TempFolder) -> None:
        self.stamps = BindingVersions()
        self._folder = folder
        self._kept: dict[tuple[int, bool], DefinitionPayload] = {}
        self._spills: set[_Spill] = set()

    def current(self, key_object: Any, content: Any, homeward: bool) -> DefinitionPayload:
        """`homeward`: large globals stay, as the reader has them."""
        key = id(key_object), homeward
        supply = self._kept.get(key)
        if supply is None or not self._is_current(supply):
            if len(self._kept) > _MOST_KEPT:
                self._kept.clear()
            supply = self._kept[key] = self._make(key_object, content, homeward)
            self._remove_spills(has_readers=True)
        return supply

    def invalidate(self) -> None:
        """A new child must see the globals as they are now, changes in place included."""
        self._kept.clear()

    def release_unused(self, has_readers: bool) -> None:
        """Let go of all that no running child, and no waiting message, can need."""
        job_state.current().cached_handlers.clear()  # they hold classes
        if has_readers:
            self.stamps.drop_rebound()
        else:
            self.invalidate()
            self.stamps.drop_all()
        self._remove_spills(has_readers)

    def _is_current(self, supply: DefinitionPayload) -> bool:
        if supply.spill and not supply.spill.path.exists():
            return False
        return all(
            name in namespace and self.stamps.version_of(namespace, name) == stamp
            for namespace, name, stamp in supply.stamps
        )

    def _make(self, key_object: Any, content: Any, homeward: bool) -> DefinitionPayload:
        origins.refresh()
        per_worker.report_lost_set_up()
        pickler, claims = self._pickled(content, homeward)
        destination, graph = pickler.destination, pickler.file.getvalue()
        definitions, stayed = destination.definitions, destination.problems
        notes = PlaceholderInfo.on({"": content}, stayed, destination) if stayed else None
        data = pickle.dumps([notes, graph, *claims.collect_buffers()], destination.protocol)
        pickler.clear_memo()
        digest = hashlib.blake2b(data, digest_size=16).digest()
        from_files = list(filter(modules.is_importable_unchanged, definitions.incomplete_modules))
        source = PickledDefinition(
            os.getpid(), digest, data, list(definitions.libraries), from_files
        )
        stamps = [
            (space.namespace, name, self.stamps.version_of(space.namespace, name))
            for space in definitions.namespaces.values()
            for name in space.sent
            if name in space.namespace
        ]
        kept, key = self._kept, (id(key_object), homeward)
        supply = DefinitionPayload(
            weakref.ref(key_object, lambda _: kept.pop(key, None)), stamps, source
        )
        if len(data) > _SPILL_BYTES and not homeward:  # or every task would carry it
            with contextlib.suppress(OSError):  # with no room for a file, every task does
                spill = _Spill(self._folder.path() / f"{uuid.uuid4().hex}.supply", data, supply)
                self._spills.add(spill)
                _receipts_of(spill.path).touch()
                supply.spill, supply.source = spill, replace(source, data=str(spill.path))
        return supply

    def _pickled(
        self, content: Any, homeward: bool, keeps_sets_and_nans: bool = False
    ) -> tuple[Pickler, array_memory.MemoryClaims]:
        destination = _ToSupplyReader(stamps=self.stamps)
        definitions, pickler = destination.definitions, Pickler(destination)
        definitions.small_values_only = homeward
        if keeps_sets_and_nans:
            pickler.preserve_sets_and_nans()

        def implicit() -> list[Any]:
            wanted = definitions.looks_up_by_name
            return (
                implicit_globals.pickle_steps(definitions, {}, takes_tasks=False) if wanted else []
            )

        claims = array_memory.MemoryClaims(destination)
        pickler.dumps(
            [content, LazyValue(implicit), cache_entries.lru_cache_step(pickler)]
        ).release()
        if pickler.has_altered_sets_or_nans():
            pickler.clear_memo()
            return self._pickled(content, homeward, keeps_sets_and_nans=True)
        return pickler, claims

    def _remove_spills(self, has_readers: bool) -> None:
        for spill in list(self._spills):
            with contextlib.suppress(OSError):  # Windows, while a reader has it open
                if not spill.is_needed(has_readers):
                    spill.remove()
                    self._spills.discard(spill)


def _drop_earlier_versions(loaded: dict[bytes, Any], new: Any) -> None:
    """Its cell has run again. A message that still needs an earlier one brings it back."""
    if (name := _full_name(new)) and origins.is_found_by_name(new):
        for digest, old in list(loaded.items()):
            if old is not new and _full_name(old) == name:
                del loaded[digest]


def _full_name(content: Any) -> tuple[str, str] | None:
    return None if isinstance(content, ModuleType) else (content.__module__, content.__qualname__)


def _receipts_of(path: Path | str) -> Path:
    """A byte for each message that has been read."""
    return Path(f"{path}.read")
