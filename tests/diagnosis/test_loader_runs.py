import random

import numpy as np
import pytest
import torch

from nbsafeloader.diagnosis import loader_runs
from nbsafeloader.loaders.simulation import switched_state


@pytest.mark.parametrize(
    ("held", "draw"),
    [
        (random.Random(0).random, lambda held: held()),
        (np.random.RandomState(0), lambda held: held.randn()),
        (np.random.default_rng(0), lambda held: held.random()),
        (np.random.Generator(np.random.Philox(0)), lambda held: held.random()),
        (torch.Generator(), lambda held: torch.rand(1, generator=held)),
    ],
)
def test_a_private_generator_is_found_and_wound_back(held, draw):
    others = [random.random, np.random.rand, torch.default_generator, random.SystemRandom()]
    ((path, generator),) = loader_runs.private_generators({"it": [held, *others]}).items()
    state, first = switched_state.get_rng_state(generator), draw(held)
    assert path == "it[0]" and switched_state.get_rng_state(generator) != state
    switched_state.set_rng_state(generator, state)
    assert draw(held) == first


def test_a_state_that_workers_share_is_not_a_fresh_seed():
    workers = {0: {"fresh": 1, "lost": 5, "kept": 7}, 1: {"fresh": 2, "lost": 5, "kept": 8}}
    notebook = {"fresh": 0, "lost": 0, "kept": 7}
    assert loader_runs.unreproducible_states(0, workers, notebook) == {"fresh": 1}


def test_only_a_generator_in_use_repeats():
    def run(**histories):
        return [
            dict(zip(histories, row, strict=True)) for row in zip(*histories.values(), strict=True)
        ]

    one = run(idle=[0, 0, 0], late=[0, 1, 2], seeded=[0, 5, 6])
    other = run(idle=[0, 0, 0], late=[0, 0, 1], seeded=[0, 7, 8])
    assert loader_runs.repeating_generators(one, other) == ["late"]
