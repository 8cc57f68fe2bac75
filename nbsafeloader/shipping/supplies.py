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
from nbsafeloader.base.backends import BACKENDS
from nbsafeloader.base.errors import NotShippableError
from nbsafeloader.objects import origins
from nbsafeloader.objects.steps import Call, Later
from nbsafeloader.shipping import cache_entries, contents, received
from nbsafeloader.shipping.advice import lost_set_up
from nbsafeloader.shipping.code import file_imports, implicit_globals, modules
from nbsafeloader.shipping.code.bindings import Stamps
from nbsafeloader.shipping.destination import Destination
from nbsafeloader.shipping.pickler import Pickler
from nbsafeloader.shipping.received import Stamp
from nbsafeloader.shipping.stand_in_notes import StandInNotes
from nbsafeloader.shipping.unpickler import Unpickler

_SPILL_BYTES = 256_000
_MOST_KEPT = 256


@dataclass(frozen=True)
class Source:
    """A supply, as a message carries it."""

    sender: int
    digest: bytes
    data: bytes | str  # or the path of its file
    libraries: list[str]
    from_files: list[str]

    def load(self) -> Any:
        job = received.current()
        with job.definitions.lock:
            if self.digest not in job.supplies:
                modules.import_libraries(self.libraries)
                file_imports.import_all(self.from_files)
                notes, graph, *buffers = pickle.loads(self._read())
                with contents.delivering(buffers):
                    content = Unpickler(io.BytesIO(graph)).load()[0]
                if notes:
                    notes.take()
                _drop_earlier_versions(job.supplies, content)
                job.supplies[self.digest] = content
            return job.supplies[self.digest]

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
class Supply:
    """One definition with its globals, as they were when it was pickled."""

    key_object: weakref.ref[Any]  # its end drops the supply, before its id is used again
    stamps: list[tuple[dict[str, Any], str, Stamp]]
    source: Source
    spill: _Spill | None = None

    @functools.cached_property
    def step(self) -> Call:
        """A plain call is the quickest to pickle."""
        return Call(Source, *vars(self.source).values())


class _Spill:
    """A supply's file, and how many messages name it."""

    def __init__(self, path: Path, data: bytes, supply: Supply) -> None:
        self.path, self._supply = path, weakref.ref(supply)
        self.sent: collections.Counter[threading.Thread] = collections.Counter()
        self._queue_threads: set[threading.Thread] = set()
        temp.write_atomically(path, data)

    def count_message(self) -> None:
        thread = threading.current_thread()
        self.sent[thread] += 1
        if origins.within(getattr(getattr(thread, "_target", None), "__module__", ""), BACKENDS):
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


class Supplies:
    """What a process has prepared for messages. The Supervisor owns it.

    Any thread may call it, with no lock: a supply that a sender holds keeps its file.
    """

    def __init__(self, folder: temp.TempFolder) -> None:
        self.stamps = Stamps()
        self._folder = folder
        self._kept: dict[tuple[int, bool], Supply] = {}
        self._spills: set[_Spill] = set()

    def current(self, key_object: Any, content: Any, homeward: bool) -> Supply:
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

    def tidy(self, has_readers: bool) -> None:
        """Let go of all that no running child, and no waiting message, can need."""
        received.current().choices.clear()  # they hold classes
        if has_readers:
            self.stamps.drop_rebound()
        else:
            self.invalidate()
            self.stamps.drop_all()
        self._remove_spills(has_readers)

    def _is_current(self, supply: Supply) -> bool:
        if supply.spill and not supply.spill.path.exists():
            return False
        return all(
            name in namespace and self.stamps.of(namespace, name) == stamp
            for namespace, name, stamp in supply.stamps
        )

    def _make(self, key_object: Any, content: Any, homeward: bool) -> Supply:
        origins.refresh()
        lost_set_up.tell()
        pickler, claims = self._pickled(content, homeward)
        destination, graph = pickler.destination, pickler.file.getvalue()
        definitions, stayed = destination.definitions, destination.obstacles
        notes = StandInNotes.on({"": content}, stayed, destination) if stayed else None
        data = pickle.dumps([notes, graph, *claims.settle()], destination.protocol)
        pickler.clear_memo()
        digest = hashlib.blake2b(data, digest_size=16).digest()
        from_files = list(filter(file_imports.importable_unchanged, definitions.incomplete))
        source = Source(os.getpid(), digest, data, list(definitions.libraries), from_files)
        stamps = [
            (space.namespace, name, self.stamps.of(space.namespace, name))
            for space in definitions.spaces.values()
            for name in space.sent
            if name in space.namespace
        ]
        kept, key = self._kept, (id(key_object), homeward)
        supply = Supply(weakref.ref(key_object, lambda _: kept.pop(key, None)), stamps, source)
        if len(data) > _SPILL_BYTES and not homeward:  # or every task would carry it
            with contextlib.suppress(OSError):  # with no room for a file, every task does
                spill = _Spill(self._folder.path() / f"{uuid.uuid4().hex}.supply", data, supply)
                self._spills.add(spill)
                _receipts_of(spill.path).touch()
                supply.spill, supply.source = spill, replace(source, data=str(spill.path))
        return supply

    def _pickled(
        self, content: Any, homeward: bool, keeps_sets_and_nans: bool = False
    ) -> tuple[Pickler, contents.Contents]:
        destination = _ToSupplyReader(stamps=self.stamps)
        definitions, pickler = destination.definitions, Pickler(destination)
        definitions.small_values_only = homeward
        if keeps_sets_and_nans:
            pickler.keep_sets_and_nans()

        def implicit() -> list[Any]:
            wanted = definitions.looks_up_by_name
            return implicit_globals.steps(definitions, {}, takes_tasks=False) if wanted else []

        claims = contents.Contents(destination)
        pickler.dumps([content, Later(implicit), cache_entries.step(pickler)]).release()
        if pickler.has_spoiled_sets_or_nans():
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
    if (name := _full_name(new)) and origins.found_by_name(new):
        for digest, old in list(loaded.items()):
            if old is not new and _full_name(old) == name:
                del loaded[digest]


def _full_name(content: Any) -> tuple[str, str] | None:
    return None if isinstance(content, ModuleType) else (content.__module__, content.__qualname__)


def _receipts_of(path: Path | str) -> Path:
    """A byte for each message that has been read."""
    return Path(f"{path}.read")
