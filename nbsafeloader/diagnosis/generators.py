"""Find the generators of random numbers that a dataset holds, and tell what their states mean."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from nbsafeloader.loaders.simulation.kinds import generator_behind
from nbsafeloader.loaders.simulation.random_state import global_generators, state_of
from nbsafeloader.objects import paths

_SEARCHED_PARTS = 10_000

States = dict[str, Any]  # plain data, by each generator's path


def private(roots: dict[str, Any]) -> dict[str, Any]:
    found, known = {}, set(map(id, global_generators().values()))
    for trail, part in itertools.islice(paths.walk(roots), _SEARCHED_PARTS):
        if (generator := generator_behind(part)) is not None and id(generator) not in known:
            known.add(id(generator))
            found[paths.spell(trail)] = generator
    return found


def in_use(roots: dict[str, Any]) -> dict[str, Any]:
    return global_generators() | private(roots)


def states_of(generators: Mapping[str, Any]) -> States:
    return {path: state_of(generator) for path, generator in generators.items()}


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
