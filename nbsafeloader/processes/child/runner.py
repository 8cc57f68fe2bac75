"""Run one job in a child: take on the parent's state, load the payloads, run the Process.

Every kind of interpreter calls `run_job`, and afterwards ends the job through `job_exit`.
"""

from __future__ import annotations

import builtins
import contextlib
import faulthandler
import functools
import importlib
import multiprocessing.process
import multiprocessing.util
import os
import pickle
import signal
import sys
import traceback
from collections.abc import Iterator
from typing import Any

from nbsafeloader.base import main_script
from nbsafeloader.base.errors import NotShippableError, WorkerError, hint_for
from nbsafeloader.base.objects import origins
from nbsafeloader.base.patches import Patches, do_nothing, when_imported
from nbsafeloader.base.system import system
from nbsafeloader.base.this_process import BACKENDS, this_process
from nbsafeloader.payload import receiver, start_hooks
from nbsafeloader.payload.large_containers import PayloadUnpickler
from nbsafeloader.pickling import global_bindings, job_state, modules
from nbsafeloader.pickling.job_state import JobState
from nbsafeloader.processes import protocol
from nbsafeloader.processes.child import preloader, streams
from nbsafeloader.processes.child.reuse_checks import WorkerImports
from nbsafeloader.processes.child.stack_sampler import StackSampler
from nbsafeloader.processes.child.uplink import Uplink
from nbsafeloader.processes.protocol import Job, Preload, Reporting, Role

_SHELL = "IPython.core.interactiveshell"
_DEBUGGERS = ("pdb", "IPython.core.debugger", "ipdb")


def await_job(uplink: Uplink) -> Job:
    """Wait for the only job of this interpreter, and until then preload what the parent says."""
    first_task = None
    while packet := uplink.next_packet():
        match packet.load():
            case Job() as job:
                job.first_task = first_task
                return job
            case protocol.RetryJob(task):
                first_task = task
            case Preload() as message:
                if library := preloader.preload(message, system.has_opened_gpu):
                    uplink.send(protocol.PreloadRefused(library))
                preloader.forget_missing_folders()
    os._exit(1)


def run_job(
    job: Job,
    uplink: Uplink,
    is_warm: bool,
    imports: WorkerImports | None = None,
    containers: PayloadUnpickler | None = None,
) -> int:
    """Run the job and return its exit code. This begins a JobState, which `job_exit` ends.

    A reused interpreter passes its `imports`. `containers` are the loader's large containers, if
    they have been unpickled already.
    """
    state = job_state.begin(job.parent_pid)
    if is_warm:
        system.set_oom_expendable(False)
        state.report_imports = _ImportReporter(uplink)
    state.notify = lambda text: uplink.send(protocol.Notice(text))
    state.report_patches_used = lambda module: uplink.send(protocol.PatchesUsed(module))
    state.fetch_patches = lambda module: uplink.ask(protocol.PatchesWanted(module))
    state.can_restart, state.first_task = job.can_retry, job.first_task
    if job.can_retry:
        state.report_set_up = functools.partial(_report_set_up, uplink)
    if imports:
        imports.watch_job(job, state.rollback)
    start_reporting(job.reporting, uplink, state.rollback, is_spawned=True)
    current: Any = multiprocessing.current_process()
    current._inheriting = True  # as in stock spawn, where it stops a script from starting itself
    try:
        _take_on_parent_state(job, state, is_warm)
        state.parents_modules = job.modules
        job.modules.apply(state.rollback, functools.partial(_fetch_module, uplink))
        process = _load_process(job, state, containers)
        report_once = functools.cache(lambda text: uplink.send(protocol.PlaceholderUsed(text)))
        state.report_placeholder_use = lambda problem: report_once(str(problem))
        with _failing_tasks_instead(job, state):
            start_hooks.run_all()
    except KeyboardInterrupt:
        if job.reporting.status:
            job.reporting.status.record_interrupt()
        return 1
    except Exception as error:
        found = error.found if isinstance(error, receiver.LoadFailure) else []
        uplink.send(protocol.LoadFailed(explain_error(error), found))
        return 1
    finally:
        del current._inheriting
    uplink.send(protocol.JobLoaded())
    state.report_imports()
    # Have these globals restored after the job: they will hold the Process and all its arguments.
    for backend in BACKENDS:
        if module := sys.modules.get(f"{backend}.process"):
            for name in ("_current_process", "_parent_process"):
                state.rollback.set(module, name, getattr(module, name))
    code = bootstrap(process, uplink)
    state.report_imports()
    return code


def start_reporting(
    reporting: Reporting, uplink: Uplink, patches: Patches, is_spawned: bool
) -> None:
    """Set up what every child has, forked or spawned: its output, status and crash log."""
    patches.set(uplink, "reporting", reporting)
    patches.set(this_process, "has_panel", reporting.has_panel)
    if this_process.interactive:
        streams.redirect(uplink.send)
        patches.set(sys, "breakpointhook", sys.__breakpointhook__)
        patches.set(this_process, "send_to_parent", uplink.send)
        streams.forward_progress_bars(uplink.send, patches)
        if is_spawned:
            _redirect_displays(patches)
        elif _SHELL in sys.modules:
            _child_display().redirect_display_in_fork(sys.modules[_SHELL].InteractiveShell, patches)
        when_imported("matplotlib.figure", lambda: _child_display().show_figures(patches), patches)
        for name in _DEBUGGERS:
            when_imported(name, functools.partial(_refuse_debugger, name, patches), patches)
    if status := reporting.status:
        status.enter("unpickling")
        status.log_crashes()
        patches.callback(faulthandler.disable)
        if reporting.is_watched:
            patches.callback(StackSampler(status).close)


def bootstrap(process: Any, uplink: Uplink) -> int:
    """Run the Process as multiprocessing would, and send the last output and status."""
    if uplink.reporting.take_snapshot and uplink.reporting.status:
        uplink.reporting.status.enter("running")
    code: int = process._bootstrap(uplink.parent_sentinel)
    streams.release_unfinished_lines()
    uplink.report_status()
    return code


def explain_error(error: Exception) -> str:
    if isinstance(error, NotShippableError):
        return str(error)
    return "".join(traceback.format_exception(error)).rstrip() + hint_for(error)


def _take_on_parent_state(job: Job, state: JobState, is_warm: bool) -> None:
    """Apply the parent's environment and settings, and set up `__main__`."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    job.state.apply()
    this_process.set_by_libraries.clear()
    this_process.hash_seed = job.hash_seed
    this_process.settings.override(job.settings)
    this_process.main_is_sent = job.main_globals is not None
    if is_warm or this_process.main_is_sent or "__file__" not in origins.main_globals():
        state.install_blank_main(job.main_globals or {})
    for backend, preparation in job.preparation.items():
        try:
            importlib.import_module(f"{backend}.spawn").prepare(preparation)
        except main_script.UnguardedProcessStart as stop:
            origins.main_globals().update(stop.namespace)
    if job.tracker is not None:  # a tracker of its own would remove shared memory at its exit
        importlib.import_module("multiprocess.resource_tracker")._resource_tracker._fd = job.tracker
    origins.refresh()
    if not this_process.main_is_sent:  # a script has been run again, with all that it imports
        for name in origins.user_modules():
            global_bindings.mark_made_by_import(origins.namespace_of(sys.modules[name]))


def _load_process(job: Job, state: JobState, containers: PayloadUnpickler | None) -> Any:
    with _failing_tasks_instead(job, state):
        state.shared = job.shared.load(containers) if job.shared else {}
        state.roots.update(state.shared)
        receiver.raise_load_failures()
    process, own = job.own.load()
    state.roots.update(own)
    receiver.raise_load_failures()
    state.definitions.mark_all_inherited()
    return process


@contextlib.contextmanager
def _failing_tasks_instead(job: Job, state: JobState) -> Iterator[None]:
    """In a pool's worker, turn an error in the block into an error of each task.

    The worker has to stay, since a Pool would replace one that cannot start for ever.
    """
    try:
        yield
    except Exception as error:
        if job.role is not Role.POOL_WORKER:
            raise
        state.shared = NotShippableError(f"A pool worker could not start:\n{explain_error(error)}")


def _fetch_module(uplink: Uplink, name: str) -> Any:
    """Ask the parent for one of the user's modules. Returns None if that cannot be had."""
    state = job_state.current()
    if state.loading.from_files or not state.is_spawned:  # a fork of this child has no channel
        return None
    pickled = uplink.ask(protocol.ModuleWanted(name))
    return pickle.loads(pickled) if pickled else None


def _report_set_up(uplink: Uplink, has_failed: bool) -> None:
    """Tell the parent, once, that the set-up is over. If it failed, exit for a retry elsewhere."""
    state = job_state.current()
    state.report_set_up = do_nothing
    uplink.send(protocol.SetUpEnded(has_failed, bool(state.deferred_plugins), state.first_task))
    if has_failed:
        os._exit(1)


class _ImportReporter:
    """Tells the parent of each newly imported library, for later interpreters to preload."""

    def __init__(self, uplink: Uplink) -> None:
        self._uplink, self._count = uplink, len(sys.modules)

    def __call__(self) -> None:
        if self._count != len(sys.modules):
            new, self._count = origins.imported_since(self._count), len(sys.modules)
            if libraries := modules.libraries_among(new):
                self._uplink.send(protocol.LibrariesImported(libraries))


def _redirect_displays(patches: Patches) -> None:
    """Send `display()` to the notebook, without importing IPython, which is slow, until needed."""

    def redirect() -> None:
        shell_class = sys.modules[_SHELL].InteractiveShell
        _child_display().redirect_display_in_spawn(shell_class, patches)

    def display(*args: Any, **kwargs: Any) -> Any:
        return importlib.import_module("IPython.display").display(*args, **kwargs)

    when_imported(_SHELL, redirect, patches)
    if not hasattr(builtins, "display"):  # IPython provides it without an import
        patches.set(builtins, "display", display)


def _child_display() -> Any:
    """Import `jupyter.child_display` by name, since it is above this package."""
    return importlib.import_module("nbsafeloader.jupyter.child_display")


def _refuse_debugger(module: str, patches: Patches) -> None:
    def set_trace(*_args: Any, **_kwargs: Any) -> None:
        raise WorkerError(
            "A debugger cannot open in a child process, which gets no keyboard input. Run the "
            "same code in the notebook: set num_workers=0, or call the function directly."
        )

    patches.set(sys.modules[module], "set_trace", set_trace)
