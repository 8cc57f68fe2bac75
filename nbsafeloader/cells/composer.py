"""Compose a Python file from some definitions and all that they need."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from nbsafeloader.cells import amendments, contents, layout
from nbsafeloader.cells.contents import Contents
from nbsafeloader.cells.history import DefinitionHistory, Recipe
from nbsafeloader.cells.literals import Source
from nbsafeloader.cells.needs import Needs, Stage
from nbsafeloader.cells.readings import UNKNOWN
from nbsafeloader.cells.steps import Step
from nbsafeloader.objects import paths

_SEARCHED_PARTS = 300
_CONSTANTS = (type(None), bool, int, float, str, bytes, tuple)


@dataclass
class Frozen:
    """A value that the file holds as it was, in its text or in a pickle."""

    name: str
    text: str
    file: str | None = None
    value: Any = None

    def texts(self) -> list[str]:
        """The strings and paths in it. Of a pickle, only the nearest."""
        if self.file:
            parts = paths.nearby({"": self.value}, _SEARCHED_PARTS, through_code=False)
            held = (
                itertools.islice(paths.all_parts(each, _SEARCHED_PARTS), _SEARCHED_PARTS)
                for each in parts
            )
            parts += [part for each in held for _, part in each]
        else:
            parts = [n.value for n in ast.walk(ast.parse(self.text)) if isinstance(n, ast.Constant)]
        return [str(part) for part in parts if issubclass(type(part), str | PurePath)]


@dataclass
class Composition:
    source: str
    needs: Needs
    problems: dict[str, str]
    code: dict[str, Any]  # its imports and definitions, live
    frozen: list[Frozen]


def compose(
    history: DefinitionHistory,
    roots: dict[str, Any],
    stem: str,
    heading: str,
    asks_again: bool = False,
) -> Composition:
    """With `asks_again`, settings that depend on the machine are written as their statements."""
    needs = Needs(history, roots, stem, asks_again)
    while True:
        known = len(needs.inputs), len(needs.final)
        draft = _Draft(needs)
        if known == (len(needs.inputs), len(needs.final)):  # or an edit has named something new
            break
    future = {f"from __future__ import {n}" for m, n, _ in history.imports if m == "__future__"}
    imports = needs.imports | draft.imports | future
    code = {n: v for n, v in draft.bound.items() if history.recipe_of(v) or needs.imports_for(n, v)}
    source = layout.file_text(heading, imports, draft.blocks, reads_files=bool(needs.files))
    return Composition(source, needs, draft.problems | needs.problems, code, draft.frozen)


class _Draft:
    """Definitions and steps go in the order in which they ran, each after the values it read then.

    So a default argument or a base class keeps its old meaning, as it does in the notebook.
    """

    def __init__(self, needs: Needs) -> None:
        self.imports: set[str] = set()
        self.blocks: list[str] = []
        self.bound: dict[str, Any] = {}  # the live value that each name has by now
        self.frozen: list[Frozen] = []
        self.problems: dict[str, str] = {}
        self._needs, self._history = needs, needs.history
        self._stages: dict[str, Contents] = {}  # what each global that is built up holds by now
        self._staged: dict[str, Any] = {}  # the live object of each of those, if there is one
        self._started: set[str] = set()
        events = sorted(needs.inputs, key=lambda each: _step_of(each).order)
        self._bind_what_never_changes(events)
        for event in events:
            self._run(event)
        for name, live in list(self._staged.items()):
            if needs.current.get(name) is live:
                needs.need(name)  # a default argument may be this very object, changed since
        for name, meaning in list(needs.final.items()):
            self._bind(name, meaning, complete=True)
        for name in dict.fromkeys([*self.bound, *self._staged]):
            self._finish(name)
        self.blocks += (f"{name} = {name}.to({device})" for name, device in needs.devices.items())

    def _bind_what_never_changes(self, events: list[Recipe | Step]) -> None:
        """Imports and constants, which read best at the top."""
        needs, rebound = self._needs, {name for each in events for name in _rebound_by(each)}
        meanings: dict[str, list[Any]] = {name: [value] for name, value in needs.final.items()}
        for event in events:
            for name, meaning in needs.inputs[event].items():
                meanings.setdefault(name, []).append(meaning)
        for name, (value, *others) in meanings.items():
            if (
                name in rebound
                or any(o is not value for o in others)
                or self._history.recipe_of(value)
            ):
                continue
            if lines := needs.imports_for(name, value):
                self.imports.update(lines)
                self.bound[name] = value
            elif id(value) in needs.values and not needs.values[id(value)].definitions:
                self._bind(name, value, complete=True)

    def _run(self, event: Recipe | Step) -> None:
        for name, meaning in self._needs.inputs[event].items():
            self._bind(name, meaning, complete=False)
        for name in _rebound_by(event):
            self._unbind(name)
        self._stages.update(_step_of(event).results)
        if isinstance(event, Recipe):
            self.blocks.append(event.statement.text)
            self.bound[event.statement.name] = self._needs.recipes[event]
        else:
            self.blocks.append(event.text)

    def _unbind(self, name: str) -> None:
        self._finish(name)
        for table in (self.bound, self._stages, self._staged):
            table.pop(name, None)

    def _finish(self, name: str) -> None:
        """Make the last changes to an object, while the name still has it."""
        needs, live = self._needs, self._staged.get(name, self.bound.get(name, UNKNOWN))
        recipe = self._history.recipe_of(live) if needs.is_class_of(name, live) else None
        if recipe and needs.current.get(name) is live:
            needs.need(name)  # a step may have changed it since a definition read it
        final = needs.final.get(name)
        version = final.version if type(final) is Stage and final.live is live else None
        asks = bool(version and version.step and version.step.questions)
        unseen = amendments.unseen_changes(recipe, live, not asks) if recipe else {}
        if name in self._stages and (recipe or name in self._staged):
            now = version.contents if version else self._history.provenance.capture(live)
            self._catch_up(name, now, live, True, leaving={(f".{each}",) for each in unseen})
        for member, content in unseen.items():
            needs.collect(f"{name}.{member}", content)
            self._assign(f"{name}.{member}", content, complete=True)

    def _bind(self, name: str, meaning: Any, complete: bool) -> None:
        """If it need not be `complete`, parts that are not defined yet can wait."""
        if type(meaning) is Stage:
            self._bind_stage(name, meaning, complete)
        elif self.bound.get(name, UNKNOWN) is meaning:
            if name in self._stages and meaning is not UNKNOWN and not self._is_defined(meaning):
                self._catch_up(name, self._history.provenance.capture(meaning), meaning, complete)
        elif meaning is not UNKNOWN and not self._needs.is_builtin(name):
            self._unbind(name)
            if lines := self._needs.imports_for(name, meaning):
                self.blocks += lines
            elif not self._assign(name, meaning, complete):
                return
            self.bound[name] = meaning

    def _bind_stage(self, name: str, stage: Stage, complete: bool) -> None:
        wanted, so_far = stage.version.contents, self._stages.get(name)
        if self._needs.is_class_of(name, stage.live):
            self._bind(name, stage.live, complete)
            if name in self._stages and not complete:  # its last edits wait for all else
                self._catch_up(name, wanted, stage.live, complete)
            return
        root, is_repeated = wanted[()], self._needs.is_repeated(name, stage.version)
        if not so_far and id(held := self.bound.get(name)) == root.identity:
            so_far = self._stages[name] = self._history.provenance.capture(held)
            self._staged[name] = held
        if not (so_far and (is_repeated or so_far[()].identity == root.identity)):
            if not (root.source and all(map(self._is_defined, root.source.definitions))):
                self._needs.note_lost_reading(name)
                return
            self._unbind(name)
            self._freeze(name, Source(f"{name} = {root.source.text}", root.source.imports))
            self._stages[name] = wanted
        self._catch_up(name, wanted, stage.live, complete)
        if root.identity == id(stage.live):
            self._staged[name] = stage.live
        self.bound[name] = UNKNOWN if is_repeated else self._staged.get(name, UNKNOWN)

    def _catch_up(
        self, name: str, wanted: Contents, live: Any, complete: bool, leaving: Collection[Any] = ()
    ) -> None:
        """Write the assignments that lead from the last stage of a global to this one."""
        so_far = self._stages[name]
        for edit in [e for e in contents.edits(so_far, wanted) if e.route[:1] not in leaving]:
            source = edit.statement(name)
            for each in source.definitions if source and (complete or not edit.holds_code) else ():
                self._needs.collect(name, each)
            if source and all(map(self._is_defined, source.definitions)):
                self._freeze(name + "".join(edit.route), source)
            elif complete and edit.after:
                target = name + "".join(edit.route)
                self._needs.collect(target, part := eval(target, {name: live}))
                self._assign(target, part, complete)
            else:  # the next stage meets it again
                wanted = contents.without(edit, wanted, so_far)
        self._stages[name] = wanted

    def _freeze(self, name: str, statement: Source) -> None:
        self.blocks.append(statement.text)
        self.imports |= statement.imports
        self.frozen.append(Frozen(name, statement.text))

    def _assign(self, target: str, value: Any, complete: bool) -> bool:
        """Whether `target` now has its whole value."""
        written = self._needs.values.get(id(value))
        alias = next((name for name, held in self.bound.items() if held is value), None)
        lines = (
            [] if written or target.isidentifier() else self._needs.imports_for("_member", value)
        )
        if alias and not (written and type(value) in _CONSTANTS):
            self.blocks.append(f"{target} = {alias}")
        elif lines:
            self.blocks += [*lines, f"{target} = _member"]
        elif written and written.text and all(map(self._is_defined, written.definitions)):
            self.blocks.append(f"{target} = {written.text}")
            self.frozen.append(Frozen(target, written.text, written.file, value))
        elif written and not complete and type(value) in (dict, list, set):
            if target not in self._started:
                self.blocks.append(f"{target} = {type(value)()!r}")  # a registry, to be filled
                self._started.add(target)
            return False
        else:
            if complete or not written:
                why = (
                    "holds an old version of a class or function. Run the cell that creates it "
                    "again."
                )
                self.problems[target] = f"{target} {why}"
            return False
        return True

    def _is_defined(self, definition: Any) -> bool:
        return self.bound.get(self._history.name_of(definition) or "") is definition


def _step_of(event: Recipe | Step) -> Step:
    return event.step if isinstance(event, Recipe) else event


def _rebound_by(event: Recipe | Step) -> Collection[str]:
    return [event.statement.name] if isinstance(event, Recipe) else event.rebinds
