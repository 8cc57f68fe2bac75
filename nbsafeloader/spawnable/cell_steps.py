"""`CellStep`, the record of a statement that has run, and the choice of which an export repeats.

A global that depends on the machine is either a *setting* or a *result*. A setting was made by a
quick statement, from other settings and from machine queries. An exported file runs that statement
again. Anything else is a result, which is frozen: the file holds its present value, and all that is
kept of its past is which environment variables it may hold. docs/scripts.md has the rules.

provenance.py makes the records, and composer.py writes a file from them.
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

_MOST_NUMBERS = 10_000


@dataclass(eq=False)
class CellStep:
    """One statement that made a definition, or set a global that depends on the machine."""

    order: int  # among all steps of the notebook
    # Its machine queries, and those of the steps behind its inputs.
    machine_queries: frozenset[str] = frozenset()
    # The values of the environment variables that those read, by name; "" if not known.
    variables: dict[str, str] = field(default_factory=dict)
    uses: Uses = field(default_factory=Uses)
    inputs: dict[str, GlobalVersion] = field(default_factory=dict)  # the globals that it read
    # What running it again would give each global; empty for a result.
    outputs: dict[str, Contents] = field(default_factory=dict)
    rebinds: frozenset[str] = frozenset()  # the names that it may bind
    reads_when_called: frozenset[str] = frozenset()  # globals that its lambdas use
    text: str = ""  # the source to run again; a definition's is in its DefinitionRecord
    # For a definition: the last step on each object that it read, once that object's name has been
    # bound to another object.
    outlived: dict[str, CellStep] = field(default_factory=dict)
    is_exact: bool = True  # no other statement ran before its outputs were captured

    def repeats(self, name: str) -> bool:
        """Return whether an export can get the global `name` by running this step again."""
        return bool(self.text) and name in self.outputs

    def frozen(self) -> CellStep:
        """Return the step of a result that depends on the same things as this one."""
        return CellStep(self.order, self.machine_queries, self.variables)


@dataclass(frozen=True, eq=False)
class GlobalVersion:
    """A global's contents and origin at one moment."""

    contents: Contents
    step: CellStep | None = None  # the last step that set or changed it
    code: Any = None  # the value itself, if it is a function, a class or a module
    binding: int = -1  # how often its name had been bound, since an id() can be used again


@dataclass
class StatementOutcome:
    """Decides whether a statement that depends on the machine has made settings or results.

    It is built just after the statement has run.
    """

    node: ast.stmt
    step: CellStep  # with its uses, and its inputs as they were before it ran
    after: dict[str, Contents]  # the globals that it may have set or changed
    namespace: dict[str, Any]
    # The names in later statements that ran before `after` was captured; None if none could.
    mentioned_later: set[str] | None

    def __post_init__(self) -> None:
        known = () if self.mentioned_later is not None else self.step.inputs.keys() & self.after
        edits = ((n, contents.diff(self.step.inputs[n].contents, self.after[n])) for n in known)
        self.changes = {name: found for name, found in edits if found}

    def repeatable(self, cell: ParsedCell, definitions: dict[str, Any]) -> CellStep | None:
        """Return the step that makes the statement's settings again, or None.

        The lines of an `if` that do anything else are left out, and so are prints.
        """
        settings = set(filter(self._may_be_a_setting, self.after))

        def is_wanted(line: ast.stmt) -> bool:
            read = mentions.when_run(line).names & self.after.keys()
            written = statements.written_names(line)
            return bool(written) and written | read <= settings

        node, used = statements.prune_branches(self.node, is_wanted), self.step.uses
        if node is self.node:
            made = statements.written_names(node) | used.written | self.changes.keys()
        else:
            used = uses.find_uses(node, self.namespace, definitions)
            kept = statements.module_level_nodes(node)
            dropped = set(statements.module_level_nodes(self.node)).difference(kept)
            lines = (d for d in dropped if isinstance(d, ast.stmt) and not isinstance(d, ast.If))
            made = statements.written_names(node).difference(*map(statements.written_names, lines))
        node = statements.without_prints(node)
        needed = used.names | (made - statements.always_assigned_names(node))
        inputs = {name: each for name, each in self.step.inputs.items() if name in needed}
        reads_data = used.reads_files and "os.environ" not in self.step.machine_queries
        defines = any(
            isinstance(part, statements.DEFINITIONS) for part in statements.module_level_nodes(node)
        )
        if used.is_computation or reads_data or defines or isinstance(node, ast.Pass):
            return None
        if not all(_can_be_restored(name, each, used) for name, each in inputs.items()):
            return None
        lambdas = (part for part in ast.walk(node) if isinstance(part, ast.Lambda))
        return CellStep(
            self.step.order,
            self.step.machine_queries,
            self.step.variables,
            used,
            inputs,
            outputs={name: self.after[name] for name in made & settings},
            rebinds=frozenset(statements.assigned_names(node) | used.assigned),
            reads_when_called=frozenset().union(*(mentions.when_run(f).names for f in lambdas)),
            text=cell.text_of(node),
        )

    def only_tunes(self, name: str) -> bool:
        """Return whether a setting that the statement changed can stay a setting.

        The changed parts are then frozen, so they must be visible and must not hold a variable's
        text.
        """
        found = self.changes.get(name, [])
        is_unseen = not found and name in statements.names_changed_by_method(self.node)
        if is_unseen or self.mentioned_later is not None:
            return False
        new = [edit.after.snippet for edit in found if edit.after]
        has_text = any(not each or {"'", '"'} & {*each.text} for each in new)
        return not self.step.variables or not (has_text or self.step.uses.variables)

    def as_a_result(self, name: str, earlier: CellStep | None) -> CellStep:
        """Return the step of a result, with the variables that its value may hold."""
        variables = (earlier.variables if earlier else {}) | self.step.variables
        held = {
            each: text for each, text in variables.items() if _may_hold(self.namespace[name], text)
        }
        return CellStep(self.step.order, self.step.machine_queries, held)

    def _may_be_a_setting(self, name: str) -> bool:
        root, value = self.after[name][()], self.namespace[name]
        is_acted_on = name in statements.names_changed_by_method(self.node)
        if is_acted_on and is_library_object(value, root) and type(value).__module__ != "argparse":
            return False  # the call may also act on the world, or on state in C
        may_have_changed = root.identity and name in (self.mentioned_later or ())
        return not (may_have_changed or contents.holds_data(self.after[name]))


def is_library_object(value: Any, root: contents.ValuePart) -> bool:
    """Return whether a value is a library's object, whose parts a file should not assign."""
    module = (value if issubclass(type(value), type) else type(value)).__module__
    return not (root.snippet or module == "builtins" or origins.is_user_module(module))


def is_tensor_or_model(value: Any) -> bool:
    kinds = (origins.find_loaded("torch", name) for name in ("Tensor", "nn.Module"))
    return issubclass(type(value), (*filter(None, kinds),))


def is_shared_with_libraries(value: Any) -> bool:
    """Return whether a value is a module or os.environ.

    What a cell stores into one of those is not a global of the notebook.
    """
    return issubclass(type(value), ModuleType) or value is os.environ


def _can_be_restored(name: str, version: GlobalVersion, used: Uses) -> bool:
    """Return whether a file can give a statement this input, as the input was."""
    step = version.step
    if step and name in step.outputs:
        changes = contents.diff(step.outputs[name], version.contents)
        return all(edit.statement(name) or not used.reads(name, edit.route) for edit in changes)
    may_be_secret = step and not all(map(os.path.exists, step.variables.values()))
    root = version.contents.get(())
    return not may_be_secret and bool(version.code is not None or (root and root.snippet))


def _may_hold(value: Any, text: str, depth: int = 3) -> bool:
    """Return whether a value may contain the text of an environment variable.

    Numbers cannot, unless the text is a number too.
    """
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
