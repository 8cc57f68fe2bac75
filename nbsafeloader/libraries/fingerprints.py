"""Describes the values in libraries in terms that can be compared between processes.

A value's *fingerprint* is plain data, and is equal in two processes if the value is the same in
both. That of a number or a string is the value itself. That of a function, a class or a container
only says what it is, and its parts are compared one by one. That of an array has a checksum.
"""

from __future__ import annotations

import builtins
import collections
import contextlib
import enum
import functools
import io
import itertools
import operator
import os
import re
import sys
import threading
import types
import weakref
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

from nbsafeloader.base.objects import object_graph, origins, process_local
from nbsafeloader.base.objects.attributes import defines_pickling
from nbsafeloader.base.objects.object_graph import SCALAR_TYPES
from nbsafeloader.base.patches import unwrap_patch
from nbsafeloader.libraries import checksums, library_modules, raw_access
from nbsafeloader.pickling import classes, reducer_registry

Fingerprint = Any  # None, an int, a string, or a tuple of fingerprints
# Names one part of an object, in any process. For an attribute, it is the name. For an item it is
# `(label, n)`: a fingerprint of the dict's key or of the element, and how many earlier items share
# that label. So a list's element keeps its key when it moves.
Key = Any

# The fingerprints of numbers on which no two processes agree.
PID = ("this process",)
ADDRESS = ("address",)  # also for a hash, or a thread's id

_OWN_FINGERPRINT = frozenset({str, type(None)})
_PLAIN_CONTAINERS = frozenset({dict, list, set})
# These are made in C from their arguments, and never change.
_CONSTANTS = (re.Pattern, operator.itemgetter, operator.attrgetter, operator.methodcaller)
# These are compared, although other instances from their modules are not.
_DATA_TYPES = (*io.IOBase.__bases__, itertools.count, *process_local.CTYPES_DATA)
_DEEPEST_TUPLE = 20
_LARGEST_LRU_CACHE = 5000  # entries, which take about 1 MB
_MOST_ITEMS_IN_A_LABEL = 10
_MOST_HASHES_TRIED = 50
_NO_ATTRIBUTES: dict[str, Any] = {}


class Category(enum.Enum):
    """What a comparison must do with a value, besides comparing its fingerprint."""

    LEAF = enum.auto()  # nothing
    COMPOSITE = enum.auto()  # compare its parts, which may change
    NATIVE = enum.auto()  # checksum it each time, since C code may change it in place
    LARGE_INT = enum.auto()  # check whether it is a hash, which only its owner can show
    OPAQUE = enum.auto()  # nothing: we cannot look into it, and perhaps cannot send it


LEAF, COMPOSITE, NATIVE, LARGE_INT, OPAQUE = Category
_Result = tuple[Fingerprint, Category]


class ObjectDescription(NamedTuple):
    """The parts that one object holds directly, and their fingerprints."""

    parts: dict[Key, Any]
    fingerprints: dict[Key, Fingerprint]
    composite_keys: list[Key]
    opaque_keys: list[Key]
    natives: list[tuple[Any, Any]]  # each NATIVE part, with its checksum


class Fingerprinter:
    """Computes fingerprints for one pass over the libraries, on one thread.

    It caches each result by the value's id, and so keeps alive all that it has seen.
    """

    def __init__(self, is_baseline: bool = False) -> None:
        # Functions with no closure, attributes or mutable default, each with its state when read.
        # Most functions are like that, and are leaves, which `ChangeDetector` watches cheaply.
        self.simple_functions: dict[types.FunctionType, tuple[Any, ...]] = {}
        self._is_baseline = is_baseline
        # A pid or a thread's id can be a small number, which a setting may equal by chance. So a
        # small number counts as an id only where a freshly imported library holds its own.
        own_ids = {os.getpid(): PID, threading.main_thread().ident: ADDRESS}
        self._own_ids = own_ids if is_baseline else {}
        self._is_compared = functools.cache(library_modules.is_compared)
        self._is_user_module = functools.cache(origins.is_user_module)
        self._rules: dict[int, Callable[[Any], _Result]] = {}  # by the id of a type
        self._results: dict[int, _Result] = {}
        self._labels: dict[int, Fingerprint] = {}
        self._cached_items: dict[int, dict[Key, tuple[Any, Any]]] = {}
        self._kept_alive: list[Any] = []  # so that no id is used twice
        self._depth = 0

    def clear(self) -> None:
        """Release all that was seen. The rules form a cycle, which would await a collection."""
        self._rules, self._results, self._kept_alive, self.simple_functions = {}, {}, [], {}
        self._labels, self._cached_items = {}, {}

    def fingerprint(self, value: Any) -> Fingerprint:
        if type(value) in _OWN_FINGERPRINT:
            return value
        return (self._results.get(id(value)) or self._compute(value))[0]

    def category(self, value: Any) -> Category:
        """Return the category of `value`, without computing its fingerprint where possible."""
        if (kind := type(value)) is types.FunctionType:
            return LEAF if value in self.simple_functions else self._category_of_function(value)
        if kind in SCALAR_TYPES or (kind is tuple and SCALAR_TYPES.issuperset(map(type, value))):
            return LEAF
        return (self._results.get(id(value)) or self._compute(value))[1]

    def describe(self, owner: Any) -> ObjectDescription:
        """Fingerprint each part of `owner`. This loop is hot: it meets every value in a library."""
        parts, results = self.parts(owner), self._results
        fingerprints, composite, opaque, natives = parts.copy(), [], [], []
        for key, value in parts.items():
            if type(value) not in _OWN_FINGERPRINT:
                fingerprints[key], category = results.get(id(value)) or self._compute(value)
                if category is COMPOSITE:
                    composite.append(key)
                elif category is LARGE_INT and _is_a_hash(value, owner, parts):
                    fingerprints[key] = ADDRESS
                elif category is NATIVE:
                    native = value.__self__ if type(value) is types.BuiltinFunctionType else value
                    natives.append((native, self.fingerprint(native)[-1]))
                elif category is OPAQUE:
                    opaque.append(key)
        return ObjectDescription(parts, fingerprints, composite, opaque, natives)

    def parts(self, owner: Any) -> dict[Key, Any]:
        """Return the attributes and the items of `owner`."""
        kind = type(owner)
        if kind in _PLAIN_CONTAINERS and not owner:
            return {}
        if kind is dict and {*map(type, copy := owner.copy())} == {str}:
            return {(name, 0): value for name, value in copy.items()}
        parts: dict[Key, Any] = {} if kind in _PLAIN_CONTAINERS else raw_access.attributes(owner)
        if raw_access.base_among(kind, raw_access.CONTAINERS):
            parts.update((key, value) for key, (_, value) in self.items(owner).items())
        return parts

    def items(self, container: Any) -> dict[Key, tuple[Any, Any]]:
        """Return each pair that `raw_access.items` gives, under its `Key`."""
        items: dict[Key, tuple[Any, Any]] = {}
        counts: dict[Fingerprint, int] = {}
        is_lru_cache = type(container) is raw_access.LRU_CACHE
        if is_lru_cache and container.cache_info().currsize > _LARGEST_LRU_CACHE:
            return items  # it counts as empty, so the child's is emptied
        for item in raw_access.items(container):
            label = item[0] if type(item[0]) in _OWN_FINGERPRINT else self._label(item[0])
            counts[label] = earlier = counts.get(label, -1) + 1
            items[label, earlier] = item
        return items

    def cached_items(self, container: Any) -> dict[Key, tuple[Any, Any]]:
        """Return the `items` as of the first call, since a dict may get thousands of writes."""
        if id(container) not in self._cached_items:
            self._cached_items[id(container)] = self.items(container)
            self._kept_alive.append(container)
        return self._cached_items[id(container)]

    def _label(self, value: Any) -> Fingerprint:
        """Return a fingerprint that also tells most instances of one class apart."""
        fingerprint, category = self._results.get(id(value)) or self._compute(value)
        if (
            category is not COMPOSITE
            or object_graph.is_code(value)
            or issubclass(type(value), raw_access.IMMUTABLE)
        ):
            return fingerprint
        if id(value) not in self._labels:
            held = value.copy() if type(value) is dict else raw_access.attributes(value)
            summary = [(k, self._summarise(part)) for k, part in held.items() if type(k) is str]
            self._labels[id(value)] = fingerprint, checksums.of_text(repr(summary))
        return self._labels[id(value)]

    def _summarise(self, part: Any) -> Any:
        """Return a fingerprint, or the strings in a short list or dict, which are often names."""
        if type(part) is int and abs(part) >= process_local.LOWEST_ADDRESS:
            return ADDRESS  # it may be a hash
        if type(part) not in (list, dict) or len(part) > _MOST_ITEMS_IN_A_LABEL:
            return self.fingerprint(part)
        held = list(part.values()) if type(part) is dict else part
        return sorted(each for each in held if type(each) is str)

    def _compute(self, value: Any) -> _Result:
        # The reference patches functions while it imports, and `from os import getcwd` keeps one.
        original = unwrap_patch(value) if self._is_baseline else value
        kind = type(original)
        if not (rule := self._rules.get(id(kind))):
            rule = self._rules[id(kind)] = self._rule_for(kind)
        result = self._results[id(value)] = rule(original)
        self._kept_alive.append(value)
        return result

    def _rule_for(self, kind: type) -> Callable[[Any], _Result]:
        """Choose the function that fingerprints instances of `kind`. The first match wins."""
        if kind is types.FunctionType:
            return self._of_function
        if issubclass(kind, type):
            return _of_class
        if issubclass(kind, types.ModuleType):
            return lambda module: (("module", _module_name(origins.namespace_of(module))), LEAF)
        name = _class_name(kind)

        # Exact types of Python's own.
        if kind is int:
            return self._of_int
        if kind in (dict, collections.defaultdict):
            return lambda table: (name, LEAF if _is_interpreters_dict(table) else COMPOSITE)
        if kind is list:
            registries = library_modules.interpreter_registries
            return lambda each: (name, LEAF if id(each) in registries() else COMPOSITE)
        if kind is types.CodeType:
            return lambda code: ((*name, code.co_name, code.co_firstlineno), LEAF)
        if kind in (bool, float, complex):
            return lambda number: ((*name, repr(number)), LEAF)
        if kind is bytes:
            return lambda content: ((*name, zlib.crc32(content)), LEAF)
        if kind in _CONSTANTS:
            return lambda constant: ((*name, checksums.of_native(constant)), LEAF)
        if kind in (*raw_access.WEAK, *raw_access.PER_THREAD, threading.Event):
            return lambda _: (name, COMPOSITE)
        if kind in _OWN_FINGERPRINT:
            return lambda value: (value, LEAF)

        # Instances from modules whose objects belong to one process.
        if issubclass(kind, _DATA_TYPES) and not raw_access.has_only_python_state(kind):
            return lambda value: _of_native(value, name)
        if not library_modules.are_instances_compared(name[0]):
            return lambda value: ((*name, _text(raw_access.namespace(value).get("name"))), OPAQUE)

        # Instances that we can look into.
        if issubclass(kind, enum.Enum):
            return lambda member: ((*name, str(member._name_)), COMPOSITE)
        if issubclass(kind, raw_access.IMMUTABLE):
            return lambda value: self._of_immutable(value, name)
        if kind is raw_access.LRU_CACHE:
            return self._of_lru_cache
        if issubclass(kind, collections.deque):
            return lambda queue: ((*name, queue.maxlen), COMPOSITE)
        if raw_access.base_among(kind, (*raw_access.CONTAINERS, *raw_access.PER_THREAD)):
            return lambda _: (name, COMPOSITE)
        if raw_access.has_only_python_state(kind):
            if any(map(defines_pickling, kind.__mro__[:-1])):
                return lambda value: self._of_native_wrapper(value, name) or (name, COMPOSITE)
            return lambda _: (name, COMPOSITE)

        # Instances with state in C.
        if issubclass(kind, types.BuiltinFunctionType):
            return self._of_builtin
        if base := raw_access.base_among(kind, (int, float, str, bytes)):
            return lambda value: ((*name, self.fingerprint(base.__getnewargs__(value)[0])), LEAF)
        if {"__members__", "__int__"} <= vars(kind).keys():  # an enum of pybind11
            return lambda member: ((*name, int(member)), LEAF)
        methods = {method for base in kind.__mro__ for method in vars(base)}
        if "__get__" in methods or kind is weakref.ref:
            return lambda routine: ((*name, _routine_name(routine)), LEAF)
        if "__call__" in methods:
            return lambda value: (
                ((*name, own), LEAF) if (own := _routine_name(value)) else _of_native(value, name)
            )
        return lambda value: _of_native(value, name)

    def _of_int(self, number: int) -> _Result:
        if abs(number) < process_local.LOWEST_ADDRESS:
            return self._own_ids.get(number, number), LEAF
        return (ADDRESS, LEAF) if process_local.is_address(number) else (number, LARGE_INT)

    def _of_lru_cache(self, cached: Any) -> _Result:
        function, module = vars(cached).get("__wrapped__"), _text(vars(cached).get("__module__"))
        fingerprint = "cache", self.fingerprint(function), cached.cache_info().maxsize
        # The standard library's caches hold nothing that a child would not work out again.
        is_stdlib = module.partition(".")[0] in sys.stdlib_module_names
        is_compared = library_modules.are_instances_compared(module) and not is_stdlib
        return fingerprint, COMPOSITE if is_compared else LEAF

    def _of_native_wrapper(self, value: Any, name: Fingerprint) -> _Result | None:
        """Checksum an object, such as a PIL image, whose pickle is the only view of its data in C.

        Returns None for any other object.
        """
        for part in raw_access.attributes(value).values():
            module = _class_name(type(part))[0]
            is_data = _is_extension_type(type(part), module) and not (
                callable(part) or library_modules.makes_random_numbers(module)
            )
            if is_data and checksums.of_native(part) is None:
                checksum = checksums.of_native(value)
                return None if checksum is None else ((*name, checksum), NATIVE)
        return None

    def _of_function(self, function: types.FunctionType) -> _Result:
        code, category = function.__code__, self._category_of_function(function)
        module = _module_name(function.__globals__)
        fingerprint = "def", module, code.co_name, code.co_firstlineno
        if not self._is_compared(module):
            return fingerprint, category
        if not (state := self.simple_functions.get(function)):
            return (*fingerprint, "with parts"), category
        _, positional, named, _ = state
        if not (positional or named):
            return fingerprint, category
        defaults = *(positional or ()), *(named or {}).values()
        scalars = [each for each in defaults if type(each) in SCALAR_TYPES]
        return (*fingerprint, repr(scalars)), category

    def _category_of_function(self, function: types.FunctionType) -> Category:
        """Return a function's category, and add it to `simple_functions` if it is one."""
        if not self._is_compared(_module_name(function.__globals__)):
            return LEAF
        positional, named = function.__defaults__, function.__kwdefaults__
        defaults = (*(positional or ()), *named.values()) if named else positional
        has_a_mutable_default = defaults and not _PLAIN_CONTAINERS.isdisjoint(map(type, defaults))
        if function.__closure__ or function.__dict__ or has_a_mutable_default:
            return LEAF if self._is_user_module(_text(function.__module__)) else COMPOSITE
        code = function.__code__
        self.simple_functions[function] = code, positional, named and named.copy(), _NO_ATTRIBUTES
        return LEAF

    def _of_builtin(self, routine: Any) -> _Result:
        """Fingerprint a C function. A method of a constant or a random generator includes that."""
        kind = type(owner := routine.__self__)
        is_constant = kind in (str, bytes, *_CONSTANTS)
        if not (is_constant or library_modules.makes_random_numbers(_class_name(kind)[0])):
            return ("builtin", routine.__name__, _text(routine.__module__)), LEAF
        fingerprint, category = self._results.get(id(owner)) or self._compute(owner)
        return ("builtin", routine.__name__, fingerprint), NATIVE if category is NATIVE else LEAF

    def _of_immutable(self, value: Any, name: Fingerprint) -> _Result:
        """Fingerprint a tuple or the like with its parts: if one differs, it is replaced whole."""
        if self._depth > _DEEPEST_TUPLE:
            return name, LEAF
        if type(value) is tuple and _OWN_FINGERPRINT.issuperset(map(type, value)):
            return (*name, *value), LEAF
        self._depth += 1
        try:
            if issubclass(type(value), frozenset):
                labels = (repr(self._label(each)) for each in frozenset.__iter__(value))
                return (*name, checksums.of_text(repr(sorted(labels)))), LEAF
            inside = self.describe(value)
        finally:
            self._depth -= 1
        has_mutable_parts = inside.composite_keys or inside.natives
        return (*name, *inside.fingerprints.values()), COMPOSITE if has_mutable_parts else LEAF


def is_module_namespace(table: dict[Any, Any]) -> bool:
    """Whether a dict is the globals of a module, or `sys.modules` itself."""
    return table is sys.modules or (
        "__name__" in table and bool(origins.module_with_globals(table))
    )


def _is_interpreters_dict(table: dict[Any, Any]) -> bool:
    return is_module_namespace(table) or id(table) in library_modules.interpreter_registries()


def _of_class(cls: type) -> _Result:
    name = _class_name(cls)
    is_compared = classes.is_made_in_python(cls) and library_modules.is_compared(name[0])
    return ("class", *name), COMPOSITE if is_compared else LEAF


def _of_native(value: Any, name: Fingerprint) -> _Result:
    """Fingerprint an object that we cannot look into, by a checksum of what would be sent."""
    checksum = checksums.of_native(value)
    fingerprint = *name, checksum
    if checksum is None or type(checksum) is str:  # it does not pickle, or pickles as a name
        if raw_access.namespace(value):
            return fingerprint, COMPOSITE
        return fingerprint, LEAF if checksum else OPAQUE
    # A callable is code, unless it has a reducer, as a sqlite connection does.
    is_data = not callable(value) or reducer_registry.find_builtin_reducer(type(value))
    return fingerprint, NATIVE if is_data and checksums.may_change_in_place(value) else LEAF


def _is_extension_type(kind: type, module: str) -> bool:
    """Whether a library wrote `kind` in C. Many such types give `builtins` as their module."""
    if issubclass(kind, (type, types.ModuleType)) or classes.is_made_in_python(kind):
        return False
    if module == "builtins":
        return kind.__name__ not in vars(builtins) and kind not in vars(types).values()
    return module.partition(".")[0] not in sys.stdlib_module_names


def _is_a_hash(number: int, owner: Any, parts: dict[Key, Any]) -> bool:
    """Whether `number` is the hash of `owner` or of a part. Each process has its own hash seed."""
    others = (each for each in parts.values() if type(each) is not int)
    for value in (owner, *itertools.islice(others, _MOST_HASHES_TRIED)):
        with contextlib.suppress(Exception):  # the value has no hash
            if hash(value) == number:
                return True
    return False


def _routine_name(routine: Any) -> str:
    try:
        return _text(object.__getattribute__(routine, "__name__"))
    except AttributeError:
        return ""


def _class_name(cls: type) -> tuple[str, str]:
    module = _text(raw_access.namespace(cls).get("__module__") or getattr(cls, "__module__", None))
    return "__main__" if module == "__mp_main__" else module, cls.__qualname__


def _module_name(namespace: dict[str, Any]) -> str:
    name = namespace.get("__name__")
    return "__main__" if name == "__mp_main__" else name if type(name) is str else ""


def _text(name: Any) -> str:
    return name if type(name) is str else ""
