"""Checksums of text, buffers and objects written in C, which are equal in any process.

A diff cannot look into an array or a connection, so it compares a checksum of what would be sent.
"""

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

# These are not compared. torch seeds them in a worker, and other children get native settings.
_GLOBAL_GENERATORS = ("random:_inst", "numpy.random.mtrand:_rand", "torch:default_generator")
_MOST_INSTANCES = 1000
# Matches the format of a buffer whose items have pointers, which differ between processes.
_POINTER_FORMAT = re.compile(r"(?<![:\w])\d*([OPz&X]|Z(?![fdg]))")
_NOT_MEMOISED = frozenset({*object_graph.SCALAR_TYPES, tuple})
# The checksum of any unseeded random generator. Whatever it has drawn, a child's own is as good.
UNSEEDED = ("unseeded",)


def of_text(text: str) -> int:
    return zlib.crc32(text.encode(errors="surrogatepass"))


def of_native(value: Any) -> Any:
    """Return a checksum of what would be sent for `value`, or None if nothing can be.

    For an object that pickles as a name, such as `torch.float16`, return that name.
    """
    if any(value is _loaded_global(path) for path in _GLOBAL_GENERATORS):
        return None
    if random_seeds.is_unseeded(value):
        return UNSEEDED
    with contextlib.suppress(Exception):  # the object refuses to be pickled, in any way
        return _of_memory_and_attributes(value) or _of_pickle(value)
    return None


def may_change_in_place(value: Any) -> bool:
    """Whether a native object is mutable. One that hashes by its value is taken not to be."""
    return not hashes_by_value(value) or _is_a_tensor(value) or process_local.is_ctypes_data(value)


def hashes_by_value(value: Any) -> bool:
    method: Any = type(value).__hash__
    return method not in (None, object.__hash__)


def _of_memory_and_attributes(value: Any) -> Any:
    """Checksum a buffer, with what a subclass keeps beside it, such as a mask or a unit."""
    checksum, attributes = _of_memory(value), origins.namespace_of(value)
    with contextlib.suppress(Exception):  # then its memory is all that there is to go by
        return (*checksum, _of_pickle(attributes)) if checksum and attributes else checksum
    return checksum


def _of_memory(value: Any) -> Any:
    """Return the type, shape and checksum of a tensor or a buffer. None for anything else."""
    if _is_a_tensor(value):
        dense = value.detach().to_dense()  # NumPy lacks some of torch's types, so read the bytes
        content = dense.reshape(-1).contiguous().view(_loaded_global("torch:uint8")).numpy()
        return str(value.dtype), tuple(value.shape), value.requires_grad, zlib.crc32(content)
    with contextlib.suppress(TypeError, ValueError, BufferError), memoryview(value) as view:
        if not _POINTER_FORMAT.search(view.format):
            content = view if view.c_contiguous else view.tobytes()
            return view.format, view.shape, zlib.crc32(content)
    return None


def _of_pickle(value: Any) -> int | str:
    pickler = _ChecksumPickler(file := _ChecksumFile(), id(value))
    reduced = pickler.reducer_override(value)
    if reduced is NotImplemented:
        own = operator.methodcaller("__reduce_ex__", 4)
        reduced = copyreg.dispatch_table.get(type(value), own)(value)
    match reduced:  # an object that pickles as a name never changes
        case str(name) | (_, (str(name),)):
            return name
    pickler.dump([*reduced[:3], *(list(items or ()) for items in reduced[3:5])])
    return file.total


class _ChecksumFile:
    """A file that keeps only the checksum of what is written to it."""

    def __init__(self) -> None:
        self.total = 0

    def write(self, content: Any) -> None:
        self.total = zlib.crc32(content, self.total)


class _ChecksumPickler(pickle.Pickler):
    """Writes the same bytes for equal values in any process. The bytes are never loaded."""

    def __init__(self, file: _ChecksumFile, own_id: int) -> None:
        super().__init__(file, 4)
        self._own_id = own_id  # the pickled object's, which may be too low for `is_address`
        self.fast = True  # no memo, or equal values would differ in which strings they share
        self._instances_left = _MOST_INSTANCES
        self._memo: dict[int, tuple[int, Any]] = {}  # our own memo, for all but `_NOT_MEMOISED`

    def persistent_id(self, value: Any) -> Any:
        if process_local.is_address(value) or (type(value) is int and value == self._own_id):
            raise pickle.PicklingError("it is a memory address in this process")
        if type(value) in _NOT_MEMOISED:
            return None
        if id(value) in self._memo:
            return self._memo[id(value)][0]
        self._memo[id(value)] = len(self._memo), value
        is_a_set = type(value) in (set, frozenset)  # whose order is each process's own
        return sorted(map(repr, value)) if is_a_set else None

    def reducer_override(self, value: Any) -> Reduced:
        kind = type(value)
        if issubclass(kind, (type, FunctionType)):
            return NotImplemented
        self._instances_left -= bool(kind.__dictoffset__)
        if self._instances_left < 0:
            raise pickle.PicklingError("it refers to too many other objects")
        if issubclass(kind, io.IOBase) and hasattr(value, "name"):
            return _reduce_file(value)
        if checksum := _of_memory(value):
            return tuple, (checksum,), origins.namespace_of(value) or None
        builtin = reducer_registry.find_builtin_reducer(kind)
        return builtin.reducer(value, ToRemoteRank()) if builtin else NotImplemented


def _reduce_file(file: Any) -> Reduced:
    """Reduce a file to its name, mode and position. Its reducer would flush and duplicate it."""
    label = f"{file.name} {getattr(file, 'mode', '')}"
    if file.closed or not (file.readable() and file.seekable()) or file is sys.__stdin__:
        return str, (label,)
    try:
        return str, (label, file.tell())
    except OSError:  # next() has switched tell() off
        return str, (label, None)


def _is_a_tensor(value: Any) -> bool:
    return issubclass(type(value), _loaded_global("torch:Tensor") or ())


def _loaded_global(path: str) -> Any:
    """Return the global named as in "torch:Tensor", or None. This imports nothing."""
    module, _, name = path.partition(":")
    return origins.namespace_of(sys.modules.get(module)).get(name)
