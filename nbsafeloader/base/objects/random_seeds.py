"""Tell a generator of random numbers that nobody seeded, and give it fresh entropy.

A copy of such a generator would repeat its numbers in every worker and epoch. Its state does not
show where the seed came from, so `observe` notes that as it happens.

Tell a `worker_init_fn` that only seeds the global generators, as torch does in every worker.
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
_CHUNK, _MOST_CHUNKS = 2**16, 2**11  # how far along its stream a generator is looked for


def track_seeding(patches: Patches, may_have_seeded: bool = False) -> None:
    """Note each seed that the system gives. The user `may_have_seeded` generators already."""
    patches.wrap("random:Random.seed", _note_seed)
    patches.wrap("random:Random.setstate", _note_state)
    when_imported(_NUMPY, lambda: patches.wrap(f"{_NUMPY}:randbits", _note_entropy), patches)
    when_imported("torch", _note_torchs_seed, patches)
    seeds = this_process.seeds
    for each in _instances(random.Random, origins.find_loaded(_NUMPY, "SeedSequence")):
        if isinstance(each, random.Random):
            if not may_have_seeded:
                seeds.unobserved[id(each)] = each
        elif type(each.entropy) is int and each.entropy >= 2**96:  # the system gives 128 bits
            seeds.entropy[id(each.entropy)] = each.entropy


def engine_of(value: Any) -> Any:
    """The `random.Random` or NumPy bit generator behind a generator or its method, or None."""
    owner = value.__self__ if type(value) in (BuiltinFunctionType, MethodType) else value
    kind = type(owner)
    if issubclass(kind, random.Random):
        return None if issubclass(kind, random.SystemRandom) else owner
    if issubclass(kind, _numpy_classes("Generator", "RandomState")):
        return owner._bit_generator
    return owner if issubclass(kind, _numpy_classes("BitGenerator")) else None


def is_unseeded(value: Any) -> bool:
    """Whether the system seeded it, and it has only been drawn from since."""
    seeds = this_process.seeds
    if (engine := engine_of(value)) is None:
        return False
    if isinstance(engine, random.Random):
        return id(engine) in seeds.unseeded
    entropy = getattr(engine._seed_seq, "entropy", None)
    return id(entropy) in seeds.entropy and _is_on_its_own_stream(engine)


def engines_held_by(arguments: dict[str, Any]) -> set[int]:
    """By id. Fork and stock spawn both copy these, seeded or not."""
    data = {name: value for name, value in arguments.items() if not object_graph.is_code(value)}
    held = object_graph.nearest_objects(data, _SEARCHED_PARTS, through_code=False)
    return {id(engine_of(each)) for each in held}


def torch_is_unseeded(torch: Any) -> bool:
    return bool(torch.initial_seed() == this_process.seeds.of_torch)


def presume_unseeded(value: Any) -> bool:
    """For a generator that a clean import leaves unseeded. Returns whether it is so here too."""
    seeds = this_process.seeds
    if (engine := seeds.unobserved.pop(id(engine_of(value)), None)) is not None:
        seeds.unseeded[id(engine)] = engine
    return is_unseeded(value)


def record_imported_generators(generators: list[Any] | None = None) -> None:
    """These, or else all that exist. Those that the garbage collector has frozen are not found."""
    found = generators or _instances(random.Random, *_numpy_classes("BitGenerator"))
    engines = map(engine_of, filter(is_unseeded, found))
    this_process.seeds.engines.update((id(each), each) for each in engines)


def reseed_imported_generators() -> None:
    """As importing their libraries anew would."""
    for engine in this_process.seeds.engines.values():
        reseed(engine)


def reseed(engine: Any) -> None:
    if isinstance(engine, random.Random):
        random.Random.seed(engine)
    else:
        type(engine).__init__(engine)  # a new state alone would leave spawn() its old seed


def fresh_like(generator: Any) -> Any:
    """A new one of the same kind, which the system has seeded."""
    engine = engine_of(generator)
    fresh = random.Random() if isinstance(engine, random.Random) else type(engine)()
    return fresh if engine is generator else type(generator)(fresh)


def reseed_torch(torch: Any) -> None:
    this_process.seeds.of_torch = torch.default_generator.seed()


def _note_seed(seed: Any, generator: random.Random, *args: Any, **kwargs: Any) -> None:
    seed(generator, *args, **kwargs)
    _forget(generator)
    if (args[0] if args else kwargs.get("a")) is None:
        this_process.seeds.unseeded[id(generator)] = generator


def _note_state(setstate: Any, generator: random.Random, *args: Any, **kwargs: Any) -> None:
    setstate(generator, *args, **kwargs)
    _forget(generator)


def _forget(generator: random.Random) -> None:
    this_process.seeds.unseeded.pop(id(generator), None)
    this_process.seeds.unobserved.pop(id(generator), None)


def _note_entropy(randbits: Any, count: int) -> int:
    known, entropy = this_process.seeds.entropy, randbits(count)
    if len(known) % 1000 == 999:  # a dataset may make a generator for each sample
        for key in list(known):
            if sys.getrefcount(known.get(key)) <= 2:  # only we hold it
                known.pop(key, None)
    known[id(entropy)] = entropy
    return int(entropy)


def _note_torchs_seed() -> None:
    if (seed := sys.modules["torch"].initial_seed()) >= 2**32:  # or it was set before we looked
        this_process.seeds.of_torch = this_process.seeds.of_torch or seed


def _is_on_its_own_stream(engine: Any) -> bool:
    """NumPy keeps the seed of a generator whose state has been set, so only its numbers tell."""
    state, progress = engine.state["state"], _progress_of(engine)
    if not progress:
        return False
    twin = progress[0]
    if "inc" in state:  # PCG64 names its stream
        return bool(state["inc"] == twin.state["state"]["inc"])
    wanted, drawn = copy.copy(engine).random_raw(2), twin.random_raw(1)
    for count in (1, *[_CHUNK] * _MOST_CHUNKS):
        drawn = sys.modules["numpy"].append(drawn[-1], twin.random_raw(count))
        if ((drawn[:-1] == wanted[0]) & (drawn[1:] == wanted[1])).any():
            twin.state = engine.state
            return True
    progress.clear()
    return False


def _progress_of(engine: Any) -> list[Any]:
    """A twin that stands where the engine was last found, or nothing if it was not found."""
    kind: Any = type(engine)
    return _twin_of(id(engine), kind, engine._seed_seq)


@functools.lru_cache(maxsize=256)
def _twin_of(_id: int, kind: Any, seed_sequence: Any) -> list[Any]:
    return [kind(seed_sequence)]


def _numpy_classes(*names: str) -> tuple[Any, ...]:
    held = origins.namespace_of(sys.modules.get("numpy.random"))
    return tuple(held[name] for name in names if name in held)


def _instances(*kinds: Any) -> list[Any]:
    """Its loop over half a million objects runs in C."""
    classes = [*filter(None, kinds)]
    for each in classes:
        classes += type.__subclasses__(each)
    objects, wanted = gc.get_objects(), {*map(id, classes)}
    return [*itertools.compress(objects, map(wanted.__contains__, map(id, map(type, objects))))]


_OF_FRAMEWORKS = (
    ("lightning.fabric.utilities.seed", "pl_worker_init_function"),
    ("lightning_fabric.utilities.seed", "pl_worker_init_function"),
    ("transformers.trainer_utils", "seed_worker"),
)
_MODULES = ("random", "numpy", "torch")
_ATTRIBUTES = frozenset(
    """
    random seed get_state manual_seed initial_seed cuda manual_seed_all
    utils data get_worker_info id
    """.split()
)
_HOLDERS = (tuple, list, dict, functools.partial)


def is_framework_seed_function(function: Any) -> bool:
    return any(function is origins.find_loaded(*name) for name in _OF_FRAMEWORKS)


def only_seeds_global_generators(worker_init_fn: Any) -> bool:
    """Whether it can reach nothing else. In doubt, it does more."""
    known = [
        *map(sys.modules.get, _MODULES),
        origins.find_loaded("torch.utils.data", "get_worker_info"),
    ]
    return all(
        type(part) in _HOLDERS
        or any(part is each for each in known)
        or is_framework_seed_function(part)
        or (type(part) is FunctionType and _names_only_seeds(part))
        for _, part in object_graph.walk({"": worker_init_fn})
    )


def _names_only_seeds(function: FunctionType) -> bool:
    """Its globals are judged by their values, which `paths` lists only for the user's code."""
    allowed = {
        "LOAD_GLOBAL": collections.ChainMap(function.__globals__, {"int": int}),
        "IMPORT_NAME": _MODULES,
        "LOAD_ATTR": _ATTRIBUTES,
        "LOAD_METHOD": _ATTRIBUTES,
    }
    return origins.is_user_namespace(function.__globals__) and all(
        step.argval in allowed.get(step.opname, ())
        for step in dis.get_instructions(function.__code__)
        if step.opcode in dis.hasname or type(step.argval) is CodeType
    )
