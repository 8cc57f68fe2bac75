"""Which objects can be copied exactly without their pickling hooks, and which cannot.

Copy an object graph past its pickling hooks, which may lose state or run the user's code.

Open a file, a reader or a map a second time in this process, as it would be for a worker.
"""

from __future__ import annotations

import array
import collections
import enum
import functools
import io
import operator
import pickle
import queue
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType
from typing import Any

from nbsafeloader.base import gc_control
from nbsafeloader.base.errors import SendProblem
from nbsafeloader.base.objects import attributes, cpython_tables, object_graph, origins
from nbsafeloader.base.patches import Patches, Rollback
from nbsafeloader.base.pickle_steps import Reduced
from nbsafeloader.libraries import raw_access
from nbsafeloader.pickling import classes, job_state, reducer_registry
from nbsafeloader.pickling.destination import Destination
from nbsafeloader.pickling.pickler import Pickler
from nbsafeloader.reducers import readers
from nbsafeloader.reducers.per_worker import PerWorkerProxy

_MAPPINGS = (collections.OrderedDict, collections.defaultdict, collections.Counter, dict)
CONTAINERS = (*_MAPPINGS, list, set, collections.deque)
PLAIN = (*CONTAINERS, tuple)
_CONSTANTS = (*object_graph.SCALAR_TYPES, enum.Enum, frozenset, slice, types.EllipsisType)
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


class ObjectKind(enum.Enum):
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


class ObjectClassifier:
    """Sorts the objects of one copying, which keeps them alive."""

    def __init__(self) -> None:
        self._by_type: dict[type, ObjectKind] = {}
        self._singletons: set[int] = set()
        self._free_of_handles: set[int] = set()

    def of(self, value: Any) -> ObjectKind:
        """A library's object that holds a handle counts as one: its notes must stay in step."""
        kind = self._of_type(value)
        if kind is ObjectKind.LIBRARY:
            if id(value) in self._singletons:
                return ObjectKind.CONSTANT  # the library may compare it by identity
            kind = kind if self._is_free_of_handles(value) else _native_kind(type(value))
        is_writer = kind is ObjectKind.STREAM and isinstance(value, io.IOBase) and not _reads(value)
        return ObjectKind.HANDLE if is_writer else kind

    def _of_type(self, value: Any) -> ObjectKind:
        if (kind := self._by_type.get(cls := type(value))) is None:
            kind = self._by_type[cls] = _kind_of_type(value)
            if kind is ObjectKind.LIBRARY:
                home = origins.namespace_of(sys.modules.get(cls.__module__))
                self._singletons.update(map(id, list(home.values())))
        return kind

    def _is_free_of_handles(self, value: Any) -> bool:
        unopened, seen = [value], {id(value)}
        while unopened:
            for _, part in object_graph.non_scalar_parts(unopened.pop()):
                if id(part) in seen or id(part) in self._free_of_handles:
                    continue
                kind = self._of_type(part)
                if kind in (ObjectKind.STREAM, ObjectKind.HANDLE):
                    return False
                if kind in (ObjectKind.LIBRARY, ObjectKind.WRAPPER) or type(part) in CONTAINERS:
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


def _kind_of_type(value: Any) -> ObjectKind:
    cls = type(value)
    if cls is object or issubclass(cls, _CONSTANTS) or _is_any(value, _LIBRARY_CONSTANTS):
        return ObjectKind.CONSTANT
    if issubclass(cls, _CODE):
        return ObjectKind.CODE
    if cls in (*_WRAPPERS, cpython_tables.LRU_CACHE_TYPE, PerWorkerProxy) or issubclass(cls, tuple):
        return ObjectKind.WRAPPER
    if is_a(value, "numpy", "ndarray") or is_a(value, "torch", "Tensor"):
        return ObjectKind.ARRAY
    if _is_any(value, _FRAMES):
        return ObjectKind.FRAME
    if is_a(value, "PIL.Image", "Image"):
        return ObjectKind.IMAGE
    if cls in (bytearray, array.array):
        return ObjectKind.BUFFER
    if _is_any(value, _GENERATORS):
        return ObjectKind.GENERATOR if generator_behind(value) is not None else ObjectKind.CONSTANT
    is_pythons = cls.__module__ in ("builtins", "itertools") and cls is not types.GeneratorType
    if is_pythons and issubclass(cls, Iterator):
        return ObjectKind.ITERATOR
    return _kind_of_instance(value)


def _kind_of_instance(value: Any) -> ObjectKind:
    cls = type(value)
    is_seen = raw_access.has_only_python_state(cls) or issubclass(cls, CONTAINERS)
    if cls in CONTAINERS or (is_seen and _is_any(value, _OPEN_HOLDERS)):
        return ObjectKind.OWN
    if origins.is_in_packages(cls.__module__, ("nbsafeloader",)) or origins.is_front_end(
        cls.__module__
    ):
        return ObjectKind.HANDLE
    if reducer_registry.find_builtin_reducer(cls):
        return _native_kind(cls)
    if is_seen and origins.is_user_module(cls.__module__):
        return ObjectKind.OWN
    if _hashes_by_value(value):  # by convention it never changes: a date, a path, a pattern
        return ObjectKind.CONSTANT
    return ObjectKind.LIBRARY if is_seen and not hasattr(cls, "__del__") else _native_kind(cls)


def _native_kind(cls: type) -> ObjectKind:
    return (
        ObjectKind.STREAM
        if any(hasattr(cls, name) for name in _STREAM_METHODS)
        else ObjectKind.HANDLE
    )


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


class Copier:
    """One copying. It copies containers and instances, and shares what it cannot copy exactly.

    Each copy starts empty and is filled later, so the nearest objects come first, and no chain is
    too long.
    """

    def __init__(self, copy_array: Callable[[Any], Any]) -> None:
        """`copy_array` gives an array or a tensor, which need not have its attributes."""
        self._copy_array, self._kinds = copy_array, ObjectClassifier()
        self._copies: dict[int, Any] = {}
        self._originals: list[Any] = []  # so that no id is used twice
        self._unfilled: collections.deque[tuple[Any, ...]] = collections.deque()
        self._last: list[tuple[Any, ...]] = []  # steps that need complete objects, as hashing does

    def copy_all(self, value: Any) -> Any:
        with gc_control.paused():
            copy = self._copy(value)
            while self._unfilled:
                step, *arguments = self._unfilled.popleft()
                step(*arguments)
            for step, *arguments in self._last:
                step(*arguments)
        self._copies, self._originals, self._last = {}, [], []
        return copy

    def _copy(self, value: Any) -> Any:
        if type(value) in object_graph.SCALAR_TYPES:
            return value
        if id(value) not in self._copies:
            self._originals.append(value)
            self._copies[id(value)] = self._make(value, self._kinds.of(value))
        return self._copies[id(value)]

    def _copy_each(self, values: Iterable[Any]) -> list[Any]:
        listed = list(values)
        return (
            listed
            if object_graph.SCALAR_TYPES.issuperset(map(type, listed))
            else [*map(self._copy, listed)]
        )

    def _make(self, value: Any, kind: ObjectKind) -> Any:
        if kind in (ObjectKind.OWN, ObjectKind.LIBRARY):
            return self._make_instance(value)
        if kind is ObjectKind.ARRAY:
            return self._make_array(value)
        return self._make_wrapper(value) if kind is ObjectKind.WRAPPER else value

    def _make_instance(self, value: Any) -> Any:
        cls = type(value)
        if hasattr(cls, "__del__"):  # the end of a copy would close what the original holds
            return value
        base = raw_access.base_among(cls, CONTAINERS)
        maker: Any = base or (cls if cls is types.SimpleNamespace else object)
        try:
            copy = maker.__new__(cls)
        except TypeError:  # it has another base that is written in C
            return value
        if base is collections.defaultdict:
            base.__init__(copy, self._copy(value.default_factory))
        elif base is collections.deque:
            base.__init__(copy, (), value.maxlen)
        if base:
            self._unfilled.append((self._fill_items, copy, value, base))
        if cls is not base:
            self._unfilled.append((self._fill_attributes, copy, attributes.read_all(value)))
        return copy

    def _fill_attributes(self, copy: Any, held: dict[str, Any]) -> None:
        attributes.write(copy, dict(zip(held, self._copy_each(held.values()), strict=True)))

    def _fill_items(self, copy: Any, value: Any, base: Any) -> None:
        if not issubclass(base, dict):
            items = self._copy_each(object_graph.list_atomically(base.__iter__, value))
            if base is set:
                self._last.append((set.update, copy, items))
            else:
                base.extend(copy, items)
            return
        keys, values = (self._copy_each(each(value)) for each in (base.keys, base.values))
        if base is not collections.OrderedDict and object_graph.SCALAR_TYPES.issuperset(
            map(type, keys)
        ):
            dict.update(copy, zip(keys, values, strict=False))
        else:
            self._last.append((raw_access.refill, copy, list(zip(keys, values, strict=False))))

    def _make_array(self, array: Any) -> Any:
        if is_a(array, "numpy", "ndarray") and array.dtype.hasobject:
            copy = array.copy("K")
            if array.dtype.kind == "O":
                self._unfilled.append((self._fill_objects, copy))
            return copy
        copy = self._copy_array(array)
        if copy is not array and (held := dict(origins.namespace_of(array))):
            held.pop("_mmap", None)  # a memmap's own
            self._unfilled.append((self._fill_attributes, copy, held))
        return copy

    def _fill_objects(self, array: Any) -> None:
        plain = sys.modules["numpy"].asarray(array)
        flat = plain if plain.ndim == 1 else plain.ravel("K")
        items = flat.tolist()
        for position, item in enumerate(self._copy_each(items)):
            if item is not items[position]:
                flat[position] = item

    def _make_wrapper(self, value: Any) -> Any:
        """It is made again only if one of its parts is."""
        cls = type(value)
        make: Callable[..., Any]
        if cls is tuple or (issubclass(cls, tuple) and classes.is_made_in_python(cls)):
            held, make = list(tuple.__iter__(value)), lambda *items: _new_tuple(value, items)
        elif cls is types.MethodType:
            held, make = [value.__func__, value.__self__], types.MethodType
        elif cls is types.BuiltinMethodType:
            held, make = [value.__self__], operator.attrgetter(value.__name__)
        elif cls is weakref.ref:
            held, make = [value()], weakref.ref
        elif cls is functools.partial:
            held = [value.func, *value.args, *value.keywords.values()]
            make = functools.partial(_new_partial, value)
        else:
            return value
        copies = self._copy_each(held)
        return value if raw_access.are_identical(copies, held) else make(*copies)


def _new_tuple(original: Any, items: tuple[Any, ...]) -> Any:
    try:
        copy = tuple.__new__(type(original), items)
    except TypeError:  # a struct sequence, such as the result of torch.max()
        return type(original)(items)
    origins.namespace_of(copy).update(origins.namespace_of(original))
    return copy


def _new_partial(original: Any, function: Any, *values: Any) -> Any:
    count = len(original.args)
    keywords = dict(zip(original.keywords, values[count:], strict=True))
    copy = functools.partial(function, *values[:count], **keywords)
    vars(copy).update(vars(original))
    return copy


class ToThisProcess(Destination):
    """It takes no descriptor, which would share its offset, and none of the user's code."""

    is_starting = accepts_placeholders = False

    def reduce_definition(self, definition: Any) -> Reduced:
        raise SendProblem("it holds code that is loaded here already")

    def reduce_module(self, module: ModuleType) -> Reduced:
        return self.reduce_definition(module)


def reopen(value: Any, endings: Rollback | None = None) -> Any:
    """What `value` arrives as, or None if it cannot be sent. Closing `endings` closes a reader."""
    destination, resource = ToThisProcess(), reducer_registry.find_builtin_reducer(type(value))
    if resource and type(value).__module__.partition(".")[0] not in sys.stdlib_module_names:
        # Other reducers, such as SQLAlchemy's, count on being loaded in another process.
        if not origins.is_in_packages(resource.reducer.__module__, (readers.__name__,)):
            return None
        destination.accepts_placeholders = True  # readers go only where they may fail
    try:
        pickled = Pickler(destination).dumps(value)
        with Patches() as patches:
            patches.set(job_state.current(), "rollback", endings or Rollback())
            return None if destination.problems else pickle.loads(pickled)
    except Exception:  # a library's hooks may refuse in any way
        return None
