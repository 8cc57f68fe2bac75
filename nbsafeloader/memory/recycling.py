"""Linux memory files for large batches, used again once nobody holds the last batch in them.

Fresh pages cost more than filling them does. Whoever holds a batch, in any process, holds a
descriptor or a map of one opening of its file. That opening has a lock, which the system drops
only with the last of them. So a file whose lock is free can be overwritten safely.
"""

from __future__ import annotations

import collections
from typing import IO, Any

from nbsafeloader.base import torch_private
from nbsafeloader.base.system import system

_MOST_FILES = 8
_files: collections.deque[IO[bytes]] = collections.deque()


def storage(size: int) -> Any:
    """A shared torch storage, or None where there are no memory files."""
    over_file = torch_private.SHARED_OVER_FILE.find()
    if not over_file or (file := _take_unused() or system.memory_file()) is None:
        return None
    _files.append(file)
    if len(_files) > _MOST_FILES:
        _files.popleft().close()
    with system.lease(file, size) as lease:
        made = over_file(lease.fileno(), size)
    system.populate(made.data_ptr(), size)
    return made


def release() -> None:
    while _files:
        _files.pop().close()


def _take_unused() -> IO[bytes] | None:
    if file := next((each for each in _files if not system.is_leased(each)), None):
        _files.remove(file)
    return file
