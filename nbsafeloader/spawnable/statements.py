"""Parse a cell, and tell from a statement's syntax alone what it defines, reads and writes."""

from __future__ import annotations

import ast
import copy
import functools
import inspect
import re
import typing
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any

from nbsafeloader.base.objects import code_analysis, origins, source_index

DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_SCOPES = (*DEFINITIONS, ast.Lambda)
_PARTS = (ast.Attribute, ast.Subscript)
_TYPING_CLASSES = (typing.TypeVar, typing.ParamSpec, typing.NewType)
_CHANGING_METHOD = re.compile(
    "update|append|extend|insert|add|set|pop|remove|clear|sort|reverse|register|enable|load|fit"
)
_NEVER_PRUNED = (ast.Import, ast.ImportFrom, ast.Raise, ast.Assert)


@dataclass(frozen=True, eq=False)
class NamedStatement:
    """A `def`, a `class` or an assignment to one name, outside any function."""

    name: str
    node: ast.stmt
    lines: tuple[str, ...]  # of the whole cell

    @property
    def is_definition(self) -> bool:
        return isinstance(self.node, DEFINITIONS)

    @property
    def span(self) -> range:
        """The statement's line numbers, with those of its decorators."""
        starts = [part.lineno for part in (self.node, *getattr(self.node, "decorator_list", ()))]
        return range(min(starts), (self.node.end_lineno or self.node.lineno) + 1)

    @functools.cached_property
    def text(self) -> str:
        """The source with its comments, less the indentation of an `if` or `try` around it."""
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
    def reads_when_run(self) -> tuple[str, ...]:
        """The names that running the statement reads: bases, decorators, defaults, class body."""
        return tuple(dict.fromkeys(_names_read_when_run(self.node, set())))

    @functools.cached_property
    def reads_when_called(self) -> tuple[str, ...]:
        """The globals that its functions use when called, and names in quoted annotations."""
        functions = map(code_analysis.names_used_by, _functions_in(self._code))
        found = [name for used in functions for name in used.globals]
        for part in ast.walk(self.node):
            if annotation := getattr(part, "annotation", None) or getattr(part, "returns", None):
                quoted = (c.value for c in ast.walk(annotation) if isinstance(c, ast.Constant))
                found += re.findall(r"(?<![\w.])\w+", " ".join(map(str, quoted)))
        return tuple(dict.fromkeys(found))

    @property
    def uses(self) -> code_analysis.UsedNames:
        return code_analysis.names_used_by(self._code)

    @functools.cached_property
    def _code(self) -> CodeType:
        flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        code: CodeType = compile(ast.Module([self.node], []), "<cell>", "exec", flags, True)
        return code


class ParsedCell:
    """The statements, imports and assignments of a cell, outside its functions and classes.

    IPython must have translated its magics. A cell with a syntax error is empty.
    """

    def __init__(self, source: str = "") -> None:
        source = source.replace("\r\n", "\n").replace("\r", "\n")
        tree = source_index.parse(source)
        self.body, self.lines = tree.body, tuple(source.split("\n"))
        self.statements: list[NamedStatement] = []
        self.imports: list[tuple[str, str, str]] = []  # by `from`: module, name, bound as
        self.dotted_imports: list[str] = []  # such as "xml.dom" for `import xml.dom`
        self.stores: list[tuple[int, str]] = []  # the line of each assignment, and "name" or "a.b"
        self.deletions: set[str] = set()
        for node in outside_functions(tree):
            match node:
                case ast.ImportFrom(str(module), names, 0):
                    self.imports += ((module, n.name, n.asname or n.name) for n in names)
                case ast.Import(names):
                    self.dotted_imports += (n.name for n in names if "." in n.name and not n.asname)
                case ast.Name(ctx=ast.Store()) | ast.Attribute(ctx=ast.Store()):
                    self.stores.append((node.lineno, ast.unparse(node)))
                case ast.Name(deleted, ast.Del()):
                    self.deletions.add(deleted)
                case ast.stmt() if name := name_bound_by(node):
                    self.statements.append(NamedStatement(name, node, self.lines))
                    if isinstance(node, DEFINITIONS):
                        self.stores.append((node.lineno, name))
        # The names that are assigned outside any condition or loop.
        plain = (n for n in tree.body if isinstance(n, ast.Assign | ast.AnnAssign) and n.value)
        self.rebindings = _names_among((p for n in plain for p in outside_functions(n)), ast.Store)

    def text_of(self, node: ast.stmt) -> str:
        """Return a statement's source, as it was typed if it is one of this cell's."""
        as_typed = self._by_dump.get(ast.dump(node))
        return NamedStatement("", as_typed, self.lines).text if as_typed else ast.unparse(node)

    @functools.cached_property
    def _by_dump(self) -> dict[str, ast.stmt]:
        return {ast.dump(each): each for each in self.body}


@functools.lru_cache(maxsize=16)
def parse_cell(source: str) -> ParsedCell:
    return ParsedCell(source)


def name_bound_by(node: ast.stmt) -> str | None:
    """Return the name that a `def`, a `class` or an assignment to one name binds."""
    if isinstance(node, DEFINITIONS):
        return node.name
    if isinstance(node, ast.Assign) and len(node.targets) == 1:
        return getattr(node.targets[0], "id", None)
    if isinstance(node, ast.AnnAssign) and node.value:
        return getattr(node.target, "id", None)
    return None


def is_definition_by_syntax(node: ast.AST) -> bool:
    """Return whether this is a `def`, a `class` or `name = lambda ...`."""
    is_a_lambda = isinstance(getattr(node, "value", None), ast.Lambda)
    return isinstance(node, DEFINITIONS) or (is_a_lambda and may_define(node))


def may_define(node: Any) -> bool:
    """Return whether a statement may make a class, function or type under its own name.

    That includes a call that is given the name, as in Pair = namedtuple("Pair", ...) or
    TypeVar("T").
    """
    name = name_bound_by(node)
    match getattr(node, "value", None):
        case ast.Call(args=[ast.Constant(first), *_]):
            return bool(name) and first == name
        case ast.Lambda():
            return bool(name)
    return isinstance(node, DEFINITIONS)


def defines(node: ast.stmt, value: Any) -> bool:
    """Return whether `value` is a class or function that this statement may have made."""
    name, kind = name_bound_by(node), type(value)
    if isinstance(node, DEFINITIONS) and node.decorator_list:
        return True
    if isinstance(node, ast.ClassDef):
        is_class = issubclass(kind, type)
        return is_class and value.__name__ == name and origins.is_user_module(value.__module__)
    if is_definition_by_syntax(node):
        own_name = name if isinstance(node, DEFINITIONS) else "<lambda>"
        return kind is FunctionType and value.__code__.co_name == own_name
    return may_define(node) and issubclass(kind, (type, *_TYPING_CLASSES))


@functools.lru_cache(maxsize=16)
def module_level_nodes(statement: ast.stmt) -> list[Any]:
    """Return the statement, and every node in it that is outside functions and classes."""
    return [statement, *(() if isinstance(statement, _SCOPES) else outside_functions(statement))]


def outside_functions(node: ast.AST) -> Iterator[ast.AST]:
    """Yield the nodes under `node`, without entering functions, lambdas or classes."""
    for part in ast.iter_child_nodes(node):
        yield part
        if not isinstance(part, _SCOPES):
            yield from outside_functions(part)


def assigned_names(statement: ast.stmt) -> set[str]:
    """Return the names that a statement may bind, other than by `def`, `class` or `import`."""
    parts = module_level_nodes(statement)
    loop_targets = (p.target for p in parts if isinstance(p, ast.comprehension))
    local = {node for target in loop_targets for node in ast.walk(target)}
    return _names_among({*parts} - local, ast.Store)


def defined_or_deleted_names(statement: ast.stmt) -> set[str]:
    """Return the names that a statement may bind by `def`, `class` or `import`, or delete."""
    parts = module_level_nodes(statement)
    aliases = {(p.asname or p.name).partition(".")[0] for p in parts if isinstance(p, ast.alias)}
    defined = {p.name for p in parts if isinstance(p, DEFINITIONS)}
    return aliases | defined | _names_among(parts, ast.Del)


def always_assigned_names(statement: ast.stmt) -> set[str]:
    """Return the names that a statement rebinds, whichever of its branches runs."""

    def assigned_by(block: list[ast.stmt]) -> set[str]:
        return {name for each in block for name in always_assigned_names(each)}

    match statement:
        case ast.Assign() | ast.AnnAssign(value=ast.expr()):
            return assigned_names(statement)
        case ast.If(body=body, orelse=otherwise):
            return assigned_by(body) & assigned_by(otherwise)
        case ast.Try(body=body, handlers=handlers, orelse=otherwise):
            return assigned_by(body + otherwise).intersection(
                *(assigned_by(each.body) for each in handlers)
            )
        case ast.With(items=items, body=body):
            return assigned_by(body) | {getattr(each.optional_vars, "id", "") for each in items}
        case ast.For(target=target):
            return _names_among(ast.walk(target), ast.Store)
    return set()


def names_stored_into(statement: ast.stmt) -> set[str]:
    """Return the names whose parts a statement sets or deletes: `config` in `config.x = 2`."""
    parts = (p for p in module_level_nodes(statement) if isinstance(p, _PARTS))
    return {_root_name(p) for p in parts if not isinstance(p.ctx, ast.Load)} - {""}


def names_changed_by_method(statement: ast.stmt) -> set[str]:
    """Return names such as `options` in `options.update(size=2)`, on a line of its own."""
    calls = (p.value for p in module_level_nodes(statement) if isinstance(p, ast.Expr))
    methods = (each.func for each in calls if isinstance(each, ast.Call))
    return {_root_name(m) for m in methods if _CHANGING_METHOD.match(getattr(m, "attr", ""))} - {""}


def written_names(statement: ast.stmt) -> set[str]:
    """Return the names that a statement may assign, or whose values it may change."""
    changed = names_stored_into(statement) | names_changed_by_method(statement)
    return assigned_names(statement) | changed


def prune_branches(statement: ast.stmt, is_wanted: Callable[[ast.stmt], bool]) -> ast.stmt:
    """Return an `if` with only the wanted lines of its branches, or itself if all are.

    Imports, `raise` and `assert` always stay. Any other statement is returned as it is.
    """
    if not isinstance(statement, ast.If):
        return statement

    def kept(block: list[ast.stmt]) -> list[ast.stmt]:
        wanted = (s for s in block if isinstance(s, (ast.If, *_NEVER_PRUNED)) or is_wanted(s))
        return [prune_branches(each, is_wanted) for each in wanted]

    body, otherwise = kept(statement.body), kept(statement.orelse)
    if (body, otherwise) == (statement.body, statement.orelse):
        return statement
    shorter = copy.copy(statement)
    shorter.body, shorter.orelse = body or [ast.Pass()], otherwise
    return shorter


def without_prints(statement: ast.stmt) -> ast.stmt:
    """Return a statement without its print() and display() lines, or itself if it has none."""
    if not any(map(_is_a_print, module_level_nodes(statement))):
        return statement

    class Silencer(ast.NodeTransformer):
        def visit_Expr(self, node: ast.Expr) -> ast.stmt:
            return ast.Pass() if _is_a_print(node) else node

    silent: ast.stmt = Silencer().visit(copy.deepcopy(statement))
    return silent


def unconditional_stores(statement: ast.stmt) -> list[ast.expr]:
    """Return targets such as `config.size`, which a statement assigns outside any condition."""
    match statement:
        case ast.Assign(targets):
            each_one = (part for target in targets for part in getattr(target, "elts", [target]))
            return [part for part in each_one if isinstance(part, _PARTS)]
        case ast.For(target, _, body):
            lines = ast.Assign([target], target), *body
            return [part for line in lines for part in unconditional_stores(line)]
    return []


def device_placement(statement: ast.stmt) -> tuple[str, ast.expr | None] | None:
    """Return the name and the device in `name = x.to(device)`, `name.to(device)` or the like.

    A `device=` or `map_location=` argument counts too. For `.cpu()` and `.cuda()` the device is
    None.
    """
    call: Any = getattr(statement, "value", None)
    if not isinstance(call, ast.Call):
        return None
    method = getattr(call.func, "attr", None)
    name = name_bound_by(statement) or getattr(getattr(call.func, "value", None), "id", "")
    given = [each.value for each in call.keywords if each.arg in ("device", "map_location")]
    if method in ("to", "cpu", "cuda"):
        return name, next(iter(given + call.args if method == "to" else []), None)
    return (name, given[0]) if given and not isinstance(statement, ast.Expr) else None


def _names_read_when_run(node: ast.AST, local: set[str]) -> Iterator[str]:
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
            yield from _names_read_when_run(part, local)
    if isinstance(node, ast.ClassDef):
        members: set[str] = set()
        for statement in node.body:
            yield from _names_read_when_run(statement, members)
            members.add(name_bound_by(statement) or "")


def _functions_in(code: CodeType) -> Iterator[CodeType]:
    """Yield the outermost functions in compiled code, looking inside class bodies."""
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            is_function = constant.co_flags & inspect.CO_OPTIMIZED
            yield from [constant] if is_function else _functions_in(constant)


def _is_a_print(node: ast.AST) -> bool:
    called = getattr(node.value, "func", None) if isinstance(node, ast.Expr) else None
    return getattr(called, "id", None) in ("print", "display")


def _names_among(nodes: Iterable[ast.AST], context: type) -> set[str]:
    return {each.id for each in nodes if isinstance(each, ast.Name) and type(each.ctx) is context}


def _root_name(node: Any) -> str:
    """Return `a` for `a.b["c"]`, or "" if the chain does not begin with a name."""
    while isinstance(node, _PARTS):
        node = node.value
    return getattr(node, "id", "")
