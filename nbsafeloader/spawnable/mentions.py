"""List what the syntax of one statement or function mentions: globals, dotted names, keys, loops.

This looks at no value and follows no call. uses.py does both, starting from these lists.
"""

from __future__ import annotations

import ast
import functools
import re
from dataclasses import dataclass, field
from typing import Any

from nbsafeloader.spawnable.contents import Route


@dataclass
class Mentions:
    names: set[str] = field(default_factory=set)  # the globals that it reads
    # Globals that it calls, or passes to a call, which may call them.
    called: set[str] = field(default_factory=set)
    dotted: set[str] = field(default_factory=set)  # as written, such as "np.random.rand"
    routes: set[tuple[str, Route]] = field(default_factory=set)  # which parts of globals it reads
    assigned: set[str] = field(default_factory=set)  # declared `global`
    stored_into: set[str] = field(default_factory=set)  # by a function, as in `config.size = 2`
    texts: set[str] = field(default_factory=set)  # string literals
    calls: set[str] = field(default_factory=set)  # the dotted names that it calls
    # By dotted name: its subscripts or first arguments, with None for those that are computed.
    keys: dict[str, set[str | None]] = field(default_factory=dict)
    local: set[str] = field(default_factory=set)  # the local variables that it reads
    imports: dict[str, str] = field(default_factory=dict)  # the dotted name of each alias
    saved: set[str] = field(default_factory=set)  # the globals in what it gives to torch.save
    opens_for_writing: bool = False
    loops: list[ast.AST] = field(default_factory=list)
    tries_an_import: bool = False


def when_run(statement: ast.AST) -> Mentions:
    """Return what running a statement mentions, without the bodies of functions it defines."""
    found = Mentions()
    _MentionFinder(found, None).visit(statement)
    return found


@functools.lru_cache(maxsize=1024)
def when_called(function: Any) -> Mentions:
    """Return what calling a function mentions, given the node of its `def` or assignment."""
    found = Mentions()
    _MentionFinder(found, function).visit(function)
    return found


class _MentionFinder(ast.NodeVisitor):
    def __init__(self, found: Mentions, called: ast.AST | None) -> None:
        self._found, self._called = found, called
        self._local: set[str] = set()
        self._assigned_values: dict[str, list[ast.expr]] = {}  # what each name has been assigned

    def generic_visit(self, node: ast.AST) -> None:
        found, outer = self._found, self._local
        match node:
            case ast.For() | ast.AsyncFor() | ast.While():
                found.loops.append(node)
            case ast.Try(body):
                imports = (isinstance(each, ast.Import | ast.ImportFrom) for each in body)
                found.tries_an_import |= any(imports)
            case ast.Global(names):
                found.assigned.update(names)
            case ast.Import(aliases):
                found.imports |= {a.asname: a.name for a in aliases if a.asname}
            case ast.ImportFrom(module, aliases):
                found.imports |= {a.asname or a.name: f"{module}.{a.name}" for a in aliases}
            case ast.Assign(targets, value):
                for name in (n.id for t in targets for n in ast.walk(t) if isinstance(n, ast.Name)):
                    self._assigned_values.setdefault(name, []).append(value)
            case ast.ClassDef(decorator_list=decorators):
                found.called.update(getattr(each, "id", "") for each in decorators)
            case _ if isinstance(node, ast.Lambda) or hasattr(node, "generators"):
                self._local = outer | _locals_of(node)
        super().generic_visit(node)
        self._local = outer

    def visit_FunctionDef(self, node: Any) -> None:
        self._found.called.update(getattr(each, "id", "") for each in node.decorator_list)
        # Evaluated at the `def`.
        signature = () if node is self._called else (node.args, node.returns)
        for part in filter(None, (*node.decorator_list, *signature)):
            self.visit(part)
        outer, self._local = self._local, self._local | _locals_of(node)
        for part in node.body if self._called else ():
            self.visit(part)
        self._local = outer

    visit_AsyncFunctionDef = visit_FunctionDef

    def visit_Constant(self, node: ast.Constant) -> None:
        if type(node.value) is str:
            self._found.texts.add(node.value)

    def visit_Expr(self, node: ast.Expr) -> None:
        """`os.environ.setdefault(...)` on a line of its own only sets, so is no read."""
        only_sets = isinstance(node.value, ast.Call) and "environ." in _dotted(node.value.func)
        for part in node.value.args if only_sets else [node.value]:  # type: ignore[attr-defined]
            self.visit(part)

    def visit_Compare(self, node: ast.Compare) -> None:
        """`"RANK" in os.environ` depends on the environment, but gets no variable's value."""
        if _dotted(node.comparators[0]).endswith("environ"):
            self._found.dotted.add("os.environ")
            self.visit(node.left)
        else:
            self.generic_visit(node)

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        self._add_chain(node.target)
        self.visit(node.value)

    def visit_Call(self, node: ast.Call) -> None:
        given = [*node.args, *(each.value for each in node.keywords)]
        for part in (node.func, *given):
            if isinstance(part, ast.Name) and part.id not in self._local:
                self._found.called.add(part.id)
                self._found.routes.add((part.id, ()))
        self._found.calls.add(called := _dotted(node.func))
        if called == "torch.save" and given:
            self._add_saved(given[0])
        elif called.rpartition(".")[2] == "open":
            texts = (str(each.value) for each in given if isinstance(each, ast.Constant))
            self._found.opens_for_writing |= any(re.fullmatch(r"[wax][bt+]*", t) for t in texts)
        if isinstance(node.func, ast.Name | ast.Attribute):
            self._add_chain(node.func, key=given[0] if given else None)
        else:
            self.visit(node.func)
        for part in given:
            self.visit(part)

    def visit_Name(self, node: Any) -> None:
        if isinstance(node.ctx, ast.Load):
            self._add_chain(node)
        elif not isinstance(node, ast.Name):
            if self._called:
                self._found.stored_into |= when_run(node.value).names - self._local
            if isinstance(node, ast.Subscript):
                self.visit(node.slice)

    visit_Attribute = visit_Subscript = visit_Name

    def _add_saved(self, saved: ast.expr) -> None:
        """Record the globals that are saved whole, unlike `model` in `model.state_dict()`.

        A local variable stands for what it was assigned.
        """
        found = when_run(saved)
        whole = found.names - {name for name, route in found.routes if route}
        self._found.saved |= whole - self._local
        for name in whole & self._local:
            for source in self._assigned_values.pop(name, ()):
                self._add_saved(source)

    def _add_chain(self, node: Any, key: Any = None) -> None:
        """Record a chain such as `a.b["c"]`. If it is called, `key` is the first argument."""
        route: list[str] = []
        is_dotted_end = True
        while isinstance(node, ast.Name | ast.Attribute | ast.Subscript):
            if isinstance(node, ast.Subscript):
                self.visit(key := node.slice)
                route = [f"[{key.value!r}]", *route] if isinstance(key, ast.Constant) else []
            elif is_dotted_end:
                self._found.dotted.add(dotted := _dotted(node))
                text = getattr(key, "value", None)
                self._found.keys.setdefault(dotted, set()).add(text if type(text) is str else None)
            if isinstance(node, ast.Name):
                if node.id in self._local:
                    self._found.local.add(node.id)
                else:
                    self._found.names.add(node.id)
                    if route or key:
                        self._found.routes.add((node.id, tuple(route)))
                return
            if isinstance(node, ast.Attribute):
                route.insert(0, f".{node.attr}")
            node, is_dotted_end = node.value, isinstance(node, ast.Subscript)
        self.visit(node)


def _dotted(node: ast.AST) -> str:
    """Return "a.b" for `a.b`, and ".b" if what comes before the dot is not a name."""
    if isinstance(node, ast.Attribute):
        return f"{_dotted(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def _locals_of(scope: ast.AST) -> set[str]:
    """Return the local names of a scope, with those of the scopes inside it."""
    parts = list(ast.walk(scope))
    stored = {p.id for p in parts if isinstance(p, ast.Name) and isinstance(p.ctx, ast.Store)}
    declared = {name for p in parts if isinstance(p, ast.Global) for name in p.names}
    return (stored | {p.arg for p in parts if isinstance(p, ast.arg)}) - declared
