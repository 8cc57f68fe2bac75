"""Run one job in a child: take on the parent's state, unpack, run, and report."""

from __future__ import annotations

import atexit
import builtins
import contextlib
import faulthandler
import functools
import importlib
import linecache
import multiprocessing.process
import multiprocessing.util
import os
import re
import signal
import sys
import traceback
import types
from collections.abc import Callable, Iterator
from typing import Any

from nbsafeloader.base import settings
from nbsafeloader.base.errors import NotShippableError, WorkerError
from nbsafeloader.base.import_hooks import when_imported
from nbsafeloader.base.patches import Patches
from nbsafeloader.base.this_process import session
from nbsafeloader.objects import origins
from nbsafeloader.processes.child import streams
from nbsafeloader.processes.child.uplink import Uplink
from nbsafeloader.processes.protocol import POOL_WORKER, RANK, Job, Preload
from nbsafeloader.shipping import parcel, unpickler
from nbsafeloader.shipping.code import bindings, identity
from nbsafeloader.shipping.pickler import Options, Pickler
from nbsafeloader.shipping.standins import tripwires
from nbsafeloader.status.shared_status import SharedStatus

_DEBUGGERS = ("pdb", "IPython.core.debugger", "ipdb")
_shared: list[Any] = []
_crash_log: list[int] = []


def run(job: Job, uplink: Uplink, patches: Patches) -> int:
    attend(job.role, job.status_fd, uplink, patches)
    current: Any = multiprocessing.current_process()
    current._inheriting = True  # as in stock spawn, where it stops a script from starting itself
    try:
        _prepare(job, patches)
        process = _unpack(job, uplink, patches)
    except KeyboardInterrupt:
        if uplink.status:
            uplink.status.enter("interrupted")
        return 1
    except Exception as error:
        uplink.send("failed", _explain(error))
        return 1
    finally:
        del current._inheriting
    uplink.send("loaded")
    return bootstrap(process, uplink, job.warm)


def attend(role: str, status_fd: int | None, uplink: Uplink, patches: Patches) -> None:
    """What every child gets, forked or spawned: its output, its status and its crash log."""
    uplink.is_rank = role == RANK
    if session.interactive:
        streams.redirect(uplink.send)
        patches.set(sys, "breakpointhook", sys.__breakpointhook__)
        if not hasattr(builtins, "display"):  # IPython provides it without an import
            patches.set(builtins, "display", lambda *shown, **_: print(*map(repr, shown), sep="\n"))
        for name in _DEBUGGERS:
            when_imported(name, functools.partial(_refuse_debugger, name, patches), patches)
    if status_fd is not None:
        uplink.status = SharedStatus(status_fd)
        SharedStatus.seek_crash_log(status_fd)
        _crash_log[:] = [status_fd]
        log_crashes()
        patches.on_undo(lambda: _stop_attending(uplink))


def bootstrap(process: Any, uplink: Uplink, warm: bool = False) -> int:
    if uplink.is_rank and uplink.status:
        uplink.status.enter("running")
    with _exit_handlers() if warm else contextlib.nullcontext():
        code: int = process._bootstrap(uplink.parent_sentinel)
    for file in reversed(unpickler.arrivals.writers):
        with contextlib.suppress(ValueError):  # the user's code has closed it
            file.flush()
    streams.release_unfinished_lines(all_of_them=True)
    uplink.report_status()
    return code


def log_crashes() -> None:
    """Call this again after anyone else has set handlers for fatal signals."""
    if _crash_log:
        faulthandler.disable()
        faulthandler.enable(_crash_log[0], all_threads=False)


def shared_value() -> Any:
    """For a pool worker, the error instead if it did not load."""
    return _shared[0]


def preload(order: Preload, spoiled: Callable[[], bool]) -> str | None:
    """Import libraries ahead of need. Returns the first that leaves the process `spoiled`."""
    order.state.apply()
    sys.path[:] = order.search_path
    if session.interactive:
        streams.redirect(lambda *_: None)  # the notebook has seen what they print
    for name in order.libraries:
        if name not in sys.modules:
            with contextlib.suppress(Exception):  # the job that needs it will report this
                importlib.import_module(name)
            if spoiled():
                return name
    _rehearse(order.patterns)
    return None


def _rehearse(patterns: list[tuple[str, int]]) -> None:
    """Fill the caches that each worker would otherwise fill for itself."""
    origins.refresh()
    for pattern in patterns:
        re.compile(*pattern)
    if torch := sys.modules.get("torch"):
        Pickler(Options()).dumps(torch.zeros(1))
        torch.seed()  # seeding formats the stack, which reads these files
        for name in ("multiprocessing.process", *(n for n in sys.modules if n.endswith(".worker"))):
            linecache.getlines(getattr(sys.modules[name], "__file__", None) or "")


def _prepare(job: Job, patches: Patches) -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    job.state.apply()
    session.parent_pid, session.hash_seed = job.parent_pid, job.hash_seed
    for name, value in job.settings.items():
        setattr(settings.configured, name, value)
    if job.warm:
        blank = types.ModuleType("__main__")
        for name in origins.MAIN_NAMES:
            patches.set_item(sys.modules, name, blank)
        for missing in [path for path, finder in sys.path_importer_cache.items() if not finder]:
            del sys.path_importer_cache[missing]  # the folder may exist by now
    for backend, preparation in job.preparation.items():
        importlib.import_module(f"{backend}.spawn").prepare(preparation)
    origins.refresh()
    if not session.interactive:  # a script has been run again, with all that it imports
        for name in origins.user_modules():
            bindings.mark_from_file(origins.namespace_of(sys.modules[name]))


def _unpack(job: Job, uplink: Uplink, patches: Patches) -> Any:
    tripwires.report = None
    roots: dict[str, Any] = {}
    tripwires.roots = lambda: {**roots, **origins.main_globals()}
    try:
        roots.update(job.shared.open(patches) if job.shared else {})
        parcel.raise_load_failures(roots)
        _shared[:] = [dict(roots)]
    except Exception as error:
        if job.role != POOL_WORKER:
            raise
        _shared[:] = [NotShippableError(f"A pool worker could not start:\n{_explain(error)}")]
    patches.on_undo(_shared.clear)
    process, own = job.own.open(patches)
    roots.update(own)
    parcel.raise_load_failures(roots)
    identity.mark_all_inherited()
    said: set[str] = set()

    def report(message: str) -> None:
        if message not in said:
            said.add(message)
            uplink.send("tripped", message)

    tripwires.report = report
    return process


@contextlib.contextmanager
def _exit_handlers() -> Iterator[None]:
    """Newer Pythons finish a child in its atexit handlers, which a warm one never reaches."""
    stock: Any = multiprocessing.process.BaseProcess
    if "_exit_function" in stock._bootstrap.__code__.co_names:
        yield
        return
    atexit._clear()  # as a forked child does
    atexit.register(multiprocessing.util._exit_function)  # type: ignore[attr-defined]
    yield
    atexit._run_exitfuncs()


def _explain(error: Exception) -> str:
    if isinstance(error, NotShippableError):
        return str(error)
    return "".join(traceback.format_exception(error)).rstrip()


def _stop_attending(uplink: Uplink) -> None:
    faulthandler.disable()
    os.close(_crash_log.pop())
    uplink.status = None


def _refuse_debugger(module: str, patches: Patches) -> None:
    def set_trace(*_args: Any, **_kwargs: Any) -> None:
        raise WorkerError(
            "A debugger cannot open in another process, which has no keyboard. Run the same code "
            "in the notebook: set num_workers=0, or call the function directly."
        )

    patches.set(sys.modules[module], "set_trace", set_trace)
