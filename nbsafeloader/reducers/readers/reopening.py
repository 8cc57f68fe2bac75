"""What all readers' reducers share: find a reader's file, and open the reader again in a child.

The child checks that the file is the same one, and that its new reader has the same description.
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

_OPENED_WITH = "_nbsafeloader_opened_with"

Describe = Callable[[Any], object]  # gives facts about a reader, whose reprs can be compared


def reduce_reader(
    reader: Any,
    destination: Destination,
    source: ReaderFile | None,
    describe: Describe,
    create: Callable[..., Any],
    *arguments: Any,
) -> Reduced:
    """Reduce a reader to `create(*arguments)`, with the attributes that the user has added.

    The child calls that in the folder of `source`, and refuses the result if `describe` differs.
    """
    # Opening may fail in the child, and a library's cache, for one, must not get a placeholder.
    if not destination.accepts_placeholders:
        raise SendProblem("it is an open reader")
    added = {
        name: value
        for name, value in origins.namespace_of(reader).items()
        if name != _OPENED_WITH and not dropped_attributes.is_set_by_library(type(reader), name)
    }
    source = source and source.for_destination(destination)
    reopen_arguments = source, create, arguments, describe, repr(describe(reader))
    return _reopen, reopen_arguments, added or None, None, None, attributes.write


def _reopen(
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


def record_opening(reader: Any, how_it_was_opened: Any) -> None:
    """Keep what a reader does not show about itself. A patch calls this as the reader opens."""
    vars(reader)[_OPENED_WITH] = how_it_was_opened


def recorded_opening(reader: Any) -> Any:
    if _OPENED_WITH not in vars(reader):
        raise SendProblem(
            "it was opened before nbsafeloader was loaded, so its arguments are not known",
            "Open it again, after %load_ext nbsafeloader or nbsafeloader.install().",
        )
    return vars(reader)[_OPENED_WITH]


@dataclass(frozen=True)
class ReaderFile:
    """The file that a native reader reads. The reader's name for it may since mean another file.

    The child opens it under that same name, since a dataset may return the name.
    """

    name: str
    folder: str | None  # where a relative name starts
    file: FileRef
    version: tuple[int, int] | None = None  # size and mtime, for a file that is read on opening

    @classmethod
    def before_reading(cls, name: str | os.PathLike[str]) -> ReaderFile | None:
        """Identify a file that a reader is about to read. Return None if it is not on a disk."""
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
        """Find the file of an open reader among this process's open files, or raise `SendProblem`.

        Pass `stays_open=False` for a reader that may open its file by name for each read.
        """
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

    def for_destination(self, destination: Destination) -> ReaderFile:
        """Check the file, and return what to send. Another machine can check only the path."""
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
        """Change to the folder where the name starts, as do the names of side files."""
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
