"""Remember the values that a definition read as it ran, without stopping `del` from freeing them.

In `def scale(x, by=GAIN)`, a file must use the value that GAIN had when the `def` ran, although the
name may have been rebound since. contents.py can restore a small value from its source text. Any
other needs the object itself, which is kept here.
"""

from __future__ import annotations

import enum
import re
import weakref
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

from nbsafeloader.base.objects import object_graph

UNKNOWN = object()  # in place of a value that has been freed, or was never seen
_SMALL_BYTES = 100_000
_PLAIN_THOUGH_WEAKLY_REFERABLE = (set, frozenset, enum.Enum, re.Pattern)
_DEFINITION_DEPTH = 4  # a class, a static method, its function, the defaults, one of them


class RememberedValue:
    """The value of a global as a definition read it, held weakly where Python allows that.

    A list or a dict allows no weak reference. Such a value is held (`is_held`) for as long as the
    global holds it too, and `release` must be called before the global lets go.
    """

    def __init__(self, name: str, value: Any, reader: Callable[[], Any]) -> None:
        """`reader` returns the definition that read the value."""
        self.name, self._reader = name, reader
        is_code = object_graph.is_code(value)
        is_small = type(value) in object_graph.SCALAR_TYPES and _is_harmless_to_hold(value)
        self.is_held = not (is_code or is_small or type(value).__weakrefoffset__)
        self.value: Callable[[], Any] = (lambda: value) if is_code else weakly(value)

    def release(self, substitute: Callable[[Any], Any]) -> None:
        """Stop holding the value, unless holding it is harmless.

        If the definition itself holds the value, it is looked up there from now on. Otherwise
        `substitute(value)` is remembered in its place.
        """
        value, reader, self.is_held = self.value(), self._reader, False
        if _is_harmless_to_hold(value):
            return
        if any(part is value for part in _parts_of(reader())):  # such as a default argument
            key = id(value)
            self.value = lambda: next((p for p in _parts_of(reader()) if id(p) == key), UNKNOWN)
        else:
            remembered = substitute(value)
            self.value = lambda: remembered


def weakly(value: Any) -> Callable[[], Any]:
    """Return a function that returns the value, or UNKNOWN once the value has been freed.

    A value whose type allows no weak reference is held strongly.
    """
    try:
        reference = weakref.ref(value)
    except TypeError:
        return lambda: value
    return lambda: UNKNOWN if (alive := reference()) is None else alive


def _is_harmless_to_hold(value: Any) -> bool:
    """Return whether a value is small, and holds nothing whose freeing anyone could notice."""
    return object_graph.total_size(value, _SMALL_BYTES) <= _SMALL_BYTES and all(
        not type(part).__weakrefoffset__ or issubclass(type(part), _PLAIN_THOUGH_WEAKLY_REFERABLE)
        for _, part in object_graph.walk({"": value}, through_code=False)
    )


def _parts_of(owner: Any, depth: int = _DEFINITION_DEPTH) -> Iterator[Any]:
    """Yield what a definition itself holds, as opposed to the globals that it names."""
    for (form, name), part in object_graph.all_parts(owner) if depth else ():
        if form != "global":
            yield part
            is_defaults = form == ".{}" and name in ("__defaults__", "__kwdefaults__")
            if is_defaults or type(part) in (FunctionType, staticmethod, classmethod, property):
                yield from _parts_of(part, depth - 1)
