"""Decide whether a reused interpreter may run another job, or must retire.

These checks run in that interpreter, and look for what a job leaves that cannot be undone: open
files, threads, memory, state in C, and imports that should run anew. A library's own idle threads
and descriptors may stay. Each reason to retire is worded for the user.
"""

from __future__ import annotations

import os
import pickle
import random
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
from nbsafeloader.base.objects import code_analysis, origins, random_seeds, source_index
from nbsafeloader.base.patches import Patches, when_imported
from nbsafeloader.base.system import system
from nbsafeloader.base.this_process import this_process
from nbsafeloader.libraries import patch_applier
from nbsafeloader.libraries.library_modules import file_stamp
from nbsafeloader.libraries.logging_state import LoggerRestorer
from nbsafeloader.libraries.process_state import first_changed_variable, without_library_variables
from nbsafeloader.libraries.restorer import LibraryRestorer
from nbsafeloader.processes import import_environment
from nbsafeloader.processes.import_environment import READ_AT_START
from nbsafeloader.processes.protocol import Job

_MOST_JOBS = 500
_MOST_GROWTH_BYTES = 200_000_000
_MOST_THREADS, _MOST_HANDLES = 16, 32  # a library that starts afresh in each job piles them up
_ENDING_SECONDS = 0.1
_THREAD_POOL_MODULE = "concurrent.futures.thread"
_WAITING_MODULES = ("threading", "queue", "selectors", _THREAD_POOL_MODULE)
_RANDOM_NAMES = re.compile("(?i).*(rand|seed|shuffle|rng).*")
_SYSTEM_FILES = re.compile(
    r"(?i)/(proc|sys|dev(?!/shm)|etc|usr/(lib|share)|System|Library|private/(etc|var/db))/"
    r"|\w:\\Windows\\"
    r"|.*\.mui$|.*/com\.apple\.metal"  # Windows' translations, and the caches of a Mac's GPU
)

_SEEDING_NAMES = re.compile(r"\w*seed\w*|default_rng|Random|RandomState")
_CALLERS = 3  # current_process().pid is two calls from its user
_SMALLEST_MPS_HEAP = 2**23  # Metal holds some hundred kB even where no tensor has been made

_CLOCK_AND_ENTROPY = ("time:time", "time:time_ns", "os:urandom", "random:_urandom")
# What these read or set on import is only a date to print, an auth key and a cache's folder.
_HARMLESS_PACKAGES = ("numpy.f2py", "multiprocess", "torch")
_INTERMEDIARIES = ("nbsafeloader", "random", "secrets", "uuid")


def reseed_native_generators() -> None:
    """Leave each known random generator, in Python or C, as a new process would have it."""
    random_seeds.reseed_imported_generators()
    system.c_library().srand(1)
    if set_opencv_seed := origins.namespace_of(sys.modules.get("cv2")).get("setRNGSeed"):
        set_opencv_seed(0)  # which is its default
    if numba := sys.modules.get("numba._helperlib"):  # its public API would compile a function
        for state in (numba.rnd_get_np_state_ptr(), numba.rnd_get_py_state_ptr()):
            numba.rnd_seed(state, os.urandom(32))


@dataclass(frozen=True)
class ResourceUsage:
    threads: frozenset[threading.Thread]
    handles: int
    memory: int
    limits: object  # hard limits and priority, which a process cannot take back

    @classmethod
    def measure(cls, arriving: Sequence[int] = ()) -> ResourceUsage:
        """Measure now, without the handles that are `arriving` with a job."""
        private = system.private_memory(os.getpid())
        limits = [hard for _, hard in system.limits().values()], psutil.Process().nice()
        handles = system.count_handles() - len(arriving)
        return cls(frozenset(threading.enumerate()), handles, private, limits)


def open_paths(arriving: Sequence[int] = ()) -> set[str]:
    """Return the paths of the open files, without those of the handles `arriving` with a job."""
    links = filter(None, map(system.descriptor_path, arriving))
    return {*system.open_paths()} - {*map(os.path.realpath, links)}


def why_retire_for_usage(clean: ResourceUsage, now: ResourceUsage, jobs: int) -> str | None:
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


def why_retire_for_files(paths: Iterable[str]) -> str | None:
    """Name one of these newly opened files that is not a library's or the system's, if any."""
    own_folders = tuple(os.path.join(sys.prefix, name, "") for name in ("lib", "share", "Library"))
    for path in paths:
        is_the_systems = _SYSTEM_FILES.match(path) or path.startswith(own_folders)
        if not (is_the_systems or origins.is_installed(path)):
            return f"an earlier worker left {path} open. Close it in the worker"
    return None


def why_retire_for_threads(
    new: Iterable[threading.Thread], users_threads: Container[threading.Thread]
) -> str | None:
    """Name one of the `new` threads that is the user's or is not idle, if any.

    A thread that has been told to end, or has just been woken, gets a moment to finish.
    """
    deadline = time.monotonic() + _ENDING_SECONDS
    for thread in new:
        while thread.is_alive() and (thread in users_threads or not _is_idle(thread)):
            if time.monotonic() > deadline:
                return f"an earlier worker left the thread {thread.name} running. End it there"
            thread.join(0.002)
    return None


def is_idle_in_a_pool(thread: threading.Thread) -> bool:
    """Whether this is a ThreadPoolExecutor's thread that has no work."""
    frame = _frame_of(thread)
    if not frame or _module_of(frame) != _THREAD_POOL_MODULE:
        return False
    waiting = frame.f_locals.get("work_queue")
    return waiting is not None and waiting.empty()


def _is_idle(thread: threading.Thread) -> bool:
    """Whether the thread waits, in a loop that could not change a job's values if it woke."""
    if (innermost := _frame_of(thread)) is None:
        return False
    own = [
        frame
        for frame, _ in traceback.walk_stack(innermost)
        if _module_of(frame) not in _WAITING_MODULES
    ]
    if any(origins.is_user_namespace(frame.f_globals) for frame in own):
        return False
    used = [code_analysis.names_used_by(frame.f_code) for frame in own]
    if own[:1] == [innermost] and used[0].mentioned.isdisjoint(("sleep", "get", "select", "poll")):
        return False
    return not any(
        each.assigns_globals or any(map(_RANDOM_NAMES.match, each.mentioned)) for each in used
    )


def _frame_of(thread: threading.Thread) -> FrameType | None:
    return sys._current_frames().get(thread.ident or 0) if concurrency.is_gil_enabled() else None


def _module_of(frame: FrameType) -> object:
    return frame.f_globals.get("__name__")


def has_started_a_gpu() -> bool:
    """Whether torch has started a GPU, which changes torch from C++ and holds GPU memory."""
    kinds = (sys.modules.get(f"torch.{kind}") for kind in ("cuda", "xpu"))
    if any(kind and kind.is_initialized() for kind in kinds):
        return True
    has_mps = origins.find_loaded("torch.backends.mps", "is_available")  # MPS has no is_initialized
    held = sys.modules["torch.mps"].driver_allocated_memory() if has_mps and has_mps() else 0
    return bool(held >= _SMALLEST_MPS_HEAP)


class GpuCountDetector:
    """Detects a job that has CUDA count its GPUs, after which no job could choose other ones."""

    def __init__(self) -> None:
        self.has_counted, patches = False, Patches()
        when_imported(
            "torch.cuda", lambda: torch_private.wrap_gpu_count(patches, self._count_gpus), patches
        )

    def _count_gpus(self, count: Any) -> Any:
        """Wrap torch's count. An import's is ignored, since a new process would make it too."""
        found = count()
        if not origins.library_being_imported(sys._getframe()):
            self.has_counted |= bool(found) or "CUDA_VISIBLE_DEVICES" in os.environ
        return found


class PidSeedDetector:
    """Detects code that seeds from the pid, since the next job here would get the same numbers."""

    def __init__(self) -> None:
        self.function: str | None = None  # the name of a function that may have seeded from it
        Patches().wrap("os:getpid", self._check_caller)

    def _check_caller(self, getpid: Any) -> Any:
        for frame, _ in islice(traceback.walk_stack(sys._getframe(2)), _CALLERS):
            package = str(frame.f_globals.get("__name__")).partition(".")[0]
            if package not in sys.stdlib_module_names or package == "__main__":
                is_seeding = any(map(_SEEDING_NAMES.fullmatch, frame.f_code.co_names))
                if is_seeding and package != "nbsafeloader":
                    self.function = frame.f_code.co_name
                break
        return getpid()


class WorkerImports:
    """Watches the libraries that workers import and the notebook has not.

    Under fork, each job would import such a library anew, but Python cannot unload one. So the
    interpreter is reused only if nothing shows that a second import would differ, or that a job
    which skips the import could tell. This object lasts as long as the interpreter.
    """

    loggers: LoggerRestorer  # the running job's

    def __init__(self, libraries: LibraryRestorer) -> None:
        self.files: dict[str, Any] = {}  # that those imports read, for the parent to watch
        self.packages: set[str] = set()  # that only workers have imported
        self.why_retired: str | None = None
        self._libraries = libraries
        self._readers: dict[str, str] = {}  # by variable: a module whose import read it
        self._is_importing = False
        self._new_package: str | None = None

    def watch_job(self, job: Job, patches: Patches) -> None:
        """Watch the imports of `job`, until `patches` is closed."""
        self._in_notebook, self._environment = job.modules, job.state.environment
        imports = patch_applier.pending_patches().imports
        self._libraries.start_job(imports)
        imports.after.append(self._check_effects)
        patches.wrap("importlib._bootstrap:_load_unlocked", self._run_module)
        # Pillow imports its 50 plugins one by one, and each would cost two scans of all libraries.
        pillow = "PIL.Image"
        when_imported(pillow, lambda: patches.wrap(f"{pillow}:init", imports.call_as_one), patches)

    def check_variables(self) -> None:
        """Retire for the variables of such an import. Call this while the job's code is loaded."""
        # If the job's source names one that the import read, another epoch may set it beforehand.
        text = "".join(source_index.user_texts()).replace("'", '"') if self._readers else ""
        for variable, reader in self._readers.items():
            if f'"{variable}"' in text:
                self._retire(reader, f"reads the variable {variable}")
        # The next job would begin without one that it set. Native libraries need theirs no more.
        for variable, (module, _, _) in list(this_process.set_by_libraries.items()):
            is_harmless = origins.is_in_packages(module, _HARMLESS_PACKAGES)
            if module and not (is_harmless or variable.startswith(READ_AT_START)):
                self._retire(module, f"sets the variable {variable}")

    def check_generators(self) -> None:
        """Retire if such a library's generator was used, as a new import might seed it otherwise.

        Call this once the libraries have been restored.
        """
        for module in self._libraries.modules_with_used_generators:
            self._retire(module, "has a generator of random numbers")

    def _run_module(self, original: Any, spec: Any) -> Any:
        """Replace importlib's `_load_unlocked`, to record what such an import reads and does."""
        __tracebackhide__ = True
        name, package = spec.name, spec.name.partition(".")[0]
        is_exempt = package in (*sys.stdlib_module_names, "nbsafeloader") or self._is_importing
        if is_exempt or name in self._in_notebook or origins.is_user_spec(spec):
            return original(spec)
        environment = without_library_variables(os.environ)
        if variable := first_changed_variable(environment, self._environment):
            self._retire(package, f"may read {variable}, which a worker has set")
        generator_states, count = _global_generator_states(), len(sys.modules)
        self._is_importing = True
        try:
            with (
                import_environment.record_reads() as reads,
                self.loggers.keeping_new_loggers(),
                Patches() as patches,
            ):
                for target in _CLOCK_AND_ENTROPY:
                    patches.wrap(target, self._check_clock_or_entropy)
                module = original(spec)
        finally:
            self._is_importing = False
        if not generator_states.items() <= _global_generator_states().items():
            self._retire(name, "draws random numbers, or sets a seed")
        self._readers.update(dict.fromkeys(reads.variables, name))
        self.files.update(reads.files)
        for other, file in origins.files_of(origins.imported_since(count)).items():
            package = other.partition(".")[0]
            if package not in self._in_notebook and package not in sys.stdlib_module_names:
                self.packages.add(package)
                self._new_package, self.files[file] = package, file_stamp(file)
        return module

    def _check_clock_or_entropy(self, original: Any, *args: Any) -> Any:
        """Retire if a library's import reads the clock or the system's entropy.

        The standard library's own reads, such as the time of a log record, decide no library's
        values.
        """
        caller = origins.calling_module(sys._getframe(), _INTERMEDIARIES)
        importing = origins.library_being_imported(sys._getframe())
        is_stdlib = caller.partition(".")[0] in sys.stdlib_module_names
        if importing and not (is_stdlib or origins.is_in_packages(importing, _HARMLESS_PACKAGES)):
            self._retire(importing, "reads the clock, or makes up a random value")
        return original(*args)

    def _check_effects(self) -> None:
        """Retire if the import that has just ended changed another package."""
        package, self._new_package = self._new_package, None
        if package and (altered := self._libraries.altered_by_import):
            self._retire(package, f"changes {min(altered)}")

    def _retire(self, module: str, reason: str) -> None:
        """Record a reason to retire, unless the notebook has imported `module` too."""
        if module not in self._in_notebook:
            self.why_retired = (
                f"only workers import {module}, which {reason}. Import it in the notebook"
            )


def _global_generator_states() -> dict[str, object]:
    found: dict[str, object] = {"random": random.getstate()}
    if get_numpy_state := origins.namespace_of(sys.modules.get("numpy.random")).get("get_state"):
        found["numpy"] = pickle.dumps(get_numpy_state(legacy=False))
    if torch_generator := origins.namespace_of(sys.modules.get("torch")).get("default_generator"):
        found["torch"] = torch_generator.get_state().tolist()
    return found
