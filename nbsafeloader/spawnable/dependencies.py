"""Find all that a file must hold for some definitions: other definitions, steps, imports, values.

A value becomes an import if it can, else source text (literals.py), else a pickle beside the file.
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
from dataclasses import dataclass, replace
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle

from nbsafeloader.base.errors import describe_error
from nbsafeloader.base.objects import origins
from nbsafeloader.memory import allocation
from nbsafeloader.spawnable import contents, literals, mentions
from nbsafeloader.spawnable.cell_steps import CellStep, GlobalVersion
from nbsafeloader.spawnable.history import DefinitionHistory, DefinitionRecord
from nbsafeloader.spawnable.literals import NameOf
from nbsafeloader.spawnable.uses import COMMAND_LINE
from nbsafeloader.spawnable.weak_values import UNKNOWN

_UNWRITABLE_FIX = "Create it inside the class or function that uses it, or pass it as an argument."


@dataclass
class WrittenValue:
    """A value as an expression, which may read a pickle file."""

    value: Any
    text: str | None  # None if the value cannot be written
    definitions: list[Any]  # that the file must have made first
    file: str | None = None


@dataclass
class StagedValue:
    """One version of a global that the file builds up by steps and edits, as the notebook did."""

    version: GlobalVersion
    live: Any  # the notebook's object, or UNKNOWN


class Dependencies:
    """Everything that one file needs for the globals `roots`. composer.py may add to it.

    The *meaning* of a name is what the file must bind it to at some point. That is the notebook's
    live value, or a `StagedValue` if the value has changed since or must be computed again.
    """

    def __init__(
        self, history: DefinitionHistory, roots: dict[str, Any], stem: str, recompute_settings: bool
    ) -> None:
        self.history, self.current = history, {**history.namespace, **roots}
        self._stem, self._recompute_settings = stem, recompute_settings
        self.records: dict[DefinitionRecord, Any] = {}  # each with its class or function
        # The statements of the file, each with the meanings of the names that it read.
        self.inputs: dict[DefinitionRecord | CellStep, dict[str, Any]] = {}
        self.final: dict[str, Any] = {}  # the meanings that the file ends with
        self.values: dict[int, WrittenValue] = {}  # by id()
        self.devices: dict[str, str] = {}  # by global: the expression to move it to
        self.imports: set[str] = set()
        self.files: dict[str, bytes] = {}  # the pickles, by file name
        self.problems: dict[str, str] = {}
        # Globals that are frozen, though they depend on the machine.
        self.frozen_from_machine: list[tuple[str, CellStep]] = []
        for name in roots:
            self.need(name)

    def need(self, name: str) -> None:
        """Have the file end with the global `name` as the notebook has it now."""
        if name == "get_ipython":
            self.problems[name] = (
                "a definition uses a %magic or !command, which works only in IPython. "
                "Write that line in plain Python."
            )
        elif name not in self.final and name in self.current and not self.is_builtin(name):
            meaning, provenance = self.current[name], self.history.provenance
            if self._recompute_settings and meaning is self.history.namespace.get(name):
                version = _unless_only_argparse(provenance.version(name))
                meaning = self._meaning(name, version, meaning)
                device = provenance.hints.device_of(name)
                if device and type(meaning) is not StagedValue:
                    self._need_device(name, device)
            self.final[name] = meaning
            self.collect(name, meaning)

    def collect(self, name: str, meaning: Any) -> None:
        """Add all that it takes to bind `name` to `meaning`."""
        if type(meaning) is StagedValue:
            self._collect_stage(name, meaning)
        elif record := self.history.record_of(meaning):
            self._collect_record(record, meaning)
        elif meaning is UNKNOWN:
            self.report_lost_value(name)
        elif id(meaning) not in self.values and not self.imports_for(name, meaning):
            written = self.values[id(meaning)] = self._write_value(name, meaning)
            for definition in written.definitions:
                self.collect(name, definition)

    def report_lost_value(self, name: str) -> None:
        self.problems[name] = (
            f"a definition read {name}, which has changed since. Run the cell with that "
            f"definition again, and do not change {name} later in the same cell."
        )

    def imports_for(self, name: str, value: Any) -> list[str]:
        """Return the import lines that bind `name` to `value`, or none if no import can."""
        for module, member, alias in reversed(self.history.imports):  # prefer the cell's own import
            member = name if member == "*" else member
            offered = origins.namespace_of(sys.modules.get(module)) if alias in (name, "*") else {}
            if member in offered and offered[member] is value:
                return [f"from {module} import {_aliased(member, name)}"]
        if issubclass(type(value), ModuleType) and origins.module_with_globals(vars(value)):
            modules = _aliased(value.__name__, name), *self._submodules_of(value.__name__)
            return [f"import {each}" for each in modules]
        if location := literals.import_location(value):
            module, member = location
            if "." not in member and module != "builtins":
                return [f"from {module} import {_aliased(member, name)}"]
        return []

    def is_repeated(self, name: str, version: GlobalVersion) -> bool:
        """Return whether the file gets this version of a global by running its step again."""
        return self._recompute_settings and bool(version.step and version.step.repeats(name))

    def is_class_of(self, name: str, value: Any) -> bool:
        """Return whether a class statement gives `name` this value, which edits may change."""
        is_class = issubclass(type(value), type) and not issubclass(value, enum.Enum)
        return is_class and self.history.name_of(value) == name

    def is_builtin(self, name: str) -> bool:
        """Return whether a global is one that Python or IPython put in the namespace.

        IPython adds a few names of its own, and a guard around open().
        """
        wrapped = getattr(self.current.get(name), "__wrapped__", None) if name == "open" else None
        return wrapped is builtins.open or name in ("__name__", "__builtins__", "get_ipython")

    def _submodules_of(self, package: str) -> list[str]:
        """Return the submodules that a cell imported and the file mentions.

        `xml.dom` exists only because a cell said `import xml.dom`.
        """
        mentioned = {word for record in self.records for word in record.statement.uses.mentioned}
        texts = (each.text for each in self.inputs if isinstance(each, CellStep))
        mentioned.update(re.findall(r"\w+", " ".join(texts)))
        inside = (each for each in self.history.dotted_imports if each.startswith(f"{package}."))
        return [each for each in inside if each.split(".")[-1] in mentioned]

    def _need_device(self, name: str, device: ast.expr) -> None:
        """Have the file move a global to a device, if it can evaluate that expression."""
        read = mentions.when_run(device).names - vars(builtins).keys() - {name}
        if read <= self.current.keys():
            self.devices[name] = ast.unparse(device)
            for each in sorted(read):
                self.need(each)

    def _meaning(self, name: str, version: GlobalVersion, live: Any) -> Any:
        """Return a `StagedValue` if the file must build this version up, else `live`."""
        step, root = version.step, version.contents.get(())
        if self._recompute_settings and step and step.machine_queries and not step.outputs:
            self.frozen_from_machine.append((name, step))
        if self.is_repeated(name, version) or (root and self.is_class_of(name, live)):
            return StagedValue(version, live)
        if version.code is not None or not (root and root.snippet):
            return live
        changes = self._changes_since(version, live)
        is_a_registry = root.identity == id(live) and any(edit.holds_code for edit in changes)
        return StagedValue(version, live) if changes and not is_a_registry else live

    def _live_value(self, name: str, version: GlobalVersion) -> Any:
        """Return the object that a version was of, or UNKNOWN if its name has been rebound."""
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
            snippet = stage.version.contents[()].snippet
            for definition in snippet.definitions if snippet else ():
                self.collect(name, definition)
        elif step not in self.inputs:
            inputs = self.inputs[step] = {}
            for read, version in step.inputs.items():
                if not self.is_builtin(read):
                    inputs[read] = self._meaning(read, version, self._live_value(read, version))
                    self.collect(read, inputs[read])
            for read in sorted(step.reads_when_called):
                self.need(read)

    def _collect_record(self, record: DefinitionRecord, value: Any) -> None:
        if record in self.records:
            return
        self.records[record], inputs = value, self.inputs.setdefault(record, {})
        statement = record.statement
        if {"eval", "exec", "globals"} & set(statement.reads_when_called):
            self.problems[statement.name] = (
                f"{statement.name} looks names up by string, so the file may lack some. "
                "Add them with %spawnable NAME."
            )
        for name in dict.fromkeys([*record.values_read, *record.step.inputs]):
            if not self.is_builtin(name):
                inputs[name] = self._meaning_for(record, name)
                self.collect(name, inputs[name])
        for name, step in record.step.outlived.items():
            version = GlobalVersion(step.outputs.get(name, {}), step)
            if self.is_repeated(name, version):
                self._collect_stage(name, StagedValue(version, UNKNOWN))
            elif self._recompute_settings:
                self.frozen_from_machine.append((name, step))
        for name in statement.reads_when_called:
            self.need(name)
        for registration in record.registrations:
            self._collect_record(registration, UNKNOWN)

    def _meaning_for(self, record: DefinitionRecord, name: str) -> Any:
        """Return the meaning that `name` had for a definition, as its statement ran."""
        remembered, version = record.values_read.get(name), record.step.inputs.get(name)
        if not version:
            return record.values_read[name].value()
        version = _unless_only_argparse(version)
        has_exact_code = version.code is not None and record.step.is_exact
        if remembered and not has_exact_code:
            live = remembered.value()
        else:
            live = self._live_value(name, version)
        meaning, root = self._meaning(name, version, live), version.contents.get(())
        if meaning is live and root and root.identity == id(live):  # too large to build up
            changes = (e for e in self._changes_since(version, live) if not e.holds_code)
            if any(record.step.uses.reads(name, edit.route) for edit in changes):
                self.report_lost_value(name)
        return meaning

    def _write_value(self, name: str, value: Any) -> WrittenValue:
        if snippet := literals.to_source(value, self.history.name_of):
            self.imports |= snippet.imports
            return WrittenValue(value, snippet.text, snippet.definitions)
        try:
            pickled, definitions = _pickle_value(value, self.history.name_of)
        except Exception as error:
            why = f"{name} ({type(value).__name__}) cannot be written ({describe_error(error)})"
            self.problems[name] = f"{why}. {_UNWRITABLE_FIX}"
            return WrittenValue(value, None, [])
        file = ".".join([self._stem, *re.findall(r"\w+", name), "pkl"])
        while file.lower() in map(str.lower, self.files):  # X and x, on Windows
            file = file.replace(".pkl", "_.pkl")
        self.files[file] = pickled
        return WrittenValue(value, f"_Values.read({file!r})", definitions, file)


def _unless_only_argparse(version: GlobalVersion) -> GlobalVersion:
    """Treat parsed arguments as a plain value, if no default depends on the machine."""
    is_plain = version.step and version.step.machine_queries == {COMMAND_LINE}
    return replace(version, step=None) if is_plain else version


def _aliased(imported: str, name: str) -> str:
    return name if imported == name else f"{imported} as {name}"


def _pickle_value(value: Any, name_of: NameOf) -> tuple[bytes, list[Any]]:
    """Return a value's pickle, and the notebook's definitions that the pickle names."""
    if type(value) is PickledValue:
        return value.pickled(), value.definitions
    pickler = _ValuePickler(file := io.BytesIO(), name_of)
    pickler.dump(value)
    return file.getvalue(), pickler.definitions


class PickledValue:
    """A value that the notebook has dropped, kept as a pickle in a nameless file.

    A `%%spawnable` module is still written from it.
    """

    def __init__(self, value: Any, name_of: NameOf) -> None:
        pickled, self.definitions = _pickle_value(value, name_of)
        self._file = allocation.open_temp_file()
        weakref.finalize(self, self._file.close)
        self._file.write(pickled)
        self._file.flush()

    def pickled(self) -> bytes:
        self._file.seek(0)
        return self._file.read()


class _ValuePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles the notebook's definitions by name, so the pickle loads inside their file."""

    def __init__(self, file: io.BytesIO, name_of: NameOf) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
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
