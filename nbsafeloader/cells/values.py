"""Write down a value of the notebook that is no literal: as an import, or as a pickle file."""

from __future__ import annotations

import io
import pickle
import sys
import weakref
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle

from nbsafeloader.cells.history import DefinitionHistory
from nbsafeloader.cells.literals import home_of
from nbsafeloader.memory import files
from nbsafeloader.objects import origins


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


def pickled(value: Any, name_of: Callable[[Any], str | None]) -> tuple[bytes, list[Any]]:
    """With the definitions that the pickle names."""
    if type(value) is Stored:
        return value.pickled(), value.definitions
    snapshot = Snapshot(name_of)
    snapshot.dump(value)
    return snapshot.file.getvalue(), snapshot.definitions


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
