"""Allocate and free the shared memory in which a worker sends large batches to the parent.

Both classes live in a DataLoader's worker, for one job.
"""

from __future__ import annotations

import collections
import re
import sys
from typing import IO, Any

from nbsafeloader.base import torch_private
from nbsafeloader.base.errors import print_notice_once
from nbsafeloader.base.system import system
from nbsafeloader.status.shared_status import SharedStatus

_MOST_FILES = 8


class BatchMemory:
    """One worker's memory files for batches, kept until the worker is idle or ends.

    A file is used again because fresh pages cost more than filling them does. Whoever holds a
    batch, in any process, holds a lease on its file, so a file with no lease can be overwritten
    safely. Only the worker's main thread calls this class.
    """

    def __init__(self) -> None:
        self._files: collections.deque[IO[bytes]] = collections.deque()

    def new_storage(self, size: int) -> Any:
        """Return a torch storage of `size` bytes in shared memory, or None if there is no room.

        The memory is reserved now, so using it cannot cause a bus error.
        """
        try:
            if (storage := self._recycled_storage(size)) is not None:
                return storage
            new_shared = torch_private.NEW_SHARED.find()
            return new_shared and new_shared(size)
        except (OSError, RuntimeError) as error:
            if leftover := re.search(r"</(torch_\w+)>", str(error)):
                system.remove_shared_memory(leftover[1])
            print_notice_once(
                "shared memory is nearly full, so batches are copied through a pipe, which is "
                "slower. Lower batch_size or prefetch_factor or, in Docker, raise --shm-size."
            )
            return None

    def release(self) -> None:
        """Close the files. The memory of each is freed with the last batch in it."""
        while self._files:
            self._files.pop().close()

    def _recycled_storage(self, size: int) -> Any:
        """Return a storage over an unused or new file, or None where that is not supported."""
        over_file = torch_private.SHARED_OVER_FILE.find()
        strategy = sys.modules["torch"].multiprocessing.get_sharing_strategy()
        if not over_file or strategy != "file_descriptor":
            return None
        if file := next((each for each in self._files if not system.is_leased(each)), None):
            self._files.remove(file)
        elif (file := system.memory_file()) is None:
            return None
        self._files.append(file)
        if len(self._files) > _MOST_FILES:
            self._files.popleft().close()
        with system.lease(file, size) as lease:
            storage = over_file(lease.fileno(), size)
        system.populate(storage.data_ptr(), size)
        return storage


class UnreadBatches:
    """Frees batches in named shared memory, as on Windows and macOS, that the parent never read.

    torch counts a reference for the receiver in advance, and only unpickling the batch gives it
    back. Only the worker's main thread calls this class.
    """

    def __init__(self, status: SharedStatus) -> None:
        self._status, self._sent = status, 0
        self._waiting: collections.deque[tuple[int, Any]] = collections.deque()

    def add(self, storages: list[Any]) -> None:
        """Record the shared storages of a batch. Call it for every batch that is sent, in order."""
        self._sent += 1
        if (
            storages
            and sys.modules["torch"].multiprocessing.get_sharing_strategy() == "file_system"
        ):
            self._waiting.extend((self._sent, storage) for storage in storages)
        self.forget_read()

    def forget_read(self) -> None:
        while self._waiting and self._waiting[0][0] <= self._status.batches_read:
            self._waiting.popleft()

    def release(self) -> None:
        """Give back the references of all unread batches, as the worker ends.

        That is safe because a loader stops reading before it ends a worker.
        """
        self.forget_read()
        while self._waiting and (decref := torch_private.SHARED_DECREF.find()):
            decref(self._waiting.pop()[1])
