"""How much memory may be kept for later, where nothing needs it now.

Nameless files that carry bytes between processes. They vanish with their last user.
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
_LARGEST_IMPORTS = 10**9  # what a process holds beyond that is its data


def has_room(size: int) -> bool:
    return size <= _SHARE_OF_FREE_MEMORY * system.free_memory()


def has_room_for_our_imports() -> bool:
    """For a second process with all the libraries of this one."""
    return has_room(min(system.private_memory(os.getpid()), _LARGEST_IMPORTS))


Result = TypeVar("Result")
_ALIGNMENT = 64
_LARGE = 64 * 2**20
_NO_ROOM = (errno.ENOSPC, errno.ENOMEM, errno.EFBIG, errno.EDQUOT)


def open_temp_file() -> IO[bytes]:
    return tempfile.TemporaryFile(prefix=temp.PREFIX, dir=temp.system_folder())


def create_nameless_file(
    size: int, fill: Callable[[IO[bytes]], Result]
) -> tuple[IO[bytes], Result]:
    """A segment filled by plain writes, so that lack of room is an error, never a bus error."""
    if file := system.memory_file():
        fits = size < _LARGE or size < system.free_memory() * 0.8
        if fits and (filled := _try(file, fill)):
            return filled
        file.close()
        print_notice_once(
            "shared memory is nearly full, so data for workers goes through a temporary file, "
            "which is slower. In Docker, raise --shm-size."
        )
    if filled := _try(open_temp_file(), fill):
        return filled
    raise NotShippableError(
        f"There is no room for {format_size(size)} of data in shared memory or in "
        f"{tempfile.gettempdir()}. Set TMPDIR to a larger disk and restart the kernel, or keep "
        "the data in an np.memmap."
    )


def write_aligned(file: IO[bytes], chunks: Iterable[memoryview]) -> list[tuple[int, int]]:
    """Into an empty file. Returns where each starts and ends."""
    spans, position = [], 0
    for chunk in chunks:
        position += file.write(bytes(-position % _ALIGNMENT))
        spans.append((position, position := position + file.write(chunk)))
    return spans


def _try(file: IO[bytes], fill: Callable[[IO[bytes]], Result]) -> tuple[IO[bytes], Result] | None:
    try:
        result = fill(file)
        file.flush()
    except BaseException as error:
        file.raw.close()  # type: ignore[attr-defined]  # close() would flush, and fail again
        if isinstance(error, OSError) and error.errno in _NO_ROOM:
            return None
        raise
    return file, result
