"""Find the path, such as `dataset.index`, to show for a value that cannot be sent.

The value may lie deep inside a library's object. The path then ends at that object, since it is
what the user made and can change. This runs in the parent and in children.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from nbsafeloader.base.errors import GENERAL_FIX, SendProblem
from nbsafeloader.base.objects import object_graph, origins
from nbsafeloader.base.objects.object_graph import Route

CONTAINERS = (*object_graph.SEQUENCE_TYPES, dict, set, frozenset)
_BUILTIN_WRAPPERS = (*CONTAINERS, types.SimpleNamespace, types.MethodType, functools.partial)
# People put their own objects into these, and none could be made again from its constructor.
_LIBRARY_WRAPPERS = (
    ("torch.utils.data", "Dataset"),
    ("torch.nn", "Module"),
    ("argparse", "Namespace"),
    ("nbsafeloader.reducers.per_worker", "PerWorkerProxy"),
)


@dataclass(frozen=True)
class LocatedProblem:
    """A `SendProblem`, told in terms of the object that the user knows. `str()` is the message."""

    path: str
    type_name: str  # of the object at `path`
    reason: str
    problem: SendProblem  # of the value itself, which may be a part of that object

    def with_fix(self, fix: str | None) -> LocatedProblem:
        return replace(self, problem=self.problem.copy_with(fix=fix)) if fix else self

    def __str__(self) -> str:
        shown = self.problem.copy_with(type_name=self.type_name, reason=self.reason)
        return shown.explain(self.path)


def locate_problems(
    roots: dict[str, Any], problems: list[tuple[Any, SendProblem]], unknown_path: str = ""
) -> list[LocatedProblem]:
    """Find each value from `roots`, in order. One that cannot be reached gets `unknown_path`."""
    unknown_path = unknown_path or f"A part of {next(iter(roots), 'it')}"
    routes = object_graph.find_routes(roots, {id(value) for value, _ in problems})
    return [_locate(routes.get(id(value)), problem, unknown_path) for value, problem in problems]


def distinct(problems: Iterable[LocatedProblem]) -> list[LocatedProblem]:
    """Drop repeats. A library's object may hold several values that fail for the same reason."""
    return list({(each.path, each.type_name, each.reason): each for each in problems}.values())


def trim_to_outermost_object(route: Route) -> Route:
    """Cut a route at the outermost library object that lies below the user's last object."""
    end = len(route)
    for position in reversed(range(len(route) - 1)):
        owner = route[position][1]
        if object_graph.is_code(owner) or origins.is_user_module(type(owner).__module__):
            break
        if not _is_wrapper(owner):
            end = position + 1
    return route[:end]


def _is_wrapper(value: Any) -> bool:
    """Whether `value` only holds what the user put into it, so that a path goes on through it."""
    loaded = (origins.find_loaded(*name) for name in _LIBRARY_WRAPPERS)
    return issubclass(type(value), (*_BUILTIN_WRAPPERS, *filter(None, loaded)))


def _locate(route: Route | None, problem: SendProblem, unknown_path: str) -> LocatedProblem:
    if route is None:
        return LocatedProblem(unknown_path, problem.type_name, problem.reason, problem)
    trail, outermost = trim_to_outermost_object(route)[-1]
    path = object_graph.format_path(trail)
    if outermost is route[-1][1]:
        return LocatedProblem(path, problem.type_name, problem.reason, problem)
    # A fix that is particular to the part is of no use without the part's name.
    part = "a part of it" if problem.fix == GENERAL_FIX else object_graph.format_path(route[-1][0])
    reason = f"{part} cannot be pickled: {problem.reason}"
    return LocatedProblem(path, type(outermost).__qualname__, reason, problem)
