"""The parts of an object that weigh most, by an estimate whose cost no container's size decides."""

from __future__ import annotations

import contextlib
import itertools
import pickle
import sys
from typing import Any, NamedTuple

from nbsafeloader.objects import origins, paths

_CROWDED = 50
_DEEPEST = 8
_SAMPLED = 20


class Weighed(NamedTuple):
    size: float
    trail: Any
    value: Any


def parts_by_size(roots: dict[str, Any], most: int) -> list[Weighed]:
    """Open up objects and short containers, until there are `most` parts, and weigh those whole."""
    weighed, seen = [], set[int]()
    queue: list[tuple[Any, Any, int]] = [((None, ("{}", k)), v, 0) for k, v in roots.items()]
    for trail, value, depth in queue:
        if id(value) in seen:
            continue
        seen.add(id(value))
        may_open = depth < _DEEPEST and len(queue) < most and not _has_its_own_form(type(value))
        if inside := paths.few_parts(value, _CROWDED) if may_open else None:
            queue += [((trail, step), part, depth + 1) for step, part in inside]
        else:
            weighed.append(Weighed(estimate(value, most), trail, value))
    return sorted(weighed, key=lambda part: part.size, reverse=True)


def _has_its_own_form(kind: type) -> bool:
    """As a DataFrame or a model has. The paths inside it would mean nothing to the user."""
    libraries = (each for each in kind.__mro__[:-1] if not origins.is_user_module(each.__module__))
    return any("__getstate__" in vars(each) for each in libraries)


def pickles_to_more_than(limit: int, value: Any) -> bool:
    """For what no walk can weigh, such as a DataFrame. The pickler is stopped at the limit."""
    meter = _Meter(limit)
    with contextlib.suppress(Exception):  # then what has been counted is all that is known
        pickle.Pickler(meter, 5, buffer_callback=meter.write).dump(value)
    return meter.room < 0


class _Meter:
    def __init__(self, room: int) -> None:
        self.room = room

    def write(self, data: Any) -> None:
        self.room -= memoryview(data).nbytes
        if self.room < 0:
            raise OverflowError


def estimate(value: Any, most: int = 1000) -> float:
    """Roughly how many bytes `value` holds, from a look at no more than `most` of its parts."""
    return _estimate(value, [most])


def _estimate(value: Any, budget: list[int], depth: int = 0) -> float:
    """A container's first items stand for all."""
    if type(value) in paths.ATOMS:
        return sys.getsizeof(value)
    budget[0] -= 1
    if paths.is_code(value) or budget[0] < 0 or depth > _DEEPEST:
        return 0
    is_container = isinstance(value, list | tuple | dict | set)
    first = list(itertools.islice(paths.all_parts(value), _SAMPLED if is_container else _CROWDED))
    inside = sum(_estimate(part, budget, depth + 1) for _, part in first)
    return paths.own_size(value) + inside * (max(len(value) / _SAMPLED, 1) if is_container else 1)
