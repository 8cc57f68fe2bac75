"""Everything in this room, in the order in which a child must take it on."""

from __future__ import annotations

import contextlib
import types
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from nbsafeloader.base.patches import Patches
from nbsafeloader.objects.steps import Call
from nbsafeloader.shipping.pickler import Pickler
from nbsafeloader.shipping.state import libraries, logs, native
from nbsafeloader.shipping.state.places import Place

_in_force: list[Patches] = []


@dataclass
class Early:
    """Holds none of the user's code, and is applied before any is loaded."""

    native: dict[str, bytes]
    plain: dict[str, libraries.PlainData]

    def apply(self, patches: Patches) -> None:
        native.apply(self.native, patches)
        libraries.apply_plain(self.plain, patches)


def capture(pickler: Pickler) -> tuple[Early, Call]:
    """The early part, and a step for the start of the parcel's pickle."""
    options = pickler.options
    plain, places = libraries.capture(options.remote)
    for place, value in places:
        pickler.definitions.libraries[place.module] = None
        if hasattr(value, "__wrapped__") or type(value) is types.FunctionType:
            pickler.by_value.add(id(value))  # its name may lead to what it replaced
    early = Early(native.capture(options.remote, options.for_loader), plain)
    return early, Call(_apply_late, places, None if options.remote else logs.capture())


@contextlib.contextmanager
def applying_with(patches: Patches) -> Iterator[None]:
    _in_force.append(patches)
    try:
        yield
    finally:
        _in_force.pop()


def _apply_late(places: list[tuple[Place, Any]], logging: tuple[Any, ...] | None) -> None:
    libraries.apply_places(places, _in_force[-1])
    if logging:
        logs.apply(logging)
