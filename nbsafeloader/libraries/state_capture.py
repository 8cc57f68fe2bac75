"""Gathers all that a forked child would inherit besides its arguments, for a child's first payload.

The parent makes a `StateCapture`. The child applies the result in three stages:

1. `EarlyState`, before the main pickle: native settings, and the early patches of libraries.
2. `first_step`, at the start of that pickle: the late patches, assigned values that no diff can
   see, logging and warnings.
3. `last_step`, at its end: what the user has registered. Then the libraries' fork hooks run.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from nbsafeloader.base import torch_private
from nbsafeloader.base.errors import (
    LIBRARY_CHANGE_FIX,
    NotShippableError,
    describe_error,
    print_new_items,
)
from nbsafeloader.base.objects import origins
from nbsafeloader.base.pickle_steps import CallOnLoad, return_last
from nbsafeloader.base.this_process import this_process
from nbsafeloader.libraries import (
    library_modules,
    logging_state,
    native_settings,
    source_assignments,
)
from nbsafeloader.libraries.diff_entries import Location
from nbsafeloader.libraries.differ import LibraryDiff
from nbsafeloader.libraries.logging_state import LoggingState
from nbsafeloader.libraries.patch_applier import PatchEntry, pending_patches
from nbsafeloader.libraries.patch_builder import PatchBuilder
from nbsafeloader.pickling import classes, hooks_and_signals, job_state
from nbsafeloader.pickling.destination import Destination, ToLoaderWorker


class StateCapture:
    """The state of this process and its libraries, while one payload is pickled.

    Making one prints any notices, and tells `destination` how to pickle the libraries' objects.
    """

    def __init__(self, diff: LibraryDiff, destination: Destination) -> None:
        self._destination = destination
        builder = PatchBuilder(source_assignments.with_assigned_values(diff), destination)
        self._patch, self._uncompared = builder.build(), diff.differ.baseline.uncompared()
        lost = builder.lost_changes()
        self._logging = None if destination.is_remote else logging_state.capture(builder, lost)
        _report_lost_changes(lost)
        received = job_state.current().pending_patches
        self._hidden = source_assignments.hidden_values(
            received.hidden_locations if received else []
        )
        destination.library_type_ids = diff.differ.type_ids
        destination.reduce_library_object = builder.reduce_library_object
        self.held_back = self._patch.held_back
        self.references = builder.container_references()
        print_new_items(
            "a TorchFunctionMode or TorchDispatchMode that is active here will not be active in "
            "child processes",
            torch_private.active_modes(),
            "If they need it, enter it in the code that they run.",
        )

    def first_step(self) -> CallOnLoad:
        """Return what to pickle ahead of the child's arguments."""
        entries = self._patch.late
        locations = [*(target.location for target, _, _ in entries), *self._hidden]
        self._destination.definitions.libraries.update(dict.fromkeys(each[0] for each in locations))
        subclasses = CallOnLoad(_record_subclasses, classes.subclasses_listed_by_libraries())
        late = CallOnLoad(_apply_late, entries, self._hidden, self._logging)
        return CallOnLoad(return_last, subclasses, late)

    def last_step(self) -> CallOnLoad:
        """Return what to pickle after the arguments: all that the user has registered.

        That is reducers, start hooks, fork hooks, signal handlers and virtual subclasses. The child
        passes them on to its own children.
        """
        job, roots = job_state.current(), self._destination.roots
        callbacks = hooks_and_signals.registration_step(origins.main_globals(), roots)
        virtual = [CallOnLoad(_register_virtual_subclass, *pair) for pair in job.virtual_subclasses]
        reducers = list(job.reducers.items())
        return CallOnLoad(_finish_loading, reducers, job.start_hooks, callbacks, virtual)

    def early_state(self) -> EarlyState:
        """Return what the child applies first. Call this once the main pickle is complete."""
        destination = self._destination
        destination.reduce_library_object = None
        # What this process was sent for a library that it has not imported is passed on unchanged.
        settings, packages, uncompared = {}, {}, {}
        if received := job_state.current().pending_patches:
            settings, packages = received.native_settings, received.packages
            uncompared = received.uncompared
        for_loader = isinstance(destination, ToLoaderWorker)
        return EarlyState(
            native_settings.capture(destination.is_remote, for_loader, settings),
            {**packages, **self._patch.early},
            {**self._uncompared, **uncompared},
            {name: name in self.held_back for name in this_process.costly_modules.copy()},
        )


def _report_lost_changes(lost: list[str]) -> None:
    # A library may have made the change, so the words do not put it down to the user.
    print_new_items(
        "these values inside libraries cannot be sent to child processes, which will use each "
        "library's default instead",
        lost,
        LIBRARY_CHANGE_FIX,
    )


# The child's side


@dataclass
class EarlyState:
    """The state that holds none of the user's code, and is applied before any of that is loaded."""

    settings: dict[str, bytes]  # from `native_settings.capture`
    packages: dict[str, bytes]  # a pickled PackagePatch for each
    uncompared: dict[str, str]  # the modules that the baseline lacks, each with the reason
    costly: dict[str, bool]  # the modules with large patches, each with whether that is held back

    def apply(self) -> None:
        pending = pending_patches()
        for name, value in self.settings.items():
            pending.on_import(
                native_settings.SETTINGS[name].module, native_settings.apply, name, value
            )
        for module, why in self.uncompared.items():
            pending.on_import(module, _report_uncompared, module, why)
        for module, is_held_back in self.costly.items():
            if is_held_back:
                pending.on_import(module, _fetch_held_back_patch, module)
                pending.postponed_imports.append(module)
            else:
                pending.on_import(module, job_state.current().report_patches_used, module)
        pending.native_settings, pending.uncompared = self.settings, self.uncompared
        pending.packages.update(self.packages)
        pending.catch_up()


def _report_uncompared(module: str, why: str) -> None:
    job_state.current().notify(
        f"child processes use {module} with its default settings. Changes to it could not be "
        f"looked for, because importing it in a new process failed ({why}).\n"
        f"{LIBRARY_CHANGE_FIX}"
    )


def _record_subclasses(subclasses: list[Any]) -> None:
    job_state.current().listed_subclasses.update(c for c in subclasses if issubclass(type(c), type))


def _apply_late(
    entries: list[PatchEntry], hidden: dict[Location, Any], logging: LoggingState | None
) -> None:
    pending_patches().apply_entries(entries)
    pending_patches().apply_hidden_values(hidden)
    if logging:
        logging_state.apply(logging)


def _register_virtual_subclass(abstract: Any, subclass: type) -> None:
    abstract.register(subclass)
    job_state.current().virtual_subclasses[abstract, subclass] = False


def _finish_loading(reducers: list[tuple[Any, Any]], start_hooks: list[Any], *_steps: Any) -> None:
    """Install the user's reducers and start hooks. Unpickling `_steps` has registered the rest."""
    job = job_state.current()
    # A class that cannot be imported here has become a placeholder.
    job.reducers.update(pair for pair in reducers if issubclass(type(pair[0]), type))
    job.start_hooks = start_hooks
    pending_patches().release_fork_hooks()


# Held-back patches
#
# A module's large patch is sent with the first start that finds it. If no DataLoader worker imports
# that module then, later starts hold the patch back, and a worker that does import it asks the
# parent. That worker gets what each location held at its start, but with any edits made inside
# those objects since. After that, workers get the patch at their start again.


def note_used_by_worker(modules: Collection[str]) -> None:
    """Record that a worker needs these modules, so that their patches are never held back."""
    this_process.modules_of_workers.update(modules, map(library_modules.package_of, modules))


def pickle_held_back_patch(module: str, diff: LibraryDiff, dump: Callable[[Any], Any]) -> bytes:
    """Answer a worker's request. `diff` has the held-back entries, and `dump` pickles late ones."""
    builder = PatchBuilder(diff, ToLoaderWorker())
    patch = builder.build()
    _report_lost_changes(builder.lost_changes())
    return pickle.dumps((patch.early[module], bytes(dump(patch.late))))


def held_back_error_message(module: str, error: Exception) -> str:
    """Return the answer for a worker, if `pickle_held_back_patch` has failed."""
    return (
        f"A worker imported {module}, but could not be sent the notebook's changes to it "
        f"({describe_error(error)}). Run the cell again: from now on, workers get them as they "
        "start."
    )


def _fetch_held_back_patch(module: str) -> None:
    """Ask the parent for the patch of a module that this worker has just imported, and apply it."""
    job = job_state.current()
    answer = job.fetch_patches(module) if job.is_spawned else None
    if not isinstance(answer, bytes):
        why = str(answer or "") or (
            f"Your dataset started a process that imported {module}, and that process cannot get "
            f"the notebook's changes to {module}. Import it in __getitem__ or __iter__, before you "
            "start the process."
        )
        job.notify(why)  # a dataset may skip the sample, and go on without the changes
        raise NotShippableError(why)
    early, late = pickle.loads(answer)
    pending_patches().apply_package(module, pickle.loads(early))
    pending_patches().apply_entries(pickle.loads(late))
