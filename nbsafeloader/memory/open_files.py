"""Open the very same file again in a child, with an offset of its own."""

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
    """A path, and which file it named when it was sent."""

    path: str
    identity: tuple[int, int] | None  # unknown on another machine

    @classmethod
    def at(cls, path: str, remote: bool) -> FileRef:
        status = os.stat(path)
        return cls(os.path.abspath(path), None if remote else (status.st_dev, status.st_ino))

    def verified(self) -> str:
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
    """The files that this process has open at one moment. A deleted one ends in `DELETED`."""

    def __init__(self) -> None:
        self._by_last_name: dict[str, set[str]] = {}
        for path in system.open_paths():
            last_name = os.path.basename(path.removesuffix(DELETED))
            self._by_last_name.setdefault(last_name, set()).add(path)

    def named(self, name: str) -> set[str]:
        """Those that `name` may have meant. A relative one may be from a folder since left."""
        here, steps = os.path.realpath(name), os.path.normpath(name).split(os.sep)
        found = self._by_last_name.get(os.path.basename(here), set()) & {here, here + DELETED}
        if not os.path.isabs(name):
            tail = "".join(os.sep + step for step in steps if step != os.pardir)
            alike = self._by_last_name.get(steps[-1], ())
            found |= {path for path in alike if path.endswith((tail, tail + DELETED))}
        return found


def path_of(fd: int, name: object) -> str | None:
    """Where the open file is now. Its name may be relative to a folder since left."""
    with contextlib.suppress(OSError):
        path = os.readlink(link) if (link := system.descriptor_path(fd)) else name
        if isinstance(path, str | bytes | os.PathLike) and _names(path, fd):
            return os.fsdecode(path)
    return next((path for path in system.open_paths() if _names(path, fd)), None)


def _names(path: str | bytes | os.PathLike[str], fd: int) -> bool:
    try:
        return os.path.samestat(os.stat(path), os.fstat(fd))
    except OSError:
        return False


def reopen_descriptor(fd: int, flags: int) -> int:
    try:
        return os.open(str(system.descriptor_path(fd)), flags)
    finally:
        os.close(fd)
