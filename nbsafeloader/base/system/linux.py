"""Linux: memory files, and all that /proc tells.

Linux's limits for a group of processes: a container, a Slurm job or a systemd slice.

A limit may be on this process's group or on any above it, in the files of version 1 or 2.
"""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import math
import mmap
import os
import platform
import re
import select
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO, Any

from nbsafeloader.base.system.interface import DELETED, MapEntry
from nbsafeloader.base.system.posix import Posix

assert sys.platform == "linux"  # for mypy

_MAPS_LINE = re.compile(r"(\w+)-(\w+) (\S+) (\w+) \S+ (\d+) +(/.*)")
# In the top byte of a /proc/self/pagemap entry: swapped out, or present and not the file's.
_PRIVATE_PAGES = re.compile(rb"[\x40-\x5f\x80-\x9f\xc0-\xdf]+")
_GPU_DEVICES = ("/dev/nvidia", "/dev/kfd", "/dev/dxg")
_KILLERS_SCORE = Path("/proc/self/oom_score_adj")
_MADV_POPULATE_WRITE = 23
_madvise = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
    ("madvise", ctypes.CDLL(None))
)


class Linux(Posix):
    can_serve_forks = lists_open_files = lists_maps = True
    shares_gpu_tensors = "microsoft" not in platform.release().lower()  # not under WSL
    _usual_score = b""

    def descriptor_path(self, fd: int) -> str:
        return f"/proc/self/fd/{fd}"

    def open_paths(self) -> list[str]:
        """psutil would report a deleted file under the name of its replacement."""
        paths = []
        for fd in _descriptors():
            with contextlib.suppress(OSError):  # it has been closed since
                paths.append(os.path.realpath(self.descriptor_path(fd)))
        return paths

    def descriptor_of_deleted(self, inode: int) -> int | None:
        for fd in _descriptors():
            with contextlib.suppress(OSError):  # it has been closed since
                nameless = os.readlink(self.descriptor_path(fd)).endswith(DELETED)
                if nameless and os.fstat(fd).st_ino == inode:
                    return fd
        return None

    def set_oom_expendable(self, is_expendable: bool) -> None:
        with contextlib.suppress(OSError):  # a sandbox may not allow it
            self._usual_score = self._usual_score or _KILLERS_SCORE.read_bytes()
            _KILLERS_SCORE.write_bytes(b"1000" if is_expendable else self._usual_score)

    def free_memory(self) -> int:
        """A container's limit counts, which the machine's own figure ignores."""
        return min([super().free_memory(), *_cgroup_free_bytes()])

    def return_freed_memory(self) -> None:
        with contextlib.suppress(AttributeError):  # only glibc has it
            self.c_library().malloc_trim(0)

    def keep_freed_memory(self) -> None:
        """glibc gives back all but twice the largest block, under 32 MB, that it has seen freed.

        A notebook has freed large ones, and its forks know that. This one is never touched.
        """
        libc = self.c_library()
        libc.malloc.restype = ctypes.c_void_p
        libc.free(ctypes.c_void_p(libc.malloc(ctypes.c_size_t(31 * 2**20))))

    def map_for_reading(self, fd: int) -> mmap.mmap:
        return mmap.mmap(fd, 0, mmap.MAP_SHARED | mmap.MAP_POPULATE, mmap.PROT_READ)

    def memory_file(self) -> IO[bytes] | None:
        """A container's small /dev/shm does not limit these."""
        if not hasattr(os, "memfd_create"):  # Python was built for an old C library
            return None
        return open(os.memfd_create("nbsafeloader"), "w+b")

    def lease(self, file: IO[bytes], size: int) -> IO[bytes]:
        """An opening keeps its lock until the last descriptor or map of it has gone."""
        file.truncate(size)
        os.posix_fallocate(file.fileno(), 0, size)  # so that using it cannot be a bus error
        opening = open(self.descriptor_path(file.fileno()), "r+b", buffering=0)  # noqa: SIM115
        fcntl.flock(opening, fcntl.LOCK_SH)
        return opening

    def is_leased(self, file: IO[bytes]) -> bool:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        fcntl.flock(file, fcntl.LOCK_UN)
        return False

    def populate(self, address: int, size: int) -> None:
        _madvise(address, size, _MADV_POPULATE_WRITE)  # an older kernel refuses, harmlessly

    def remove_shared_memory(self, name: str) -> None:
        Path("/dev/shm", name).unlink(missing_ok=True)

    def maps(self) -> list[MapEntry]:
        """The list follows renames, and knows of deletions."""
        found = []
        text = os.fsdecode(Path("/proc/self/maps").read_bytes())
        for first, last, rights, offset, inode, path in _MAPS_LINE.findall(text):
            shared = mmap.ACCESS_WRITE if rights[3] == "s" else mmap.ACCESS_COPY
            access = shared if rights[1] == "w" else mmap.ACCESS_READ
            start, end = int(first, 16), int(last, 16)
            found.append(MapEntry(start, end - start, path, int(offset, 16), access, int(inode)))
        return found

    def edited_spans(self, address: int, length: int) -> list[tuple[int, int]] | None:
        """Read from the page table, which spares us reading gigabytes to compare them."""
        first, lead = divmod(address, mmap.PAGESIZE)
        count = -(-(lead + length) // mmap.PAGESIZE)
        flags = b""
        with contextlib.suppress(OSError), open("/proc/self/pagemap", "rb") as table:
            table.seek(first * 8)
            flags = table.read(count * 8)[7::8]
        if len(flags) != count:  # a sandbox hides it
            return None
        spans = (found.span() for found in _PRIVATE_PAGES.finditer(flags))
        return [(max(a * mmap.PAGESIZE - lead, 0), b * mmap.PAGESIZE - lead) for a, b in spans]

    def pid_scope(self) -> object:
        """Containers may share a temp folder."""
        with contextlib.suppress(OSError):
            return [platform.node(), os.getuid(), os.readlink("/proc/self/ns/pid")]
        return super().pid_scope()

    def cores(self) -> set[int]:
        return os.sched_getaffinity(0)

    def count_cores(self) -> int:
        return min([len(self.cores()), *_cgroup_core_quotas()])

    def wait_for(self, sources: list[Any], timeout: float | None) -> list[Any]:
        """multiprocessing builds a selector each time, which shows in the rate of small batches."""
        by_fd = {each if type(each) is int else each.fileno(): each for each in sources}
        poll = select.poll()
        for fd in by_fd:
            poll.register(fd, select.POLLIN)
        return [by_fd[fd] for fd, _ in poll.poll(timeout and max(timeout, 0) * 1000)]

    def seconds_waiting_for_cpu(self) -> float:
        with contextlib.suppress(OSError), open("/proc/self/schedstat", "rb", 0) as file:
            return int(file.read().split()[1]) / 1e9
        return 0.0

    def cpu_time_of_thread(self, ident: int) -> int | None:
        return time.clock_gettime_ns(time.pthread_getcpuclockid(ident))

    def set_cores(self, cores: set[int]) -> None:
        if cores != self.cores():
            os.sched_setaffinity(0, cores)

    def unshare_offsets(self) -> None:
        for fd in map(int, os.listdir("/proc/self/fd")):
            with contextlib.suppress(OSError):  # it was the listing's own
                flags, link = fcntl.fcntl(fd, fcntl.F_GETFL), f"/proc/self/fd/{fd}"
                if flags & os.O_ACCMODE == os.O_RDONLY and fd > 2 and os.path.isfile(link):
                    own = os.open(link, os.O_RDONLY)
                    os.lseek(own, os.lseek(fd, 0, os.SEEK_CUR), os.SEEK_SET)
                    os.dup2(own, fd, os.get_inheritable(fd))
                    os.close(own)

    def has_opened_gpu(self) -> bool:
        return any(path.startswith(_GPU_DEVICES) for path in self.open_paths())

    def has_threads_that_a_fork_misses(self) -> bool:
        """OpenBLAS ends its own before each fork, so only those that outlast one count."""
        if _other_threads():
            if (pid := os.fork()) == 0:
                os._exit(0)
            os.waitpid(pid, 0)
        return bool(_other_threads())

    def die_with_parent(self, parent_sentinel: int | None) -> None:
        """The closing of the parent's pipe raises SIGKILL.

        The parent-death signal would not do: mp.spawn overwrites it, and it follows a thread.
        """
        if parent_sentinel is not None:
            with contextlib.suppress(OSError):  # the channel's end still tells us
                own = os.open(self.descriptor_path(parent_sentinel), os.O_RDONLY | os.O_NONBLOCK)
                fcntl.fcntl(own, fcntl.F_SETOWN, os.getpid())
                fcntl.fcntl(own, fcntl.F_SETSIG, signal.SIGKILL)
                fcntl.fcntl(own, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)


def _descriptors() -> list[int]:
    return [int(name) for name in os.listdir("/proc/self/fd")]


def _other_threads() -> set[str]:
    """By name, less the allocator's, which a fork does without."""
    names = set()
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # it has just ended
            if int(task.name) != os.getpid():
                names.add((task / "comm").read_text(errors="replace"))
    return names - {"jemalloc_bg_thd\n"}


_MEMBERSHIP, _MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# Above memory.high, which systemd sets, a group is slowed to a crawl.
_MEMORY_LIMITS = {1: ["memory.limit_in_bytes"], 2: ["memory.max", "memory.high"]}
_UNRECLAIMABLE = {1: ("total_rss", "total_shmem"), 2: ("anon", "shmem")}  # rows of memory.stat
_QUOTA_AND_PERIOD = {1: ["cpu.cfs_quota_us", "cpu.cfs_period_us"], 2: ["cpu.max"]}
_NO_LIMIT = 2**62  # version 1 writes a larger number, and version 2 writes "max"


def _cgroup_free_bytes() -> Iterator[int]:
    """The bytes left under each limit on memory."""
    for version, folder in _cgroup_folders("memory"):
        for file in _MEMORY_LIMITS[version]:
            with contextlib.suppress(OSError, ValueError):
                if (limit := int((folder / file).read_text())) < _NO_LIMIT:
                    rows = map(str.split, (folder / "memory.stat").read_text().splitlines())
                    yield limit - sum(int(n) for row, n in rows if row in _UNRECLAIMABLE[version])


def _cgroup_core_quotas() -> Iterator[int]:
    """The cores that each quota pays for, rounded up."""
    for version, folder in _cgroup_folders("cpu"):
        with contextlib.suppress(OSError, ValueError):
            text = " ".join((folder / file).read_text() for file in _QUOTA_AND_PERIOD[version])
            quota, period = map(int, text.split())
            if quota > 0:
                yield math.ceil(quota / period)


def _cgroup_folders(controller: str) -> Iterator[tuple[int, Path]]:
    """Some of these folders may be missing: a container sees only its own, as the root."""
    with contextlib.suppress(OSError):  # the kernel has no groups
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controllers, name = line.split(":", 2)  # version 2 lists none
            if not controllers or controller in controllers.split(","):
                own = PurePosixPath(name).relative_to("/")
                for group in (own, *own.parents):
                    yield 1 if controllers else 2, _MOUNT / controllers / group
