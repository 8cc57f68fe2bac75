"""Everything in this room, in the order in which a child must take it on."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

from nbsafeloader.objects.steps import Call
from nbsafeloader.shipping import received
from nbsafeloader.shipping.destination import Destination, ToWorker
from nbsafeloader.shipping.state import incoming, logs, native, scope
from nbsafeloader.shipping.state.outgoing import Sender
from nbsafeloader.shipping.state.surveyor import Survey


@dataclass
class Early:
    """Holds none of the user's code, and is applied before any is loaded."""

    native: dict[str, bytes]
    packages: dict[str, bytes]

    def apply(self) -> None:
        waiting = incoming.inheritance()
        for name, value in self.native.items():
            actions = waiting.on_import.setdefault(native.SETTINGS[name].module, [])
            actions.append(functools.partial(native.apply, name, value))
        waiting.packages.update(self.packages)
        waiting.catch_up()


class Ambience:
    """The state of this process, for one packing."""

    def __init__(self, survey: Survey, destination: Destination) -> None:
        self._destination = destination
        sender = Sender(survey, destination)
        self._changes = sender.changes()
        destination.library_kinds, destination.reference_to = (
            survey.surveyor.kinds,
            sender.reference_to,
        )

    def first_step(self) -> Call:
        entries = self._changes.late
        homes = list(dict.fromkeys(change.place[0] for change, _, _ in entries))
        self._destination.definitions.libraries.update(dict.fromkeys(homes))
        return Call(_apply_late, entries, None if self._destination.is_remote else logs.capture())

    def last_step(self) -> Call:
        """Each register() and on_child_start(), which its own children get in turn."""
        job = received.current()
        return Call(_register_all, list(job.reducers.items()), job.start_hooks)

    def early(self) -> Early:
        """Call it once the pickle is complete."""
        destination, job = self._destination, received.current()
        libraries = destination.definitions.libraries
        for package in {*map(scope.package_of, libraries)} & self._changes.modules.keys():
            libraries.update(
                dict.fromkeys(self._changes.modules[package])
            )  # a warm one preloads them
        not_imported_here = job.inheritance.packages if job.inheritance else {}
        settings = native.capture(destination.is_remote, isinstance(destination, ToWorker))
        destination.reference_to = None
        return Early(settings, {**not_imported_here, **self._changes.early})


def _apply_late(entries: list[incoming.Entry], logging: tuple[Any, ...] | None) -> None:
    incoming.inheritance().apply(entries)
    if logging:
        logs.apply(logging)


def _register_all(reducers: list[tuple[Any, Any]], start_hooks: list[Any]) -> None:
    job = received.current()
    # A class that cannot be imported here has become a stand-in.
    job.reducers.update(pair for pair in reducers if issubclass(type(pair[0]), type))
    job.start_hooks = start_hooks
