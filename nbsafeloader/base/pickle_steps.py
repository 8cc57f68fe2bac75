"""Building blocks for reducers, which make a pickle do something as it is written or loaded.

A *step* is an object that is put into a pickle only for the effect of loading it, usually a
`CallOnLoad`. Pickle works in order, so a step's place decides when it runs in the receiver.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

Reduced = Any  # what __reduce__ returns, or NotImplemented


class CallOnLoad:
    """Unpickles as the result of `function(*args)`, called in the process that loads it."""

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self.function, self.args = function, args

    def __reduce__(self) -> Reduced:
        return self.function, self.args


class FallibleCallOnLoad(CallOnLoad):
    """A CallOnLoad that may fail in the receiver, which then gets a placeholder instead.

    The pickler writes an exact CallOnLoad as it is, but guards this subclass like any other object.
    """


class LazyValue:
    """Pickles as the result of `produce()`, which is called only when the pickler gets here."""

    def __init__(self, produce: Callable[[], Any]) -> None:
        self.produce = produce

    def __reduce__(self) -> Reduced:
        return return_last, (self.produce(),)


class LazyList:
    """Pickles as a list, whose items are taken from an iterator while they are written.

    The items are written one after another, so their number adds nothing to the pickler's
    recursion.
    """

    def __init__(self, items: Iterator[Any]) -> None:
        self.items = items

    def __reduce__(self) -> Reduced:
        return list, (), None, self.items


def with_step_before(step: Any, reduced: tuple[Any, ...]) -> Reduced:
    """Extend the `__reduce__` value `reduced`, so that `step` is loaded before the object."""
    return _create, (step, *reduced[:2]), *reduced[2:]


def with_steps_after(create: Callable[..., Any], args: tuple[Any, ...], *steps: Any) -> Reduced:
    """Return a `__reduce__` value that calls `create(*args)`, and then loads `steps`.

    The steps may refer to the new object. They are passed as its state, to a setter that ignores
    them.
    """
    return create, args, steps, None, None, return_last


def return_last(*values: Any) -> Any:
    """Return the last argument. In a pickle, the earlier ones are steps, loaded before it."""
    return values[-1]


def _create(_step: Any, create: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    return create(*args)
