"""Wrap an object's assignment in `per_worker`, where that plainly gives each worker the same."""

from __future__ import annotations

import ast
import builtins
import sys
from dataclasses import replace
from pathlib import PurePath
from types import ModuleType

from nbsafeloader.objects import origins, paths
from nbsafeloader.shipping.advice import lines
from nbsafeloader.shipping.advice.lines import Scope, chain_of, names_in
from nbsafeloader.shipping.advice.usage import Usage, Use

# What these methods do to the object is no part of its set-up.
_RUN_LATER = (*lines.RUN_BY_WORKERS, "__len__", "__del__")
_PURE_CALLS = ("str", "int", "open", "Path", "pathlib.Path", "os.fspath", "os.path.join")
_LITERALS = (ast.Constant, ast.JoinedStr, ast.FormattedValue, ast.Tuple, ast.List, ast.Dict)
_OPERATIONS = (ast.BinOp, ast.UnaryOp, ast.operator, ast.unaryop, ast.expr_context)


def per_worker_edit(usage: Usage) -> str | None:
    """None unless one call makes the object, and nothing touches it before a loader does."""
    stores = [use for use in usage.uses if use.is_store]
    if len(stores) != 1 or not (store := stores[0]).is_unconditional:
        return None
    scope = replace(store.scope, owner=usage.owner) if store.class_name else store.scope
    others = [use for use in usage.uses if use is not store]
    if any(use.function_name not in _RUN_LATER or use.scope.node is scope.node for use in others):
        return None
    if scope.value_of(store.node) is not usage.subject or _uses_its_owner(scope, store):
        return None
    match store.statement:
        case ast.Assign([target], ast.Call() as call) | ast.AnnAssign(
            target, _, ast.Call() as call
        ):
            is_made = _is_librarys(scope, call.func) and _has_plain_arguments(scope, call)
            if target is store.node and is_made:
                return _instruction(scope, store.statement, call)
    return None


def _uses_its_owner(scope: Scope, store: Use) -> bool:
    """As `self[0]`, `self.tune()` or `tune(self)` does. From there on, that may use the object."""
    later = scope.node.body[scope.node.body.index(store.statement) :]
    nodes = [node for statement in later for node in ast.walk(statement)]
    called = [node.func for node in nodes if type(node) is ast.Call]
    harmless = [node.value for node in nodes if type(node) is ast.Attribute and node not in called]
    owners = (node for node in nodes if getattr(node, "id", "") in (*scope.parameters[:1], "super"))
    return any(node not in harmless for node in owners)


def _is_librarys(scope: Scope, node: ast.AST) -> bool:
    """Such as `cv2.VideoCapture`. A function of the user's may read what changes later."""
    *steps, root = chain_of(node)
    value = scope.value_of(root)
    if any(type(step) is not ast.Attribute for step in steps):
        return False
    if issubclass(type(value), ModuleType):
        return not origins.is_user_namespace(origins.namespace_of(value))
    is_definition = paths.is_code(value) or type(value) is type(len)
    return is_definition and not origins.is_user_module(value.__module__)


def _has_plain_arguments(scope: Scope, call: ast.Call) -> bool:
    """Whether they will mean the same when a worker makes the call."""
    given = [*call.args, *(each.value if each.arg else each for each in call.keywords)]
    return all(_is_plain(scope, each) for each in given)


def _is_plain(scope: Scope, node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        name = ast.unparse(node.func)
        is_builtin = name in vars(builtins) and name not in {*scope.locals, *scope.namespace}
        is_pure = name in _PURE_CALLS and (is_builtin or _is_librarys(scope, node.func))
        return is_pure and _has_plain_arguments(scope, node)
    if isinstance(node, ast.Name) and node.id in scope.locals:
        changed = (each for line in scope.lines for each in lines.changed_by(line.node))
        return node.id not in names_in(part for each in changed for part in chain_of(each)[1:])
    if isinstance(node, ast.Name | ast.Attribute):
        return _is_librarys(scope, node) or _is_constant(scope, node)
    is_simple = isinstance(node, _LITERALS + _OPERATIONS)
    return is_simple and all(_is_plain(scope, part) for part in ast.iter_child_nodes(node))


def _is_constant(scope: Scope, node: ast.AST) -> bool:
    kind = type(scope.value_of(node))
    return isinstance(node, ast.Name) and (kind in paths.ATOMS or issubclass(kind, PurePath))


def _instruction(scope: Scope, statement: ast.stmt, call: ast.Call) -> str | None:
    """The statement's whole lines, with their indentation and comments."""
    rows = lines.rows_of(scope.text)
    if not scope.document.shows(
        statement.lineno, rows[statement.lineno - 1 : statement.end_lineno]
    ):
        return None
    before = b"".join(rows[statement.lineno - 1 : call.lineno - 1])
    before += rows[call.lineno - 1][: call.col_offset]
    after = b"".join(rows[(call.end_lineno or 0) - 1 : statement.end_lineno])[call.end_col_offset :]
    assigned = names_in([scope.node], (ast.Store, ast.Del))
    named = (each for each in ast.walk(call) if type(each) is ast.Name)
    may_change = (each.id for each in named if each.id in assigned or _is_constant(scope, each))
    defaults = ", ".join(f"{name}={name}" for name in dict.fromkeys(may_change))
    factory = f"{f'lambda {defaults}'.rstrip()}: {ast.get_source_segment(scope.text, call)}"
    code = f"{before.decode()}nbsafeloader.per_worker({factory}){after.decode().rstrip()}"
    heading = f"In {scope.document.place(statement.lineno, statement.end_lineno)}, write:"
    if scope.namespace.get("nbsafeloader") is sys.modules["nbsafeloader"]:
        return f"{heading}\n{code}"
    if (indent := before[: statement.col_offset].decode()).strip():  # as in a one-line `def`
        return f"Run `import nbsafeloader` first. {heading}\n{code}"
    return f"{heading}\n{indent}import nbsafeloader\n{code}"
