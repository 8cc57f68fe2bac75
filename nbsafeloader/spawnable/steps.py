"""The records that provenance.py keeps, and that composer.py writes a file from.

Decide whether a statement that depends on the machine made settings or results.

A *setting* is made by a quick statement, from other settings and from answers of the machine or
the environment. An exported file runs that statement again. Anything else is a *result*, which is
frozen: all that is kept of its past is which variables it may hold.
"""

from __future__ import annotations

import ast
import os
import re
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from nbsafeloader.base.objects import object_graph, origins
from nbsafeloader.spawnable import contents, mentions, statements, uses
from nbsafeloader.spawnable.contents import Contents
from nbsafeloader.spawnable.statements import ParsedCell
from nbsafeloader.spawnable.uses import Uses


@dataclass(eq=False)
class Step:
    """One statement of a cell that made a definition, or a value that depends on the machine."""

    order: int
    questions: frozenset[str] = frozenset()  # that it, or a step before it, asked of the machine
    variables: dict[str, str] = field(default_factory=dict)  # that were set. "" if not known.
    uses: Uses = field(default_factory=Uses)
    inputs: dict[str, GlobalVersion] = field(default_factory=dict)
    results: dict[str, Contents] = field(default_factory=dict)  # that running it again would give
    rebinds: frozenset[str] = frozenset()
    needs_later: frozenset[str] = frozenset()  # the globals of its lambdas
    text: str = ""  # a definition's is in its recipe
    # Of a definition: the last step on each object that it read, if that name is now another's.
    outlived: dict[str, Step] = field(default_factory=dict)
    is_exact: bool = True  # no other statement ran before its results were noted

    def repeats(self, name: str) -> bool:
        return bool(self.text) and name in self.results

    def frozen(self) -> Step:
        """For a value that depends on the same things, but that no statement would give again."""
        return Step(self.order, self.questions, self.variables)


@dataclass(frozen=True, eq=False)
class GlobalVersion:
    """A global at one moment."""

    contents: Contents
    step: Step | None = None  # the last that set or changed it
    code: Any = None  # the value itself, if it is a function, a class or a module
    binding: int = -1  # counts the times that its name has been bound, since ids are used again


_MOST_NUMBERS = 10_000


@dataclass
class StatementOutcome:
    """One such statement, just after it has run."""

    node: ast.stmt
    step: Step  # with all that it used, and those inputs as they were before
    after: dict[str, Contents]  # of the globals that it may have set or changed
    namespace: dict[str, Any]
    mentioned_later: set[str] | None  # if it was not watched: by what ran before we could look

    def __post_init__(self) -> None:
        known = () if self.mentioned_later is not None else self.step.inputs.keys() & self.after
        edits = ((n, contents.diff(self.step.inputs[n].contents, self.after[n])) for n in known)
        self.changes = {name: found for name, found in edits if found}

    def repeatable(self, cell: ParsedCell, definitions: dict[str, Any]) -> Step | None:
        """The step that gives its settings again, less any branch's lines that do other things."""
        settings = set(filter(self._may_be_a_setting, self.after))

        def is_wanted(line: ast.stmt) -> bool:
            read, set_there = (
                mentions.when_run(line).names & self.after.keys(),
                statements.written_names(line),
            )
            return bool(set_there) and set_there | read <= settings

        node, used = statements.prune_branches(self.node, is_wanted), self.step.uses
        if node is self.node:
            made = statements.written_names(node) | used.written | self.changes.keys()
        else:
            used = uses.find_uses(node, self.namespace, definitions)
            dropped = {*statements.module_level_nodes(self.node)} - {
                *statements.module_level_nodes(node)
            }
            lines = (d for d in dropped if isinstance(d, ast.stmt) and not isinstance(d, ast.If))
            made = statements.written_names(node).difference(*map(statements.written_names, lines))
        node = statements.without_prints(node)
        needed = used.names | (made - statements.always_assigned_names(node))
        inputs = {name: each for name, each in self.step.inputs.items() if name in needed}
        reads_data = used.reads_files and "os.environ" not in self.step.questions
        defines = any(
            isinstance(part, statements.DEFINITIONS) for part in statements.module_level_nodes(node)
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
            rebinds=frozenset(statements.assigned_names(node) | used.assigned),
            needs_later=frozenset().union(*(mentions.when_run(f).names for f in lambdas)),
            text=cell.text_of(node),
        )

    def only_tunes(self, name: str) -> bool:
        """Whether a setting that this computation has changed stays one, with some frozen parts."""
        found = self.changes.get(name, [])
        is_unseen = not found and name in statements.names_changed_by_method(self.node)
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
        is_acted_on = name in statements.names_changed_by_method(self.node)
        if is_acted_on and is_library_object(value, root) and type(value).__module__ != "argparse":
            return False  # the call may also act on the world, or on state in C
        may_have_changed = root.identity and name in (self.mentioned_later or ())
        return not (may_have_changed or contents.holds_data(self.after[name]))


def is_library_object(value: Any, root: contents.ValuePart) -> bool:
    """An object whose insides are not for a file to assign."""
    home = (value if issubclass(type(value), type) else type(value)).__module__
    return not (root.source or home == "builtins" or origins.is_user_module(home))


def is_tensor_or_model(value: Any) -> bool:
    kinds = (origins.find_loaded("torch", name) for name in ("Tensor", "nn.Module"))
    return issubclass(type(value), (*filter(None, kinds),))


def is_shared_with_libraries(value: Any) -> bool:
    """What a cell stores there is no global of the notebook's."""
    return issubclass(type(value), ModuleType) or value is os.environ


def _can_be_restored(name: str, version: GlobalVersion, used: Uses) -> bool:
    """Whether a file can give a statement this input, as it was."""
    step = version.step
    if step and name in step.results:
        changes = contents.diff(step.results[name], version.contents)
        return all(edit.statement(name) or not used.reads(name, edit.route) for edit in changes)
    may_be_secret = step and not all(map(os.path.exists, step.variables.values()))
    root = version.contents.get(())
    return not may_be_secret and bool(version.code is not None or (root and root.source))


def _may_hold(value: Any, text: str, depth: int = 3) -> bool:
    """Numbers cannot hold a variable's text, unless that is a number too."""
    kind = type(value)
    if value is None or issubclass(kind, int | float):
        return text in (str(value), f"{value or 0:g}" if issubclass(kind, float) else None)
    if is_tensor_or_model(value) or (
        kind is origins.find_loaded("numpy", "ndarray") and value.dtype.kind in "bif"
    ):
        return bool(re.fullmatch(r"[-\d.e]{4,}", text))  # a shorter one is a rank, a seed or a size
    if kind in (list, tuple, dict) and depth and len(value) <= _MOST_NUMBERS:
        parts = object_graph.list_atomically(dict.values if kind is dict else iter, value)
        return any(_may_hold(part, text, depth - 1) for part in parts)
    return True
