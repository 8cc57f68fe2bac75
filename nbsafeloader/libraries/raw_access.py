"""Reads and writes an object's attributes and items without running any of its class's code.

Diffing, patching and restoring libraries all go through this, as does the simulated worker. State
that is not in a `__dict__`, such as a closure's cells, appears as attributes with made-up names.
"""

from __future__ import annotations

import collections
import contextlib
import contextvars
import enum
import functools
import gc
import itertools
import operator
import threading
import types
import weakref
from collections.abc import Iterator
from typing import Any

from nbsafeloader.base.objects import cpython_tables, object_graph, origins
from nbsafeloader.base.objects.attributes import read_slots, slot_descriptors
from nbsafeloader.libraries import library_modules
from nbsafeloader.pickling import classes


class _Absence(enum.Enum):  # an enum's member keeps its identity in a pickle
    ABSENT = 0


ABSENT: Any = _Absence.ABSENT  # the value of a missing attribute or item

WEAK = (weakref.WeakKeyDictionary, weakref.WeakValueDictionary, weakref.WeakSet)
_MAPPINGS = (collections.OrderedDict, dict, *WEAK[:2])
_SETS = (set, weakref.WeakSet)
SEQUENCES = (list, collections.deque)
ORDERED = (*SEQUENCES, dict)
LRU_CACHE = cpython_tables.LRU_CACHE_TYPE
CONTAINERS = (*_MAPPINGS, *_SETS, *SEQUENCES, LRU_CACHE)
PER_THREAD = (contextvars.ContextVar, threading.local)
# Immutable wrappers, each with the attributes that say what it wraps.
_WRAPPER_FIELDS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset", "fdel"),
    functools.partial: ("func", "args", "keywords"),
}
IMMUTABLE = (tuple, frozenset, types.MappingProxyType, *_WRAPPER_FIELDS)
FUNCTION_FIELDS = ("__code__", "__defaults__", "__kwdefaults__")

# The made-up names: of a context variable's value, a defaultdict's factory and a closure's cells.
_VALUE, _FACTORY, _CLOSURE = "get()", "default_factory", "<closure>."
# Python's registries of codecs count as attributes of the `codecs` module.
_CODEC_REGISTRIES = {
    "<error handlers>": cpython_tables.CODEC_ERROR_HANDLERS,
    "<search>": cpython_tables.CODEC_SEARCHES,
}
# The attributes that are left out: Python's own records, and what only describes code.
_BOOKKEEPING = frozenset(
    """
    __builtins__ __spec__ __loader__ __cached__ __file__ __path__ __doc__ __warningregistry__
    __dict__ __weakref__ __slotnames__ _abc_impl __annotations__ __annotations_cache__
    __annotate_func__ __dataclass_fields__ __orig_bases__ __parameters__ __signature__ __all__
    """.split()
)
# What a shell or `site` adds to `builtins`.
_SHELL_BUILTINS = frozenset("__IPYTHON__ _ __ ___ exit quit help copyright credits license".split())


def base_among(kind: type, bases: tuple[type, ...]) -> Any:
    """Return the first of `bases` from which `kind` inherits, or None.

    This is quicker than `issubclass` for the weak containers, which are abstract classes.
    """
    for base in bases:
        if type.__subclasscheck__(base, kind):
            return base
    return None


def has_only_python_state(kind: type) -> bool:
    """Whether an instance is only its attributes, with no state in C."""
    if kind in (object, types.SimpleNamespace):
        return True
    constructors = (vars(base).get("__new__") for base in kind.__mro__[:-1])
    return classes.is_made_in_python(kind) and types.BuiltinFunctionType not in map(
        type, constructors
    )


def namespace(owner: Any) -> dict[str, Any]:
    """Return the real `__dict__` of `owner`, not a copy. That of a class must not be written to."""
    if issubclass(type(owner), type):
        return gc.get_referents(type.__getattribute__(owner, "__dict__"))[0]  # type: ignore[no-any-return]
    if issubclass(type(owner), threading.local):
        return threading.local.__getattribute__(owner, "__dict__")  # type: ignore[no-any-return]
    found = origins.namespace_of(owner)
    return found if issubclass(type(found), dict) else {}


def attributes(owner: Any) -> dict[str, Any]:
    """Return a new dict of the attributes that are compared, slots and made-up names included."""
    kind = type(owner)
    if kind is types.FunctionType:
        return _function_attributes(owner)
    if issubclass(kind, IMMUTABLE):
        return _immutable_attributes(owner, base_among(kind, IMMUTABLE))
    if kind is contextvars.ContextVar:
        return {} if (value := owner.get(ABSENT)) is ABSENT else {_VALUE: value}
    if kind is threading.Event:
        return {"_flag": owner.is_set()}
    if kind is LRU_CACHE or base_among(kind, WEAK):
        return {}
    found = dict.copy(namespace(owner))
    for name in _BOOKKEEPING.intersection(found):
        del found[name]
    if issubclass(kind, types.ModuleType):
        return _module_attributes(found)
    if issubclass(kind, collections.defaultdict):
        found[_FACTORY] = owner.default_factory
    return found if issubclass(kind, type) else found | read_slots(owner)


def items(owner: Any) -> list[tuple[Any, Any]]:
    """Return a container's (key, value) pairs. An element of a list or a set is its own key."""
    if (base := base_among(type(owner), CONTAINERS)) is LRU_CACHE:
        return cpython_tables.raw_lru_entries(owner)
    if base in _MAPPINGS:
        return object_graph.list_atomically(base.items, owner)
    return [(element, element) for element in object_graph.list_atomically(base.__iter__, owner)]


def are_identical(these: list[Any], those: list[Any]) -> bool:
    """Whether two lists hold the very same objects, in the same order."""
    return len(these) == len(those) and all(map(operator.is_, these, those))


def are_same_items(these: list[tuple[Any, Any]], those: list[tuple[Any, Any]]) -> bool:
    flatten = itertools.chain.from_iterable
    return are_identical([*flatten(these)], [*flatten(those)])


def set_attribute(owner: Any, name: str, value: Any) -> None:
    """Set one of the `attributes`, or delete it if `value` is ABSENT."""
    kind = type(owner)
    if issubclass(kind, type):
        if value is ABSENT:
            type.__delattr__(owner, name)
        else:
            classes.set_class_attribute(owner, name, value)
    elif kind is contextvars.ContextVar:
        if value is not ABSENT:  # a context variable cannot be unset
            owner.set(value)
    elif issubclass(kind, collections.defaultdict) and name == _FACTORY:
        owner.default_factory = value
    elif kind is types.FunctionType and name in FUNCTION_FIELDS:
        setattr(owner, name, value)
    elif kind is types.FunctionType and name.startswith(_CLOSURE):
        set_or_delete(dict(_cells(owner))[name], "cell_contents", value)
    elif member := slot_descriptors(kind).get(name):
        member.__delete__(owner) if value is ABSENT else member.__set__(owner, value)
    elif value is ABSENT:
        del namespace(owner)[name]
    else:
        namespace(owner)[name] = value


def set_or_delete(owner: Any, name: str, value: Any) -> None:
    """As `set_attribute`, but through any setter or hook that the class has."""
    delattr(owner, name) if value is ABSENT else setattr(owner, name, value)


def set_item(owner: Any, key: Any, value: Any) -> None:
    """Set an item of a mapping or a set, or delete it if `value` is ABSENT."""
    base = base_among(type(owner), CONTAINERS)
    if base in _SETS:
        base.discard(owner, key) if value is ABSENT else base.add(owner, value)
    elif value is ABSENT:
        base.__delitem__(owner, key)
    else:
        base.__setitem__(owner, key, value)


def refill(owner: Any, contents: list[tuple[Any, Any]]) -> None:
    """Replace a container's items in place, by pairs such as `items` returns."""
    if (base := base_among(type(owner), CONTAINERS)) is LRU_CACHE:
        cpython_tables.refill_lru_cache(owner, contents)
        return
    base.clear(owner)
    if base in SEQUENCES:
        base.extend(owner, [value for _, value in contents])
    elif base is dict:
        dict.update(owner, contents)
    else:
        for key, value in contents:
            set_item(owner, key, value)


def stores(owner: Any) -> list[Any]:
    """Return the dicts, cells and other objects whose direct references are `owner`'s parts."""
    kind = type(owner)
    if kind is dict or kind is list or kind is set:
        return [owner]
    if kind is types.FunctionType:
        return [owner, vars(owner), *(owner.__closure__ or ())]
    if issubclass(kind, (type, types.ModuleType)):
        return [namespace(owner)]
    if kind is LRU_CACHE:
        return [owner, *(each for each in gc.get_referents(owner) if type(each) is dict)]
    if base_among(kind, WEAK):
        return [owner.data]
    if issubclass(kind, IMMUTABLE):
        return []
    return [owner, namespace(owner)]


def _cells(function: types.FunctionType) -> Iterator[tuple[str, types.CellType]]:
    names = (_CLOSURE + name for name in function.__code__.co_freevars)
    return zip(names, function.__closure__ or (), strict=True)


def _function_attributes(function: Any) -> dict[str, Any]:
    found = {
        "__code__": function.__code__,
        "__defaults__": function.__defaults__,
        "__kwdefaults__": function.__kwdefaults__,
        **vars(function),
    }
    for name, cell in _cells(function) if function.__closure__ else ():
        with contextlib.suppress(ValueError):  # the cell is empty
            found[name] = cell.cell_contents
    return found


def _immutable_attributes(owner: Any, base: Any) -> dict[str, Any]:
    if base is tuple:
        return {f"[{index}]": part for index, part in enumerate(tuple.__iter__(owner))}
    if base is types.MappingProxyType:
        return {"": gc.get_referents(owner)[0]}
    return {name: getattr(base, name).__get__(owner) for name in _WRAPPER_FIELDS.get(base, ())}


def _module_attributes(held: dict[str, Any]) -> dict[str, Any]:
    """Select the attributes that are compared, from a copy of a module's namespace."""
    module = held.get("__name__")
    for name in [name for name, value in held.items() if issubclass(type(value), types.ModuleType)]:
        if origins.namespace_of(held[name]).get("__name__") == f"{module}.{name}":
            del held[name]  # a submodule, which its own import puts there
    if module == "codecs":
        return held | _CODEC_REGISTRIES
    if module == "builtins":
        return {name: value for name, value in held.items() if name not in _SHELL_BUILTINS}
    if library_modules.is_code_only(module):
        return {
            name: value for name, value in held.items() if _is_code_or_public_scalar(name, value)
        }
    return held


def _is_code_or_public_scalar(name: str, value: Any) -> bool:
    if callable(value):
        return True
    return type(value) in object_graph.SCALAR_TYPES and not name.startswith("_")
