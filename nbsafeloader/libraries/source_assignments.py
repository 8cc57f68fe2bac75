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

from nbsafeloader.base.objects import object_graph, origins, random_seeds
from nbsafeloader.libraries import library_modules, raw_access
from nbsafeloader.libraries.diff_entries import DiffEntry, Location, is_plain
from nbsafeloader.libraries.differ import LibraryDiff
from nbsafeloader.libraries.fingerprints import Fingerprinter
from nbsafeloader.pickling import source_text


def hidden_values(inherited: list[Location]) -> dict[Location, Any]:
    """The present value of each assigned attribute of a library that no comparison sees."""
    found = {}
    for place in dict.fromkeys([*inherited, *_places()]):
        with contextlib.suppress(Exception):  # it has gone, or its getter refuses
            owner, name = owner_of(place), place[-1]
            held = (
                raw_access.attributes(owner)
                if library_modules.has_settings(type(owner).__module__)
                else {}
            )
            if type(value := read(owner, name)) in object_graph.SCALAR_TYPES:
                is_hidden = held.get(name, raw_access.ABSENT) is not value
            else:
                home = owner if issubclass(type(owner), type) else type(owner)
                member = inspect.getattr_static(home, name, raw_access.ABSENT)
                is_inherited = member is not raw_access.ABSENT and not inspect.isdatadescriptor(
                    member
                )
                is_seen = name in held or is_inherited
                is_hidden = not (is_seen or library_modules.is_code_only(place[0]))
            if is_hidden and random_seeds.engine_of(owner) is None:  # its state is compared
                found[place] = value
    return found


def values_equal_to_baseline(survey: LibraryDiff) -> list[DiffEntry]:
    """The assigned numbers and texts that equal the baseline's. A child's import may not."""
    noticed, found = {each.location for each in survey.entries}, []
    for place in dict.fromkeys(_places()):
        with contextlib.suppress(Exception):  # it has gone, or its getter refuses
            owner, name = owner_of(place), place[-1]
            value, home = raw_access.attributes(owner)[name], survey.differ.place_of(owner)
            if home and is_plain(value) and (*home, name) not in noticed:
                found.append(DiffEntry((*home, name), owner, Fingerprinter().token(value), value))
    return found


def owner_of(place: Location) -> Any:
    return functools.reduce(read, place[1:-1], sys.modules[place[0]])


def read(owner: Any, name: str) -> Any:
    if not issubclass(type(owner), type) and name in (stored := raw_access.namespace(owner)):
        return stored[name]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that it is deprecated, as the assignment was told
        return getattr(owner, name)


def _places() -> Iterator[Location]:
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
        if library_modules.is_compared(module):
            yield module, *steps
