"""Lay a value that has not arrived whole over the one that its module's file has made.

The file's own handles stay, and so do the flags that say whether they have been set up.
"""

from __future__ import annotations

from collections.abc import Iterable
from types import FunctionType
from typing import Any

from nbsafeloader.objects import assignments, attributes, origins, paths
from nbsafeloader.shipping.standins import StandIn

_SEARCHED_PARTS, _DEEPEST = 200, 4
# A copy of one of these would not be the one that the file's threads use.
_MACHINERY = ("threading", "_thread", "queue", "_queue", "multiprocessing", "asyncio", "socket")


def lay_over(made: Any, sent: Any, depth: int = _DEEPEST) -> None:
    """In place, since the file's other objects hold `made`."""
    if type(sent) is StandIn or type(sent).__qualname__ != type(made).__qualname__ or not depth:
        return
    is_table = issubclass(type(made), dict)
    own, theirs = (dict(each) if is_table else attributes.held_by(each) for each in (made, sent))
    lacking = [key for key, part in theirs.items() if _has_a_stand_in(part)]
    for key in lacking:
        lay_over(own.get(key), theirs[key], depth - 1)
    methods = (member for base in type(sent).__mro__ for member in vars(base).values())
    kept = {*lacking, *flags_of(lacking, methods)}
    settings = {
        key: part
        for key, part in theirs.items()
        if key not in kept and not origins.within(type(part).__module__, _MACHINERY)
    }
    made.update(settings) if is_table else attributes.put(made, settings)


def flags_of(names: Iterable[Any], neighbours: Iterable[Any]) -> set[str]:
    """The initialisation flags that these functions set as they assign one of `names`."""
    own = (f for f in neighbours if type(f) is FunctionType and f.__name__ != "__init__")
    summaries = [assignments.summary(function.__code__) for function in own]
    tested = {name for each in summaries for name in each.tested}
    return tested & {
        flag
        for each in summaries
        if not each.assigned.keys().isdisjoint(names)
        for flag, values in each.assigned.items()
        if assignments.ARGUMENT not in values
    }


def _has_a_stand_in(value: Any) -> bool:
    return any(
        type(part) is StandIn
        for part in paths.nearby({"": value}, _SEARCHED_PARTS, through_code=False)
    )
