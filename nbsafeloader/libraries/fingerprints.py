"""Describe objects in terms that can be compared between processes."""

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
from collections.abc import Callable
from typing import Any, NamedTuple

from nbsafeloader.base.objects import object_graph, origins, process_local
from nbsafeloader.base.objects.attributes import defines_pickling
from nbsafeloader.base.patches import unwrap_patch
from nbsafeloader.libraries import checksums, library_modules, raw_access
from nbsafeloader.pickling import classes, reducer_registry

Fingerprint = Any  # None, a whole number, text, or a tuple of tokens
Key = Any  # an attribute's name, or an item's label and how many before it have the same
_OWN_TOKENS = frozenset({str, type(None)})
_BARE = frozenset({dict, list, set})
# Made in C from their arguments, and never changed.
_CONSTANTS = (re.Pattern, operator.itemgetter, operator.attrgetter, operator.methodcaller)
# Data, although the rest of their modules' objects are machinery.
_DATA = (*io.IOBase.__bases__, itertools.count, *process_local.CTYPES_DATA)
_DEEPEST_TUPLE = 20
_LARGEST_CACHE = 5000  # entries, which is about 1 MB
_GLIMPSED_ITEMS = 10
_HASHED_NEIGHBOURS = 50
_NO_ATTRIBUTES: dict[str, Any] = {}
PID = ("this process",)
ADDRESS = ("address",)  # or a hash or a thread's id, on which no two processes agree


class Nature(enum.Enum):
    CLOSED = enum.auto()  # its token says all that we can know
    OPEN = enum.auto()  # it has parts, which may change
    NATIVE = enum.auto()  # C code may change it, and then its token changes
    LARGE = enum.auto()  # a number, which only its owner can show to be a hash
    OPAQUE = enum.auto()  # we cannot look into it, and perhaps cannot send it


CLOSED, OPEN, NATIVE, LARGE, OPAQUE = Nature
Verdict = tuple[Fingerprint, Nature]


class ObjectDescription(NamedTuple):
    """One object, down to the parts that it holds directly."""

    parts: dict[Key, Any]
    tokens: dict[Key, Fingerprint]
    open: list[Key]
    natives: list[tuple[Any, Any]]  # each with its digest
    opaque: list[Key]
    is_per_thread: bool


class Fingerprinter:
    """For one pass over the libraries. It holds all that it has seen, so do not keep it."""

    def __init__(self, is_baseline: bool = False) -> None:
        self._is_baseline = is_baseline
        # Ids can be small numbers. One is taken for an id only where a clean library has its own.
        own_ids = {os.getpid(): PID, threading.main_thread().ident: ADDRESS}
        self._own_ids = own_ids if is_baseline else {}
        self.plain_functions: dict[types.FunctionType, tuple[Any, ...]] = {}  # as they were read
        self._judges: dict[int, Callable[[Any], Verdict]] = {}
        self._verdicts: dict[int, Verdict] = {}
        self._is_compared = functools.cache(library_modules.is_compared)
        self._is_users = functools.cache(origins.is_user_module)
        self._labels: dict[int, Fingerprint] = {}
        self._first_items: dict[int, dict[Key, tuple[Any, Any]]] = {}
        self._held: list[Any] = []  # so that no id is used twice
        self._depth = 0

    def forget(self) -> None:
        """Its judges make a cycle, which would hold all that it has seen until a collection."""
        self._judges, self._verdicts, self._held, self.plain_functions = {}, {}, [], {}
        self._labels, self._first_items = {}, {}

    def describe(self, owner: Any) -> ObjectDescription:
        """This loop meets every part of every library."""
        found = self.parts(owner)
        tokens, opened, natives, opaque, known = found.copy(), [], [], [], self._verdicts
        for key, value in found.items():
            if type(value) not in _OWN_TOKENS:
                tokens[key], nature = known.get(id(value)) or self._verdict(value)
                if nature is OPEN:
                    opened.append(key)
                elif nature is LARGE and _is_a_hash(value, owner, found):
                    tokens[key] = ADDRESS
                elif nature is NATIVE:
                    native = value.__self__ if type(value) is types.BuiltinFunctionType else value
                    natives.append((native, self.token(native)[-1]))
                elif nature is OPAQUE:
                    opaque.append(key)
        is_per_thread = issubclass(type(owner), raw_access.PER_THREAD)
        return ObjectDescription(found, tokens, opened, natives, opaque, is_per_thread)

    def parts(self, owner: Any) -> dict[Key, Any]:
        kind = type(owner)
        if kind in _BARE and not owner:
            return {}
        if kind is dict and {*map(type, copy := owner.copy())} == {str}:
            return {(name, 0): value for name, value in copy.items()}
        found: dict[Key, Any] = {} if kind in _BARE else raw_access.attributes(owner)
        if raw_access.is_a(kind, raw_access.CONTAINERS):
            found.update((key, value) for key, (_, value) in self.items(owner).items())
        return found

    def items(self, owner: Any) -> dict[Key, tuple[Any, Any]]:
        found: dict[Key, tuple[Any, Any]] = {}
        counts: dict[Fingerprint, int] = {}
        if type(owner) is raw_access.CACHED and owner.cache_info().currsize > _LARGEST_CACHE:
            return found  # so the child's is emptied
        for item in raw_access.items(owner):
            label = item[0] if type(item[0]) in _OWN_TOKENS else self._label(item[0])
            counts[label] = before = counts.get(label, -1) + 1
            found[label, before] = item
        return found

    def first_items(self, owner: Any) -> dict[Key, tuple[Any, Any]]:
        """As they were when first asked for, since a table may get thousands of writes."""
        if id(owner) not in self._first_items:
            self._first_items[id(owner)] = self.items(owner)
            self._held.append(owner)
        return self._first_items[id(owner)]

    def token(self, value: Any) -> Fingerprint:
        if type(value) in _OWN_TOKENS:
            return value
        return (self._verdicts.get(id(value)) or self._verdict(value))[0]

    def nature(self, value: Any) -> Nature:
        """Quicker than a token."""
        if (kind := type(value)) is types.FunctionType:
            return CLOSED if value in self.plain_functions else self._nature_of_function(value)
        if kind in object_graph.SCALAR_TYPES or (
            kind is tuple and object_graph.SCALAR_TYPES.issuperset(map(type, value))
        ):
            return CLOSED
        return (self._verdicts.get(id(value)) or self._verdict(value))[1]

    def _label(self, value: Any) -> Fingerprint:
        """A token that also tells most instances of one class apart."""
        token, nature = self._verdicts.get(id(value)) or self._verdict(value)
        if (
            nature is not OPEN
            or object_graph.is_code(value)
            or issubclass(type(value), raw_access.FROZEN)
        ):
            return token
        if id(value) not in self._labels:
            held = value.copy() if type(value) is dict else raw_access.attributes(value)
            plain = [
                (name, self._glimpse(part)) for name, part in held.items() if type(name) is str
            ]
            self._labels[id(value)] = token, checksums.of_text(repr(plain))
        return self._labels[id(value)]

    def _glimpse(self, part: Any) -> Any:
        """Its token, and for a short list or table the text in it, which is often a name."""
        if type(part) is int and abs(part) >= process_local.LOWEST_ADDRESS:
            return ADDRESS  # it may be a hash
        if type(part) not in (list, dict) or len(part) > _GLIMPSED_ITEMS:
            return self.token(part)
        held = list(part.values()) if type(part) is dict else part
        return sorted(each for each in held if type(each) is str)

    def _verdict(self, value: Any) -> Verdict:
        # The reference patches functions while it imports, and `from os import getcwd` keeps one.
        seen = unwrap_patch(value) if self._is_baseline else value
        judge = self._judges.get(id(type(seen))) or self._judge_of(type(seen))
        found = self._verdicts[id(value)] = judge(seen)
        self._held.append(value)
        return found

    def _judge_of(self, kind: type) -> Callable[[Any], Verdict]:
        judge = self._judges[id(kind)] = self._choose(kind)
        return judge

    def _choose(self, kind: type) -> Callable[[Any], Verdict]:
        if kind is types.FunctionType:
            return self._of_function
        if issubclass(kind, type):
            return _of_class
        if issubclass(kind, types.ModuleType):
            return lambda module: (("module", _module_name(origins.namespace_of(module))), CLOSED)
        name = _name_of(kind)
        if kind is int:
            return self._of_number
        if kind in (dict, collections.defaultdict):
            return lambda table: (
                name,
                CLOSED
                if is_of_a_module(table) or id(table) in library_modules.interpreter_registries()
                else OPEN,
            )
        if kind is list:
            return lambda each: (
                name,
                CLOSED if id(each) in library_modules.interpreter_registries() else OPEN,
            )
        if kind is types.CodeType:
            return lambda code: ((*name, code.co_name, code.co_firstlineno), CLOSED)
        if kind in (bool, float, complex):
            return lambda number: ((*name, repr(number)), CLOSED)
        if kind is bytes:
            return lambda content: ((*name, checksums.of_bytes(content)), CLOSED)
        if kind in _CONSTANTS:
            return lambda constant: ((*name, checksums.of_native(constant)), CLOSED)
        if kind in (*raw_access.WEAK, *raw_access.PER_THREAD, threading.Event):
            return lambda _: (name, OPEN)
        if kind in _OWN_TOKENS:
            return lambda value: (value, CLOSED)
        if issubclass(kind, _DATA) and not raw_access.has_only_python_state(kind):
            return lambda value: _of_native(value, name)
        if not library_modules.has_settings(name[0]):
            return lambda value: ((*name, _text(raw_access.namespace(value).get("name"))), OPAQUE)
        if issubclass(kind, enum.Enum):
            return lambda member: ((*name, str(member._name_)), OPEN)
        if issubclass(kind, raw_access.FROZEN):
            return lambda value: self._of_frozen(value, name)
        if kind is raw_access.CACHED:
            return self._of_cache
        if issubclass(kind, collections.deque):
            return lambda queue: ((*name, queue.maxlen), OPEN)
        if raw_access.is_a(kind, (*raw_access.CONTAINERS, *raw_access.PER_THREAD)):
            return lambda _: (name, OPEN)
        if raw_access.has_only_python_state(kind):
            has_a_hook = any(map(defines_pickling, kind.__mro__[:-1]))
            return lambda value: (has_a_hook and self._of_wrapper(value, name)) or (name, OPEN)
        if issubclass(kind, types.BuiltinFunctionType):
            return self._of_builtin
        if base := raw_access.base_among(kind, (int, float, str, bytes)):
            return lambda value: ((*name, self.token(base.__getnewargs__(value)[0])), CLOSED)
        if {"__members__", "__int__"} <= vars(kind).keys():  # an enum of pybind11
            return lambda member: ((*name, int(member)), CLOSED)
        methods = {use for base in kind.__mro__ for use in vars(base)}
        if "__get__" in methods or kind is weakref.ref:
            return lambda routine: ((*name, _text(_own_name(routine))), CLOSED)
        if "__call__" in methods:
            return lambda value: (
                ((*name, own), CLOSED)
                if (own := _text(_own_name(value)))
                else _of_native(value, name)
            )
        return lambda value: _of_native(value, name)

    def _of_number(self, number: int) -> Verdict:
        if abs(number) < process_local.LOWEST_ADDRESS:
            return self._own_ids.get(number, number), CLOSED
        return (ADDRESS, CLOSED) if process_local.is_address(number) else (number, LARGE)

    def _of_cache(self, cached: Any) -> Verdict:
        """Those of the standard library hold nothing that a child would not work out again."""
        function, module = vars(cached).get("__wrapped__"), _text(vars(cached).get("__module__"))
        is_open = (
            library_modules.has_settings(module)
            and module.partition(".")[0] not in sys.stdlib_module_names
        )
        return (
            "cache",
            self.token(function),
            cached.cache_info().maxsize,
        ), OPEN if is_open else CLOSED

    def _of_wrapper(self, value: Any, name: Fingerprint) -> Verdict | None:
        """For an object such as an image, whose own pickle is the only view of a part in C."""
        for part in raw_access.attributes(value).values():
            module = _name_of(type(part))[0]
            is_data = _is_of_an_extension(type(part), module) and not (
                callable(part) or library_modules.makes_random_numbers(module)
            )
            if is_data and checksums.of_native(part) is None:
                digest = checksums.of_native(value)
                return None if digest is None else ((*name, digest), NATIVE)
        return None

    def _of_function(self, function: types.FunctionType) -> Verdict:
        code, nature = function.__code__, self._nature_of_function(function)
        token = "def", _module_name(function.__globals__), code.co_name, code.co_firstlineno
        if not self._is_compared(token[1]):
            return token, nature
        if not (plain := self.plain_functions.get(function)):
            return (*token, "with parts"), nature
        if not (plain[1] or plain[2]):
            return token, nature
        defaults = *(plain[1] or ()), *(plain[2] or {}).values()
        return (
            *token,
            repr([each for each in defaults if type(each) in object_graph.SCALAR_TYPES]),
        ), nature

    def _nature_of_function(self, function: types.FunctionType) -> Nature:
        if not self._is_compared(_module_name(function.__globals__)):
            return CLOSED
        positional, named = function.__defaults__, function.__kwdefaults__
        defaults = (*(positional or ()), *named.values()) if named else positional
        has_a_mutable_default = defaults and not _BARE.isdisjoint(map(type, defaults))
        if function.__closure__ or function.__dict__ or has_a_mutable_default:
            return CLOSED if self._is_users(_text(function.__module__)) else OPEN
        code = function.__code__
        self.plain_functions[function] = code, positional, named and named.copy(), _NO_ATTRIBUTES
        return CLOSED

    def _of_builtin(self, routine: Any) -> Verdict:
        """A method of a constant or of a generator of random numbers is known by that too."""
        kind = type(owner := routine.__self__)
        if not (
            kind in (str, bytes, *_CONSTANTS)
            or library_modules.makes_random_numbers(_name_of(kind)[0])
        ):
            return ("builtin", routine.__name__, _text(routine.__module__)), CLOSED
        token, nature = self._verdicts.get(id(owner)) or self._verdict(owner)
        return ("builtin", routine.__name__, token), NATIVE if nature is NATIVE else CLOSED

    def _of_frozen(self, value: Any, name: Fingerprint) -> Verdict:
        """Its token holds those of its parts, since another must take its place if one differs."""
        if self._depth > _DEEPEST_TUPLE:
            return name, CLOSED
        if type(value) is tuple and _OWN_TOKENS.issuperset(map(type, value)):
            return (*name, *value), CLOSED
        self._depth += 1
        try:
            if issubclass(type(value), frozenset):
                labels = (repr(self._label(each)) for each in frozenset.__iter__(value))
                return (*name, checksums.of_text(repr(sorted(labels)))), CLOSED
            inside = self.describe(value)
        finally:
            self._depth -= 1
        return (*name, *inside.tokens.values()), OPEN if inside.open or inside.natives else CLOSED


def is_of_a_module(table: dict[Any, Any]) -> bool:
    return table is sys.modules or (
        "__name__" in table and bool(origins.module_with_globals(table))
    )


def _of_class(cls: type) -> Verdict:
    name = _name_of(cls)
    is_open = classes.is_made_in_python(cls) and library_modules.is_compared(name[0])
    return ("class", *name), OPEN if is_open else CLOSED


def _of_native(value: Any, name: Fingerprint) -> Verdict:
    """What we cannot look into is compared by what would be sent for it."""
    if (digest := checksums.of_native(value)) is None or type(digest) is str:
        return (*name, digest), OPEN if raw_access.namespace(
            value
        ) else CLOSED if digest else OPAQUE
    is_data = not callable(value) or reducer_registry.find_builtin_reducer(
        type(value)
    )  # as a connection is
    may_change = is_data and checksums.may_change(value)
    return (*name, digest), NATIVE if may_change else CLOSED


def _is_of_an_extension(kind: type, module: str) -> bool:
    """Whether its instances are data that a library keeps in C. Many give `builtins` as home."""
    if issubclass(kind, (type, types.ModuleType)) or classes.is_made_in_python(kind):
        return False
    if module == "builtins":
        return kind.__name__ not in vars(builtins) and kind not in vars(types).values()
    return module.partition(".")[0] not in sys.stdlib_module_names


def _is_a_hash(number: int, owner: Any, held: dict[Key, Any]) -> bool:
    """Of its owner or of something beside it. Each process hashes text in its own way."""
    neighbours = (each for each in held.values() if type(each) is not int)
    for value in (owner, *itertools.islice(neighbours, _HASHED_NEIGHBOURS)):
        with contextlib.suppress(Exception):  # it has no hash
            if hash(value) == number:
                return True
    return False


def _own_name(routine: Any) -> Any:
    try:
        return object.__getattribute__(routine, "__name__")
    except AttributeError:
        return None


def _name_of(cls: type) -> tuple[str, str]:
    module = _text(raw_access.namespace(cls).get("__module__") or getattr(cls, "__module__", None))
    return "__main__" if module == "__mp_main__" else module, cls.__qualname__


def _module_name(namespace: dict[str, Any]) -> str:
    name = namespace.get("__name__")
    return "__main__" if name == "__mp_main__" else name if type(name) is str else ""


def _text(name: Any) -> str:
    return name if type(name) is str else ""
