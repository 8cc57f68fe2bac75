"""Which objects can be copied exactly without their pickling hooks, and which cannot."""

from __future__ import annotations

import array
import collections
import enum
import functools
import io
import queue
import sys
import types
import weakref
from collections.abc import Iterator
from typing import Any

from nbsafeloader.objects import lru_caches, origins, paths
from nbsafeloader.shipping import reducers
from nbsafeloader.shipping.per_worker import _PerWorker
from nbsafeloader.shipping.state import parts

_MAPPINGS = (collections.OrderedDict, collections.defaultdict, collections.Counter, dict)
CONTAINERS = (*_MAPPINGS, list, set, collections.deque)
PLAIN = (*CONTAINERS, tuple)
_CONSTANTS = (*paths.ATOMS, enum.Enum, frozenset, slice, types.EllipsisType)
_CODE = (type, types.FunctionType, types.ModuleType, staticmethod, classmethod, property)
_WRAPPERS = (types.MethodType, types.BuiltinMethodType, functools.partial, weakref.ref)
# People put their own data into these, and none keeps notes on a handle for itself.
_OPEN_HOLDERS = (
    ("torch.utils.data", "Dataset"),
    ("torch.utils.data", "Sampler"),
    ("torch.nn", "Module"),
    ("argparse", "Namespace"),
    ("types", "SimpleNamespace"),
)
_LIBRARY_CONSTANTS = (("torch", "dtype"), ("torch", "layout"), ("logging", "Logger"))
_FRAMES = (("pandas", "DataFrame"), ("pandas", "Series"))
_GENERATORS = (
    ("random", "Random"),
    ("torch", "Generator"),
    *(("numpy.random", name) for name in ("Generator", "RandomState", "BitGenerator")),
)
_STREAM_METHODS = ("__next__", "seek", "tell", "grab", "recv", "get_nowait")  # grab is OpenCV's


class Kind(enum.Enum):
    CONSTANT = enum.auto()
    CODE = enum.auto()
    WRAPPER = enum.auto()  # it is made from its parts, as a tuple or a bound method is
    ARRAY = enum.auto()
    FRAME = enum.auto()
    IMAGE = enum.auto()
    BUFFER = enum.auto()
    GENERATOR = enum.auto()  # of random numbers
    ITERATOR = enum.auto()  # one of Python's own, other than a generator
    OWN = enum.auto()  # a container, or an instance whose attributes are the user's business
    LIBRARY = enum.auto()  # a library's instance that is nothing but its attributes
    STREAM = enum.auto()  # reading moves it on
    HANDLE = enum.auto()  # anything else


class Kinds:
    """Sorts the objects of one copying, which keeps them alive."""

    def __init__(self) -> None:
        self._by_type: dict[type, Kind] = {}
        self._singletons: set[int] = set()
        self._free_of_handles: set[int] = set()

    def of(self, value: Any) -> Kind:
        """A library's object that holds a handle counts as one: its notes must stay in step."""
        kind = self._of_type(value)
        if kind is Kind.LIBRARY:
            if id(value) in self._singletons:
                return Kind.CONSTANT  # the library may compare it by identity
            kind = kind if self._is_free_of_handles(value) else _native_kind(type(value))
        is_writer = kind is Kind.STREAM and isinstance(value, io.IOBase) and not _reads(value)
        return Kind.HANDLE if is_writer else kind

    def _of_type(self, value: Any) -> Kind:
        if (kind := self._by_type.get(cls := type(value))) is None:
            kind = self._by_type[cls] = _kind_of_type(value)
            if kind is Kind.LIBRARY:
                home = origins.namespace_of(sys.modules.get(cls.__module__))
                self._singletons.update(map(id, list(home.values())))
        return kind

    def _is_free_of_handles(self, value: Any) -> bool:
        unopened, seen = [value], {id(value)}
        while unopened:
            for _, part in paths.parts(unopened.pop()):
                if id(part) in seen or id(part) in self._free_of_handles:
                    continue
                kind = self._of_type(part)
                if kind in (Kind.STREAM, Kind.HANDLE):
                    return False
                if kind in (Kind.LIBRARY, Kind.WRAPPER) or type(part) in CONTAINERS:
                    seen.add(id(part))
                    unopened.append(part)
        self._free_of_handles |= seen
        return True


def is_a(value: Any, package: str, name: str) -> bool:
    """isinstance() for a library that may not be loaded. It asks nothing of a proxy."""
    return issubclass(type(value), getattr(sys.modules.get(package), name, ()))


def is_users_code(value: Any) -> bool:
    if type(value) is types.FunctionType:
        return origins.is_user_namespace(value.__globals__)
    if issubclass(type(value), types.ModuleType):
        return origins.is_user_namespace(origins.namespace_of(value))
    return issubclass(type(value), type) and origins.is_user_module(value.__module__)


def is_channel(value: Any) -> bool:
    """Whether it is a socket, a pipe or a queue from which a worker takes the notebook's items."""
    cls = type(value)
    is_queue = hasattr(cls, "get_nowait") and not issubclass(cls, queue.Queue)  # which is copied
    return is_queue or hasattr(cls, "recv")


def generator_behind(value: Any) -> Any:
    """The generator of random numbers that `value` is, or is a method of, or None."""
    value = value.__self__ if type(value) is types.BuiltinMethodType else value
    if type(value) in (dict, list, tuple):  # most of a large dataset
        return None
    if is_a(value, "numpy.random", "Generator"):
        return value.bit_generator
    has_state = _is_any(value, _GENERATORS) and not is_a(value, "random", "SystemRandom")
    return value if has_state else None


def _kind_of_type(value: Any) -> Kind:
    cls = type(value)
    if cls is object or issubclass(cls, _CONSTANTS) or _is_any(value, _LIBRARY_CONSTANTS):
        return Kind.CONSTANT
    if issubclass(cls, _CODE):
        return Kind.CODE
    if cls in (*_WRAPPERS, lru_caches.CACHED, _PerWorker) or issubclass(cls, tuple):
        return Kind.WRAPPER
    if is_a(value, "numpy", "ndarray") or is_a(value, "torch", "Tensor"):
        return Kind.ARRAY
    if _is_any(value, _FRAMES):
        return Kind.FRAME
    if is_a(value, "PIL.Image", "Image"):
        return Kind.IMAGE
    if cls in (bytearray, array.array):
        return Kind.BUFFER
    if _is_any(value, _GENERATORS):
        return Kind.GENERATOR if generator_behind(value) is not None else Kind.CONSTANT
    is_pythons = cls.__module__ in ("builtins", "itertools") and cls is not types.GeneratorType
    if is_pythons and issubclass(cls, Iterator):
        return Kind.ITERATOR
    return _kind_of_instance(value)


def _kind_of_instance(value: Any) -> Kind:
    cls = type(value)
    is_seen = parts.are_all_seen(cls) or issubclass(cls, CONTAINERS)
    if cls in CONTAINERS or (is_seen and _is_any(value, _OPEN_HOLDERS)):
        return Kind.OWN
    if origins.within(cls.__module__, ("nbsafeloader",)) or origins.is_front_end(cls.__module__):
        return Kind.HANDLE
    if reducers.resource_for(cls):
        return _native_kind(cls)
    if is_seen and origins.is_user_module(cls.__module__):
        return Kind.OWN
    if _hashes_by_value(value):  # by convention it never changes: a date, a path, a pattern
        return Kind.CONSTANT
    return Kind.LIBRARY if is_seen and not hasattr(cls, "__del__") else _native_kind(cls)


def _native_kind(cls: type) -> Kind:
    return Kind.STREAM if any(hasattr(cls, name) for name in _STREAM_METHODS) else Kind.HANDLE


def _is_any(value: Any, names: tuple[tuple[str, str], ...]) -> bool:
    return any(is_a(value, *name) for name in names)


def _hashes_by_value(value: Any) -> bool:
    method: Any = type(value).__hash__
    try:
        return method is not object.__hash__ and hash(value) is not None
    except Exception:  # ctypes has a __hash__ that only raises
        return False


def _reads(file: io.IOBase) -> bool:
    try:
        return not file.closed and file.readable()
    except ValueError:  # it has been detached
        return False
