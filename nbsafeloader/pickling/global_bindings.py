"""Give a value that has not arrived whole the handles that its module's file has made here.

The flags that say whether those have been set up stay the file's too. A handle that a cell has
assigned is another than the file's, so it stays a stand-in.

When a global that arrives replaces the one that is here.

A long-lived child gets the same global with many tasks. It must take a rebinding by its parent,
and must not lose what its own code has assigned. So each binding carries a stamp, which changes
only when the sender rebinds the name.
"""

from __future__ import annotations

import collections
import importlib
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

_SEARCHED_PARTS = 200
# A copy of one of these would not be the one that the file's threads use.
_MACHINERY = ("threading", "_thread", "queue", "_queue", "multiprocessing", "asyncio", "socket")


def laid_over(made: Any, sent: Any, outer: tuple[int, ...] = ()) -> Any:
    """`made`, changed to match `sent` but for its handles. In place, since others may hold it."""
    if type(sent) is Placeholder:
        return sent if problem_of(sent).is_assigned else made
    if _label(sent) != _label(made) or id(sent) in outer:
        return sent if id(sent) not in outer and _is_assigned(sent) else made
    if type(sent) is MethodType:
        owner = laid_over(made.__self__, sent.__self__, outer)
        return MethodType(sent.__func__, owner)
    outer = (*outer, id(sent))
    if issubclass(type(made), tuple):
        return tuple.__new__(type(sent), _elements(made, sent, outer))
    if issubclass(type(made), dict):
        entries = _entries(dict(made), dict(sent), (), outer)
        made.clear()
        made.update(entries)
    elif issubclass(type(made), (list, set, collections.deque)):
        elements = _elements(made, sent, outer)
        made.clear()
        (made.update if issubclass(type(made), set) else made.extend)(elements)
    own, methods = attributes.read_all(made), attributes.methods_of(type(sent).__mro__)
    attributes.write(made, held := _entries(own, attributes.read_all(sent), methods, outer))
    if not any(map(attributes.defines_pickling, type(sent).__mro__[:-1])):  # or it drops some
        for name in own.keys() - held.keys():
            object.__delattr__(made, name)
    return made


def has_a_placeholder(value: Any) -> bool:
    return bool(_placeholders_in(value))


def _entries(
    made: dict[Any, Any], sent: dict[Any, Any], methods: Iterable[Any], outer: tuple[int, ...]
) -> dict[Any, Any]:
    """A handle that the file has not made is left out, so that its code opens one."""
    lacking = {key for key, part in sent.items() if has_a_placeholder(part)}
    flags = code_analysis.init_flags_of(lacking, methods)
    found = {}
    for key, part in sent.items():
        if key in lacking and key in made:
            found[key] = laid_over(made[key], part, outer)
        elif key in made and (
            key in flags or origins.is_in_packages(type(part).__module__, _MACHINERY)
        ):
            found[key] = made[key]
        elif key not in flags and (key not in lacking or _is_assigned(part)):
            found[key] = part
    # The file's handles may have other keys, such as serial numbers.
    return found if lacking <= found.keys() else {**made, **found}


def _elements(made: Any, sent: Any, outer: tuple[int, ...]) -> list[Any]:
    """Handles are paired in order by their class, since others may have been put among them."""
    unpaired, found = dict(enumerate(made)), []
    for index, part in enumerate(sent):
        if not has_a_placeholder(part):
            found.append(part)
            continue
        alike = (at for at, each in unpaired.items() if _label(each) == _label(part))
        if (at := next(alike, index if len(made) == len(sent) else None)) in unpaired:
            found.append(laid_over(unpaired.pop(at), part, outer))
        elif _is_assigned(part):
            found.append(part)
    return found


def _label(value: Any) -> tuple[str, str]:
    if type(value) is Placeholder:
        return problem_of(value).type_label
    return str(type(value).__module__), type(value).__qualname__


def _is_assigned(value: Any) -> bool:
    return any(problem_of(each).is_assigned for each in _placeholders_in(value))


def _placeholders_in(value: Any) -> list[Placeholder]:
    if type(value) in object_graph.SCALAR_TYPES or object_graph.is_code(value):
        return []
    nearby = object_graph.nearest_objects({"": value}, _SEARCHED_PARTS, through_code=False)
    return [part for part in nearby if type(part) is Placeholder]


class BindingVersions:
    """The sender's side. A value that allows no weak reference is held, to tell it from the next.

    Any thread may stamp. Dropping takes no lock, and at worst costs a stamp that was not needed.
    """

    def __init__(self) -> None:
        self._lock, self._count = threading.RLock(), itertools.count()
        self._given: dict[GlobalKey, tuple[dict[str, Any], Callable[[], Any], BindingVersion]] = {}

    def version_of(self, namespace: dict[str, Any], name: str) -> BindingVersion:
        key, value = (id(namespace), name), namespace[name]
        with self._lock:
            given = self._given.get(key)
            if given is None or given[1]() is not value:
                stamp = os.getpid(), next(self._count)
                given = self._given[key] = namespace, _hold(value), stamp
        return given[2]

    def drop_rebound(self) -> None:
        for key, (namespace, held, _) in list(self._given.items()):
            if namespace.get(key[1], self) is not held():
                self._given.pop(key, None)

    def drop_all(self) -> None:
        self._given.clear()


def bind(
    namespace: dict[str, Any], name: str, sent: BindingVersion | None, value: Any, whole: bool
) -> None:
    job, key = job_state.current(), (id(namespace), name)
    if name in namespace and type(namespace[name]) is not Placeholder:
        if key not in job.made_by_import:
            if not _is_newer(sent, job.binding_versions.get(key)):
                return
        elif namespace[name] is not job.made_by_import[key]:
            return
        elif whole and not has_a_placeholder(value):  # which another global may have brought
            job.replaced[key] = job.made_by_import.pop(key)
        else:
            if key not in job.binding_versions or _is_newer(sent, job.binding_versions[key]):
                _keep_what_the_file_made(namespace, name, value)
            job.binding_versions[key] = sent
            return
    namespace[name] = value
    job.binding_versions[key] = sent


def _keep_what_the_file_made(namespace: dict[str, Any], name: str, incomplete: Any) -> None:
    job = job_state.current()
    key = id(namespace), name
    namespace[name] = job.made_by_import[key] = laid_over(namespace[name], incomplete)
    own = [f for f in namespace.values() if type(f) is FunctionType and f.__globals__ is namespace]
    for flag in code_analysis.init_flags_of({name}, own):
        job.made_by_import.pop(key := (id(namespace), flag), None)
        if key in job.replaced:
            namespace[flag] = job.replaced.pop(key)


def mark_made_by_import(namespace: dict[str, Any]) -> None:
    """An import made these values. The parent's replace them, if they arrive whole."""
    made = {(id(namespace), name): value for name, value in namespace.items()}
    job_state.current().made_by_import.update(made)


def drop_others(namespace: dict[str, Any], names: list[str]) -> None:
    """What the file has made here, and the parent has deleted."""
    made = job_state.current().made_by_import
    for name in namespace.keys() - names:
        if made.get((id(namespace), name), made) is namespace[name]:
            del namespace[name]


def bind_import(namespace: dict[str, Any], name: str, sender: int) -> None:
    """`import name`, with a stamp that is older than any of the sender's."""
    bind(namespace, name, (sender, -1), importlib.import_module(name), True)


def _is_newer(sent: BindingVersion | None, before: BindingVersion | None) -> bool:
    return sent is not None and before is not None and sent[0] == before[0] and sent > before


def _hold(value: Any) -> Callable[[], Any]:
    try:
        reference = weakref.ref(value)
    except TypeError:
        return lambda: value
    # A dead reference gives None, which the name may have been rebound to.
    return lambda: reference if (alive := reference()) is None else alive
