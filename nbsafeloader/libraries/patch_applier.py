"""A child's side: make the parent's changes in each library, as it is imported.

Tell a job when libraries are about to be imported, and when that is over.

Run what libraries gave to `os.register_at_fork` in each job, as a fork would.

A job gets a library's state from the parent, and these hooks reset what must not be shared.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import io
import os
import pickle
import sys
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from nbsafeloader.base.errors import LIBRARY_CHANGE_FIX, format_listing, reason_of
from nbsafeloader.base.objects import cpython_tables, object_graph, origins, process_local
from nbsafeloader.base.patches import Patches
from nbsafeloader.base.this_process import this_process
from nbsafeloader.libraries import diff_entries, library_modules, raw_access, source_assignments
from nbsafeloader.libraries.diff_entries import WHOLE, KeyOrder, Location
from nbsafeloader.libraries.fingerprints import Fingerprint, Fingerprinter, Key
from nbsafeloader.libraries.raw_access import ABSENT
from nbsafeloader.pickling import hooks_and_signals, job_state, modules
from nbsafeloader.pickling.placeholders import Placeholder, problem_of

_NOT_SET = (
    "these values inside libraries could not be set in a child process, which uses each library's "
    "default instead"
)


@dataclass
class PatchTarget:
    place: Location
    before: Fingerprint
    order: KeyOrder | None
    is_in_a_cache: bool  # so nothing is lost if it cannot be made


PatchEntry = tuple[PatchTarget, Any, Any]  # with the item's key, and the value


class CachePatch(NamedTuple):
    """New entries for one. They are not worth an import, so they wait for their modules."""

    modules: list[str]
    pickled: bytes


@dataclass
class PackagePatch:
    homes: set[str]  # the modules in which something has changed, other than an order
    modules: list[str]  # to import first, once the child has one of those
    plain: list[PatchEntry]  # numbers and text, which always load
    pickled: bytes  # the other entries, and the package's fork hooks
    is_pickled: list[bool]  # for each entry, in their order
    caches: list[CachePatch]


class PendingLibraryPatches:
    """What one job has yet to change in its libraries. Any thread that imports may call it."""

    def __init__(self, job: job_state.JobState) -> None:
        self.packages: dict[str, bytes] = {}
        self.imports = ImportEvents(job.rollback)
        self.imports.after.append(self.catch_up)
        self.on_import: dict[str, list[Callable[[], object]]] = {}
        self.settings: dict[str, bytes] = {}  # these four are for its own children
        self.uncompared: dict[str, str] = {}
        self.properties: list[Location] = []
        self.loggers: list[tuple[str, str, dict[str, Any]]] = []  # those that wait for a library
        self.put_off: list[str] = []  # imports, without which its own children would lack changes
        self._job = job
        self._unsettled: list[
            PatchEntry
        ] = []  # a later import may make their place, or overwrite it
        self._written: set[Location] = set()
        self._originals: dict[Location, Any] = {}
        self._caches: list[CachePatch] = []
        self._incomplete: list[
            tuple[Any, set[Key], KeyOrder]
        ] = []  # with keys that imports will add
        self._fork_hooks = ForkHooks(self.imports, job.rollback)
        self._delays = (
            1  # of the fork hooks, which wait for the job to load and for each catching up
        )

    def catch_up(self) -> None:
        self._delays += 1
        try:
            self._take_on_imports()
        finally:
            self.run_fork_hooks()

    def complete(self) -> None:
        """Before it starts a child, which gets only the changes that a comparison finds here."""
        modules, self.put_off = self.put_off, []
        if modules:
            self.imports.import_as_one(modules)

    def run_fork_hooks(self) -> None:
        """Call it once, when the job has loaded. Later imports then have theirs run too."""
        self._delays -= 1
        if not self._delays:
            self._fork_hooks.run_due()

    def _take_on_imports(self) -> None:
        for name, (module, before, _) in list(this_process.set_by_libraries.items()):
            if before is not None and module in self._job.parents_modules:
                os.environ[name] = before  # it has that import's effect, and all that came since
        for name in list(filter(_is_imported, list(self.on_import))):
            for action in self.on_import.pop(name, ()):
                action()
        for name in list(filter(_is_imported, list(self.packages))):
            if packed := self.packages.pop(name, None):
                self.take_on(name, pickle.loads(packed))
        entries, self._unsettled = self._unsettled, []
        self.apply(entries)
        for owner, awaited, order in self._incomplete:
            if arrived := awaited.intersection(items := Fingerprinter().items(owner)):
                awaited -= arrived
                raw_access.refill(owner, _in_order(items, order, {}))
        for cache in [each for each in self._caches if all(map(_is_imported, each.modules))]:
            with contextlib.suppress(Exception):  # the library fills it again
                self._caches.remove(cache)
                self.apply(_PatchUnpickler(cache.pickled).load()[0])

    def apply(self, entries: list[PatchEntry]) -> None:
        reader, failures = Fingerprinter(), {}
        for entry in entries:
            try:
                if not self._settle(entry, reader):
                    self._unsettled.append(entry)
            except Exception as error:
                if not entry[0].is_in_a_cache:
                    failures[diff_entries.format_location(entry[0].place)] = reason_of(error)
        self._tell(failures)

    def assign(self, properties: dict[Location, Any]) -> None:
        self.properties, failures = [*properties], {}
        for place, value in properties.items():
            try:
                self._assign(place, value)
            except Exception as error:
                failures[diff_entries.format_location(place)] = reason_of(error)
        self._tell(failures)

    def original_at(self, place: Location, reader: Fingerprinter) -> Any:
        """What was there before any change of ours. ABSENT if no import has made it yet."""
        if len(place) == 1:
            return sys.modules.get(place[0], ABSENT)
        if place not in self._originals:
            owner = self.original_at(place[:-1], reader)
            if (
                owner is ABSENT
                or (found := diff_entries.part_of(owner, place[-1], reader)) is ABSENT
            ):
                return ABSENT
            self._originals[place] = found
        return self._originals[place]

    def take_on(self, name: str, package: PackagePatch) -> None:
        import_rest = functools.partial(self.imports.import_as_one, package.modules)
        if any(map(_is_imported, package.homes)):
            import_rest()
        else:
            self.put_off += package.modules
            for home in package.homes:
                self.on_import.setdefault(home, []).append(import_rest)
        entries, hooks = package.plain, []
        try:
            if package.pickled:
                loaded, hooks = _PatchUnpickler(package.pickled).load()
                sources = iter(entries), iter(loaded)
                entries = [next(sources[is_pickled]) for is_pickled in package.is_pickled]
        except Exception as error:
            self._tell({f"values in {name}": reason_of(error)})
        self.apply(entries)
        hooks_and_signals.register_callbacks(hooks, {})
        self._caches += package.caches

    def _assign(self, place: Location, value: Any) -> None:
        if type(value) is Placeholder:
            raise problem_of(value)
        self.imports.import_as_one(place[:1])
        owner, name = source_assignments.owner_of(place), place[-1]
        try:
            own = source_assignments.read(owner, name)
        except AttributeError:
            own = ABSENT
        if not (
            own is value or (type(own) is type(value) in object_graph.SCALAR_TYPES and own == value)
        ):
            setattr(owner, name, value)
            self._job.rollback.callback(_undo, _set_or_delete, owner, name, own)

    def _settle(self, entry: PatchEntry, reader: Fingerprinter) -> bool:
        """Whether it is done with."""
        change, item_key, value = entry
        if (owner := self.original_at(change.place[:-1], reader)) is ABSENT:
            return False
        for part in [item_key, *(value.values() if change.order else [value])]:
            if type(part) is Placeholder:
                raise problem_of(part)
        if change.place[-1] != WHOLE:
            return self._write(owner, entry, reader)
        if change.order:
            self._job.rollback.callback(raw_access.refill, owner, raw_access.items(owner))
            is_keyed = type(owner) is raw_access.CACHED
            new = value if is_keyed else {key: (each, each) for key, each in value.items()}
            raw_access.refill(owner, _in_order(own := reader.items(owner), change.order, new))
            if type(owner) is list:
                self._job.filled_by_parent.append((owner, owner.copy()))
            if not is_keyed and (awaited := {*change.order.now} - own.keys() - new.keys()):
                self._incomplete.append((owner, awaited, KeyOrder([], change.order.now)))
        else:
            self._job.rollback.callback(_copy_into, owner, owner.copy())
            _copy_into(owner, pickle.loads(value) if type(value) is bytes else value)
        return True

    def _write(self, owner: Any, entry: PatchEntry, reader: Fingerprinter) -> bool:
        """Whether the place held the clean value. If not, an import has yet to put that there."""
        change, new_key, value = entry
        place, key = change.place, change.place[-1]
        write: Callable[[Any, Any, Any], None] = raw_access.set_attribute
        if type(key) is tuple:
            write, (target, own) = raw_access.set_item, diff_entries.item_at(owner, key, reader)
            target = new_key if own is ABSENT else target
        else:
            target, own = key, diff_entries.part_of(owner, key, reader)
        is_clean: bool = (ABSENT if own is ABSENT else reader.token(own)) == change.before
        if not is_clean and place in self._written:
            return False
        self._written.add(place)
        if own is not ABSENT and is_clean:
            self._originals.setdefault(place, own)
        if process_local.is_ctypes_data(own) and type(own) is type(value):
            self._job.rollback.callback(_write_in_place, own, bytes(own))
            _write_in_place(own, bytes(value))  # C code, or a number, may hold its address
        elif own is not value:
            write(owner, target, value)
            self._job.rollback.callback(_undo, write, owner, target, own)
            if issubclass(type(owner), raw_access.WEAK) or (not is_clean and _is_a_path(own)):
                # The library's exit handlers must clean up this process's things, not the parent's.
                self._job.rollback_before_exit.callback(_undo, write, owner, target, own)
                self._job.kept_alive.append(entry)
        return is_clean

    def _tell(self, failures: dict[str, str]) -> None:
        if failures:
            items = (f"{what} ({why})" for what, why in failures.items())
            self._job.notify(format_listing(_NOT_SET, items, LIBRARY_CHANGE_FIX))


class _PatchUnpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes) -> None:
        super().__init__(io.BytesIO(pickled))
        self._reader = Fingerprinter()

    def persistent_load(self, place: Location) -> Any:
        return original_at(place, self._reader)


def pending_patches() -> PendingLibraryPatches:
    job = job_state.current()
    found: PendingLibraryPatches = job.pending_patches or PendingLibraryPatches(job)
    job.pending_patches = found
    return found


def original_at(place: Location, reader: Fingerprinter | None = None) -> Any:
    pending_patches().imports.import_as_one([place[0]])
    if (found := pending_patches().original_at(place, reader or Fingerprinter())) is ABSENT:
        raise LookupError(
            f"{diff_entries.format_location(place)} does not exist in the child process"
        )
    return found


def current_at(place: Location) -> Any:
    """What is there with the parent's early changes."""
    if (
        found := diff_entries.part_of(original_at(place[:-1]), place[-1], Fingerprinter())
    ) is ABSENT:
        raise LookupError(
            f"{diff_entries.format_location(place)} does not exist in the child process"
        )
    return found


def _is_imported(name: str) -> bool:
    return name in sys.modules and not library_modules.is_being_imported(sys.modules.get(name))


def _is_a_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike) and os.path.isabs(value)


def _in_order(own: dict[Key, Any], order: KeyOrder, new: dict[Key, Any]) -> list[tuple[Any, Any]]:
    """Elements that neither the parent nor the baseline has are this process's own.

    They stand for the baseline's that are missing here. Any more, another import has added.
    """
    known = {*order.before, *order.now}
    strangers = iter([item for key, item in own.items() if key not in known])
    missing = [key for key in order.before if key not in own]
    items = {**dict(zip(missing, strangers, strict=False)), **own, **new}
    return [*(items[key] for key in order.now if key in items), *strangers]


def _copy_into(container: Any, contents: Any) -> None:
    container.clear()
    (container.extend if type(container) is list else container.update)(contents)


def _write_in_place(target: Any, content: bytes) -> None:
    ctypes.memmove(ctypes.addressof(target), content, len(content))


def _set_or_delete(owner: Any, name: str, value: Any) -> None:
    delattr(owner, name) if value is ABSENT else setattr(owner, name, value)


def _undo(write: Callable[[Any, Any, Any], None], owner: Any, key: Any, own: Any) -> None:
    with contextlib.suppress(LookupError, AttributeError):  # the job has removed it too
        write(owner, key, own)


class _ImportProgress(threading.local):
    depth = 0
    has_begun = False


class ImportEvents:
    """A library and all that it imports count as one, so nothing is half imported `after`.

    Each call comes on the thread that imports.
    """

    def __init__(self, patches: Patches) -> None:
        self.before: list[Callable[[], object]] = []
        self.after: list[Callable[[], object]] = []
        self._progress = _ImportProgress()
        patches.wrap("importlib._bootstrap:_load_unlocked", self._run_module)
        patches.wrap("importlib._bootstrap:_find_and_load_unlocked", self._find_module)

    def import_as_one(self, names: Iterable[str]) -> None:
        self.call_as_one(lambda: modules.import_libraries(names))

    def call_as_one(self, importing: Callable[[], Any]) -> Any:
        self._progress.depth += 1
        try:
            return importing()
        finally:
            self._progress.depth -= 1
            self._end()

    def _run_module(self, original: Any, spec: Any) -> Any:
        __tracebackhide__ = True
        progress = self._progress
        if not progress.depth and origins.is_user_spec(spec):
            try:
                return original(spec)
            finally:
                progress.has_begun = True
        if not progress.has_begun:
            progress.has_begun = True
            for action in self.before:
                action()
        progress.depth += 1
        try:
            return original(spec)
        finally:
            progress.depth -= 1

    def _find_module(self, original: Any, *args: Any) -> Any:
        __tracebackhide__ = True
        try:
            return original(*args)
        finally:
            self._end()

    def _end(self) -> None:
        if self._progress.has_begun and not self._progress.depth:
            self._progress.has_begun = False
            for action in self.after:
                action()


class ForkHooks:
    """One job's. Hooks that imports register stay, and any other goes when the job ends."""

    def __init__(self, imports: ImportEvents, changes: Patches) -> None:
        self._changes = changes
        self._known: dict[int, Any] = {}
        self._due = self._take_new()
        imports.before.append(self._note_jobs_own)
        imports.after.insert(0, lambda: self._due.extend(self._take_new()))
        changes.callback(self._note_jobs_own)

    def run_due(self) -> None:
        """Once each, after the parent's changes to their libraries have been made."""
        due, self._due = self._due, []
        for hook in filter(hooks_and_signals.is_safe_to_repeat, due):
            hooks_and_signals.run_fork_hook(hook)

    def _note_jobs_own(self) -> None:
        for hook in self._take_new():
            self._changes.callback(_unregister, hook)

    def _take_new(self) -> list[Any]:
        new = [hook for hook in list(cpython_tables.FORK_HOOKS) if id(hook) not in self._known]
        self._known.update((id(hook), hook) for hook in new)
        return new


def _unregister(hook: Any) -> None:
    with contextlib.suppress(ValueError):
        cpython_tables.FORK_HOOKS.remove(hook)
