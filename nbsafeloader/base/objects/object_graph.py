"""Walk what an object holds without running its code, name each part's path, and estimate sizes.

An object's *parts* are what it holds directly: items, attributes, closure variables and so on.
Another thread may be changing them. So each container is copied in one call into C, and only a
list, which tolerates changes, is read in place.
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
_LARGE_CONTAINER = 1000  # items
_MOST_PARTS_OPENED, _SAMPLED_ITEMS, _MAX_DEPTH = 50, 20, 8  # for estimates of size
_SHOWN_STEPS = 12
_short = reprlib.Repr()
_short.maxstring = 60

# How an object holds one part: a format and its value, such as (".{}", "labels") or ("[{}]", 3).
# The formats "key" and "global" are special. Only paths that are shown are turned into text.
PathStep = tuple[str, Any]
Trail = tuple[Any, PathStep]  # a path as a linked list: the owner's trail or None, and one step
Route = list[tuple[Trail, Any]]  # every object on a path, from its root on
_Opener = Callable[[Any], Iterable[tuple[PathStep, Any]]]


def all_parts(owner: Any, most_items: int | None = None) -> Iterator[tuple[PathStep, Any]]:
    """Yield each part of `owner` with the step to it, reading at most `most_items` of a container.

    A library's modules and classes have no parts, and its functions do not list their globals.
    """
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


def non_scalar_parts(owner: Any) -> Iterator[tuple[PathStep, Any]]:
    """Like `all_parts`, but without None, numbers, strings and bytes."""
    return ((step, part) for step, part in all_parts(owner) if type(part) not in SCALAR_TYPES)


def first_non_scalar_parts(owner: Any, most: int) -> Iterator[tuple[PathStep, Any]]:
    """Like `non_scalar_parts`, but read only the first `most` items of a container."""
    return ((step, part) for step, part in all_parts(owner, most) if type(part) not in SCALAR_TYPES)


def parts_if_few(owner: Any, most: int) -> list[tuple[PathStep, Any]] | None:
    """Return the parts of `owner`, or None if it has more than `most` or is large, like an array.

    A module, class or function with more parts gives its first few.
    """
    if shallow_size(owner) > 100 * most:
        return None
    found = list(itertools.islice(all_parts(owner), most + 1))
    return found if len(found) <= most or is_code(owner) else None


def walk(
    roots: dict[str, Any], through_code: bool = True, opening: _Opener = non_scalar_parts
) -> Iterator[tuple[Trail, Any]]:
    """Yield every object that the named `roots` lead to, once each, with its trail.

    The nearest come first, except that large containers are opened last. `opening(owner)` lists an
    object's parts. Without `through_code`, functions, classes and modules below the roots are left
    out.
    """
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
                is_large = type(part) in (list, tuple, dict, set) and len(part) > _LARGE_CONTAINER
                (far if is_large else near).append(entry)


def nearest_objects(
    roots: dict[str, Any], most: int, through_code: bool = True, opening: _Opener | None = None
) -> list[Any]:
    """Return the first `most` objects of a `walk`, in a time that no container's size affects."""
    opening = opening or functools.partial(first_non_scalar_parts, most=most)
    return [part for _, part in itertools.islice(walk(roots, through_code, opening), most)]


def find_routes(
    roots: dict[str, Any], wanted: set[int], most: int | None = None
) -> dict[int, Route]:
    """Return a route to each object whose id is `wanted`, if it is among the `most` nearest."""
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
    """Return a trail as the user would write it, such as `dataset.files[3]`. Long ones are cut."""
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


def is_code(value: Any) -> bool:
    """Return whether `value` is a class, a Python function or a module."""
    return issubclass(type(value), (type, types.FunctionType, types.ModuleType))


def list_atomically(
    iterate: Callable[[Any], Iterable[Any]], owner: Any, most: int | None = None
) -> list[Any]:
    """Return `list(iterate(owner))[:most]` in one call into C, so no other thread can interfere."""
    return list(itertools.islice(itertools.chain.from_iterable(map(iterate, [owner])), most))


def _contents(owner: Any, kind: type, most: int | None) -> Iterator[tuple[PathStep, Any]]:
    if issubclass(kind, dict):
        keys = list_atomically(dict.keys, owner, most)
        values = list_atomically(dict.values, owner, most)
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
    for name, value in origins.namespace_of(owner).copy().items():
        if name not in ("__builtins__", "__spec__", "__loader__"):
            yield (".{}", name), value
    for name, value in attributes.read_slots(owner).items():
        yield (".{}", name), value


def _function_parts(function: types.FunctionType) -> Iterator[tuple[PathStep, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # the cell is empty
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


def shallow_size(value: Any) -> int:
    """Return the bytes of `value` without its parts. Array data counts, except a memmap's."""
    for kind in type(value).__mro__:
        if (kind.__module__, kind.__name__) in (("numpy", "ndarray"), ("torch", "Tensor")):
            mapped = type(value).__name__ == "memmap" and value.filename is not None
            with contextlib.suppress(RuntimeError):  # sparse tensors have no such figure
                return 0 if mapped else int(value.nbytes)
    plain = type(value).__module__ in ("builtins", "collections")
    return sys.getsizeof(value) if plain else object.__sizeof__(value)


def total_size(root: Any, limit: float = float("inf"), seen: set[int] | None = None) -> int:
    """Return roughly how many bytes of data `root` holds, by visiting every part but code.

    Counting stops once it passes `limit`. Objects whose ids are in `seen` are skipped, and the
    visited ones are added to it.
    """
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


def estimate_size(value: Any, most: int = 1000) -> float:
    """Estimate how many bytes `value` holds, from a sample of no more than `most` of its parts."""
    return _estimate(value, [most])


def _estimate(value: Any, budget: list[int], depth: int = 0) -> float:
    """Take a container's first items as typical of all. `budget[0]` counts the visits left."""
    if type(value) in SCALAR_TYPES:
        return sys.getsizeof(value)
    budget[0] -= 1
    if is_code(value) or budget[0] < 0 or depth > _MAX_DEPTH:
        return 0
    is_container = isinstance(value, list | tuple | dict | set)
    count = _SAMPLED_ITEMS if is_container else _MOST_PARTS_OPENED
    first = list(itertools.islice(all_parts(value), count))
    inside = sum(_estimate(part, budget, depth + 1) for _, part in first)
    scale = max(len(value) / _SAMPLED_ITEMS, 1) if is_container else 1
    return shallow_size(value) + inside * scale


class SizedPart(NamedTuple):
    size: float
    trail: Any
    value: Any


def parts_by_size(roots: dict[str, Any], most: int) -> list[SizedPart]:
    """Split the named `roots` into about `most` parts, and return them, the largest first.

    Instances and short containers are split, and the size of all else is estimated as a whole.
    """
    sized, seen = [], set[int]()
    queue: list[tuple[Any, Any, int]] = [((None, ("{}", k)), v, 0) for k, v in roots.items()]
    for trail, value, depth in queue:
        if id(value) in seen:
            continue
        seen.add(id(value))
        may_open = depth < _MAX_DEPTH and len(queue) < most and not _is_opaque(type(value))
        if inside := parts_if_few(value, _MOST_PARTS_OPENED) if may_open else None:
            queue += [((trail, step), part, depth + 1) for step, part in inside]
        else:
            sized.append(SizedPart(estimate_size(value, most), trail, value))
    return sorted(sized, key=lambda part: part.size, reverse=True)


def _is_opaque(kind: type) -> bool:
    """Return whether a library defines how `kind` is pickled, as for a DataFrame or a model.

    The paths inside such an object would mean nothing to the user.
    """
    libraries = (each for each in kind.__mro__[:-1] if not origins.is_user_module(each.__module__))
    return any("__getstate__" in vars(each) for each in libraries)


def pickles_to_more_than(limit: int, value: Any) -> bool:
    """Return whether the pickle of `value` exceeds `limit` bytes. Pickling stops at the limit.

    This is for values that a walk cannot measure, such as a DataFrame.
    """
    counter = _ByteLimit(limit)
    with contextlib.suppress(Exception):  # the limit, or a value that cannot be pickled
        pickle.Pickler(counter, 5, buffer_callback=counter.write).dump(value)
    return counter.bytes_left < 0


class _ByteLimit:
    """A file that discards what is written, and raises once that exceeds a limit."""

    def __init__(self, limit: int) -> None:
        self.bytes_left = limit

    def write(self, data: Any) -> None:
        self.bytes_left -= memoryview(data).nbytes
        if self.bytes_left < 0:
            raise OverflowError
