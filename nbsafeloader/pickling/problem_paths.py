"""Name a value that stayed behind by the object that the user made, which may hold it deep down."""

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
_PLAIN_HOLDERS = (*CONTAINERS, types.SimpleNamespace, types.MethodType, functools.partial)
# People put their own objects into these, and none could be made again from its constructor.
_OPEN_HOLDERS = (
    ("torch.utils.data", "Dataset"),
    ("torch.nn", "Module"),
    ("argparse", "Namespace"),
    ("nbsafeloader.reducers.per_worker", "PerWorkerProxy"),
)


@dataclass(frozen=True)
class LocatedProblem:
    path: str
    type_name: str
    reason: str
    problem: SendProblem  # of the value itself

    def with_fix(self, fix: str | None) -> LocatedProblem:
        return replace(self, problem=self.problem.copy_with(fix=fix)) if fix else self

    def __str__(self) -> str:
        return self.problem.copy_with(type_name=self.type_name, reason=self.reason).explain(
            self.path
        )


def locate_problems(
    roots: dict[str, Any], stayed: list[tuple[Any, SendProblem]], unknown: str
) -> list[LocatedProblem]:
    """One for each, in order. `unknown` is the path of those that cannot be reached."""
    routes = object_graph.find_routes(roots, {id(value) for value, _ in stayed})
    return [_finding(routes.get(id(value)), why, unknown) for value, why in stayed]


def fallback_path(roots: dict[str, Any]) -> str:
    return f"A part of {next(iter(roots), 'it')}"


def distinct(findings: Iterable[LocatedProblem]) -> list[LocatedProblem]:
    """A library's object may hold several that stayed for one reason."""
    return list({(each.path, each.type_name, each.reason): each for each in findings}.values())


def trim_to_outermost_object(route: Route) -> Route:
    """The route as far as the outermost library object below the last thing of the user's."""
    end = len(route)
    for position in reversed(range(len(route) - 1)):
        holder = route[position][1]
        if object_graph.is_code(holder) or origins.is_user_module(type(holder).__module__):
            break
        if not is_only_a_holder(holder):
            end = position + 1
    return route[:end]


def is_only_a_holder(value: Any) -> bool:
    bases = (origins.find_loaded(*name) for name in _OPEN_HOLDERS)
    return issubclass(type(value), (*_PLAIN_HOLDERS, *filter(None, bases)))


def _finding(route: Route | None, obstacle: SendProblem, unknown: str) -> LocatedProblem:
    if route is None:
        return LocatedProblem(unknown, obstacle.type_name, obstacle.reason, obstacle)
    trail, outermost = trim_to_outermost_object(route)[-1]
    if outermost is route[-1][1]:
        return LocatedProblem(
            object_graph.format_path(trail), obstacle.type_name, obstacle.reason, obstacle
        )
    # A fix that is particular to the part is of no use without its name.
    part = "a part of it" if obstacle.fix == GENERAL_FIX else object_graph.format_path(route[-1][0])
    reason = f"{part} cannot be pickled: {obstacle.reason}"
    return LocatedProblem(
        object_graph.format_path(trail), type(outermost).__qualname__, reason, obstacle
    )
