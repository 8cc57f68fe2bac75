"""What a job has left in a kept interpreter, and whether another job may run there.

A library's own idle threads and descriptors may stay. Each reason is for the user to read.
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
from types import FrameType

import psutil

from nbsafeloader.base import threads
from nbsafeloader.base.errors import format_size
from nbsafeloader.base.system import system
from nbsafeloader.objects import names, origins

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
class Vitals:
    threads: frozenset[threading.Thread]
    handles: int
    memory: int
    limits: object  # those that cannot be taken back

    @classmethod
    def measure(cls, arriving: Sequence[int] = ()) -> Vitals:
        """Without the handles that are `arriving` with an order."""
        private = system.private_memory(os.getpid())
        limits = [hard for _, hard in system.limits().values()], psutil.Process().nice()
        handles = system.count_handles() - len(arriving)
        return cls(frozenset(threading.enumerate()), handles, private, limits)


def open_paths(arriving: Sequence[int] = ()) -> set[str]:
    links = filter(None, map(system.descriptor_path, arriving))
    return {*system.open_paths()} - {*map(os.path.realpath, links)}


def why_worn_out(clean: Vitals, now: Vitals, jobs: int) -> str | None:
    if jobs >= _MOST_JOBS:
        return f"a process is replaced after it has been a worker {_MOST_JOBS} times"
    if (growth := now.memory - clean.memory) > _MOST_GROWTH_BYTES:
        return f"an earlier worker left {format_size(growth)} of memory in use"
    if now.limits != clean.limits:
        return "an earlier worker changed its priority or a resource limit"
    if now.handles > clean.handles + _MOST_HANDLES + system.spare_handles:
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
    used = [names.used_by(frame.f_code) for frame in own]
    if own[:1] == [innermost] and used[0].mentioned.isdisjoint(("sleep", "get", "select", "poll")):
        return False
    return not any(
        each.assigns_globals or any(map(_DRAWING.match, each.mentioned)) for each in used
    )


def _frame_of(thread: threading.Thread) -> FrameType | None:
    return sys._current_frames().get(thread.ident or 0) if threads.take_turns() else None


def _module_of(frame: FrameType) -> object:
    return frame.f_globals.get("__name__")
