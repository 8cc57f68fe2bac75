"""Capture what a value holds at one moment, and find the assignments that lead to a later capture.

This is how a file repeats a change such as `config.optimizer["lr"] = 0.1`. A capture keeps none of
the value alive, runs none of its code, and reads only its nearest parts.
"""

from __future__ import annotations

import collections
import io
import logging
import os
import sys
from dataclasses import dataclass, field
from typing import Any

from nbsafeloader.base.objects import attributes, object_graph, origins
from nbsafeloader.spawnable import literals
from nbsafeloader.spawnable.literals import NameOf, Snippet

NUMERICAL = ("torch", "numpy", "pandas", "scipy", "sklearn", "polars", "PIL")
_MOST_PARTS = 300
_LONGEST_OPEN_LIST = 30
_MOST_ITEMS = 10_000
_SMALL_ARRAY_BYTES = 8192
_NEVER_OPENED = (logging.Logger, type(os.environ), io.IOBase, os.PathLike)

Route = tuple[str, ...]  # the way from a value to a part, such as (".optimizer", "['lr']")


@dataclass(frozen=True)
class ValuePart:
    """One part of a captured value. Two captures of it are equal if it has not changed.

    A part is *open* if its own attributes or entries are captured as further parts.
    """

    identity: int | None  # its id(), or None if it cannot change in place
    # If it is open, its type or length; otherwise its source text, or a digest of its items.
    state: object
    kind: str = field(compare=False)  # "open", "list", "set", "data" or "other"
    snippet: Snippet | None = field(compare=False)  # None if it cannot be written as source


Contents = dict[Route, ValuePart]  # a capture. The value itself has the route ().


@dataclass(frozen=True)
class Edit:
    """One difference between two captures. A part that was added or removed has one side None."""

    route: Route
    before: ValuePart | None
    after: ValuePart | None

    @property
    def is_private(self) -> bool:
        """Whether the part lies inside a private attribute."""
        return any(step.startswith("._") for step in self.route[:-1])

    @property
    def holds_code(self) -> bool:
        """Whether the old or the new part refers to one of the notebook's definitions."""
        snippets = (p.snippet for p in (self.before, self.after) if p and p.kind != "open")
        return any(snippet and snippet.references for snippet in snippets)

    def statement(self, name: str) -> Snippet | None:
        """Return source that makes this change to the global `name`, or None if none can."""
        target = name + "".join(self.route)
        if self.is_private:
            return None
        if not self.after:
            return Snippet(f"del {target}")
        if not (snippet := self.after.snippet):
            return None
        is_in_place = self.before and self.before.identity == self.after.identity
        forms = {"list": "{0}[:] = {1}", "set": "{0}.clear()\n{0}.update({1})"}
        form = forms.get(self.after.kind if is_in_place else "", "{0} = {1}")
        return Snippet(form.format(target, snippet.text), snippet.imports, snippet.references)


def capture(value: Any, name_of: NameOf) -> Contents:
    """Return the value's nearest parts, breadth first, by their routes."""
    contents: Contents = {}
    waiting, seen = collections.deque[tuple[Route, Any]]([((), value)]), set[int]()
    while waiting:
        route, held = waiting.popleft()
        is_own_class = issubclass(type(held), type) and _is_opened_class(held, route)
        snippet = None if is_own_class else literals.to_source(held, name_of)
        parts_left = _MOST_PARTS - len(contents) - len(waiting)
        inner = None if id(held) in seen else _inner_parts(held, is_own_class, parts_left)
        if inner is None:
            contents[route] = _closed_part(held, snippet)
        else:
            seen.add(id(held))
            if type(held) is list:
                contents[route] = ValuePart(id(held), len(inner), "list", snippet)
            else:
                kind = "data" if _is_numerical(held) else "open"
                contents[route] = ValuePart(id(held), id(type(held)), kind, snippet)
            waiting += (((*route, step), part) for step, part in inner)
    return contents


def diff(before: Contents, after: Contents) -> list[Edit]:
    """Return the edits, outermost first, with none inside a part that is replaced or deleted."""
    found: dict[Route, Edit] = {}
    for route in sorted(before | after, key=len):
        is_covered = any(route[:length] in found for length in range(len(route)))
        if not is_covered and before.get(route) != after.get(route):
            found[route] = Edit(route, before.get(route), after.get(route))
    return list(found.values())


def revert_edit(edit: Edit, after: Contents, before: Contents) -> Contents:
    """Return `after` as it would be if this edit had not been made."""
    length = len(edit.route)
    kept = {route: part for route, part in after.items() if route[:length] != edit.route}
    return kept | {route: part for route, part in before.items() if route[:length] == edit.route}


def holds_data(contents: Contents) -> bool:
    """Return whether some part is a model, a large array, a frame or a file.

    Those can change in ways that a capture does not show.
    """
    return any(part.kind == "data" for part in contents.values())


def _is_opened_class(cls: type, route: Route) -> bool:
    """Return whether a class is the user's, and is the value itself or nested in it.

    A class that another value merely refers to is not a part of that value.
    """
    is_nested = not route or cls.__qualname__.endswith(route[-1])
    return is_nested and origins.is_user_module(cls.__module__)


def _inner_parts(value: Any, is_own_class: bool, parts_left: int) -> list[tuple[str, Any]] | None:
    """Return a value's attributes and entries, or None if it is not to be opened."""
    kind = type(value)
    if is_own_class:
        members = vars(value).copy().items()
        return [(f".{n}", m) for n, m in members if not n.startswith("__") or callable(m)]
    if kind is list:
        fits = len(value) <= min(parts_left, _LONGEST_OPEN_LIST)
        return [(f"[{index}]", item) for index, item in enumerate(value)] if fits else None
    is_library_data = _is_numerical(value) and not origins.is_user_module(kind.__module__)
    if object_graph.is_code(value) or is_library_data or issubclass(kind, _NEVER_OPENED):
        return None
    held = attributes.read_all(value)
    hidden = "_" if _is_numerical(value) else "__"  # such as a model's tables of parameters
    found = [
        (f".{name}", part)
        for name, part in held.items()
        if literals.is_identifier(name) and not name.startswith(hidden)
    ]
    if issubclass(kind, dict):
        keys = object_graph.list_atomically(dict.keys, value, parts_left + 1)
        if any(type(key) not in (str, int, bool) for key in keys):
            return None
        found += [(f"[{key!r}]", dict.get(value, key)) for key in keys]
    elif issubclass(kind, (*object_graph.SEQUENCE_TYPES, set)) or not (held or kind.__dictoffset__):
        return None
    return found if len(found) <= parts_left else None


def _closed_part(value: Any, snippet: Snippet | None) -> ValuePart:
    """Describe a value that is not opened, well enough to notice most changes to it."""
    kind = type(value)
    if snippet:
        label = kind.__name__ if kind in (list, set) else "other"
        return ValuePart(id(value) if kind in (list, set) else None, snippet.text, label, snippet)
    if _is_small_array(value):
        return ValuePart(id(value), repr(value.tolist()), "other", None)
    size, items = _first_items(value)
    inner = object_graph.nearest_objects({"": items[:20]}, 50, through_code=False) if items else ()
    is_data = any(_is_numerical(p) or issubclass(type(p), io.IOBase) for p in (value, *inner))
    digest = size, hash(tuple(map(id, items)))
    return ValuePart(id(value), digest, "data" if is_data else "other", None)


def _first_items(value: Any) -> tuple[int, list[Any]]:
    """Return a container's length and first items, without running a subclass's methods."""
    base: Any
    for base in (dict, set, *object_graph.SEQUENCE_TYPES):
        if issubclass(type(value), base):
            reader = dict.values if base is dict else base.__iter__
            return base.__len__(value), object_graph.list_atomically(reader, value, _MOST_ITEMS)
    return 0, []


def _is_numerical(value: Any) -> bool:
    kind = type(value)
    is_device_or_dtype = kind.__module__ == "torch" and kind.__name__ in ("device", "dtype")
    return not is_device_or_dtype and any(
        origins.is_in_packages(c.__module__, NUMERICAL) for c in kind.__mro__
    )


def _is_small_array(value: Any) -> bool:
    if type(value) is origins.find_loaded("torch", "Tensor"):
        is_plain = value.is_cpu and str(value.layout) == "torch.strided"
        is_plain &= str(sys.modules["torch"].get_default_dtype()) == "torch.float32"  # as on import
        if not is_plain or value.requires_grad or value.is_quantized or value.is_nested:
            return False
    elif type(value) is not origins.find_loaded("numpy", "ndarray") or value.dtype.hasobject:
        return False
    return object_graph.shallow_size(value) <= _SMALL_ARRAY_BYTES
