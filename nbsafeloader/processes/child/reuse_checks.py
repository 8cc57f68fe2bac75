"""What a job has left in a kept interpreter, and whether another job may run there.

A library's own idle threads and descriptors may stay. Each reason is for the user to read.

What a reused interpreter keeps in C: the generators that it reseeds, and what retires it.
"""

from __future__ import annotations

import os
import re
import sys
import threading
import time
import traceback
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from types import FrameType
from typing import Any

import psutil

from nbsafeloader.base import concurrency, torch_private
from nbsafeloader.base.errors import format_size
from nbsafeloader.base.objects import code_analysis, origins, random_seeds
from nbsafeloader.base.patches import Patches, when_imported
from nbsafeloader.base.system import system

_MOST_JOBS = 500
_MOST_GROWTH_BYTES = 200_000_000
_MOST_THREADS, _MOST_HANDLES = 16, 32  # a library that starts afresh in each job piles them up
_ENDING_SECONDS = 0.1
_POOL = "concurrent.futures.thread"
_WAITING = ("threading", "queue", "selectors", _POOL)
_DRAWING = re.compile("(?i).*(rand|seed|shuffle|rng).*")
_SYSTEM_FILES = re.compile(
    r"(?i)/(proc|sys|dev(?!/shm)|etc|usr/(lib|share)|System|Library|private/(etc|var/db))/"
    r"|\w:\\Windows\\"
    r"|.*\.mui$|.*/com\.apple\.metal"  # Windows' translations, and the caches of a Mac's GPU
)


@dataclass(frozen=True)
class ResourceUsage:
    threads: frozenset[threading.Thread]
    handles: int
    memory: int
    limits: object  # those that cannot be taken back

    @classmethod
    def measure(cls, arriving: Sequence[int] = ()) -> ResourceUsage:
        """Without the handles that are `arriving` with an order."""
        private = system.private_memory(os.getpid())
        limits = [hard for _, hard in system.limits().values()], psutil.Process().nice()
        handles = system.count_handles() - len(arriving)
        return cls(frozenset(threading.enumerate()), handles, private, limits)


def open_paths(arriving: Sequence[int] = ()) -> set[str]:
    links = filter(None, map(system.descriptor_path, arriving))
    return {*system.open_paths()} - {*map(os.path.realpath, links)}


def why_worn_out(clean: ResourceUsage, now: ResourceUsage, jobs: int) -> str | None:
    if jobs >= _MOST_JOBS:
        return f"a process is replaced after it has been a worker {_MOST_JOBS} times"
    if (growth := now.memory - clean.memory) > _MOST_GROWTH_BYTES:
        return f"an earlier worker left {format_size(growth)} of memory in use"
    if now.limits != clean.limits:
        return "an earlier worker changed its priority or a resource limit"
    if now.handles > clean.handles + _MOST_HANDLES + system.handle_leak_allowance:
        return "earlier workers left many pipes or sockets open. Close them in the worker"
    if len(now.threads - clean.threads) > _MOST_THREADS:
        return "earlier workers left many threads running"
    return None


def why_by_files(paths: Iterable[str]) -> str | None:
    """Of those that have been opened since the interpreter was clean."""
    homes = tuple(os.path.join(sys.prefix, name, "") for name in ("lib", "share", "Library"))
    for path in paths:
        if not (_SYSTEM_FILES.match(path) or origins.is_installed(path) or path.startswith(homes)):
            return f"an earlier worker left {path} open. Close it in the worker"
    return None


def why_by_threads(
    new: Iterable[threading.Thread], users: Container[threading.Thread]
) -> str | None:
    """One that has been told to end, or has just been woken, gets a moment."""
    deadline = time.monotonic() + _ENDING_SECONDS
    for thread in new:
        while thread.is_alive() and (thread in users or not _is_idle(thread)):
            if time.monotonic() > deadline:
                return f"an earlier worker left the thread {thread.name} running. End it there"
            thread.join(0.002)
    return None


def is_idle_in_a_pool(thread: threading.Thread) -> bool:
    frame = _frame_of(thread)
    waiting = frame.f_locals.get("work_queue") if frame and _module_of(frame) == _POOL else None
    return waiting is not None and waiting.empty()


def _is_idle(thread: threading.Thread) -> bool:
    """It waits, and nothing in the loop that it would wake into could change a job's values."""
    if (innermost := _frame_of(thread)) is None:
        return False
    own = [
        frame for frame, _ in traceback.walk_stack(innermost) if _module_of(frame) not in _WAITING
    ]
    if any(origins.is_user_namespace(frame.f_globals) for frame in own):
        return False
    used = [code_analysis.names_used_by(frame.f_code) for frame in own]
    if own[:1] == [innermost] and used[0].mentioned.isdisjoint(("sleep", "get", "select", "poll")):
        return False
    return not any(
        each.assigns_globals or any(map(_DRAWING.match, each.mentioned)) for each in used
    )


def _frame_of(thread: threading.Thread) -> FrameType | None:
    return sys._current_frames().get(thread.ident or 0) if concurrency.is_gil_enabled() else None


def _module_of(frame: FrameType) -> object:
    return frame.f_globals.get("__name__")


_SEEDING = re.compile(r"\w*seed\w*|default_rng|Random|RandomState")
_CALLERS = 3  # current_process().pid is two calls from its user
_SMALLEST_MPS_HEAP = 2**23  # Metal holds some hundred kB even where no tensor has been made


def reseed_native_generators() -> None:
    """Leave each known generator as a new process would have it."""
    random_seeds.reseed_imported_generators()
    system.c_library().srand(1)
    if set_opencvs_seed := origins.namespace_of(sys.modules.get("cv2")).get("setRNGSeed"):
        set_opencvs_seed(0)  # which is its default
    if numba := sys.modules.get("numba._helperlib"):  # its public way is to compile a function
        for state in (numba.rnd_get_np_state_ptr(), numba.rnd_get_py_state_ptr()):
            numba.rnd_seed(state, os.urandom(32))


def has_started_a_gpu() -> bool:
    """That changes torch from C++, and holds the GPU's memory."""
    kinds = (sys.modules.get(f"torch.{kind}") for kind in ("cuda", "xpu"))
    if any(kind and kind.is_initialized() for kind in kinds):
        return True
    has_mps = origins.find_loaded("torch.backends.mps", "is_available")  # which has no such flag
    held = sys.modules["torch.mps"].driver_allocated_memory() if has_mps and has_mps() else 0
    return bool(held >= _SMALLEST_MPS_HEAP)


class GpuCountDetector:
    """Notices a job that has CUDA count its GPUs, since the next could not choose other ones."""

    def __init__(self) -> None:
        self.are_settled, patches = False, Patches()
        when_imported(
            "torch.cuda", lambda: torch_private.wrap_gpu_count(patches, self._note), patches
        )

    def _note(self, count: Any) -> Any:
        """What an import settles, it would in a new process too."""
        found = count()
        if not origins.library_being_imported(sys._getframe()):
            self.are_settled |= bool(found) or "CUDA_VISIBLE_DEVICES" in os.environ
        return found


class PidSeedDetector:
    """Notices code that seeds from the pid, since the next job here would get the same numbers."""

    def __init__(self) -> None:
        self.function: str | None = None
        Patches().wrap("os:getpid", self._note_caller)

    def _note_caller(self, getpid: Any) -> Any:
        for frame, _ in islice(traceback.walk_stack(sys._getframe(2)), _CALLERS):
            package = str(frame.f_globals.get("__name__")).partition(".")[0]
            if package not in sys.stdlib_module_names or package == "__main__":
                is_seeding = any(map(_SEEDING.fullmatch, frame.f_code.co_names))
                if is_seeding and package != "nbsafeloader":
                    self.function = frame.f_code.co_name
                break
        return getpid()
