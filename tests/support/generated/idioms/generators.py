"""Random streams. judging.py tells by itself which draws have been seeded."""

from .idiom import Idiom

_SEED_PYTHONS = (
    "_random.seed($number)",
    "_random.seed(2**100 + $number)",
    "_random.setstate(random.Random($number).getstate())",
    "_random = random.Random($number)",
)
_SEED_NUMPYS = (
    "_rng = np.random.default_rng($number)",
    "_rng = np.random.default_rng(2**127 + $number)",
    "_rng.bit_generator.state = np.random.default_rng($number).bit_generator.state",
)


def _stream(name, source, changes=(), **more):
    return Idiom(name, source, changes, is_random=True, **more)


IDIOMS = [
    _stream(
        "unseeded",
        """
        _random = random.Random()
        def observe(): return _random.random()
        """,
        _SEED_PYTHONS,
    ),
    _stream(
        "seeded_at_import",
        """
        _random = random.Random(0)
        def observe(): return _random.random()
        """,
        _SEED_PYTHONS,
    ),
    _stream(
        "made_at_first_use",
        """
        _random = None
        def observe():
            global _random
            if _random is None:
                _random = random.Random()
            return _random.random()
        """,
        ("_random = random.Random($number)",),
    ),
    _stream(
        "on_a_class",
        """
        class Transform:
            R = random.Random()
            def set_seed(self, seed): self.R = random.Random(seed)
        noise = Transform()
        def observe(): return noise.R.random()
        """,
        ("noise.set_seed($number)", "Transform.R.seed($number)"),
    ),
    _stream(
        "bound_method",
        """
        _random = random.Random()
        draw, reseed = _random.random, _random.seed
        def observe(): return draw()
        """,
        ("reseed($number)",),
    ),
    _stream(
        "reseeded_at_fork",
        """
        _random = random.Random()
        os.register_at_fork(after_in_child=_random.seed)
        def observe(): return _random.random()
        """,
        _SEED_PYTHONS[:3],
    ),
    _stream(
        "reseeded_by_pid",
        """
        _random, _owner = random.Random(), os.getpid()
        def observe():
            global _owner
            if _owner != os.getpid():
                _owner = os.getpid()
                _random.seed()
            return _random.random()
        """,
        _SEED_PYTHONS[:3],
        may_retire=True,
    ),
    _stream(
        "on_the_dataset",
        "def observe(held): return held.random()",
        ("held.seed($number)",),
        held="random.Random()",
    ),
    _stream(
        "also_on_the_dataset",
        """
        _random = random.Random(0)
        def observe(held): return held.random(), _random.random()
        """,
        _SEED_PYTHONS[:3],
        held="_random",
    ),
    _stream(
        "system",
        """
        _random = random.SystemRandom()
        def observe(): return _random.random(), uuid.uuid4().hex
        """,
    ),
    _stream(
        "numpy_unseeded",
        """
        _rng = np.random.default_rng()
        def observe(): return _rng.random()
        """,
        _SEED_NUMPYS,
    ),
    _stream(
        "numpy_seeded_at_import",
        """
        _rng = np.random.default_rng(0)
        def observe(): return _rng.random()
        """,
        _SEED_NUMPYS,
    ),
    _stream(
        "numpy_random_state",
        """
        class Transform:
            R = np.random.RandomState()
        noise = Transform()
        def observe(): return noise.R.rand()
        """,
        ("noise.R = np.random.RandomState($number)", "Transform.R.seed($number)"),
    ),
    _stream(
        "numpy_on_the_dataset",
        "def observe(held): return held.random()",
        ("held = np.random.default_rng($number)",),
        held="np.random.default_rng()",
    ),
]
