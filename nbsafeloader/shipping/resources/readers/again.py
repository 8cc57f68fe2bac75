"""Open a reader again in a child, and make sure that it is the same."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from nbsafeloader.base.errors import Obstacle
from nbsafeloader.objects import attributes, origins
from nbsafeloader.objects.steps import Reduced
from nbsafeloader.shipping import subclasses
from nbsafeloader.shipping.destination import Destination
from nbsafeloader.shipping.resources.readers.sources import Source

_NOTE = "_nbsafeloader_opened_with"

Describe = Callable[[Any], object]  # what a reader tells of itself, with a repr that can be trusted


def reduce_reader(
    reader: Any,
    destination: Destination,
    source: Source | None,
    describe: Describe,
    create: Callable[..., Any],
    *arguments: Any,
) -> Reduced:
    """It arrives as `create(*arguments)`, with the attributes that the user has added."""
    if not destination.gets_stand_ins:  # as in a library's cache, which must not get a failure
        raise Obstacle("it is an open reader")
    added = {
        name: value
        for name, value in origins.namespace_of(reader).items()
        if name != _NOTE and not subclasses.is_kept_by_library(type(reader), name)
    }
    source = source and source.sent_to(destination)
    given = source, create, arguments, describe, repr(describe(reader))
    return _open, given, added or None, None, None, attributes.put


def note(reader: Any, how_it_was_opened: Any) -> None:
    vars(reader)[_NOTE] = how_it_was_opened


def note_on(reader: Any) -> Any:
    if _NOTE not in vars(reader):
        raise Obstacle(
            "it was opened before nbsafeloader was loaded, so its arguments are not known",
            "Open it again, after %load_ext nbsafeloader or nbsafeloader.install().",
        )
    return vars(reader)[_NOTE]


def _open(
    source: Source | None,
    create: Callable[..., Any],
    arguments: tuple[Any, ...],
    describe: Describe,
    expected: str,
) -> Any:
    if source:
        source.verify()
    with source.in_its_folder() if source else contextlib.nullcontext():
        reader = create(*arguments)
    if repr(describe(reader)) != expected:
        raise Obstacle(
            "opening its file again gives a different reader: a setting or the file has changed"
        )
    return reader
