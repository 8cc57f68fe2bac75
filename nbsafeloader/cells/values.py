"""Write a value of the notebook down: as an import, as source text, or as a pickle file."""

from __future__ import annotations

import enum
import io
import math
import pathlib
import pickle
import re
import sys
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle

from nbsafeloader.cells.history import DefinitionHistory
from nbsafeloader.memory import files
from nbsafeloader.objects import origins

_LONGEST_LITERAL = 4000
_LINE = 88
_BRACKETS: dict[type, Sequence[str]] = {list: "[]", tuple: "()", frozenset: ("frozenset({", "})")}


class NotLiteral(Exception):
    pass


@dataclass
class Literal:
    """Source text for one value, and what that text refers to."""

    name_of: Callable[[Any], str | None]  # the notebook's name for one of its definitions
    imports: set[str] = field(default_factory=set)
    definitions: list[Any] = field(default_factory=list)
    _budget: int = _LONGEST_LITERAL
    _containers: set[int] = field(default_factory=set)

    def write(self, value: Any, indent: str = "") -> str:
        kind = type(value)
        if kind in (list, tuple, set, frozenset, dict):
            return self._container(value, indent)
        if kind in (str, bytes) and len(value) > self._budget:
            raise NotLiteral
        text = self._single(value)
        self._budget -= len(text) + 2
        if self._budget < 0:
            raise NotLiteral
        return text

    def _single(self, value: Any) -> str:
        kind = type(value)
        if kind is float and not math.isfinite(value):
            return f'float("{value}")'
        if kind is int and value.bit_length() > _LONGEST_LITERAL:
            raise NotLiteral
        if kind in (type(None), bool, int, float, str, bytes, range):
            return repr(value)
        if name := self.name_of(value):
            self.definitions.append(value)
            return name
        if isinstance(value, enum.Enum) and vars(kind)["_member_map_"].get(value.name) is value:
            return f"{self._single(kind)}[{value.name!r}]"
        if kind is type(pathlib.Path()):
            return self._from("pathlib", f"Path({str(value)!r})")
        if kind is re.Pattern:
            flags = value.flags & ~re.UNICODE
            return self._from("re", f"compile({value.pattern!r}{f', {flags}' * bool(flags)})")
        if kind is origins.look_up("torch", "dtype"):
            return self._from("torch", str(value).removeprefix("torch."))
        if kind is origins.look_up("torch", "device"):
            return self._from("torch", f"device({str(value)!r})")
        if home := home_of(value):
            return home[1] if home[0] == "builtins" else self._from(*home)
        raise NotLiteral

    def _from(self, module: str, text: str) -> str:
        self.imports.add(f"import {module}")
        return f"{module}.{text}"

    def _container(self, value: Any, indent: str) -> str:
        kind, inner = type(value), f"{indent}    "
        # Source text cannot say that two parts are one list, nor hold a cycle.
        shared = id(value) in self._containers and kind in (list, set, dict)
        self._budget -= 2
        if shared or len(value) > self._budget or len(indent) > 40:
            raise NotLiteral
        self._containers.add(id(value))
        if kind is dict:
            items = [
                f"{self.write(k, inner)}: {self.write(v, inner)}" for k, v in list(value.items())
            ]
        else:
            items = [self.write(item, inner) for item in value]
        if kind in (set, frozenset):
            items.sort()
            if not items:
                return f"{kind.__name__}()"
        brackets = _BRACKETS.get(kind, "{}")
        body = ", ".join(items) + "," * (kind is tuple and len(items) == 1)
        if len(body) + len(indent) > _LINE - 20 or "\n" in body:
            body = "".join(f"\n{inner}{item}," for item in items) + f"\n{indent}"
        return f"{brackets[0]}{body}{brackets[1]}"


def home_of(value: Any) -> tuple[str, str] | None:
    """The module and name from which a function or class can be imported."""
    module = getattr(value, "__module__", None) if callable(value) else None
    name = getattr(value, "__qualname__", None) if isinstance(module, str) else None
    if not isinstance(module, str) or not isinstance(name, str) or module in origins.MAIN_NAMES:
        return None
    if origins.is_partial(origins.namespace_of(sys.modules.get(module))):
        return None
    found = (each for each in (name, value.__name__) if origins.look_up(module, each) is value)
    return next(((module, each) for each in found), None)


def imports_for(
    name: str, value: Any, mentioned: set[str], history: DefinitionHistory
) -> list[str]:
    """The lines that bind `name` to `value`, if importing can."""
    for module, member, alias in reversed(history.imports):
        member = name if member == "*" else member
        if (
            alias in (name, "*")
            and origins.namespace_of(sys.modules.get(module)).get(member, history) is value
        ):
            return [f"from {module} import {member}" + f" as {name}" * (member != name)]
    if issubclass(type(value), ModuleType) and origins.module_with_globals(vars(value)):
        line = f"import {value.__name__}" + f" as {name}" * (value.__name__ != name)
        return [line, *(f"import {part}" for part in _parts_to_import(value, mentioned, history))]
    if (home := home_of(value)) and "." not in home[1] and home[0] != "builtins":
        return [f"from {home[0]} import {home[1]}" + f" as {name}" * (home[1] != name)]
    return []


def _parts_to_import(
    package: ModuleType, mentioned: set[str], history: DefinitionHistory
) -> list[str]:
    """`xml.dom` exists only because a cell said `import xml.dom`."""
    return [
        module
        for module in history.dotted_imports
        if module.startswith(f"{package.__name__}.") and module.split(".")[-1] in mentioned
    ]


class Stored:
    """A value that the notebook has let go of, and that a module is still written from."""

    def __init__(self, value: Any, name_of: Callable[[Any], str | None]) -> None:
        snapshot = Snapshot(name_of)
        snapshot.dump(value)
        self.definitions, self._file = snapshot.definitions, files.on_disk()
        weakref.finalize(self, self._file.close)
        self._file.write(snapshot.file.getbuffer())
        self._file.flush()

    def pickled(self) -> bytes:
        self._file.seek(0)
        return self._file.read()


class Snapshot(cloudpickle.Pickler):  # type: ignore[misc]
    """A pickle that names the notebook's definitions, and so loads beside them."""

    def __init__(self, name_of: Callable[[Any], str | None]) -> None:
        self.file = io.BytesIO()
        super().__init__(self.file, pickle.HIGHEST_PROTOCOL)
        self.definitions: list[Any] = []
        self._name_of = name_of

    def persistent_id(self, value: Any) -> str | None:
        is_code = type(value) is FunctionType or issubclass(type(value), type)
        if is_code and (name := self._name_of(value)):
            self.definitions.append(value)
            return name
        return None

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if issubclass(kind, io.IOBase) and kind not in (io.BytesIO, io.StringIO):
            raise pickle.PicklingError("it holds an open file")
        if kind is origins.look_up("numpy", "memmap") and value.filename:
            if type(value.base).__name__ != "mmap" or value.mode == "c":
                raise pickle.PicklingError("it is a view or a private copy of a memory map")
            mode, order = "r" if value.mode == "r" else "r+", "F" if value.flags.fnc else "C"
            return kind, (str(value.filename), value.dtype, mode, value.offset, value.shape, order)
        return super().reducer_override(value)
