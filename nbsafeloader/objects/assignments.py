"""What a function assigns and tests, by its source."""

from __future__ import annotations

import ast
import functools
import inspect
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

ARGUMENT, COMPUTED = object(), object()


@dataclass
class Summary:
    """What the source of one function does with names, be they globals, attributes or tables."""

    assigned: dict[str, list[Any]] = field(default_factory=dict)  # constants, or the two marks
    given: set[str] = field(default_factory=set)  # assigned an argument as it stands
    tested: set[str] = field(default_factory=set)
    refused: set[str] = field(default_factory=set)  # tested before a raise, or in an assert
    touched: set[str] = field(default_factory=set)  # other than by being emptied
    commands: list[list[str]] = field(default_factory=list)  # dotted calls made for their effect
    reaches_out: bool = False  # by a call, an import, or a write into another object


@functools.lru_cache(maxsize=1024)
def summary(code: CodeType) -> Summary:
    return summarise(parse(code), code)


def summarise(tree: ast.AST, within: CodeType | None = None) -> Summary:
    found, resets = Summary(), set[ast.AST]()
    named = within.co_varnames[: within.co_argcount + within.co_kwonlyargcount] if within else ()
    arguments = {*named} - {"self", "cls"}
    for node in ast.walk(tree):
        found.reaches_out |= _reaches_out(node)
        match node:
            case ast.If(test=test, body=[*_, ast.Raise()]) | ast.Assert(test=test):
                found.refused.update(names_in(test))
            case ast.If(test=test) | ast.While(test=test) | ast.IfExp(test=test):
                texts = (each.value for each in ast.walk(test) if type(each) is ast.Constant)
                found.tested.update(names_in(test), map(str, texts))  # as hasattr is given
            case ast.Expr(ast.Call(func=ast.Attribute(emptied, "clear" | "cache_clear"))):
                resets.add(emptied)
            case ast.Expr(ast.Call(func=callee)):
                found.commands.append(ast.unparse(callee).split("."))
            case ast.Assign(value=value) | ast.AnnAssign(value=value) | ast.AugAssign(value=value):
                for target, given in pairs_in(node, value):
                    kind = ARGUMENT if arguments.intersection(names_in(given)) else COMPUTED
                    is_constant = type(given) is ast.Constant and type(node) is not ast.AugAssign
                    is_an_item = type(target) is ast.Subscript
                    name = last_name(target.value if is_an_item else target)
                    kind = given.value if is_constant and not is_an_item else kind
                    found.assigned.setdefault(name, []).append(kind)
                    found.given.update([name] * (getattr(given, "id", None) in arguments))
                    resets.update([target] * (kind is None))
            case ast.Name(id=name) | ast.Attribute(attr=name) if node not in resets:
                found.touched.add(name)
    return found


def _reaches_out(node: ast.AST) -> bool:
    if isinstance(node, ast.Attribute | ast.Subscript):
        return type(node.ctx) is not ast.Load and last_name(node.value) not in ("self", "cls")
    return isinstance(node, ast.Call | ast.Import | ast.ImportFrom)


@functools.lru_cache(maxsize=256)
def parse(code: CodeType) -> ast.AST:
    try:
        source = inspect.getsource(code)
    except (OSError, SyntaxError):
        return ast.Pass()
    return tree_of(f"if 1:\n{source}" if source[0].isspace() else source)


def tree_of(source: str) -> ast.Module:
    """Empty for a cell that failed, or a file that has been edited since it ran."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # it was warned of when it was compiled
        try:
            return ast.parse(source)
        except (SyntaxError, ValueError):
            return ast.Module([], [])


def pairs_in(statement: Any, value: Any) -> Iterator[tuple[Any, Any]]:
    """Each target with the expression that it gets."""
    for target in getattr(statement, "targets", None) or [statement.target]:
        targets = getattr(target, "elts", [target])
        is_pairwise = hasattr(target, "elts") and len(getattr(value, "elts", ())) == len(targets)
        yield from zip(targets, value.elts if is_pairwise else [value] * len(targets), strict=True)


def names_in(expression: ast.AST | None) -> set[str]:
    return {last_name(node) for node in ast.walk(expression or ast.Pass())} - {""}


def last_name(node: Any) -> str:
    return node.id if type(node) is ast.Name else node.attr if type(node) is ast.Attribute else ""
