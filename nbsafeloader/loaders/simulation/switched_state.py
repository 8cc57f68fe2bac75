"""Places that have two values, the notebook's and a simulated worker's, and hold one at a time.

Read, set and seed the generators of random numbers of Python, NumPy and torch.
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

from nbsafeloader.base import torch_private
from nbsafeloader.base.objects import attributes, origins
from nbsafeloader.base.patches import unwrap_patch
from nbsafeloader.libraries import raw_access
from nbsafeloader.loaders.simulation.copier import generator_behind, is_a
from nbsafeloader.memory import storages
from nbsafeloader.pickling import classes

_ABSENT = object()


@dataclass(eq=False, slots=True)
class SwitchedValue:
    read: Callable[[], Any]
    write: Callable[[Any, Any], object]  # given the new value, and the one that the place holds
    other: Any  # the value that the place does not hold now


def switch_all(swaps: Sequence[SwitchedValue]) -> None:
    """All are read before any is written, since two may overlap."""
    present = [swap.read() for swap in swaps]
    for swap, value in zip(swaps, present, strict=True):
        swap.write(swap.other, value)
        swap.other = value


def hand_over_unless(swap: SwitchedValue, holds: Callable[[Any], bool]) -> None:
    """Once `holds` is false of the worker's value, that value stays, as the notebook's too."""
    write, is_leaving = swap.write, itertools.cycle([False, True])
    is_handed_over = False

    def write_until(new: Any, old: Any) -> None:
        nonlocal is_handed_over
        is_handed_over |= next(is_leaving) and not holds(old)
        if not is_handed_over:
            write(new, old)

    swap.write = write_until


def without(swap: SwitchedValue, names: Collection[str]) -> SwitchedValue:
    """For a swap of named values."""

    def read() -> dict[str, Any]:
        return {name: value for name, value in swap.read().items() if name not in names}

    return SwitchedValue(read, swap.write, read()) if names else swap


def of_value(read: Callable[[], Any], write: Callable[[Any], object]) -> SwitchedValue:
    """For plain data, which is compared by equality."""
    return SwitchedValue(read, lambda new, old: new == old or write(new), read())


def of_items(container: Any) -> SwitchedValue:
    base = raw_access.base_among(type(container), (list, collections.deque, dict))

    def write(new: list[Any], old: list[Any]) -> None:
        if raw_access.are_same_items(new, old):
            return
        # Where it can, it assigns, since a loop on either side may be going through the container.
        keys = [key for key, _ in new]
        if base in (list, collections.deque) and len(new) == len(old):
            for position, (_, value) in enumerate(new):
                base.__setitem__(container, position, value)
        elif base is dict and raw_access.are_identical(keys, [key for key, _ in old]):
            for key, value in new:
                raw_access.set_item(container, key, value)
        else:
            raw_access.refill(container, new)

    return SwitchedValue(
        functools.partial(raw_access.items, container), write, raw_access.items(container)
    )


def of_entries(namespace: Any, names: Collection[str] | None = None) -> SwitchedValue:
    """The entries of a mapping that have these names, or else all of them."""

    def read() -> dict[str, Any]:
        if names is None:
            return dict(namespace)
        return {name: namespace[name] for name in names if name in namespace}

    return _by_name(read, namespace.__setitem__, lambda name: namespace.pop(name, None))


def of_attributes(instance: Any, names: Collection[str] | None = None) -> SwitchedValue:
    namespace, slots = origins.namespace_of(instance), attributes.slot_descriptors(type(instance))
    if not slots:
        return of_entries(namespace, names)

    def read() -> dict[str, Any]:
        held = attributes.read_all(instance).items()
        return {name: value for name, value in held if names is None or name in names}

    def delete(name: str) -> None:
        slots[name].__delete__(instance) if name in slots else namespace.pop(name)

    return _by_name(read, lambda name, value: attributes.write(instance, {name: value}), delete)


def of_class(cls: type) -> SwitchedValue:
    put, delete = (
        functools.partial(classes.set_class_attribute, cls),
        functools.partial(type.__delattr__, cls),
    )
    return _by_name(vars(cls).copy, put, delete)


def of_fields(owner: types.CellType | types.FunctionType, *names: str) -> SwitchedValue:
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
) -> SwitchedValue:
    def write(new: dict[str, Any], old: dict[str, Any]) -> None:
        for name in old.keys() - new.keys():
            delete(name)
        for name, value in new.items():
            if old.get(name, _ABSENT) is not value:
                put(name, value)

    return SwitchedValue(read, write, read())


def global_generators() -> dict[str, Any]:
    """Those that torch seeds in a worker, by name, other than those of GPUs."""
    torch = sys.modules["torch"]
    found = {"random": generator_behind(random.random), "torch": torch.default_generator}
    if numpy := sys.modules.get("numpy"):
        found["numpy.random"] = numpy.random.get_state.__self__
    return found


def seed_as_worker(seed: int, number: int) -> None:
    """As torch does in the worker of that number, whose `get_worker_info().seed` is `seed`."""
    random.seed(seed)
    sys.modules["torch"].manual_seed(seed)
    if numpy := sys.modules.get("numpy"):
        derive = torch_private.NUMPY_SEED.find()
        numpy.random.seed(derive(seed - number, number) if derive else seed % 2**32)


def of_generator(generator: Any) -> SwitchedValue:
    read, write = (functools.partial(each, generator) for each in (get_rng_state, set_rng_state))
    return of_value(read, write)


def get_rng_state(generator: Any) -> Any:
    """As plain data."""
    if isinstance(generator, random.Random):
        return generator.getstate()
    if is_a(generator, "torch", "Generator"):
        state = generator.get_state()
        return bytes(storages.bytes_of(state.untyped_storage()))
    is_legacy = is_a(generator, "numpy.random", "RandomState")
    return _without_arrays(generator.get_state(legacy=False) if is_legacy else generator.state)


def set_rng_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        unwrap_patch(type(generator).setstate)(generator, state)  # or it would count as seeded
    elif is_a(generator, "torch", "Generator"):
        torch = sys.modules["torch"]
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif is_a(generator, "numpy.random", "RandomState"):
        generator.set_state(state)
    else:
        generator.state = state


def _without_arrays(state: Any) -> Any:
    if isinstance(state, dict):
        return {name: _without_arrays(part) for name, part in state.items()}
    return state.tolist() if is_a(state, "numpy", "ndarray") else state
