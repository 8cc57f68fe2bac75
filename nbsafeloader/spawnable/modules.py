"""The modules that `%%spawnable` fills.

Each exists twice: as a module object in the notebook, which holds the notebook's own classes and
functions, and as a file on PYTHONPATH for other programs. Both follow the notebook after each cell.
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
from nbsafeloader.spawnable import composer, statements
from nbsafeloader.spawnable.composer import ComposedFile
from nbsafeloader.spawnable.dependencies import PickledValue
from nbsafeloader.spawnable.history import CellStart, DefinitionHistory
from nbsafeloader.spawnable.weak_values import UNKNOWN, RememberedValue

# A stored format: checkpoints name it, so it must never change.
DEFAULT_MODULE = "spawnable_cells"
# The docstring of every export, old ones too, and of the modules that an export creates.
EXPORT_HEADING = "Definitions exported from a notebook."
_HEADING = "Definitions from a notebook. This file is rewritten as the notebook changes."


class BadRequest(Exception):
    """A magic's request that cannot be met. The message says why, and what to do."""


class SpawnableModules:
    """All `%%spawnable` modules, and the definitions that were moved into each.

    It lasts as long as the shell. The threads that run cells call it: the main one, and those of
    subshells. It runs around every cell and before every subprocess, so its own failures are
    notices and never errors.
    """

    def __init__(self, history: DefinitionHistory, folder: Callable[[], temp.TempFolder]) -> None:
        self.history, self.files = history, ModuleFiles(folder)
        # By module: each moved definition, as of the last cell that defined it and succeeded.
        self.roots: dict[str, dict[str, Any]] = {}
        # The remembered values that the files are written from.
        self._values_in_use: weakref.WeakSet[RememberedValue] = weakref.WeakSet()
        self._problems: set[str] = set()

    def before_cell(self, source: str) -> CellStart:
        cell = statements.parse_cell(source)
        if going := cell.deletions | cell.rebindings:
            self._release_values(going)
        return self.history.before_cell(source)

    def after_cell(
        self, source: str, start: CellStart | None, module: str | None, succeeded: bool
    ) -> None:
        """Record a cell, and move its definitions if its header asked for a `module`."""
        self.history.provenance.end(succeeded)
        defined = self.history.record_cell(source, start, succeeded)
        if module and succeeded and defined:
            self.move(defined, module)
        else:
            self.update_all()
        self._release_values()

    def check_name(self, name: str) -> None:
        """Raise BadRequest unless `name` can be that of a spawnable module."""
        normal = unicodedata.normalize("NFKC", name) == name
        if not name.isidentifier() or keyword.iskeyword(name) or not normal:
            raise BadRequest(f"{name!r} cannot name a module. Use letters, digits and underscores.")
        if name in self.roots:
            return
        if any(name.lower() == other.lower() for other in self.roots):
            raise BadRequest(f"{name!r} differs from another spawnable module only in case.")
        if name != DEFAULT_MODULE and _is_taken(name):
            raise BadRequest(
                f"There is a module named {name!r} already. Choose another with --name."
            )

    def move(self, names: list[str], module: str) -> None:
        """Make the named definitions belong to a module, from now on."""
        self.check_name(module)
        namespace = self.history.namespace
        for name in names:
            if not self.history.record_of(self._look_up(name)):
                raise BadRequest(
                    f"{name} is not a class or function that a cell defined. "
                    "Name the definition that uses it, and it will be included."
                )
        self.roots.setdefault(module, {}).update({name: namespace[name] for name in names})
        for name in names:
            _set_module(namespace[name], module, ("__main__", *self.roots))
        self.update_all()

    def update_all(self) -> None:
        """Bring every module and its file up to date, and report each new problem once."""
        problems: set[str] = set()
        self._values_in_use.clear()
        for module, roots in self.roots.items():
            self._adopt_redefinitions(module, roots, problems)
            problems |= {f"in the module {module}, {text}" for text in self._publish(module, roots)}
        if new := sorted(problems - self._problems):
            heading = (
                "workers are not affected, but other programs may not be able to use a "
                "%%spawnable definition"
            )
            print_notice(format_listing(heading, new))
        self._problems = problems

    def roots_to_export(self, names: list[str], module: str | None) -> dict[str, Any]:
        """Return what to export: `names` and the definitions of `module`, or else all."""
        if module and module not in self.roots:
            raise BadRequest(f"There is no spawnable module named {module!r}.")
        self.update_all()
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

    def _release_values(self, going: Collection[str] = ()) -> None:
        """Stop holding values that the notebook has dropped, or whose names are `going`.

        Those that a module's file still needs are pickled to disk first.
        """
        stored: dict[int, tuple[Any, Any]] = {}

        def store(value: Any) -> Any:
            if id(value) not in stored:
                stored[id(value)] = value, UNKNOWN
                with contextlib.suppress(Exception):  # the module's notice will name the value
                    stored[id(value)] = value, PickledValue(value, self.history.name_of)
            return stored[id(value)][1]

        for remembered in self.history.take_values_to_release(going):
            remembered.release(store if remembered in self._values_in_use else lambda _: UNKNOWN)

    def _adopt_redefinitions(self, module: str, roots: dict[str, Any], problems: set[str]) -> None:
        """Replace each moved definition that a cell has defined again, or drop it if gone."""
        for name, old in list(roots.items()):
            new = self.history.namespace.get(name)
            if new is old:
                continue
            if (record := self.history.record_of(new)) is None:
                del roots[name]
            elif record.cell_succeeded:
                roots[name] = new
                _set_module(new, module, ("__main__",))
            else:
                problems.add(
                    f"the cell that redefined {name} failed, so {module} keeps the old one."
                )

    def _publish(self, name: str, roots: dict[str, Any]) -> list[str]:
        """Update a module and its file, and return their problems."""
        module = _live_module(name)
        vars(module).update(roots)
        try:
            composed = composer.compose(self.history, roots, name, _HEADING)
            for record in composed.dependencies.records:
                self._values_in_use.update(record.values_read.values())
            for key in [key for key in vars(module) if not key.startswith("__")]:
                if key not in composed.code:
                    delattr(module, key)
            vars(module).update(composed.code)
            _set_first_line_numbers(composed, name)
            file = self.files.write(name, composed)
            if not module.__spec__ and (spec := importlib.util.spec_from_file_location(name, file)):
                vars(module).update(  # as importing it from the file would
                    __spec__=spec, __loader__=spec.loader, __file__=spec.origin, __package__=""
                )
        except Exception as error:
            self.files.withdraw(name)  # or other programs would import what is out of date
            why = error.strerror if isinstance(error, OSError) else None  # without the temp path
            return [
                f"its file cannot be written ({why or describe_error(error)}), so other programs "
                "cannot import it. If the temp folder is full, make room there."
            ]
        return list(composed.problems.values())


class ModuleFiles:
    """The files of the spawnable modules, in a temp folder on sys.path and PYTHONPATH."""

    def __init__(self, folder: Callable[[], temp.TempFolder]) -> None:
        self._temp = folder
        self._written: dict[Path, bytes] = {}
        self._on_path: str | None = None

    def write(self, name: str, composed: ComposedFile) -> Path:
        """Write those of a module's files that have changed or gone, and return its path.

        Raise OSError if the disk is full.
        """
        folder = self._folder()
        file = folder / f"{name}.py"
        contents = {folder / each: content for each, content in composed.dependencies.files.items()}
        contents[file] = composed.text.encode()  # last, so that what it reads is there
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
        """Delete a module's file and its pickles."""
        for path in [each for each in self._written if each.name.partition(".")[0] == name]:
            with contextlib.suppress(OSError):  # it has gone already
                path.unlink()

    def leave_search_path(self) -> None:
        """Take the folder off sys.path and PYTHONPATH, and keep what the user has added."""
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
        # A file of this name keeps Python from caching bytecode, which it would trust for an edited
        # source with the same size and second.
        (folder / "__pycache__").touch()
        if not self._on_path:
            self._on_path = str(folder)
            sys.path.insert(0, self._on_path)
            entries = filter(None, [self._on_path, os.environ.get("PYTHONPATH")])
            os.environ["PYTHONPATH"] = os.pathsep.join(entries)
        return folder


def is_an_export(file: Path) -> bool:
    with contextlib.suppress(OSError), file.open("rb") as opened:
        return EXPORT_HEADING.encode() in opened.readline(200)
    return False


def _is_taken(name: str) -> bool:
    """Return whether another module has this name.

    An export does not count, since the notebook's cells are its source.
    """
    if name in sys.modules:
        return origins.namespace_of(sys.modules[name]).get("__doc__") != EXPORT_HEADING
    importlib.invalidate_caches()
    if (spec := importlib.util.find_spec(name)) is None:
        return False
    # A kernel that another kernel started has that one's folder on its path.
    return not (temp.is_in_temp_folder(file := spec.origin or "") or is_an_export(Path(file)))


def _live_module(name: str) -> ModuleType:
    """Return the module object in the notebook, creating it on first use.

    It replaces an export of the same name that has been imported, as loading a checkpoint does.
    Names that the new module lacks are still looked up in that export.
    """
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


def _set_module(definition: Any, module: str, replaceable: tuple[str, ...]) -> None:
    """Set `__module__` of a definition and its members, where it is now one of `replaceable`."""
    if getattr(definition, "__module__", None) not in replaceable:
        return
    namespace = origins.namespace_of(definition)
    if isinstance(definition, type):
        for member in list(vars(definition).values()):
            inner = member.__func__ if type(member) in (staticmethod, classmethod) else member
            nested = type(inner) is FunctionType or issubclass(type(inner), type)
            if nested and inner.__qualname__.startswith(f"{definition.__qualname__}."):
                _set_module(inner, module, replaceable)
    elif type(definition) is not FunctionType and "__module__" not in namespace:
        return  # an instance that a decorator made, whose __module__ is its class's
    definition.__module__ = module


def _set_first_line_numbers(composed: ComposedFile, module: str) -> None:
    """Set `__firstlineno__`, by which inspect finds a class in its file from Python 3.13."""
    if sys.version_info >= (3, 13):
        for statement in statements.parse_cell(composed.text).statements:
            cls = composed.code.get(statement.name)
            if statement.is_definition and isinstance(cls, type) and cls.__module__ == module:
                cls.__firstlineno__ = statement.span[0]
