"""Everything in this room, in the order in which a child must take it on."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

from nbsafeloader.base import torch_private
from nbsafeloader.base.errors import IF_IT_IS_YOURS, say_new
from nbsafeloader.base.this_process import this_process
from nbsafeloader.objects import origins
from nbsafeloader.objects.steps import Call, last
from nbsafeloader.shipping import received
from nbsafeloader.shipping.code import registrations, unnamed
from nbsafeloader.shipping.destination import Destination, ToWorker
from nbsafeloader.shipping.state import assigned, incoming, logs, native, on_demand
from nbsafeloader.shipping.state.outgoing import Sender
from nbsafeloader.shipping.state.places import Place
from nbsafeloader.shipping.state.surveyor import Survey


@dataclass
class Early:
    """Holds none of the user's code, and is applied before any is loaded."""

    native: dict[str, bytes]
    packages: dict[str, bytes]
    uncompared: dict[str, str]
    costly: dict[str, bool]  # modules, each with whether its changes have been held back

    def apply(self) -> None:
        waiting = incoming.inheritance()
        for name, value in self.native.items():
            actions = waiting.on_import.setdefault(native.SETTINGS[name].module, [])
            actions.append(functools.partial(native.apply, name, value))
        for name, why in self.uncompared.items():
            waiting.on_import.setdefault(name, []).append(
                functools.partial(_give_notice, name, why)
            )
        for name, is_held_back in self.costly.items():
            action = on_demand.fetch if is_held_back else received.current().report_use
            waiting.on_import.setdefault(name, []).append(functools.partial(action, name))
        waiting.put_off += filter(self.costly.get, self.costly)
        waiting.settings, waiting.uncompared = self.native, self.uncompared
        waiting.packages.update(self.packages)
        waiting.catch_up()


class Ambience:
    """The state of this process, for one packing."""

    def __init__(self, survey: Survey, destination: Destination) -> None:
        self._destination = destination
        found = [*survey.differences, *assigned.unnoticed(survey)]
        sender = Sender(Survey(survey.surveyor, found), destination)
        self._changes, self._uncompared = sender.changes(), survey.surveyor.baseline.uncompared()
        self._logging = None if destination.is_remote else logs.capture(sender)
        sender.tell_what_is_missed()
        parents = received.current().inheritance
        self._properties = assigned.properties(parents.properties if parents else [])
        destination.library_kinds = survey.surveyor.kinds
        destination.reference_to = sender.reference_to
        self.held_back = self._changes.held_back
        self.references = sender.references_to_containers()
        say_new(
            "a TorchFunctionMode or TorchDispatchMode that is active here will not be active in "
            "child processes",
            torch_private.active_modes(),
            "If they need it, enter it in the code that they run.",
        )

    def first_step(self) -> Call:
        entries, destination = self._changes.late, self._destination
        changed = [*(change.place for change, _, _ in entries), *self._properties]
        destination.definitions.libraries.update(dict.fromkeys(place[0] for place in changed))
        late = Call(_apply_late, entries, self._properties, self._logging)
        return Call(last, Call(_note_listed, unnamed.subclasses_that_libraries_list()), late)

    def last_step(self) -> Call:
        """What the user has registered, with us or with Python. Its own children get it in turn."""
        job = received.current()
        callbacks = registrations.of(origins.main_globals(), self._destination.roots)
        virtual = [Call(_register_virtual, *pair) for pair in job.virtual_subclasses]
        return Call(_register_all, list(job.reducers.items()), job.start_hooks, callbacks, virtual)

    def early(self) -> Early:
        """Call it once the pickle is complete."""
        destination, parents = self._destination, received.current().inheritance
        destination.reference_to = None
        # What this process was sent, and has not imported, goes on as it came.
        settings, packages = (parents.settings, parents.packages) if parents else ({}, {})
        return Early(
            native.capture(destination.is_remote, isinstance(destination, ToWorker), settings),
            {**packages, **self._changes.early},
            {**self._uncompared, **(parents.uncompared if parents else {})},
            {name: name in self.held_back for name in this_process.costly_modules.copy()},
        )


def _give_notice(module: str, why: str) -> None:
    received.current().notify(
        f"child processes use {module} with its default settings. Changes to it could not be "
        f"looked for, because importing it in a new process failed ({why}).\n"
        f"{IF_IT_IS_YOURS}"
    )


def _note_listed(subclasses: list[Any]) -> None:
    received.current().listed_subclasses.update(c for c in subclasses if issubclass(type(c), type))


def _apply_late(
    entries: list[incoming.Entry], properties: dict[Place, Any], logging: tuple[Any, ...] | None
) -> None:
    incoming.inheritance().apply(entries)
    incoming.inheritance().assign(properties)
    if logging:
        logs.apply(logging)


def _register_virtual(abstract: Any, subclass: type) -> None:
    abstract.register(subclass)
    received.current().virtual_subclasses[abstract, subclass] = False


def _register_all(reducers: list[tuple[Any, Any]], start_hooks: list[Any], *_steps: Any) -> None:
    job = received.current()
    # A class that cannot be imported here has become a stand-in.
    job.reducers.update(pair for pair in reducers if issubclass(type(pair[0]), type))
    job.start_hooks = start_hooks
    incoming.inheritance().run_fork_hooks()
