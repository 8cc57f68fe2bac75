"""Which globals a statement sets or changes, as far as its text shows."""

from __future__ import annotations

import ast
import copy
import re
from collections.abc import Callable
from typing import Any

from nbsafeloader.cells import statements

_CHANGING_METHOD = re.compile(
    "update|append|extend|insert|add|set|pop|remove|clear|sort|reverse|register|enable|load|fit"
)
_CONTROL = (ast.Import, ast.ImportFrom, ast.Raise, ast.Assert)


def assigned(statement: ast.stmt) -> set[str]:
    """The names that it may bind, other than by `def`, `class` or `import`."""
    parts = statements.parts_of(statement)
    counters = {
        id(n) for p in parts if isinstance(p, ast.comprehension) for n in ast.walk(p.target)
    }
    return {
        p.id
        for p in parts
        if _is_written(p, ast.Store) and isinstance(p, ast.Name) and id(p) not in counters
    }


def defined_or_deleted(statement: ast.stmt) -> set[str]:
    """The names that it may bind by `def`, `class` or `import`, or delete."""
    parts = statements.parts_of(statement)
    aliases = {(p.asname or p.name).partition(".")[0] for p in parts if isinstance(p, ast.alias)}
    deleted = {p.id for p in parts if isinstance(p, ast.Name) and _is_written(p, ast.Del)}
    return aliases | deleted | {p.name for p in parts if isinstance(p, statements.DEFINITIONS)}


def always_assigned(statement: ast.stmt) -> set[str]:
    """The names whose earlier values it replaces, whichever way it runs."""

    def by(block: list[ast.stmt]) -> set[str]:
        return {name for each in block for name in always_assigned(each)}

    match statement:
        case ast.Assign() | ast.AnnAssign(value=ast.expr()):
            return assigned(statement)
        case ast.If(body=body, orelse=otherwise):
            return by(body) & by(otherwise)
        case ast.Try(body=body, handlers=handlers, orelse=otherwise):
            return by(body + otherwise).intersection(*(by(each.body) for each in handlers))
        case ast.With(items=items, body=body):
            return by(body) | {getattr(each.optional_vars, "id", "") for each in items}
        case ast.For(target=target):
            return {
                getattr(each, "id", "") for each in ast.walk(target) if _is_written(each, ast.Store)
            }
    return set()


def stored_into(statement: ast.stmt) -> set[str]:
    """Such as `config` in `config.size = 2`."""
    parts = statements.parts_of(statement)
    targets = (
        p for p in parts if _is_written(p, ast.Store, ast.Del) and not isinstance(p, ast.Name)
    )
    return {*map(_root, targets)} - {""}


def changed_by_method(statement: ast.stmt) -> set[str]:
    """Such as `options` in `options.update(size=2)`, on a line of its own."""
    calls = (p.value for p in statements.parts_of(statement) if isinstance(p, ast.Expr))
    methods = (each.func for each in calls if isinstance(each, ast.Call))
    return {_root(m) for m in methods if _CHANGING_METHOD.match(getattr(m, "attr", ""))} - {""}


def targets(statement: ast.stmt) -> set[str]:
    return assigned(statement) | stored_into(statement) | changed_by_method(statement)


def pruned(statement: ast.stmt, is_wanted: Callable[[ast.stmt], bool]) -> ast.stmt:
    """An `if` with only the wanted lines of its branches. It is the same object if all are."""
    if not isinstance(statement, ast.If):
        return statement

    def kept(block: list[ast.stmt]) -> list[ast.stmt]:
        wanted = (s for s in block if isinstance(s, (ast.If, *_CONTROL)) or is_wanted(s))
        return [pruned(each, is_wanted) for each in wanted]

    body, otherwise = kept(statement.body), kept(statement.orelse)
    if (body, otherwise) == (statement.body, statement.orelse):
        return statement
    shorter = copy.copy(statement)
    shorter.body, shorter.orelse = body or [ast.Pass()], otherwise
    return shorter


def without_prints(statement: ast.stmt) -> ast.stmt:
    """It is the same object if it has none."""
    if not any(map(_is_a_print, statements.parts_of(statement))):
        return statement

    class Silencer(ast.NodeTransformer):
        def visit_Expr(self, node: ast.Expr) -> ast.stmt:
            return ast.Pass() if _is_a_print(node) else node

    silent: ast.stmt = Silencer().visit(copy.deepcopy(statement))
    return silent


def surely_stored(statement: ast.stmt) -> list[ast.expr]:
    """Such as `config.size`, where no condition stands around its assignment."""
    match statement:
        case ast.Assign(targets):
            each_one = (part for target in targets for part in getattr(target, "elts", [target]))
            return [part for part in each_one if isinstance(part, ast.Attribute | ast.Subscript)]
        case ast.For(target, _, body):
            return [
                part
                for line in (ast.Assign([target], target), *body)
                for part in surely_stored(line)
            ]
    return []


def placement(statement: ast.stmt) -> tuple[str, ast.expr | None] | None:
    """The name and the device in `name = x.to(device)`, `name.to(device)` or `device=device`."""
    call: Any = getattr(statement, "value", None)
    if not isinstance(call, ast.Call):
        return None
    method = getattr(call.func, "attr", None)
    name = statements.name_bound_by(statement) or getattr(
        getattr(call.func, "value", None), "id", ""
    )
    given = [each.value for each in call.keywords if each.arg in ("device", "map_location")]
    if method in ("to", "cpu", "cuda"):
        return name, next(iter(given + call.args if method == "to" else []), None)
    return (name, given[0]) if given and not isinstance(statement, ast.Expr) else None


def _is_a_print(node: ast.AST) -> bool:
    called = getattr(node.value, "func", None) if isinstance(node, ast.Expr) else None
    return getattr(called, "id", None) in ("print", "display")


def _is_written(node: ast.AST, *contexts: type) -> bool:
    return isinstance(getattr(node, "ctx", None), contexts)


def _root(node: Any) -> str:
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return getattr(node, "id", "")
