"""What a name meant when a definition read it. Remembering that must never stop `del` freeing."""

from __future__ import annotations

import enum
import re
import weakref
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

from nbsafeloader.base.objects import object_graph

UNKNOWN = object()
_SMALL_BYTES = 100_000
_PLAIN_THOUGH_WEAKLY_REFERABLE = (set, frozenset, enum.Enum, re.Pattern)
_DEFINITION_DEPTH = 4  # a class, a static method, its function, the defaults, one of them


class RememberedValue:
    """One value, referred to weakly where Python allows that.

    A list or a dict does not allow it. So that is held for as long as its name holds it too, and
    `release` comes before the name lets go.
    """

    def __init__(self, name: str, value: Any, reader: Callable[[], Any]) -> None:
        """`reader` gives the definition that read the value."""
        self.name, self._reader = name, reader
        is_slight = object_graph.is_code(value) or (
            type(value) in object_graph.SCALAR_TYPES and _is_harmless_to_hold(value)
        )
        self.is_held = not (is_slight or type(value).__weakrefoffset__)
        self._find: Callable[[], Any] = (
            (lambda: value) if object_graph.is_code(value) else weakly(value)
        )

    def value(self) -> Any:
        return self._find()

    def release(self, substitute: Callable[[Any], Any]) -> None:
        """`substitute` gives what to remember in place of a value that must go."""
        value, reader, self.is_held = self.value(), self._reader, False
        if _is_harmless_to_hold(value):
            return
        if any(part is value for part in _parts_of(reader())):  # such as a default argument
            key = id(value)
            self._find = lambda: next((p for p in _parts_of(reader()) if id(p) == key), UNKNOWN)
        else:
            remembered = substitute(value)
            self._find = lambda: remembered


def weakly(value: Any) -> Callable[[], Any]:
    """Or strongly, if its type allows no weak reference."""
    try:
        reference = weakref.ref(value)
    except TypeError:
        return lambda: value
    return lambda: UNKNOWN if (alive := reference()) is None else alive


def _is_harmless_to_hold(value: Any) -> bool:
    """Small, with no object inside whose end anyone could notice."""
    return object_graph.total_size(value, _SMALL_BYTES) <= _SMALL_BYTES and all(
        not type(part).__weakrefoffset__ or issubclass(type(part), _PLAIN_THOUGH_WEAKLY_REFERABLE)
        for _, part in object_graph.walk({"": value}, through_code=False)
    )


def _parts_of(owner: Any, depth: int = _DEFINITION_DEPTH) -> Iterator[Any]:
    """What a definition itself holds, as opposed to the globals that it names."""
    for (form, name), part in object_graph.all_parts(owner) if depth else ():
        if form != "global":
            yield part
            is_defaults = form == ".{}" and name in ("__defaults__", "__kwdefaults__")
            if is_defaults or type(part) in (FunctionType, staticmethod, classmethod, property):
                yield from _parts_of(part, depth - 1)
