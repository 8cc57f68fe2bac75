"""Random generators: the global ones, and the private ones that a dataset holds."""

from __future__ import annotations

import itertools
import random
import sys
import types
from collections.abc import Mapping, Sequence
from typing import Any

from nbsafeloader.diagnosis.contents import is_a
from nbsafeloader.objects import paths

_SEARCHED_PARTS = 10_000

States = dict[str, Any]  # plain data, by each generator's path


def shared() -> dict[str, Any]:
    """Those that torch seeds in a worker."""
    found = {"random": _owner(random.random), "torch": sys.modules["torch"].default_generator}
    if numpy := sys.modules.get("numpy"):
        found["numpy.random"] = numpy.random.get_state.__self__
    return found


def seed_shared(seed: int) -> None:
    random.seed(seed)
    sys.modules["torch"].default_generator.manual_seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed % 2**32)


def private(roots: dict[str, Any]) -> dict[str, Any]:
    found, known = {}, set(map(id, shared().values()))
    for trail, part in itertools.islice(paths.walk(roots), _SEARCHED_PARTS):
        if (generator := behind(part)) is not None and id(generator) not in known:
            known.add(id(generator))
            found[paths.spell(trail)] = generator
    return found


def behind(value: Any) -> Any:
    """The generator that `value` is, or is a method of, or None."""
    value = _owner(value)
    if type(value) in (dict, list, tuple):  # most of a large dataset
        return None
    if is_a(value, "numpy.random", "Generator"):
        return value.bit_generator
    is_generator = (
        (is_a(value, "random", "Random") and not is_a(value, "random", "SystemRandom"))
        or is_a(value, "torch", "Generator")
        or is_a(value, "numpy.random", "RandomState")
        or is_a(value, "numpy.random", "BitGenerator")
    )
    return value if is_generator else None


def states_of(generators: Mapping[str, Any]) -> States:
    return {path: state_of(generator) for path, generator in generators.items()}


def state_of(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if is_a(generator, "torch", "Generator"):
        return bytes(generator.get_state().tolist())
    is_legacy = is_a(generator, "numpy.random", "RandomState")
    return _without_arrays(generator.get_state(legacy=False) if is_legacy else generator.state)


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif is_a(generator, "torch", "Generator"):
        torch = sys.modules["torch"]
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif is_a(generator, "numpy.random", "RandomState"):
        generator.set_state(state)
    else:
        generator.state = state


def seeded_afresh(worker: int, in_workers: Mapping[int, States], in_notebook: States) -> States:
    """The states that a worker took from somewhere that the notebook cannot, such as its pid.

    A state that two workers have in common is no chance: it was lost on the way, and must show.
    """
    others = [states for number, states in in_workers.items() if number != worker]
    return {
        path: state
        for path, state in in_workers.get(worker, {}).items()
        if in_notebook.get(path, state) != state
        and all(states.get(path) != state for states in others)
    }


def repeated(one: Sequence[States], other: Sequence[States]) -> list[str]:
    """The generators that passed through the same state in two runs, other than by lying idle.

    A run has the states before its first sample, and after each one.
    """

    def reached(run: Sequence[States], path: str) -> list[Any]:
        return [states[path] for states in run if states.get(path) not in (None, run[0].get(path))]

    return [
        path
        for path in one[-1]
        if any(state in reached(other, path) for state in reached(one, path))
    ]


def _owner(value: Any) -> Any:
    return value.__self__ if type(value) is types.BuiltinMethodType else value


def _without_arrays(state: Any) -> Any:
    if isinstance(state, dict):
        return {name: _without_arrays(part) for name, part in state.items()}
    return state.tolist() if is_a(state, "numpy", "ndarray") else state
