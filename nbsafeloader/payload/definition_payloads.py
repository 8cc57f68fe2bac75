"""Send functions, classes and the user's modules to a process that is already running.

The sender cannot know what the receiver has. So a message names each definition by its token, and
carries a *definition payload*: a separate pickle of the definition and its globals. That pickle is
made once, and loaded only by a receiver that has not seen it.

A large one is written to a temp file, and messages carry only the path. A receiver acknowledges
each such message in a second file, so the sender knows when both files can go.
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
from nbsafeloader.pickling.destination import Destination
from nbsafeloader.pickling.global_bindings import BindingVersions
from nbsafeloader.pickling.job_state import BindingVersion
from nbsafeloader.pickling.pickler import Pickler, lru_cache_step
from nbsafeloader.pickling.unpickler import Unpickler
from nbsafeloader.reducers import per_worker

_FILE_THRESHOLD_BYTES = 256_000
_MOST_CACHED = 256


class DefinitionPayloadCache:
    """The definition payloads that this process has made for its messages, and their temp files.

    The Supervisor owns it. Any thread may call it with no lock, since a payload that a sending
    thread holds keeps its file even if another thread drops it from the cache.
    """

    def __init__(self, folder: temp.TempFolder) -> None:
        self.binding_versions = BindingVersions()
        self._folder = folder
        self._payloads: dict[tuple[int, bool], DefinitionPayload] = {}
        self._files: set[_DefinitionFile] = set()

    def get(self, key_object: Any, definition: Any, is_to_parent: bool) -> DefinitionPayload:
        """Return the payload of `definition`, made anew if one of its globals has been rebound.

        It is cached for as long as `key_object` lives. That is the definition itself, or the code
        of a closure. With `is_to_parent`, large globals are left out, since the parent has them.
        """
        key = id(key_object), is_to_parent
        payload = self._payloads.get(key)
        if payload is None or not self._is_up_to_date(payload):
            if len(self._payloads) > _MOST_CACHED:
                self._payloads.clear()
            payload = self._payloads[key] = self._build(key_object, definition, is_to_parent)
            self._remove_unneeded_files(has_readers=True)
        return payload

    def invalidate(self) -> None:
        """Drop every payload. A new child must see changes made in place to globals, too."""
        self._payloads.clear()

    def release_unused(self, has_readers: bool) -> None:
        """Let go of all that no running child, and no waiting message, can need."""
        job_state.current().cached_handlers.clear()  # they keep classes alive
        if has_readers:
            self.binding_versions.drop_rebound()
        else:
            self.invalidate()
            self.binding_versions.drop_all()
        self._remove_unneeded_files(has_readers)

    def _is_up_to_date(self, payload: DefinitionPayload) -> bool:
        if payload.file and not payload.file.path.exists():
            return False
        return all(
            name in namespace and self.binding_versions.version_of(namespace, name) == version
            for namespace, name, version in payload.global_versions
        )

    def _build(self, key_object: Any, definition: Any, is_to_parent: bool) -> DefinitionPayload:
        origins.refresh()
        per_worker.report_lost_set_up()
        pickler, claims = self._pickle(definition, is_to_parent)
        destination, graph = pickler.destination, pickler.file.getvalue()
        writer, problems = destination.definitions, destination.problems
        roots = {"": definition}
        info = PlaceholderInfo.collect(roots, problems, destination) if problems else None
        data = pickle.dumps([info, graph, *claims.collect_buffers()], destination.protocol)
        pickler.clear_memo()
        digest = hashlib.blake2b(data, digest_size=16).digest()
        from_files = list(filter(modules.is_importable_unchanged, writer.incomplete_modules))
        pickled = PickledDefinition(os.getpid(), digest, data, list(writer.libraries), from_files)
        versions = [
            (space.namespace, name, self.binding_versions.version_of(space.namespace, name))
            for space in writer.namespaces.values()
            for name in space.sent
            if name in space.namespace
        ]
        # The entry must go with the object, before another object is given the same id.
        payloads, key = self._payloads, (id(key_object), is_to_parent)
        reference = weakref.ref(key_object, lambda _: payloads.pop(key, None))
        payload = DefinitionPayload(reference, versions, pickled)
        if len(data) > _FILE_THRESHOLD_BYTES and not is_to_parent:  # or every task would carry it
            with contextlib.suppress(OSError):  # with no room for a file, every task does
                path = self._folder.path() / f"{uuid.uuid4().hex}.payload"
                self._files.add(file := _DefinitionFile(path, data, payload))
                _acknowledgements_path(path).touch()
                payload.file, payload.pickled = file, replace(pickled, data=str(path))
        return payload

    def _pickle(
        self, definition: Any, is_to_parent: bool, preserves_sets_and_nans: bool = False
    ) -> tuple[Pickler, array_memory.MemoryClaims]:
        destination = _ToDefinitionReader(frozenset(), self.binding_versions)
        writer, pickler = destination.definitions, Pickler(destination)
        writer.small_values_only = is_to_parent
        if preserves_sets_and_nans:
            pickler.preserve_sets_and_nans()

        def implicit_globals_steps() -> list[Any]:
            if not writer.looks_up_by_name:
                return []
            return implicit_globals.pickle_steps(writer, {}, takes_tasks=False)

        claims = array_memory.MemoryClaims(destination)
        parts = [definition, LazyValue(implicit_globals_steps), lru_cache_step(pickler)]
        pickler.dumps(parts).release()
        if pickler.has_altered_sets_or_nans():
            pickler.clear_memo()
            return self._pickle(definition, is_to_parent, preserves_sets_and_nans=True)
        return pickler, claims

    def _remove_unneeded_files(self, has_readers: bool) -> None:
        for file in list(self._files):
            with contextlib.suppress(OSError):  # on Windows, while a reader has it open
                if not file.is_needed(has_readers):
                    file.remove()
                    self._files.discard(file)


class _ToDefinitionReader(Destination):
    """The reader of a definition payload. Unlike a message, that may hold placeholders."""

    is_starting = False


@dataclass(eq=False)
class DefinitionPayload:
    """The sender's record of one definition and its globals, as they were when it was pickled."""

    key_object: weakref.ref[Any]
    global_versions: list[tuple[dict[str, Any], str, BindingVersion]]  # by namespace and name
    pickled: PickledDefinition
    file: _DefinitionFile | None = None

    @functools.cached_property
    def step(self) -> CallOnLoad:
        """What a message holds. It arrives as `pickled`, and a plain call is quicker to pickle."""
        return CallOnLoad(PickledDefinition, *vars(self.pickled).values())


class _DefinitionFile:
    """The temp file of a large definition payload, and a count of the messages that name it."""

    def __init__(self, path: Path, data: bytes, payload: DefinitionPayload) -> None:
        self.path, self._payload = path, weakref.ref(payload)
        self._sent: collections.Counter[threading.Thread] = collections.Counter()
        self._queue_threads: set[threading.Thread] = set()
        temp.write_atomically(path, data)

    def count_message(self) -> None:
        thread = threading.current_thread()
        self._sent[thread] += 1
        module = getattr(getattr(thread, "_target", None), "__module__", "")
        if origins.is_in_packages(module, BACKENDS):
            self._queue_threads.add(thread)

    def is_needed(self, has_readers: bool) -> bool:
        """Whether a later message may name the file, or an earlier one may yet be read."""
        if self._payload() is not None:
            return True
        # The thread of a pool or a queue ends when that is closed, which drops its unread messages.
        closed = {each for each in self._queue_threads if not each.is_alive()}
        if not has_readers and closed == self._sent.keys():
            return False
        acknowledgements = _acknowledgements_path(self.path)
        return acknowledgements.exists() and acknowledgements.stat().st_size < self._sent.total()

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)
        _acknowledgements_path(self.path).unlink(missing_ok=True)


@dataclass(frozen=True)
class PickledDefinition:
    """A definition payload as a message carries it. Its methods run in the receiver."""

    sender_pid: int
    digest: bytes
    data: bytes | str  # the pickle, or the path of its file
    libraries: list[str]  # to import first
    from_files: list[str]  # the user's modules that could not be pickled whole

    def load(self) -> Any:
        """Return the definition. The same bytes are unpickled only once in a job."""
        job = job_state.current()
        with job.definitions.lock:
            if self.digest not in job.definition_payloads:
                modules.import_libraries(self.libraries)
                modules.import_from_files(self.from_files)
                placeholder_info, graph, *buffers = pickle.loads(self._read())
                with array_memory.delivering(buffers):
                    definition = Unpickler(io.BytesIO(graph)).load()[0]
                if placeholder_info:
                    placeholder_info.apply()
                _drop_earlier_versions(job.definition_payloads, definition)
                job.definition_payloads[self.digest] = definition
            return job.definition_payloads[self.digest]

    @contextlib.contextmanager
    def acknowledging(self) -> Iterator[None]:
        """Acknowledge one use when the block ends. Wrap each use, even one that loads nothing."""
        try:
            yield
        finally:
            if isinstance(self.data, str):
                with contextlib.suppress(OSError):  # then the file only stays longer
                    fd = os.open(_acknowledgements_path(self.data), os.O_WRONLY | os.O_APPEND)
                    with open(fd, "wb") as file:
                        file.write(b".")

    def _read(self) -> bytes:
        try:
            return Path(self.data).read_bytes() if isinstance(self.data, str) else self.data
        except FileNotFoundError:
            raise NotShippableError(
                f"The global variables that a task needs were in the temporary file {self.data!s}, "
                "which is gone. Submit the task again."
            ) from None


def _drop_earlier_versions(loaded: dict[bytes, Any], new: Any) -> None:
    """Forget the definitions that `new` has replaced, as when their cell has run again.

    A message that still needs an earlier version carries its payload, and so brings it back.
    """
    if (name := _full_name(new)) and origins.is_found_by_name(new):
        for digest, old in list(loaded.items()):
            if old is not new and _full_name(old) == name:
                del loaded[digest]


def _full_name(definition: Any) -> tuple[str, str] | None:
    if isinstance(definition, ModuleType):
        return None
    return definition.__module__, definition.__qualname__


def _acknowledgements_path(path: Path | str) -> Path:
    """The file that gets one byte for each message that names `path` and has been read."""
    return Path(f"{path}.read")
