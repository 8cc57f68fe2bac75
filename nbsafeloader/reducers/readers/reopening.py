"""Open a reader again in a child, and make sure that it is the same.

Which file a native reader reads. It knows only a name, which may since mean another file.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from nbsafeloader.base.errors import SendProblem
from nbsafeloader.base.objects import attributes, origins
from nbsafeloader.base.pickle_steps import Reduced
from nbsafeloader.base.system.interface import DELETED
from nbsafeloader.memory import open_files
from nbsafeloader.memory.open_files import FileRef, OpenFiles
from nbsafeloader.pickling import dropped_attributes
from nbsafeloader.pickling.destination import Destination

_NOTE = "_nbsafeloader_opened_with"

Describe = Callable[[Any], object]  # what a reader tells of itself, with a repr that can be trusted


def reduce_reader(
    reader: Any,
    destination: Destination,
    source: ReaderFile | None,
    describe: Describe,
    create: Callable[..., Any],
    *arguments: Any,
) -> Reduced:
    """It arrives as `create(*arguments)`, with the attributes that the user has added."""
    if (
        not destination.accepts_placeholders
    ):  # as in a library's cache, which must not get a failure
        raise SendProblem("it is an open reader")
    added = {
        name: value
        for name, value in origins.namespace_of(reader).items()
        if name != _NOTE and not dropped_attributes.is_set_by_library(type(reader), name)
    }
    source = source and source.sent_to(destination)
    given = source, create, arguments, describe, repr(describe(reader))
    return _open, given, added or None, None, None, attributes.write


def note(reader: Any, how_it_was_opened: Any) -> None:
    vars(reader)[_NOTE] = how_it_was_opened


def note_on(reader: Any) -> Any:
    if _NOTE not in vars(reader):
        raise SendProblem(
            "it was opened before nbsafeloader was loaded, so its arguments are not known",
            "Open it again, after %load_ext nbsafeloader or nbsafeloader.install().",
        )
    return vars(reader)[_NOTE]


def _open(
    source: ReaderFile | None,
    create: Callable[..., Any],
    arguments: tuple[Any, ...],
    describe: Describe,
    expected: str,
) -> Any:
    if source:
        source.verify()
    with source.in_its_folder() if source else contextlib.nullcontext():
        reader = create(*arguments)
    if repr(describe(reader)) != expected:
        raise SendProblem(
            "opening its file again gives a different reader: a setting or the file has changed"
        )
    return reader


@dataclass(frozen=True)
class ReaderFile:
    """A file under the name that its reader was given, since a dataset may return that name."""

    name: str
    folder: str | None  # where a relative name starts
    file: FileRef
    version: tuple[int, int] | None = None  # size and time, of a file that was read as it opened

    @classmethod
    def about_to_be_read(cls, name: str | os.PathLike[str]) -> ReaderFile | None:
        """None if it is no file on a disk."""
        try:
            name = os.fsdecode(name)
            folder = None if os.path.isabs(name) else os.getcwd()
            return cls(name, folder, FileRef.at(name, remote=False), _version_of(name))
        except (OSError, ValueError):
            return None

    @classmethod
    def of_open_file(
        cls, name: Any, destination: Destination, stays_open: bool = True
    ) -> ReaderFile:
        """A reader that does not keep its file open goes by the name for each read."""
        if not isinstance(name, str | bytes | os.PathLike):
            raise not_on_disk()
        name = os.fsdecode(name)
        if OpenFiles not in destination.scratch:
            destination.scratch[OpenFiles] = OpenFiles()
        found, here = destination.scratch[OpenFiles].named(name), os.path.realpath(name)
        if not found and os.path.isfile(here) and not stays_open:
            found = {here}
        replaced = {path for path in found if path.endswith(DELETED)}
        if replaced and found - replaced:
            reason = f"{name} has been replaced on disk, and it may still be reading the old file"
            raise SendProblem(reason, "Close every reader of that file, and open it again.")
        if replaced or (not found and os.path.isfile(here)):
            raise open_files.file_gone()
        if len(found) > 1:
            raise SendProblem(f"several open files are called {name}", "Open it by its full path.")
        if not found:
            raise not_on_disk()
        path = found.pop()
        folder = os.getcwd() if path == here else path.removesuffix(os.path.normpath(name))
        if os.path.realpath(os.path.join(folder, name)) != path:  # it began with ".."
            name = path
        return cls(name, None if os.path.isabs(name) else folder, FileRef.at(path, remote=False))

    def sent_to(self, destination: Destination) -> ReaderFile:
        if not os.path.exists(self.file.path):
            raise open_files.file_gone()
        self.verify()
        if destination.is_remote:
            return replace(self, file=FileRef(self.file.path, None), version=None)
        return self

    def verify(self) -> None:
        path = self.file.verified()
        if self.version not in (None, _version_of(path)):
            raise open_files.file_gone()

    @contextlib.contextmanager
    def in_its_folder(self) -> Iterator[None]:
        """The names of indexes and other files beside it start there too."""
        before = os.getcwd()
        os.chdir(self.folder or before)
        try:
            yield
        finally:
            os.chdir(before)


def not_on_disk() -> SendProblem:
    return SendProblem("it does not read from a file on this machine's disks")


def _version_of(path: str) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns
