"""A pool pickles a task later, on a thread of its own, when a global may have been rebound."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Iterable, Iterator
from types import FunctionType, MethodType
from typing import Any

from nbsafeloader.objects import paths
from nbsafeloader.objects.steps import Call, Reduced
from nbsafeloader.shipping.messages import ToRunningProcess
from nbsafeloader.shipping.pickler import Pickler
from nbsafeloader.shipping.reducers import reduces
from nbsafeloader.shipping.supplies import Supplies, Supply


def as_submitted(function: Any, arguments: Iterable[Any], supplies: Supplies) -> Any:
    """Arrives as the task's function. Its code and globals are those of this moment."""
    pickler = Pickler(destination := _Preparing(supplies))
    for definition in _definitions_in([function, *arguments]):
        with contextlib.suppress(Exception):  # it fails again, and the task's result says so
            pickler.reducer_override(definition)
    return _Submitted(function, destination.prepared) if destination.prepared else function


class _Submitted:
    def __init__(self, function: Any, prepared: dict[int, Supply]) -> None:
        self.function, self.prepared = function, prepared

    def __reduce__(self) -> Reduced:
        return operator.getitem, ([self.function], 0)


@reduces(_Submitted, messages=True)
def _reduce_submitted(task: _Submitted, destination: Any) -> Reduced:
    destination.prepared.update(task.prepared)
    return task.__reduce__()


class _Preparing(ToRunningProcess):
    """Makes the supplies for a message that is not being sent yet."""

    def source(self, key_object: Any, content: Any) -> Call:
        return self.supply(key_object, content).step


def _definitions_in(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        if type(value) is functools.partial:
            yield from _definitions_in([value.func, *value.args, *value.keywords.values()])
        elif type(value) is MethodType:
            yield from _definitions_in([value.__func__, value.__self__])
        elif type(value) not in paths.ATOMS:
            yield value if issubclass(type(value), (FunctionType, type)) else type(value)
