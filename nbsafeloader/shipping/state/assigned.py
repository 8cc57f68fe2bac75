"""What the user's source assigns by a dotted name is read back, since a comparison may miss it.

A property may keep its value in C. And a baseline may hold by chance what the user has assigned.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import warnings
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from nbsafeloader.objects import origins, paths, random_generators
from nbsafeloader.shipping.code import source_text
from nbsafeloader.shipping.state import parts, scope
from nbsafeloader.shipping.state.differences import Difference, is_plain
from nbsafeloader.shipping.state.places import Place
from nbsafeloader.shipping.state.surveyor import Survey
from nbsafeloader.shipping.state.tokens import Reader


def properties(inherited: list[Place]) -> dict[Place, Any]:
    """The present value of each assigned attribute of a library that no comparison sees."""
    found = {}
    for place in dict.fromkeys([*inherited, *_places()]):
        with contextlib.suppress(Exception):  # it has gone, or its getter refuses
            owner, name = owner_of(place), place[-1]
            held = parts.attributes(owner) if scope.has_settings(type(owner).__module__) else {}
            if type(value := read(owner, name)) in paths.ATOMS:
                is_hidden = held.get(name, parts.ABSENT) is not value
            else:
                home = owner if issubclass(type(owner), type) else type(owner)
                member = inspect.getattr_static(home, name, parts.ABSENT)
                is_inherited = member is not parts.ABSENT and not inspect.isdatadescriptor(member)
                is_seen = name in held or is_inherited
                is_hidden = not (is_seen or scope.is_code_only(place[0]))
            if is_hidden and random_generators.engine_of(owner) is None:  # its state is compared
                found[place] = value
    return found


def unnoticed(survey: Survey) -> list[Difference]:
    """The assigned numbers and texts that equal the baseline's. A child's import may not."""
    noticed, found = {each.place for each in survey.differences}, []
    for place in dict.fromkeys(_places()):
        with contextlib.suppress(Exception):  # it has gone, or its getter refuses
            owner, name = owner_of(place), place[-1]
            value, home = parts.attributes(owner)[name], survey.surveyor.place_of(owner)
            if home and is_plain(value) and (*home, name) not in noticed:
                found.append(Difference((*home, name), owner, Reader().token(value), value))
    return found


def owner_of(place: Place) -> Any:
    return functools.reduce(read, place[1:-1], sys.modules[place[0]])


def read(owner: Any, name: str) -> Any:
    if not issubclass(type(owner), type) and name in (stored := parts.namespace(owner)):
        return stored[name]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that it is deprecated, as the assignment was told
        return getattr(owner, name)


def _places() -> Iterator[Place]:
    for namespace, (first, *steps) in source_text.dotted_targets():
        root: Any = namespace.get(first)
        if issubclass(type(root), ModuleType):
            module = str(origins.namespace_of(root).get("__name__"))
            while len(steps) > 1 and f"{module}.{steps[0]}" in sys.modules:
                module += f".{steps.pop(0)}"
        elif issubclass(type(root), type):
            module, steps = str(root.__module__), [*root.__qualname__.split("."), *steps]
        else:
            continue
        if scope.is_compared(module):
            yield module, *steps
