"""Places that have two values, the notebook's and a simulated worker's, and hold one at a time."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import types
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from nbsafeloader.objects import attributes, origins
from nbsafeloader.shipping.code import classes
from nbsafeloader.shipping.state import parts

_ABSENT = object()


@dataclass(eq=False, slots=True)
class Swap:
    read: Callable[[], Any]
    write: Callable[[Any, Any], object]  # given the new value, and the one that the place holds
    other: Any  # the value that the place does not hold now


def exchange(swaps: Sequence[Swap]) -> None:
    """All are read before any is written, since two may overlap."""
    present = [swap.read() for swap in swaps]
    for swap, value in zip(swaps, present, strict=True):
        swap.write(swap.other, value)
        swap.other = value


def hand_over_unless(swap: Swap, holds: Callable[[Any], bool]) -> None:
    """Once `holds` is false of the worker's value, that value stays, as the notebook's too."""
    write, is_leaving = swap.write, itertools.cycle([False, True])
    is_handed_over = False

    def write_until(new: Any, old: Any) -> None:
        nonlocal is_handed_over
        is_handed_over |= next(is_leaving) and not holds(old)
        if not is_handed_over:
            write(new, old)

    swap.write = write_until


def without(swap: Swap, names: Collection[str]) -> Swap:
    """For a swap of named values."""

    def read() -> dict[str, Any]:
        return {name: value for name, value in swap.read().items() if name not in names}

    return Swap(read, swap.write, read()) if names else swap


def of_value(read: Callable[[], Any], write: Callable[[Any], object]) -> Swap:
    """For plain data, which is compared by equality."""
    return Swap(read, lambda new, old: new == old or write(new), read())


def of_items(container: Any) -> Swap:
    base = parts.base_among(type(container), (list, collections.deque, dict))

    def write(new: list[Any], old: list[Any]) -> None:
        if parts.are_same_items(new, old):
            return
        # Where it can, it assigns, since a loop on either side may be going through the container.
        keys = [key for key, _ in new]
        if base in (list, collections.deque) and len(new) == len(old):
            for position, (_, value) in enumerate(new):
                base.__setitem__(container, position, value)
        elif base is dict and parts.are_identical(keys, [key for key, _ in old]):
            for key, value in new:
                parts.set_item(container, key, value)
        else:
            parts.refill(container, new)

    return Swap(functools.partial(parts.items, container), write, parts.items(container))


def of_entries(namespace: Any, names: Collection[str] | None = None) -> Swap:
    """The entries of a mapping that have these names, or else all of them."""

    def read() -> dict[str, Any]:
        if names is None:
            return dict(namespace)
        return {name: namespace[name] for name in names if name in namespace}

    return _by_name(read, namespace.__setitem__, lambda name: namespace.pop(name, None))


def of_attributes(instance: Any, names: Collection[str] | None = None) -> Swap:
    namespace, slots = origins.namespace_of(instance), attributes.slots(type(instance))
    if not slots:
        return of_entries(namespace, names)

    def read() -> dict[str, Any]:
        held = attributes.held_by(instance).items()
        return {name: value for name, value in held if names is None or name in names}

    def delete(name: str) -> None:
        slots[name].__delete__(instance) if name in slots else namespace.pop(name)

    return _by_name(read, lambda name, value: attributes.put(instance, {name: value}), delete)


def of_class(cls: type) -> Swap:
    put, delete = functools.partial(classes.assign, cls), functools.partial(type.__delattr__, cls)
    return _by_name(vars(cls).copy, put, delete)


def of_fields(owner: types.CellType | types.FunctionType, *names: str) -> Swap:
    """Attributes that live in C, such as the contents of a cell."""

    def read() -> dict[str, Any]:
        with contextlib.suppress(ValueError):  # the cell is empty
            return {name: getattr(owner, name) for name in names}
        return {}

    return _by_name(read, functools.partial(setattr, owner), functools.partial(delattr, owner))


def _by_name(
    read: Callable[[], dict[str, Any]],
    put: Callable[[str, Any], object],
    delete: Callable[[str], object],
) -> Swap:
    def write(new: dict[str, Any], old: dict[str, Any]) -> None:
        for name in old.keys() - new.keys():
            delete(name)
        for name, value in new.items():
            if old.get(name, _ABSENT) is not value:
                put(name, value)

    return Swap(read, write, read())
