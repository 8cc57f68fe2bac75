"""Short signs of what text, buffers and objects written in C hold."""

from __future__ import annotations

import contextlib
import copyreg
import io
import operator
import pickle
import re
import sys
import zlib
from types import FunctionType
from typing import Any

from nbsafeloader.base.objects import object_graph, origins, process_local, random_seeds
from nbsafeloader.base.pickle_steps import Reduced
from nbsafeloader.pickling import reducer_registry
from nbsafeloader.pickling.destination import ToRemoteRank

# torch seeds these in a worker, and they travel as native settings otherwise.
_GLOBAL_GENERATORS = ("random:_inst", "numpy.random.mtrand:_rand", "torch:default_generator")
_MOST_INSTANCES = 1000
_POINTERS = re.compile(r"(?<![:\w])\d*([OPz&X]|Z(?![fdg]))")  # among the items of a buffer's format
_UNSHARED = frozenset({*object_graph.SCALAR_TYPES, tuple})
UNSEEDED = ("unseeded",)  # whatever it has drawn, a child's own is as good


def of_text(text: str) -> int:
    return zlib.crc32(text.encode(errors="surrogatepass"))


def of_bytes(content: Any) -> int:
    return zlib.crc32(content)


def of_native(value: Any) -> Any:
    """A sign of what would be sent for it, or None if nothing can be."""
    if any(value is _held_at(home) for home in _GLOBAL_GENERATORS):
        return None
    if random_seeds.is_unseeded(value):
        return UNSEEDED
    with contextlib.suppress(Exception):  # however it refuses
        return _of_memory_and_attributes(value) or _of_pickle(value)
    return None


def may_change(value: Any) -> bool:
    return not hashes_by_value(value) or _is_a_tensor(value) or process_local.is_ctypes_data(value)


def hashes_by_value(value: Any) -> bool:
    method: Any = type(value).__hash__
    return method not in (None, object.__hash__)


def _of_memory_and_attributes(value: Any) -> Any:
    """A subclass may keep more beside its buffer, such as a mask or a unit."""
    sign, attributes = _of_memory(value), origins.namespace_of(value)
    with contextlib.suppress(Exception):  # then its memory is all that there is to go by
        return (*sign, _of_pickle(attributes)) if sign and attributes else sign
    return sign


def _of_memory(value: Any) -> Any:
    if _is_a_tensor(value):
        dense = value.detach().to_dense()  # NumPy lacks some of torch's types, so read the bytes
        content = dense.reshape(-1).contiguous().view(_held_at("torch:uint8")).numpy()
        return str(value.dtype), tuple(value.shape), value.requires_grad, of_bytes(content)
    with contextlib.suppress(TypeError, ValueError, BufferError), memoryview(value) as view:
        if not _POINTERS.search(view.format):
            return view.format, view.shape, of_bytes(view if view.c_contiguous else view.tobytes())
    return None


def _of_pickle(value: Any) -> int | str:
    digester = _Digester(checksum := _Checksum(), id(value))
    reduced = digester.reducer_override(value)
    if reduced is NotImplemented:
        own = operator.methodcaller("__reduce_ex__", 4)
        reduced = copyreg.dispatch_table.get(type(value), own)(value)
    match reduced:  # one that goes by a name, such as torch.float16, never changes
        case str(name) | (_, (str(name),)):
            return name
    digester.dump([*reduced[:3], *(list(items or ()) for items in reduced[3:5])])
    return checksum.total


class _Checksum:
    def __init__(self) -> None:
        self.total = 0

    def write(self, content: Any) -> None:
        self.total = zlib.crc32(content, self.total)


class _Digester(pickle.Pickler):
    """Writes the same bytes for equal values in any process. They are never loaded."""

    def __init__(self, checksum: _Checksum, own_id: int) -> None:
        super().__init__(checksum, 4)
        self._own_id = own_id  # of what it digests. A low address would pass for a number.
        self.fast = True  # no memo, or equal values would differ in which strings they share
        self._room = _MOST_INSTANCES
        self._met: dict[int, tuple[int, Any]] = {}  # in its place, for all other objects

    def persistent_id(self, value: Any) -> Any:
        if process_local.is_address(value) or (type(value) is int and value == self._own_id):
            raise pickle.PicklingError("it is a memory address in this process")
        if type(value) in _UNSHARED:
            return None
        if id(value) in self._met:
            return self._met[id(value)][0]
        self._met[id(value)] = len(self._met), value
        is_a_set = type(value) in (set, frozenset)  # whose order is each process's own
        return sorted(map(repr, value)) if is_a_set else None

    def reducer_override(self, value: Any) -> Reduced:
        kind = type(value)
        if issubclass(kind, (type, FunctionType)):
            return NotImplemented
        self._room -= bool(kind.__dictoffset__)
        if self._room < 0:
            raise pickle.PicklingError("it refers to too many other objects")
        if issubclass(kind, io.IOBase) and hasattr(value, "name"):
            return _sign_of_file(value)
        if sign := _of_memory(value):
            return tuple, (sign,), origins.namespace_of(value) or None
        resource = reducer_registry.find_builtin_reducer(kind)
        return resource.reducer(value, ToRemoteRank()) if resource else NotImplemented


def _sign_of_file(file: Any) -> Reduced:
    """Its reducer would flush it, and take a descriptor."""
    label = f"{file.name} {getattr(file, 'mode', '')}"
    if file.closed or not (file.readable() and file.seekable()) or file is sys.__stdin__:
        return str, (label,)
    try:
        return str, (label, file.tell())
    except OSError:  # next() has switched tell() off
        return str, (label, None)


def _is_a_tensor(value: Any) -> bool:
    return issubclass(type(value), _held_at("torch:Tensor") or ())


def _held_at(home: str) -> Any:
    module, _, name = home.partition(":")
    return origins.namespace_of(sys.modules.get(module)).get(name)
