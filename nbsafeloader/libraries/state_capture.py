"""Everything in this room, in the order in which a child must take it on.

Large changes to a module that no worker has imported are pickled only if one asks for them.

They are sent with the first start that finds them. If no worker imports their module then, later
ones must ask. Such a worker gets what each place held at its start, with any edits made inside
those objects since. After that, workers get them as they start again.
"""

from __future__ import annotations

import functools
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
    patch_applier,
    source_assignments,
)
from nbsafeloader.libraries.diff_entries import Location
from nbsafeloader.libraries.differ import LibraryDiff
from nbsafeloader.libraries.patch_builder import PatchBuilder
from nbsafeloader.pickling import classes, hooks_and_signals, job_state
from nbsafeloader.pickling.destination import Destination, ToLoaderWorker


@dataclass
class EarlyState:
    """Holds none of the user's code, and is applied before any is loaded."""

    native: dict[str, bytes]
    packages: dict[str, bytes]
    uncompared: dict[str, str]
    costly: dict[str, bool]  # modules, each with whether its changes have been held back

    def apply(self) -> None:
        waiting = patch_applier.pending_patches()
        for name, value in self.native.items():
            actions = waiting.on_import.setdefault(native_settings.SETTINGS[name].module, [])
            actions.append(functools.partial(native_settings.apply, name, value))
        for name, why in self.uncompared.items():
            waiting.on_import.setdefault(name, []).append(
                functools.partial(_give_notice, name, why)
            )
        for name, is_held_back in self.costly.items():
            action = (
                _fetch_held_back_patch if is_held_back else job_state.current().report_patches_used
            )
            waiting.on_import.setdefault(name, []).append(functools.partial(action, name))
        waiting.put_off += filter(self.costly.get, self.costly)
        waiting.settings, waiting.uncompared = self.native, self.uncompared
        waiting.packages.update(self.packages)
        waiting.catch_up()


class StateCapture:
    """The state of this process, for one packing."""

    def __init__(self, survey: LibraryDiff, destination: Destination) -> None:
        self._destination = destination
        found = [*survey.entries, *source_assignments.values_equal_to_baseline(survey)]
        sender = PatchBuilder(LibraryDiff(survey.differ, found), destination)
        self._changes, self._uncompared = sender.build(), survey.differ.baseline.uncompared()
        self._logging = None if destination.is_remote else logging_state.capture(sender)
        sender.tell_what_is_missed()
        parents = job_state.current().pending_patches
        self._properties = source_assignments.hidden_values(parents.properties if parents else [])
        destination.library_type_ids = survey.differ.kinds
        destination.reduce_library_object = sender.reference_to
        self.held_back = self._changes.held_back
        self.references = sender.references_to_containers()
        print_new_items(
            "a TorchFunctionMode or TorchDispatchMode that is active here will not be active in "
            "child processes",
            torch_private.active_modes(),
            "If they need it, enter it in the code that they run.",
        )

    def first_step(self) -> CallOnLoad:
        entries, destination = self._changes.late, self._destination
        changed = [*(change.place for change, _, _ in entries), *self._properties]
        destination.definitions.libraries.update(dict.fromkeys(place[0] for place in changed))
        late = CallOnLoad(_apply_late, entries, self._properties, self._logging)
        return CallOnLoad(
            return_last, CallOnLoad(_note_listed, classes.subclasses_listed_by_libraries()), late
        )

    def last_step(self) -> CallOnLoad:
        """What the user has registered, with us or with Python. Its own children get it in turn."""
        job = job_state.current()
        callbacks = hooks_and_signals.registration_step(
            origins.main_globals(), self._destination.roots
        )
        virtual = [CallOnLoad(_register_virtual, *pair) for pair in job.virtual_subclasses]
        return CallOnLoad(
            _register_all, list(job.reducers.items()), job.start_hooks, callbacks, virtual
        )

    def early_state(self) -> EarlyState:
        """Call it once the pickle is complete."""
        destination, parents = self._destination, job_state.current().pending_patches
        destination.reduce_library_object = None
        # What this process was sent, and has not imported, goes on as it came.
        settings, packages = (parents.settings, parents.packages) if parents else ({}, {})
        return EarlyState(
            native_settings.capture(
                destination.is_remote, isinstance(destination, ToLoaderWorker), settings
            ),
            {**packages, **self._changes.early},
            {**self._uncompared, **(parents.uncompared if parents else {})},
            {name: name in self.held_back for name in this_process.costly_modules.copy()},
        )


def _give_notice(module: str, why: str) -> None:
    job_state.current().notify(
        f"child processes use {module} with its default settings. Changes to it could not be "
        f"looked for, because importing it in a new process failed ({why}).\n"
        f"{LIBRARY_CHANGE_FIX}"
    )


def _note_listed(subclasses: list[Any]) -> None:
    job_state.current().listed_subclasses.update(c for c in subclasses if issubclass(type(c), type))


def _apply_late(
    entries: list[patch_applier.PatchEntry],
    properties: dict[Location, Any],
    logging: tuple[Any, ...] | None,
) -> None:
    patch_applier.pending_patches().apply(entries)
    patch_applier.pending_patches().assign(properties)
    if logging:
        logging_state.apply(logging)


def _register_virtual(abstract: Any, subclass: type) -> None:
    abstract.register(subclass)
    job_state.current().virtual_subclasses[abstract, subclass] = False


def _register_all(reducers: list[tuple[Any, Any]], start_hooks: list[Any], *_steps: Any) -> None:
    job = job_state.current()
    # A class that cannot be imported here has become a stand-in.
    job.reducers.update(pair for pair in reducers if issubclass(type(pair[0]), type))
    job.start_hooks = start_hooks
    patch_applier.pending_patches().run_fork_hooks()


_IN_A_FORK = (
    "Your dataset started a process that imported {0}, and that process cannot get the "
    "notebook's changes to {0}. Import it in __getitem__ or __iter__, before you start the "
    "process."
)


def note_used_by_worker(modules: Collection[str]) -> None:
    """A worker needs these."""
    this_process.modules_of_workers.update(modules, map(library_modules.package_of, modules))


def pickle_held_back_patch(module: str, survey: LibraryDiff, dump: Callable[[Any], Any]) -> bytes:
    """`survey` has the differences that were held back, and `dump` pickles the user's code."""
    changes = (sender := PatchBuilder(survey, ToLoaderWorker())).build()
    sender.tell_what_is_missed()
    return pickle.dumps((changes.early[module], bytes(dump(changes.late))))


def held_back_error_message(module: str, error: Exception) -> str:
    return (
        f"A worker imported {module}, but could not be sent the notebook's changes to it "
        f"({describe_error(error)}). Run the cell again: from now on, workers get them as they start."
    )


def _fetch_held_back_patch(module: str) -> None:
    """In a worker that has just imported it."""
    job = job_state.current()
    answer = job.fetch_patches(module) if job.is_spawned else None
    if not isinstance(answer, bytes):
        why = str(answer or _IN_A_FORK.format(module))
        job.notify(why)  # a dataset may skip the sample, and go on without the changes
        raise NotShippableError(why)
    early, late = pickle.loads(answer)
    patch_applier.pending_patches().take_on(module, pickle.loads(early))
    patch_applier.pending_patches().apply(pickle.loads(late))
