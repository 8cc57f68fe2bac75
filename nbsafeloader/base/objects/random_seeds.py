"""Find the random generators that nobody seeded, so that each child can get fresh entropy.

A copy of an *unseeded* generator would repeat its numbers in every worker and epoch. Its state does
not show where its seed came from, so `track_seeding` records that as it happens. An *engine* is the
object with the state: a `random.Random`, or a NumPy bit generator. This file also recognises a
`worker_init_fn` that does nothing but seed.
"""

from __future__ import annotations

import collections
import copy
import dis
import functools
import gc
import itertools
import random
import sys
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType
from typing import Any

from nbsafeloader.base.objects import object_graph, origins
from nbsafeloader.base.patches import Patches, when_imported
from nbsafeloader.base.this_process import this_process

_NUMPY = "numpy.random.bit_generator"
_SEARCHED_PARTS = 5000
_CHUNK, _MOST_CHUNKS = 2**16, 2**11  # how far to search a seed's stream for a generator

# What a `worker_init_fn` may use, and still count as only seeding.
_FRAMEWORK_SEED_FUNCTIONS = (
    ("lightning.fabric.utilities.seed", "pl_worker_init_function"),
    ("lightning_fabric.utilities.seed", "pl_worker_init_function"),
    ("transformers.trainer_utils", "seed_worker"),
)
_SEEDING_MODULES = ("random", "numpy", "torch")
_SEEDING_ATTRIBUTES = frozenset(
    """
    random seed get_state manual_seed initial_seed cuda manual_seed_all
    utils data get_worker_info id
    """.split()
)
_CONTAINER_TYPES = (tuple, list, dict, functools.partial)


def track_seeding(patches: Patches, may_have_seeded: bool = False) -> None:
    """Record every seed that `random`, NumPy and torch take from the system, from now on.

    `may_have_seeded` says that the user's earlier code may have seeded a generator. No existing
    `random.Random` can be presumed unseeded then.
    """
    patches.wrap("random:Random.seed", _on_seed)
    patches.wrap("random:Random.setstate", _on_setstate)
    when_imported(_NUMPY, lambda: patches.wrap(f"{_NUMPY}:randbits", _on_numpy_entropy), patches)
    when_imported("torch", _record_torch_seed, patches)
    seeds = this_process.seeds
    for each in _all_instances(random.Random, origins.find_loaded(_NUMPY, "SeedSequence")):
        if isinstance(each, random.Random):
            if not may_have_seeded:
                seeds.unobserved[id(each)] = each
        elif type(each.entropy) is int and each.entropy >= 2**96:  # the system gives 128 bits
            seeds.entropy[id(each.entropy)] = each.entropy


def is_unseeded(value: Any) -> bool:
    """Return whether `value` is a generator that the system seeded, and only drawn from since."""
    seeds = this_process.seeds
    if (engine := engine_of(value)) is None:
        return False
    if isinstance(engine, random.Random):
        return id(engine) in seeds.unseeded
    entropy = getattr(engine._seed_seq, "entropy", None)
    return id(entropy) in seeds.entropy and _is_on_its_own_stream(engine)


def torch_is_unseeded(torch: Any) -> bool:
    """Return whether torch's default generator still has the seed that the system gave it."""
    return bool(torch.initial_seed() == this_process.seeds.torch_seed)


def presume_unseeded(value: Any) -> bool:
    """Mark a generator as unseeded if it is older than the tracking, and return `is_unseeded`.

    Call this only for a library's generator that a clean import leaves unseeded.
    """
    seeds = this_process.seeds
    if (engine := seeds.unobserved.pop(id(engine_of(value)), None)) is not None:
        seeds.unseeded[id(engine)] = engine
    return is_unseeded(value)


def engine_of(value: Any) -> Any:
    """Return the engine behind a generator or its bound method, or None for other values."""
    owner = value.__self__ if type(value) in (BuiltinFunctionType, MethodType) else value
    kind = type(owner)
    if issubclass(kind, random.Random):
        return None if issubclass(kind, random.SystemRandom) else owner
    if issubclass(kind, _numpy_classes("Generator", "RandomState")):
        return owner._bit_generator
    return owner if issubclass(kind, _numpy_classes("BitGenerator")) else None


def engines_held_by(arguments: dict[str, Any]) -> set[int]:
    """Return the ids of the engines in a process's arguments, such as a dataset's attributes.

    Fork and stock spawn both copy those, seeded or not, so they get no fresh entropy.
    """
    data = {name: value for name, value in arguments.items() if not object_graph.is_code(value)}
    held = object_graph.nearest_objects(data, _SEARCHED_PARTS, through_code=False)
    return {id(engine_of(each)) for each in held}


def record_imported_generators(generators: list[Any] | None = None) -> None:
    """Remember which of the generators that imports made are unseeded, to reseed them for each job.

    By default, search all objects. That misses any that the garbage collector has frozen.
    """
    found = generators or _all_instances(random.Random, *_numpy_classes("BitGenerator"))
    engines = map(engine_of, filter(is_unseeded, found))
    this_process.seeds.imported.update((id(each), each) for each in engines)


def reseed_imported_generators() -> None:
    """Give the recorded generators fresh entropy, as importing their libraries anew would."""
    for engine in this_process.seeds.imported.values():
        reseed(engine)


def reseed(engine: Any) -> None:
    if isinstance(engine, random.Random):
        random.Random.seed(engine)
    else:
        type(engine).__init__(engine)  # a new state alone would leave spawn() its old seed


def reseed_torch(torch: Any) -> None:
    this_process.seeds.torch_seed = torch.default_generator.seed()


def fresh_like(generator: Any) -> Any:
    """Return a new generator of the same kind, seeded by the system."""
    engine = engine_of(generator)
    fresh = random.Random() if isinstance(engine, random.Random) else type(engine)()
    return fresh if engine is generator else type(generator)(fresh)


def only_seeds_global_generators(worker_init_fn: Any) -> bool:
    """Return whether the function can do nothing but seed `random`, NumPy and torch.

    torch seeds those again in every worker, so such a function leaves no trace in a reused
    interpreter. In doubt, return False.
    """
    known = [
        *map(sys.modules.get, _SEEDING_MODULES),
        origins.find_loaded("torch.utils.data", "get_worker_info"),
    ]
    return all(
        type(part) in _CONTAINER_TYPES
        or any(part is each for each in known)
        or is_framework_seed_function(part)
        or (type(part) is FunctionType and _uses_only_seeding_names(part))
        for _, part in object_graph.walk({"": worker_init_fn})
    )


def is_framework_seed_function(function: Any) -> bool:
    """Return whether this is the `worker_init_fn` with which Lightning or transformers seeds."""
    return any(function is origins.find_loaded(*name) for name in _FRAMEWORK_SEED_FUNCTIONS)


def _uses_only_seeding_names(function: FunctionType) -> bool:
    """Return whether a function of the user's names only attributes and modules for seeding.

    The caller judges its globals by their values, which `object_graph` lists only for the user's
    code.
    """
    allowed = {
        "LOAD_GLOBAL": collections.ChainMap(function.__globals__, {"int": int}),
        "IMPORT_NAME": _SEEDING_MODULES,
        "LOAD_ATTR": _SEEDING_ATTRIBUTES,
        "LOAD_METHOD": _SEEDING_ATTRIBUTES,
    }
    return origins.is_user_namespace(function.__globals__) and all(
        step.argval in allowed.get(step.opname, ())
        for step in dis.get_instructions(function.__code__)
        if step.opcode in dis.hasname or type(step.argval) is CodeType
    )


def _on_seed(seed: Any, generator: random.Random, *args: Any, **kwargs: Any) -> None:
    seed(generator, *args, **kwargs)
    _forget(generator)
    if (args[0] if args else kwargs.get("a")) is None:
        this_process.seeds.unseeded[id(generator)] = generator


def _on_setstate(setstate: Any, generator: random.Random, *args: Any, **kwargs: Any) -> None:
    setstate(generator, *args, **kwargs)
    _forget(generator)


def _forget(generator: random.Random) -> None:
    this_process.seeds.unseeded.pop(id(generator), None)
    this_process.seeds.unobserved.pop(id(generator), None)


def _on_numpy_entropy(randbits: Any, count: int) -> int:
    """Record a seed that NumPy draws from the system, and now and then drop the unused ones."""
    known, entropy = this_process.seeds.entropy, randbits(count)
    if len(known) % 1000 == 999:  # a dataset may make a generator for each sample
        for key in list(known):
            if sys.getrefcount(known.get(key)) <= 2:  # no generator holds it any more
                known.pop(key, None)
    known[id(entropy)] = entropy
    return int(entropy)


def _record_torch_seed() -> None:
    if (seed := sys.modules["torch"].initial_seed()) >= 2**32:  # a smaller seed is the user's
        this_process.seeds.torch_seed = this_process.seeds.torch_seed or seed


def _is_on_its_own_stream(engine: Any) -> bool:
    """Return whether a NumPy engine's next numbers lie on the stream that its seed gives.

    NumPy keeps the old seed when a generator's state is set, so only its numbers show that this
    happened.
    """
    kind: Any = type(engine)
    state, cached = engine.state["state"], _twin_of(id(engine), kind, engine._seed_seq)
    if not cached:
        return False
    twin = cached[0]
    if "inc" in state:  # PCG64's increment identifies its stream
        return bool(state["inc"] == twin.state["state"]["inc"])
    wanted, drawn = copy.copy(engine).random_raw(2), twin.random_raw(1)
    for count in (1, *[_CHUNK] * _MOST_CHUNKS):
        drawn = sys.modules["numpy"].append(drawn[-1], twin.random_raw(count))
        if ((drawn[:-1] == wanted[0]) & (drawn[1:] == wanted[1])).any():
            twin.state = engine.state
            return True
    cached.clear()
    return False


@functools.lru_cache(maxsize=256)
def _twin_of(_id: int, kind: Any, seed_sequence: Any) -> list[Any]:
    """Return a list with a second engine from the same seed, which the caller moves along.

    The twin stays where the engine was last found, so the next search is short. The caller empties
    the list once the engine has left its stream.
    """
    return [kind(seed_sequence)]


def _numpy_classes(*names: str) -> tuple[Any, ...]:
    held = origins.namespace_of(sys.modules.get("numpy.random"))
    return tuple(held[name] for name in names if name in held)


def _all_instances(*kinds: Any) -> list[Any]:
    """Return all instances of these classes. The loop over half a million objects runs in C."""
    classes = [*filter(None, kinds)]
    for each in classes:
        classes += type.__subclasses__(each)
    objects, wanted = gc.get_objects(), {*map(id, classes)}
    return [*itertools.compress(objects, map(wanted.__contains__, map(id, map(type, objects))))]
