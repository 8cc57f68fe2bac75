"""Give a value that has not arrived whole the handles that its module's file has made here.

The flags that say whether those have been set up stay the file's too.
"""

from __future__ import annotations

import collections
from collections.abc import Iterable
from types import FunctionType
from typing import Any

from nbsafeloader.objects import assignments, attributes, origins, paths
from nbsafeloader.shipping.standins import StandIn, obstacle_of

_SEARCHED_PARTS = 200
# A copy of one of these would not be the one that the file's threads use.
_MACHINERY = ("threading", "_thread", "queue", "_queue", "multiprocessing", "asyncio", "socket")


def laid_over(made: Any, sent: Any, outer: tuple[int, ...] = ()) -> Any:
    """`made`, changed to match `sent` but for its handles. In place, since others may hold it."""
    if type(sent) is StandIn or _label(sent) != _label(made) or id(sent) in outer:
        return made
    outer = (*outer, id(sent))
    if issubclass(type(made), tuple):
        return tuple.__new__(type(sent), _elements(made, sent, outer))
    if issubclass(type(made), dict):
        entries = _entries(dict(made), dict(sent), (), outer)
        made.clear()
        made.update(entries)
    elif issubclass(type(made), (list, set, collections.deque)):
        elements = _elements(made, sent, outer)
        made.clear()
        (made.update if issubclass(type(made), set) else made.extend)(elements)
    own, methods = attributes.held_by(made), attributes.methods_of(type(sent).__mro__)
    attributes.put(made, held := _entries(own, attributes.held_by(sent), methods, outer))
    if not any(map(attributes.pickles_itself, type(sent).__mro__[:-1])):  # or it drops some
        for name in own.keys() - held.keys():
            object.__delattr__(made, name)
    return made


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


def _entries(
    made: dict[Any, Any], sent: dict[Any, Any], methods: Iterable[Any], outer: tuple[int, ...]
) -> dict[Any, Any]:
    """A handle that the file has not made is left out, so that its code opens one."""
    lacking = {key for key, part in sent.items() if _has_a_stand_in(part)}
    flags = flags_of(lacking, methods) if lacking else ()
    found = {}
    for key, part in sent.items():
        if key in lacking or key in flags:
            if key in made:
                found[key] = laid_over(made[key], part, outer) if key in lacking else made[key]
        else:
            is_machinery = origins.within(type(part).__module__, _MACHINERY)
            found[key] = made.get(key, part) if is_machinery else part
    return found


def _elements(made: Any, sent: Any, outer: tuple[int, ...]) -> list[Any]:
    """Handles are paired in order by their class, since others may have been put among them."""
    unpaired, found = dict(enumerate(made)), []
    for index, part in enumerate(sent):
        if not _has_a_stand_in(part):
            found.append(part)
            continue
        alike = (at for at, each in unpaired.items() if _label(each) == _label(part))
        if (at := next(alike, index if len(made) == len(sent) else None)) in unpaired:
            found.append(laid_over(unpaired.pop(at), part, outer))
    return found


def _label(value: Any) -> tuple[str, str]:
    if type(value) is StandIn:
        return obstacle_of(value).label
    return str(type(value).__module__), type(value).__qualname__


def _has_a_stand_in(value: Any) -> bool:
    return type(value) not in paths.ATOMS and any(
        type(part) is StandIn
        for part in paths.nearby({"": value}, _SEARCHED_PARTS, through_code=False)
    )
