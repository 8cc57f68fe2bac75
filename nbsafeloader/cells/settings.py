"""Decide whether a statement that depends on the machine made settings or results.

A *setting* is made by a quick statement, from other settings and from answers of the machine or
the environment. An exported file runs that statement again. Anything else is a *result*, which is
frozen: all that is kept of its past is which variables it may hold.
"""

from __future__ import annotations

import ast
import os
import re
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from nbsafeloader.cells import contents, effects, mentions, statements, uses
from nbsafeloader.cells.contents import Contents
from nbsafeloader.cells.statements import Cell
from nbsafeloader.cells.steps import Step, Version
from nbsafeloader.cells.uses import Uses
from nbsafeloader.objects import origins, paths

_MOST_NUMBERS = 10_000


@dataclass
class Outcome:
    """One such statement, just after it has run."""

    node: ast.stmt
    step: Step  # with all that it used, and those inputs as they were before
    after: dict[str, Contents]  # of the globals that it may have set or changed
    namespace: dict[str, Any]
    mentioned_later: set[str] | None  # if it was not watched: by what ran before we could look

    def __post_init__(self) -> None:
        known = () if self.mentioned_later is not None else self.step.inputs.keys() & self.after
        edits = ((n, contents.edits(self.step.inputs[n].contents, self.after[n])) for n in known)
        self.changes = {name: found for name, found in edits if found}

    def repeatable(self, cell: Cell, definitions: dict[str, Any]) -> Step | None:
        """The step that gives its settings again, less any branch's lines that do other things."""
        settings = set(filter(self._may_be_a_setting, self.after))

        def is_wanted(line: ast.stmt) -> bool:
            read, set_there = (
                mentions.on_running(line).names & self.after.keys(),
                effects.targets(line),
            )
            return bool(set_there) and set_there | read <= settings

        node, used = effects.pruned(self.node, is_wanted), self.step.uses
        if node is self.node:
            made = effects.targets(node) | used.written | self.changes.keys()
        else:
            used = uses.of(node, self.namespace, definitions)
            dropped = {*statements.parts_of(self.node)} - {*statements.parts_of(node)}
            lines = (d for d in dropped if isinstance(d, ast.stmt) and not isinstance(d, ast.If))
            made = effects.targets(node).difference(*map(effects.targets, lines))
        node = effects.without_prints(node)
        needed = used.names | (made - effects.always_assigned(node))
        inputs = {name: each for name, each in self.step.inputs.items() if name in needed}
        reads_data = used.reads_files and "os.environ" not in self.step.questions
        defines = any(
            isinstance(part, statements.DEFINITIONS) for part in statements.parts_of(node)
        )
        if used.is_computation or reads_data or defines or isinstance(node, ast.Pass):
            return None
        if not all(_can_be_restored(name, each, used) for name, each in inputs.items()):
            return None
        lambdas = (part for part in ast.walk(node) if isinstance(part, ast.Lambda))
        return Step(
            self.step.order,
            self.step.questions,
            self.step.variables,
            used,
            inputs,
            results={name: self.after[name] for name in made & settings},
            rebinds=frozenset(effects.assigned(node) | used.assigned),
            needs_later=frozenset().union(*(mentions.on_running(f).names for f in lambdas)),
            text=cell.text_of(node),
        )

    def only_tunes(self, name: str) -> bool:
        """Whether a setting that this computation has changed stays one, with some frozen parts."""
        found = self.changes.get(name, [])
        is_unseen = not found and name in effects.changed_by_method(self.node)
        if is_unseen or self.mentioned_later is not None:
            return False
        new = [edit.after.source for edit in found if edit.after]
        has_text = any(not each or {"'", '"'} & {*each.text} for each in new)
        return not self.step.variables or not (has_text or self.step.uses.variables)

    def as_a_result(self, name: str, earlier: Step | None) -> Step:
        variables = (earlier.variables if earlier else {}) | self.step.variables
        held = {
            each: text for each, text in variables.items() if _may_hold(self.namespace[name], text)
        }
        return Step(self.step.order, self.step.questions, held)

    def _may_be_a_setting(self, name: str) -> bool:
        root, value = self.after[name][()], self.namespace[name]
        is_acted_on = name in effects.changed_by_method(self.node)
        if is_acted_on and is_a_librarys(value, root) and type(value).__module__ != "argparse":
            return False  # the call may also act on the world, or on state in C
        may_have_changed = root.identity and name in (self.mentioned_later or ())
        return not (may_have_changed or contents.holds_data(self.after[name]))


def is_a_librarys(value: Any, root: contents.Part) -> bool:
    """An object whose insides are not for a file to assign."""
    home = (value if issubclass(type(value), type) else type(value)).__module__
    return not (root.source or home == "builtins" or origins.is_user_module(home))


def is_on_a_device(value: Any) -> bool:
    kinds = (origins.look_up("torch", name) for name in ("Tensor", "nn.Module"))
    return issubclass(type(value), (*filter(None, kinds),))


def is_shared_with_libraries(value: Any) -> bool:
    """What a cell stores there is no global of the notebook's."""
    return issubclass(type(value), ModuleType) or value is os.environ


def _can_be_restored(name: str, version: Version, used: Uses) -> bool:
    """Whether a file can give a statement this input, as it was."""
    step = version.step
    if step and name in step.results:
        changes = contents.edits(step.results[name], version.contents)
        return all(edit.statement(name) or not used.reads(name, edit.route) for edit in changes)
    may_be_secret = step and not all(map(os.path.exists, step.variables.values()))
    root = version.contents.get(())
    return not may_be_secret and bool(version.code is not None or (root and root.source))


def _may_hold(value: Any, text: str, depth: int = 3) -> bool:
    """Numbers cannot hold a variable's text, unless that is a number too."""
    kind = type(value)
    if value is None or issubclass(kind, int | float):
        return text in (str(value), f"{value or 0:g}" if issubclass(kind, float) else None)
    if is_on_a_device(value) or (
        kind is origins.look_up("numpy", "ndarray") and value.dtype.kind in "bif"
    ):
        return bool(re.fullmatch(r"[-\d.e]{4,}", text))  # a shorter one is a rank, a seed or a size
    if kind in (list, tuple, dict) and depth and len(value) <= _MOST_NUMBERS:
        parts = paths.listed(dict.values if kind is dict else iter, value)
        return any(_may_hold(part, text, depth - 1) for part in parts)
    return True
