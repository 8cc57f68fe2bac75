"""Static analysis of functions: the names that they use, and what they assign and test.

`names_used_by` reads bytecode, and tells the pickler which globals a function needs. The rest reads
source, mainly to find *initialisation flags*, as in `if not ready: set_up(); ready = True`. A child
must get such a flag together with its effects, or not at all.
"""

from __future__ import annotations

import ast
import ctypes
import dis
import functools
import itertools
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from types import BuiltinFunctionType, CodeType, FunctionType
from typing import Any

from nbsafeloader.base.objects import origins, source_index

_GLOBAL_OPERATIONS = {
    "LOAD_GLOBAL",
    "STORE_GLOBAL",
    "DELETE_GLOBAL",
    "LOAD_NAME",
    "LOAD_FROM_DICT_OR_GLOBALS",
}
_DYNAMIC_LOOKUPS = {"globals", "eval", "exec", "__main__"}
_UNPICKLERS = {"load", "loads", "read_pickle", "load_from_checkpoint"}
_EVALUATORS = ("eval", "evaluate")  # pandas' and numexpr's, which read their caller's globals

# In `SourceSummary.assigned`: a value that depends on an argument, and any other non-constant.
ARGUMENT, COMPUTED = object(), object()

# The standard modules whose calls change lasting state in C. Whatever else the standard library
# and NumPy do in C either reaches children, or does not last.
_STATEFUL_MODULES = ("signal", "faulthandler")
_LIST_ADDERS = ("append", "extend", "insert")


@dataclass(frozen=True)
class UsedNames:
    """The names in a code object's bytecode, and in the functions and classes nested in it."""

    globals: tuple[str, ...]  # that it reads, assigns or deletes
    mentioned: frozenset[str]  # every global, attribute and imported name
    imports: tuple[tuple[int, str], ...]  # the number of leading dots, and the dotted name
    assigns_globals: bool  # itself, not counting nested code
    evaluated: tuple[str, ...]  # the words in strings like that of pd.eval("x > LIMIT")

    @property
    def looks_up_by_name(self) -> bool:
        """Whether the code may reach globals that it does not name, as by `globals()` or `eval`."""
        return (
            not _DYNAMIC_LOOKUPS.isdisjoint(self.globals)
            or (0, "__main__") in self.imports
            or {"sys", "modules"} <= self.mentioned
        )

    @property
    def may_query(self) -> bool:
        """Whether the code may call pandas' `query` or `eval`, whose strings can name globals."""
        return not self.mentioned.isdisjoint(("query", "eval"))

    @property
    def may_unpickle(self) -> bool:
        """Whether the code may load a pickle, which could name any of the user's definitions."""
        return not _UNPICKLERS.isdisjoint(self.mentioned)


@functools.lru_cache(maxsize=8192)
def names_used_by(code: CodeType) -> UsedNames:
    found: dict[str, None] = {}
    mentioned, imports, evaluated = set(code.co_names), [], list[str]()
    instructions = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for index, step in enumerate(instructions):
        if step.opname in _GLOBAL_OPERATIONS:
            found[step.argval] = None
        elif step.opname == "IMPORT_NAME":
            level, members = (earlier.argval for earlier in instructions[index - 2 : index])
            imports.append((level, step.argval))
            if isinstance(members, tuple):
                imports += [(level, f"{step.argval}.{name}".lstrip(".")) for name in members]
    loads = (step for step in instructions if step.opname != "PUSH_NULL")
    for called, first in itertools.pairwise(loads):
        if first.opname == "LOAD_CONST" != called.opname and called.argval in _EVALUATORS:
            evaluated += re.findall(r"\w+", first.argval) if type(first.argval) is str else ()
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            inner = names_used_by(constant)
            found.update(dict.fromkeys(inner.globals))
            mentioned |= inner.mentioned
            imports += inner.imports
            evaluated += inner.evaluated
    assigns = any(step.opname == "STORE_GLOBAL" for step in instructions)
    return UsedNames(tuple(found), frozenset(mentioned), tuple(imports), assigns, tuple(evaluated))


@dataclass
class SourceSummary:
    """What a piece of source does with names.

    Globals and attributes are not told apart: `x`, `self.x` and `x[key]` all count as `x`.
    """

    # What each name is assigned: a constant, ARGUMENT or COMPUTED for each assignment.
    assigned: dict[str, list[Any]] = field(default_factory=dict)
    set_to_argument: set[str] = field(default_factory=set)  # names assigned an argument unchanged
    tested: set[str] = field(default_factory=set)  # names in conditions, except as below
    asserted: set[str] = field(default_factory=set)  # names in an assert, or in an `if` that raises
    touched: set[str] = field(default_factory=set)  # names used, except to clear them or set None
    # Calls whose result is dropped, each as its dotted name split into parts.
    discarded_calls: list[list[str]] = field(default_factory=list)
    has_outside_effects: bool = False  # whether it calls, imports, or writes into another object

    @property
    def flags(self) -> set[str]:
        """The names that are tested and assigned, but not from an argument."""
        return {name for name in self.tested if ARGUMENT not in self.assigned.get(name, [ARGUMENT])}


@functools.lru_cache(maxsize=1024)
def summarise_function(code: CodeType) -> SourceSummary:
    return _summarise_tree(source_index.parse_function(code), code)


def _summarise_tree(tree: ast.AST, within: CodeType | None = None) -> SourceSummary:
    """Summarise a syntax tree. `within` is the function around it, whose arguments count."""
    found, resets = SourceSummary(), set[ast.AST]()
    named = within.co_varnames[: within.co_argcount + within.co_kwonlyargcount] if within else ()
    arguments = {*named} - {"self", "cls"}
    for node in ast.walk(tree):
        found.has_outside_effects |= _has_outside_effects(node)
        match node:
            case ast.If(test=test, body=[*_, ast.Raise()]) | ast.Assert(test=test):
                found.asserted.update(names_in(test))
            case ast.If(test=test) | ast.While(test=test) | ast.IfExp(test=test):
                texts = (each.value for each in ast.walk(test) if type(each) is ast.Constant)
                found.tested.update(names_in(test), map(str, texts))  # as in hasattr(self, "x")
            case ast.Expr(ast.Call(func=ast.Attribute(emptied, "clear" | "cache_clear"))):
                resets.add(emptied)
            case ast.Expr(ast.Call(func=callee)):
                found.discarded_calls.append(ast.unparse(callee).split("."))
            case ast.Assign(value=value) | ast.AnnAssign(value=value) | ast.AugAssign(value=value):
                for target, given in assignment_pairs(node, value):
                    kind = ARGUMENT if arguments.intersection(names_in(given)) else COMPUTED
                    is_constant = type(given) is ast.Constant and type(node) is not ast.AugAssign
                    is_an_item = type(target) is ast.Subscript
                    name = last_name(target.value if is_an_item else target)
                    kind = given.value if is_constant and not is_an_item else kind
                    found.assigned.setdefault(name, []).append(kind)
                    if getattr(given, "id", None) in arguments:
                        found.set_to_argument.add(name)
                    if kind is None:
                        resets.add(target)
            case ast.Name(id=name) | ast.Attribute(attr=name) if node not in resets:
                found.touched.add(name)
    return found


def _has_outside_effects(node: ast.AST) -> bool:
    if isinstance(node, ast.Attribute | ast.Subscript):
        return type(node.ctx) is not ast.Load and last_name(node.value) not in ("self", "cls")
    return isinstance(node, ast.Call | ast.Import | ast.ImportFrom)


def assignment_pairs(statement: Any, value: Any) -> Iterator[tuple[Any, Any]]:
    """Yield each target of an assignment with the expression that it gets, as for `a, b = 1, 2`."""
    for target in getattr(statement, "targets", None) or [statement.target]:
        targets = getattr(target, "elts", [target])
        is_pairwise = hasattr(target, "elts") and len(getattr(value, "elts", ())) == len(targets)
        yield from zip(targets, value.elts if is_pairwise else [value] * len(targets), strict=True)


def names_in(expression: ast.AST | None) -> set[str]:
    """Return the names of all variables and attributes in an expression."""
    return {last_name(node) for node in ast.walk(expression or ast.Pass())} - {""}


def last_name(node: Any) -> str:
    """Return "b" for the node of `b` or of `a.b`, and "" for any other node."""
    return node.id if type(node) is ast.Name else node.attr if type(node) is ast.Attribute else ""


def init_flags_of(handles: set[Any], functions: Iterable[Any]) -> set[str]:
    """Return the names that must be reset in a child that lacks the handles named `handles`.

    They are the initialisation flags of the branches in `functions` that create or set up those
    handles, and the lists that those branches add to.
    """
    found: set[str] = set()
    for branch in _branches_touching(functions, handles):
        flags = branch.flags
        if handles.isdisjoint(branch.assigned):  # a string or number may be a setting's default
            flags = {each for each in flags if type(branch.assigned[each][0]) is bool}
        if flags:
            found |= flags
            found.update(
                c[-2] for c in branch.discarded_calls if len(c) > 1 and c[-1] in _LIST_ADDERS
            )
    return found - handles


def flag_value_to_send(namespace: dict[str, Any], name: str) -> Any:
    """Return what a child should get for the global `name` of a file, which is True here.

    If it is only a flag that guards calls into C, the child lacks their effects. It then gets the
    false value that the file starts with, and makes the calls itself. Otherwise it gets True.
    """
    own = [f for f in namespace.copy().values() if type(f) is FunctionType]
    own = [function for function in own if function.__globals__ is namespace]
    guarded = [branch for branch in _branches_touching(own, {name}) if name in branch.flags]
    calls = [each for branch in guarded for each in branch.discarded_calls if each != ["print"]]
    if not (calls and all(changes_native_state(each, namespace) for each in calls)):
        return True
    tree = source_index.parse(source_index.text_of(namespace["__file__"]))
    uses = [each for each in ast.walk(tree) if type(each) is ast.Name and each.id == name]
    is_only_a_guard = sum(type(each.ctx) is ast.Load for each in uses) <= len(guarded)
    is_alone = all(branch.assigned.keys() & namespace.keys() == {name} for branch in guarded)
    at_import, *_ = _summarise_tree(tree).assigned.get(name, [True])
    return at_import if is_only_a_guard and is_alone and not at_import else True


def changes_native_state(command: list[str], namespace: dict[str, Any]) -> bool:
    """Return whether a call, given as its split name, may change state in C that a child lacks."""
    callee = namespace.get(command[0])
    for step in command[1:]:
        if issubclass(type(callee), ctypes.CDLL) or step.startswith("CDLL("):
            return True
        callee = origins.namespace_of(callee).get(step)
    if not callable(callee):
        return False
    package = str(getattr(callee, "__module__", None) or "builtins").partition(".")[0]
    is_in_c = type(callee) is BuiltinFunctionType or "cython_function" in type(callee).__name__
    is_known = package in (*sys.stdlib_module_names, "numpy")
    return package in _STATEFUL_MODULES or (is_in_c and not is_known)


def _branches_touching(functions: Iterable[Any], names: set[Any]) -> Iterator[SourceSummary]:
    """Summarise each branch of an `if` in `functions`, other than `__init__`, that uses `names`.

    `tested` is what its condition uses. All that the functions which it calls do is included.
    """
    codes = [f.__code__ for f in functions if type(f) is FunctionType and f.__name__ != "__init__"]
    if all(names.isdisjoint(code.co_names) for code in codes):
        return
    by_name = {code.co_name: code for code in codes}

    def with_helpers(first: SourceSummary) -> list[SourceSummary]:
        found, left = [first], dict(by_name)
        for each in found:
            found += [summarise_function(left.pop(name)) for name in each.touched & left.keys()]
        return found

    for test, body in (pair for code in codes for pair in _conditions_in(code)):
        tested = {name for each in with_helpers(test) for name in each.touched}
        branch = SourceSummary(tested=tested)
        for each in with_helpers(body):
            branch.touched |= each.touched | each.assigned.keys()
            branch.assigned.update(each.assigned)
            branch.discarded_calls += (c for c in each.discarded_calls if c[-1] not in by_name)
        if not names.isdisjoint(branch.touched):
            yield branch


@functools.lru_cache(maxsize=1024)
def _conditions_in(code: CodeType) -> list[tuple[SourceSummary, SourceSummary]]:
    """Return each `if`'s condition with its body, and again with its `else`.

    What follows `if ready: return` counts as the `else`.
    """
    found = []
    blocks = (getattr(node, "body", None) for node in ast.walk(source_index.parse_function(code)))
    for block in (each for each in blocks if type(each) is list):
        for index, node in enumerate(block):
            if type(node) is ast.If:
                rest = block[index + 1 :] if type(node.body[-1]) is ast.Return else []
                found += [
                    (_summarise_tree(node.test), _summarise_tree(tree, code))
                    for tree in (ast.Module(node.body, []), ast.Module(node.orelse + rest, []))
                ]
    return found
