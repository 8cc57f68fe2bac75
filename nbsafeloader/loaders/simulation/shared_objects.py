"""Find the objects that a simulated worker must not simply copy.

1. Objects that a library or C code refers to, such as a buffer that a decoder writes into. That
   code would not see a copy.
2. Variables that describe a stream or handle which the worker shares with the notebook, such as
   `self.next_frame` beside a video. The stream cannot be wound back after an epoch, so they must
   move on with it.

For the second kind we read the source of the user's functions, in which an attribute or a global is
known by its last name: `self.mode` is "mode".
"""

from __future__ import annotations

import ast
import collections
import contextlib
import ctypes
import gc
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType
from typing import Any

from nbsafeloader.base.objects import attributes, code_analysis, object_graph, origins, source_index
from nbsafeloader.base.objects.code_analysis import assignment_pairs, last_name, names_in
from nbsafeloader.libraries import raw_access
from nbsafeloader.loaders.simulation.copier import (
    CONTAINERS_AND_TUPLE,
    ObjectClassifier,
    ObjectKind,
    is_user_code,
    is_user_function,
)
from nbsafeloader.memory import regions

SMALL_CONTAINER_ITEMS = 1000
_OBJECTS_SEARCHED, _ITEMS_SEARCHED = 1000, 16  # in all, and in each container
_NEVER_SEARCHED = ("nbsafeloader", "logging")  # their objects lead to everything
_THREAD_STARTERS = frozenset({"Thread", "Timer", "submit", "apply_async"})

_Children = Iterable[tuple[object_graph.PathStep, Any]]


def objects_near(roots: dict[str, Any]) -> list[Any]:
    """Return the objects that are fewest steps away from `roots`, each after what holds it."""

    def children(value: Any) -> _Children:
        module = type(value).__module__
        is_skipped = origins.is_front_end(module) or origins.is_in_packages(module, _NEVER_SEARCHED)
        return () if is_skipped else first_children(value)

    return object_graph.nearest_objects(roots, _OBJECTS_SEARCHED, opening=children)


def first_children(value: Any) -> _Children:
    """Return what `value` holds other than scalars, looking at only a container's first items."""
    return object_graph.first_non_scalar_parts(value, _ITEMS_SEARCHED)


def ids_held_elsewhere(near: list[Any], classifier: ObjectClassifier) -> set[int]:
    """Return the ids of objects that something besides the user's variables and attributes holds.

    That may be a library or a handle. C code shows only in the reference count, so we count the
    references that we know and compare. The caller must hold these objects through `near` alone.
    """
    known: collections.Counter[int] = collections.Counter()
    holders = {id(each): each for each in _known_holders(near, classifier)}
    while holders:  # emptied, so that no temporary holder is left to add to a count
        known.update(map(id, _referents(holders.popitem()[1])))
    near.append([])  # nothing else holds this list, so its count is what counting itself adds
    *counts, overhead = map(sys.getrefcount, near)
    near.pop()
    found = set()
    for value, count in zip(near, counts, strict=True):
        if count - overhead > known[id(value)]:
            found.add(id(value))
        elif type(value) in CONTAINERS_AND_TUPLE and len(value) <= SMALL_CONTAINER_ITEMS:
            known.update(map(id, _referents(value)))
    return found


def raw_addresses(near: list[Any]) -> list[int]:
    """Return the memory addresses that ctypes objects, bytearrays and memoryviews point to."""
    found = []
    for value in near:
        if issubclass(type(value), (ctypes._Pointer, ctypes.c_void_p)):
            found.append(ctypes.c_size_t.from_buffer(value).value)
        elif type(value) in (bytearray, memoryview) or issubclass(type(value), ctypes.Array):
            with contextlib.suppress(ValueError, BufferError):  # it is released, or has gaps
                found.append(regions.address_of(value))
    return found


def starts_threads(value: Any) -> bool:
    """Whether `value` is a Thread class, or a function of the user's that seems to start one."""
    if is_user_function(value):
        mentioned = code_analysis.names_used_by(value.__code__).mentioned
        return not _THREAD_STARTERS.isdisjoint(mentioned)
    return issubclass(type(value), type) and issubclass(value, threading.Thread)


def uses_any(owner: Any, is_wanted: Callable[[Any], bool], classifier: ObjectClassifier) -> bool:
    """Whether an instance or a function refers to an object for which `is_wanted` is true.

    The search goes through containers. From an instance it also goes through code and through the
    user's other instances, since the instance may act through those.
    """

    def children(value: Any) -> _Children:
        is_searched = value is owner or type(value) in CONTAINERS_AND_TUPLE
        if not (is_searched or object_graph.is_code(owner)):
            is_searched = classifier.kind_of(value) in (ObjectKind.CODE, ObjectKind.USER_DATA)
        return first_children(value) if is_searched else ()

    reached = object_graph.nearest_objects({"": owner}, _OBJECTS_SEARCHED, opening=children)
    return any(map(is_wanted, reached))


def variables_and_setters(owner: Any) -> tuple[dict[str, Any], list[FunctionType]]:
    """Return the variables of an instance or a function, and the functions that may set them."""
    if type(owner) is FunctionType:
        used = code_analysis.names_used_by(owner.__code__).globals
        held = {name: owner.__globals__[name] for name in used if name in owner.__globals__}
        cells = raw_access.attributes(owner).items()
        return held | {name.rpartition(".")[2]: value for name, value in cells}, [owner]
    methods = filter(is_user_code, attributes.methods_of(type(owner).__mro__))
    return attributes.read_all(owner), [each for each in methods if each.__name__ != "__init__"]


def names_filled_from(streams: set[str], functions: list[FunctionType]) -> set[str]:
    """Return the variables whose items come from a stream, as in `self.frames[i] = next(video)`."""
    flows = [flow for function in functions for flow in _data_flows(function)]
    tainted = set(streams)
    while more := {name for name, sources, _ in flows if sources & tainted} - tainted:
        tainted |= more
    return {name for name, sources, sets_an_item in flows if sets_an_item and sources & tainted}


def names_mirroring(handles: set[str], functions: list[FunctionType]) -> set[str]:
    """Return the variables that remember how a handle was configured, as `mode` does here:

    if self.mode != new:
        self.device.set_mode(new)
        self.mode = new
    """
    found = set()
    trees = (source_index.parse_function(function.__code__) for function in functions)
    for branch in (node for tree in trees for node in ast.walk(tree) if type(node) is ast.If):
        if any(names_in(_object_acted_on(statement)) & handles for statement in branch.body):
            assignments = (each for each in branch.body if type(each) is ast.Assign)
            pairs = (pair for each in assignments for pair in assignment_pairs(each, each.value))
            targets = (target for target, value in pairs if not names_in(value) & handles)
            found |= set(map(last_name, targets)) & names_in(branch.test)
    return found


def _known_holders(near: list[Any], classifier: ObjectClassifier) -> Iterable[Any]:
    """Yield the namespaces and closure cells whose references the simulation can redirect."""
    yield origins.main_globals()
    instances = ObjectKind.USER_DATA, ObjectKind.LIBRARY_DATA
    for value in near:
        if is_user_function(value):
            yield from (value.__globals__, *(value.__closure__ or ()))
            yield vars(value) | {"": value.__defaults__}
        elif is_user_code(value) or classifier.kind_of(value) in instances:
            yield raw_access.namespace(value)


def _referents(holder: Any) -> list[Any]:
    return list(dict.values(holder)) if isinstance(holder, dict) else gc.get_referents(holder)


def _data_flows(function: FunctionType) -> Iterator[tuple[str, set[str], bool]]:
    """Yield each name that is assigned, the names in its value, and whether only an item is set.

    A `return` counts as an assignment to the function's own name.
    """
    for node in ast.walk(source_index.parse_function(function.__code__)):
        match node:
            case ast.Assign(value=value) | ast.For(iter=value) | ast.AugAssign(value=value):
                for target, source in assignment_pairs(node, value):
                    sets_an_item = type(target) is ast.Subscript
                    name = last_name(target.value if sets_an_item else target)
                    yield name, names_in(source), sets_an_item
            case ast.Return(value=value):
                yield function.__name__, names_in(value), False


def _object_acted_on(statement: Any) -> ast.AST | None:
    """Return `x` for the statements `x.method(...)` and `x.attribute = ...`."""
    match statement:
        case ast.Expr(ast.Call(ast.Attribute(owner))) | ast.Assign([ast.Attribute(owner)]):
            return owner
    return None
