"""Reducers for the random generators of `random` and NumPy.

An unseeded generator in a global gets fresh entropy in each child, as it would if the child
imported its module. Any other generator keeps its state.
"""

from __future__ import annotations

import random
from typing import Any

from nbsafeloader.base.objects import random_seeds
from nbsafeloader.base.pickle_steps import Reduced
from nbsafeloader.pickling.destination import Destination
from nbsafeloader.pickling.reducer_registry import reducer_for


@reducer_for(random.Random, "numpy.random:BitGenerator", subclasses=True)
def reduce_engine(engine: Any, destination: Destination) -> Reduced:
    has_no_state = isinstance(engine, random.SystemRandom)
    if has_no_state or _gets_fresh_entropy(engine, destination):
        return type(engine), ()
    return NotImplemented


@reducer_for("numpy.random:RandomState")
def reduce_random_state(generator: Any, destination: Destination) -> Reduced:
    """Send only the engine. A RandomState's own pickle would put the old state back into it."""
    if not _gets_fresh_entropy(generator, destination):
        return NotImplemented
    return type(generator), (random_seeds.engine_of(generator),)


def _gets_fresh_entropy(generator: Any, destination: Destination) -> bool:
    """Return whether `generator` is unseeded, and held by globals but not by the arguments."""
    if not (destination.is_sending_globals and random_seeds.is_unseeded(generator)):
        return False
    if "held engines" not in destination.scratch:
        destination.scratch["held engines"] = random_seeds.engines_held_by(destination.roots)
    return id(random_seeds.engine_of(generator)) not in destination.scratch["held engines"]
