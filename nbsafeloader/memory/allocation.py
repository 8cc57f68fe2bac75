"""Decide how much memory may be kept for later use, and create nameless files for data.

A nameless file carries bytes between processes. It has no path, so it disappears when the last
process closes it. Parents and children both use this module.
"""

from __future__ import annotations

import errno
import os
import tempfile
from collections.abc import Callable, Iterable
from typing import IO, TypeVar

from nbsafeloader.base import temp
from nbsafeloader.base.errors import NotShippableError, format_size, print_notice_once
from nbsafeloader.base.system import system

_SHARE_OF_FREE_MEMORY = 0.25
_LARGEST_IMPORTS_BYTES = 10**9  # what a process holds beyond that is its data

Result = TypeVar("Result")
_ALIGNMENT = 64
_CHECK_ROOM_FROM_BYTES = 64 * 2**20
_NO_ROOM = (errno.ENOSPC, errno.ENOMEM, errno.EFBIG, errno.EDQUOT)


def has_room(size: int) -> bool:
    """Return whether `size` bytes may be kept for later, although nothing needs them now."""
    return size <= _SHARE_OF_FREE_MEMORY * system.free_memory()


def has_room_for_our_imports() -> bool:
    """Return whether there is room for a second process with all the libraries of this one."""
    return has_room(min(system.private_memory(os.getpid()), _LARGEST_IMPORTS_BYTES))


def open_temp_file() -> IO[bytes]:
    """Open a new nameless file on disk."""
    return tempfile.TemporaryFile(prefix=temp.PREFIX, dir=temp.system_folder())


def create_nameless_file(
    size: int, fill: Callable[[IO[bytes]], Result]
) -> tuple[IO[bytes], Result]:
    """Create a file for about `size` bytes, and return it with the result of `fill(file)`.

    The file is in memory if there is room, and otherwise on disk, so `fill` may be called twice. It
    must use plain writes: through a map, lack of room would be a bus error and not an exception.
    """
    if file := system.memory_file():
        fits = size < _CHECK_ROOM_FROM_BYTES or size < system.free_memory() * 0.8
        if fits and (filled := _fill_if_room(file, fill)):
            return filled
        file.close()
        print_notice_once(
            "shared memory is nearly full, so data for workers goes through a temporary file, "
            "which is slower. In Docker, raise --shm-size."
        )
    if filled := _fill_if_room(open_temp_file(), fill):
        return filled
    raise NotShippableError(
        f"There is no room for {format_size(size)} of data in shared memory or in "
        f"{tempfile.gettempdir()}. Set TMPDIR to a larger disk and restart the kernel, or keep "
        "the data in an np.memmap."
    )


def write_aligned(file: IO[bytes], chunks: Iterable[memoryview]) -> list[tuple[int, int]]:
    """Write `chunks` to an empty file at aligned offsets. Return the start and end of each."""
    spans, position = [], 0
    for chunk in chunks:
        position += file.write(bytes(-position % _ALIGNMENT))
        spans.append((position, position := position + file.write(chunk)))
    return spans


def _fill_if_room(
    file: IO[bytes], fill: Callable[[IO[bytes]], Result]
) -> tuple[IO[bytes], Result] | None:
    """Return `file` and the result of `fill(file)`, or close the file and return None if full."""
    try:
        result = fill(file)
        file.flush()
    except BaseException as error:
        file.raw.close()  # type: ignore[attr-defined]  # close() would flush, and fail again
        if isinstance(error, OSError) and error.errno in _NO_ROOM:
            return None
        raise
    return file, result
