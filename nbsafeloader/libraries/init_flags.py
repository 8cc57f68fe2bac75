"""Tells a setting from an initialisation flag, such as `_registered = True`. It runs in the parent.

A flag is a constant that the library assigns in code which it runs only while the flag is unset.
A child that got the flag without that code's effects would never initialise the library. No diff
can tell a flag from a setting, so this reads the source of the functions that use the name.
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
    SourceSummary,
    changes_native_state,
    summarise_function,
)
from nbsafeloader.libraries import raw_access
from nbsafeloader.libraries.diff_entries import DiffEntry, attribute_name
from nbsafeloader.libraries.raw_access import ABSENT
from nbsafeloader.pickling import modules

# The fingerprints of a flag that is unset.
_UNSET = (ABSENT, None, 0, "", ("builtins", "bool", "False"))
# An extension module has no source, so the name is all that there is to go by.
_SOUNDS_LIKE_A_FLAG = re.compile("initiali|regist|loaded|started|ready|installed", re.IGNORECASE)
_MOST_HELPERS = 30
_LOGGER_METHODS = {"addHandler", "addFilter"}  # their effects are sent with the loggers


@dataclass
class _AssigningFunction:
    """A function that assigns the name in question."""

    function: Any
    values: list[Any]  # each a constant, ARGUMENT or COMPUTED
    is_guarded: bool  # whether the function, or a caller of it, tests that name


def flags_without_effects(entries: list[DiffEntry], unsent: list[DiffEntry]) -> Iterator[DiffEntry]:
    """Return the flags among one package's entries whose effects are not sent, or cannot be seen.

    `unsent` has those of the entries that the child will not get.
    """
    unsent_names = {attribute_name(each.location) for each in unsent}
    all_names = {attribute_name(each.location) for each in entries}
    sent_names = (all_names - unsent_names) | _LOGGER_METHODS
    return (each for each in entries if _lacks_effects(each, sent_names, unsent_names))


def _lacks_effects(entry: DiffEntry, sent_names: set[str], unsent_names: set[str]) -> bool:
    name = attribute_name(entry.location)
    if type(entry.owner) is threading.Event:  # the event may say that a thread is running
        return bool(unsent_names)
    if str(raw_access.namespace(entry.owner).get("__file__")).endswith(tuple(EXTENSION_SUFFIXES)):
        return may_be_a_flag(entry) and _SOUNDS_LIKE_A_FLAG.search(name) is not None
    if initialisers := _initialisers(entry, entry.value):
        touched, calls_into_c = _effects_of(*initialisers)
        others = touched - {name}
        if calls_into_c or others & unsent_names:
            return True
        are_effects_seen = others & sent_names or _only_assign_to(entry.owner, initialisers)
        return not are_effects_seen and _is_only_a_guard(entry)
    # A computed value may guard a pool or a connection too, as the pool's size does.
    if unsent_names and name.startswith("_"):
        touched, _ = _effects_of(*_initialisers(entry, COMPUTED))
        return not unsent_names.isdisjoint(touched)
    return False


def may_be_a_flag(entry: DiffEntry) -> bool:
    """Whether the entry is a scalar attribute that was unset in the baseline."""
    is_named = type(entry.location[-1]) is str and type(entry.value) in object_graph.SCALAR_TYPES
    return is_named and entry.before in _UNSET


def is_made_at_first_use(entry: DiffEntry) -> bool:
    """Whether each function that gives the name a value does so only after testing it."""
    assigners = [each for each in _assigners(entry) if any(each.values)]
    return bool(assigners) and all(each.is_guarded for each in assigners)


def is_an_argument_of_a_setter(entry: DiffEntry) -> bool:
    """Whether only public functions give the name a value, and that value is their argument."""
    assigners = [each for each in _assigners(entry) if any(each.values)]
    name = attribute_name(entry.location)
    return bool(assigners) and all(
        name in summarise_function(each.function.__code__).set_to_argument
        and each.function.__name__[0] != "_"
        for each in assigners
    )


def raises_if_different(entry: DiffEntry) -> bool:
    """Whether some function tests the name in order to raise, rather than to assign it anew."""
    name = attribute_name(entry.location)
    summaries = _functions_mentioning(entry).values()
    return any(name in each.asserted and name not in each.assigned for each in summaries)


def _assigners(entry: DiffEntry) -> list[_AssigningFunction]:
    """Return the library's nearby functions that assign the entry's name."""
    name, summaries = attribute_name(entry.location), _functions_mentioning(entry)
    guarded = {
        called for each in summaries.values() if name in each.tested for called in each.touched
    }
    return [
        _AssigningFunction(function, values, name in each.tested or function.__name__ in guarded)
        for function, each in summaries.items()
        if (values := each.assigned.get(name))
    ]


def _initialisers(entry: DiffEntry, value: Any) -> list[FunctionType]:
    """Return the functions that assign `value` to the name, if each runs only while it is unset.

    Return none if a setter may have assigned it. An `lru_cache` is a flag for its own function.
    """
    if type(entry.owner) is raw_access.LRU_CACHE:
        function = vars(entry.owner).get("__wrapped__")
        return [function] if type(function) is FunctionType and entry.value else []
    if not may_be_a_flag(entry):
        return []
    assigners = _assigners(entry)
    if any(ARGUMENT in each.values for each in assigners):
        return []
    of_value = [each for each in assigners if repr(value) in map(repr, each.values)]
    return [each.function for each in of_value] if all(e.is_guarded for e in of_value) else []


@functools.lru_cache(maxsize=1024)
def _effects_of(*functions: FunctionType) -> tuple[set[str], bool]:
    """Return the names that these functions touch, and whether they change state in C."""
    touched, calls_into_c = set(), False
    for function in _with_helpers(functions):
        summary, namespace = summarise_function(function.__code__), function.__globals__
        touched |= summary.touched
        calls_into_c |= any(changes_native_state(c, namespace) for c in summary.discarded_calls)
    return touched, calls_into_c


def _only_assign_to(owner: Any, functions: list[FunctionType]) -> bool:
    """Whether the functions do nothing but assign attributes of `owner`.

    Then a diff covers all their effects, even where they have left a value as it was.
    """
    names = raw_access.namespace(owner)
    summaries = (summarise_function(each.__code__) for each in functions)
    return all(
        each.assigned and each.assigned.keys() <= names.keys() and not each.has_outside_effects
        for each in summaries
    )


def _is_only_a_guard(entry: DiffEntry) -> bool:
    """Whether the value has no use, except to skip the code that sets it."""
    if type(entry.owner) is raw_access.LRU_CACHE:
        return all(result is None or result is True for _, result in entry.value.values())
    name, summaries = attribute_name(entry.location), _functions_mentioning(entry).values()
    own = {each.function.__name__ for each in _assigners(entry)}
    return all(
        name in each.assigned or (name in each.tested and own & each.touched) for each in summaries
    )


def _with_helpers(functions: tuple[FunctionType, ...]) -> Iterator[FunctionType]:
    """Yield the functions, and those of the same package that they call by name, at any depth."""
    queue = [*functions]
    for function in queue:
        yield function
        namespace, names = function.__globals__, summarise_function(function.__code__).touched
        package = str(namespace.get("__name__")).partition(".")[0]
        held = [namespace.get(name) for name in names]
        held.append(namespace.get(function.__qualname__.partition(".")[0]))  # its class
        for owner in [each for each in held if type(each) is ModuleType or isinstance(each, type)]:
            held += map(vars(owner).get, names)
        for helper in (each for value in held for each in _functions_in(value)):
            is_new = origins.is_in_packages(helper.__module__, (package,)) and helper not in queue
            if is_new and len(queue) < _MOST_HELPERS:
                queue.append(helper)


def _functions_mentioning(entry: DiffEntry) -> dict[FunctionType, SourceSummary]:
    """Summarise each of the library's nearby functions that mention the entry's name."""
    owner, name = entry.owner, attribute_name(entry.location)
    definition: Any = owner if object_graph.is_code(owner) else type(owner)
    functions = _search_near(sys.modules.get(entry.location[0]), definition, name)
    # A constructor assigns every attribute of its instance.
    functions = [each for each in functions if definition is owner or each.__name__ != "__init__"]
    return {function: summarise_function(function.__code__) for function in functions}


@functools.lru_cache(maxsize=1024)
def _search_near(module: Any, definition: Any, name: str) -> list[FunctionType]:
    """Return the library's functions that mention `name`.

    Search `module`, the modules of its package that it names, and `definition`, which is the
    attribute's owner or the class of that owner.
    """
    namespace = origins.namespace_of(module)
    package = str(namespace.get("__name__")).partition(".")[0]
    held = list(namespace.values())
    for other in [each for each in held if type(each) is ModuleType]:
        if origins.is_in_packages(other.__name__, (package,)):
            held += list(vars(other).values())
    classes = [each for each in held if issubclass(type(each), type)]
    own = [each for each in classes if each.__module__ == namespace.get("__name__")]
    for cls in [*own, *(definition.__mro__ if issubclass(type(definition), type) else ())]:
        held += list(vars(cls).values())
    functions = dict.fromkeys(f for value in (definition, *held) for f in _functions_in(value))
    mentioning = (each for each in functions if name in _names_of(each.__code__))
    return [each for each in mentioning if not origins.is_user_module(each.__module__)]


def _names_of(code: CodeType) -> Iterator[str]:
    for inner in modules.nested_code(code):
        yield from inner.co_names + inner.co_freevars


def _functions_in(value: Any) -> Iterator[FunctionType]:
    """Yield the plain functions behind a function, a decorator's wrapper or a property."""
    if type(value) is FunctionType:
        yield value
    if type(value) in (FunctionType, raw_access.LRU_CACHE):
        yield from _functions_in(vars(value).get("__wrapped__"))
    elif type(value) in (staticmethod, classmethod, property):
        for function in raw_access.attributes(value).values():
            yield from _functions_in(function)
