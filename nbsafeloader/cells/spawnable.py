"""The modules that %%spawnable fills: alive in the kernel, and as files for everyone else."""

from __future__ import annotations

import hashlib
import importlib.util
import keyword
import linecache
import os
import sys
import unicodedata
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle

from nbsafeloader.base import temp
from nbsafeloader.base.errors import say
from nbsafeloader.base.patches import Patches
from nbsafeloader.cells import composer, statements
from nbsafeloader.cells.history import DefinitionHistory
from nbsafeloader.objects import origins

# A stored format: checkpoints name it, so it must never change.
DEFAULT_MODULE = "spawnable_cells"


class BadRequest(Exception):
    """A request that cannot be met. The text says why, and what to do."""


class SpawnableModules:
    def __init__(self, history: DefinitionHistory, folder: temp.TempFolder) -> None:
        self.history, self._temp = history, folder
        self.roots: dict[str, dict[str, Any]] = {}  # by module: the last good definitions
        self._written: dict[Path, bytes] = {}
        self._problems: set[str] = set()
        self._paths = Patches()
        self._on_path = False

    def check_name(self, name: str) -> None:
        normal = unicodedata.normalize("NFKC", name) == name
        if not name.isidentifier() or keyword.iskeyword(name) or not normal:
            raise BadRequest(f"{name!r} cannot name a module. Use letters, digits and underscores.")
        if name in self.roots:
            return
        if any(name.lower() == other.lower() for other in self.roots):
            raise BadRequest(f"{name!r} differs from another spawnable module only in case.")
        if name in sys.modules or (name != DEFAULT_MODULE and _exists_elsewhere(name)):
            raise BadRequest(
                f"There is a module named {name!r} already. Choose another with --name."
            )

    def move(self, names: list[str], module: str) -> None:
        self.check_name(module)
        namespace = self.history.namespace
        for name in names:
            if name not in namespace:
                raise BadRequest(f"{name} is not defined. Run the cell that defines it first.")
            if not self.history.recipe_of(namespace[name]):
                raise BadRequest(
                    f"{name} is not a class or function that a cell defined. "
                    "Name the definition that uses it, and it will come along."
                )
        self.roots.setdefault(module, {}).update({name: namespace[name] for name in names})
        for name in names:
            _relabel(namespace[name], module, ("__main__", *self.roots))
        self.follow()

    def follow(self) -> None:
        """Bring every module up to date with the namespace."""
        problems: set[str] = set()
        for module, roots in self.roots.items():
            self._adopt_redefinitions(module, roots, problems)
            heading = "Definitions from a notebook. This file is rewritten as the notebook changes."
            composition = composer.compose(self.history, roots, module, heading)
            self._publish(module, composition)
            problems |= {
                f"in the module {module}, {text}" for text in composition.problems.values()
            }
        for text in sorted(problems - self._problems):
            say(text)
        self._problems = problems

    def export(self, path: Path, module: str | None, force: bool) -> list[Path]:
        if module and module not in self.roots:
            raise BadRequest(f"There is no spawnable module named {module!r}.")
        self.follow()
        chosen = [self.roots[module]] if module else self.roots.values()
        if not (roots := {name: value for each in chosen for name, value in each.items()}):
            raise BadRequest(
                "Nothing to export yet. Mark cells with %%spawnable, or use %spawnable."
            )
        heading = "Definitions exported from a notebook."
        composition = composer.compose(self.history, roots, path.stem, heading)
        files = {path.with_name(name): content for name, content in composition.files.items()}
        files[path] = composition.source.encode()
        for file in files:
            if file.is_dir() or not file.parent.is_dir():
                raise BadRequest(f"{file} is a folder, or is in a folder that does not exist.")
            if os.path.lexists(file) and not force:
                raise BadRequest(f"{file} exists. Add --force to replace it.")
        for file, content in files.items():
            temp.write_atomically(file.resolve(), content)
        for text in composition.problems.values():
            say(f"in {path.name}, {text}")
        return list(reversed(files))

    def leave_search_path(self) -> None:
        self._paths.close()
        self._on_path = False

    def _adopt_redefinitions(self, module: str, roots: dict[str, Any], problems: set[str]) -> None:
        for name, old in list(roots.items()):
            new = self.history.namespace.get(name)
            if new is old:
                continue
            if (recipe := self.history.recipe_of(new)) is None:
                del roots[name]
            elif recipe.cell_succeeded:
                roots[name] = new
                _relabel(new, module, ("__main__",))
            else:
                problems.add(
                    f"the cell that redefined {name} failed, so {module} keeps the old one."
                )

    def _publish(self, name: str, composition: composer.Composition) -> None:
        folder = self._folder()
        file = folder / f"{name}.py"
        contents = {folder / each: content for each, content in composition.files.items()}
        contents[file] = composition.source.encode()  # last, so that what it reads is there
        for path, content in contents.items():
            digest = hashlib.sha1(content, usedforsecurity=False).digest()
            if self._written.get(path) != digest or not path.exists():
                temp.write_atomically(path, content)
                self._written[path] = digest
        for path in set(folder.glob(f"{name}.*.pkl")) - set(contents):
            path.unlink()
        linecache.cache.pop(str(file), None)
        module = sys.modules.get(name) or _new_module(name, file)
        for key in [key for key in vars(module) if not key.startswith("__")]:
            if key not in composition.code:
                delattr(module, key)
        vars(module).update(composition.code)
        _point_classes_at(composition, name)

    def _folder(self) -> Path:
        folder = self._temp.path() / "modules"
        folder.mkdir(exist_ok=True)
        # Python trusts a bytecode file if the source has the same size and second.
        (folder / "__pycache__").touch()
        if not self._on_path:
            self._on_path, entry = True, str(folder)
            sys.path.insert(0, entry)
            self._paths.callback(lambda: sys.path.remove(entry) if entry in sys.path else None)
            joined = os.pathsep.join(filter(None, [entry, os.environ.get("PYTHONPATH")]))
            self._paths.set_item(os.environ, "PYTHONPATH", joined)
        return folder


def _exists_elsewhere(name: str) -> bool:
    importlib.invalidate_caches()
    spec = importlib.util.find_spec(name)
    # A kernel that another kernel started has that one's folder on its path.
    return spec is not None and not temp.is_private(spec.origin or "")


def _new_module(name: str, file: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    vars(module)[origins.PARTIAL] = True
    cloudpickle.register_pickle_by_value(module)  # or joblib and Ray would keep a stale import
    return module


def _relabel(definition: Any, module: str, replaceable: tuple[str, ...]) -> None:
    if getattr(definition, "__module__", None) not in replaceable:
        return
    if isinstance(definition, type):
        for member in list(vars(definition).values()):
            inner = (
                getattr(member, "__func__", member)
                if type(member) in (staticmethod, classmethod)
                else member
            )
            nested = type(inner) is FunctionType or issubclass(type(inner), type)
            if nested and inner.__qualname__.startswith(f"{definition.__qualname__}."):
                _relabel(inner, module, replaceable)
    elif (
        "__module__" not in origins.namespace_of(definition)
        and type(definition) is not FunctionType
    ):
        return  # an instance that a decorator made: the label is its class's
    definition.__module__ = module


def _point_classes_at(composition: composer.Composition, module: str) -> None:
    """From Python 3.13, inspect finds a class in its module's file by this line number."""
    if sys.version_info >= (3, 13):
        for statement in statements.parse(composition.source).statements:
            cls = composition.code.get(statement.name)
            if statement.is_definition and isinstance(cls, type) and cls.__module__ == module:
                cls.__firstlineno__ = statement.span[0]
