"""`System`: everything that nbsafeloader asks of an operating system, in parents and children.

A method's default is the behaviour of a system that lacks the feature. A *handle* is a file
descriptor on POSIX, and a kernel handle on Windows.
"""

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

DELETED = " (deleted)"  # the suffix of the listed path of a deleted file
Limits = dict[int, tuple[int, int]]  # the soft and hard value of each resource.RLIMIT_*


class MapEntry(NamedTuple):
    """A memory map of a file: `length` bytes at `address` show `path`, starting at `offset`."""

    address: int
    length: int
    path: str
    offset: int
    access: int  # one of mmap.ACCESS_*
    inode: int


class WaitableFlag(Protocol):
    """A one-way flag. Once it is set, `connection.wait()` finds its handle ready for ever."""

    @property
    def handle(self) -> Any: ...

    def set(self) -> None: ...

    def close(self) -> None: ...


class System(abc.ABC):
    """One platform's way to do each thing. Any thread may call it, and it owns no resources."""

    spawn_module: str  # multiprocessing's module with the Popen class for spawn
    can_serve_forks = False  # a process that has imported libraries can fork safely
    lists_open_files = False  # `open_paths` is complete, and marks deleted files
    lists_maps = False  # `maps` works
    shares_gpu_tensors = False  # CUDA tensors can be shared between processes
    opens_locks_by_name = False  # a child reopens a multiprocessing lock by its name
    has_resource_tracker = False  # multiprocessing runs its resource tracker
    shares_a_socket_once = False  # a pickled socket serves one child, so each needs its own pickle
    locks_working_folder = False  # a process's working folder cannot be deleted
    interrupt_reaches_children = True  # Jupyter's interrupt goes to the kernel's children too
    handle_leak_allowance = 0  # how many handles a process may gain without leaving anything open

    # Pipes between a parent and its children

    @abc.abstractmethod
    def pipe(self, buffer_bytes: int) -> tuple[Any, Any]:
        """Return the two connections of a new duplex pipe, with buffers of about this size."""

    @abc.abstractmethod
    def pass_to_child(self, handle: int, popen: Any) -> Any:
        """Return an object to pickle for the child of `popen`, from which it can take `handle`."""

    @abc.abstractmethod
    def take_from_parent(self, passed: Any) -> int:
        """In the child, return the handle that `pass_to_child` passed."""

    @abc.abstractmethod
    def send_handles(self, pipe: Any, handles: Sequence[int], peer_pid: int) -> None:
        """Send duplicates of `handles` to the running process at the other end of `pipe`."""

    @abc.abstractmethod
    def receive_handles(self, pipe: Any, count: int) -> list[int]:
        """Return all `count` handles from `send_handles`, or raise and leave none open."""

    @abc.abstractmethod
    def shut_down_pipe(self, pipe: Any) -> None:
        """Make both ends of the pipe read end-of-file, where possible without closing it."""

    @abc.abstractmethod
    def new_flag(self) -> WaitableFlag: ...

    def new_lazy_flag(self) -> WaitableFlag:
        """Return a flag that probably nobody will wait for, so it may put off using handles."""
        return self.new_flag()

    def release_sentinel(self, popen: Any) -> None:
        """Where handles are scarce, close a spawned process's sentinel and set it to None.

        The end of the process's channel shows that it has exited, too.
        """
        return

    def is_short_of_handles(self) -> bool:
        """Return whether a start should wait until the handles held in flight are released."""
        return False

    def hold_in_flight(self, handles: Sequence[int]) -> list[Any]:
        """Return the objects that a sender must keep alive until `handles` have been received."""
        return []

    def wait_for(self, sources: list[Any], timeout: float | None) -> list[Any]:
        """Do what `multiprocessing.connection.wait` does, for any number of sources."""
        return connection.wait(sources, timeout)

    # Files and handles

    def handle_of(self, fd: int) -> int:
        return fd

    def descriptor_of(self, handle: int) -> int:
        """Return a file descriptor that takes over `handle`."""
        return handle

    def duplicate_handle(self, handle: int) -> int:
        return os.dup(handle)

    def close_handle(self, handle: int) -> None:
        os.close(handle)

    @abc.abstractmethod
    def count_handles(self) -> int:
        """Return how many handles this process has open."""

    @abc.abstractmethod
    def mode_of(self, fd: int) -> str:
        """Return "r", "w" or "r+", for the access that the descriptor was opened with."""

    def open_existing(self, path: str, flags: int) -> int:
        """Open an existing file like `os.open`, without getting in the way of its other users."""
        return os.open(path, flags)

    def descriptor_path(self, fd: int) -> str | None:
        """Return a path that opens the same file again, even if it is deleted, or None."""
        return None

    @abc.abstractmethod
    def open_paths(self) -> list[str]:
        """Return the paths of open files. One that was replaced since then ends in `DELETED`."""

    def change_time_ns(self, path: str | os.PathLike[str], status: os.stat_result) -> int:
        """Return when the file was last written, linked or renamed, which cannot be backdated."""
        return status.st_ctime_ns

    def path_for_c_code(self, path: str) -> str | bytes:
        """Return `path` in a form for C code that takes plain bytes. Its folder must exist."""
        return path

    def folders_of_foreign_dlls(self) -> list[str]:
        """Return the folders of loaded DLLs that came with neither Python nor the system."""
        return []

    def descriptor_of_deleted(self, inode: int) -> int | None:
        """Return an open descriptor of the deleted file with this inode, or None."""
        return None

    # Memory

    def private_memory(self, pid: int) -> int:
        """Return a process's resident bytes, less mapped files where those are counted apart."""
        memory = psutil.Process(pid).memory_info()
        return int(memory.rss - getattr(memory, "shared", 0))

    def set_oom_expendable(self, is_expendable: bool) -> None:
        """Set whether this process is the first to be killed when memory runs out."""
        return

    def free_memory(self) -> int:
        return psutil.virtual_memory().available

    @abc.abstractmethod
    def c_library(self) -> ctypes.CDLL: ...

    @abc.abstractmethod
    def is_mapped(self, address: int) -> bool:
        """Return whether this process has memory at `address`."""

    def return_freed_memory(self) -> None:
        """Give freed memory back to the system, before waiting after a large piece of work."""
        return

    def keep_freed_memory(self) -> None:
        """Make the allocator keep the memory that one sample frees, for the next sample."""
        return

    def map_for_reading(self, fd: int) -> mmap.mmap:
        """Map a whole file read-only, for a caller that will read every page."""
        return mmap.mmap(fd, 0, access=mmap.ACCESS_READ)

    def map_shared(self, fd: int, size: int) -> memoryview:
        """Map `size` bytes of a file for reading and writing, shared with other processes."""
        return memoryview(mmap.mmap(fd, size))

    def memory_file(self) -> IO[bytes] | None:
        """Return a new nameless file in memory, as `lease` needs, or None if there are none."""
        return None

    def lease(self, file: IO[bytes], size: int) -> IO[bytes]:
        """Reserve `size` bytes of a memory file, and reopen it so that `is_leased` can tell."""
        raise NotImplementedError

    def is_leased(self, file: IO[bytes]) -> bool:
        """Return whether any process still has a descriptor or a map that came from `lease`."""
        raise NotImplementedError

    def populate(self, address: int, size: int) -> None:
        """Fault in these pages with one call, which is quicker than one fault for each page."""
        raise NotImplementedError

    def remove_shared_memory(self, name: str) -> None:
        """Remove the named segment of shared memory, where segments are files."""
        return

    def maps(self) -> list[MapEntry]:
        """Return this process's maps of files in order of address, if `lists_maps` is true."""
        return []

    def paths_of_maps(self) -> dict[int, str]:
        """Return the path of each map by its address, on a system that tells no more than that."""
        return {}

    def edited_spans(self, address: int, length: int) -> list[tuple[int, int]] | None:
        """Return the (start, end) offsets written to in a copy-on-write map, or None if unknown."""
        return None

    # This process

    @abc.abstractmethod
    def pid_scope(self) -> object:
        """Return a value that is equal for the processes of one user that see the same pids."""

    def limits(self) -> Limits:
        return {}

    def set_limits(self, limits: Limits) -> None:
        return None

    def lift_handle_limit(self) -> None:
        """Raise the limit on open files as far as this process may."""
        return

    def cores(self) -> set[int] | None:
        """Return this process's CPU affinity, or None if the system has no such thing."""
        return None

    def count_cores(self) -> int:
        """Return how many cores this process may use, by its affinity and any cgroup's quota."""
        return os.cpu_count() or 1

    def seconds_waiting_for_cpu(self) -> float:
        """Return how long the main thread has waited for a free core in all, or 0 if unknown."""
        return 0.0

    def cpu_time_of_thread(self, ident: int) -> int | None:
        """Return a running thread's CPU time in ns, or None if short turns would not show."""
        return None

    def set_cores(self, cores: set[int]) -> None:
        return None

    @abc.abstractmethod
    def lock(self, file: IO[bytes]) -> None:
        """Lock the file until it is closed. Raise BlockingIOError if another process has it."""

    def is_private(self, folder: os.PathLike[str]) -> bool:
        """Return whether only this user can open the folder. On Windows the whole profile is so."""
        return True

    def unshare_offsets(self) -> None:
        """In a fork, give each inherited read-only file an offset that no other process moves."""
        return

    def has_opened_gpu(self) -> bool:
        return False

    def has_threads_that_a_fork_misses(self) -> bool:
        """Return whether a fork would wait for ever for native threads, such as OpenMP's pool."""
        return False

    def die_with_parent(self, parent_sentinel: int | None) -> None:
        """Have the system kill this process with its parent, even while C code holds the GIL."""
        return

    def exit_at_once(self, code: int) -> None:
        """End this process, whatever its other threads are doing."""
        os._exit(code)

    def block_sigint(self) -> contextlib.AbstractContextManager[None]:
        """A child started in this block gets no interrupt until it calls `unblock_sigint`."""
        return contextlib.nullcontext()

    def read_time_zone(self) -> None:
        """Make `time` follow a change to the variable TZ."""
        return

    def cancel_timers(self) -> None:
        """Cancel the interval timers and the alarm, which would send this process a signal."""
        return

    def unblock_sigint(self) -> None:
        return None
