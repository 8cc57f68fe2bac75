"""The objects nearest to a dataset, and what else refers to them.

Variables that must stay in step with a handle, which cannot be wound back after an epoch.

The source of the functions that use them tells. Attributes and globals go by their last name.
"""

from __future__ import annotations

import ast
import collections
import contextlib
import ctypes
import gc
import sys
import types
from collections.abc import Iterable, Iterator
from types import FunctionType
from typing import Any

from nbsafeloader.base.objects import attributes, code_analysis, object_graph, origins
from nbsafeloader.base.objects.code_analysis import (
    assignment_pairs,
    last_name,
    names_in,
    parse_function,
)
from nbsafeloader.libraries import raw_access
from nbsafeloader.loaders.simulation.copier import (
    PLAIN,
    ObjectClassifier,
    ObjectKind,
    is_users_code,
)
from nbsafeloader.memory import regions

MOST_OBJECTS, FIRST_ITEMS = 1000, 16
SMALL_CONTAINER = 1000
_LEAD_EVERYWHERE = ("nbsafeloader", "logging")


def nearest_objects(roots: dict[str, Any]) -> list[Any]:
    """Each comes after what holds it."""

    def opening(part: Any) -> Iterable[tuple[object_graph.PathStep, Any]]:
        module = type(part).__module__
        is_shut = origins.is_front_end(module) or origins.is_in_packages(module, _LEAD_EVERYWHERE)
        return () if is_shut else object_graph.first_non_scalar_parts(part, FIRST_ITEMS)

    return object_graph.nearest_objects(roots, MOST_OBJECTS, opening=opening)


def held_elsewhere(near: list[Any], kinds: ObjectClassifier) -> set[int]:
    """The ids of those that something other than the user's variables and attributes holds.

    It may be a library or a handle, which would not see a copy. C code shows only in the count of
    references, so the caller must hold these objects through `near` alone.
    """
    known: collections.Counter[int] = collections.Counter()
    holders = {id(each): each for each in _known_holders(near, kinds)}
    while holders:  # so that none is left to add to a count
        known.update(map(id, _held_by(holders.popitem()[1])))
    near.append([])  # its count is what counting itself adds
    *counts, least = map(sys.getrefcount, near)
    near.pop()
    found = set()
    for part, count in zip(near, counts, strict=True):
        if count - least > known[id(part)]:
            found.add(id(part))
        elif type(part) in PLAIN and len(part) <= SMALL_CONTAINER:
            known.update(map(id, _held_by(part)))
    return found


def raw_addresses(near: list[Any]) -> list[int]:
    """The addresses that they lead to, other than as arrays or tensors."""
    found = []
    for part in near:
        if issubclass(type(part), (ctypes._Pointer, ctypes.c_void_p)):
            found.append(ctypes.c_size_t.from_buffer(part).value)
        elif type(part) in (bytearray, memoryview) or issubclass(type(part), ctypes.Array):
            with contextlib.suppress(ValueError, BufferError):  # it is released, or has gaps
                found.append(regions.address_of(part))
    return found


def _known_holders(near: list[Any], kinds: ObjectClassifier) -> Iterable[Any]:
    yield origins.main_globals()
    for part in near:
        if type(part) is types.FunctionType and is_users_code(part):
            yield from (part.__globals__, *(part.__closure__ or ()))
            yield vars(part) | {"": part.__defaults__}
        elif is_users_code(part) or kinds.of(part) in (ObjectKind.OWN, ObjectKind.LIBRARY):
            yield raw_access.namespace(part)


def _held_by(holder: Any) -> list[Any]:
    return list(dict.values(holder)) if isinstance(holder, dict) else gc.get_referents(holder)


def variables_of(owner: Any) -> tuple[dict[str, Any], list[FunctionType]]:
    """Of an instance or a function of the user's, with the functions that may set them."""
    if type(owner) is FunctionType:
        used = code_analysis.names_used_by(owner.__code__).globals
        held = {name: owner.__globals__[name] for name in used if name in owner.__globals__}
        cells = raw_access.attributes(owner).items()
        return held | {name.rpartition(".")[2]: value for name, value in cells}, [owner]
    methods = filter(is_users_code, attributes.methods_of(type(owner).__mro__))
    return attributes.read_all(owner), [each for each in methods if each.__name__ != "__init__"]


def filled_from(streams: set[str], functions: list[FunctionType]) -> set[str]:
    """Those whose items are set to what a stream gave, as in `self.frames[i] = next(frames)`."""
    flows = [flow for function in functions for flow in _flows(function)]
    sources = set(streams)
    while more := {name for name, given, _ in flows if given & sources} - sources:
        sources |= more
    return {name for name, given, is_an_item in flows if is_an_item and given & sources}


def mirroring(handles: set[str], functions: list[FunctionType]) -> set[str]:
    """Those that note what a handle was told, as in `if self.mode != new: ...; self.mode = new`."""
    found = set()
    nodes = (node for function in functions for node in ast.walk(parse_function(function.__code__)))
    for branch in (node for node in nodes if type(node) is ast.If):
        if any(names_in(_commanded(statement)) & handles for statement in branch.body):
            assignments = (each for each in branch.body if type(each) is ast.Assign)
            pairs = (pair for each in assignments for pair in assignment_pairs(each, each.value))
            noted = {last_name(target) for target, given in pairs if not names_in(given) & handles}
            found |= noted & names_in(branch.test)
    return found


def _flows(function: FunctionType) -> Iterator[tuple[str, set[str], bool]]:
    """Each name with those that it is computed from, and whether only an item of it is set."""
    for node in ast.walk(parse_function(function.__code__)):
        match node:
            case ast.Assign(value=value) | ast.For(iter=value) | ast.AugAssign(value=value):
                for target, given in assignment_pairs(node, value):
                    is_an_item = type(target) is ast.Subscript
                    name = last_name(target.value if is_an_item else target)
                    yield name, names_in(given), is_an_item
            case ast.Return(value=value):
                yield function.__name__, names_in(value), False


def _commanded(statement: Any) -> ast.AST | None:
    """What it calls a method of, for the effect, or sets an attribute of."""
    match statement:
        case ast.Expr(ast.Call(ast.Attribute(owner))) | ast.Assign([ast.Attribute(owner)]):
            return owner
    return None
