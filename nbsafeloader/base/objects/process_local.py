"""Tell a number that is an address in this process, and so means nothing in another.

Tell a number that is an open file descriptor, and so means nothing in another process.

A notebook has dozens open, so a setting of 64 may equal one. The module's source tells which of
its names are given a descriptor, or are used as one.
"""

from __future__ import annotations

import ast
import ctypes
import functools
import linecache
import os
import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from nbsafeloader.base.objects import code_analysis, object_graph, origins
from nbsafeloader.base.system import system

# Below 4 GB lie the numbers that people use, and whether one is also mapped proves nothing.
LOWEST_ADDRESS, _HIGHEST_ADDRESS = 2**32, 2**57
CTYPES_DATA = (ctypes._SimpleCData, ctypes.Array, ctypes.Structure)


def is_ctypes_data(value: Any) -> bool:
    return issubclass(type(value), CTYPES_DATA)


def is_address(value: Any) -> bool:
    if type(value) is not int or value % 8 or not LOWEST_ADDRESS <= value < _HIGHEST_ADDRESS:
        return False
    is_a_round_limit = value % 2**24 == 0 or value % 10**6 == 0
    return not is_a_round_limit and system.is_mapped(value)


_OPENING = re.compile(r"\bos\.(open|dup|pipe2?|memfd_create|eventfd)$|\b(mkstemp|fileno)$")
_USING = re.compile(r"\bos\.(p?readv?|p?writev?|lseek|fstat)$")
_MENTIONED = re.compile(f"{_OPENING.pattern}|{_USING.pattern}".replace("$", r"\("))
_SEARCHED_PARTS = 100


def has_descriptor_among(module: str, values: Mapping[str, Any]) -> bool:
    """Whether one of these, which `module`'s code knows by these names, has a descriptor."""
    file = origins.namespace_of(sys.modules.get(module)).get("__file__")
    names = _names_in_file(file) if type(file) is str else ()
    return any(holds_open_descriptor(values.get(name)) for name in names)


def holds_open_descriptor(value: Any) -> bool:
    """For the value of a name that is given descriptors."""
    return any(map(_is_open, _numbers_in(value, depth=2)))


def _numbers_in(value: Any, depth: int) -> Iterator[int]:
    if type(value) is int:
        yield value
    elif depth and issubclass(type(value), (dict, list, tuple, set)):
        for _, part in object_graph.all_parts(value, _SEARCHED_PARTS):
            yield from _numbers_in(part, depth - 1)


def _is_open(number: int) -> bool:
    try:
        return number > 2 and bool(os.fstat(number))  # every process has the first three
    except (OSError, OverflowError):
        return False


@functools.lru_cache(maxsize=256)
def _names_in_file(file: str) -> set[str]:
    return descriptor_names.__wrapped__("".join(linecache.getlines(file)))


@functools.lru_cache(maxsize=4096)
def descriptor_names(source: str) -> set[str]:
    """Variables, attributes, containers and the functions that return one, wherever they are."""
    if not _MENTIONED.search(source):
        return set()
    tree = code_analysis.parse_source(source)
    calls = (node for node in ast.walk(tree) if type(node) is ast.Call and node.args)
    used = (call.args[0] for call in calls if _USING.search(ast.unparse(call.func)))
    flows, names = [*_flows(tree)], {name for each in used for name in _names_of(each)}
    while more := {name for name, value in flows if _is_one(value, names)} - names:
        names |= more
    return names


def _flows(tree: ast.AST) -> Iterator[tuple[str, Any]]:
    """Each name with an expression that it may be given."""
    for node in ast.walk(tree):
        match node:
            case ast.Assign(targets=targets, value=value):
                yield from (flow for target in targets for flow in _assigned(target, value))
            case ast.AnnAssign(target=target, value=value) | ast.NamedExpr(target, value):
                yield from ((name, value) for name in _names_of(target))
            case ast.Call(ast.Attribute(table, "append" | "add" | "setdefault"), [*_, value]):
                yield from ((name, value) for name in _names_of(table))
            case ast.FunctionDef(name=name):
                returns = (each for each in ast.walk(node) if type(each) is ast.Return)
                yield from ((name, each.value) for each in returns)


def _assigned(target: Any, value: Any) -> Iterator[tuple[str, Any]]:
    """Of what a call returns, as in `fd, path = mkstemp()`, only a pipe has one in second place."""
    targets = getattr(target, "elts", [target])
    if hasattr(target, "elts") and hasattr(value, "elts"):
        pairs = zip(targets, value.elts, strict=False)
    else:
        pairs = zip(targets, [value] * (1 + ("pipe" in ast.unparse(value))), strict=False)
    return ((name, given) for each, given in pairs for name in _names_of(each))


def _is_one(value: Any, names: set[str]) -> bool:
    match value:
        case ast.Call(func=callee):
            return bool(_OPENING.search(ast.unparse(callee))) or _is_one(callee, names)
        case ast.Tuple(parts) | ast.List(parts) | ast.Dict(values=parts):
            return any(_is_one(part, names) for part in parts)
        case ast.ListComp(part) | ast.DictComp(value=part):
            return _is_one(part, names)
    return not names.isdisjoint(_names_of(value))


def _names_of(node: Any) -> list[str]:
    match node:
        case ast.Name(id=name) | ast.Attribute(attr=name):
            return [name]
        case ast.Subscript(value=table):
            return _names_of(table)
        case ast.Tuple(parts):
            return [name for part in parts for name in _names_of(part)]
    return []
