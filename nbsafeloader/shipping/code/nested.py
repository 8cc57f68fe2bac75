"""An object's state may itself be a pickle, which names the user's definitions."""

from __future__ import annotations

import contextlib
import pickletools
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from nbsafeloader.objects import origins
from nbsafeloader.objects.steps import Reduced, after
from nbsafeloader.shipping.code.definitions import Definitions


def with_names_bound(
    reduced: tuple[Any, ...], definitions: Definitions, pickles: Iterable[bytes] | None = None
) -> Reduced:
    """`reduced`, preceded by the definitions that `pickles`, or any near its top, will look up."""
    words = {word for inner in pickles or _pickles(reduced[1:3], 3) for word in _words(inner)}
    modules = [word for word in words if origins.is_user_module(word)]
    if not modules:
        return reduced
    for name in modules:
        space = definitions.space(origins.namespace_of(sys.modules[name]))
        definitions.need(space, sorted(word.partition(".")[0] for word in words))
    return after(definitions.flush(), reduced)


def words_about_main(values: Any, depth: int) -> set[str]:
    """All the names in those pickles among `values` that refer to `__main__`."""
    found = (inner for inner in _pickles(values, depth) if b"__main__" in inner)
    return {word.partition(".")[0] for inner in found for word in _words(inner)}


def _pickles(state: Any, depth: int) -> Iterator[bytes]:
    if type(state) is bytes:
        if state[:1] == b"\x80" and state[-1:] == b".":
            yield state
    elif depth and type(state) in (tuple, list, dict) and len(state) < 100:
        for part in list(state.values()) if type(state) is dict else state:
            if type(part) in (bytes, tuple, list, dict):
                yield from _pickles(part, depth - 1)


def _words(inner: bytes) -> Iterator[str]:
    if any(name.encode() in inner for name in origins.user_modules()):  # the parse is slow
        with contextlib.suppress(ValueError):  # it only looked like a pickle
            for _, argument, _ in pickletools.genops(inner):
                if isinstance(argument, str) and len(argument) < 200:
                    yield from argument.split()
