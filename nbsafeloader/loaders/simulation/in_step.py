"""Variables that must stay in step with a handle, which cannot be wound back after an epoch.

The source of the functions that use them tells. Attributes and globals go by their last name.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from nbsafeloader.loaders.simulation.kinds import is_users_code
from nbsafeloader.objects import attributes, names
from nbsafeloader.objects.assignments import last_name, names_in, pairs_in, parse
from nbsafeloader.shipping.state import parts


def variables_of(owner: Any) -> tuple[dict[str, Any], list[FunctionType]]:
    """Of an instance or a function of the user's, with the functions that may set them."""
    if type(owner) is FunctionType:
        used = names.used_by(owner.__code__).globals
        held = {name: owner.__globals__[name] for name in used if name in owner.__globals__}
        cells = parts.attributes(owner).items()
        return held | {name.rpartition(".")[2]: value for name, value in cells}, [owner]
    methods = filter(is_users_code, attributes.methods_of(type(owner).__mro__))
    return attributes.held_by(owner), [each for each in methods if each.__name__ != "__init__"]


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
    nodes = (node for function in functions for node in ast.walk(parse(function.__code__)))
    for branch in (node for node in nodes if type(node) is ast.If):
        if any(names_in(_commanded(statement)) & handles for statement in branch.body):
            assignments = (each for each in branch.body if type(each) is ast.Assign)
            pairs = (pair for each in assignments for pair in pairs_in(each, each.value))
            noted = {last_name(target) for target, given in pairs if not names_in(given) & handles}
            found |= noted & names_in(branch.test)
    return found


def _flows(function: FunctionType) -> Iterator[tuple[str, set[str], bool]]:
    """Each name with those that it is computed from, and whether only an item of it is set."""
    for node in ast.walk(parse(function.__code__)):
        match node:
            case ast.Assign(value=value) | ast.For(iter=value) | ast.AugAssign(value=value):
                for target, given in pairs_in(node, value):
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
