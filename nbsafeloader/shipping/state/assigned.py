"""What the user's source assigns to, for the two things that a comparison cannot tell.

It cannot see a property that keeps its value in C, nor tell which text another machine may have.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
import sys
import warnings
from collections.abc import Iterator
from types import ModuleType
from typing import Any, NamedTuple

from nbsafeloader.objects import origins, paths, random_generators
from nbsafeloader.shipping.code import source_text
from nbsafeloader.shipping.state import parts, scope
from nbsafeloader.shipping.state.places import Place


class _Targets(NamedTuple):
    last_names: set[object]  # attributes and constant keys
    dotted: list[list[str]]


def names() -> set[object]:
    return {name for _, targets in _all_targets() for name in targets.last_names}


def properties(inherited: list[Place]) -> dict[Place, Any]:
    """The present value of each assigned attribute of a library that no comparison sees."""
    found = {}
    for place in dict.fromkeys([*inherited, *_places()]):
        with contextlib.suppress(Exception):  # it has gone, or its getter refuses
            owner, name = owner_of(place), place[-1]
            held = parts.attributes(owner) if scope.has_settings(type(owner).__module__) else {}
            if type(value := read(owner, name)) in paths.ATOMS:
                is_hidden = held.get(name, parts.ABSENT) is not value
            else:
                home = owner if issubclass(type(owner), type) else type(owner)
                member = inspect.getattr_static(home, name, parts.ABSENT)
                is_inherited = member is not parts.ABSENT and not inspect.isdatadescriptor(member)
                is_seen = name in held or is_inherited
                is_hidden = not (is_seen or scope.is_code_only(place[0]))
            if is_hidden and random_generators.engine_of(owner) is None:  # its state is compared
                found[place] = value
    return found


def owner_of(place: Place) -> Any:
    return functools.reduce(read, place[1:-1], sys.modules[place[0]])


def read(owner: Any, name: str) -> Any:
    if not issubclass(type(owner), type) and name in (stored := parts.namespace(owner)):
        return stored[name]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that it is deprecated, as the assignment was told
        return getattr(owner, name)


def _places() -> Iterator[Place]:
    for namespace, targets in _all_targets():
        for first, *steps in targets.dotted:
            root: Any = namespace.get(first)
            if issubclass(type(root), ModuleType):
                module = str(origins.namespace_of(root).get("__name__"))
                while len(steps) > 1 and f"{module}.{steps[0]}" in sys.modules:
                    module += f".{steps.pop(0)}"
            elif issubclass(type(root), type):
                module, steps = str(root.__module__), [*root.__qualname__.split("."), *steps]
            else:
                continue
            if scope.is_compared(module):
                yield module, *steps


def _all_targets() -> Iterator[tuple[dict[str, Any], _Targets]]:
    return ((namespace, _targets_in(tuple(lines))) for namespace, lines in source_text.of_all())


@functools.lru_cache(maxsize=4096)
def _targets_in(lines: tuple[str, ...]) -> _Targets:
    found = _Targets(set(), [])
    with contextlib.suppress(SyntaxError, ValueError), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # it was warned of when it was compiled
        for node in ast.walk(ast.parse("".join(lines))):
            match node:
                case ast.Attribute(attr=name, ctx=ast.Store()):
                    found.last_names.add(name)
                    if all(map(str.isidentifier, steps := ast.unparse(node).split("."))):
                        found.dotted.append(steps)
                case ast.Subscript(slice=ast.Constant(value=key), ctx=ast.Store()):
                    found.last_names.add(key)
    return found
