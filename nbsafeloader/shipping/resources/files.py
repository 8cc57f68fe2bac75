"""Open files. Readers get an offset of their own, and writers share the parent's."""

from __future__ import annotations

import codecs
import gc
import io
import os
import stat
from typing import Any

from nbsafeloader.base.errors import Obstacle
from nbsafeloader.objects.steps import Reduced
from nbsafeloader.shipping import received
from nbsafeloader.shipping.destination import Destination
from nbsafeloader.shipping.reducers import reduces
from nbsafeloader.shipping.resources import reopening

_NEWLINES = ("", "\n", "\r", "\r\n")
_CHUNK = 2**20


@reduces(io.BufferedReader, io.BufferedWriter, io.BufferedRandom)
def reduce_buffered(file: Any, destination: Destination) -> Reduced:
    if file.closed:
        return _closed, (type(file), getattr(file, "name", None))
    if file.writable():
        file.flush()  # or each child would write the waiting bytes again
    position = file.tell() if file.readable() and file.seekable() else None
    return _buffered, (type(file), file.raw, position)


@reduces(io.TextIOWrapper)
def reduce_text(file: io.TextIOWrapper, _destination: Destination) -> Reduced:
    if file.closed:
        return _closed, (type(file), getattr(file, "name", None))
    position = _text_position(file) if file.readable() and file.seekable() else None
    if file.writable():
        file.flush()
    # Whole lines, so that the lines of several workers do not mix.
    options = file.encoding, file.errors, _newline_of(file), file.writable()
    return _text, (file.buffer, options, position, vars(file))


@reduces("tempfile:_TemporaryFileWrapper")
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


@reduces(io.FileIO, _SharedEnd)
def reduce_raw(file: io.FileIO, destination: Destination) -> Reduced:
    if file.closed:
        return _closed, (io.FileIO, file.name)
    fd = file.fileno()
    status = os.fstat(fd)
    if file.readable() and not stat.S_ISREG(status.st_mode) and not file.seekable():
        raise Obstacle("it reads from a pipe or a terminal, which gives each byte only once")
    if not file.writable():
        own = reopening.of_descriptor(fd, file.name, os.O_RDONLY, destination)
        return _raw, (own, "r", file.name, file.tell())
    if destination.handles is None:
        raise Obstacle(
            "it is open for writing, and can be shared only while a local process starts",
            "Open it in the function that writes, in mode 'a'.",
        )
    shared = getattr(file, "shared", file).fileno()
    if not file.readable():
        mode = "a" if "a" in file.mode else "w"
        return _raw, (destination.handles.descriptor(shared), mode, file.name, None)
    flags = os.O_RDWR | (os.O_APPEND if "a" in file.mode else 0)
    own = reopening.of_descriptor(fd, file.name, flags, destination)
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
        received.current().writers.append(file)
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
