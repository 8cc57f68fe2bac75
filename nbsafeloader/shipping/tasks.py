"""A pool pickles a task later, on a thread of its own, when a global may have been rebound."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Iterable, Iterator, Sequence
from types import FunctionType, MethodType
from typing import Any

from nbsafeloader.objects import origins, paths
from nbsafeloader.objects.steps import Call, Reduced
from nbsafeloader.shipping.code import implicit_globals, nested, references
from nbsafeloader.shipping.messages import ToRunningProcess
from nbsafeloader.shipping.pickler import Pickler
from nbsafeloader.shipping.reducers import reduces
from nbsafeloader.shipping.supplies import Supplies, Supply

_SEARCHED_ITEMS, _SEARCHED_DEPTH = 20, 5


def as_submitted(
    function: Any, arguments: Sequence[Any], supplies: Supplies, items: Any = ()
) -> Any:
    """Arrives as the task's function. Its code and globals are those of this moment.

    `items` is what a map goes over.
    """
    pickler = Pickler(destination := _Preparing(supplies))
    first = items[:_SEARCHED_ITEMS] if type(items) in (list, tuple) else ()
    bound = (function.args, function.keywords) if type(function) is functools.partial else ()
    along = _naming_what_pickles_use([bound, arguments, first])
    for definition in _definitions_in([function, *arguments, along]):
        with contextlib.suppress(Exception):  # it fails again, and the task's result says so
            pickler.reducer_override(definition)
    return _Submitted(function, along, destination.prepared) if destination.prepared else function


def _naming_what_pickles_use(values: list[Any]) -> FunctionType | None:
    """dill pickles a function without its globals, which it expects to find in `__main__`."""
    words = nested.words_about_main(values, _SEARCHED_DEPTH)
    names = implicit_globals.among(words) if words else ()
    return references.naming(origins.main_globals(), names) if names else None


class _Submitted:
    def __init__(self, function: Any, along: Any, prepared: dict[int, Supply]) -> None:
        self.function, self.along, self.prepared = function, along, prepared

    def __reduce__(self) -> Reduced:
        return operator.getitem, ([self.function, self.along], 0)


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
