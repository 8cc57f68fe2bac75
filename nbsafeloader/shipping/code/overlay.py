"""Give a value that has not arrived whole the handles that its module's file has made here.

The flags that say whether those have been set up stay the file's too. A handle that a cell has
assigned is another than the file's, so it stays a stand-in.
"""

from __future__ import annotations

import collections
from collections.abc import Iterable
from types import MethodType
from typing import Any

from nbsafeloader.objects import attributes, guarded_code, origins, paths
from nbsafeloader.shipping.standins import StandIn, obstacle_of

_SEARCHED_PARTS = 200
# A copy of one of these would not be the one that the file's threads use.
_MACHINERY = ("threading", "_thread", "queue", "_queue", "multiprocessing", "asyncio", "socket")


def laid_over(made: Any, sent: Any, outer: tuple[int, ...] = ()) -> Any:
    """`made`, changed to match `sent` but for its handles. In place, since others may hold it."""
    if type(sent) is StandIn:
        return sent if obstacle_of(sent).is_assigned else made
    if _label(sent) != _label(made) or id(sent) in outer:
        return sent if id(sent) not in outer and _is_assigned(sent) else made
    if type(sent) is MethodType:
        owner = laid_over(made.__self__, sent.__self__, outer)
        return MethodType(sent.__func__, owner)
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


def has_a_stand_in(value: Any) -> bool:
    return bool(_stand_ins_in(value))


def _entries(
    made: dict[Any, Any], sent: dict[Any, Any], methods: Iterable[Any], outer: tuple[int, ...]
) -> dict[Any, Any]:
    """A handle that the file has not made is left out, so that its code opens one."""
    lacking = {key for key, part in sent.items() if has_a_stand_in(part)}
    flags = guarded_code.going_with(lacking, methods)
    found = {}
    for key, part in sent.items():
        if key in lacking and key in made:
            found[key] = laid_over(made[key], part, outer)
        elif key in made and (key in flags or origins.within(type(part).__module__, _MACHINERY)):
            found[key] = made[key]
        elif key not in flags and (key not in lacking or _is_assigned(part)):
            found[key] = part
    # The file's handles may have other keys, such as serial numbers.
    return found if lacking <= found.keys() else {**made, **found}


def _elements(made: Any, sent: Any, outer: tuple[int, ...]) -> list[Any]:
    """Handles are paired in order by their class, since others may have been put among them."""
    unpaired, found = dict(enumerate(made)), []
    for index, part in enumerate(sent):
        if not has_a_stand_in(part):
            found.append(part)
            continue
        alike = (at for at, each in unpaired.items() if _label(each) == _label(part))
        if (at := next(alike, index if len(made) == len(sent) else None)) in unpaired:
            found.append(laid_over(unpaired.pop(at), part, outer))
        elif _is_assigned(part):
            found.append(part)
    return found


def _label(value: Any) -> tuple[str, str]:
    if type(value) is StandIn:
        return obstacle_of(value).label
    return str(type(value).__module__), type(value).__qualname__


def _is_assigned(value: Any) -> bool:
    return any(obstacle_of(each).is_assigned for each in _stand_ins_in(value))


def _stand_ins_in(value: Any) -> list[StandIn]:
    if type(value) in paths.ATOMS or paths.is_code(value):
        return []
    nearby = paths.nearby({"": value}, _SEARCHED_PARTS, through_code=False)
    return [part for part in nearby if type(part) is StandIn]
