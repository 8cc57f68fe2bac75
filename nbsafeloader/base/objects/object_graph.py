"""Walk an object graph without running its code, and name where things sit in it.

Another thread may be changing the graph. So each container is copied in one call into C, and only
a list, which bears changes, is read in place.

The parts of an object that weigh most, by an estimate whose cost no container's size decides.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import gc
import itertools
import pickle
import reprlib
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from nbsafeloader.base.objects import attributes, code_analysis, origins

SCALAR_TYPES = frozenset({type(None), bool, int, float, complex, str, bytes})
SEQUENCE_TYPES = (list, tuple, collections.deque)
_CROWDED = 1000
_SHOWN_STEPS = 12
_short = reprlib.Repr()
_short.maxstring = 60

# A step is a format and its value, turned into text only for the paths that are shown.
PathStep = tuple[str, Any]
Trail = tuple[Any, PathStep]
Route = list[tuple[Trail, Any]]  # each object on the way, from a root


def non_scalar_parts(owner: Any) -> Iterator[tuple[PathStep, Any]]:
    """What `owner` holds directly, other than numbers and text."""
    return ((step, part) for step, part in all_parts(owner) if type(part) not in SCALAR_TYPES)


def first_non_scalar_parts(owner: Any, most: int) -> Iterator[tuple[PathStep, Any]]:
    """The same, but a container is read no further than its first items."""
    return ((step, part) for step, part in all_parts(owner, most) if type(part) not in SCALAR_TYPES)


def all_parts(owner: Any, most_items: int | None = None) -> Iterator[tuple[PathStep, Any]]:
    kind = type(owner)
    if kind is types.FunctionType:
        yield from _function_parts(owner)
    elif issubclass(kind, types.ModuleType):
        if origins.is_user_namespace(origins.namespace_of(owner)):
            yield from _attributes(owner)
    elif issubclass(kind, type):
        if origins.is_user_module(owner.__module__):
            yield from _attributes(owner)
            yield from ((("", None), base) for base in owner.__bases__)
    elif kind is types.MethodType:
        yield (".{}", "__self__"), owner.__self__
        yield ("", None), owner.__func__
    elif kind is functools.partial:
        yield from (((".{}", name), getattr(owner, name)) for name in ("func", "args", "keywords"))
    else:
        yield from _contents(owner, kind, most_items)
        yield from _attributes(owner)
        if kind.__module__ != "builtins":
            yield ("", None), kind


def parts_if_few(owner: Any, most: int) -> list[tuple[PathStep, Any]] | None:
    """All that `owner` holds, or None if that is too many to list, or `owner` is an array."""
    if shallow_size(owner) > 100 * most:
        return None
    found = list(itertools.islice(all_parts(owner), most + 1))
    return found if len(found) <= most or is_code(owner) else None


def walk(
    roots: dict[str, Any],
    through_code: bool = True,
    opening: Callable[[Any], Iterable[tuple[PathStep, Any]]] = non_scalar_parts,
) -> Iterator[tuple[Trail, Any]]:
    """Every object once, nearest first, except that crowded containers are opened last."""
    near: collections.deque[tuple[Any, Any]] = collections.deque(
        ((None, ("{}", name)), root) for name, root in roots.items()
    )
    far: collections.deque[tuple[Any, Any]] = collections.deque()
    seen = {id(root): root for root in roots.values()}
    yield from list(near)
    while near or far:
        trail, owner = (near or far).popleft()
        for step, part in opening(owner):
            if id(part) not in seen and (through_code or not is_code(part)):
                seen[id(part)] = part
                entry = (trail, step), part
                yield entry
                crowded = type(part) in (list, tuple, dict, set) and len(part) > _CROWDED
                (far if crowded else near).append(entry)


def nearest_objects(roots: dict[str, Any], most: int, **rules: Any) -> list[Any]:
    """The nearest objects, in a time that no container's size decides. `rules` are `walk`'s."""
    found = walk(
        roots, **{"opening": functools.partial(first_non_scalar_parts, most=most), **rules}
    )
    return [part for _, part in itertools.islice(found, most)]


def find_routes(
    roots: dict[str, Any], wanted: set[int], most: int | None = None
) -> dict[int, Route]:
    """A way to each object with one of these ids, if it is among the `most` nearest."""
    found, passed = {}, {}
    for trail, part in itertools.islice(walk(roots), most) if wanted else ():
        passed[id(trail)] = trail, part
        if id(part) in wanted:
            route = [(trail, part)]
            while outer := route[-1][0][0]:
                route.append(passed[id(outer)])
            found[id(part)] = route[::-1]
            if len(found) == len(wanted):
                break
    return found


def format_path(trail: Trail | None) -> str:
    pieces = []
    while trail is not None:
        trail, (form, value) = trail
        if form == "global":
            pieces.append(value)
            break
        pieces.append(f"[{_short.repr(value)}]" if form == "key" else form.format(value))
    pieces = [piece for piece in reversed(pieces) if piece]
    if len(pieces) > _SHOWN_STEPS:
        pieces[4:-4] = [f" ...{len(pieces) - 8} steps... "]
    return "".join(pieces)


def total_size(root: Any, limit: float = float("inf"), seen: set[int] | None = None) -> int:
    """Roughly how many bytes of data `root` holds. Counting stops past `limit`."""
    seen = set() if seen is None else seen
    total, stack = 0, [root]
    while stack and total <= limit:
        owner = stack.pop()
        if id(owner) in seen or is_code(owner):
            continue
        seen.add(id(owner))
        total += shallow_size(owner)
        if total <= limit:
            for _, part in all_parts(owner):
                if type(part) in SCALAR_TYPES:
                    total += sys.getsizeof(part)
                else:
                    stack.append(part)
    return total


def shallow_size(value: Any) -> int:
    for kind in type(value).__mro__:
        if (kind.__module__, kind.__name__) in (("numpy", "ndarray"), ("torch", "Tensor")):
            mapped = type(value).__name__ == "memmap" and value.filename is not None
            with contextlib.suppress(RuntimeError):  # sparse tensors have no such figure
                return 0 if mapped else int(value.nbytes)
    plain = type(value).__module__ in ("builtins", "collections")
    return sys.getsizeof(value) if plain else object.__sizeof__(value)


def list_atomically(
    iterate: Callable[[Any], Iterable[Any]], owner: Any, most: int | None = None
) -> list[Any]:
    """`list(iterate(owner))`, with no step between the two at which another thread could run."""
    return list(itertools.islice(itertools.chain.from_iterable(map(iterate, [owner])), most))


def is_code(value: Any) -> bool:
    return issubclass(type(value), (type, types.FunctionType, types.ModuleType))


def _contents(owner: Any, kind: type, most: int | None) -> Iterator[tuple[PathStep, Any]]:
    if issubclass(kind, dict):
        keys, values = (
            list_atomically(dict.keys, owner, most),
            list_atomically(dict.values, owner, most),
        )
        for key, value in zip(keys, values, strict=False):
            yield ("key", key), value
            yield (".keys()", None), key
    elif issubclass(kind, SEQUENCE_TYPES):
        base: Any = next(base for base in SEQUENCE_TYPES if issubclass(kind, base))
        is_deque = base is collections.deque
        items = list_atomically(base.__iter__, owner, most) if is_deque else base.__iter__(owner)
        for index, item in enumerate(itertools.islice(items, most)):
            yield ("[{}]", index), item
    elif issubclass(kind, (set, frozenset)):
        base = set if issubclass(kind, set) else frozenset
        yield from ((("", None), item) for item in list_atomically(base.__iter__, owner, most))
    elif issubclass(kind, (property, staticmethod, classmethod)):
        yield from ((("", None), item) for item in gc.get_referents(owner))
    elif kind.__name__ == "ndarray" and owner.dtype == object:
        items = itertools.islice(owner.flat, most)
        yield from (((".flat[{}]", index), item) for index, item in enumerate(items))


def _attributes(owner: Any) -> Iterator[tuple[PathStep, Any]]:
    namespace = vars(owner) if issubclass(type(owner), type) else origins.namespace_of(owner)
    for name, value in namespace.copy().items():
        if name not in ("__builtins__", "__spec__", "__loader__"):
            yield (".{}", name), value
    for name, value in attributes.read_slots(owner).items():
        yield (".{}", name), value


def _function_parts(function: types.FunctionType) -> Iterator[tuple[PathStep, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            yield (".<closure>.{}", name), cell.cell_contents
    yield (".{}", "__defaults__"), function.__defaults__
    yield (".{}", "__kwdefaults__"), function.__kwdefaults__
    yield from _attributes(function)
    namespace = function.__globals__
    if origins.is_user_namespace(namespace):
        module = namespace["__name__"]
        prefix = "" if module in origins.MAIN_NAMES else f"{module}."
        for name in code_analysis.names_used_by(function.__code__).globals:
            if name in namespace:
                yield ("global", prefix + name), namespace[name]


_MOST_PARTS_OPENED = 50
_DEEPEST = 8
_SAMPLED = 20


class SizedPart(NamedTuple):
    size: float
    trail: Any
    value: Any


def parts_by_size(roots: dict[str, Any], most: int) -> list[SizedPart]:
    """Open up objects and short containers, until there are `most` parts, and weigh those whole."""
    weighed, seen = [], set[int]()
    queue: list[tuple[Any, Any, int]] = [((None, ("{}", k)), v, 0) for k, v in roots.items()]
    for trail, value, depth in queue:
        if id(value) in seen:
            continue
        seen.add(id(value))
        may_open = depth < _DEEPEST and len(queue) < most and not _has_its_own_form(type(value))
        if inside := parts_if_few(value, _MOST_PARTS_OPENED) if may_open else None:
            queue += [((trail, step), part, depth + 1) for step, part in inside]
        else:
            weighed.append(SizedPart(estimate_size(value, most), trail, value))
    return sorted(weighed, key=lambda part: part.size, reverse=True)


def _has_its_own_form(kind: type) -> bool:
    """As a DataFrame or a model has. The paths inside it would mean nothing to the user."""
    libraries = (each for each in kind.__mro__[:-1] if not origins.is_user_module(each.__module__))
    return any("__getstate__" in vars(each) for each in libraries)


def pickles_to_more_than(limit: int, value: Any) -> bool:
    """For what no walk can weigh, such as a DataFrame. The pickler is stopped at the limit."""
    meter = _ByteLimit(limit)
    with contextlib.suppress(Exception):  # then what has been counted is all that is known
        pickle.Pickler(meter, 5, buffer_callback=meter.write).dump(value)
    return meter.room < 0


class _ByteLimit:
    def __init__(self, room: int) -> None:
        self.room = room

    def write(self, data: Any) -> None:
        self.room -= memoryview(data).nbytes
        if self.room < 0:
            raise OverflowError


def estimate_size(value: Any, most: int = 1000) -> float:
    """Roughly how many bytes `value` holds, from a look at no more than `most` of its parts."""
    return _estimate(value, [most])


def _estimate(value: Any, budget: list[int], depth: int = 0) -> float:
    """A container's first items stand for all."""
    if type(value) in SCALAR_TYPES:
        return sys.getsizeof(value)
    budget[0] -= 1
    if is_code(value) or budget[0] < 0 or depth > _DEEPEST:
        return 0
    is_container = isinstance(value, list | tuple | dict | set)
    first = list(
        itertools.islice(all_parts(value), _SAMPLED if is_container else _MOST_PARTS_OPENED)
    )
    inside = sum(_estimate(part, budget, depth + 1) for _, part in first)
    return shallow_size(value) + inside * (max(len(value) / _SAMPLED, 1) if is_container else 1)
