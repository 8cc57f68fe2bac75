"""The functions, aggregates and collations of a sqlite connection.

It lists their names only. The calls that made them are looked up in the user's source.
"""

from __future__ import annotations

import ast
import collections
import contextlib
from collections.abc import Iterator
from typing import Any

from nbsafeloader.objects import assignments
from nbsafeloader.shipping.code import source_text

_METHODS = ("create_function", "create_aggregate", "create_window_function", "create_collation")
_WITHOUT_EFFECT = (ast.Constant, ast.UnaryOp, ast.Name, ast.Attribute, ast.Lambda)

Registration = tuple[str, tuple[Any, ...], dict[str, Any]]  # a method, with its arguments


def registered_on(connection: Any) -> list[Registration]:
    """One that is left out makes a query fail by its name."""
    import sqlite3

    with contextlib.closing(sqlite3.connect(":memory:")) as bare:
        names = _names_in(connection) - _names_in(bare)
    versions = collections.defaultdict[str, dict[str, Any]](dict)
    for namespace, lines in source_text.of_all() if names else ():
        for name, method, arguments in _calls_in("".join(lines)):
            versions[name][arguments] = method, arguments, namespace
    found = []
    for name in sorted(names):
        with contextlib.suppress(ValueError, NameError, AttributeError):  # not one, or it has gone
            ((method, arguments, namespace),) = versions[name].values()
            found.append((method, *eval(f"(lambda *a, **k: (a, k))({arguments})", namespace)))
    return found


def _names_in(connection: Any) -> set[str]:
    functions = (row[0] for row in connection.execute("pragma function_list") if not row[1])
    collations = (row[1] for row in connection.execute("pragma collation_list"))
    return {name.lower() for name in (*functions, *collations)}


def _calls_in(source: str) -> Iterator[tuple[str, str, str]]:
    """Those whose arguments mean the same outside the function that makes the call."""
    tree = assignments.tree_of(source if "create_" in source else "")
    functions = [each for each in ast.walk(tree) if type(each) is ast.FunctionDef]
    for node in ast.walk(tree):
        match node:
            case ast.Call(ast.Attribute(_, method), [ast.Constant(str(name)), *_]) if (
                method in _METHODS
            ):
                given = [*node.args, *(each.value for each in node.keywords)]
                local = {n for f in functions if node in ast.walk(f) for n in _locals_of(f)}
                if all(type(e) in _WITHOUT_EFFECT and not local & _free_in(e) for e in given):
                    arguments = ", ".join(map(ast.unparse, [*node.args, *node.keywords]))
                    yield name.lower(), method, arguments


def _locals_of(function: ast.FunctionDef) -> Iterator[str]:
    for node in ast.walk(function):
        match node:
            case ast.Name(name, ast.Store()) | ast.arg(name):
                yield name
            case ast.FunctionDef(name) | ast.ClassDef(name):
                yield name


def _free_in(expression: ast.expr) -> set[str]:
    nodes = [*ast.walk(expression)]
    return {e.id for e in nodes if type(e) is ast.Name} - {
        e.arg for e in nodes if type(e) is ast.arg
    }
