"""Run one job in a child: take on the parent's state, unpack, run, and report."""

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
from nbsafeloader.processes.child.stack_sampler import StackSampler
from nbsafeloader.processes.child.uplink import Uplink
from nbsafeloader.processes.child.worker_imports import WorkerImports
from nbsafeloader.processes.protocol import Job, Preload, Reporting, Role

_SHELL = "IPython.core.interactiveshell"
_DEBUGGERS = ("pdb", "IPython.core.debugger", "ipdb")


def run_job(
    job: Job,
    uplink: Uplink,
    is_warm: bool,
    imports: WorkerImports | None = None,
    held: PayloadUnpickler | None = None,
) -> int:
    """Begins a Received, which `ending.free_objects` ends. Returns the exit code."""
    sent = job_state.begin(job.parent_pid)
    if is_warm:
        system.set_oom_expendable(False)
        sent.report_imports = _ImportReporter(uplink)
    sent.notify = lambda text: uplink.send(protocol.Notice(text))
    sent.report_patches_used = lambda module: uplink.send(protocol.ChangesUsed(module))
    sent.fetch_patches = functools.partial(_fetch_changes, uplink)
    sent.can_restart, sent.first_task = job.has_a_spare, job.first_task
    if job.has_a_spare:
        sent.report_set_up = functools.partial(_report_set_up, uplink)
    if imports:
        imports.follow(job, sent.rollback)
    start_reporting(job.reporting, uplink, sent.rollback, is_spawned=True)
    current: Any = multiprocessing.current_process()
    current._inheriting = True  # as in stock spawn, where it stops a script from starting itself
    try:
        _prepare(job, sent, is_warm)
        sent.parents_modules = job.modules
        job.modules.apply(sent.rollback, functools.partial(_fetch_module, uplink))
        process = _unpack(job, sent, held)
        tell_once = functools.cache(lambda text: uplink.send(protocol.PlaceholderUsed(text)))
        sent.report_placeholder_use = lambda finding: tell_once(str(finding))
        with _failing_tasks_instead(job, sent):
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
    sent.report_imports()
    for backend in BACKENDS:  # these will hold the process, and so all of its arguments
        if module := sys.modules.get(f"{backend}.process"):
            for name in ("_current_process", "_parent_process"):
                sent.rollback.set(module, name, getattr(module, name))
    code = bootstrap(process, uplink)
    sent.report_imports()
    return code


def _fetch_module(uplink: Uplink, name: str) -> Any:
    job = job_state.current()
    if job.loading.from_files or not job.is_spawned:  # a fork of this child has no channel
        return None
    answer = uplink.ask(protocol.ModuleWanted(name))
    pickled = isinstance(answer, protocol.ModuleSent) and answer.pickled
    return pickle.loads(pickled) if pickled else None


def _fetch_changes(uplink: Uplink, module: str) -> bytes | str | None:
    answer = uplink.ask(protocol.ChangesWanted(module))
    return answer.pickled if isinstance(answer, protocol.ChangesSent) else None


def _report_set_up(uplink: Uplink, has_failed: bool) -> None:
    job = job_state.current()
    job.report_set_up = do_nothing
    uplink.send(protocol.SetUpEnded(has_failed, bool(job.deferred_plugins), job.first_task))
    if has_failed:
        os._exit(1)


class _ImportReporter:
    """Tells of each library once, so that the next interpreter has it ready."""

    def __init__(self, uplink: Uplink) -> None:
        self._uplink, self._count = uplink, len(sys.modules)

    def __call__(self) -> None:
        if self._count != len(sys.modules):
            new, self._count = origins.imported_since(self._count), len(sys.modules)
            if libraries := modules.libraries_among(new):
                self._uplink.send(protocol.LibrariesImported(libraries))


def await_job(uplink: Uplink) -> Job:
    """For an interpreter that runs one. Until then, it imports what it is told to."""
    first_task = None
    while packet := uplink.next_order():
        match packet.load():
            case Job() as job:
                job.first_task = first_task
                return job
            case protocol.RetryJob(task):
                first_task = task
            case Preload() as order:
                if culprit := preloader.preload(order, system.has_opened_gpu):
                    uplink.send(protocol.PreloadRefused(culprit))
                preloader.forget_missing_folders()
    os._exit(1)


def start_reporting(
    reporting: Reporting, uplink: Uplink, patches: Patches, is_spawned: bool
) -> None:
    """What every child gets, forked or spawned: its output, its status and its crash log."""
    patches.set(uplink, "reporting", reporting)
    patches.set(this_process, "has_panel", reporting.has_panel)
    if this_process.interactive:
        streams.redirect(uplink.send)
        patches.set(sys, "breakpointhook", sys.__breakpointhook__)
        patches.set(this_process, "send_to_parent", uplink.send)
        streams.forward_progress_bars(uplink.send, patches)
        if is_spawned:
            _follow_displays(patches)
        elif _SHELL in sys.modules:
            _child_display().redirect_display_in_fork(sys.modules[_SHELL].InteractiveShell, patches)
        when_imported("matplotlib.figure", lambda: _child_display().show_figures(patches), patches)
        for name in _DEBUGGERS:
            when_imported(name, functools.partial(_refuse_debugger, name, patches), patches)
    if status := reporting.status:
        status.enter("unpacking")
        status.log_crashes()
        patches.callback(faulthandler.disable)
        if reporting.is_watched:
            patches.callback(StackSampler(status).close)


def _follow_displays(patches: Patches) -> None:
    """IPython is slow to import, so that waits until the child's own code needs it."""

    def follow() -> None:
        shell_class = sys.modules[_SHELL].InteractiveShell
        _child_display().follow(shell_class, patches)

    def display(*args: Any, **kwargs: Any) -> Any:
        return importlib.import_module("IPython.display").display(*args, **kwargs)

    when_imported(_SHELL, follow, patches)
    if not hasattr(builtins, "display"):  # IPython provides it without an import
        patches.set(builtins, "display", display)


def _child_display() -> Any:
    return importlib.import_module("nbsafeloader.jupyter.child_display")


def bootstrap(process: Any, uplink: Uplink) -> int:
    if uplink.reporting.own_children and uplink.reporting.status:
        uplink.reporting.status.enter("running")
    code: int = process._bootstrap(uplink.parent_sentinel)
    streams.release_unfinished_lines()
    uplink.report_status()
    return code


def _prepare(job: Job, sent: JobState, is_warm: bool) -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    job.state.apply()
    this_process.set_by_libraries.clear()
    this_process.hash_seed = job.hash_seed
    this_process.settings.override(job.settings)
    this_process.main_is_sent = job.main_labels is not None
    if is_warm or this_process.main_is_sent or "__file__" not in origins.main_globals():
        sent.install_blank_main(job.main_labels or {})
    for backend, preparation in job.preparation.items():
        try:
            importlib.import_module(f"{backend}.spawn").prepare(preparation)
        except main_script.UnguardedProcessStart as stop:
            origins.main_globals().update(stop.namespace)
    if job.tracker is not None:  # one of its own would remove shared memory as this process ends
        importlib.import_module("multiprocess.resource_tracker")._resource_tracker._fd = job.tracker
    origins.refresh()
    if not this_process.main_is_sent:  # a script has been run again, with all that it imports
        for name in origins.user_modules():
            global_bindings.mark_made_by_import(origins.namespace_of(sys.modules[name]))


@contextlib.contextmanager
def _failing_tasks_instead(job: Job, sent: JobState) -> Iterator[None]:
    """A Pool would replace a worker that cannot start for ever, so that one stays."""
    try:
        yield
    except Exception as error:
        if job.role is not Role.POOL_WORKER:
            raise
        sent.shared = NotShippableError(f"A pool worker could not start:\n{explain_error(error)}")


def _unpack(job: Job, sent: JobState, held: PayloadUnpickler | None) -> Any:
    with _failing_tasks_instead(job, sent):
        sent.shared = job.shared.load(held) if job.shared else {}
        sent.roots.update(sent.shared)
        receiver.raise_load_failures()
    process, own = job.own.load()
    sent.roots.update(own)
    receiver.raise_load_failures()
    sent.definitions.mark_all_inherited()
    return process


def explain_error(error: Exception) -> str:
    if isinstance(error, NotShippableError):
        return str(error)
    return "".join(traceback.format_exception(error)).rstrip() + hint_for(error)


def _refuse_debugger(module: str, patches: Patches) -> None:
    def set_trace(*_args: Any, **_kwargs: Any) -> None:
        raise WorkerError(
            "A debugger cannot open in a child process, which gets no keyboard input. Run the "
            "same code in the notebook: set num_workers=0, or call the function directly."
        )

    patches.set(sys.modules[module], "set_trace", set_trace)
