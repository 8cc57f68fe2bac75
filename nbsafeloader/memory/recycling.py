"""Linux memory files for large batches, used again once nobody holds the last batch in them.

Fresh pages cost more than filling them does. Whoever holds a batch, in any process, holds a
descriptor or a map of one opening of its file. That opening has a lock, which the system drops
only with the last of them. So a file whose lock is free can be overwritten safely.
"""

from __future__ import annotations

import collections
import contextlib
import ctypes
import functools
import os
import sys
from typing import IO, Any

from nbsafeloader.memory import files

_MOST_FILES = 8
_MADV_POPULATE_WRITE = 23
_files: collections.deque[IO[bytes]] = collections.deque()


def storage(size: int) -> Any:
    """A shared torch storage, or None where there are no memory files."""
    if sys.platform != "linux":
        return None
    import fcntl

    if (file := _take_unused() or files.in_memory()) is None:
        return None
    _files.append(file)
    if len(_files) > _MOST_FILES:
        _files.popleft().close()
    file.truncate(size)
    os.posix_fallocate(file.fileno(), 0, size)  # so that using it cannot be a bus error
    with open(f"/proc/self/fd/{file.fileno()}", "r+b", buffering=0) as lease:
        fcntl.flock(lease, fcntl.LOCK_SH)
        made = sys.modules["torch"].UntypedStorage._new_shared_fd_cpu(lease.fileno(), size)
    # One call in place of a fault for each page. An older kernel refuses, harmlessly.
    _madvise()(made.data_ptr(), size, _MADV_POPULATE_WRITE)
    return made


def release() -> None:
    while _files:
        _files.pop().close()


def _take_unused() -> IO[bytes] | None:
    if sys.platform == "linux":
        import fcntl

        for file in _files:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                fcntl.flock(file, fcntl.LOCK_UN)
                _files.remove(file)
                return file
    return None


@functools.cache
def _madvise() -> Any:
    signature = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return signature(("madvise", ctypes.CDLL(None)))
