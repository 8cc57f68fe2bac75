"""Find all that some definitions need: other definitions, steps, imports and values.

Write down a value of the notebook that is no literal: as an import, or as a pickle file.
"""

from __future__ import annotations

import ast
import builtins
import enum
import io
import pickle
import re
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle

from nbsafeloader.base.errors import describe_error
from nbsafeloader.base.objects import origins
from nbsafeloader.memory import allocation
from nbsafeloader.spawnable import contents, literals, mentions
from nbsafeloader.spawnable.history import DefinitionHistory, DefinitionRecord
from nbsafeloader.spawnable.literals import import_location
from nbsafeloader.spawnable.readings import UNKNOWN
from nbsafeloader.spawnable.steps import GlobalVersion, Step
from nbsafeloader.spawnable.uses import COMMAND_LINE

_BUILD_IT_THERE = "Create it inside the class or function that uses it, or pass it as an argument."


@dataclass
class WrittenValue:
    """A value as source text, which may read a pickle file. No text if it cannot be written."""

    value: Any
    text: str | None
    definitions: list[Any]
    file: str | None = None


@dataclass
class StagedValue:
    """One version of a global that the file builds up by steps and edits, as the notebook did."""

    version: GlobalVersion
    live: Any


class Dependencies:
    """Each name's *meaning* is a live value, or a Stage where that value would not do."""

    def __init__(
        self, history: DefinitionHistory, roots: dict[str, Any], stem: str, asks_again: bool
    ) -> None:
        self.history, self.current = history, {**history.namespace, **roots}
        self._stem, self._asks_again = stem, asks_again
        self.recipes: dict[DefinitionRecord, Any] = {}  # each with its class or function
        self.inputs: dict[
            DefinitionRecord | Step, dict[str, Any]
        ] = {}  # the meanings that each read
        self.final: dict[str, Any] = {}  # the meanings that the file ends with
        self.values: dict[int, WrittenValue] = {}
        self.devices: dict[str, str] = {}  # by global: the expression to move it to
        self.imports: set[str] = set()
        self.files: dict[str, bytes] = {}
        self.problems: dict[str, str] = {}
        self.unrepeated: list[tuple[str, Step]] = []  # frozen, though they depend on the machine
        for name in roots:
            self.need(name)

    def need(self, name: str) -> None:
        if name == "get_ipython":
            self.problems[name] = (
                "a definition uses a %magic or !command, which works only in IPython. "
                "Write that line in plain Python."
            )
        elif name not in self.final and name in self.current and not self.is_builtin(name):
            meaning, provenance = self.current[name], self.history.provenance
            if self._asks_again and meaning is self.history.namespace.get(name):
                meaning = self._meaning(
                    name, _unless_only_argparse(provenance.version(name)), meaning
                )
                if type(meaning) is not StagedValue and (device := provenance.device_of(name)):
                    self._need_device(name, device)
            self.final[name] = meaning
            self.collect(name, meaning)

    def collect(self, name: str, meaning: Any) -> None:
        if type(meaning) is StagedValue:
            self._collect_stage(name, meaning)
        elif recipe := self.history.recipe_of(meaning):
            self._collect_recipe(recipe, meaning)
        elif meaning is UNKNOWN:
            self.note_lost_reading(name)
        elif id(meaning) not in self.values and not self.imports_for(name, meaning):
            written = self.values[id(meaning)] = self._write(name, meaning)
            for definition in written.definitions:
                self.collect(name, definition)

    def note_lost_reading(self, name: str) -> None:
        self.problems[name] = (
            f"a definition read {name}, which has changed since. Run the cell with that "
            f"definition again, and do not change {name} later in the same cell."
        )

    def imports_for(self, name: str, value: Any) -> list[str]:
        mentioned = {word for recipe in self.recipes for word in recipe.statement.uses.mentioned}
        texts = (each.text for each in self.inputs if isinstance(each, Step))
        mentioned.update(re.findall(r"\w+", " ".join(texts)))
        return _import_lines(name, value, mentioned, self.history)

    def is_repeated(self, name: str, version: GlobalVersion) -> bool:
        return self._asks_again and bool(version.step and version.step.repeats(name))

    def is_class_of(self, name: str, value: Any) -> bool:
        """Whether a class statement gives `name` this value, which edits may then change."""
        is_class = issubclass(type(value), type) and not issubclass(value, enum.Enum)
        return is_class and self.history.name_of(value) == name

    def is_builtin(self, name: str) -> bool:
        """IPython puts a guard around open() in the namespace, and a few names of its own."""
        wrapped = getattr(self.current.get(name), "__wrapped__", None) if name == "open" else None
        return wrapped is builtins.open or name in ("__name__", "__builtins__", "get_ipython")

    def _need_device(self, name: str, device: ast.expr) -> None:
        read = mentions.when_run(device).names - vars(builtins).keys() - {name}
        if read <= self.current.keys():
            self.devices[name] = ast.unparse(device)
            for each in sorted(read):
                self.need(each)

    def _meaning(self, name: str, version: GlobalVersion, live: Any) -> Any:
        step, root = version.step, version.contents.get(())
        if self._asks_again and step and step.questions and not step.results:
            self.unrepeated.append((name, step))
        if self.is_repeated(name, version) or (root and self.is_class_of(name, live)):
            return StagedValue(version, live)
        if version.code is not None or not (root and root.source):
            return live
        changes = self._changes_since(version, live)
        is_a_registry = root.identity == id(live) and any(edit.holds_code for edit in changes)
        return StagedValue(version, live) if changes and not is_a_registry else live

    def _live(self, name: str, version: GlobalVersion) -> Any:
        if version.code is not None:
            return version.code
        is_current = version.binding == self.history.provenance.bindings[name]
        return self.current.get(name, UNKNOWN) if is_current else UNKNOWN

    def _changes_since(self, version: GlobalVersion, live: Any) -> list[contents.Edit]:
        return contents.diff(version.contents, self.history.provenance.capture(live))

    def _collect_stage(self, name: str, stage: StagedValue) -> None:
        step = stage.version.step
        if self.is_class_of(name, stage.live):
            self.collect(name, stage.live)
        if not (step and self.is_repeated(name, stage.version)):
            source = stage.version.contents[()].source
            for definition in source.definitions if source else ():
                self.collect(name, definition)
        elif step not in self.inputs:
            inputs = self.inputs[step] = {}
            for read, version in step.inputs.items():
                if not self.is_builtin(read):
                    inputs[read] = self._meaning(read, version, self._live(read, version))
                    self.collect(read, inputs[read])
            for read in sorted(step.needs_later):
                self.need(read)

    def _collect_recipe(self, recipe: DefinitionRecord, value: Any) -> None:
        if recipe in self.recipes:
            return
        self.recipes[recipe], inputs = value, self.inputs.setdefault(recipe, {})
        statement = recipe.statement
        if {"eval", "exec", "globals"} & set(statement.needs_later):
            self.problems[statement.name] = (
                f"{statement.name} looks names up by string, so the file may lack some. "
                "Add them with %spawnable NAME."
            )
        for name in dict.fromkeys([*recipe.context, *recipe.step.inputs]):
            if not self.is_builtin(name):
                inputs[name] = self._read_by(recipe, name)
                self.collect(name, inputs[name])
        for name, step in recipe.step.outlived.items():
            version = GlobalVersion(step.results.get(name, {}), step)
            if self.is_repeated(name, version):
                self._collect_stage(name, StagedValue(version, UNKNOWN))
            elif self._asks_again:
                self.unrepeated.append((name, step))
        for name in statement.needs_later:
            self.need(name)
        for follower in recipe.followers:
            self._collect_recipe(follower, UNKNOWN)

    def _read_by(self, recipe: DefinitionRecord, name: str) -> Any:
        reading, version = recipe.context.get(name), recipe.step.inputs.get(name)
        if not version:
            return recipe.context[name].value()
        version = _unless_only_argparse(version)
        has_exact_code = version.code is not None and recipe.step.is_exact
        live = reading.value() if reading and not has_exact_code else self._live(name, version)
        meaning, root = self._meaning(name, version, live), version.contents.get(())
        if meaning is live and root and root.identity == id(live):  # too large to build up
            changes = (e for e in self._changes_since(version, live) if not e.holds_code)
            if any(recipe.step.uses.reads(name, edit.route) for edit in changes):
                self.note_lost_reading(name)
        return meaning

    def _write(self, name: str, value: Any) -> WrittenValue:
        if source := literals.to_source(value, self.history.name_of):
            self.imports |= source.imports
            return WrittenValue(value, source.text, source.definitions)
        try:
            pickled, definitions = _pickle_value(value, self.history.name_of)
        except Exception as error:
            why = f"{name} ({type(value).__name__}) cannot be written ({describe_error(error)})"
            self.problems[name] = f"{why}. {_BUILD_IT_THERE}"
            return WrittenValue(value, None, [])
        file = ".".join([self._stem, *re.findall(r"\w+", name), "pkl"])
        while file.lower() in map(str.lower, self.files):  # X and x, on Windows
            file = file.replace(".pkl", "_.pkl")
        self.files[file] = pickled
        return WrittenValue(value, f"_Values.read({file!r})", definitions, file)


def _unless_only_argparse(version: GlobalVersion) -> GlobalVersion:
    """Parsed arguments with no default from the machine are plain values."""
    is_plain = version.step and version.step.questions == {COMMAND_LINE}
    return replace(version, step=None) if is_plain else version


def _import_lines(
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
        return [
            line,
            *(f"import {part}" for part in _submodules_to_import(value, mentioned, history)),
        ]
    if (home := import_location(value)) and "." not in home[1] and home[0] != "builtins":
        return [f"from {home[0]} import {home[1]}" + f" as {name}" * (home[1] != name)]
    return []


def _submodules_to_import(
    package: ModuleType, mentioned: set[str], history: DefinitionHistory
) -> list[str]:
    """`xml.dom` exists only because a cell said `import xml.dom`."""
    return [
        module
        for module in history.dotted_imports
        if module.startswith(f"{package.__name__}.") and module.split(".")[-1] in mentioned
    ]


def _pickle_value(value: Any, name_of: Callable[[Any], str | None]) -> tuple[bytes, list[Any]]:
    """With the definitions that the pickle names."""
    if type(value) is PickledValue:
        return value.pickled(), value.definitions
    snapshot = _ValuePickler(name_of)
    snapshot.dump(value)
    return snapshot.file.getvalue(), snapshot.definitions


class PickledValue:
    """A value that the notebook has let go of, and that a module is still written from."""

    def __init__(self, value: Any, name_of: Callable[[Any], str | None]) -> None:
        snapshot = _ValuePickler(name_of)
        snapshot.dump(value)
        self.definitions, self._file = snapshot.definitions, allocation.open_temp_file()
        weakref.finalize(self, self._file.close)
        self._file.write(snapshot.file.getbuffer())
        self._file.flush()

    def pickled(self) -> bytes:
        self._file.seek(0)
        return self._file.read()


class _ValuePickler(cloudpickle.Pickler):  # type: ignore[misc]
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
        if kind is origins.find_loaded("numpy", "memmap") and value.filename:
            if type(value.base).__name__ != "mmap" or value.mode == "c":
                raise pickle.PicklingError("it is a view or a private copy of a memory map")
            mode, order = "r" if value.mode == "r" else "r+", "F" if value.flags.fnc else "C"
            return kind, (str(value.filename), value.dtype, mode, value.offset, value.shape, order)
        return super().reducer_override(value)
