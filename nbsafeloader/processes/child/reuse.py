"""The reused interpreter of `warm="reuse"`, which runs one DataLoader worker after another.

After each job it undoes what the job did, or retires if it cannot. `reuse_checks` has most of the
tests for that, and the parent's side is `parent.reuse_pool`.
"""

from __future__ import annotations

import atexit
import contextvars
import dataclasses
import functools
import gc
import linecache
import multiprocessing.util
import os
import signal
import sys
import threading
from typing import Any, NoReturn

from nbsafeloader.base import gc_control
from nbsafeloader.base.objects import origins
from nbsafeloader.base.patches import Rollback, do_nothing
from nbsafeloader.base.system import system
from nbsafeloader.base.this_process import BACKENDS
from nbsafeloader.libraries.logging_state import LoggerRestorer
from nbsafeloader.libraries.process_state import leave_working_folder
from nbsafeloader.libraries.restorer import LibraryRestorer
from nbsafeloader.payload import large_containers
from nbsafeloader.pickling import job_state
from nbsafeloader.pickling.job_state import DefinitionTokens
from nbsafeloader.processes import protocol
from nbsafeloader.processes.child import job_exit, preloader, reuse_checks, runner
from nbsafeloader.processes.child.reuse_checks import ResourceUsage, WorkerImports
from nbsafeloader.processes.child.uplink import Uplink

_STRAY_BLOCKS = 5000


def serve(uplink: Uplink) -> NoReturn:
    """Run jobs until the parent hangs up, or a job leaves this interpreter unfit for another."""
    multiprocessing.util._close_stdin()  # type: ignore[attr-defined]
    interpreter = _ReusedInterpreter(uplink)
    while packet := uplink.next_packet():
        message = packet.load()
        if isinstance(message, protocol.Preload):
            interpreter.preload(message)
        elif isinstance(message, protocol.LoadContainers):
            interpreter.containers.drop()
            if message.fd is not None:
                interpreter.containers.load(message.fd)
        else:
            assert isinstance(message, protocol.Job)
            interpreter.prepare_for_job(packet.handles)
            uplink.is_between_jobs = False
            code, why_retired = interpreter.run(message)
            uplink.is_between_jobs = True
            del message  # before the count of what the job has left behind
            interpreter.report_end(code, why_retired)
    if interpreter.job_count:
        atexit._run_exitfuncs()
    os._exit(0)


class _ReusedInterpreter:
    """What this interpreter was like when it was clean, and the means to bring it back there.

    It lasts as long as the process. Only the main thread calls it.
    """

    def __init__(self, uplink: Uplink) -> None:
        self.job_count = 0
        self.containers = _PreloadedContainers()
        self._uplink = uplink
        self._pid_seeds = reuse_checks.PidSeedDetector()
        self._gpu_counts = reuse_checks.GpuCountDetector()
        self._libraries = LibraryRestorer(job_exit.track_exit_handlers())
        self._imports = WorkerImports(self._libraries)
        self._libraries.record_imports()
        self._clean_memory = ResourceUsage.measure().memory
        self._clean_usage: ResourceUsage | None = None  # measured as the next job arrives
        self._clean_paths: set[str] = set()  # of open files, at that same moment
        self._users_threads: set[threading.Thread] = set()  # started by the last job's own code

    def preload(self, message: protocol.Preload) -> None:
        """Import libraries, and take the result as the new clean state."""
        preloader.preload(message, lambda: False)
        with gc_control.paused():
            self._libraries.record_imports()
            gc.freeze()
        system.return_freed_memory()
        self._clean_usage, self._clean_memory = None, ResourceUsage.measure().memory

    def prepare_for_job(self, job_handles: list[int]) -> None:
        """Measure the clean state if that is due, and reseed what an earlier job has drawn from."""
        if self._clean_usage is None:  # at any other moment, more handles may be arriving
            usage = ResourceUsage.measure(job_handles)
            self._clean_usage = dataclasses.replace(usage, memory=self._clean_memory)
            self._clean_paths = reuse_checks.open_paths(job_handles)
        if self.job_count:
            reuse_checks.reseed_native_generators()
        self.job_count += 1
        self._users_threads = set()

    def run(self, job: protocol.Job) -> tuple[int, str | None]:
        """Run a job and undo its effects. Returns the exit code, and any reason to retire."""
        libraries, imports = self._libraries, self._imports
        earlier_sources = set(linecache.cache)
        preloader.forget_missing_folders()
        with Rollback() as patches:
            handlers = job_exit.JobExitHandlers(patches, libraries.predates_job)
            record_thread = functools.partial(_record_thread, self._users_threads)
            patches.wrap("threading:Thread.start", record_thread)
            patches.callback(libraries.restore_signal_handlers)
            _survive_bootstrap(patches)
            imports.loggers = LoggerRestorer(patches)
            code = contextvars.copy_context().run(
                runner.run_job, job, self._uplink, True, imports, self.containers.loaded
            )
            imports.check_variables()
            job_exit.run_exit_steps(handlers.run)
            signal.signal(signal.SIGINT, signal.SIG_IGN)

        has_registered = any(job_state.current().virtual_subclasses.values())
        listed, definitions = job_state.current().listed_subclasses, job_state.current().definitions
        job_exit.drop_job(origins.user_modules())
        has_used_gpu = reuse_checks.has_started_a_gpu()
        why = "an earlier worker used a GPU" if has_used_gpu else libraries.restore()
        imports.check_generators()
        job_exit.collect()
        self.containers.drop(definitions)
        gc.freeze()  # what is left is the libraries', and the next job's end need not look at it
        for name in set(linecache.cache) - earlier_sources:
            del linecache.cache[name]
        system.lift_handle_limit()

        status = job.reporting.status
        if code or (status and status.state != "finished"):
            why = "an earlier worker failed or was interrupted"
        elif listed:
            why = "a library still holds a class from an earlier worker, which only slows the start"
        elif has_registered:
            why = "an earlier worker called an abstract class's register(), which cannot be undone"
        elif library := handlers.library_shut_down:
            why = f"an earlier worker ran an exit handler of {library}"
        elif vars(threading).get("_SHUTTING_DOWN"):
            why = "an earlier worker had to wait for a thread at its end"
        return code, why or imports.why_retired

    def report_end(self, code: int, why: str | None) -> None:
        """Tell the parent that the job has ended, and exit if there is any reason to retire."""
        assert self._clean_usage
        if function := self._pid_seeds.function:
            why = (
                f"{function}() may seed from os.getpid(), so reused workers could "
                "repeat their random numbers"
            )
        if self._gpu_counts.has_counted and not why:
            why = (
                "an earlier worker called torch.cuda.is_available() or the like. Call that in "
                "the notebook, and store the result in the dataset"
            )
        why = why or reuse_checks.why_retire_for_threads(
            {*threading.enumerate()} - self._clean_usage.threads, self._users_threads
        )
        now = ResourceUsage.measure()
        why = (
            why
            or reuse_checks.why_retire_for_files(reuse_checks.open_paths() - self._clean_paths)
            or reuse_checks.why_retire_for_usage(self._clean_usage, now, self.job_count)
        )
        if why:
            job_exit.run_exit_steps(atexit._run_exitfuncs)
            self._uplink.send(protocol.JobEnded(code, why_retired=why))
            os._exit(code)
        leave_working_folder()
        system.set_oom_expendable(True)
        packages = frozenset(self._imports.packages)
        self._uplink.send(protocol.JobEnded(code, now.memory, None, packages, self._imports.files))


class _PreloadedContainers:
    """A loader's large containers, unpickled for one job while the parent pickles the rest."""

    def __init__(self) -> None:
        self.loaded: large_containers.PayloadUnpickler | None = None
        self._blocks_before = 0

    def load(self, fd: int) -> None:
        self._blocks_before = sys.getallocatedblocks()
        self.loaded = large_containers.preload(fd)

    def drop(self, definitions: DefinitionTokens | None = None) -> None:
        """Free the containers.

        Pass the `definitions` of a job that has run, since it may have put its own objects into
        them.
        """
        if self.loaded:
            self.loaded.memo.clear()
            self.loaded = None
            job_exit.collect()
            is_in_a_cycle = sys.getallocatedblocks() > self._blocks_before + _STRAY_BLOCKS
            if is_in_a_cycle or (definitions and not definitions.is_empty):
                gc.unfreeze()
                job_exit.collect()
                gc.freeze()


def _record_thread(
    users_threads: set[threading.Thread], start: Any, thread: threading.Thread
) -> None:
    """Replace `Thread.start`, to note the threads that the user's own code starts."""
    if origins.is_user_namespace(sys._getframe(2).f_globals):
        users_threads.add(thread)
    start(thread)


def _survive_bootstrap(patches: Rollback) -> None:
    """Patch the steps by which `Process._bootstrap` shuts the interpreter down after a job."""
    patches.wrap("threading:_shutdown", _shut_down_if_threads_are_busy)
    for backend in BACKENDS:
        if util := sys.modules.get(f"{backend}.util"):
            patches.set(util, "_close_stdin", do_nothing)
            patches.set(util, "_exiting", False)
            patches.wrap(f"{backend}.util:_exit_function", _stop_resource_sharer_first)
    patches.callback(system.cancel_timers)


def _shut_down_if_threads_are_busy(shut_down: Any) -> None:
    """Call `threading._shutdown` only if it has threads to join: no thread pool works after it."""
    others = (each for each in threading.enumerate() if each is not threading.main_thread())
    if not all(each.daemon or reuse_checks.is_idle_in_a_pool(each) for each in others):
        shut_down()


def _stop_resource_sharer_first(exit_function: Any) -> None:
    if sharer := sys.modules.get("multiprocessing.resource_sharer"):
        sharer.stop()
    exit_function()
