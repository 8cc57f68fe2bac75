"""Give a child the user's modules, and compare loaded modules with their files.

A child normally rebuilds a module of the user's from the parent's globals, without running its
file. If those globals hold something that cannot be sent, such as a connection, the child imports
the file to make its own, and the parent's other values then override the import's.
"""

from __future__ import annotations

import builtins
import contextlib
import importlib
import importlib.util
import os
import sys
import tokenize
from collections.abc import Iterable, Iterator
from importlib.machinery import EXTENSION_SUFFIXES, SourceFileLoader
from types import CodeType, FunctionType, ModuleType
from typing import Any

from nbsafeloader.base.objects import origins
from nbsafeloader.base.patches import Patches
from nbsafeloader.pickling import global_bindings, job_state

# Globals that are never sent, since `make_module` sets up the receiver's own.
IMPORT_SYSTEM_NAMES = frozenset(
    f"__{name}__"
    for name in "builtins cached loader name path spec warningregistry rebuilt".split()
)
_REBUILT = "__rebuilt__"  # marks a module that `make_module` made


# Rebuilding or importing, in the receiver


def make_module(name: str, file: str | None, folders: list[str] | None, listed: bool) -> ModuleType:
    """Create an empty module. One that is `listed` goes into `sys.modules`, or is found there."""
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


def import_libraries(names: Iterable[str]) -> None:
    for name in names:
        if name not in sys.modules:
            with contextlib.suppress(Exception):  # if a failure matters, unpickling will say so
                importlib.import_module(name)


def import_from_files(names: list[str]) -> None:
    """Import the user's modules as stock spawn would, and let the parent's values override them."""
    if not names:
        return
    before, job = set(sys.modules), job_state.current()
    with Patches() as patches:
        patches.set(job.loading, "from_files", True)
        patches.wrap("logging:FileHandler.__init__", _open_log_without_truncating)
        if all(name in job.parents_modules for name in names):
            # The parent has imported them too, so the state that it sent has their effects.
            patches.enter_context(_restoring_containers(job.filled_by_parent))
        for name in names:
            importlib.import_module(name)
    for name in set(sys.modules) - before:
        if origins.is_user_module(name):
            global_bindings.mark_made_by_import(vars(sys.modules[name]))


def _open_log_without_truncating(
    original: Any, handler: Any, filename: Any, mode: str = "a", *args: Any, **options: Any
) -> None:
    original(handler, filename, mode.replace("w", "a"), *args, **options)


@contextlib.contextmanager
def _restoring_containers(filled: list[tuple[Any, Any]]) -> Iterator[None]:
    """Undo what the block does to `sys.path`, and to the containers that the parent has filled.

    A library that is first imported in the block adds its own containers to `filled` meanwhile.
    """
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


# Where a loaded module came from


def was_imported_from_file(name: str) -> bool:
    """Whether this process ran the module's file, as opposed to rebuilding the module."""
    namespace = origins.namespace_of(sys.modules.get(name))
    return _has_own_file(namespace) and _REBUILT not in namespace


def is_extension_module(name: str) -> bool:
    file = origins.namespace_of(sys.modules.get(name)).get("__file__")
    return str(file).endswith(tuple(EXTENSION_SUFFIXES))


def libraries_among(names: list[str]) -> list[str]:
    """Return those of these modules that are not the user's.

    Rebuilt ones are dropped first, since `is_user_module` would look at every module to judge them.
    """
    imported = (n for n in names if _REBUILT not in origins.namespace_of(sys.modules.get(n)))
    return [name for name in imported if not origins.is_user_module(name)]


def is_importable_unchanged(name: str) -> bool:
    """Whether importing a module of the user's elsewhere would give the code that is here."""
    namespace = origins.namespace_of(sys.modules.get(name))
    if name in origins.MAIN_NAMES or not _has_own_file(namespace):
        return False
    if not isinstance(file := namespace["__file__"], str):
        return False
    stem = os.path.splitext(file)[0].removesuffix(f"{os.sep}__init__")
    if not stem.endswith(os.sep + name.replace(".", os.sep)):
        return False  # loaded by path, under an invented name
    try:
        with tokenize.open(file) as source:
            on_disk = compile(source.read(), file, "exec", dont_inherit=True)
    except (OSError, SyntaxError, ValueError):
        return False
    return _matches_file(namespace, on_disk)


def differs_from_its_file(name: str) -> bool:
    """Whether a library holds code that its loader would no longer give."""
    namespace = origins.namespace_of(sys.modules.get(name))
    if type(loader := namespace.get("__loader__")) is not SourceFileLoader:
        return False
    try:
        on_disk: Any = loader.get_code(name)
    except (ImportError, OSError, SyntaxError, ValueError):
        return True
    return not _matches_file(namespace, on_disk)


def _has_own_file(namespace: dict[str, Any]) -> bool:
    """The `%%spawnable` module does not count: its file is written from the module."""
    return "__file__" in namespace and not origins.is_spawnable_namespace(namespace)


def _matches_file(namespace: dict[str, Any], file_code: CodeType) -> bool:
    """Whether each function and method that came from a file is still in that file's code."""
    on_disk, file = set(nested_code(file_code)), file_code.co_filename
    return all(code in on_disk for code in loaded_code(namespace) if code.co_filename == file)


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """Yield `code`, and that of every function and class defined inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def loaded_code(namespace: dict[str, Any]) -> Iterator[CodeType]:
    """Yield the code of the functions in `namespace`, and of the methods of its classes."""
    for value in list(namespace.values()):
        for member in list(vars(value).values()) if issubclass(type(value), type) else [value]:
            if type(member) is FunctionType:
                yield member.__code__
