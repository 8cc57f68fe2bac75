"""Code that runs only while a flag is unset, as in `if not ready: set_up(); ready = True`.

A child must get such a flag with its effects, or not at all.
"""

from __future__ import annotations

import ast
import ctypes
import functools
import linecache
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import BuiltinFunctionType, CodeType, FunctionType
from typing import Any

from nbsafeloader.objects import assignments, origins
from nbsafeloader.objects.assignments import ARGUMENT, Summary

# Whatever else the standard library and NumPy do in C either reaches children, or does not last.
_KEEPING_STATE = ("signal", "faulthandler")
_ACCUMULATING = ("append", "extend", "insert")


@dataclass
class _Branch:
    """With all that the functions which it calls do."""

    tested: set[str]
    touched: set[str]
    assigned: dict[str, list[Any]]
    commands: list[list[str]]

    @property
    def flags(self) -> set[str]:
        return {name for name in self.tested if ARGUMENT not in self.assigned.get(name, [ARGUMENT])}


def going_with(handles: set[Any], functions: Iterable[Any]) -> set[str]:
    """The flags of the code that makes or sets up these handles, and the lists that it fills."""
    found: set[str] = set()
    for branch in _branches_in(functions, handles):
        flags = branch.flags
        if handles.isdisjoint(branch.assigned):  # text or a number may be a setting's default
            flags = {each for each in flags if type(branch.assigned[each][0]) is bool}
        if flags:
            found |= flags
            found.update(c[-2] for c in branch.commands if len(c) > 1 and c[-1] in _ACCUMULATING)
    return found - handles


def value_to_send(namespace: dict[str, Any], name: str) -> Any:
    """For a file's global that is True. One that only guards commands to C goes unset."""
    own = [f for f in namespace.copy().values() if type(f) is FunctionType]
    own = [function for function in own if function.__globals__ is namespace]
    guarded = [branch for branch in _branches_in(own, {name}) if name in branch.flags]
    commands = [each for branch in guarded for each in branch.commands if each != ["print"]]
    if not (commands and all(is_a_command_to_c(each, namespace) for each in commands)):
        return True
    tree = assignments.tree_of("".join(linecache.getlines(namespace["__file__"])))
    uses = [each for each in ast.walk(tree) if type(each) is ast.Name and each.id == name]
    is_only_a_guard = sum(type(each.ctx) is ast.Load for each in uses) <= len(guarded)
    is_alone = all(branch.assigned.keys() & namespace.keys() == {name} for branch in guarded)
    at_import, *_ = assignments.summarise(tree).assigned.get(name, [True])
    return at_import if is_only_a_guard and is_alone and not at_import else True


def is_a_command_to_c(command: list[str], namespace: dict[str, Any]) -> bool:
    """For a dotted call that is made for its effect."""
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
    return package in _KEEPING_STATE or (is_in_c and not is_known)


def _branches_in(functions: Iterable[Any], names: set[Any]) -> Iterator[_Branch]:
    """Those that touch one of these names."""
    codes = [f.__code__ for f in functions if type(f) is FunctionType and f.__name__ != "__init__"]
    if all(names.isdisjoint(code.co_names) for code in codes):
        return
    by_name = {code.co_name: code for code in codes}

    def with_helpers(first: Summary) -> list[Summary]:
        found, left = [first], dict(by_name)
        for each in found:
            found += [assignments.summary(left.pop(name)) for name in each.touched & left.keys()]
        return found

    for test, body in (pair for code in codes for pair in _conditions_in(code)):
        branch = _Branch(set().union(*(e.touched for e in with_helpers(test))), set(), {}, [])
        for each in with_helpers(body):
            branch.touched |= each.touched | each.assigned.keys()
            branch.assigned.update(each.assigned)
            branch.commands += (c for c in each.commands if c[-1] not in by_name)
        if not names.isdisjoint(branch.touched):
            yield branch


@functools.lru_cache(maxsize=1024)
def _conditions_in(code: CodeType) -> list[tuple[Summary, Summary]]:
    """Each test with a branch that it decides. What follows `if ready: return` is one."""
    found = []
    blocks = (getattr(node, "body", None) for node in ast.walk(assignments.parse(code)))
    for block in (each for each in blocks if type(each) is list):
        for index, node in enumerate(block):
            if type(node) is ast.If:
                rest = block[index + 1 :] if type(node.body[-1]) is ast.Return else []
                found += [
                    (assignments.summarise(node.test), assignments.summarise(tree, code))
                    for tree in (ast.Module(node.body, []), ast.Module(node.orelse + rest, []))
                ]
    return found
