"""The `reuse` warm mode: one worker after another in a kept interpreter."""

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
from nbsafeloader.processes.child.reuse_checks import ResourceUsage
from nbsafeloader.processes.child.uplink import Uplink
from nbsafeloader.processes.child.worker_imports import WorkerImports

_STRAY_BLOCKS = 5000


def serve(uplink: Uplink) -> NoReturn:
    multiprocessing.util._close_stdin()  # type: ignore[attr-defined]
    clean: ResourceUsage | None = None
    ahead, pid_seeds, gpus = (
        _Ahead(),
        reuse_checks.PidSeedDetector(),
        reuse_checks.GpuCountDetector(),
    )
    jobs, libraries = 0, LibraryRestorer(job_exit.libraries_exit_handlers())
    imports = WorkerImports(libraries)
    libraries.record_imports()
    memory = ResourceUsage.measure().memory
    while packet := uplink.next_order():
        order = packet.load()
        if isinstance(order, protocol.Preload):
            preloader.preload(order, lambda: False)
            with gc_control.paused():
                libraries.record_imports()
                gc.freeze()
            system.return_freed_memory()
            clean, memory = None, ResourceUsage.measure().memory
            continue
        if isinstance(order, protocol.LoadContainers):
            ahead.drop()
            if order.fd is not None:
                ahead.load(order.fd)
            continue
        assert isinstance(order, protocol.Job)
        if clean is None:  # at any other moment, more handles may be arriving
            clean = dataclasses.replace(ResourceUsage.measure(packet.handles), memory=memory)
            first_paths = reuse_checks.open_paths(packet.handles)
        if jobs:
            reuse_checks.reseed_native_generators()
        jobs += 1
        uplink.is_between_jobs = False
        users_threads: set[threading.Thread] = set()
        code, why = _run(order, uplink, libraries, imports, users_threads, ahead)
        uplink.is_between_jobs = True
        del order
        if pid_seeds.function:
            why = (
                f"{pid_seeds.function}() may seed from os.getpid(), so reused workers could "
                "repeat their random numbers"
            )
        if gpus.are_settled and not why:
            why = (
                "an earlier worker called torch.cuda.is_available() or the like. Call that in "
                "the notebook, and store the result in the dataset"
            )
        why = why or reuse_checks.why_by_threads(
            {*threading.enumerate()} - clean.threads, users_threads
        )
        now = ResourceUsage.measure()
        why = why or reuse_checks.why_by_files(reuse_checks.open_paths() - first_paths)
        if why := why or reuse_checks.why_worn_out(clean, now, jobs):
            job_exit.wind_up(atexit._run_exitfuncs)
            uplink.send(protocol.JobEnded(code, why_retired=why))
            os._exit(code)
        leave_working_folder()
        system.set_oom_expendable(True)
        uplink.send(
            protocol.JobEnded(code, now.memory, None, frozenset(imports.packages), imports.files)
        )
    if jobs:
        atexit._run_exitfuncs()
    os._exit(0)


def _run(
    job: protocol.Job,
    uplink: Uplink,
    libraries: LibraryRestorer,
    imports: WorkerImports,
    users_threads: set[threading.Thread],
    ahead: _Ahead,
) -> tuple[int, str | None]:
    """The exit code, and why the interpreter cannot be used again."""
    sources = set(linecache.cache)
    preloader.forget_missing_folders()
    with Rollback() as patches:
        handlers = job_exit.JobExitHandlers(patches, libraries.predates_job)
        patches.wrap("threading:Thread.start", functools.partial(_note_thread, users_threads))
        patches.callback(libraries.restore_signal_handlers)
        _survive_bootstrap(patches)
        imports.loggers = LoggerRestorer(patches)
        code = contextvars.copy_context().run(
            runner.run_job, job, uplink, True, imports, ahead.loaded
        )
        imports.check_source()
        imports.check_variables()
        job_exit.wind_up(handlers.run)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    has_registered = any(job_state.current().virtual_subclasses.values())
    listed, definitions = job_state.current().listed_subclasses, job_state.current().definitions
    job_exit.drop_job(origins.user_modules())
    why = (
        "an earlier worker used a GPU" if reuse_checks.has_started_a_gpu() else libraries.restore()
    )
    imports.check_generators()
    job_exit.collect()
    ahead.drop(definitions)
    gc.freeze()  # what is left is the libraries', and the next job's end need not look at it
    for name in set(linecache.cache) - sources:
        del linecache.cache[name]
    system.lift_handle_limit()
    status = job.reporting.status
    if code or (status and status.state != "finished"):
        return code, "an earlier worker failed or was interrupted"
    if listed:
        return (
            code,
            "a library still holds a class from an earlier worker, which only slows the start",
        )
    if has_registered:
        return (
            code,
            "an earlier worker called an abstract class's register(), which cannot be undone",
        )
    if library := handlers.library_shut_down:
        return code, f"an earlier worker ran an exit handler of {library}"
    if vars(threading).get("_SHUTTING_DOWN"):
        return code, "an earlier worker had to wait for a thread at its end"
    return code, why or imports.why_retired


class _Ahead:
    """A loader's bulk, loaded while the rest of its payload is being packed. It serves one job."""

    def __init__(self) -> None:
        self.loaded: large_containers.PayloadUnpickler | None = None
        self._blocks_before = 0

    def load(self, fd: int) -> None:
        self._blocks_before = sys.getallocatedblocks()
        self.loaded = large_containers.preload(fd)

    def drop(self, definitions: DefinitionTokens | None = None) -> None:
        """With `definitions`, those of a job that may have put its own objects into it."""
        if self.loaded:
            self.loaded.memo.clear()
            self.loaded = None
            job_exit.collect()
            is_in_a_cycle = sys.getallocatedblocks() > self._blocks_before + _STRAY_BLOCKS
            if is_in_a_cycle or (definitions and not definitions.is_empty):
                gc.unfreeze()
                job_exit.collect()
                gc.freeze()


def _note_thread(
    users_threads: set[threading.Thread], start: Any, thread: threading.Thread
) -> None:
    if origins.is_user_namespace(sys._getframe(2).f_globals):
        users_threads.add(thread)
    start(thread)


def _survive_bootstrap(patches: Rollback) -> None:
    """Process._bootstrap expects to be the last thing that an interpreter does."""
    patches.wrap("threading:_shutdown", _only_if_threads_are_left)
    for backend in BACKENDS:
        if util := sys.modules.get(f"{backend}.util"):
            patches.set(util, "_close_stdin", do_nothing)
            patches.set(util, "_exiting", False)
            patches.wrap(f"{backend}.util:_exit_function", _stop_sharing_first)
    patches.callback(system.cancel_timers)


def _only_if_threads_are_left(shut_down: Any) -> None:
    """It waits for them, but no thread pool works after it."""
    others = (each for each in threading.enumerate() if each is not threading.main_thread())
    if not all(each.daemon or reuse_checks.is_idle_in_a_pool(each) for each in others):
        shut_down()


def _stop_sharing_first(exit_function: Any) -> None:
    if sharer := sys.modules.get("multiprocessing.resource_sharer"):
        sharer.stop()
    exit_function()
