"""Rebuild the user's modules in a child, without running their files.

Run the file of a module of the user's in a child, since it holds what cannot be sent.
"""

from __future__ import annotations

import builtins
import contextlib
import importlib
import importlib.util
import linecache
import os
import sys
import tokenize
from collections.abc import Iterable, Iterator
from importlib.machinery import SourceFileLoader
from types import CodeType, FunctionType, ModuleType
from typing import Any

from nbsafeloader.base.objects import origins
from nbsafeloader.base.patches import Patches
from nbsafeloader.pickling import global_bindings, job_state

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


def was_imported_from_file(name: str) -> bool:
    namespace = origins.namespace_of(sys.modules.get(name))
    return (
        _REBUILT not in namespace
        and not origins.is_spawnable_namespace(namespace)
        and "__file__" in namespace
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
        each not in on_disk
        for each in loaded_code(namespace)
        if each.co_filename == code.co_filename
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


def loaded_code(namespace: dict[str, Any]) -> Iterator[CodeType]:
    for value in list(namespace.values()):
        for member in list(vars(value).values()) if issubclass(type(value), type) else [value]:
            if type(member) is FunctionType:
                yield member.__code__


def import_from_files(names: list[str]) -> None:
    """Import as stock spawn does, and let the parent's values override what that made."""
    if not names:
        return
    before, job = set(sys.modules), job_state.current()
    with Patches() as patches:
        patches.set(job.loading, "from_files", True)
        patches.wrap("logging:FileHandler.__init__", _keeping_the_log)
        if all(name in job.parents_modules for name in names):  # so these show its effects already
            patches.enter_context(_keeping(job.filled_by_parent))
        for name in names:
            importlib.import_module(name)
    for name in set(sys.modules) - before:
        if origins.is_user_module(name):
            global_bindings.mark_made_by_import(vars(sys.modules[name]))


def _keeping_the_log(
    original: Any, handler: Any, filename: Any, mode: str = "a", *args: Any, **options: Any
) -> None:
    original(handler, filename, mode.replace("w", "a"), *args, **options)


@contextlib.contextmanager
def _keeping(filled: list[tuple[Any, Any]]) -> Iterator[None]:
    """A library that the file is the first to import adds to `filled` meanwhile."""
    containers: list[Any] = [sys.path, *(each for each, _ in filled)]
    earlier, count = [(each, each.copy()) for each in containers], len(filled)
    try:
        yield
    finally:
        for container, contents in earlier + filled[count:]:
            if type(container) is dict:
                container.update(contents)
            else:
                container[:] = contents


def is_importable_unchanged(name: str) -> bool:
    """Whether importing `name` elsewhere would give the code that is loaded here."""
    namespace = origins.namespace_of(sys.modules.get(name))
    file = namespace.get("__file__")
    if (
        name in origins.MAIN_NAMES
        or origins.is_spawnable_namespace(namespace)
        or not isinstance(file, str)
    ):
        return False
    stem = os.path.splitext(file)[0].removesuffix(f"{os.sep}__init__")
    tail = name.replace(".", os.sep)
    if not stem.endswith(os.sep + tail):
        return False  # loaded by path, under an invented name
    try:
        with tokenize.open(file) as source:
            on_disk = set(nested_code(compile(source.read(), file, "exec", dont_inherit=True)))
    except (OSError, SyntaxError, ValueError):
        return False
    return all(code in on_disk for code in loaded_code(namespace) if code.co_filename == file)
