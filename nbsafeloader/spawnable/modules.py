"""The modules that %%spawnable fills: alive in the kernel, and as files for everyone else.

The files of the %%spawnable modules, and their folder's place on the search paths.
"""

from __future__ import annotations

import contextlib
import hashlib
import importlib.util
import keyword
import linecache
import os
import sys
import unicodedata
import weakref
from collections.abc import Callable, Collection
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle

from nbsafeloader.base import temp
from nbsafeloader.base.errors import describe_error, format_listing, print_notice
from nbsafeloader.base.objects import origins
from nbsafeloader.spawnable import checkpoints, composer, dependencies, statements
from nbsafeloader.spawnable.composer import ComposedFile
from nbsafeloader.spawnable.history import CellStart, DefinitionHistory
from nbsafeloader.spawnable.readings import UNKNOWN, RememberedValue

_HEADING = "Definitions from a notebook. This file is rewritten as the notebook changes."


class BadRequest(Exception):
    """A request that cannot be met. The text says why, and what to do."""


class SpawnableModules:
    """The moved definitions, by module, for the life of the shell. Only the main thread calls it.

    It runs around every cell and subprocess, so its own trouble is a notice and never an error.
    """

    def __init__(self, history: DefinitionHistory, folder: Callable[[], temp.TempFolder]) -> None:
        self.history, self.files = history, ModuleFiles(folder)
        self.roots: dict[str, dict[str, Any]] = {}  # by module: the last good definitions
        self._readings: weakref.WeakSet[RememberedValue] = (
            weakref.WeakSet()
        )  # what they are written from
        self._problems: set[str] = set()

    def before_cell(self, source: str) -> CellStart:
        cell = statements.parse_cell(source)
        if going := cell.deletions | cell.rebindings:
            self._let_go(going)
        return self.history.before(source)

    def after_cell(
        self, source: str, before: CellStart | None, module: str | None, succeeded: bool
    ) -> None:
        """`module` is the one that the cell asked for, if any."""
        self.history.provenance.end(succeeded)
        defined = self.history.record(source, before, succeeded)
        if module and succeeded and defined:
            self.move(defined, module)
        else:
            self.follow()
        self._let_go()

    def check_name(self, name: str) -> None:
        normal = unicodedata.normalize("NFKC", name) == name
        if not name.isidentifier() or keyword.iskeyword(name) or not normal:
            raise BadRequest(f"{name!r} cannot name a module. Use letters, digits and underscores.")
        if name in self.roots:
            return
        if any(name.lower() == other.lower() for other in self.roots):
            raise BadRequest(f"{name!r} differs from another spawnable module only in case.")
        if name != checkpoints.DEFAULT_MODULE and _is_taken(name):
            raise BadRequest(
                f"There is a module named {name!r} already. Choose another with --name."
            )

    def move(self, names: list[str], module: str) -> None:
        self.check_name(module)
        namespace = self.history.namespace
        for name in names:
            if not self.history.recipe_of(self._look_up(name)):
                raise BadRequest(
                    f"{name} is not a class or function that a cell defined. "
                    "Name the definition that uses it, and it will be included."
                )
        self.roots.setdefault(module, {}).update({name: namespace[name] for name in names})
        for name in names:
            _relabel(namespace[name], module, ("__main__", *self.roots))
        self.follow()

    def follow(self) -> None:
        """Bring every module up to date with the namespace."""
        problems: set[str] = set()
        self._readings.clear()
        for module, roots in self.roots.items():
            self._adopt_redefinitions(module, roots, problems)
            problems |= {f"in the module {module}, {text}" for text in self._publish(module, roots)}
        if new := sorted(problems - self._problems):
            print_notice(
                format_listing(
                    "workers are not affected, but other programs may not be able to use a "
                    "%%spawnable definition",
                    new,
                )
            )
        self._problems = problems

    def chosen(self, names: list[str], module: str | None) -> dict[str, Any]:
        """What to export: these globals and this module's definitions, or else every module's."""
        if module and module not in self.roots:
            raise BadRequest(f"There is no spawnable module named {module!r}.")
        self.follow()
        modules = [self.roots[module]] if module else [] if names else self.roots.values()
        roots = {name: value for each in modules for name, value in each.items()}
        for name in names:
            roots[name] = self._look_up(name)
        if not roots:
            raise BadRequest(
                "Nothing to export yet. Name the definitions, as in %nbsafeloader export job.py "
                "MyDataset, or mark their cells with %%spawnable."
            )
        return roots

    def _look_up(self, name: str) -> Any:
        if name not in self.history.namespace:
            raise BadRequest(f"{name} is not defined. Run the cell that defines it first.")
        return self.history.namespace[name]

    def _let_go(self, going: Collection[str] = ()) -> None:
        """Stop holding values that the notebook has dropped, or is `going` to, by name."""
        stored: dict[int, tuple[Any, Any]] = {}

        def store(value: Any) -> Any:
            if id(value) not in stored:
                stored[id(value)] = value, UNKNOWN
                with contextlib.suppress(Exception):  # the module's notice will name the value
                    stored[id(value)] = (
                        value,
                        dependencies.PickledValue(value, self.history.name_of),
                    )
            return stored[id(value)][1]

        for reading in self.history.held_but_unwanted(going):
            reading.release(store if reading in self._readings else lambda _: UNKNOWN)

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

    def _publish(self, name: str, roots: dict[str, Any]) -> list[str]:
        """Update the module and its file, and return what is wrong with them."""
        module = _live_module(name)
        vars(module).update(roots)
        try:
            composition = composer.compose(self.history, roots, name, _HEADING)
            for recipe in composition.needs.recipes:
                self._readings.update(recipe.context.values())
            for key in [key for key in vars(module) if not key.startswith("__")]:
                if key not in composition.code:
                    delattr(module, key)
            vars(module).update(composition.code)
            _point_classes_at(composition, name)
            _locate(module, self.files.write(name, composition))
        except Exception as error:
            self.files.withdraw(name)  # or other programs would import what is out of date
            why = error.strerror if isinstance(error, OSError) else None  # with no random path
            return [
                f"its file cannot be written ({why or describe_error(error)}), so other programs cannot "
                "import it. If the temp folder is full, make room there."
            ]
        return list(composition.problems.values())


def _is_taken(name: str) -> bool:
    """An export does not count: the notebook's cells are its source."""
    if name in sys.modules:
        return origins.namespace_of(sys.modules[name]).get("__doc__") != checkpoints.EXPORT_HEADING
    importlib.invalidate_caches()
    if (spec := importlib.util.find_spec(name)) is None:
        return False
    # A kernel that another kernel started has that one's folder on its path.
    return not (
        temp.is_in_temp_folder(file := spec.origin or "") or checkpoints.is_an_export(Path(file))
    )


def _live_module(name: str) -> ModuleType:
    """It replaces an export that a checkpoint has imported, which still answers for the rest."""
    exported = origins.namespace_of(sys.modules.get(name))
    if origins.is_spawnable_namespace(exported):
        return sys.modules[name]

    def from_the_export(attribute: str) -> Any:
        if attribute.startswith("__") or attribute not in exported:
            raise AttributeError(f"module {name!r} has no attribute {attribute!r}")
        return exported[attribute]

    module = sys.modules[name] = ModuleType(name)
    vars(module)[origins.SPAWNABLE_MARK] = True
    vars(module).update({"__getattr__": from_the_export} if exported else {})
    cloudpickle.register_pickle_by_value(module)  # or joblib and Ray would keep a stale import
    return module


def _locate(module: ModuleType, file: Path) -> None:
    if module.__spec__ is None and (
        spec := importlib.util.spec_from_file_location(module.__name__, file)
    ):
        vars(module).update(
            __spec__=spec, __loader__=spec.loader, __file__=spec.origin, __package__=""
        )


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


def _point_classes_at(composition: composer.ComposedFile, module: str) -> None:
    """From Python 3.13, inspect finds a class in its module's file by this line number."""
    if sys.version_info >= (3, 13):
        for statement in statements.parse_cell(composition.source).statements:
            cls = composition.code.get(statement.name)
            if statement.is_definition and isinstance(cls, type) and cls.__module__ == module:
                cls.__firstlineno__ = statement.span[0]


class ModuleFiles:
    """Writes only what has changed, and again whatever has been cleaned away."""

    def __init__(self, folder: Callable[[], temp.TempFolder]) -> None:
        self._temp = folder
        self._written: dict[Path, bytes] = {}
        self._on_path: str | None = None

    def write(self, name: str, composition: ComposedFile) -> Path:
        """Raises OSError if there is no room."""
        folder = self._folder()
        file = folder / f"{name}.py"
        contents = {folder / each: content for each, content in composition.needs.files.items()}
        contents[file] = composition.source.encode()  # last, so that what it reads is there
        for path, content in contents.items():
            digest = hashlib.sha1(content, usedforsecurity=False).digest()
            if self._written.get(path) != digest or not path.exists():
                temp.write_atomically(path, content)
                self._written[path] = digest
        for path in set(folder.glob(f"{name}.*.pkl")) - set(contents):
            path.unlink()
        linecache.cache.pop(str(file), None)
        return file

    def withdraw(self, name: str) -> None:
        for path in [each for each in self._written if each.name.partition(".")[0] == name]:
            with contextlib.suppress(OSError):  # it has gone already
                path.unlink()

    def leave_search_path(self) -> None:
        """Whatever the user has added since stays."""
        entry, self._on_path = self._on_path, None
        if entry in sys.path:
            sys.path.remove(entry)
        entries = os.environ.get("PYTHONPATH", "").split(os.pathsep)
        if entries == [entry]:
            del os.environ["PYTHONPATH"]
        elif entry in entries:
            os.environ["PYTHONPATH"] = os.pathsep.join(each for each in entries if each != entry)

    def _folder(self) -> Path:
        folder = self._temp().path() / "modules"
        folder.mkdir(exist_ok=True)
        # Python trusts a bytecode file if the source has the same size and second.
        (folder / "__pycache__").touch()
        if not self._on_path:
            self._on_path = str(folder)
            sys.path.insert(0, self._on_path)
            entries = filter(None, [self._on_path, os.environ.get("PYTHONPATH")])
            os.environ["PYTHONPATH"] = os.pathsep.join(entries)
        return folder
