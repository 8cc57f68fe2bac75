"""Open files. Readers get an offset of their own, and writers share the parent's.

Compressed files and archives. Zip and tar readers need nothing beyond their open file.

A kernel's streams, which become the child's own, and so lead back to the cell.
"""

from __future__ import annotations

import codecs
import gc
import inspect
import io
import os
import stat
import sys
from types import FunctionType
from typing import Any

from nbsafeloader.base import errors
from nbsafeloader.base.errors import SendProblem
from nbsafeloader.base.pickle_steps import Reduced, return_last
from nbsafeloader.pickling import job_state
from nbsafeloader.pickling.destination import Destination
from nbsafeloader.pickling.reducer_registry import reducer_for
from nbsafeloader.reducers import memory_maps

_NEWLINES = ("", "\n", "\r", "\r\n")
_CHUNK = 2**20


@reducer_for(io.BufferedReader, io.BufferedWriter, io.BufferedRandom)
def reduce_buffered(file: Any, destination: Destination) -> Reduced:
    if file.closed:
        return _closed, (type(file), getattr(file, "name", None))
    if file.writable():
        file.flush()  # or each child would write the waiting bytes again
    position = file.tell() if file.readable() and file.seekable() else None
    return _buffered, (type(file), file.raw, position)


@reducer_for(io.TextIOWrapper)
def reduce_text(file: io.TextIOWrapper, _destination: Destination) -> Reduced:
    if file.closed:
        return _closed, (type(file), getattr(file, "name", None))
    position = _text_position(file) if file.readable() and file.seekable() else None
    if file.writable():
        file.flush()
    # Whole lines, so that the lines of several workers do not mix.
    options = file.encoding, file.errors, _newline_of(file), file.writable()
    return _text, (file.buffer, options, position, vars(file))


@reducer_for("tempfile:_TemporaryFileWrapper")
def reduce_named_temporary(wrapper: Any, _destination: Destination) -> Reduced:
    return type(wrapper), (wrapper.file, wrapper.name, False)  # deleting is the parent's job


class _SharedEnd(io.FileIO):
    """Open for reading and writing: reads have their own offset, and additions take turns."""

    shared: io.FileIO
    end: int

    def write(self, data: Any) -> int:
        if self.tell() != self.end:
            return super().write(data)
        count = self.shared.write(data)
        self.end = self.seek(self.shared.tell())
        return count

    def close(self) -> None:
        self.shared.close()
        super().close()


@reducer_for(io.FileIO, _SharedEnd)
def reduce_raw(file: io.FileIO, destination: Destination) -> Reduced:
    if file.closed:
        return _closed, (io.FileIO, file.name)
    fd = file.fileno()
    status = os.fstat(fd)
    if file.readable() and not stat.S_ISREG(status.st_mode) and not file.seekable():
        raise SendProblem("it reads from a pipe or a terminal, which gives each byte only once")
    if not file.writable():
        own = memory_maps.reopen_in_child(fd, file.name, os.O_RDONLY, destination)
        return _raw, (own, "r", file.name, file.tell())
    if destination.handles is None:
        raise SendProblem(
            "it is open for writing, and can be shared only while a local process starts",
            "Open it in the function that writes, in mode 'a'.",
        )
    shared = getattr(file, "shared", file).fileno()
    if not file.readable():
        mode = "a" if "a" in file.mode else "w"
        return _raw, (destination.handles.descriptor(shared), mode, file.name, None)
    flags = os.O_RDWR | (os.O_APPEND if "a" in file.mode else 0)
    own = memory_maps.reopen_in_child(fd, file.name, flags, destination)
    end = status.st_size if file.tell() == status.st_size else -1
    return _both_ways, (own, destination.handles.descriptor(shared), file.name, file.tell(), end)


def _raw(fd: int, mode: str, name: Any, position: int | None) -> io.FileIO:
    file = io.FileIO(fd, mode)  # over a descriptor, "w" does not truncate
    file.name = name
    if position is not None:
        file.seek(position)
    return file


def _both_ways(own: int, shared: int, name: Any, position: int, end: int) -> io.FileIO:
    file = _SharedEnd(own, "r+")
    file.name, file.shared, file.end = name, io.FileIO(shared, "w"), end
    file.seek(position)
    return file


def _buffered(kind: Any, raw: Any, position: int | None) -> Any:
    return _positioned(kind(raw), position)


def _text(buffer: Any, options: tuple[Any, ...], position: int | None, labels: Any) -> Any:
    file = io.TextIOWrapper(buffer, *options)
    vars(file).update(labels)
    return _positioned(file, position)


def _positioned(file: Any, position: int | None) -> Any:
    if position is not None:
        file.seek(position)
    if file.writable():
        job_state.current().writers.append(file)
    return file


def _closed(kind: Any, name: Any) -> Any:
    raw = io.FileIO(os.devnull, "r+")
    raw.name = name
    with kind(raw) if kind is not io.FileIO else raw as file:
        return file


def _text_position(file: io.TextIOWrapper) -> int:
    try:
        return file.tell()
    except OSError:
        # next() has switched tell() off. Counting characters finds the same place again.
        left = sum(map(len, iter(lambda: file.read(_CHUNK), "")))
        file.seek(0)
        behind = sum(map(len, iter(lambda: file.read(_CHUNK), ""))) - left
        file.seek(0)
        while behind:
            behind -= len(file.read(min(behind, _CHUNK)))
        return file.tell()


def _newline_of(file: io.TextIOWrapper) -> str | None:
    """The `newline` argument, which has no attribute, but shows among the file's parts."""
    parts = gc.get_referents(file)
    spelled = [part for part in parts if type(part) is str and part in _NEWLINES]
    universal = [part for part in parts if type(part) is io.IncrementalNewlineDecoder]
    if not universal:
        return spelled[0] if spelled else None
    if "" not in spelled:
        return None
    decoder = universal[0]
    state = decoder.getstate()
    decoder.reset()
    translates = decoder.decode(codecs.encode("\r\n", file.encoding)) == "\n"
    decoder.setstate(state)
    return None if translates else ""


@reducer_for("gzip:GzipFile", "bz2:BZ2File", "lzma:LZMAFile")
def reduce_compressed(file: Any, _destination: Destination) -> Reduced:
    if file.closed:
        raise errors.closed_handle_problem()
    if file.writable():
        raise errors.open_writer_problem()
    source = file.fileobj if hasattr(file, "fileobj") else file._fp
    return _reopen, (type(file), source, file.tell())


@reducer_for("zipfile:ZipFile", "tarfile:TarFile", subclasses=True)
def reduce_archive(archive: Any, _destination: Destination) -> Reduced:
    is_open = not archive.closed if hasattr(archive, "closed") else archive.fp is not None
    if is_open and archive.mode != "r":
        raise errors.open_writer_problem()
    return NotImplemented


def _reopen(kind: Any, source: Any, position: int) -> Any:
    source.seek(0)
    file = kind(fileobj=source, mode="rb") if kind.__name__ == "GzipFile" else kind(source)
    file.seek(position)
    return file


@reducer_for("ipykernel.iostream:OutStream", subclasses=True)
def reduce_kernel_stream(stream: Any, _destination: Destination) -> Reduced:
    return getattr, (sys, stream.name)


@reducer_for(FunctionType)
def reduce_recording_write(function: FunctionType, _destination: Destination) -> Reduced:
    """While a cell runs, IPython 9 wraps `sys.stdout.write` in a closure over the shell."""
    if function.__qualname__ != "InteractiveShell._tee.<locals>.write":
        return NotImplemented
    original = inspect.getclosurevars(function).nonlocals.get("original_write")
    return (return_last, (original,)) if original else NotImplemented
