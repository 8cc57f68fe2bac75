"""Generators of random numbers. One that an import would make anew, unseeded, is made anew."""

from __future__ import annotations

import random
from typing import Any

from nbsafeloader.objects import random_generators
from nbsafeloader.objects.steps import Reduced
from nbsafeloader.shipping.destination import Destination
from nbsafeloader.shipping.reducers import reduces


@reduces(random.Random, "numpy.random:BitGenerator", subclasses=True)
def reduce_engine(engine: Any, destination: Destination) -> Reduced:
    has_no_state = isinstance(engine, random.SystemRandom)
    if has_no_state or _gets_fresh_entropy(engine, destination):
        return type(engine), ()
    return NotImplemented


@reduces("numpy.random:RandomState")
def reduce_random_state(generator: Any, destination: Destination) -> Reduced:
    """Its own pickle would put the old state back into its new engine."""
    if not _gets_fresh_entropy(generator, destination):
        return NotImplemented
    return type(generator), (random_generators.engine_of(generator),)


def _gets_fresh_entropy(generator: Any, destination: Destination) -> bool:
    if not (destination.is_sending_globals and random_generators.is_unseeded(generator)):
        return False
    if "held engines" not in destination.scratch:
        destination.scratch["held engines"] = random_generators.engines_held_by(destination.roots)
    return id(random_generators.engine_of(generator)) not in destination.scratch["held engines"]
