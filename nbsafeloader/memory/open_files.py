"""Identify the file behind a descriptor or a name, so that a child opens the very same file.

Reducers use this in the sending process. `FileRef.verified`, `FileRef.open` and `reopen_descriptor`
run in the child, which thereby gets a file offset of its own.
"""

from __future__ import annotations

import contextlib
import os
import socket
from dataclasses import dataclass

from nbsafeloader.base.errors import SendProblem
from nbsafeloader.base.system import system
from nbsafeloader.base.system.interface import DELETED


def file_gone() -> SendProblem:
    return SendProblem(
        "its file has been deleted or replaced since it was opened",
        "Open it again from a file that exists, or read it into memory.",
    )


@dataclass(frozen=True)
class FileRef:
    """A path, and the identity of the file that it named when it was sent."""

    path: str
    identity: tuple[int, int] | None  # device and inode, or None for another machine

    @classmethod
    def at(cls, path: str, remote: bool) -> FileRef:
        """Refer to the file now at `path`. With `remote`, the receiver may be another machine."""
        status = os.stat(path)
        return cls(os.path.abspath(path), None if remote else (status.st_dev, status.st_ino))

    def verified(self) -> str:
        """Return the path. Raise `SendProblem` if its file is missing or has been replaced."""
        try:
            status = os.stat(self.path)
        except FileNotFoundError:
            message = f"{self.path} does not exist on the node {socket.gethostname()}"
            raise SendProblem(message, "Put the file at that path on every node.") from None
        if self.identity not in (None, (status.st_dev, status.st_ino)):
            raise file_gone()
        return self.path

    def open(self, flags: int) -> int:
        return system.open_existing(self.verified(), flags)


class OpenFiles:
    """The paths that this process has open at one moment. A deleted file's ends in `DELETED`."""

    def __init__(self) -> None:
        self._by_basename: dict[str, set[str]] = {}
        for path in system.open_paths():
            basename = os.path.basename(path.removesuffix(DELETED))
            self._by_basename.setdefault(basename, set()).add(path)

    def named(self, name: str) -> set[str]:
        """Return the open paths that `name` may have meant.

        A relative name can match several, since the working folder may have changed since it was
        opened.
        """
        here, steps = os.path.realpath(name), os.path.normpath(name).split(os.sep)
        found = self._by_basename.get(os.path.basename(here), set()) & {here, here + DELETED}
        if not os.path.isabs(name):
            tail = "".join(os.sep + step for step in steps if step != os.pardir)
            alike = self._by_basename.get(steps[-1], ())
            found |= {path for path in alike if path.endswith((tail, tail + DELETED))}
        return found


def path_of(fd: int, name: object) -> str | None:
    """Return the present path of an open file, or None if it has none.

    `name`, under which it was opened, is only a hint: the working folder may have changed since.
    """
    with contextlib.suppress(OSError):
        path = os.readlink(link) if (link := system.descriptor_path(fd)) else name
        if isinstance(path, str | bytes | os.PathLike) and _is_path_of(path, fd):
            return os.fsdecode(path)
    return next((path for path in system.open_paths() if _is_path_of(path, fd)), None)


def _is_path_of(path: str | bytes | os.PathLike[str], fd: int) -> bool:
    try:
        return os.path.samestat(os.stat(path), os.fstat(fd))
    except OSError:
        return False


def reopen_descriptor(fd: int, flags: int) -> int:
    """Open the file behind `fd` again, with an offset of its own, and close `fd`."""
    try:
        return os.open(str(system.descriptor_path(fd)), flags)
    finally:
        os.close(fd)
