"""Reads back what the user's source assigns to libraries, as in `library.config.level = 3`.

The parent does this because a diff can miss such an assignment in two ways. A property may keep its
value in C. And the baseline may hold the same value by chance, where a child's import will not.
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
from nbsafeloader.libraries.raw_access import ABSENT
from nbsafeloader.pickling import source_facts


def with_assigned_values(diff: LibraryDiff) -> LibraryDiff:
    """Return the diff that a start sends: `diff`, and each assigned scalar that it lacks."""
    known, entries = {each.location for each in diff.entries}, [*diff.entries]
    for assigned in dict.fromkeys(_assigned_locations()):
        with contextlib.suppress(Exception):  # the attribute has gone, or a getter raises
            owner, name = owner_of(assigned), assigned[-1]
            value, of_owner = raw_access.attributes(owner)[name], diff.differ.location_of(owner)
            if of_owner and is_plain(value) and (location := (*of_owner, name)) not in known:
                before = Fingerprinter().fingerprint(value)
                entries.append(DiffEntry(location, owner, before, value))
    return LibraryDiff(diff.differ, entries)


def hidden_values(inherited: list[Location]) -> dict[Location, Any]:
    """Return the present value of each assigned attribute of a library that no diff can see.

    `inherited` has the locations whose hidden values this process was sent by its own parent.
    """
    values = {}
    for location in dict.fromkeys([*inherited, *_assigned_locations()]):
        with contextlib.suppress(Exception):  # the attribute has gone, or a getter raises
            owner, name = owner_of(location), location[-1]
            is_compared = library_modules.are_instances_compared(type(owner).__module__)
            visible = raw_access.attributes(owner) if is_compared else {}
            value = read_attribute(owner, name)
            is_a_generator = random_seeds.engine_of(owner) is not None  # whose state is compared
            if _is_hidden(location, owner, value, visible) and not is_a_generator:
                values[location] = value
    return values


def _is_hidden(location: Location, owner: Any, value: Any, visible: dict[str, Any]) -> bool:
    """Whether a diff, which sees the `visible` attributes of `owner`, would miss `value`."""
    name = location[-1]
    if type(value) in object_graph.SCALAR_TYPES:
        return visible.get(name, ABSENT) is not value
    cls = owner if issubclass(type(owner), type) else type(owner)
    member = inspect.getattr_static(cls, name, ABSENT)
    is_in_the_class = member is not ABSENT and not inspect.isdatadescriptor(member)
    return not (name in visible or is_in_the_class or library_modules.is_code_only(location[0]))


def owner_of(location: Location) -> Any:
    """Return the object that has a location's last attribute, calling any getters on the way."""
    return functools.reduce(read_attribute, location[1:-1], sys.modules[location[0]])


def read_attribute(owner: Any, name: str) -> Any:
    """Return the stored attribute if there is one, and otherwise what its getter gives."""
    if not issubclass(type(owner), type) and name in (stored := raw_access.namespace(owner)):
        return stored[name]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # if it is deprecated, the assignment has warned already
        return getattr(owner, name)


def _assigned_locations() -> Iterator[Location]:
    """Yield each target of an assignment that begins with a compared module or class."""
    for namespace, (first, *names) in source_facts.dotted_targets():
        root: Any = namespace.get(first)
        if issubclass(type(root), ModuleType):
            module = str(origins.namespace_of(root).get("__name__"))
            while len(names) > 1 and f"{module}.{names[0]}" in sys.modules:
                module += f".{names.pop(0)}"
        elif issubclass(type(root), type):
            module, names = str(root.__module__), [*root.__qualname__.split("."), *names]
        else:
            continue
        if library_modules.is_compared(module):
            yield module, *names
