"""Follow each statement of each cell, to learn which globals depend on the machine, and how.

`Provenance` keeps the steps (cell_steps.py) that let an export compute such globals again.
`ExportHints` keeps what else export can learn only while the statements run.
"""

from __future__ import annotations

import ast
import collections
import contextlib
import dataclasses
import functools
import itertools
import os
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Any, NamedTuple

from nbsafeloader.base import concurrency
from nbsafeloader.base.objects import object_graph, origins, source_index
from nbsafeloader.spawnable import cell_steps, contents, mentions, statements, uses
from nbsafeloader.spawnable.cell_steps import CellStep, GlobalVersion
from nbsafeloader.spawnable.contents import Contents
from nbsafeloader.spawnable.statements import NamedStatement, ParsedCell
from nbsafeloader.spawnable.weak_values import UNKNOWN, weakly

SHORTEST_SECRET = 8  # characters. Shorter text is too likely to appear by chance.


class _Unwatched(NamedTuple):
    """What the text tells about a statement that ran in one go with others."""

    set_since: set[str]  # the names that it or a later statement writes
    mentioned_later: set[str]
    constants: dict[str, Contents]  # the literals that earlier statements assigned


@dataclass
class _RunningStatement:
    node: ast.stmt
    ids: dict[str, int]  # of the globals that it may rebind, as it began
    step: CellStep | None  # None if it does not depend on the machine
    definitions: dict[ast.stmt, CellStep]
    unwatched: _Unwatched | None


class ExportHints:
    """Facts from the cells for export's search for secrets, for checkpoints and for devices."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self.variables_read: dict[str, str] = {}  # the names of environment variables, by value
        self.saved: set[str] = set()  # the globals that cells have given to torch.save
        self._namespace = namespace
        self._literals: set[str] = set()  # strings that cells assign, or definitions hold
        self._devices: dict[str, tuple[Callable[[], Any], ast.expr]] = {}

    def record_literals(self, node: ast.stmt) -> None:
        """Record a statement's strings, unless it stores them into a module or os.environ."""
        owners = map(self._namespace.get, statements.names_stored_into(node))
        is_kept = isinstance(node, (ast.Assign, ast.AnnAssign, *statements.DEFINITIONS))
        if is_kept and not any(map(cell_steps.is_shared_with_libraries, owners)):
            texts = (part.value for part in ast.walk(node) if isinstance(part, ast.Constant))
            self._literals.update(t for t in texts if type(t) is str and len(t) >= SHORTEST_SECRET)

    def was_typed(self, text: str) -> bool:
        """Return whether a recorded string contains the text, so that the user typed it."""
        return any(text in literal for literal in self._literals)

    def record_device(self, node: ast.stmt, depends_on_machine: Callable[[ast.expr], bool]) -> None:
        """Record where a statement such as `model.to(DEVICE)` has moved a model or tensor."""
        name, device = statements.device_placement(node) or ("", None)
        self._devices.pop(name, None)
        is_movable = cell_steps.is_tensor_or_model(value := self._namespace.get(name))
        if device and is_movable and depends_on_machine(device):
            self._devices[name] = weakly(value), device

    def device_of(self, name: str) -> ast.expr | None:
        """Return the device that a cell moved this global to, if that depends on the machine."""
        value, device = self._devices.get(name, (lambda: UNKNOWN, None))
        return device if value() is self._namespace.get(name) else None


class Provenance:
    """The last step of each definition, and of each global that depends on the machine.

    It lasts as long as the shell, and watches only the main thread's statements. It runs between
    the user's statements, so it never raises. Should a step be lost to an error, export still
    searches its files for the values of variables.
    """

    def __init__(self, namespace: dict[str, Any], follows_imports: bool = True) -> None:
        self.hints = ExportHints(namespace)
        self.bindings = collections.Counter[str]()  # how often each name has been bound
        self._namespace, self._clock = namespace, itertools.count()
        self._follows_imports = follows_imports
        self._steps: dict[str, CellStep] = {}
        self._changed_in_place: set[str] = set()  # globals whose last step did not rebind them
        self._definitions: dict[str, ast.stmt] = {}
        # The module and name of each global that was imported from a module of the user's.
        self._imported: dict[str, tuple[str, str]] = {}
        # For each setting: the parts that cells have assigned since, and when.
        self._overrides: dict[str, dict[str, int]] = {}
        self._cell = ParsedCell()
        self._defined_in_cell: dict[str, CellStep] = {}  # by ast.dump() of the statement
        self._finish: Callable[[bool], None] | None = None

    def begin_cell(self, cell: ParsedCell) -> None:
        if not self._is_beside_a_watched_cell():
            self._cell, self._defined_in_cell = cell, {}

    def begin(self, body: Sequence[ast.stmt]) -> None:
        """Watch statements that are about to run in one go. Earlier ones have succeeded."""
        self.end(succeeded=True)
        if len(body) != 1:
            self._finish = lambda succeeded: self.record_unwatched(body)
            return
        with contextlib.suppress(Exception):
            running = self._before_statement(body[0], None)
            self._finish = lambda succeeded: self._after_statement(running, succeeded)

    def end(self, succeeded: bool) -> None:
        """Record the outcome of the statements that were last passed to `begin`."""
        if self._is_beside_a_watched_cell():
            return
        finish, self._finish = self._finish, None
        if finish:
            with contextlib.suppress(Exception):
                finish(succeeded)

    def record_unwatched(self, body: Sequence[ast.stmt]) -> None:
        """Record statements that ran unwatched: under %%time, or before `%load_ext`."""
        constants: dict[str, Contents] = {}
        mentioned, set_since, records = set[str](), set[str](), []
        with contextlib.suppress(RecursionError):
            for node in reversed(body):
                set_since = set_since | statements.written_names(node)
                records.append((node, _Unwatched(set_since, mentioned, constants)))
                in_node = mentions.when_run(node).names | statements.names_stored_into(node)
                mentioned = mentioned | in_node
        for node, unwatched in reversed(records):
            with contextlib.suppress(Exception):
                self._after_statement(self._before_statement(node, unwatched), succeeded=True)
            for name in statements.written_names(node):
                constants.pop(name, None)
            with contextlib.suppress(Exception):  # it is not a literal
                value = ast.literal_eval(node.value)  # type: ignore[attr-defined]
                constants[statements.name_bound_by(node) or ""] = self.capture(value)

    def step_of_definition(self, statement: NamedStatement) -> CellStep:
        """Return the step of a definition in the cell that has just run."""
        found = self._defined_in_cell.get(ast.dump(statement.node))
        return found or CellStep(next(self._clock), is_exact=False)

    def version(self, name: str) -> GlobalVersion:
        """Return a global as it is now.

        It counts as a result if it has changed in a way that neither its step nor an edit repeats.
        """
        value, step = self._namespace[name], self._steps.get(name)
        now = self._contents_of(name)
        if step and step.repeats(name) and not issubclass(type(value), type):
            changes = contents.diff(step.outputs[name], now)
            if any(not e.statement(name) and (e.is_private or not e.route) for e in changes):
                step = step.frozen()
        held = {part.identity for part in now.values()}
        for alias in (self._changed_in_place - {name}) & self._namespace.keys():
            is_newer = not step or self._steps[alias].order > step.order
            if is_newer and id(self._namespace[alias]) in held:
                step = self._steps[alias].frozen()
        is_code = object_graph.is_code(value) or name in self._definitions or value is os.environ
        return GlobalVersion(now, step, value if is_code else None, self.bindings[name])

    def capture(self, value: Any) -> Contents:
        return contents.capture(value, self._name_of)

    def _is_beside_a_watched_cell(self) -> bool:
        """Return whether the caller is a subshell, in the middle of the main thread's cell."""
        return bool(self._finish) and not concurrency.is_main_thread()

    def _contents_of(self, name: str) -> Contents:
        """Capture a global, with each part that a cell has assigned marked as changed.

        The assignment must reach the file even if this machine's setting had that value already.
        """
        overrides, now = self._overrides.get(name, {}), self.capture(self._namespace[name])
        for route, part in now.items() if overrides else ():
            if order := overrides.get(name + "".join(route)):
                now[route] = dataclasses.replace(part, state=(part.state, order))
        return now

    def _name_of(self, value: Any) -> str | None:
        name = value.__name__ if object_graph.is_code(value) and callable(value) else ""
        return name if name in self._definitions and self._namespace.get(name) is value else None

    def _before_statement(self, node: ast.stmt, unwatched: _Unwatched | None) -> _RunningStatement:
        """Capture what a statement reads, just before it runs."""
        step = self._new_step(node)
        self.hints.saved |= step.uses.saved
        bound = statements.assigned_names(node) | statements.defined_or_deleted_names(node)
        bound |= step.uses.assigned
        ids = {name: id(self._namespace.get(name, UNKNOWN)) for name in bound}
        definitions = {}
        for part in filter(statements.may_define, statements.module_level_nodes(node)):
            own = definitions[part] = self._new_step(part)
            own.is_exact = part is node and not unwatched
            if statements.is_definition_by_syntax(part):
                own.inputs = self._versions(own.uses.names, unwatched)
        if statements.is_definition_by_syntax(node) or not step.machine_queries:
            return _RunningStatement(node, ids, None, definitions, unwatched)
        written = statements.written_names(node) | step.uses.written
        kept = written - statements.always_assigned_names(node)  # whose old values may survive
        # A computation gives only results. It needs its inputs only to trace a variable, or if it
        # is an `if` whose other lines may make settings.
        if not step.uses.is_computation or step.variables or isinstance(node, ast.If):
            step.inputs = self._versions(step.uses.names | kept, unwatched)
        return _RunningStatement(node, ids, step, definitions, unwatched)

    def _new_step(self, node: ast.stmt) -> CellStep:
        """Return a step with the machine queries of a statement and of all that it reads."""
        used = uses.find_uses(node, self._namespace, self._definitions)
        step = CellStep(next(self._clock), frozenset(used.machine_queries), uses=used)
        for variable in used.variables:
            if (value := os.environ.get(variable, "")) or not variable.isidentifier():
                step.variables[variable], self.hints.variables_read[value] = value, variable
        # A definition may hold an object that it read, as a default argument does.
        for name in used.names & self._definitions.keys():
            for held, version in self._steps[name].inputs.items():
                root = version.contents.get(())
                if root and root.snippet and root.identity == id(self._namespace.get(held)):
                    used.names.add(held)
        stored_into = statements.names_stored_into(node)
        for name in stored_into & self._steps.keys() & self._namespace.keys():
            root = self._steps[name].outputs.get(name, {}).get(())
            if root and cell_steps.is_library_object(self._namespace[name], root):
                used.names.add(name)  # only the statement itself can make that change again
        read = [
            self._steps[name] for name in used.names & self._steps.keys() & self._namespace.keys()
        ]
        read += [older for each in read for older in each.outlived.values()]
        imported = used.imported | {self._imported[n] for n in used.names & self._imported.keys()}
        if self._follows_imports:
            read += filter(None, itertools.starmap(_step_in_module, imported))
        for earlier in read:
            if earlier.outputs or earlier.variables:  # a result with no variables is plain data
                step.machine_queries |= earlier.machine_queries
                step.variables |= earlier.variables
        return step

    def _versions(self, names: set[str], unwatched: _Unwatched | None) -> dict[str, GlobalVersion]:
        """Return the versions of the globals that a statement reads.

        After an unwatched statement, a global that was written since is known only by its last
        step, or by the literal that was assigned to it.
        """
        found = {name: self.version(name) for name in sorted(names & self._namespace.keys())}
        if unwatched:
            for name in unwatched.set_since & found.keys():
                step = self._steps.get(name)
                if step and step.repeats(name):
                    found[name] = GlobalVersion(step.outputs[name], step)
                elif not (step and step.outputs):
                    found[name] = GlobalVersion(unwatched.constants.get(name, {}), step)
        return found

    def _after_statement(self, running: _RunningStatement, succeeded: bool) -> None:
        """Update the steps of the globals that a statement has just bound or changed."""
        node, namespace = running.node, self._namespace
        rebound = {n for n, was in running.ids.items() if id(namespace.get(n, UNKNOWN)) != was}
        rebound |= statements.always_assigned_names(node) if succeeded else set()
        rebound |= statements.defined_or_deleted_names(node) if running.unwatched else set()
        made = self._steps_after(running, running.step, rebound, succeeded) if running.step else {}
        for name in rebound & self._changed_in_place:
            self._hand_step_to_definitions(name, running.ids.get(name))
        for name in rebound:
            self._steps.pop(name, None)
            for table in (self._definitions, self._imported, self._overrides):
                table.pop(name, None)
        self._steps.update(made)
        self.bindings.update(rebound)
        self._changed_in_place = (self._changed_in_place | made.keys()) - rebound
        for part, step in running.definitions.items():
            name = statements.name_bound_by(part) or ""
            if name in rebound & namespace.keys() and statements.defines(part, namespace[name]):
                self._definitions[name] = part
                self._steps[name] = self._defined_in_cell[ast.dump(part)] = step
                step.outputs[name] = self.capture(namespace[name])
        self.hints.record_literals(node)
        if succeeded:
            self._record_imports(node)
            self._record_overrides(node, made)
            self.hints.record_device(node, self._depends_on_machine)

    def _hand_step_to_definitions(self, name: str, identity: int | None) -> None:
        """As `name` is rebound, hand its step to the definitions that read the old object.

        A default argument may still be that object.
        """
        for reader in (self._steps[each] for each in self._definitions):
            root = reader.inputs[name].contents.get(()) if name in reader.inputs else None
            if root and root.identity == identity:
                reader.outlived.setdefault(name, self._steps[name])

    def _steps_after(
        self, running: _RunningStatement, step: CellStep, rebound: set[str], succeeded: bool
    ) -> dict[str, CellStep]:
        """Return the new step of each global that a machine-dependent statement has set."""
        node, namespace = running.node, self._namespace
        written = statements.written_names(node) | step.uses.written
        written -= statements.defined_or_deleted_names(node)
        after = {
            name: self.capture(namespace[name]) if name in rebound else self._contents_of(name)
            for name in (written | step.inputs.keys()) & namespace.keys()
            if name in rebound or not cell_steps.is_shared_with_libraries(namespace[name])
        }
        later = running.unwatched.mentioned_later if running.unwatched else None
        outcome = cell_steps.StatementOutcome(node, step, after, namespace, later)
        repeatable = outcome.repeatable(self._cell, self._definitions) if succeeded else None
        made = {}
        touched = (written if succeeded else written & rebound) | outcome.changes.keys()
        for name in touched & after.keys():
            earlier = None if name in rebound else self._steps.get(name)
            if repeatable and name in repeatable.outputs:
                made[name] = repeatable
            elif not (earlier and earlier.outputs and outcome.only_tunes(name)):
                made[name] = outcome.as_a_result(name, earlier)
        return made

    def _record_imports(self, node: ast.stmt) -> None:
        """Record the globals that a statement has imported from the user's modules."""
        for part in statements.module_level_nodes(node):
            if isinstance(part, ast.ImportFrom) and origins.is_user_module(part.module):
                module = str(part.module)
                offered = vars(sys.modules[module]).keys() & self._namespace.keys()
                for each in part.names:
                    for name in offered if each.name == "*" else [each.name]:
                        self._imported[each.asname or name] = module, name

    def _record_overrides(self, node: ast.stmt, made: dict[str, CellStep]) -> None:
        """Record assignments to parts of a setting, such as `config.device = "cpu"`."""
        for target in statements.unconditional_stores(node):
            (name,) = statements.names_stored_into(ast.Assign([target], target)) or {""}
            if name not in made and (step := self._steps.get(name)) and step.machine_queries:
                self._overrides.setdefault(name, {})[ast.unparse(target)] = next(self._clock)

    def _depends_on_machine(self, expression: ast.expr) -> bool:
        return bool(self._new_step(ast.Expr(expression)).machine_queries)


def _step_in_module(module: str, name: str) -> CellStep | None:
    """Return how a module of the user's made one of its values, as far as its text shows."""
    namespace = origins.namespace_of(sys.modules.get(module))
    if type(namespace.get(name)) is FunctionType:  # a call of it is followed instead
        return None
    text = source_index.text_of(namespace.get("__file__") or "")
    return _steps_of_module(module, text).get(name)


@functools.lru_cache(maxsize=32)
def _steps_of_module(module: str, text: str) -> dict[str, CellStep]:
    if not re.search("environ|getenv|is_available|cpu_count", text):  # most files query nothing
        return {}
    # The user's modules may import each other.
    own = Provenance(vars(sys.modules[module]), follows_imports=False)
    own.record_unwatched(source_index.parse(text).body)
    return {
        n: CellStep(0, s.machine_queries, s.variables, outputs={n: {}})
        for n, s in own._steps.items()
    }
