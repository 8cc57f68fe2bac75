"""Write a small, plain value as source text, without running any of the value's own code."""

from __future__ import annotations

import argparse
import collections
import dataclasses
import enum
import keyword
import math
import pathlib
import re
import sys
import types
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from nbsafeloader.base.objects import attributes, origins
from nbsafeloader.spawnable.weak_values import weakly

NameOf = Callable[[Any], "str | None"]  # returns the notebook's name for a definition, else None

# A helper that goes into each file that needs it.
WITH_ATTRIBUTES = '''\
def _with_attributes(cls, /, **attributes):
    """An instance as the notebook had it, made without running its constructor."""
    instance = object.__new__(cls)
    for name, value in attributes.items():
        object.__setattr__(instance, name, value)
    return instance'''
_LONGEST_LITERAL = 4000
_LINE_WIDTH = 88
_BRACKETS: dict[type, Sequence[str]] = {list: "[]", tuple: "()", frozenset: ("frozenset({", "})")}
_STDLIB_CONTAINERS = (types.SimpleNamespace, argparse.Namespace, collections.OrderedDict)
_PICKLING_HOOKS = {*attributes.PICKLING_METHODS, "__setstate__", "__new__"}


@dataclass(frozen=True)
class Snippet:
    """Source text, with the imports and the notebook's definitions that it needs.

    It keeps no definition alive.
    """

    text: str
    imports: frozenset[str] = frozenset()
    references: tuple[Callable[[], Any], ...] = ()

    @property
    def definitions(self) -> list[Any]:
        return [reference() for reference in self.references]


def to_source(value: Any, name_of: NameOf) -> Snippet | None:
    """Return an expression that rebuilds the value, or None if it is too large or not plain."""
    writer = _LiteralWriter(name_of)
    try:
        text = writer.write(value)
    except _NotLiteral:
        return None
    return Snippet(text, frozenset(writer.imports), tuple(map(weakly, writer.definitions)))


def import_location(value: Any) -> tuple[str, str] | None:
    """Return the module and name from which a function or class can be imported, if any."""
    if not callable(value) or _is_proxy_type(type(value)):
        return None
    module, name = getattr(value, "__module__", None), getattr(value, "__qualname__", None)
    if not isinstance(module, str) or not isinstance(name, str) or module in origins.MAIN_NAMES:
        return None
    if origins.is_spawnable_namespace(origins.namespace_of(sys.modules.get(module))):
        return None
    found = (each for each in (name, value.__name__) if origins.find_loaded(module, each) is value)
    return next(((module, each) for each in found), None)


def _is_proxy_type(kind: type) -> bool:
    """Return whether a type is a proxy, which reading an attribute may cause to be built.

    A metaclass with `__getattr__`, such as Enum's, is not a proxy.
    """
    return not issubclass(kind, type) and any("__getattr__" in vars(c) for c in kind.__mro__)


class _NotLiteral(Exception):
    pass


@dataclass
class _LiteralWriter:
    """Writes one value within a budget of characters, or raises `_NotLiteral`."""

    name_of: NameOf
    imports: set[str] = field(default_factory=set)
    definitions: list[Any] = field(default_factory=list)
    _budget: int = _LONGEST_LITERAL
    _containers: set[int] = field(default_factory=set)

    def write(self, value: Any, indent: str = "") -> str:
        kind = type(value)
        if kind in (str, bytes) and len(value) > self._budget:
            raise _NotLiteral
        if (text := self._scalar(value)) is not None:
            self._spend(len(text) + 2)
            return text
        # Source text cannot say that two parts are one list, nor hold a cycle.
        is_shared = id(value) in self._containers and not issubclass(kind, tuple | frozenset)
        if is_shared or len(indent) > 40:
            raise _NotLiteral
        self._containers.add(id(value))
        self._spend(2)
        if kind in (list, tuple, set, frozenset, dict):
            return self._container(value, kind, indent)
        return self._instance(value, indent)

    def _spend(self, characters: int) -> None:
        self._budget -= characters
        if self._budget < 0:
            raise _NotLiteral

    def _scalar(self, value: Any) -> str | None:
        """Return the text of a value that has no parts to write, or None for any other."""
        kind = type(value)
        if kind is float and not math.isfinite(value):
            return f'float("{value}")'
        if kind is int and value.bit_length() > _LONGEST_LITERAL:
            raise _NotLiteral
        if kind in (type(None), bool, int, float, str, bytes, range):
            return repr(value)
        if name := self.name_of(value):
            self.definitions.append(value)
            return name
        if issubclass(kind, enum.Enum) and vars(kind)["_member_map_"].get(value.name) is value:
            return f"{self.write(kind)}[{value.name!r}]"
        if kind is type(pathlib.Path()):
            return self._qualified("pathlib", f"Path({str(value)!r})")
        if kind is re.Pattern:
            flags = value.flags & ~re.UNICODE
            return self._qualified("re", f"compile({value.pattern!r}{f', {flags}' * bool(flags)})")
        if kind.__module__ == "numpy" and re.fullmatch(r"(u?int|float)\d\d?|bool_?", kind.__name__):
            return self._qualified("numpy", f"{kind.__name__}({self.write(value.item())})")
        if kind is origins.find_loaded("torch", "dtype"):
            return self._qualified("torch", str(value).removeprefix("torch."))
        if kind is origins.find_loaded("torch", "device"):
            return self._qualified("torch", f"device({str(value)!r})")
        if kind in _STDLIB_CONTAINERS or not (location := import_location(value)):
            return None
        if value in _STDLIB_CONTAINERS:  # `types` and `collections` are likely names of globals
            self.imports.add(f"from {location[0]} import {location[1]}")
            return location[1]
        return location[1] if location[0] == "builtins" else self._qualified(*location)

    def _qualified(self, module: str, text: str) -> str:
        self.imports.add(f"import {module}")
        return f"{module}.{text}"

    def _container(self, value: Any, kind: type, indent: str) -> str:
        inner = f"{indent}    "
        if kind.__len__(value) > self._budget:  # type: ignore[attr-defined]
            raise _NotLiteral
        if issubclass(kind, dict):
            pairs = list(kind.items(value))
            items = [f"{self.write(k, inner)}: {self.write(v, inner)}" for k, v in pairs]
        else:
            items = [self.write(item, inner) for item in value]
        if kind in (set, frozenset):
            items.sort()
            if not items:
                return f"{kind.__name__}()"
        if kind is tuple and len(items) == 1:
            return f"({items[0]},)"
        return _enclosed(_BRACKETS.get(kind, "{}"), items, indent)

    def _instance(self, value: Any, indent: str) -> str:
        kind, held = type(value), attributes.read_all(value)
        if issubclass(kind, tuple) and "_fields" in vars(kind) and not held:
            held = dict(zip(vars(kind)["_fields"], value, strict=True))
        elif kind is collections.OrderedDict and not held:
            return f"{self.write(kind)}({self._container(value, kind, indent)})"
        elif _adds_no_hook_to(dict, kind, "__init__") and not held:
            return f"{self.write(kind)}({self._container(value, dict, indent)})"
        elif kind not in _STDLIB_CONTAINERS[:2] and not _is_plain_dataclass(kind, held):
            if not _adds_no_hook_to(object, kind) or _properties(kind) & held.keys():
                raise _NotLiteral
            items = [self.write(kind), *self._keywords(held, indent)]
            return _enclosed(("_with_attributes(", ")"), items, indent)
        return _enclosed((f"{self.write(kind)}(", ")"), self._keywords(held, indent), indent)

    def _keywords(self, held: dict[str, Any], indent: str) -> list[str]:
        if not all(map(is_identifier, held)):
            raise _NotLiteral
        self._spend(sum(map(len, held)))
        return [f"{name}={self.write(value, f'{indent}    ')}" for name, value in held.items()]


def is_identifier(name: object) -> bool:
    return type(name) is str and name.isidentifier() and not keyword.iskeyword(name)


def _enclosed(brackets: Sequence[str], items: list[str], indent: str) -> str:
    """Join items between brackets, with one on each line if they are too long for one."""
    body = ", ".join(items)
    if len(body) + len(indent) + len(brackets[0]) > _LINE_WIDTH - 19 or "\n" in body:
        body = "".join(f"\n{indent}    {item}," for item in items) + f"\n{indent}"
    return f"{brackets[0]}{body}{brackets[1]}"


def _adds_no_hook_to(base: type, kind: type, *more_hooks: str) -> bool:
    """Return whether `kind` is the user's subclass of `base`, and pickles as `base` does."""
    own = [each for each in kind.__mro__ if each not in base.__mro__]
    hooks = {*_PICKLING_HOOKS, *more_hooks}
    return bool(own and issubclass(kind, base)) and all(
        origins.is_user_module(each.__module__) and hooks.isdisjoint(vars(each)) for each in own
    )


def _properties(kind: type) -> set[str]:
    """Return the attributes whose assignment runs a descriptor, other than slots."""
    members: Iterable[tuple[str, Any]] = (m for each in kind.__mro__ for m in vars(each).items())
    settable = {name for name, member in members if hasattr(type(member), "__set__")}
    return settable - attributes.slot_descriptors(kind).keys()


def _is_plain_dataclass(kind: type, held: dict[str, Any]) -> bool:
    """Return whether a dataclass's constructor only stores its arguments, which are `held`."""
    if not dataclasses.is_dataclass(kind) or hasattr(kind, "__post_init__"):
        return False
    made_by = getattr(getattr(kind.__init__, "__code__", None), "co_filename", None)
    is_frozen = kind.__dataclass_params__.frozen  # type: ignore[attr-defined]
    fields = {name for name, each in kind.__dataclass_fields__.items() if each.init}
    stores_plainly = is_frozen or kind.__setattr__ is object.__setattr__
    has_plain_fields = fields == held.keys() and fields.isdisjoint(_properties(kind))
    return made_by == "<string>" and stores_plainly and has_plain_fields
