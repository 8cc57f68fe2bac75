"""Pieces of a pickle that do something when it is written or read."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

Reduced = Any  # what __reduce__ returns, or NotImplemented


class CallOnLoad:
    """Arrives as `function(*args)`."""

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self.function, self.args = function, args

    def __reduce__(self) -> Reduced:
        return self.function, self.args


class FallibleCallOnLoad(CallOnLoad):
    """A call that may fail where it arrives, and then gives a stand-in."""


class LazyValue:
    """Arrives as what `produce` returns at the moment when the pickler gets this far."""

    def __init__(self, produce: Callable[[], Any]) -> None:
        self.produce = produce

    def __reduce__(self) -> Reduced:
        return return_last, (self.produce(),)


class LazyList:
    """Arrives as a list. The items are asked for as they are written, and do not nest."""

    def __init__(self, items: Iterator[Any]) -> None:
        self.items = items

    def __reduce__(self) -> Reduced:
        return list, (), None, self.items


def return_last(*values: Any) -> Any:
    """The last value; the others were loaded for their effects."""
    return values[-1]


def with_step_before(step: Any, reduced: tuple[Any, ...]) -> Reduced:
    """Load `step`, then the object."""
    return _create, (step, *reduced[:2]), *reduced[2:]


def _create(_step: Any, create: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    return create(*args)


def with_steps_after(create: Callable[..., Any], args: tuple[Any, ...], *steps: Any) -> Reduced:
    """Create an object, then load `steps`, which may refer to it."""
    return create, args, steps, None, None, return_last
