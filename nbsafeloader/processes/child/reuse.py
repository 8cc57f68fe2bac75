"""The `reuse` warm mode: one worker after another in a kept interpreter."""

from __future__ import annotations

import atexit
import contextvars
import gc
import linecache
import multiprocessing.util
import os
import signal
import sys
import threading
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import psutil

from nbsafeloader.base.backends import BACKENDS
from nbsafeloader.base.patches import Rollback, ignore
from nbsafeloader.base.system import system
from nbsafeloader.objects import origins
from nbsafeloader.processes import protocol
from nbsafeloader.processes.child import ending, runner
from nbsafeloader.processes.child.uplink import Uplink
from nbsafeloader.shipping.code import modules
from nbsafeloader.shipping.state import logs
from nbsafeloader.shipping.state.clean_state import CleanState

_MOST_JOBS = 500
_MOST_GROWTH_BYTES = 200_000_000


@dataclass(frozen=True)
class Vitals:
    threads: int
    handles: int
    memory: int
    limits: object  # those that cannot be taken back

    @classmethod
    def measure(cls) -> Vitals:
        me = psutil.Process()
        memory = me.memory_info()
        # Pages of files that were touched for the first time are not growth.
        private = memory.rss - getattr(memory, "shared", 0)
        limits = [hard for _, hard in system.limits().values()], me.nice()
        return cls(threading.active_count(), system.count_handles(), private, limits)


def is_fit_for_more(clean: Vitals, now: Vitals, jobs: int) -> bool:
    return (
        jobs < _MOST_JOBS
        and now.threads <= clean.threads
        and now.handles <= clean.handles + system.spare_handles
        and now.memory <= clean.memory + _MOST_GROWTH_BYTES
        and now.limits == clean.limits
    )


def serve(uplink: Uplink) -> NoReturn:
    multiprocessing.util._close_stdin()  # type: ignore[attr-defined]
    clean: Vitals | None = None
    jobs, libraries = 0, CleanState(ending.libraries_exit_handlers())
    libraries.take_in_imports()
    while packet := uplink.next_order():
        if clean is None:  # not straight after a preload, when a job's handles may be arriving
            clean = Vitals.measure()
            clean = replace(clean, handles=clean.handles - len(packet.handles))
        order = packet.load()
        if isinstance(order, protocol.Preload):
            runner.preload(order, lambda: False)
            libraries.take_in_imports()
            gc.freeze()
            clean = None
            continue
        assert isinstance(order, protocol.Job)
        jobs, loaded = jobs + 1, len(sys.modules)
        uplink.is_between_jobs = False
        code, is_spotless = _run(order, uplink, libraries)
        uplink.is_between_jobs = True
        del order
        now, imported = Vitals.measure(), modules.libraries_among(origins.imported_since(loaded))
        if code or not is_spotless or not is_fit_for_more(clean, now, jobs):
            ending.wind_up(atexit._run_exitfuncs)
            uplink.send(protocol.Ended(code, imported))
            os._exit(code)
        uplink.send(protocol.Ended(code, imported, now.memory))
    if jobs:
        atexit._run_exitfuncs()
    os._exit(0)


def _run(job: protocol.Job, uplink: Uplink, libraries: CleanState) -> tuple[int, bool]:
    """The exit code, and whether all trace of the job has gone."""
    folder, sources = os.getcwd(), set(linecache.cache)
    runner.forget_missing_folders()
    with Rollback() as patches:
        handlers = ending.JobExitHandlers(patches)
        _survive_bootstrap(patches)
        logs.restore_later(patches)
        code = contextvars.copy_context().run(runner.run, job, uplink, True, libraries)
        ending.wind_up(handlers.run)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    ending.drop_job(origins.user_modules())
    is_restored = libraries.restore()
    ending.collect()
    for name in set(linecache.cache) - sources:
        del linecache.cache[name]
    os.chdir(os.path.abspath(os.sep) if system.locks_working_folder else folder)
    system.lift_handle_limit()
    status = job.reporting.status
    has_shut_down = handlers.shut_down_a_library or vars(threading).get("_SHUTTING_DOWN")
    has_failed = status and status.state != "finished"
    return code, is_restored and not (has_shut_down or has_failed)


def _survive_bootstrap(patches: Rollback) -> None:
    """Process._bootstrap expects to be the last thing that an interpreter does."""
    patches.wrap("threading:_shutdown", _only_if_threads_are_left)
    for backend in BACKENDS:
        if util := sys.modules.get(f"{backend}.util"):
            patches.set(util, "_close_stdin", ignore)
            patches.set(util, "_exiting", False)
            patches.wrap(f"{backend}.util:_exit_function", _stop_sharing_first)
    handlers = {number: signal.getsignal(number) for number in signal.valid_signals()}
    patches.callback(_restore_signals, handlers)
    patches.callback(system.cancel_timers)


def _only_if_threads_are_left(shut_down: Any) -> None:
    """It waits for them, but no thread pool works after it."""
    if sum(not thread.daemon for thread in threading.enumerate()) > 1:
        shut_down()


def _stop_sharing_first(exit_function: Any) -> None:
    if sharer := sys.modules.get("multiprocessing.resource_sharer"):
        sharer.stop()
    exit_function()


def _restore_signals(handlers: dict[Any, Any]) -> None:
    for number, handler in handlers.items():
        if handler is not None and (
            signal.getsignal(number) != handler or number == signal.SIGTERM
        ):
            signal.signal(number, handler)
