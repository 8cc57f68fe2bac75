"""State that has two values, the notebook's and a simulated worker's, and holds one at a time.

This works like a context switch between threads. Each `of_...` function returns a `SwitchedValue`
for one kind of state, with both values equal at first, and `switch_all` exchanges them.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import random
import sys
import types
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from nbsafeloader.base.objects import attributes, origins
from nbsafeloader.base.patches import unwrap_patch
from nbsafeloader.libraries import raw_access
from nbsafeloader.libraries.raw_access import ABSENT
from nbsafeloader.loaders.simulation.copier import generator_behind, is_a
from nbsafeloader.memory import storages


@dataclass(eq=False, slots=True)
class SwitchedValue:
    """How to read and write one piece of state, with the value that is not in place now.

    The value of named state, such as attributes or globals, is a dict from name to object.
    """

    read: Callable[[], Any]
    write: Callable[[Any, Any], object]  # it is given the new value and the current one
    inactive: Any


def switch_all(values: Sequence[SwitchedValue]) -> None:
    """Exchange the current and the inactive value of each."""
    current = [each.read() for each in values]  # all before any write, since two may overlap
    for each, value in zip(values, current, strict=True):
        each.write(each.inactive, value)
        each.inactive = value


def switch_only_while(switched: SwitchedValue, condition: Callable[[Any], bool]) -> None:
    """Stop switching once `condition` is false of the worker's value. Both sides then share it."""
    write, is_switching_out = switched.write, itertools.cycle([False, True])
    is_shared = False

    def write_unless_shared(new: Any, old: Any) -> None:
        nonlocal is_shared
        is_shared |= next(is_switching_out) and not condition(old)
        if not is_shared:
            write(new, old)

    switched.write = write_unless_shared


def excluding(switched: SwitchedValue, names: Collection[str]) -> SwitchedValue:
    """Return named state without `names`, which both sides then share."""

    def read() -> dict[str, Any]:
        return {name: value for name, value in switched.read().items() if name not in names}

    return SwitchedValue(read, switched.write, read()) if names else switched


def of_plain_data(read: Callable[[], Any], write: Callable[[Any], object]) -> SwitchedValue:
    """Switch data that can be compared with `==`. It is written only if the two values differ."""
    return SwitchedValue(read, lambda new, old: new == old or write(new), read())


def of_items(container: Any) -> SwitchedValue:
    """Switch the items of a built-in container, or of a subclass of one."""
    base = raw_access.base_among(type(container), (list, collections.deque, dict))
    read = functools.partial(raw_access.items, container)

    def write(new: list[Any], old: list[Any]) -> None:
        if raw_access.are_same_items(new, old):
            return
        # Assign where possible, since a loop on either side may be going through the container.
        keys = [key for key, _ in new]
        if base in (list, collections.deque) and len(new) == len(old):
            for position, (_, value) in enumerate(new):
                base.__setitem__(container, position, value)
        elif base is dict and raw_access.are_identical(keys, [key for key, _ in old]):
            for key, value in new:
                raw_access.set_item(container, key, value)
        else:
            raw_access.refill(container, new)

    return SwitchedValue(read, write, read())


def of_entries(namespace: Any, names: Collection[str] | None = None) -> SwitchedValue:
    """Switch the entries of a dict, such as a module's globals: those in `names`, or else all."""

    def read() -> dict[str, Any]:
        if names is None:
            return dict(namespace)
        return {name: namespace[name] for name in names if name in namespace}

    def put(name: str, value: Any) -> None:
        if value is ABSENT:
            namespace.pop(name, None)  # a switch that overlaps this one may have removed it
        else:
            namespace[name] = value

    return _of_named(read, put)


def of_attributes(instance: Any, names: Collection[str] | None = None) -> SwitchedValue:
    """Switch an instance's attributes, with its slots: those in `names`, or else all."""
    if not attributes.slot_descriptors(type(instance)):
        return of_entries(origins.namespace_of(instance), names)

    def read() -> dict[str, Any]:
        held = attributes.read_all(instance).items()
        return {name: value for name, value in held if names is None or name in names}

    return _of_named(read, functools.partial(raw_access.set_attribute, instance))


def of_class(cls: type) -> SwitchedValue:
    return _of_named(vars(cls).copy, functools.partial(raw_access.set_attribute, cls))


def of_fields(owner: types.CellType | types.FunctionType, *names: str) -> SwitchedValue:
    """Switch attributes that are stored in C, such as `cell_contents` or `__defaults__`."""

    def read() -> dict[str, Any]:
        with contextlib.suppress(ValueError):  # the cell is empty
            return {name: getattr(owner, name) for name in names}
        return {}

    def put(name: str, value: Any) -> None:
        delattr(owner, name) if value is ABSENT else setattr(owner, name, value)

    return _of_named(read, put)


def of_generator(generator: Any) -> SwitchedValue:
    read, write = (functools.partial(each, generator) for each in (get_rng_state, set_rng_state))
    return of_plain_data(read, write)


def global_generators() -> dict[str, Any]:
    """Return, by name, the random generators that torch seeds in a worker, except those of GPUs."""
    torch = sys.modules["torch"]
    found = {"random": generator_behind(random.random), "torch": torch.default_generator}
    if numpy := sys.modules.get("numpy"):
        found["numpy.random"] = numpy.random.get_state.__self__
    return found


def get_rng_state(generator: Any) -> Any:
    """Return the state of a Python, NumPy or torch generator, as data that `==` can compare."""
    if isinstance(generator, random.Random):
        return generator.getstate()
    if is_a(generator, "torch", "Generator"):
        state = generator.get_state()
        return bytes(storages.bytes_of(state.untyped_storage()))
    is_legacy = is_a(generator, "numpy.random", "RandomState")
    return _arrays_to_lists(generator.get_state(legacy=False) if is_legacy else generator.state)


def set_rng_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        # Our patch on `setstate` would take this for seeding by the user.
        unwrap_patch(type(generator).setstate)(generator, state)
    elif is_a(generator, "torch", "Generator"):
        torch = sys.modules["torch"]
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif is_a(generator, "numpy.random", "RandomState"):
        generator.set_state(state)
    else:
        generator.state = state


def _of_named(read: Callable[[], dict[str, Any]], put: Callable[[str, Any], None]) -> SwitchedValue:
    """As with `raw_access.set_attribute`, `put` deletes a name if it is given ABSENT."""

    def write(new: dict[str, Any], old: dict[str, Any]) -> None:
        for name in old.keys() - new.keys():
            put(name, ABSENT)
        for name, value in new.items():
            if old.get(name, ABSENT) is not value:
                put(name, value)

    return SwitchedValue(read, write, read())


def _arrays_to_lists(state: Any) -> Any:
    if isinstance(state, dict):
        return {name: _arrays_to_lists(part) for name, part in state.items()}
    return state.tolist() if is_a(state, "numpy", "ndarray") else state
