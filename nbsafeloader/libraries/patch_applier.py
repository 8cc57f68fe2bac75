"""Applies the parent's patches in a child, to each library as soon as the child has imported it.

Then it runs the hooks that the library gave to `os.register_at_fork`, as a fork would: the library
now has the parent's state, and those hooks reset what must not be shared. Each write goes on the
job's rollback, so that a reused interpreter undoes it.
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
from nbsafeloader.libraries import library_modules, raw_access, source_assignments
from nbsafeloader.libraries.diff_entries import (
    WHOLE,
    KeyOrder,
    Location,
    format_location,
    get_item,
    get_part,
)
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
    """Where one value is to be written. The fields are those of its `DiffEntry`."""

    location: Location
    before: Fingerprint
    order: KeyOrder | None
    is_in_a_cache: bool  # so nothing is lost if the write fails


PatchEntry = tuple[PatchTarget, Any, Any]  # the target, the item's real key, and the value


class CachePatch(NamedTuple):
    """New entries for one cache. They are not worth an import, so they wait for their modules."""

    modules: list[str]
    pickled: bytes


@dataclass
class PackagePatch:
    """The early entries for one package."""

    changed_modules: set[str]  # in which more than a cache or an order has changed
    imports: list[str]  # to import first, once the child has one of the changed modules
    # The entries in order: those with only numbers and text, which always load, and else None.
    plain: list[PatchEntry | None]
    pickled: bytes  # an entry for each None, and the package's fork hooks
    caches: list[CachePatch]


def pending_patches() -> PendingLibraryPatches:
    """Return the current job's pending patches. The first call starts following its imports."""
    job = job_state.current()
    pending: PendingLibraryPatches = job.pending_patches or PendingLibraryPatches(job)
    job.pending_patches = pending
    return pending


def original_at(location: Location, fingerprinter: Fingerprinter | None = None) -> Any:
    """Import a location's module, and return what that import put there. Pickles call this."""
    pending = pending_patches()
    pending.imports.import_as_one([location[0]])
    return _required(pending.find_original(location, fingerprinter or Fingerprinter()), location)


def patched_at(location: Location) -> Any:
    """As `original_at`, but return what is there once the early patches have been applied."""
    return _required(get_part(original_at(location[:-1]), location[-1], Fingerprinter()), location)


def _required(value: Any, location: Location) -> Any:
    if value is ABSENT:
        raise LookupError(f"{format_location(location)} does not exist in the child process")
    return value


class _PatchUnpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes) -> None:
        super().__init__(io.BytesIO(pickled))
        self._fingerprinter = Fingerprinter()

    def persistent_load(self, location: Location) -> Any:
        return original_at(location, self._fingerprinter)


class PendingLibraryPatches:
    """The patches and other actions that wait for one job to import a library.

    It lives as long as the job. Any thread that imports may call it.
    """

    def __init__(self, job: job_state.JobState) -> None:
        self.packages: dict[str, bytes] = {}  # a pickled PackagePatch, until its package's import
        self.postponed_imports: list[str] = []  # see `import_postponed`
        self.imports = ImportEvents(job.rollback)
        self.imports.after.append(self.catch_up)
        # What the job was sent, and passes on to its own children along with `packages`.
        self.native_settings: dict[str, bytes] = {}
        self.uncompared: dict[str, str] = {}
        self.hidden_locations: list[Location] = []
        self.loggers: list[tuple[str, str, dict[str, Any]]] = []  # those that wait for a library

        self._job = job
        self._on_import: dict[str, list[Callable[[], object]]] = {}
        self._caches: list[CachePatch] = []
        # Entries to apply again, since a later import may create their location or overwrite it.
        self._unsettled: list[PatchEntry] = []
        # Containers to sort again, each with the keys that later imports will add.
        self._incomplete: list[tuple[Any, set[Key], KeyOrder]] = []
        self._written: set[Location] = set()
        self._originals: dict[Location, Any] = {}
        self._fork_hooks = _ForkHooks(self.imports, job.rollback)
        # The fork hooks wait while this is above 0: until the job has loaded, and in `catch_up`.
        self._fork_hook_holds = 1

    def on_import(self, module: str, action: Callable[..., object], *args: Any) -> None:
        """Call `action(*args)` at the first `catch_up` that finds `module` imported."""
        self._on_import.setdefault(module, []).append(functools.partial(action, *args))

    def catch_up(self) -> None:
        """Do all that was waiting for a module which is now imported."""
        self._fork_hook_holds += 1
        try:
            self._catch_up()
        finally:
            self.release_fork_hooks()

    def release_fork_hooks(self) -> None:
        """Let fork hooks run, now and after each import. Call it once, when the job has loaded."""
        self._fork_hook_holds -= 1
        if not self._fork_hook_holds:
            self._fork_hooks.run_due()

    def import_postponed(self) -> None:
        """Make the postponed imports, before this job starts a child of its own.

        That child gets only the changes that a diff finds in this process.
        """
        names, self.postponed_imports = self.postponed_imports, []
        if names:
            self.imports.import_as_one(names)

    def _catch_up(self) -> None:
        for name, (module, before, _) in list(this_process.set_by_libraries.items()):
            if before is not None and module in self._job.parents_modules:
                # The parent's value already reflects that import, and any change since.
                os.environ[name] = before
        for name in list(filter(_is_imported, list(self._on_import))):
            for action in self._on_import.pop(name, ()):
                action()
        for name in list(filter(_is_imported, list(self.packages))):
            if pickled := self.packages.pop(name, None):
                self.apply_package(name, pickle.loads(pickled))
        entries, self._unsettled = self._unsettled, []
        self.apply_entries(entries)
        for container, awaited, order in self._incomplete:
            if arrived := awaited.intersection(items := Fingerprinter().items(container)):
                awaited -= arrived
                raw_access.refill(container, _in_parents_order(items, order, {}))
        for cache in [each for each in self._caches if all(map(_is_imported, each.modules))]:
            with contextlib.suppress(Exception):  # the library will fill its cache again
                self._caches.remove(cache)
                self.apply_entries(_PatchUnpickler(cache.pickled).load()[0])

    def apply_package(self, name: str, patch: PackagePatch) -> None:
        """Apply the patch of a package that has just been imported."""
        if any(map(_is_imported, patch.changed_modules)):
            self.imports.import_as_one(patch.imports)
        else:
            self.postponed_imports += patch.imports
            for module in patch.changed_modules:
                self.on_import(module, self.imports.import_as_one, patch.imports)
        entries, hooks = [*filter(None, patch.plain)], []
        try:
            if patch.pickled:
                loaded, hooks = _PatchUnpickler(patch.pickled).load()
                others = iter(loaded)
                entries = [each or next(others) for each in patch.plain]
        except Exception as error:
            self._report({f"values in {name}": reason_of(error)})
        self.apply_entries(entries)
        hooks_and_signals.register_callbacks(hooks, {})
        self._caches += patch.caches

    def apply_entries(self, entries: list[PatchEntry]) -> None:
        """Write each entry, or keep it for after a later import. Failures get one notice."""
        fingerprinter, failures = Fingerprinter(), {}
        for entry in entries:
            try:
                if not self._apply_entry(entry, fingerprinter):
                    self._unsettled.append(entry)
            except Exception as error:
                if not entry[0].is_in_a_cache:
                    failures[format_location(entry[0].location)] = reason_of(error)
        self._report(failures)

    def apply_hidden_values(self, values: dict[Location, Any]) -> None:
        """Assign what `source_assignments.hidden_values` has read, through ordinary setters."""
        self.hidden_locations, failures = [*values], {}
        for location, value in values.items():
            try:
                self._assign(location, value)
            except Exception as error:
                failures[format_location(location)] = reason_of(error)
        self._report(failures)

    def find_original(self, location: Location, fingerprinter: Fingerprinter) -> Any:
        """Return what was at `location` before any patch, or ABSENT if no import has made it."""
        if len(location) == 1:
            return sys.modules.get(location[0], ABSENT)
        if location not in self._originals:
            owner = self.find_original(location[:-1], fingerprinter)
            if owner is ABSENT or (part := get_part(owner, location[-1], fingerprinter)) is ABSENT:
                return ABSENT
            self._originals[location] = part
        return self._originals[location]

    def _assign(self, location: Location, value: Any) -> None:
        if type(value) is Placeholder:
            raise problem_of(value)
        self.imports.import_as_one(location[:1])
        owner, name = source_assignments.owner_of(location), location[-1]
        try:
            old = source_assignments.read_attribute(owner, name)
        except AttributeError:
            old = ABSENT
        are_scalars = type(old) is type(value) in object_graph.SCALAR_TYPES
        if not (old is value or (are_scalars and old == value)):
            setattr(owner, name, value)
            self._job.rollback.callback(_undo, raw_access.set_or_delete, owner, name, old)

    def _apply_entry(self, entry: PatchEntry, fingerprinter: Fingerprinter) -> bool:
        """Apply an entry if its owner exists. Return False if it must be tried again later."""
        target, item_key, value = entry
        if (owner := self.find_original(target.location[:-1], fingerprinter)) is ABSENT:
            return False
        for part in [item_key, *(value.values() if target.order else [value])]:
            if type(part) is Placeholder:
                raise problem_of(part)
        if target.location[-1] != WHOLE:
            return self._write_part(owner, entry, fingerprinter)
        if target.order:
            self._rearrange(owner, target.order, value, fingerprinter)
        else:
            self._job.rollback.callback(_replace_contents, owner, owner.copy())
            _replace_contents(owner, pickle.loads(value) if type(value) is bytes else value)
        return True

    def _rearrange(
        self, container: Any, order: KeyOrder, added: dict[Key, Any], fingerprinter: Fingerprinter
    ) -> None:
        """Give a container the parent's order, and the elements that the parent has added."""
        self._job.rollback.callback(raw_access.refill, container, raw_access.items(container))
        is_lru_cache = type(container) is raw_access.LRU_CACHE
        new = added if is_lru_cache else {key: (each, each) for key, each in added.items()}
        own = fingerprinter.items(container)
        raw_access.refill(container, _in_parents_order(own, order, new))
        if type(container) is list:
            self._job.filled_by_parent.append((container, container.copy()))
        if not is_lru_cache and (awaited := {*order.now} - own.keys() - new.keys()):
            self._incomplete.append((container, awaited, KeyOrder([], order.now)))

    def _write_part(self, owner: Any, entry: PatchEntry, fingerprinter: Fingerprinter) -> bool:
        """Write one attribute or item, and return whether it had the baseline's value.

        If it had not, a later import may yet put that value there, over the parent's.
        """
        target, item_key, value = entry
        location, key = target.location, target.location[-1]
        write: Callable[[Any, Any, Any], None]
        if type(key) is tuple:
            own_key, old = get_item(owner, key, fingerprinter)
            write, key = raw_access.set_item, item_key if old is ABSENT else own_key
        else:
            write, old = raw_access.set_attribute, get_part(owner, key, fingerprinter)
        fingerprint = ABSENT if old is ABSENT else fingerprinter.fingerprint(old)
        is_as_in_baseline: bool = fingerprint == target.before
        if not is_as_in_baseline and location in self._written:
            return False
        self._written.add(location)
        if old is not ABSENT and is_as_in_baseline:
            self._originals.setdefault(location, old)
        if process_local.is_ctypes_data(old) and type(old) is type(value):
            self._job.rollback.callback(_write_in_place, old, bytes(old))
            _write_in_place(old, bytes(value))  # C code, or a number, may hold its address
        elif old is not value:
            write(owner, key, value)
            self._job.rollback.callback(_undo, write, owner, key, old)
            is_own_path = not is_as_in_baseline and _is_absolute_path(old)  # such as a temp folder
            if is_own_path or issubclass(type(owner), raw_access.WEAK):
                # The library's exit handlers must clean up this process's things, not the parent's.
                self._job.rollback_before_exit.callback(_undo, write, owner, key, old)
                self._job.kept_alive.append(entry)
        return is_as_in_baseline

    def _report(self, failures: dict[str, str]) -> None:
        if failures:
            items = (f"{what} ({why})" for what, why in failures.items())
            self._job.notify(format_listing(_NOT_SET, items, LIBRARY_CHANGE_FIX))


def _is_imported(name: str) -> bool:
    return name in sys.modules and not library_modules.is_being_imported(sys.modules.get(name))


def _is_absolute_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike) and os.path.isabs(value)


def _in_parents_order(
    own: dict[Key, Any], order: KeyOrder, new: dict[Key, Any]
) -> list[tuple[Any, Any]]:
    """Merge a container's `own` items with the parent's `new` ones, in the parent's order.

    An item that neither the parent nor the baseline has is this process's version of a baseline
    item that is missing here. Any more were added by another import, and come last.
    """
    known = {*order.before, *order.now}
    unknown = iter([item for key, item in own.items() if key not in known])
    missing = [key for key in order.before if key not in own]
    items = {**dict(zip(missing, unknown, strict=False)), **own, **new}
    return [*(items[key] for key in order.now if key in items), *unknown]


def _replace_contents(container: Any, contents: Any) -> None:
    container.clear()
    (container.extend if type(container) is list else container.update)(contents)


def _write_in_place(target: Any, content: bytes) -> None:
    ctypes.memmove(ctypes.addressof(target), content, len(content))


def _undo(write: Callable[[Any, Any, Any], None], owner: Any, key: Any, old: Any) -> None:
    with contextlib.suppress(LookupError, AttributeError):  # the job has deleted it already
        write(owner, key, old)


class _ImportProgress(threading.local):
    depth = 0  # of the library imports under way
    has_begun = False  # whether the `after` callbacks are due


class ImportEvents:
    """Calls one job's callbacks `before` and `after` each import of a library, on that thread.

    A library and all that it imports count as one import, so `after` finds nothing half imported.
    """

    def __init__(self, patches: Patches) -> None:
        self.before: list[Callable[[], object]] = []
        self.after: list[Callable[[], object]] = []
        self._progress = _ImportProgress()
        patches.wrap("importlib._bootstrap:_load_unlocked", self._run_module)
        patches.wrap("importlib._bootstrap:_find_and_load_unlocked", self._find_module)

    def import_as_one(self, names: Iterable[str]) -> None:
        """Import these modules with one round of callbacks, and ignore those that fail."""
        self.call_as_one(lambda: modules.import_libraries(names))

    def call_as_one(self, function: Callable[[], Any]) -> Any:
        """Call `function`, and count all the imports that it makes as one."""
        self._progress.depth += 1
        try:
            return function()
        finally:
            self._progress.depth -= 1
            self._end_if_outermost()

    def _run_module(self, original: Any, spec: Any) -> Any:
        __tracebackhide__ = True
        progress = self._progress
        if not progress.depth and origins.is_user_spec(spec):
            # Each library that the user's module imports counts apart, and so is patched in time.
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
            self._end_if_outermost()

    def _end_if_outermost(self) -> None:
        if self._progress.has_begun and not self._progress.depth:
            self._progress.has_begun = False
            for action in self.after:
                action()


class _ForkHooks:
    """Runs each library's `after_in_child` hooks once in one job.

    A hook that an import registers stays registered. Any other is removed when the job ends.
    """

    def __init__(self, imports: ImportEvents, rollback: Patches) -> None:
        self._rollback = rollback
        self._known: dict[int, Any] = {}
        self._due = self._take_new()
        imports.before.append(self._remove_new_at_job_end)
        imports.after.insert(0, lambda: self._due.extend(self._take_new()))
        rollback.callback(self._remove_new_at_job_end)

    def run_due(self) -> None:
        """Run the hooks that have not run yet. Their libraries must have been patched."""
        due, self._due = self._due, []
        for hook in filter(hooks_and_signals.is_safe_to_repeat, due):
            hooks_and_signals.run_fork_hook(hook)

    def _remove_new_at_job_end(self) -> None:
        for hook in self._take_new():
            self._rollback.callback(_unregister_fork_hook, hook)

    def _take_new(self) -> list[Any]:
        new = [hook for hook in list(cpython_tables.FORK_HOOKS) if id(hook) not in self._known]
        self._known.update((id(hook), hook) for hook in new)
        return new


def _unregister_fork_hook(hook: Any) -> None:
    with contextlib.suppress(ValueError):
        cpython_tables.FORK_HOOKS.remove(hook)
