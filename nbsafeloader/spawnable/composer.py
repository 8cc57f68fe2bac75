"""Compose a Python file from some definitions and all that they need.

What a class holds now that its statement would not give it, as after `Config.rate = 2`.

Put the imports, helpers and statements of a composed file together as text.
"""

from __future__ import annotations

import ast
import contextlib
import itertools
import sys
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from nbsafeloader.base.objects import object_graph
from nbsafeloader.spawnable import contents, literals, statements
from nbsafeloader.spawnable.contents import Contents
from nbsafeloader.spawnable.dependencies import Dependencies, StagedValue
from nbsafeloader.spawnable.history import DefinitionHistory, DefinitionRecord
from nbsafeloader.spawnable.literals import Snippet
from nbsafeloader.spawnable.readings import UNKNOWN
from nbsafeloader.spawnable.steps import Step

_SEARCHED_PARTS = 300
_CONSTANTS = (type(None), bool, int, float, str, bytes, tuple)


@dataclass
class FrozenValue:
    """A value that the file holds as it was, in its text or in a pickle."""

    name: str
    text: str
    file: str | None = None
    value: Any = None

    def texts(self) -> list[str]:
        """The strings and paths in it. Of a pickle, only the nearest."""
        if self.file:
            parts = object_graph.nearest_objects(
                {"": self.value}, _SEARCHED_PARTS, through_code=False
            )
            held = (
                itertools.islice(object_graph.all_parts(each, _SEARCHED_PARTS), _SEARCHED_PARTS)
                for each in parts
            )
            parts += [part for each in held for _, part in each]
        else:
            parts = [n.value for n in ast.walk(ast.parse(self.text)) if isinstance(n, ast.Constant)]
        return [str(part) for part in parts if issubclass(type(part), str | PurePath)]


@dataclass
class ComposedFile:
    source: str
    needs: Dependencies
    problems: dict[str, str]
    code: dict[str, Any]  # its imports and definitions, live
    frozen: list[FrozenValue]


def compose(
    history: DefinitionHistory,
    roots: dict[str, Any],
    stem: str,
    heading: str,
    asks_again: bool = False,
) -> ComposedFile:
    """With `asks_again`, settings that depend on the machine are written as their statements."""
    needs = Dependencies(history, roots, stem, asks_again)
    while True:
        known = len(needs.inputs), len(needs.final)
        draft = _Draft(needs)
        if known == (len(needs.inputs), len(needs.final)):  # or an edit has named something new
            break
    future = {f"from __future__ import {n}" for m, n, _ in history.imports if m == "__future__"}
    imports = needs.imports | draft.imports | future
    code = {n: v for n, v in draft.bound.items() if history.recipe_of(v) or needs.imports_for(n, v)}
    source = _file_text(heading, imports, draft.blocks, reads_files=bool(needs.files))
    return ComposedFile(source, needs, draft.problems | needs.problems, code, draft.frozen)


class _Draft:
    """Definitions and steps go in the order in which they ran, each after the values it read then.

    So a default argument or a base class keeps its old meaning, as it does in the notebook.
    """

    def __init__(self, needs: Dependencies) -> None:
        self.imports: set[str] = set()
        self.blocks: list[str] = []
        self.bound: dict[str, Any] = {}  # the live value that each name has by now
        self.frozen: list[FrozenValue] = []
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

    def _bind_what_never_changes(self, events: list[DefinitionRecord | Step]) -> None:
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

    def _run(self, event: DefinitionRecord | Step) -> None:
        for name, meaning in self._needs.inputs[event].items():
            self._bind(name, meaning, complete=False)
        for name in _rebound_by(event):
            self._unbind(name)
        self._stages.update(_step_of(event).results)
        if isinstance(event, DefinitionRecord):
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
        version = final.version if type(final) is StagedValue and final.live is live else None
        asks = bool(version and version.step and version.step.questions)
        unseen = _unseen_member_changes(recipe, live, not asks) if recipe else {}
        if name in self._stages and (recipe or name in self._staged):
            now = version.contents if version else self._history.provenance.capture(live)
            self._catch_up(name, now, live, True, leaving={(f".{each}",) for each in unseen})
        for member, content in unseen.items():
            needs.collect(f"{name}.{member}", content)
            self._assign(f"{name}.{member}", content, complete=True)

    def _bind(self, name: str, meaning: Any, complete: bool) -> None:
        """If it need not be `complete`, parts that are not defined yet can wait."""
        if type(meaning) is StagedValue:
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

    def _bind_stage(self, name: str, stage: StagedValue, complete: bool) -> None:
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
            self._freeze(name, Snippet(f"{name} = {root.source.text}", root.source.imports))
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
        for edit in [e for e in contents.diff(so_far, wanted) if e.route[:1] not in leaving]:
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
                wanted = contents.revert_edit(edit, wanted, so_far)
        self._stages[name] = wanted

    def _freeze(self, name: str, statement: Snippet) -> None:
        self.blocks.append(statement.text)
        self.imports |= statement.imports
        self.frozen.append(FrozenValue(name, statement.text))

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
            self.frozen.append(FrozenValue(target, written.text, written.file, value))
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


def _step_of(event: DefinitionRecord | Step) -> Step:
    return event.step if isinstance(event, DefinitionRecord) else event


def _rebound_by(event: DefinitionRecord | Step) -> Collection[str]:
    return [event.statement.name] if isinstance(event, DefinitionRecord) else event.rebinds


def _unseen_member_changes(
    recipe: DefinitionRecord, cls: type, with_containers: bool
) -> dict[str, Any]:
    """The members whose changes the recipe's note of the class's contents may not show."""
    literals = {}
    in_body = {getattr(p, "id", None) for p in statements.outside_functions(recipe.statement.node)}
    for part in getattr(recipe.statement.node, "body", ()):
        with contextlib.suppress(ValueError, AttributeError, TypeError):  # not a literal
            literals[statements.name_bound_by(part)] = ast.literal_eval(part.value)

    def has_changed(name: str, content: Any) -> bool:
        if not recipe.step.is_exact and recipe.members.get(name) != id(content):
            return not name.startswith("__") or callable(content)
        mutable = with_containers and name in in_body and type(content) in (list, dict, set)
        return mutable and not name.startswith("__") and repr(content) != repr(literals.get(name))

    return {name: each for name, each in vars(cls).copy().items() if has_changed(name, each)}


_VALUE_READER = '''\
class _Values(pickle.Unpickler):
    """Reads a value from the file beside this one. It may refer to the definitions here."""

    def persistent_load(self, name):
        return globals()[name]

    @classmethod
    def read(cls, name):
        with pathlib.Path(__file__).with_name(name).open("rb") as file:
            return cls(file).load()'''


def _file_text(heading: str, imports: set[str], blocks: list[str], reads_files: bool) -> str:
    if any("_with_attributes(" in block for block in blocks):
        blocks = [literals.WITH_ATTRIBUTES, *blocks]
    if reads_files:
        imports, blocks = imports | {"import pathlib", "import pickle"}, [_VALUE_READER, *blocks]
    return _join_blocks(["\n\n".join([f'"""{heading}"""', *_group_imports(imports)]), *blocks])


def _group_imports(imports: set[str]) -> list[str]:
    def group(line: str) -> int:
        package = line.split()[1].partition(".")[0]
        return 0 if package == "__future__" else 1 if package in sys.stdlib_module_names else 2

    ordered = sorted(imports, key=lambda line: (line.startswith("from"), line.lower()))
    groups = ("\n".join(line for line in ordered if group(line) == each) for each in range(3))
    return list(filter(None, groups))


def _join_blocks(blocks: list[str]) -> str:
    def stands_apart(block: str) -> bool:
        return any(line.startswith(("def ", "async def ", "class ")) for line in block.split("\n"))

    text = blocks[0]
    for position, (before, block) in enumerate(itertools.pairwise(blocks)):
        gap = 3 if stands_apart(before) or stands_apart(block) else 1 if position else 2
        text += "\n" * gap + block
    return text + "\n"
