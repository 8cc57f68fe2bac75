"""Recognise integers that mean nothing in another process: memory addresses and file descriptors.

The sender uses these checks to keep such numbers out of a child. A notebook has dozens of
descriptors open, so a setting of 64 may equal one. A number therefore counts as a descriptor only
if the module's source also gives a descriptor to its name, or uses that name as one.
"""

from __future__ import annotations

import ast
import ctypes
import functools
import os
import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from nbsafeloader.base.objects import object_graph, origins, source_index
from nbsafeloader.base.system import system

# Ordinary numbers lie below 4 GB, so it proves nothing if one of them is also a mapped address.
LOWEST_ADDRESS, _HIGHEST_ADDRESS = 2**32, 2**57
CTYPES_DATA = (ctypes._SimpleCData, ctypes.Array, ctypes.Structure)

_RETURNS_DESCRIPTOR = re.compile(
    r"\bos\.(open|dup|pipe2?|memfd_create|eventfd)$|\b(mkstemp|fileno)$"
)
_TAKES_DESCRIPTOR = re.compile(r"\bos\.(p?readv?|p?writev?|lseek|fstat)$")
_ANY_DESCRIPTOR_CALL = re.compile(
    f"{_RETURNS_DESCRIPTOR.pattern}|{_TAKES_DESCRIPTOR.pattern}".replace("$", r"\(")
)
_SEARCHED_PARTS = 100


def is_address(value: Any) -> bool:
    """Return whether `value` is an aligned, mapped address, and not a round number like 2**32."""
    if type(value) is not int or value % 8 or not LOWEST_ADDRESS <= value < _HIGHEST_ADDRESS:
        return False
    is_a_round_limit = value % 2**24 == 0 or value % 10**6 == 0
    return not is_a_round_limit and system.is_mapped(value)


def is_ctypes_data(value: Any) -> bool:
    return issubclass(type(value), CTYPES_DATA)


def has_descriptor_among(module: str, values: Mapping[str, Any]) -> bool:
    """Return whether one of `values` holds a descriptor, by the source of `module`."""
    file = origins.namespace_of(sys.modules.get(module)).get("__file__")
    names = _descriptor_names_in_file(file) if type(file) is str else ()
    return any(holds_open_descriptor(values.get(name)) for name in names)


def holds_open_descriptor(value: Any) -> bool:
    """Return whether `value` is the number of an open descriptor, or a container with one.

    Ask this only about the value of one of the `descriptor_names`.
    """
    return any(map(_is_open, _numbers_in(value, depth=2)))


@functools.lru_cache(maxsize=4096)
def descriptor_names(source: str) -> set[str]:
    """Return the names that `source` gives a descriptor to, or uses as one, in any scope.

    They may be variables, attributes, containers, or functions that return a descriptor.
    """
    if not _ANY_DESCRIPTOR_CALL.search(source):
        return set()
    tree = source_index.parse(source)
    calls = (node for node in ast.walk(tree) if type(node) is ast.Call and node.args)
    used = (call.args[0] for call in calls if _TAKES_DESCRIPTOR.search(ast.unparse(call.func)))
    flows, names = [*_flows(tree)], {name for each in used for name in _names_of(each)}
    while more := {name for name, value in flows if _gives_descriptor(value, names)} - names:
        names |= more
    return names


@functools.lru_cache(maxsize=256)
def _descriptor_names_in_file(file: str) -> set[str]:
    # Past the other cache, which would keep the whole source as its key.
    return descriptor_names.__wrapped__(source_index.text_of(file))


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


def _flows(tree: ast.AST) -> Iterator[tuple[str, Any]]:
    """Yield each name with an expression that it may be assigned, come to contain, or return."""
    for node in ast.walk(tree):
        match node:
            case ast.Assign(targets=targets, value=value):
                for target in targets:
                    yield from _flows_of_assignment(target, value)
            case ast.AnnAssign(target=target, value=value) | ast.NamedExpr(target, value):
                yield from ((name, value) for name in _names_of(target))
            case ast.Call(ast.Attribute(table, "append" | "add" | "setdefault"), [*_, value]):
                yield from ((name, value) for name in _names_of(table))
            case ast.FunctionDef(name=name):
                returns = (each for each in ast.walk(node) if type(each) is ast.Return)
                yield from ((name, each.value) for each in returns)


def _flows_of_assignment(target: Any, value: Any) -> Iterator[tuple[str, Any]]:
    """Pair the names in `target` with what they get.

    Of a call's results only the first counts, as in `fd, path = mkstemp()`, except that a pipe has
    two.
    """
    targets = getattr(target, "elts", [target])
    if hasattr(target, "elts") and hasattr(value, "elts"):
        pairs = zip(targets, value.elts, strict=False)
    else:
        pairs = zip(targets, [value] * (1 + ("pipe" in ast.unparse(value))), strict=False)
    return ((name, given) for each, given in pairs for name in _names_of(each))


def _gives_descriptor(value: Any, names: set[str]) -> bool:
    """Return whether an expression gives a descriptor, if `names` are known to hold some."""
    match value:
        case ast.Call(func=callee):
            is_known = _RETURNS_DESCRIPTOR.search(ast.unparse(callee)) is not None
            return is_known or _gives_descriptor(callee, names)
        case ast.Tuple(parts) | ast.List(parts) | ast.Dict(values=parts):
            return any(_gives_descriptor(part, names) for part in parts)
        case ast.ListComp(part) | ast.DictComp(value=part):
            return _gives_descriptor(part, names)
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
