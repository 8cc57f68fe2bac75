"""What we ask of an operating system. A default is the answer of one that lacks the feature."""

from __future__ import annotations

import abc
import contextlib
import ctypes
import mmap
import os
from collections.abc import Sequence
from multiprocessing import connection
from typing import IO, Any, NamedTuple, Protocol

import psutil

DELETED = " (deleted)"  # ends the listed path of a file that has lost its name
Limits = dict[int, tuple[int, int]]


class MapEntry(NamedTuple):
    """`length` bytes at `address`, which show `path` from `offset` on."""

    address: int
    length: int
    path: str
    offset: int
    access: int
    inode: int


class WaitableFlag(Protocol):
    """Once it is set, its handle is ready for ever to connection.wait()."""

    @property
    def handle(self) -> Any: ...

    def set(self) -> None: ...

    def close(self) -> None: ...


class System(abc.ABC):
    """Holds no state, so any thread may call it."""

    spawn_module: str  # multiprocessing's, with the Popen that spawns
    can_serve_forks = False  # safely, from a process that has imported libraries
    lists_open_files = False  # all of them, and knows of deletions
    lists_maps = False
    shares_gpu_tensors = False
    opens_locks_by_name = False
    has_resource_tracker = False  # multiprocessing's
    shares_a_socket_once = False  # so each child needs a pickle of its own
    locks_working_folder = False
    interrupt_reaches_children = True  # Jupyter's interrupt
    handle_leak_allowance = 0  # how many a process may gain with nothing left open

    # Channels

    @abc.abstractmethod
    def pipe(self, buffer_bytes: int) -> tuple[Any, Any]:
        """Two connections, each of which reads and writes."""

    @abc.abstractmethod
    def pass_to_child(self, handle: int, popen: Any) -> Any:
        """What to pickle, so that `take_from_parent` gives the handle in the child of `popen`."""

    @abc.abstractmethod
    def take_from_parent(self, passed: Any) -> int: ...

    @abc.abstractmethod
    def send_handles(self, pipe: Any, handles: Sequence[int], peer_pid: int) -> None: ...

    @abc.abstractmethod
    def receive_handles(self, pipe: Any, count: int) -> list[int]:
        """All of them, or an error with none left open."""

    @abc.abstractmethod
    def shut_down_pipe(self, pipe: Any) -> None:
        """Have both ends read the end of the pipe, where that can be done without closing it."""

    @abc.abstractmethod
    def new_flag(self) -> WaitableFlag: ...

    def new_lazy_flag(self) -> WaitableFlag:
        """One that most likely nobody will wait for."""
        return self.new_flag()

    def release_sentinel(self, popen: Any) -> None:
        """May close a spawned process's sentinel, and leave None. Its channel ends with it too."""
        return

    def is_short_of_handles(self) -> bool:
        """Whether a start should wait until those that are held in flight have been let go."""
        return False

    def hold_in_flight(self, handles: Sequence[int]) -> list[Any]:
        """What a sender must keep until these have been received."""
        return []

    def wait_for(self, sources: list[Any], timeout: float | None) -> list[Any]:
        return connection.wait(sources, timeout)

    # Files and handles

    def handle_of(self, fd: int) -> int:
        return fd

    def descriptor_of(self, handle: int) -> int:
        return handle

    def duplicate_handle(self, handle: int) -> int:
        return os.dup(handle)

    def close_handle(self, handle: int) -> None:
        os.close(handle)

    @abc.abstractmethod
    def count_handles(self) -> int: ...

    @abc.abstractmethod
    def mode_of(self, fd: int) -> str:
        """What it has been opened for: "r", "w" or "r+"."""

    def open_existing(self, path: str, flags: int) -> int:
        return os.open(path, flags)

    def descriptor_path(self, fd: int) -> str | None:
        """A path that opens the file anew, even if it has no name left."""
        return None

    @abc.abstractmethod
    def open_paths(self) -> list[str]:
        """One that has been replaced since it was opened ends in `DELETED`."""

    def change_time_ns(self, path: str | os.PathLike[str], status: os.stat_result) -> int:
        """When the file was last written, linked or renamed. No installer can set that back."""
        return status.st_ctime_ns

    def path_for_c_code(self, path: str) -> str | bytes:
        """The path of a file in an existing folder, for C code that takes it as plain bytes."""
        return path

    def folders_of_foreign_dlls(self) -> list[str]:
        """Where this process has found DLLs that neither Python nor the system brought."""
        return []

    def descriptor_of_deleted(self, inode: int) -> int | None:
        return None

    # Memory

    def private_memory(self, pid: int) -> int:
        """Without the pages of files, where the system counts those apart."""
        memory = psutil.Process(pid).memory_info()
        return int(memory.rss - getattr(memory, "shared", 0))

    def set_oom_expendable(self, is_expendable: bool) -> None:
        """Whether a system that runs out of memory should kill this process before any other."""
        return

    def free_memory(self) -> int:
        return psutil.virtual_memory().available

    @abc.abstractmethod
    def c_library(self) -> ctypes.CDLL: ...

    @abc.abstractmethod
    def is_mapped(self, address: int) -> bool:
        """Whether this process has memory there."""

    def return_freed_memory(self) -> None:
        """For a process that has done something large, and will now wait."""
        return

    def keep_freed_memory(self) -> None:
        """Have the allocator hold on to what one sample frees, for the next."""
        return

    def map_for_reading(self, fd: int) -> mmap.mmap:
        """All of a file, every page of which will be read."""
        return mmap.mmap(fd, 0, access=mmap.ACCESS_READ)

    def map_shared(self, fd: int, size: int) -> memoryview:
        return memoryview(mmap.mmap(fd, size))

    def memory_file(self) -> IO[bytes] | None:
        """A nameless file in memory, which `lease` and `is_leased` accept."""
        return None

    def lease(self, file: IO[bytes], size: int) -> IO[bytes]:
        """Another opening of a memory file, with `size` bytes reserved."""
        raise NotImplementedError

    def is_leased(self, file: IO[bytes]) -> bool:
        """Whether any process has a descriptor or a map that stems from a lease."""
        raise NotImplementedError

    def populate(self, address: int, size: int) -> None:
        """Map these pages in one call, in place of a fault for each."""
        raise NotImplementedError

    def remove_shared_memory(self, name: str) -> None:
        return None

    def maps(self) -> list[MapEntry]:
        """In order of address, if `lists_maps`."""
        return []

    def paths_of_maps(self) -> dict[int, str]:
        """By address, where that much can be had without `lists_maps`."""
        return {}

    def edited_spans(self, address: int, length: int) -> list[tuple[int, int]] | None:
        """Where this process has written to a copy-on-write map, if the system tells."""
        return None

    # This process

    @abc.abstractmethod
    def pid_scope(self) -> object:
        """Equal for the processes of one user that see the same pids."""

    def limits(self) -> Limits:
        return {}

    def set_limits(self, limits: Limits) -> None:
        return None

    def lift_handle_limit(self) -> None:
        """Allow as many open files as this process may."""
        return

    def cores(self) -> set[int] | None:
        return None

    def count_cores(self) -> int:
        """Those that this process may use, and no more than a container's quota pays for."""
        return os.cpu_count() or 1

    def seconds_waiting_for_cpu(self) -> float:
        """How long the main thread has been ready to run, with no core free. Few systems tell."""
        return 0.0

    def cpu_time_of_thread(self, ident: int) -> int | None:
        """Of a running thread of ours, if the system's count shows even the shortest turn."""
        return None

    def set_cores(self, cores: set[int]) -> None:
        return None

    @abc.abstractmethod
    def lock(self, file: IO[bytes]) -> None:
        """Until it is closed. Raises BlockingIOError if another process has it."""

    def is_private(self, folder: os.PathLike[str]) -> bool:
        """Whether only this user can open it. On Windows, that holds for the whole profile."""
        return True

    def unshare_offsets(self) -> None:
        """In a fork: read each inherited file from an offset that no other process moves."""
        return

    def has_opened_gpu(self) -> bool:
        return False

    def has_threads_that_a_fork_misses(self) -> bool:
        """Native ones, such as OpenMP's pool. A fork would wait for them for ever."""
        return False

    def die_with_parent(self, parent_sentinel: int | None) -> None:
        """Have the system end us with the parent, even in C code that holds the GIL."""
        return

    def exit_at_once(self, code: int) -> None:
        """End this process, whatever its other threads are doing."""
        os._exit(code)

    def block_sigint(self) -> contextlib.AbstractContextManager[None]:
        """A process started in here gets no interrupt until it calls `unblock_sigint`."""
        return contextlib.nullcontext()

    def read_time_zone(self) -> None:
        return None

    def cancel_timers(self) -> None:
        """Those that would send this process a signal."""
        return

    def unblock_sigint(self) -> None:
        return None
