"""Reducers for open files, compressed files, archives and a kernel's output streams.

A child reads a file from an offset of its own, which starts where the parent's is. It writes
through the parent's descriptor, so that what several processes add does not overlap.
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
from nbsafeloader.base.pickle_steps import CallOnLoad, FallibleCallOnLoad, Reduced, return_last
from nbsafeloader.base.system import system
from nbsafeloader.memory import open_files
from nbsafeloader.pickling import job_state
from nbsafeloader.pickling.destination import Destination
from nbsafeloader.pickling.reducer_registry import reducer_for

_NEWLINES = ("", "\n", "\r", "\r\n")
_CHUNK_CHARACTERS = 2**20


@reducer_for(io.BufferedReader, io.BufferedWriter, io.BufferedRandom)
def reduce_buffered(file: Any, destination: Destination) -> Reduced:
    if file.closed:
        return _rebuild_closed, (type(file), getattr(file, "name", None))
    if file.writable():
        file.flush()  # or each child would write the waiting bytes again
    position = file.tell() if file.readable() and file.seekable() else None
    return _rebuild_buffered, (type(file), file.raw, position)


@reducer_for(io.TextIOWrapper)
def reduce_text(file: io.TextIOWrapper, _destination: Destination) -> Reduced:
    if file.closed:
        return _rebuild_closed, (type(file), getattr(file, "name", None))
    position = _text_position(file) if file.readable() and file.seekable() else None
    if file.writable():
        file.flush()
    # A writer gets line buffering, so that the lines of several workers do not mix.
    options = file.encoding, file.errors, _newline_of(file), file.writable()
    return _rebuild_text, (file.buffer, options, position, vars(file))


@reducer_for("tempfile:_TemporaryFileWrapper")
def reduce_named_temporary(wrapper: Any, _destination: Destination) -> Reduced:
    return type(wrapper), (wrapper.file, wrapper.name, False)  # deleting is the parent's job


class _ReadWriteFile(io.FileIO):
    """A child's file that is open for both reading and writing.

    It has an offset of its own. But a write at `end` goes through the parent's descriptor,
    `shared`, so that several processes append in turn.
    """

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


@reducer_for(io.FileIO, _ReadWriteFile)
def reduce_raw(file: io.FileIO, destination: Destination) -> Reduced:
    if file.closed:
        return _rebuild_closed, (io.FileIO, file.name)
    fd = file.fileno()
    status = os.fstat(fd)
    if file.readable() and not stat.S_ISREG(status.st_mode) and not file.seekable():
        raise SendProblem("it reads from a pipe or a terminal, which gives each byte only once")
    if not file.writable():
        own = reopen_in_child(fd, file.name, os.O_RDONLY, destination)
        return _rebuild_raw, (own, "r", file.name, file.tell())
    if destination.handles is None:
        raise SendProblem(
            "it is open for writing, and can be shared only while a local process starts",
            "Open it in the function that writes, in mode 'a'.",
        )
    shared = getattr(file, "shared", file).fileno()
    if not file.readable():
        mode = "a" if "a" in file.mode else "w"
        return _rebuild_raw, (destination.handles.descriptor(shared), mode, file.name, None)
    flags = os.O_RDWR | (os.O_APPEND if "a" in file.mode else 0)
    own = reopen_in_child(fd, file.name, flags, destination)
    end = status.st_size if file.tell() == status.st_size else -1
    passed = destination.handles.descriptor(shared)
    return _rebuild_read_write, (own, passed, file.name, file.tell(), end)


def reopen_in_child(fd: int, name: object, flags: int, destination: Destination) -> CallOnLoad:
    """Return a step that unpickles as a new descriptor for the file, with an offset of its own.

    `flags` must never create or truncate.
    """
    if system.descriptor_path(fd) and destination.handles:  # works even for a deleted file
        passed = destination.handles.descriptor(fd)
        return FallibleCallOnLoad(open_files.reopen_descriptor, passed, flags)
    if (path := open_files.path_of(fd, name)) is None:
        raise open_files.file_gone()
    return FallibleCallOnLoad(open_files.FileRef.at(path, destination.is_remote).open, flags)


def _rebuild_raw(fd: int, mode: str, name: Any, position: int | None) -> io.FileIO:
    file = io.FileIO(fd, mode)  # over a descriptor, "w" does not truncate
    file.name = name
    if position is not None:
        file.seek(position)
    return file


def _rebuild_read_write(own: int, shared: int, name: Any, position: int, end: int) -> io.FileIO:
    file = _ReadWriteFile(own, "r+")
    file.name, file.shared, file.end = name, io.FileIO(shared, "w"), end
    file.seek(position)
    return file


def _rebuild_buffered(kind: Any, raw: Any, position: int | None) -> Any:
    return _finish_opening(kind(raw), position)


def _rebuild_text(
    buffer: Any, options: tuple[Any, ...], position: int | None, attributes: Any
) -> Any:
    file = io.TextIOWrapper(buffer, *options)
    vars(file).update(attributes)
    return _finish_opening(file, position)


def _finish_opening(file: Any, position: int | None) -> Any:
    """Seek to `position`, and record a writer so that the end of the job flushes it."""
    if position is not None:
        file.seek(position)
    if file.writable():
        job_state.current().writers.append(file)
    return file


def _rebuild_closed(kind: Any, name: Any) -> Any:
    raw = io.FileIO(os.devnull, "r+")
    raw.name = name
    with kind(raw) if kind is not io.FileIO else raw as file:
        return file


def _text_position(file: io.TextIOWrapper) -> int:
    """Return `file.tell()`, even in the middle of a loop over the file's lines."""
    try:
        return file.tell()
    except OSError:
        # next() has switched tell() off. Counting characters finds the same place again.
        left = sum(map(len, iter(lambda: file.read(_CHUNK_CHARACTERS), "")))
        file.seek(0)
        already_read = sum(map(len, iter(lambda: file.read(_CHUNK_CHARACTERS), ""))) - left
        file.seek(0)
        while already_read:
            already_read -= len(file.read(min(already_read, _CHUNK_CHARACTERS)))
        return file.tell()


def _newline_of(file: io.TextIOWrapper) -> str | None:
    """Return the `newline` argument of open(), which only the garbage collector can show."""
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
    return _rebuild_compressed, (type(file), source, file.tell())


@reducer_for("zipfile:ZipFile", "tarfile:TarFile", subclasses=True)
def reduce_archive(archive: Any, _destination: Destination) -> Reduced:
    """Refuse an archive that is being written. A reader needs no more than its open file."""
    is_open = not archive.closed if hasattr(archive, "closed") else archive.fp is not None
    if is_open and archive.mode != "r":
        raise errors.open_writer_problem()
    return NotImplemented


def _rebuild_compressed(kind: Any, source: Any, position: int) -> Any:
    source.seek(0)
    file = kind(fileobj=source, mode="rb") if kind.__name__ == "GzipFile" else kind(source)
    file.seek(position)
    return file


@reducer_for("ipykernel.iostream:OutStream", subclasses=True)
def reduce_kernel_stream(stream: Any, _destination: Destination) -> Reduced:
    """Send a kernel's stdout or stderr as the child's own, which leads back to the cell."""
    return getattr, (sys, stream.name)


@reducer_for(FunctionType)
def reduce_ipython_write(function: FunctionType, _destination: Destination) -> Reduced:
    """Unwrap `sys.stdout.write`, which IPython 9 puts in a closure over the shell during a cell."""
    if function.__qualname__ != "InteractiveShell._tee.<locals>.write":
        return NotImplemented
    original = inspect.getclosurevars(function).nonlocals.get("original_write")
    return (return_last, (original,)) if original else NotImplemented
