import pickle
import random

import numpy as np
import pytest

from nbsafeloader.base.objects import random_seeds
from nbsafeloader.base.objects.random_seeds import engine_of, is_unseeded
from nbsafeloader.base.patches import Patches

ENGINES = [np.random.PCG64, np.random.MT19937, np.random.Philox, np.random.SFC64]


@pytest.fixture(autouse=True)
def tracked(monkeypatch):
    monkeypatch.setattr(random_seeds, "_MOST_CHUNKS", 4)
    with Patches() as patches:
        random_seeds.track_seeding(patches)
        yield


@pytest.mark.parametrize("kind", ENGINES)
def test_a_numpy_generator_stays_unseeded_until_its_state_is_set(kind):
    generator = np.random.Generator(kind())
    for count in (0, 1, 0, 100_000, 3):
        generator.normal(size=count)
        assert is_unseeded(generator) and is_unseeded(generator.random)
    generator.bit_generator.state = kind(7).state
    assert not is_unseeded(generator)


@pytest.mark.parametrize("seed", [0, 2**64 + 1, 2**127 + 12345])
def test_a_seed_of_any_size_is_a_seed(seed):
    assert not is_unseeded(np.random.default_rng(seed)) and not is_unseeded(random.Random(seed))


def test_a_python_generator_follows_its_last_seeding():
    generator, seen = random.Random(), []
    steps = generator.random, lambda: generator.seed(a=1), generator.seed
    for step in (*steps, lambda: generator.setstate(generator.getstate())):
        step()
        seen.append(is_unseeded(generator))
    assert seen == [True, False, True, False]


@pytest.mark.parametrize("make", [random.Random, np.random.default_rng, np.random.RandomState])
def test_reseeding_gives_other_numbers_to_whoever_holds_it(make):
    generator = make()
    twin = pickle.loads(pickle.dumps(generator))
    random_seeds.reseed(engine_of(generator))
    assert generator.random() != twin.random() and is_unseeded(generator)


def test_an_older_generator_is_presumed_unseeded_only_if_no_code_has_seeded():
    for may_have_seeded in (True, False):
        generator = random.Random(1)  # as one whose seeding nobody saw
        with Patches() as patches:
            random_seeds.track_seeding(patches, may_have_seeded)
        assert not is_unseeded(generator)
        assert random_seeds.presume_unseeded(generator) != may_have_seeded


def test_the_entropy_of_generators_that_have_gone_is_let_go():
    kept = np.random.default_rng()
    for _ in range(2500):
        np.random.SeedSequence()
    assert len(random_seeds.this_process.seeds.entropy) <= 1000 and is_unseeded(kept)
