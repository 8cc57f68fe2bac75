"""Linux's memory limits for a group of processes: a container, a Slurm job or a systemd slice."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple


class _Layout(NamedTuple):
    limit: str  # the file that has it
    held: tuple[str, ...]  # the rows of memory.stat that cannot be reclaimed


# By controller, which version 2 leaves empty.
_LAYOUTS = {
    "": _Layout("memory.max", ("anon", "shmem")),
    "memory": _Layout("memory.limit_in_bytes", ("total_rss", "total_shmem")),
}
_NO_LIMIT = 2**62  # version 1 writes a larger number, and version 2 writes "max"


def rooms(
    membership: Path = Path("/proc/self/cgroup"), mount: Path = Path("/sys/fs/cgroup")
) -> Iterator[int]:
    """The bytes left under each limit on this process's group, or on one above it."""
    for controller, group in _groups(membership):
        layout = _LAYOUTS[controller]
        folder = mount / controller / group.relative_to("/")
        with contextlib.suppress(OSError, ValueError):  # a container sees only its own, as the root
            if (limit := int((folder / layout.limit).read_text())) < _NO_LIMIT:
                rows = (line.split() for line in (folder / "memory.stat").read_text().splitlines())
                yield limit - sum(int(size) for name, size in rows if name in layout.held)


def _groups(membership: Path) -> Iterator[tuple[str, PurePosixPath]]:
    with contextlib.suppress(OSError):  # the kernel has no groups
        for line in membership.read_text().splitlines():
            _, controller, name = line.split(":", 2)
            if controller in _LAYOUTS:
                own = PurePosixPath(name)
                yield from ((controller, group) for group in (own, *own.parents))
