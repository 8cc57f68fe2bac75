"""Record which statement made each class and function, and what the names in it meant just then."""

from __future__ import annotations

import ast
import contextlib
import inspect
import weakref
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from types import CodeType, FunctionType
from typing import Any

from nbsafeloader.base.objects import source_index
from nbsafeloader.spawnable import statements
from nbsafeloader.spawnable.cell_steps import CellStep
from nbsafeloader.spawnable.provenance import Provenance
from nbsafeloader.spawnable.statements import NamedStatement, ParsedCell
from nbsafeloader.spawnable.weak_values import UNKNOWN, RememberedValue, weakly

_RUN_ON_DEFINITION = ("__init__", "__new__", "__call__", "__init_subclass__", "__set_name__")


@dataclass(eq=False)
class DefinitionRecord:
    """All that a file needs to make one class or function again."""

    statement: NamedStatement
    values_read: dict[str, RememberedValue]  # the globals that the statement read as it ran
    cell_succeeded: bool
    step: CellStep
    # For a class: the id() of each member, as the class was defined.
    members: dict[str, int] = field(default_factory=dict)
    # Later definitions with `@function.register`, which add to this function.
    registrations: list[DefinitionRecord] = field(default_factory=list)


@dataclass
class CellStart:
    """Some of the globals as a cell began. It holds little, so that `del` still frees."""

    ids: dict[str, int]  # of the globals that the cell may bind
    values: dict[str, Any]  # of those that a definition reads or replaces before they are rebound


class DefinitionHistory:
    """The record of each class and function that a cell has defined, and the cells' imports.

    It lasts as long as the shell, and a record as long as its definition. The threads that run
    cells call it.
    """

    def __init__(self, namespace: dict[str, Any]) -> None:
        self.namespace = namespace
        self.imports: dict[tuple[str, str, str], None] = {}  # module, name, bound as
        self.dotted_imports: set[str] = set()  # such as "xml.dom"
        self._records: dict[int, tuple[Callable[[], Any], DefinitionRecord]] = {}
        self.provenance = Provenance(namespace)
        self._has_history = False
        self._held: weakref.WeakSet[RememberedValue] = weakref.WeakSet()

    def record_of(self, value: Any) -> DefinitionRecord | None:
        held, record = self._records.get(id(value), (None, None))
        return record if held and held() is value else None

    def name_of(self, value: Any) -> str | None:
        """Return the name under which a cell defined this class or function, if one did."""
        record = self.record_of(value)
        return record.statement.name if record else None

    def before_cell(self, source: str) -> CellStart:
        """Return what `record_cell` will need to know of the globals before a cell runs."""
        cell = statements.parse_cell(source)
        self.provenance.begin_cell(cell)
        defined = [each for each in cell.statements if each.is_definition]
        first_stores = {name: line for line, name in reversed(cell.stores)}
        read = {
            name
            for each in defined
            for name in (each.name, *each.reads_when_run)
            if first_stores.get(name, 0) >= each.span[0]
        }
        present = {name for name in read - cell.deletions if name in self.namespace}
        ids = {each.name: id(self.namespace.get(each.name, UNKNOWN)) for each in cell.statements}
        return CellStart(ids, {name: self.namespace[name] for name in present})

    def record_cell(self, source: str, start: CellStart | None, succeeded: bool) -> list[str]:
        """Record a cell that has run, and return the names that it defined.

        `start` is None for a cell that began before `%load_ext`.
        """
        cell = statements.parse_cell(source)
        self.imports.update(dict.fromkeys(cell.imports))
        self.dotted_imports.update(cell.dotted_imports)
        defined = []
        for statement in cell.statements:
            value = self.namespace.get(statement.name, UNKNOWN)
            is_new = (
                start.ids.get(statement.name) != id(value) if start else _is_from(value, source)
            )
            made_it = is_new and self._is_made_by(statement, value, cell)
            dispatcher = self.record_of(self.namespace.get(_registers_with(statement) or ""))
            if not made_it and not (dispatcher and succeeded):
                continue
            values_read = self._remember_values_read(statement, weakly(value), cell, start)
            step = self.provenance.step_of_definition(statement)
            record = DefinitionRecord(statement, values_read, succeeded, step)
            if dispatcher and all(
                statement.text != other.statement.text for other in dispatcher.registrations
            ):
                dispatcher.registrations.append(record)
            if made_it:
                self._store_record(value, record, cell)
                defined.append(statement.name)
        return defined

    def take_values_to_release(self, going: Collection[str] = ()) -> list[RememberedValue]:
        """Return, once each, the held values that the caller should now release.

        Their globals have other values by now, or are among those `going` to be deleted or rebound.
        """
        unwanted = [
            each
            for each in self._held
            if each.name in going or self.namespace.get(each.name, UNKNOWN) is not each.value()
        ]
        self._held.difference_update(unwanted)
        return unwanted

    def record_earlier_cells(self, sources: list[str]) -> None:
        """Record the cells from before `%load_ext`.

        The last statement that fits a value is taken to have made it.
        """
        if self._has_history:  # a reload has nothing to learn
            return
        self._has_history = True
        self.provenance.record_unwatched(
            [node for each in sources for node in statements.parse_cell(each).body]
        )
        for source in sources:
            self.record_cell(source, None, succeeded=True)

    def _is_made_by(self, statement: NamedStatement, value: Any, cell: ParsedCell) -> bool:
        """Return whether this statement made the value, and no other of that name did."""
        if value is UNKNOWN or not statements.defines(statement.node, value):
            return False
        rivals = [other for other in cell.statements if other.name == statement.name]
        return max(reversed(rivals), key=lambda rival: self._fit(rival, value)) is statement

    def _fit(self, statement: NamedStatement, value: Any) -> int:
        """Score the evidence that this statement, and not a twin in an `else`, made the value."""
        lines = sum(code.co_firstlineno in statement.span for code in _code_of(value))
        bases = getattr(statement.node, "bases", ())
        named = [self.namespace.get(getattr(base, "id", "")) for base in bases]
        own = value.__bases__ if isinstance(value, type) else ()
        return lines + sum(1 if base in own else -1 for base in named if isinstance(base, type))

    def _store_record(self, value: Any, record: DefinitionRecord, cell: ParsedCell) -> None:
        if isinstance(value, type):
            assigned = {name for _, name in cell.stores}
            record.members = {
                member: id(content)
                for member, content in vars(value).copy().items()
                if f"{record.statement.name}.{member}" not in assigned
            }
        self._records[id(value)] = weakly(value), record
        with contextlib.suppress(TypeError):  # without weak references it is held for good
            weakref.finalize(value, self._records.pop, id(value), None).atexit = False

    def _remember_values_read(
        self,
        statement: NamedStatement,
        reader: Callable[[], Any],
        cell: ParsedCell,
        start: CellStart | None,
    ) -> dict[str, RememberedValue]:
        """Remember the globals that a definition read, also through what it may call."""
        values_read: dict[str, RememberedValue] = {}
        wanted = list(statement.reads_when_run)
        for name in wanted:
            if name in values_read or name not in self.namespace:
                continue
            value = self._value_at(name, statement, cell, start)
            if value is UNKNOWN and name not in statement.reads_when_run:
                continue
            remembered = values_read[name] = RememberedValue(name, value, reader)
            if remembered.is_held and value is not UNKNOWN:
                self._held.add(remembered)
            if record := self.record_of(value):  # it may be called, as a decorator is
                wanted += _may_call(record.statement)
        return values_read

    def _value_at(
        self, name: str, statement: NamedStatement, cell: ParsedCell, start: CellStart | None
    ) -> Any:
        """Return the value that `name` had when the statement ran, or UNKNOWN.

        The cell has ended by now, and may have rebound the name after the statement.
        """
        lines = [line for line, stored in cell.stores if stored == name]
        earlier = [line for line in lines if line < statement.span[0]]
        if earlier == lines:
            return self.namespace[name]
        if not earlier:
            return start.values.get(name, UNKNOWN) if start else UNKNOWN
        for other in cell.statements:
            if other.name == name and other.node.lineno == max(earlier):
                with contextlib.suppress(ValueError, AttributeError):  # not a literal
                    return ast.literal_eval(other.node.value)  # type: ignore[attr-defined]
        return UNKNOWN


def _code_of(value: Any) -> Iterator[CodeType]:
    """Yield the code of a function, or of a class's methods."""
    for member in list(vars(value).values()) if isinstance(value, type) else [value]:
        if callable(member) and type(inner := inspect.unwrap(member)) is FunctionType:
            yield inner.__code__


def _is_from(value: Any, source: str) -> bool:
    """Return False if a definition's code shows that it is from another cell than `source`.

    That happens when the cell with `source` failed before it could replace the definition.
    """
    cells = ["".join(source_index.cell_source(code.co_filename) or ()) for code in _code_of(value)]
    return not any(cells) or source.strip() in map(str.strip, cells)


def _registers_with(statement: NamedStatement) -> str | None:
    """Return `function` for a definition that is decorated with `@function.register`."""
    for decorator in getattr(statement.node, "decorator_list", ()):
        match getattr(decorator, "func", decorator):
            case ast.Attribute(ast.Name(name), "register"):
                return name
    return None


def _may_call(statement: NamedStatement) -> tuple[str, ...]:
    """Return the globals that a definition may use when it serves as a decorator or a base."""
    if not isinstance(statement.node, ast.ClassDef):
        return statement.reads_when_called
    hooks = (
        part for part in statement.node.body if getattr(part, "name", "") in _RUN_ON_DEFINITION
    )
    return tuple(name for hook in hooks for name in NamedStatement("", hook, ()).reads_when_called)
