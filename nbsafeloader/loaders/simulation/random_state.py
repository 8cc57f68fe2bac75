"""Read, set and seed the generators of random numbers of Python, NumPy and torch."""

from __future__ import annotations

import functools
import random
import sys
from typing import Any

from nbsafeloader.base import torch_private
from nbsafeloader.base.patches import beneath_ours
from nbsafeloader.loaders.simulation import swaps
from nbsafeloader.loaders.simulation.kinds import generator_behind, is_a
from nbsafeloader.memory import storages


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


def swap_of(generator: Any) -> swaps.Swap:
    read, write = (functools.partial(each, generator) for each in (state_of, set_state))
    return swaps.of_value(read, write)


def state_of(generator: Any) -> Any:
    """As plain data."""
    if isinstance(generator, random.Random):
        return generator.getstate()
    if is_a(generator, "torch", "Generator"):
        state = generator.get_state()
        return bytes(storages.bytes_of(state.untyped_storage()))
    is_legacy = is_a(generator, "numpy.random", "RandomState")
    return _without_arrays(generator.get_state(legacy=False) if is_legacy else generator.state)


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        beneath_ours(type(generator).setstate)(generator, state)  # or it would count as seeded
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
