"""Rebuild the user's modules in a child, without running their files."""

from __future__ import annotations

import builtins
import contextlib
import importlib
import importlib.util
import linecache
import sys
from collections.abc import Iterable, Iterator
from importlib.machinery import SourceFileLoader
from types import CodeType, FunctionType, ModuleType
from typing import Any

from nbsafeloader.objects import origins

# Import machinery, which make_module sets up itself.
NOT_SHIPPED = frozenset(
    f"__{name}__"
    for name in "builtins cached loader name path spec warningregistry rebuilt".split()
)
_REBUILT = "__rebuilt__"


def make_module(name: str, file: str | None, folders: list[str] | None, listed: bool) -> ModuleType:
    if listed and name in sys.modules:
        return sys.modules[name]
    module = ModuleType(name)
    vars(module).update({"__builtins__": builtins, _REBUILT: True})
    if file:
        module.__file__ = file
        module.__spec__ = importlib.util.spec_from_file_location(
            name, file, submodule_search_locations=folders
        )
        module.__loader__ = getattr(module.__spec__, "loader", None)
    if folders is not None:
        module.__path__ = folders
    module.__package__ = name if folders is not None else name.rpartition(".")[0]
    if listed:
        sys.modules[name] = module
    return module


def main_module() -> ModuleType:
    return sys.modules["__main__"]


def ran_its_file(name: str) -> bool:
    namespace = origins.namespace_of(sys.modules.get(name))
    return (
        _REBUILT not in namespace and not origins.is_partial(namespace) and "__file__" in namespace
    )


def libraries_among(names: list[str]) -> list[str]:
    """Those that were rebuilt need no verdict, which would look at every module."""
    imported = (n for n in names if _REBUILT not in origins.namespace_of(sys.modules.get(n)))
    return [name for name in imported if not origins.is_user_module(name)]


def import_libraries(names: Iterable[str]) -> None:
    for name in names:
        if name not in sys.modules:
            with contextlib.suppress(Exception):  # if it matters, loading will say so
                importlib.import_module(name)


def differs_from_its_file(name: str) -> bool:
    """Whether a library holds code that its loader would no longer give."""
    namespace = origins.namespace_of(sys.modules.get(name))
    if type(loader := namespace.get("__loader__")) is not SourceFileLoader:
        return False
    try:
        code: Any = loader.get_code(name)
    except (ImportError, OSError, SyntaxError, ValueError):
        return True
    on_disk = set(nested_code(code))
    return any(
        each not in on_disk for each in live_code(namespace) if each.co_filename == code.co_filename
    )


def cell_source(filename: str) -> list[str] | None:
    """The lines of code that has no file to read them from, such as a cell."""
    dated = vars(linecache).get("_ipython_cache", {})  # IPython 7 gives its cells a time
    entry: Any = dated.get(filename) or linecache.cache.get(filename, ())
    return entry[2] if len(entry) == 4 and (entry[1] is None or filename in dated) else None


def add_cell_source(filename: str, lines: list[str]) -> None:
    # No modification time, so that linecache never looks for the file.
    linecache.cache[filename] = sum(map(len, lines)), None, lines, filename


def nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def live_code(namespace: dict[str, Any]) -> Iterator[CodeType]:
    for value in list(namespace.values()):
        for member in list(vars(value).values()) if issubclass(type(value), type) else [value]:
            if type(member) is FunctionType:
                yield member.__code__
