"""Compose the text of a Python file from some definitions and all that they need."""

from __future__ import annotations

import ast
import contextlib
import itertools
import sys
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from nbsafeloader.spawnable import contents, literals, statements
from nbsafeloader.spawnable.cell_steps import CellStep
from nbsafeloader.spawnable.contents import Contents
from nbsafeloader.spawnable.dependencies import Dependencies, StagedValue
from nbsafeloader.spawnable.history import DefinitionHistory, DefinitionRecord
from nbsafeloader.spawnable.literals import Snippet
from nbsafeloader.spawnable.weak_values import UNKNOWN

_CONSTANTS = (type(None), bool, int, float, str, bytes, tuple)
# A helper that goes into each file that has pickles beside it.
_VALUE_READER = '''\
class _Values(pickle.Unpickler):
    """Reads a value from the file beside this one. It may refer to the definitions here."""

    def persistent_load(self, name):
        return globals()[name]

    @classmethod
    def read(cls, name):
        with pathlib.Path(__file__).with_name(name).open("rb") as file:
            return cls(file).load()'''


@dataclass
class FrozenValue:
    """A value that the file holds as the notebook had it, in its text or in a pickle."""

    name: str
    text: str
    file: str | None = None
    value: Any = None


@dataclass
class ComposedFile:
    text: str
    dependencies: Dependencies
    problems: dict[str, str]  # by name: why the file may not work
    code: dict[str, Any]  # the notebook's objects for the file's imports and definitions
    frozen: list[FrozenValue]


def compose(
    history: DefinitionHistory,
    roots: dict[str, Any],
    stem: str,
    heading: str,
    recompute_settings: bool = False,
) -> ComposedFile:
    """Compose a file that defines the globals `roots`, with `heading` as its docstring.

    The names of its pickles begin with `stem`. With `recompute_settings`, the file runs the
    statements that made settings (cell_steps.py), where otherwise it would hold their values.
    """
    deps = Dependencies(history, roots, stem, recompute_settings)
    while True:
        known = len(deps.inputs), len(deps.final)
        draft = _Draft(deps)
        # Drafting may meet an edit that needs something new, and must then start over.
        if known == (len(deps.inputs), len(deps.final)):
            break
    future = {f"from __future__ import {n}" for m, n, _ in history.imports if m == "__future__"}
    imports = deps.imports | draft.imports | future
    code = {n: v for n, v in draft.bound.items() if history.record_of(v) or deps.imports_for(n, v)}
    blocks = draft.blocks
    if any("_with_attributes(" in block for block in blocks):
        blocks.insert(0, literals.WITH_ATTRIBUTES)
    if deps.files:
        imports |= {"import pathlib", "import pickle"}
        blocks.insert(0, _VALUE_READER)
    text = _join_blocks(["\n\n".join([f'"""{heading}"""', *_group_imports(imports)]), *blocks])
    return ComposedFile(text, deps, draft.problems | deps.problems, code, draft.frozen)


class _Draft:
    """The file's statements, written by playing its definitions and steps through in order.

    Each goes after the values that it read when it ran in the notebook. So a default argument or a
    base class keeps its old meaning, as it does there. The fields track what the file's own globals
    would hold after the statements so far.
    """

    def __init__(self, deps: Dependencies) -> None:
        self.imports: set[str] = set()
        self.blocks: list[str] = []
        self.bound: dict[str, Any] = {}  # the live value that each name has by now
        self.frozen: list[FrozenValue] = []
        self.problems: dict[str, str] = {}
        self._deps, self._history = deps, deps.history
        self._capture = deps.history.provenance.capture
        # What each global that is built up in stages holds by now.
        self._stage_contents: dict[str, Contents] = {}
        self._stage_objects: dict[str, Any] = {}  # the live object of each, if it has one
        self._started: set[str] = set()  # containers that are written empty, and filled in later
        events = sorted(deps.inputs, key=lambda each: step_of(each).order)
        self._bind_what_never_changes(events)
        for event in events:
            self._write_statement(event)
        for name, live in list(self._stage_objects.items()):
            if deps.current.get(name) is live:
                deps.need(name)  # a default argument may be this very object, changed since
        for name, meaning in list(deps.final.items()):
            self._bind(name, meaning, complete=True)
        for name in dict.fromkeys([*self.bound, *self._stage_objects]):
            self._write_last_changes(name)
        self.blocks += (f"{name} = {name}.to({device})" for name, device in deps.devices.items())

    def _bind_what_never_changes(self, events: list[DefinitionRecord | CellStep]) -> None:
        """Write the imports and constants, which read best at the top."""
        deps, rebound = self._deps, {name for each in events for name in _rebound_by(each)}
        meanings: dict[str, list[Any]] = {name: [value] for name, value in deps.final.items()}
        for event in events:
            for name, meaning in deps.inputs[event].items():
                meanings.setdefault(name, []).append(meaning)
        for name, (value, *others) in meanings.items():
            changes = name in rebound or any(other is not value for other in others)
            if changes or self._history.record_of(value):
                continue
            if lines := deps.imports_for(name, value):
                self.imports.update(lines)
                self.bound[name] = value
            elif id(value) in deps.values and not deps.values[id(value)].definitions:
                self._bind(name, value, complete=True)

    def _write_statement(self, event: DefinitionRecord | CellStep) -> None:
        """Write a definition or a step, after binding the names that it reads."""
        for name, meaning in self._deps.inputs[event].items():
            self._bind(name, meaning, complete=False)
        for name in _rebound_by(event):
            self._unbind(name)
        self._stage_contents.update(step_of(event).outputs)
        if isinstance(event, DefinitionRecord):
            self.blocks.append(event.statement.text)
            self.bound[event.statement.name] = self._deps.records[event]
        else:
            self.blocks.append(event.text)

    def _unbind(self, name: str) -> None:
        self._write_last_changes(name)
        for table in (self.bound, self._stage_contents, self._stage_objects):
            table.pop(name, None)

    def _write_last_changes(self, name: str) -> None:
        """Write the last changes to an object, while its name still refers to it."""
        deps, live = self._deps, self._stage_objects.get(name, self.bound.get(name, UNKNOWN))
        record = self._history.record_of(live) if deps.is_class_of(name, live) else None
        if record and deps.current.get(name) is live:
            deps.need(name)  # a step may have changed it since a definition read it
        final = deps.final.get(name)
        version = final.version if type(final) is StagedValue and final.live is live else None
        depends_on_machine = bool(version and version.step and version.step.machine_queries)
        unseen = _unseen_member_changes(record, live, not depends_on_machine) if record else {}
        if name in self._stage_contents and (record or name in self._stage_objects):
            now = version.contents if version else self._capture(live)
            self._write_edits(name, now, live, True, leaving={(f".{each}",) for each in unseen})
        for member, content in unseen.items():
            deps.collect(f"{name}.{member}", content)
            self._assign(f"{name}.{member}", content, complete=True)

    def _bind(self, name: str, meaning: Any, complete: bool) -> None:
        """Write what binds `name` to `meaning`.

        Unless it must be `complete`, parts that need a later definition are left for later.
        """
        if type(meaning) is StagedValue:
            self._bind_stage(name, meaning, complete)
        elif self.bound.get(name, UNKNOWN) is meaning:
            is_staged = name in self._stage_contents and meaning is not UNKNOWN
            if is_staged and not self._is_defined(meaning):
                self._write_edits(name, self._capture(meaning), meaning, complete)
        elif meaning is not UNKNOWN and not self._deps.is_builtin(name):
            self._unbind(name)
            if lines := self._deps.imports_for(name, meaning):
                self.blocks += lines
            elif not self._assign(name, meaning, complete):
                return
            self.bound[name] = meaning

    def _bind_stage(self, name: str, stage: StagedValue, complete: bool) -> None:
        """Write what brings a global to this version: edits if they can, else a literal."""
        wanted, so_far = stage.version.contents, self._stage_contents.get(name)
        if self._deps.is_class_of(name, stage.live):
            self._bind(name, stage.live, complete)
            if name in self._stage_contents and not complete:  # its last edits wait for all else
                self._write_edits(name, wanted, stage.live, complete)
            return
        root, is_repeated = wanted[()], self._deps.is_repeated(name, stage.version)
        if not so_far and id(held := self.bound.get(name)) == root.identity:
            so_far = self._stage_contents[name] = self._capture(held)
            self._stage_objects[name] = held
        if not (so_far and (is_repeated or so_far[()].identity == root.identity)):
            if not (root.snippet and all(map(self._is_defined, root.snippet.definitions))):
                self._deps.report_lost_value(name)
                return
            self._unbind(name)
            self._write_frozen(name, Snippet(f"{name} = {root.snippet.text}", root.snippet.imports))
            self._stage_contents[name] = wanted
        self._write_edits(name, wanted, stage.live, complete)
        if root.identity == id(stage.live):
            self._stage_objects[name] = stage.live
        self.bound[name] = UNKNOWN if is_repeated else self._stage_objects.get(name, UNKNOWN)

    def _write_edits(
        self, name: str, wanted: Contents, live: Any, complete: bool, leaving: Collection[Any] = ()
    ) -> None:
        """Write the assignments that lead from the last stage of a global to `wanted`.

        The members in `leaving` are left alone.
        """
        so_far = self._stage_contents[name]
        for edit in [e for e in contents.diff(so_far, wanted) if e.route[:1] not in leaving]:
            snippet, target = edit.statement(name), name + "".join(edit.route)
            if snippet and (complete or not edit.holds_code):
                for definition in snippet.definitions:
                    self._deps.collect(name, definition)
            if snippet and all(map(self._is_defined, snippet.definitions)):
                self._write_frozen(target, snippet)
            elif complete and edit.after:
                self._deps.collect(target, part := eval(target, {name: live}))
                self._assign(target, part, complete)
            else:  # left for the next stage
                wanted = contents.revert_edit(edit, wanted, so_far)
        self._stage_contents[name] = wanted

    def _write_frozen(self, name: str, statement: Snippet) -> None:
        self.blocks.append(statement.text)
        self.imports |= statement.imports
        self.frozen.append(FrozenValue(name, statement.text))

    def _assign(self, target: str, value: Any, complete: bool) -> bool:
        """Write an assignment, and return whether `target` now has its whole value."""
        written = self._deps.values.get(id(value))
        alias = next((name for name, held in self.bound.items() if held is value), None)
        lines = [] if written or target.isidentifier() else self._deps.imports_for("_member", value)
        if alias and not (written and type(value) in _CONSTANTS):
            self.blocks.append(f"{target} = {alias}")
        elif lines:
            self.blocks += [*lines, f"{target} = _member"]
        elif written and written.text and all(map(self._is_defined, written.definitions)):
            self.blocks.append(f"{target} = {written.text}")
            self.frozen.append(FrozenValue(target, written.text, written.file, value))
        elif written and not complete and type(value) in (dict, list, set):
            if target not in self._started:
                self.blocks.append(f"{target} = {type(value)()!r}")  # a registry, to be filled
                self._started.add(target)
            return False
        else:
            if complete or not written:
                self.problems[target] = (
                    f"{target} holds an old version of a class or function. Run the cell that "
                    "creates it again."
                )
            return False
        return True

    def _is_defined(self, definition: Any) -> bool:
        return self.bound.get(self._history.name_of(definition) or "") is definition


def step_of(event: DefinitionRecord | CellStep) -> CellStep:
    return event.step if isinstance(event, DefinitionRecord) else event


def _rebound_by(event: DefinitionRecord | CellStep) -> Collection[str]:
    return [event.statement.name] if isinstance(event, DefinitionRecord) else event.rebinds


def _unseen_member_changes(
    record: DefinitionRecord, cls: type, with_containers: bool
) -> dict[str, Any]:
    """Return the members of a class that have changed in a way that captures may miss.

    A class that was not watched as it was defined is first captured too late to show a change such
    as `Config.rate = 2`. With `with_containers`, a list, dict or set from the class body counts as
    changed if it no longer equals its literal.
    """
    as_written = {}
    in_body = {getattr(p, "id", None) for p in statements.outside_functions(record.statement.node)}
    for part in getattr(record.statement.node, "body", ()):
        with contextlib.suppress(ValueError, AttributeError, TypeError):  # not a literal
            as_written[statements.name_bound_by(part)] = ast.literal_eval(part.value)

    def has_changed(name: str, content: Any) -> bool:
        if not record.step.is_exact and record.members.get(name) != id(content):
            return not name.startswith("__") or callable(content)
        mutable = with_containers and name in in_body and type(content) in (list, dict, set)
        return mutable and not name.startswith("__") and repr(content) != repr(as_written.get(name))

    return {name: each for name, each in vars(cls).copy().items() if has_changed(name, each)}


def _group_imports(imports: set[str]) -> list[str]:
    """Sort imports into blocks: `__future__`, the standard library, and the rest."""

    def group(line: str) -> int:
        package = line.split()[1].partition(".")[0]
        return 0 if package == "__future__" else 1 if package in sys.stdlib_module_names else 2

    ordered = sorted(imports, key=lambda line: (line.startswith("from"), line.lower()))
    groups = ("\n".join(line for line in ordered if group(line) == each) for each in range(3))
    return list(filter(None, groups))


def _join_blocks(blocks: list[str]) -> str:
    """Join statements, with two blank lines around each definition."""

    def stands_apart(block: str) -> bool:
        return any(line.startswith(("def ", "async def ", "class ")) for line in block.split("\n"))

    text = blocks[0]
    for position, (before, block) in enumerate(itertools.pairwise(blocks)):
        gap = 3 if stands_apart(before) or stands_apart(block) else 1 if position else 2
        text += "\n" * gap + block
    return text + "\n"
