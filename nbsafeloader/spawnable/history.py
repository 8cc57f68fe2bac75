"""Remembers which statement made each definition, and what its names meant at that moment."""

from __future__ import annotations

import ast
import contextlib
import inspect
import weakref
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from types import CodeType, FunctionType
from typing import Any

from nbsafeloader.pickling import modules
from nbsafeloader.spawnable import statements
from nbsafeloader.spawnable.provenance import Provenance
from nbsafeloader.spawnable.readings import UNKNOWN, RememberedValue, weakly
from nbsafeloader.spawnable.statements import NamedStatement, ParsedCell
from nbsafeloader.spawnable.steps import Step

_RUN_ON_DEFINITION = ("__init__", "__new__", "__call__", "__init_subclass__", "__set_name__")


@dataclass(eq=False)
class DefinitionRecord:
    statement: NamedStatement
    context: dict[str, RememberedValue]  # what it read as it ran
    cell_succeeded: bool
    step: Step
    members: dict[str, int] = field(default_factory=dict)  # of a class: ids, as it was defined
    followers: list[DefinitionRecord] = field(default_factory=list)  # such as @function.register


@dataclass
class CellStart:
    """A cell's names as it began. It holds next to nothing, so that `del` still frees."""

    ids: dict[str, int]
    values: dict[str, Any]


class DefinitionHistory:
    """The recipe of each class and function that a cell has defined, for the life of the shell.

    Only the main thread calls it.
    """

    def __init__(self, namespace: dict[str, Any]) -> None:
        self.namespace = namespace
        self.imports: dict[tuple[str, str, str], None] = {}  # module, name, bound as
        self.dotted_imports: set[str] = set()
        self._recipes: dict[int, tuple[Callable[[], Any], DefinitionRecord]] = {}
        self.provenance = Provenance(namespace)
        self._has_history = False
        self._held: weakref.WeakSet[RememberedValue] = weakref.WeakSet()

    def recipe_of(self, value: Any) -> DefinitionRecord | None:
        held, recipe = self._recipes.get(id(value), (None, None))
        return recipe if held and held() is value else None

    def name_of(self, value: Any) -> str | None:
        recipe = self.recipe_of(value)
        return recipe.statement.name if recipe else None

    def before(self, source: str) -> CellStart:
        cell = statements.parse_cell(source)
        self.provenance.begin_cell(cell)
        defined = [each for each in cell.statements if each.is_definition]
        first_stores = {name: line for line, name in reversed(cell.stores)}
        # What a definition reads before the cell rebinds it, and what the cell defines again.
        read = {
            name
            for each in defined
            for name in (each.name, *each.needs_now)
            if first_stores.get(name, 0) >= each.span[0]
        }
        present = {name for name in read - cell.deletions if name in self.namespace}
        ids = {each.name: id(self.namespace.get(each.name, UNKNOWN)) for each in cell.statements}
        return CellStart(ids, {name: self.namespace[name] for name in present})

    def record(self, source: str, before: CellStart | None, succeeded: bool) -> list[str]:
        """Take in a cell that has run, and return the names that it defined.

        Without `before`, it ran before we were loaded.
        """
        cell = statements.parse_cell(source)
        for node in cell.imports:
            if node.module and not node.level:
                found = ((node.module, each.name, each.asname or each.name) for each in node.names)
                self.imports.update(dict.fromkeys(found))
        self.dotted_imports.update(cell.dotted_imports)
        defined = []
        for statement in cell.statements:
            value = self.namespace.get(statement.name, UNKNOWN)
            is_new = (
                before.ids.get(statement.name) != id(value) if before else _is_from(value, source)
            )
            made_it = is_new and self._made(statement, value, cell)
            root = self.recipe_of(self.namespace.get(_registers_with(statement) or ""))
            if not made_it and not (root and succeeded):
                continue
            context = self._context(statement, weakly(value), cell, before)
            recipe = DefinitionRecord(
                statement, context, succeeded, self.provenance.step_of_definition(statement)
            )
            if root and all(statement.text != other.statement.text for other in root.followers):
                root.followers.append(recipe)
            if made_it:
                self._keep(value, recipe, cell)
                defined.append(statement.name)
        return defined

    def held_but_unwanted(self, going: Collection[str] = ()) -> list[RememberedValue]:
        """Readings whose name has let go of their value, or is among those `going` to."""
        unwanted = [
            each
            for each in self._held
            if each.name in going or self.namespace.get(each.name, UNKNOWN) is not each.value()
        ]
        self._held.difference_update(unwanted)
        return unwanted

    def record_history(self, sources: list[str]) -> None:
        """Cells from before we were loaded. The last statement that fits a value made it."""
        if self._has_history:  # a reload has nothing to learn
            return
        self._has_history = True
        self.provenance.take_in(
            [node for each in sources for node in statements.parse_cell(each).body]
        )
        for source in sources:
            self.record(source, None, succeeded=True)

    def _made(self, statement: NamedStatement, value: Any, cell: ParsedCell) -> bool:
        if value is UNKNOWN or not statements.defines(statement.node, value):
            return False
        rivals = [other for other in cell.statements if other.name == statement.name]
        return max(reversed(rivals), key=lambda rival: self._fit(rival, value)) is statement

    def _fit(self, statement: NamedStatement, value: Any) -> int:
        """Evidence that this statement, and not its twin in an `else`, made the value."""
        lines = sum(code.co_firstlineno in statement.span for code in _code_of(value))
        bases = getattr(statement.node, "bases", ())
        named = [self.namespace.get(getattr(base, "id", "")) for base in bases]
        own = value.__bases__ if isinstance(value, type) else ()
        return lines + sum(1 if base in own else -1 for base in named if isinstance(base, type))

    def _keep(self, value: Any, recipe: DefinitionRecord, cell: ParsedCell) -> None:
        if isinstance(value, type):
            assigned = {name for _, name in cell.stores}
            recipe.members = {
                member: id(content)
                for member, content in vars(value).copy().items()
                if f"{recipe.statement.name}.{member}" not in assigned
            }
        self._recipes[id(value)] = weakly(value), recipe
        with contextlib.suppress(TypeError):  # then it is held for good
            weakref.finalize(value, self._recipes.pop, id(value), None).atexit = False

    def _context(
        self,
        statement: NamedStatement,
        reader: Callable[[], Any],
        cell: ParsedCell,
        before: CellStart | None,
    ) -> dict[str, RememberedValue]:
        context: dict[str, RememberedValue] = {}
        wanted = list(statement.needs_now)
        for name in wanted:
            if name in context or name not in self.namespace:
                continue
            value = self._value_at(name, statement, cell, before)
            if value is UNKNOWN and name not in statement.needs_now:
                continue
            reading = context[name] = RememberedValue(name, value, reader)
            if reading.is_held and value is not UNKNOWN:
                self._held.add(reading)
            if recipe := self.recipe_of(value):  # it may be called, as a decorator is
                wanted += _may_call(recipe.statement)
        return context

    def _value_at(
        self, name: str, statement: NamedStatement, cell: ParsedCell, before: CellStart | None
    ) -> Any:
        """What `name` meant when the statement ran, if the cell went on to rebind it."""
        lines = [line for line, stored in cell.stores if stored == name]
        if all(line < statement.span[0] for line in lines):
            return self.namespace[name]
        earlier = [line for line in lines if line < statement.span[0]]
        if not earlier:
            return before.values.get(name, UNKNOWN) if before else UNKNOWN
        for other in cell.statements:
            if other.name == name and other.node.lineno == max(earlier):
                with contextlib.suppress(ValueError, AttributeError):  # not a literal
                    return ast.literal_eval(other.node.value)  # type: ignore[attr-defined]
        return UNKNOWN


def _code_of(value: Any) -> Iterator[CodeType]:
    for member in list(vars(value).values()) if isinstance(value, type) else [value]:
        if callable(member) and type(inner := inspect.unwrap(member)) is FunctionType:
            yield inner.__code__


def _is_from(value: Any, source: str) -> bool:
    """False if its code shows that another cell made it, as when this one failed."""
    cells = ["".join(modules.cell_source(code.co_filename) or ()) for code in _code_of(value)]
    return not any(cells) or source.strip() in map(str.strip, cells)


def _registers_with(statement: NamedStatement) -> str | None:
    for decorator in getattr(statement.node, "decorator_list", ()):
        match getattr(decorator, "func", decorator):
            case ast.Attribute(ast.Name(name), "register"):
                return name
    return None


def _may_call(statement: NamedStatement) -> tuple[str, ...]:
    if not isinstance(statement.node, ast.ClassDef):
        return statement.needs_later
    hooks = (
        part for part in statement.node.body if getattr(part, "name", "") in _RUN_ON_DEFINITION
    )
    return tuple(name for hook in hooks for name in NamedStatement("", hook, ()).needs_later)
