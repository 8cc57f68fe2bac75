"""Linux: memory files, what /proc tells about this process, and the limits of its cgroups."""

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
_OOM_SCORE = Path("/proc/self/oom_score_adj")
_MADV_POPULATE_WRITE = 23
_madvise = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
    ("madvise", ctypes.CDLL(None))
)

# A cgroup limits a container, a Slurm job or a systemd slice. Each table is by cgroup version.
_CGROUP_MEMBERSHIP, _CGROUP_MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# Above memory.high, which systemd sets, a group is slowed to a crawl.
_MEMORY_LIMITS = {1: ["memory.limit_in_bytes"], 2: ["memory.max", "memory.high"]}
_UNRECLAIMABLE = {1: ("total_rss", "total_shmem"), 2: ("anon", "shmem")}  # rows of memory.stat
_QUOTA_AND_PERIOD = {1: ["cpu.cfs_quota_us", "cpu.cfs_period_us"], 2: ["cpu.max"]}
_NO_LIMIT = 2**62  # version 1 writes a larger number, and version 2 writes "max"


class Linux(Posix):
    can_serve_forks = lists_open_files = lists_maps = True
    shares_gpu_tensors = "microsoft" not in platform.release().lower()  # not under WSL
    _usual_oom_score = b""

    def descriptor_path(self, fd: int) -> str:
        return f"/proc/self/fd/{fd}"

    def open_paths(self) -> list[str]:
        """Read /proc directly: psutil reports a deleted file under the name of its replacement."""
        paths = []
        for fd in _open_descriptors():
            with contextlib.suppress(OSError):  # it has been closed since
                paths.append(os.path.realpath(self.descriptor_path(fd)))
        return paths

    def descriptor_of_deleted(self, inode: int) -> int | None:
        for fd in _open_descriptors():
            with contextlib.suppress(OSError):  # it has been closed since
                nameless = os.readlink(self.descriptor_path(fd)).endswith(DELETED)
                if nameless and os.fstat(fd).st_ino == inode:
                    return fd
        return None

    def set_oom_expendable(self, is_expendable: bool) -> None:
        with contextlib.suppress(OSError):  # a sandbox may not allow it
            self._usual_oom_score = self._usual_oom_score or _OOM_SCORE.read_bytes()
            _OOM_SCORE.write_bytes(b"1000" if is_expendable else self._usual_oom_score)

    def free_memory(self) -> int:
        """Count the limits of cgroups too, which the machine's own figure ignores."""
        return min([super().free_memory(), *_cgroup_free_bytes()])

    def return_freed_memory(self) -> None:
        with contextlib.suppress(AttributeError):  # only glibc has malloc_trim
            self.c_library().malloc_trim(0)

    def keep_freed_memory(self) -> None:
        """Allocate and free one large block, without touching it, to raise glibc's threshold.

        glibc keeps up to twice the largest block under 32 MB that it has seen freed, and gives the
        rest back. A notebook has freed large blocks, so its forks inherit a high threshold.
        """
        libc = self.c_library()
        libc.malloc.restype = ctypes.c_void_p
        libc.free(ctypes.c_void_p(libc.malloc(ctypes.c_size_t(31 * 2**20))))

    def map_for_reading(self, fd: int) -> mmap.mmap:
        return mmap.mmap(fd, 0, mmap.MAP_SHARED | mmap.MAP_POPULATE, mmap.PROT_READ)

    def memory_file(self) -> IO[bytes] | None:
        """Use a memfd, which a container's small /dev/shm does not limit."""
        if not hasattr(os, "memfd_create"):  # Python was built for an old C library
            return None
        return open(os.memfd_create("nbsafeloader"), "w+b")

    def lease(self, file: IO[bytes], size: int) -> IO[bytes]:
        """Take a shared `flock`, which lasts until the last descriptor or map of it has gone."""
        file.truncate(size)
        os.posix_fallocate(file.fileno(), 0, size)  # so that no write can end in a bus error
        reopened = open(self.descriptor_path(file.fileno()), "r+b", buffering=0)  # noqa: SIM115
        fcntl.flock(reopened, fcntl.LOCK_SH)
        return reopened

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
        """Read /proc/self/maps, which follows renames and marks deleted files."""
        found = []
        text = os.fsdecode(Path("/proc/self/maps").read_bytes())
        for first, last, rights, offset, inode, path in _MAPS_LINE.findall(text):
            shared = mmap.ACCESS_WRITE if rights[3] == "s" else mmap.ACCESS_COPY
            access = shared if rights[1] == "w" else mmap.ACCESS_READ
            start, end = int(first, 16), int(last, 16)
            found.append(MapEntry(start, end - start, path, int(offset, 16), access, int(inode)))
        return found

    def edited_spans(self, address: int, length: int) -> list[tuple[int, int]] | None:
        """Read the page table, which spares us reading gigabytes to compare them."""
        first, lead = divmod(address, mmap.PAGESIZE)
        count = -(-(lead + length) // mmap.PAGESIZE)
        flags = b""
        with contextlib.suppress(OSError), open("/proc/self/pagemap", "rb") as table:
            table.seek(first * 8)
            flags = table.read(count * 8)[7::8]
        if len(flags) != count:  # a sandbox hides the table
            return None
        spans = (found.span() for found in _PRIVATE_PAGES.finditer(flags))
        return [(max(a * mmap.PAGESIZE - lead, 0), b * mmap.PAGESIZE - lead) for a, b in spans]

    def pid_scope(self) -> object:
        """Include the pid namespace, since containers may share a temp folder."""
        with contextlib.suppress(OSError):
            return [platform.node(), os.getuid(), os.readlink("/proc/self/ns/pid")]
        return super().pid_scope()

    def cores(self) -> set[int]:
        return os.sched_getaffinity(0)

    def count_cores(self) -> int:
        return min([len(self.cores()), *_cgroup_core_quotas()])

    def wait_for(self, sources: list[Any], timeout: float | None) -> list[Any]:
        """Use `poll`: multiprocessing builds a selector each time, which slows small batches."""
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
        for fd in _open_descriptors():
            with contextlib.suppress(OSError):  # the listing's own descriptor is closed by now
                flags, link = fcntl.fcntl(fd, fcntl.F_GETFL), self.descriptor_path(fd)
                if flags & os.O_ACCMODE == os.O_RDONLY and fd > 2 and os.path.isfile(link):
                    own = os.open(link, os.O_RDONLY)
                    os.lseek(own, os.lseek(fd, 0, os.SEEK_CUR), os.SEEK_SET)
                    os.dup2(own, fd, os.get_inheritable(fd))
                    os.close(own)

    def has_opened_gpu(self) -> bool:
        return any(path.startswith(_GPU_DEVICES) for path in self.open_paths())

    def has_threads_that_a_fork_misses(self) -> bool:
        """Fork once before counting, since OpenBLAS ends its own threads at each fork."""
        if _other_thread_names():
            if (pid := os.fork()) == 0:
                os._exit(0)
            os.waitpid(pid, 0)
        return bool(_other_thread_names())

    def die_with_parent(self, parent_sentinel: int | None) -> None:
        """Have the closing of the parent's pipe send this process SIGKILL.

        The parent-death signal would not do: `torch.multiprocessing.spawn` overwrites it, and it
        fires when the starting thread ends.
        """
        if parent_sentinel is not None:
            with contextlib.suppress(OSError):  # the closing of the channel still tells us
                own = os.open(self.descriptor_path(parent_sentinel), os.O_RDONLY | os.O_NONBLOCK)
                fcntl.fcntl(own, fcntl.F_SETOWN, os.getpid())
                fcntl.fcntl(own, fcntl.F_SETSIG, signal.SIGKILL)
                fcntl.fcntl(own, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)


def _open_descriptors() -> list[int]:
    return [int(name) for name in os.listdir("/proc/self/fd")]


def _other_thread_names() -> set[str]:
    """Return the names of threads other than the main one and jemalloc's, which no fork needs."""
    names = set()
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # it has just ended
            if int(task.name) != os.getpid():
                names.add((task / "comm").read_text(errors="replace"))
    return names - {"jemalloc_bg_thd\n"}


def _cgroup_free_bytes() -> Iterator[int]:
    """Yield the bytes that are left under each cgroup's limit on memory."""
    for version, folder in _cgroup_folders("memory"):
        for file in _MEMORY_LIMITS[version]:
            with contextlib.suppress(OSError, ValueError):
                if (limit := int((folder / file).read_text())) < _NO_LIMIT:
                    rows = map(str.split, (folder / "memory.stat").read_text().splitlines())
                    yield limit - sum(int(n) for row, n in rows if row in _UNRECLAIMABLE[version])


def _cgroup_core_quotas() -> Iterator[int]:
    """Yield the number of cores that each cgroup's CPU quota allows, rounded up."""
    for version, folder in _cgroup_folders("cpu"):
        with contextlib.suppress(OSError, ValueError):
            text = " ".join((folder / file).read_text() for file in _QUOTA_AND_PERIOD[version])
            quota, period = map(int, text.split())
            if quota > 0:
                yield math.ceil(quota / period)


def _cgroup_folders(controller: str) -> Iterator[tuple[int, Path]]:
    """Yield the version and folder of this process's cgroup, and of each one above it.

    Any of them may set a limit. Some folders may be missing: a container sees only its own, as the
    root.
    """
    with contextlib.suppress(OSError):  # the kernel has no cgroups
        for line in _CGROUP_MEMBERSHIP.read_text().splitlines():
            _, controllers, name = line.split(":", 2)  # version 2 lists no controllers
            if not controllers or controller in controllers.split(","):
                own = PurePosixPath(name).relative_to("/")
                for group in (own, *own.parents):
                    yield 1 if controllers else 2, _CGROUP_MOUNT / controllers / group
