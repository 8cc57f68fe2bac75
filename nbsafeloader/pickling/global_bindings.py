"""Decide, in the receiver, whether a global that arrives replaces the one that is there.

A long-lived child gets the same global with many tasks. It must follow a rebinding by its parent,
and must not lose what its own code has assigned. So each binding carries a version, which changes
only when the sender rebinds the name.

Say that a user's module has `service = Service(connect())`, and the connection cannot be sent. The
child then imports the module's file, and merges the two values of `service`. It keeps its own
connection and the initialisation flags that say whether that is set up, and takes the parent's
other attributes. A handle that a cell has assigned is not the file's, so its placeholder remains.
"""

from __future__ import annotations

import collections
import itertools
import os
import threading
import weakref
from collections.abc import Callable, Iterable
from types import FunctionType, MethodType
from typing import Any

from nbsafeloader.base.objects import attributes, code_analysis, object_graph, origins
from nbsafeloader.pickling import job_state
from nbsafeloader.pickling.job_state import BindingVersion, GlobalKey
from nbsafeloader.pickling.placeholders import Placeholder, problem_of

_MAX_SEARCHED_OBJECTS = 200
# A copy of a lock, queue or socket would not be the one that the imported module's threads use.
_CONCURRENCY_PACKAGES = tuple(
    "threading _thread queue _queue multiprocessing asyncio socket".split()
)


class BindingVersions:
    """The sender's record of each global's version, which changes when the name is rebound.

    A parent has one, for all its children. A value that allows no weak reference is held, to tell
    it from the next. Any thread may call it. Dropping takes no lock, and at worst costs a new
    version that was not needed.
    """

    def __init__(self) -> None:
        self._lock, self._count = threading.RLock(), itertools.count()
        # Each global's namespace, a reference to its value, and its version.
        self._known: dict[GlobalKey, tuple[dict[str, Any], Callable[[], Any], BindingVersion]] = {}

    def version_of(self, namespace: dict[str, Any], name: str) -> BindingVersion:
        key, value = (id(namespace), name), namespace[name]
        with self._lock:
            known = self._known.get(key)
            if known is None or known[1]() is not value:
                version = os.getpid(), next(self._count)
                known = self._known[key] = namespace, _reference_to(value), version
        return known[2]

    def drop_rebound(self) -> None:
        """Forget the globals that have been rebound or deleted, and so release their old values."""
        for key, (namespace, reference, _) in list(self._known.items()):
            if namespace.get(key[1], self) is not reference():
                self._known.pop(key, None)

    def drop_all(self) -> None:
        self._known.clear()


def _reference_to(value: Any) -> Callable[[], Any]:
    """Return a function that gives `value`, and that holds it weakly if its type allows."""
    try:
        reference = weakref.ref(value)
    except TypeError:
        return lambda: value
    # A dead reference must not give None, which the name may have been rebound to.
    return lambda: reference if (alive := reference()) is None else alive


def bind(
    namespace: dict[str, Any],
    name: str,
    version: BindingVersion | None,
    value: Any,
    is_complete: bool,
) -> None:
    """Take in one received global. `is_complete` is false if the sender left out a part of it."""
    job, key = job_state.current(), (id(namespace), name)
    if name in namespace and type(namespace[name]) is not Placeholder:
        if key not in job.made_by_import:
            if not _is_newer(version, job.binding_versions.get(key)):
                return
        elif namespace[name] is not job.made_by_import[key]:
            return  # this process's own code has assigned it since the import
        # Even a complete value may share a placeholder that came earlier, with another global.
        elif is_complete and not holds_placeholder(value):
            job.replaced_by_parent[key] = job.made_by_import.pop(key)
        else:
            if key not in job.binding_versions or _is_newer(version, job.binding_versions[key]):
                _merge_into_imported_global(namespace, name, value)
            job.binding_versions[key] = version
            return
    namespace[name] = value
    job.binding_versions[key] = version


def mark_made_by_import(namespace: dict[str, Any]) -> None:
    """Record that an import made these globals, so that the parent's values may replace them."""
    made = {(id(namespace), name): value for name, value in namespace.items()}
    job_state.current().made_by_import.update(made)


def delete_other_names(namespace: dict[str, Any], names_in_parent: list[str]) -> None:
    """Delete the globals that an import has made here, and that the parent has deleted."""
    made = job_state.current().made_by_import
    for name in namespace.keys() - names_in_parent:
        if made.get((id(namespace), name), made) is namespace[name]:
            del namespace[name]


def _is_newer(version: BindingVersion | None, before: BindingVersion | None) -> bool:
    """Only versions from the same sender can be compared."""
    if version is None or before is None:
        return False
    return version[0] == before[0] and version > before


def _merge_into_imported_global(namespace: dict[str, Any], name: str, incomplete: Any) -> None:
    """Keep the handles that the import made, and the initialisation flags that go with them."""
    job = job_state.current()
    merged = merge_keeping_handles(namespace[name], incomplete)
    namespace[name] = job.made_by_import[id(namespace), name] = merged
    own = [f for f in namespace.values() if type(f) is FunctionType and f.__globals__ is namespace]
    for flag in code_analysis.init_flags_of({name}, own):
        job.made_by_import.pop(key := (id(namespace), flag), None)
        if key in job.replaced_by_parent:
            namespace[flag] = job.replaced_by_parent.pop(key)


def merge_keeping_handles(imported: Any, sent: Any, outer: tuple[int, ...] = ()) -> Any:
    """Return `imported`, changed to match `sent` except where that has placeholders.

    The change is made in place, since other objects may hold `imported`. `outer` has the ids of
    the sent objects around this one, which stops a cycle.
    """
    if type(sent) is Placeholder:
        return sent if problem_of(sent).is_assigned else imported
    if _type_label(sent) != _type_label(imported) or id(sent) in outer:
        return sent if id(sent) not in outer and _holds_assigned_handle(sent) else imported
    if type(sent) is MethodType:
        owner = merge_keeping_handles(imported.__self__, sent.__self__, outer)
        return MethodType(sent.__func__, owner)
    outer = (*outer, id(sent))
    if issubclass(type(imported), tuple):
        return tuple.__new__(type(sent), _merge_elements(imported, sent, outer))
    if issubclass(type(imported), dict):
        entries = _merge_entries(dict(imported), dict(sent), (), outer)
        imported.clear()
        imported.update(entries)
    elif issubclass(type(imported), (list, set, collections.deque)):
        elements = _merge_elements(imported, sent, outer)
        imported.clear()
        (imported.update if issubclass(type(imported), set) else imported.extend)(elements)
    own, methods = attributes.read_all(imported), attributes.methods_of(type(sent).__mro__)
    merged = _merge_entries(own, attributes.read_all(sent), methods, outer)
    attributes.write(imported, merged)
    # An attribute that `sent` lacks was deleted by the parent, unless a pickling hook dropped it.
    if not any(map(attributes.defines_pickling, type(sent).__mro__[:-1])):
        for name in own.keys() - merged.keys():
            object.__delattr__(imported, name)
    return imported


def holds_placeholder(value: Any) -> bool:
    return bool(_placeholders_in(value))


def _merge_entries(
    imported: dict[Any, Any], sent: dict[Any, Any], methods: Iterable[Any], outer: tuple[int, ...]
) -> dict[Any, Any]:
    """A handle that the import has not made is left out, so that the module's code opens one."""
    incomplete = {key for key, part in sent.items() if holds_placeholder(part)}
    flags = code_analysis.init_flags_of(incomplete, methods)
    merged = {}
    for key, part in sent.items():
        if key in incomplete and key in imported:
            merged[key] = merge_keeping_handles(imported[key], part, outer)
        elif key in imported and (
            key in flags or origins.is_in_packages(type(part).__module__, _CONCURRENCY_PACKAGES)
        ):
            merged[key] = imported[key]
        elif key not in flags and (key not in incomplete or _holds_assigned_handle(part)):
            merged[key] = part
    # The import's handles may have other keys, such as serial numbers.
    return merged if incomplete <= merged.keys() else {**imported, **merged}


def _merge_elements(imported: Any, sent: Any, outer: tuple[int, ...]) -> list[Any]:
    """Handles are paired in order by their class, since other items may lie between them."""
    unpaired, merged = dict(enumerate(imported)), []
    for index, part in enumerate(sent):
        if not holds_placeholder(part):
            merged.append(part)
            continue
        alike = (at for at, each in unpaired.items() if _type_label(each) == _type_label(part))
        if (at := next(alike, index if len(imported) == len(sent) else None)) in unpaired:
            merged.append(merge_keeping_handles(unpaired.pop(at), part, outer))
        elif _holds_assigned_handle(part):
            merged.append(part)
    return merged


def _type_label(value: Any) -> tuple[str, str]:
    """Return the module and name of a value's type, or of the type that a placeholder replaces."""
    if type(value) is Placeholder:
        return problem_of(value).type_label
    return str(type(value).__module__), type(value).__qualname__


def _holds_assigned_handle(value: Any) -> bool:
    """Whether `value` holds the placeholder of something that a cell assigned into the module."""
    return any(problem_of(each).is_assigned for each in _placeholders_in(value))


def _placeholders_in(value: Any) -> list[Placeholder]:
    if type(value) in object_graph.SCALAR_TYPES or object_graph.is_code(value):
        return []
    nearby = object_graph.nearest_objects({"": value}, _MAX_SEARCHED_OBJECTS, through_code=False)
    return [part for part in nearby if type(part) is Placeholder]
