"""Tell a setting from an initialisation flag, such as `_registered = True`.

A flag is a constant that the library assigns in code which it runs only while the flag is unset.
A child that gets a flag without its effects never makes them. No comparison can tell the two
apart, so this reads the source of the functions that use the name.
"""

from __future__ import annotations

import functools
import re
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.machinery import EXTENSION_SUFFIXES
from types import CodeType, FunctionType, ModuleType
from typing import Any

from nbsafeloader.base.objects import object_graph, origins
from nbsafeloader.base.objects.code_analysis import (
    ARGUMENT,
    COMPUTED,
    changes_native_state,
    summarise_function,
)
from nbsafeloader.libraries import diff_entries, raw_access
from nbsafeloader.libraries.diff_entries import DiffEntry
from nbsafeloader.libraries.raw_access import ABSENT
from nbsafeloader.pickling import modules

_UNSET = (ABSENT, None, 0, "", ("builtins", "bool", "False"))
# An extension module has no source, so the name is all that there is to go by.
_SOUNDS_LIKE_A_FLAG = re.compile("initiali|regist|loaded|started|ready|installed", re.IGNORECASE)
_MOST_HELPERS = 30
_OF_LOGGERS = {"addHandler", "addFilter"}  # their effects are sent with the loggers


@dataclass
class _AssigningFunction:
    """A function that assigns a name."""

    function: Any
    values: list[Any]
    is_guarded: bool  # it, or a function that calls it, first tests that name


def without_effects(found: list[DiffEntry], stayed: list[DiffEntry]) -> Iterator[DiffEntry]:
    """The flags among one package's differences whose effects stay behind, or cannot be seen."""
    left = {diff_entries.name_at(each.location) for each in stayed}
    sent = {diff_entries.name_at(each.location) for each in found} - left | _OF_LOGGERS
    for each in found:
        name = diff_entries.name_at(each.location)
        if type(each.owner) is threading.Event:  # it may say that a thread is running
            is_lacking = bool(left)
        elif _is_in_an_extension(each):
            is_lacking = may_be_a_flag(each) and _SOUNDS_LIKE_A_FLAG.search(name) is not None
        elif initialisers := _initialisers(each, each.value):
            touched, calls_into_c = _effects_of(*initialisers)
            is_seen = (touched - {name}) & sent or _only_assign_to(each.owner, initialisers)
            is_unseen = not is_seen and _is_only_a_guard(each)
            is_lacking = calls_into_c or is_unseen or not left.isdisjoint(touched - {name})
        else:  # a computed value may guard a pool or a connection too, as its size does
            initialisers = _initialisers(each, COMPUTED) if left and name[:1] == "_" else []
            is_lacking = not left.isdisjoint(_effects_of(*initialisers)[0])
        if is_lacking:
            yield each


def may_be_a_flag(found: DiffEntry) -> bool:
    is_named = type(found.location[-1]) is str and type(found.value) in object_graph.SCALAR_TYPES
    return is_named and found.before in _UNSET


def is_made_at_first_use(found: DiffEntry) -> bool:
    writers = [each for each in writers_of(found) if any(each.values)]
    return bool(writers) and all(each.is_guarded for each in writers)


def is_an_argument_of_a_setter(found: DiffEntry) -> bool:
    """Whether only public functions put a value there, and that is what their caller gives."""
    writers = [each for each in writers_of(found) if any(each.values)]
    name = diff_entries.name_at(found.location)
    return bool(writers) and all(
        name in summarise_function(each.function.__code__).given
        and each.function.__name__[0] != "_"
        for each in writers
    )


def is_refused_if_changed(found: DiffEntry) -> bool:
    """Whether some code tests it in order to raise, rather than to start afresh."""
    name = diff_entries.name_at(found.location)
    summaries = (summarise_function(function.__code__) for function in _users_of(found))
    return any(name in each.refused and name not in each.assigned for each in summaries)


def writers_of(found: DiffEntry) -> list[_AssigningFunction]:
    name, users = diff_entries.name_at(found.location), _users_of(found)
    summaries = {function: summarise_function(function.__code__) for function in users}
    guarded = {
        called for each in summaries.values() if name in each.tested for called in each.touched
    }
    return [
        _AssigningFunction(function, values, name in each.tested or function.__name__ in guarded)
        for function, each in summaries.items()
        if (values := each.assigned.get(name))
    ]


def _initialisers(found: DiffEntry, value: Any) -> list[FunctionType]:
    """The functions that give it this value and then run no more, unless a setter may have."""
    if type(found.owner) is raw_access.CACHED:
        function = vars(found.owner).get("__wrapped__")
        return [function] if type(function) is FunctionType and found.value else []
    if not may_be_a_flag(found):
        return []
    writers = writers_of(found)
    if any(ARGUMENT in each.values for each in writers):
        return []
    givers = [each for each in writers if repr(value) in map(repr, each.values)]
    return [each.function for each in givers] if all(e.is_guarded for e in givers) else []


@functools.lru_cache(maxsize=1024)
def _effects_of(*functions: FunctionType) -> tuple[set[str], bool]:
    """The names that they touch, and whether they give C a command."""
    reach = [*_with_helpers([*functions])]
    touched = {name for function in reach for name in summarise_function(function.__code__).touched}
    return touched, any(map(_calls_into_c, reach))


def _only_assign_to(owner: Any, functions: list[FunctionType]) -> bool:
    """Then all that they do is compared, even where they have left a value as it was."""
    names, summaries = (
        raw_access.namespace(owner),
        (summarise_function(each.__code__) for each in functions),
    )
    return all(
        each.assigned and each.assigned.keys() <= names.keys() and not each.reaches_out
        for each in summaries
    )


def _is_only_a_guard(found: DiffEntry) -> bool:
    """Whether its value is of no use to anyone, except to skip the code that sets it."""
    if type(found.owner) is raw_access.CACHED:
        return all(result is None or result is True for _, result in found.value.values())
    name, writers = diff_entries.name_at(found.location), writers_of(found)
    own = {each.function.__name__ for each in writers}
    summaries = (summarise_function(function.__code__) for function in _users_of(found))
    return all(
        name in each.assigned or (name in each.tested and own & each.touched) for each in summaries
    )


def _with_helpers(functions: list[FunctionType]) -> Iterator[FunctionType]:
    """And those of the same package that they call by name, at any depth."""
    waiting = [*functions]
    for function in waiting:
        yield function
        namespace, names = function.__globals__, summarise_function(function.__code__).touched
        package = str(namespace.get("__name__")).partition(".")[0]
        held = [namespace.get(name) for name in names]
        held.append(namespace.get(function.__qualname__.partition(".")[0]))  # its class
        for owner in [each for each in held if type(each) is ModuleType or isinstance(each, type)]:
            held += map(vars(owner).get, names)
        for helper in (each for value in held for each in _functions_in(value)):
            if origins.is_in_packages(helper.__module__, (package,)) and helper not in waiting:
                waiting += [helper] * (len(waiting) < _MOST_HELPERS)


def _calls_into_c(function: FunctionType) -> bool:
    commands = summarise_function(function.__code__).commands
    return any(changes_native_state(each, function.__globals__) for each in commands)


def _is_in_an_extension(found: DiffEntry) -> bool:
    file = str(raw_access.namespace(found.owner).get("__file__"))
    return file.endswith(tuple(EXTENSION_SUFFIXES))


def _users_of(found: DiffEntry) -> list[FunctionType]:
    """The library's functions near it that mention its name."""
    owner, name = found.owner, diff_entries.name_at(found.location)
    home: Any = owner if object_graph.is_code(owner) else type(owner)
    users = _users_near(sys.modules.get(found.location[0]), home, name)
    # A constructor assigns every attribute of its instance.
    return [each for each in users if home is owner or each.__name__ != "__init__"]


@functools.lru_cache(maxsize=1024)
def _users_near(module: Any, home: Any, name: str) -> list[FunctionType]:
    """In the module, in those beside it that it names, and in the owner or its class."""
    namespace = origins.namespace_of(module)
    package = str(namespace.get("__name__")).partition(".")[0]
    held = list(namespace.values())
    for other in [each for each in held if type(each) is ModuleType]:
        held += (
            list(vars(other).values()) if origins.is_in_packages(other.__name__, (package,)) else ()
        )
    classes = [each for each in held if issubclass(type(each), type)]
    own = [each for each in classes if each.__module__ == namespace.get("__name__")]
    for cls in [*own, *(home.__mro__ if issubclass(type(home), type) else ())]:
        held += list(vars(cls).values())
    return [
        function
        for function in dict.fromkeys(f for value in (home, *held) for f in _functions_in(value))
        if name in _names_of(function.__code__) and not origins.is_user_module(function.__module__)
    ]


def _names_of(code: CodeType) -> Iterator[str]:
    for inner in modules.nested_code(code):
        yield from inner.co_names + inner.co_freevars


def _functions_in(value: Any) -> Iterator[FunctionType]:
    if type(value) is FunctionType:
        yield value
    if type(value) in (FunctionType, raw_access.CACHED):
        yield from _functions_in(vars(value).get("__wrapped__"))
    elif type(value) in (staticmethod, classmethod, property):
        for function in raw_access.attributes(value).values():
            yield from _functions_in(function)
