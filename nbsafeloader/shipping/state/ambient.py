"""Everything in this room, in the order in which a child must take it on."""

from __future__ import annotations

import types
from dataclasses import dataclass
from typing import Any

from nbsafeloader.base.patches import Patches
from nbsafeloader.objects.steps import Call
from nbsafeloader.shipping import received
from nbsafeloader.shipping.destination import Destination, ToWorker
from nbsafeloader.shipping.state import libraries, logs, native
from nbsafeloader.shipping.state.places import Place


@dataclass
class Early:
    """Holds none of the user's code, and is applied before any is loaded."""

    native: dict[str, bytes]
    plain: dict[str, libraries.PlainData]

    def apply(self, patches: Patches) -> None:
        native.apply(self.native, patches)
        libraries.apply_plain(self.plain, patches)


def capture(destination: Destination) -> tuple[Early, Call]:
    """The early part, and a step for the start of the parcel's pickle."""
    remote = destination.is_remote
    plain, places = libraries.capture(remote)
    for place, value in places:
        destination.definitions.libraries[place.module] = None
        if hasattr(value, "__wrapped__") or type(value) is types.FunctionType:
            destination.by_value.add(id(value))  # its name may lead to what it replaced
    early = Early(native.capture(remote, isinstance(destination, ToWorker)), plain)
    return early, Call(_apply_late, places, None if remote else logs.capture())


def registrations() -> Call:
    """A step that repeats each register(), for the child's own children and for its results."""
    return Call(_register_all, list(received.current().reducers.items()))


def _apply_late(places: list[tuple[Place, Any]], logging: tuple[Any, ...] | None) -> None:
    libraries.apply_places(places, received.current().changes)
    if logging:
        logs.apply(logging)


def _register_all(pairs: list[tuple[Any, Any]]) -> None:
    # A class that cannot be imported here has become a stand-in.
    received.current().reducers.update(pair for pair in pairs if issubclass(type(pair[0]), type))
