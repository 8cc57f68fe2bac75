"""Read a cell: which statements define a name, what each needs, and their text."""

from __future__ import annotations

import ast
import functools
import inspect
import re
import typing
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any

from nbsafeloader.objects import names, origins

DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_SCOPES = (*DEFINITIONS, ast.Lambda)
_MARKERS = (typing.TypeVar, typing.ParamSpec, typing.NewType)


@dataclass(frozen=True, eq=False)
class Statement:
    """A `def`, a `class` or an assignment to one name, outside any function."""

    name: str
    node: ast.stmt
    lines: tuple[str, ...]  # of the whole cell

    @property
    def is_definition(self) -> bool:
        return isinstance(self.node, DEFINITIONS)

    @property
    def span(self) -> range:
        starts = [part.lineno for part in (self.node, *getattr(self.node, "decorator_list", ()))]
        return range(min(starts), (self.node.end_lineno or self.node.lineno) + 1)

    @functools.cached_property
    def text(self) -> str:
        """With its comments, and without the indentation of an `if` or `try` around it."""
        first, last = self.span[0], self.span[-1]
        indent = re.match(r"\s*", self.lines[first - 1]).group()  # type: ignore[union-attr]
        rest_of_line = self.lines[last - 1].encode()[self.node.end_col_offset :].strip()
        if self.node.col_offset != len(indent) or rest_of_line.startswith(b";"):
            return ast.unparse(self.node)  # it shares its line with another statement
        while first > 1 and re.match(f"{indent}#(?! %%)", self.lines[first - 2]):
            first -= 1
        inside_strings = {
            number
            for part in ast.walk(self.node)
            if isinstance(part, ast.Constant | ast.JoinedStr)
            for number in range(part.lineno + 1, (part.end_lineno or 0) + 1)
        }
        return "\n".join(
            line if number in inside_strings else line.removeprefix(indent)
            for number, line in enumerate(self.lines[first - 1 : last], first)
        )

    @functools.cached_property
    def needs_now(self) -> tuple[str, ...]:
        """Names that running the statement reads: bases, decorators, defaults, a class's body."""
        return tuple(dict.fromkeys(_read_on_running(self.node, set())))

    @functools.cached_property
    def needs_later(self) -> tuple[str, ...]:
        """Globals that its functions use when they are called, and names in quoted annotations."""
        found = [name for code in _functions_in(self._code) for name in names.used_by(code).globals]
        for part in ast.walk(self.node):
            for note in filter(
                None, (getattr(part, key, None) for key in ("annotation", "returns"))
            ):
                quoted = (c.value for c in ast.walk(note) if isinstance(c, ast.Constant))
                found += re.findall(r"(?<![\w.])\w+", " ".join(map(str, quoted)))
        return tuple(dict.fromkeys(found))

    @property
    def uses(self) -> names.Names:
        return names.used_by(self._code)

    @functools.cached_property
    def _code(self) -> CodeType:
        flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        code: CodeType = compile(ast.Module([self.node], []), "<cell>", "exec", flags, True)
        return code


@dataclass(frozen=True)
class Cell:
    statements: tuple[Statement, ...] = ()
    imports: tuple[ast.ImportFrom, ...] = ()
    dotted_imports: tuple[str, ...] = ()
    stores: tuple[tuple[int, str], ...] = ()  # the line of each assignment, and "name" or "a.b"
    deletions: frozenset[str] = frozenset()
    rebindings: frozenset[str] = frozenset()  # those that no condition or loop stands around
    body: tuple[ast.stmt, ...] = ()
    lines: tuple[str, ...] = ()

    def text_of(self, node: ast.stmt) -> str:
        """As it was typed, if it is one of this cell's statements."""
        twin = self._by_dump.get(ast.dump(node))
        return Statement("", twin, self.lines).text if twin else ast.unparse(node)

    @functools.cached_property
    def _by_dump(self) -> dict[str, ast.stmt]:
        return {ast.dump(each): each for each in self.body}


@functools.lru_cache(maxsize=16)
def parse(source: str) -> Cell:
    """`source` is Python, after IPython has translated its magics."""
    source = source.replace("\r\n", "\n").replace("\r", "\n")
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return Cell()
    lines = tuple(source.split("\n"))
    statements, imports, stores = [], [], []
    dotted: list[str] = []
    deletions = set()
    for node in outside_functions(tree):
        if isinstance(node, ast.ImportFrom):
            imports.append(node)
        elif isinstance(node, ast.Import):
            dotted += (each.name for each in node.names if "." in each.name and not each.asname)
        elif isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store):
            stores.append((node.lineno, ast.unparse(node)))
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Del):
            deletions.add(node.id)
        elif isinstance(node, ast.stmt) and (name := name_bound_by(node)):
            statements.append(Statement(name, node, lines))
            if isinstance(node, DEFINITIONS):
                stores.append((node.lineno, name))
    rebindings = frozenset(
        part.id
        for node in tree.body
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value
        for part in outside_functions(node)
        if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store)
    )
    return Cell(
        tuple(statements),
        tuple(imports),
        tuple(dotted),
        tuple(stores),
        frozenset(deletions),
        rebindings,
        tuple(tree.body),
        lines,
    )


def name_bound_by(node: ast.stmt) -> str | None:
    if isinstance(node, DEFINITIONS):
        return node.name
    if isinstance(node, ast.Assign) and len(node.targets) == 1:
        return getattr(node.targets[0], "id", None)
    if isinstance(node, ast.AnnAssign) and node.value:
        return getattr(node.target, "id", None)
    return None


def is_definition_by_syntax(node: ast.AST) -> bool:
    is_a_lambda = isinstance(getattr(node, "value", None), ast.Lambda)
    return isinstance(node, DEFINITIONS) or (is_a_lambda and may_define(node))


def may_define(node: Any) -> bool:
    """Calls such as namedtuple("Pair", ...) and TypeVar("T") are told their own name."""
    if not (name := name_bound_by(node)):
        return False
    content = getattr(node, "value", None)
    is_told = (
        getattr(next(iter(content.args), None), "value", None) == name
        if isinstance(content, ast.Call)
        else False
    )
    return is_told or isinstance(node, DEFINITIONS) or isinstance(content, ast.Lambda)


def defines(node: ast.stmt, value: Any) -> bool:
    """Whether `value` is a class or function that this statement may have made."""
    name, kind = name_bound_by(node), type(value)
    if isinstance(node, DEFINITIONS) and node.decorator_list:
        return True
    if isinstance(node, ast.ClassDef):
        is_class = issubclass(kind, type)
        return is_class and value.__name__ == name and origins.is_user_module(value.__module__)
    if is_definition_by_syntax(node):
        own_name = name if isinstance(node, DEFINITIONS) else "<lambda>"
        return kind is FunctionType and value.__code__.co_name == own_name
    return may_define(node) and issubclass(kind, (type, *_MARKERS))


@functools.lru_cache(maxsize=16)
def parts_of(statement: ast.stmt) -> list[Any]:
    """Itself, and all in it that is in no function or class."""
    return [statement, *(() if isinstance(statement, _SCOPES) else outside_functions(statement))]


def outside_functions(node: ast.AST) -> Iterator[ast.AST]:
    for part in ast.iter_child_nodes(node):
        yield part
        if not isinstance(part, _SCOPES):
            yield from outside_functions(part)


def _read_on_running(node: ast.AST, local: set[str]) -> Iterator[str]:
    if isinstance(node, ast.Name):
        if isinstance(node.ctx, ast.Load) and node.id not in local:
            yield node.id
        return
    if isinstance(node, ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp):
        targets = (part for loop in node.generators for part in ast.walk(loop.target))
        local = local | {part.id for part in targets if isinstance(part, ast.Name)}
    body = getattr(node, "body", ()) if isinstance(node, _SCOPES) else ()
    body = body if isinstance(body, list | tuple) else [body]
    for part in ast.iter_child_nodes(node):
        if part not in body:
            yield from _read_on_running(part, local)
    if isinstance(node, ast.ClassDef):
        members: set[str] = set()
        for statement in node.body:
            yield from _read_on_running(statement, members)
            members.add(name_bound_by(statement) or "")


def _functions_in(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            is_function = constant.co_flags & inspect.CO_OPTIMIZED
            yield from [constant] if is_function else _functions_in(constant)
