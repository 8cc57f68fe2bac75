"""Which file a native reader reads. It knows only a name, which may since mean another file."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from nbsafeloader.base.errors import Obstacle
from nbsafeloader.base.system.interface import DELETED
from nbsafeloader.memory import filerefs
from nbsafeloader.memory.filerefs import FileRef, OpenFiles
from nbsafeloader.shipping.destination import Destination


@dataclass(frozen=True)
class Source:
    """A file under the name that its reader was given, since a dataset may return that name."""

    name: str
    folder: str | None  # where a relative name starts
    file: FileRef
    version: tuple[int, int] | None = None  # size and time, of a file that was read as it opened

    @classmethod
    def about_to_be_read(cls, name: str | os.PathLike[str]) -> Source | None:
        """None if it is no file on a disk."""
        try:
            name = os.fsdecode(name)
            folder = None if os.path.isabs(name) else os.getcwd()
            return cls(name, folder, FileRef.at(name, remote=False), _version_of(name))
        except (OSError, ValueError):
            return None

    @classmethod
    def of_open_file(cls, name: Any, destination: Destination, stays_open: bool = True) -> Source:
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
            raise Obstacle(reason, "Close every reader of that file, and open it again.")
        if replaced or (not found and os.path.isfile(here)):
            raise filerefs.gone()
        if len(found) > 1:
            raise Obstacle(f"several open files are called {name}", "Open it by its full path.")
        if not found:
            raise not_on_disk()
        path = found.pop()
        folder = os.getcwd() if path == here else path.removesuffix(os.path.normpath(name))
        if os.path.realpath(os.path.join(folder, name)) != path:  # it began with ".."
            name = path
        return cls(name, None if os.path.isabs(name) else folder, FileRef.at(path, remote=False))

    def sent_to(self, destination: Destination) -> Source:
        if not os.path.exists(self.file.path):
            raise filerefs.gone()
        self.verify()
        if destination.is_remote:
            return replace(self, file=FileRef(self.file.path, None), version=None)
        return self

    def verify(self) -> None:
        path = self.file.verified()
        if self.version not in (None, _version_of(path)):
            raise filerefs.gone()

    @contextlib.contextmanager
    def in_its_folder(self) -> Iterator[None]:
        """The names of indexes and other files beside it start there too."""
        before = os.getcwd()
        os.chdir(self.folder or before)
        try:
            yield
        finally:
            os.chdir(before)


def not_on_disk() -> Obstacle:
    return Obstacle("it does not read from a file on this machine's disks")


def _version_of(path: str) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns
