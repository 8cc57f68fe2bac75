"""Name a value that stayed behind by the object that the user made, which may hold it deep down."""

from __future__ import annotations

import functools
import types
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from nbsafeloader.base.errors import GENERAL_FIX, Obstacle
from nbsafeloader.objects import origins, paths
from nbsafeloader.objects.paths import Route

CONTAINERS = (*paths.SEQUENCES, dict, set, frozenset)
_PLAIN_HOLDERS = (*CONTAINERS, types.SimpleNamespace, types.MethodType, functools.partial)
# People put their own objects into these, and none could be made again from its constructor.
_OPEN_HOLDERS = (
    ("torch.utils.data", "Dataset"),
    ("torch.nn", "Module"),
    ("argparse", "Namespace"),
    ("nbsafeloader.shipping.per_worker", "_PerWorker"),
)


@dataclass(frozen=True)
class Finding:
    path: str
    type_name: str
    reason: str
    obstacle: Obstacle  # of the value itself

    def with_fix(self, fix: str | None) -> Finding:
        return replace(self, obstacle=self.obstacle.but(fix=fix)) if fix else self

    def __str__(self) -> str:
        return self.obstacle.but(type_name=self.type_name, reason=self.reason).explain(self.path)


def find(roots: dict[str, Any], stayed: list[tuple[Any, Obstacle]], unknown: str) -> list[Finding]:
    """One for each, in order. `unknown` is the path of those that cannot be reached."""
    routes = paths.routes(roots, {id(value) for value, _ in stayed})
    return [_finding(routes.get(id(value)), why, unknown) for value, why in stayed]


def a_part_of(roots: dict[str, Any]) -> str:
    return f"A part of {next(iter(roots), 'it')}"


def distinct(findings: Iterable[Finding]) -> list[Finding]:
    """A library's object may hold several that stayed for one reason."""
    return list({(each.path, each.type_name, each.reason): each for each in findings}.values())


def to_outermost(route: Route) -> Route:
    """The route as far as the outermost library object below the last thing of the user's."""
    end = len(route)
    for position in reversed(range(len(route) - 1)):
        holder = route[position][1]
        if paths.is_code(holder) or origins.is_user_module(type(holder).__module__):
            break
        if not is_only_a_holder(holder):
            end = position + 1
    return route[:end]


def is_only_a_holder(value: Any) -> bool:
    bases = (origins.look_up(*name) for name in _OPEN_HOLDERS)
    return issubclass(type(value), (*_PLAIN_HOLDERS, *filter(None, bases)))


def _finding(route: Route | None, obstacle: Obstacle, unknown: str) -> Finding:
    if route is None:
        return Finding(unknown, obstacle.type_name, obstacle.reason, obstacle)
    trail, outermost = to_outermost(route)[-1]
    if outermost is route[-1][1]:
        return Finding(paths.spell(trail), obstacle.type_name, obstacle.reason, obstacle)
    # A fix that is particular to the part is of no use without its name.
    part = "a part of it" if obstacle.fix == GENERAL_FIX else paths.spell(route[-1][0])
    reason = f"{part} cannot be pickled: {obstacle.reason}"
    return Finding(paths.spell(trail), type(outermost).__qualname__, reason, obstacle)
