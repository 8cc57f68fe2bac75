"""Copy objects within the notebook's process, for a simulated worker.

`copy.deepcopy` will not do: it runs pickling hooks, which may lose state or run the user's code,
and which `compare()` is there to test. `ObjectClassifier` says how an object can be copied without
them, and `Copier` does it. A file or a reader is not copied but opened again, by `reopen`.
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
from typing import Any

from nbsafeloader.base import gc_control
from nbsafeloader.base.errors import SendProblem
from nbsafeloader.base.objects import attributes, cpython_tables, object_graph, origins
from nbsafeloader.base.objects.object_graph import SCALAR_TYPES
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
CONTAINERS_AND_TUPLE = (*CONTAINERS, tuple)
_CONSTANTS = (*SCALAR_TYPES, enum.Enum, frozenset, slice, types.EllipsisType)
_CODE = (type, types.FunctionType, types.ModuleType, staticmethod, classmethod, property)
_WRAPPERS = (types.MethodType, types.BuiltinMethodType, functools.partial, weakref.ref)
# Users put their own data into these, and the library keeps no state of a handle in them.
_HOLDERS_OF_USER_DATA = (
    ("torch.utils.data", "Dataset"),
    ("torch.utils.data", "Sampler"),
    ("torch.nn", "Module"),
    ("argparse", "Namespace"),
    ("types", "SimpleNamespace"),
)
_LIBRARY_CONSTANTS = (("torch", "dtype"), ("torch", "layout"), ("logging", "Logger"))
_DATA_FRAMES = (("pandas", "DataFrame"), ("pandas", "Series"))
_RANDOM_GENERATORS = (
    ("random", "Random"),
    ("torch", "Generator"),
    *(("numpy.random", name) for name in ("Generator", "RandomState", "BitGenerator")),
)
_STREAM_METHODS = ("__next__", "seek", "tell", "grab", "recv", "get_nowait")  # grab is OpenCV's


class ObjectKind(enum.Enum):
    """The groups of objects that are each copied in their own way."""

    CONSTANT = enum.auto()  # it never changes, and so needs no copy
    CODE = enum.auto()  # a class, a function or a module
    WRAPPER = enum.auto()  # it is built from its parts, as a tuple or a bound method is
    ARRAY = enum.auto()  # of NumPy's, or a tensor
    DATA_FRAME = enum.auto()
    IMAGE = enum.auto()
    BUFFER = enum.auto()  # a bytearray or an array.array
    RANDOM_GENERATOR = enum.auto()
    ITERATOR = enum.auto()  # a built-in one, or one of itertools. A generator is a STREAM.
    USER_DATA = enum.auto()  # a container, or an instance whose attributes the user chooses
    LIBRARY_DATA = enum.auto()  # a library's instance that is nothing but its attributes
    STREAM = enum.auto()  # it cannot be copied, and reading moves it on
    HANDLE = enum.auto()  # anything else that cannot be copied


class Copier:
    """Makes one deep copy. It copies containers and instances, and shares what it cannot copy.

    Each copy starts empty, and a queued step fills it later. So the nearest objects come first,
    and no chain of objects is too long for the stack.
    """

    def __init__(self, copy_array: Callable[[Any], Any]) -> None:
        """`copy_array` returns the copy of an array or a tensor, and may leave out attributes."""
        self._copy_array, self._classifier = copy_array, ObjectClassifier()
        self._copies: dict[int, Any] = {}  # by the id of the original
        self._originals: list[Any] = []  # kept alive, so that no id is used twice
        # A step is a function and its arguments. Final steps need complete objects, as to hash.
        self._steps: collections.deque[tuple[Any, ...]] = collections.deque()
        self._final_steps: list[tuple[Any, ...]] = []

    def copy_all(self, value: Any) -> Any:
        with gc_control.paused():
            copy = self._copy(value)
            while self._steps:
                step, *arguments = self._steps.popleft()
                step(*arguments)
            for step, *arguments in self._final_steps:
                step(*arguments)
        self._copies, self._originals, self._final_steps = {}, [], []
        return copy

    def _copy(self, value: Any) -> Any:
        """Return the one copy of `value`, which may still be empty, or `value` if it is shared."""
        if type(value) in SCALAR_TYPES:
            return value
        if id(value) not in self._copies:
            self._originals.append(value)
            self._copies[id(value)] = self._new_copy(value, self._classifier.kind_of(value))
        return self._copies[id(value)]

    def _copy_each(self, values: Iterable[Any]) -> list[Any]:
        listed = list(values)
        return listed if SCALAR_TYPES.issuperset(map(type, listed)) else [*map(self._copy, listed)]

    def _new_copy(self, value: Any, kind: ObjectKind) -> Any:
        if kind in (ObjectKind.USER_DATA, ObjectKind.LIBRARY_DATA):
            return self._new_instance(value)
        if kind is ObjectKind.ARRAY:
            return self._new_array(value)
        return self._new_wrapper(value) if kind is ObjectKind.WRAPPER else value

    def _new_instance(self, value: Any) -> Any:
        cls = type(value)
        if hasattr(cls, "__del__"):  # freeing a copy would close what the original holds
            return value
        base = raw_access.base_among(cls, CONTAINERS)
        allocator: Any = base or (cls if cls is types.SimpleNamespace else object)
        try:
            copy = allocator.__new__(cls)
        except TypeError:  # the class has another base that is written in C
            return value
        if base is collections.defaultdict:
            base.__init__(copy, self._copy(value.default_factory))
        elif base is collections.deque:
            base.__init__(copy, (), value.maxlen)
        if base:
            self._steps.append((self._fill_items, copy, value, base))
        if cls is not base:
            self._steps.append((self._fill_attributes, copy, attributes.read_all(value)))
        return copy

    def _fill_attributes(self, copy: Any, held: dict[str, Any]) -> None:
        attributes.write(copy, dict(zip(held, self._copy_each(held.values()), strict=True)))

    def _fill_items(self, copy: Any, original: Any, base: Any) -> None:
        if not issubclass(base, dict):
            items = self._copy_each(object_graph.list_atomically(base.__iter__, original))
            if base is set:
                self._final_steps.append((set.update, copy, items))
            else:
                base.extend(copy, items)
            return
        keys, values = (self._copy_each(each(original)) for each in (base.keys, base.values))
        pairs = zip(keys, values, strict=False)
        if base is not collections.OrderedDict and SCALAR_TYPES.issuperset(map(type, keys)):
            dict.update(copy, pairs)
        else:
            self._final_steps.append((raw_access.refill, copy, list(pairs)))

    def _new_array(self, array: Any) -> Any:
        if is_a(array, "numpy", "ndarray") and array.dtype.hasobject:
            copy = array.copy("K")
            if array.dtype.kind == "O":
                self._steps.append((self._fill_object_array, copy))
            return copy
        copy = self._copy_array(array)
        if copy is not array and (held := dict(origins.namespace_of(array))):
            held.pop("_mmap", None)  # an np.memmap's link to the original's memory
            self._steps.append((self._fill_attributes, copy, held))
        return copy

    def _fill_object_array(self, array: Any) -> None:
        """Replace each item of an array with dtype=object by its copy."""
        plain = sys.modules["numpy"].asarray(array)
        flat = plain if plain.ndim == 1 else plain.ravel("K")
        items = flat.tolist()
        for position, item in enumerate(self._copy_each(items)):
            if item is not items[position]:
                flat[position] = item

    def _new_wrapper(self, value: Any) -> Any:
        """Rebuild a tuple, method, weak reference or partial, if any of its parts has a copy."""
        cls = type(value)
        build: Callable[..., Any]
        if cls is tuple or (issubclass(cls, tuple) and classes.is_made_in_python(cls)):
            parts, build = list(tuple.__iter__(value)), lambda *items: _new_tuple(value, items)
        elif cls is types.MethodType:
            parts, build = [value.__func__, value.__self__], types.MethodType
        elif cls is types.BuiltinMethodType:
            parts, build = [value.__self__], operator.attrgetter(value.__name__)
        elif cls is weakref.ref:
            parts, build = [value()], weakref.ref
        elif cls is functools.partial:
            parts = [value.func, *value.args, *value.keywords.values()]
            build = functools.partial(_new_partial, value)
        else:
            return value
        copies = self._copy_each(parts)
        return value if raw_access.are_identical(copies, parts) else build(*copies)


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
    """The destination of a pickle that this same process will load.

    It takes no descriptor, which would share the original's offset, and none of the user's code.
    """

    is_starting = accepts_placeholders = False

    def reduce_definition(self, definition: Any) -> Reduced:
        raise SendProblem("it holds code that is loaded here already")

    def reduce_module(self, module: types.ModuleType) -> Reduced:
        return self.reduce_definition(module)


def reopen(value: Any, cleanup: Rollback | None = None) -> Any:
    """Open a file, a reader or a map again, through the reducer that sends it to real workers.

    Return None if it cannot be sent. Closing `cleanup` closes a library's reader that was opened.
    """
    destination, builtin = ToThisProcess(), reducer_registry.find_builtin_reducer(type(value))
    if builtin and type(value).__module__.partition(".")[0] not in sys.stdlib_module_names:
        # Other reducers, such as SQLAlchemy's, count on being loaded in another process.
        if not origins.is_in_packages(builtin.reducer.__module__, (readers.__name__,)):
            return None
        destination.accepts_placeholders = True  # a reader is sent only where it may fail to open
    try:
        pickled = Pickler(destination).dumps(value)
        with Patches() as patches:
            patches.set(job_state.current(), "rollback", cleanup or Rollback())
            return None if destination.problems else pickle.loads(pickled)
    except Exception:  # a library's hooks may refuse in any way
        return None


class ObjectClassifier:
    """Finds the `ObjectKind` of objects. It caches by id, so they must outlive it."""

    def __init__(self) -> None:
        self._by_type: dict[type, ObjectKind] = {}
        self._library_globals: set[int] = set()
        self._free_of_handles: set[int] = set()

    def kind_of(self, value: Any) -> ObjectKind:
        kind = self._kind_by_type(value)
        if kind is ObjectKind.LIBRARY_DATA:
            if id(value) in self._library_globals:
                return ObjectKind.CONSTANT  # the library may compare it by identity
            if not self._is_free_of_handles(value):
                # Its other attributes may describe the handle, and must stay consistent with it.
                kind = _stream_or_handle(type(value))
        if kind is ObjectKind.STREAM and isinstance(value, io.IOBase) and not _is_readable(value):
            return ObjectKind.HANDLE
        return kind

    def _kind_by_type(self, value: Any) -> ObjectKind:
        if (kind := self._by_type.get(cls := type(value))) is None:
            kind = self._by_type[cls] = _classify(value)
            if kind is ObjectKind.LIBRARY_DATA:
                namespace = origins.namespace_of(sys.modules.get(cls.__module__))
                self._library_globals.update(map(id, list(namespace.values())))
        return kind

    def _is_free_of_handles(self, value: Any) -> bool:
        waiting, seen = [value], {id(value)}
        while waiting:
            for _, part in object_graph.non_scalar_parts(waiting.pop()):
                if id(part) in seen or id(part) in self._free_of_handles:
                    continue
                kind = self._kind_by_type(part)
                if kind in (ObjectKind.STREAM, ObjectKind.HANDLE):
                    return False
                if (
                    kind in (ObjectKind.LIBRARY_DATA, ObjectKind.WRAPPER)
                    or type(part) in CONTAINERS
                ):
                    seen.add(id(part))
                    waiting.append(part)
        self._free_of_handles |= seen
        return True


def is_a(value: Any, module: str, class_name: str) -> bool:
    """As `isinstance`, for a library that may not be imported. It runs no code of a proxy's."""
    return issubclass(type(value), getattr(sys.modules.get(module), class_name, ()))


def is_user_function(value: Any) -> bool:
    """Whether `value` is a function whose globals are those of one of the user's modules."""
    return type(value) is types.FunctionType and origins.is_user_namespace(value.__globals__)


def is_user_code(value: Any) -> bool:
    """Whether `value` is a function, a class or a module of the user's."""
    if issubclass(type(value), types.ModuleType):
        return origins.is_user_namespace(origins.namespace_of(value))
    if issubclass(type(value), type):
        return origins.is_user_module(value.__module__)
    return is_user_function(value)


def is_channel(value: Any) -> bool:
    """Whether `value` is a socket, pipe or queue from which a worker takes the notebook's items."""
    cls = type(value)
    # A real worker gets a copy of a queue.Queue, but shares a queue of multiprocessing's.
    is_queue = hasattr(cls, "get_nowait") and not issubclass(cls, queue.Queue)
    return is_queue or hasattr(cls, "recv")


def generator_behind(value: Any) -> Any:
    """Return the object with the state of a random generator, or of its method. Otherwise None."""
    value = value.__self__ if type(value) is types.BuiltinMethodType else value
    if type(value) in (dict, list, tuple):  # a shortcut for most of a large dataset
        return None
    if is_a(value, "numpy.random", "Generator"):
        return value.bit_generator
    has_state = _is_any(value, _RANDOM_GENERATORS) and not is_a(value, "random", "SystemRandom")
    return value if has_state else None


def _classify(value: Any) -> ObjectKind:
    """Return the kind of all objects that have the type of `value`."""
    cls = type(value)
    if cls is object or issubclass(cls, _CONSTANTS) or _is_any(value, _LIBRARY_CONSTANTS):
        return ObjectKind.CONSTANT
    if issubclass(cls, _CODE):
        return ObjectKind.CODE
    if cls in (*_WRAPPERS, cpython_tables.LRU_CACHE_TYPE, PerWorkerProxy) or issubclass(cls, tuple):
        return ObjectKind.WRAPPER
    if is_a(value, "numpy", "ndarray") or is_a(value, "torch", "Tensor"):
        return ObjectKind.ARRAY
    if _is_any(value, _DATA_FRAMES):
        return ObjectKind.DATA_FRAME
    if is_a(value, "PIL.Image", "Image"):
        return ObjectKind.IMAGE
    if cls in (bytearray, array.array):
        return ObjectKind.BUFFER
    if _is_any(value, _RANDOM_GENERATORS):
        has_state = generator_behind(value) is not None
        return ObjectKind.RANDOM_GENERATOR if has_state else ObjectKind.CONSTANT
    is_builtin = cls.__module__ in ("builtins", "itertools") and cls is not types.GeneratorType
    if is_builtin and issubclass(cls, Iterator):
        return ObjectKind.ITERATOR
    return _classify_instance(value)


def _classify_instance(value: Any) -> ObjectKind:
    cls, module = type(value), type(value).__module__
    is_transparent = raw_access.has_only_python_state(cls) or issubclass(cls, CONTAINERS)
    if cls in CONTAINERS or (is_transparent and _is_any(value, _HOLDERS_OF_USER_DATA)):
        return ObjectKind.USER_DATA
    if origins.is_in_packages(module, ("nbsafeloader",)) or origins.is_front_end(module):
        return ObjectKind.HANDLE
    if reducer_registry.find_builtin_reducer(cls):
        return _stream_or_handle(cls)
    if is_transparent and origins.is_user_module(module):
        return ObjectKind.USER_DATA
    if _hashes_by_value(value):  # by convention it never changes: a date, a path, a pattern
        return ObjectKind.CONSTANT
    if is_transparent and not hasattr(cls, "__del__"):
        return ObjectKind.LIBRARY_DATA
    return _stream_or_handle(cls)


def _stream_or_handle(cls: type) -> ObjectKind:
    is_stream = any(hasattr(cls, name) for name in _STREAM_METHODS)
    return ObjectKind.STREAM if is_stream else ObjectKind.HANDLE


def _is_any(value: Any, class_names: tuple[tuple[str, str], ...]) -> bool:
    return any(is_a(value, *name) for name in class_names)


def _hashes_by_value(value: Any) -> bool:
    method: Any = type(value).__hash__
    try:
        return method is not object.__hash__ and hash(value) is not None
    except Exception:  # ctypes has a __hash__ that only raises
        return False


def _is_readable(file: io.IOBase) -> bool:
    try:
        return not file.closed and file.readable()
    except ValueError:  # its buffer has been detached
        return False
