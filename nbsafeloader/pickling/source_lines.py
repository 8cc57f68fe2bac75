"""Split the user's source into simple statements, each with its place and the values of its names.

The code that suggests fixes uses this to find the line to change. It never runs the user's code.
"""

from __future__ import annotations

import ast
import functools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import CodeType
from typing import Any

from nbsafeloader.base.objects import attributes, code_analysis, object_graph, origins, source_index
from nbsafeloader.base.objects.source_index import SourceDocument

UNKNOWN = object()  # the value of an expression that cannot be read without running code
RUN_BY_WORKERS = ("__getitem__", "__getitems__", "__iter__", "__next__", "__call__", "forward")
_SETTER = re.compile(
    "(?i)(set|add|load|enable|disable|config|update|register|use|seek|skip|init|attach|select).*"
)
_CHANGING_QUERY = re.compile(r"(?i)\s*(set|pragma|use|load|attach|create|insert|update|alter)\s")
_CHANGES_NOTHING = re.compile(
    "(?i)print|display|help|len|type|repr|dir|info|debug|__init__|close|release|"
    "keys|values|items|head|(get|is|has|show|plot|fetch).*"
)
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


@dataclass(frozen=True, eq=False)
class SourceScope:
    """The top level of a cell or a file, or the body of one method, with its globals."""

    document: SourceDocument
    text: str
    node: ast.Module | ast.FunctionDef
    namespace: dict[str, Any]
    owner: Any = UNKNOWN  # the value of a method's first parameter, `self`

    @property
    def is_method(self) -> bool:
        return isinstance(self.node, ast.FunctionDef)

    @functools.cached_property
    def parameters(self) -> list[str]:
        if isinstance(self.node, ast.Module):
            return []
        given = self.node.args
        return [each.arg for each in (*given.posonlyargs, *given.args, *given.kwonlyargs)]

    @functools.cached_property
    def statements(self) -> list[SourceStatement]:
        return list(_statements_in(self, self.node, ()))

    def value_of(self, node: ast.AST) -> Any:
        """Return the present value of an expression such as `self.files["a"]`, or UNKNOWN."""
        match node:
            case ast.Name(name) if name in self.parameters[:1]:
                return self.owner
            case ast.Name(name) if name not in self.locals:
                return self.namespace.get(name, UNKNOWN)
            case ast.Attribute(inner, name):
                holder = self.value_of(inner)
                kind = holder if issubclass(type(holder), type) else type(holder)
                tables = attributes.read_all(holder), *map(vars, kind.__mro__)
                return next((table[name] for table in tables if name in table), UNKNOWN)
            case ast.Subscript(inner, ast.Constant(key)):
                held = object_graph.parts_if_few(self.value_of(inner), 1000) or ()
                steps = ("key", key), ("[{}]", key)
                plain = (each for each in held if type(each[0][1]) in object_graph.SCALAR_TYPES)
                return next((part for step, part in plain if step in steps), UNKNOWN)
        return UNKNOWN

    @functools.cached_property
    def locals(self) -> set[str]:
        stored = variables_in([self.node], ast.Store) if self.is_method else ()
        return {*self.parameters, *stored}


@dataclass(frozen=True, eq=False)
class SourceStatement:
    """A statement that has no other inside it, or the condition of an `if` or a `while`."""

    scope: SourceScope
    node: ast.stmt
    around: tuple[ast.stmt, ...]  # the enclosing `if`, `for` and so on, outermost first


def top_level_scopes(namespace: dict[str, Any], words: Iterable[str]) -> list[SourceScope]:
    """Return the cells that have one of these words, oldest first, or else the module's file."""
    cells = source_index.cell_texts() if namespace is origins.main_globals() else {}
    wanted = re.compile(rf"\b({'|'.join(map(re.escape, words))})\b")
    texts = {
        SourceDocument.of_cell(number): _inside_magic(text)
        for number, text in cells.items()
        if wanted.search(text)
    }
    if not cells and type(file := namespace.get("__file__")) is str:
        texts[SourceDocument(file)] = source_index.text_of(file)
    return [
        SourceScope(document, text, _parse(text), namespace) for document, text in texts.items()
    ]


def scope_of_file(file: str, namespace: dict[str, Any]) -> SourceScope:
    """Return the top level of the file or cell that has this `co_filename`."""
    text = source_index.text_of(file)
    return SourceScope(SourceDocument.of_file(file), text, _parse(text), namespace)


def scope_of_code(code: CodeType) -> SourceScope | None:
    """Return a scope with the statements of `code`, in which no name has a value."""
    text = source_index.text_of(code.co_filename)
    if code.co_name.startswith(("<module>", "<cell line")):  # the second is IPython 8.0's
        return SourceScope(SourceDocument(""), text, _parse(text), {})
    for node in (each for each in ast.walk(_parse(text)) if type(each) is ast.FunctionDef):
        first = min([node.lineno, *(each.lineno for each in node.decorator_list)])
        if (node.name, first) == (code.co_name, code.co_firstlineno):
            return SourceScope(SourceDocument(""), text, node, {})
    return None


def scope_of_namespace(names: dict[str, Any]) -> SourceScope:
    """Return a scope with no statements, in which `value_of` looks up `names`."""
    return SourceScope(SourceDocument(""), "", _parse(""), names)


def variables_in(nodes: Iterable[ast.AST], context: type | tuple[type, ...] = ast.Load) -> set[str]:
    """Return the variables that `nodes` read, or store. Attributes do not count."""
    parts = (part for node in nodes for part in ast.walk(node))
    return {each.id for each in parts if type(each) is ast.Name and isinstance(each.ctx, context)}


def access_chain(node: ast.AST) -> list[ast.AST]:
    """For `a.b[0].c()`, return that node, `a.b[0].c`, `a.b[0]`, `a.b` and `a`."""
    match node:
        case ast.Attribute(inner) | ast.Subscript(inner) | ast.Call(inner):
            return [node, *access_chain(inner)]
    return [node]


def targets_changed_by(node: ast.stmt) -> list[ast.expr]:
    """Return what a statement assigns to, or the function that it calls only for the effect."""
    match node:
        case ast.Expr(ast.Call(function)) if not changes_nothing(last_name(function)):
            return [function]
        case ast.Assign(targets) | ast.Delete(targets):
            return targets
        case ast.AugAssign(target) | ast.AnnAssign(target):
            return [target]
    return []


def changes_nothing(function: str) -> bool:
    """Whether a function's name suggests that it only reads, shows or closes."""
    return bool(_CHANGES_NOTHING.fullmatch(function))


def is_setter(method: str, first_argument: Any) -> bool:
    """Whether a call looks like set-up even if its result is used, by its name or its SQL."""
    is_query = type(first_argument) is str and _CHANGING_QUERY.match(first_argument)
    return bool(_SETTER.fullmatch(method) or is_query)


def last_name(node: ast.AST) -> str:
    """Return the last variable or attribute in an expression: "c" for `a.b[0].c()`."""
    return next(filter(None, map(code_analysis.last_name, access_chain(node))), "")


def _inside_magic(text: str) -> str:
    """Return the code of a cell. IPython turns the body of one such as %%time into a string."""
    match _parse(text).body:
        case [
            ast.Expr(ast.Call(ast.Attribute(_, "run_cell_magic"), [_, _, ast.Constant(str(body))]))
        ]:
            return body.lstrip("\n")
    return text


@functools.lru_cache(maxsize=64)  # one fix looks at the same few cells many times
def _parse(text: str) -> ast.Module:
    return source_index.parse(text)


def _statements_in(
    scope: SourceScope, node: ast.AST, around: tuple[ast.stmt, ...]
) -> Iterator[SourceStatement]:
    for part in ast.iter_child_nodes(node):
        if isinstance(part, ast.ExceptHandler | ast.match_case):
            yield from _statements_in(scope, part, around)
        elif isinstance(part, ast.stmt) and not isinstance(part, _DEFINITIONS):
            inner = list(_statements_in(scope, part, (*around, part)))
            if inner and (test := getattr(part, "test", None)):
                condition = ast.copy_location(ast.Assert(test), test)  # a statement that only reads
                yield SourceStatement(scope, condition, (*around, part))
            yield from inner or [SourceStatement(scope, part, around)]
