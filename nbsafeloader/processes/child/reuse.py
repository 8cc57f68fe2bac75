"""The `reuse` warm mode: one worker after another in a kept interpreter."""

from __future__ import annotations

import gc
import linecache
import multiprocessing.process
import multiprocessing.util
import os
import signal
import sys
import threading
import traceback
import typing
import weakref
from dataclasses import dataclass, replace
from typing import Any

import psutil

from nbsafeloader.base.backends import BACKENDS
from nbsafeloader.base.patches import Patches, ignore
from nbsafeloader.base.system import system
from nbsafeloader.objects import origins
from nbsafeloader.processes.child import runner, streams
from nbsafeloader.processes.child.uplink import Uplink
from nbsafeloader.processes.protocol import Job
from nbsafeloader.shipping import messages, unpickler
from nbsafeloader.shipping.code import bindings, identity
from nbsafeloader.shipping.standins import tripwires
from nbsafeloader.shipping.state import libraries, logs, scan

_MOST_JOBS = 500
_MOST_GROWTH_BYTES = 200_000_000


@dataclass(frozen=True)
class _Vitals:
    threads: int
    handles: int
    memory: int
    limits: object

    @classmethod
    def measure(cls) -> _Vitals:
        me: Any = psutil.Process()
        handles = system.count_handles()
        memory = me.memory_info()
        # Pages of files that were touched for the first time are not growth.
        private = memory.rss - getattr(memory, "shared", 0)
        limits = [hard for _, hard in system.limits().values()], me.nice()
        return cls(threading.active_count(), handles, private, limits)

    def is_as_good_as(self, before: _Vitals) -> bool:
        return (
            self.threads <= before.threads
            and self.handles <= before.handles + system.spare_handles
            and self.memory <= before.memory + _MOST_GROWTH_BYTES
            and self.limits == before.limits
        )


def serve(uplink: Uplink) -> int:
    multiprocessing.util._close_stdin()  # type: ignore[attr-defined]
    clean: _Vitals | None = None
    jobs = 0
    while True:
        order, details = uplink.next_order()
        if order == "preload":
            runner.preload(details, lambda: False)
            gc.collect()
            gc.freeze()  # so that collecting after a job looks only at that job's objects
            clean = None
            continue
        jobs += 1
        loaded = len(sys.modules)
        if clean is None:  # not measured straight after a preload, as this job's handles arrive
            clean = _Vitals.measure()
            clean = replace(clean, handles=clean.handles - uplink.handles_received)
        code, spotless = _run(details, uplink)
        del details
        now = _Vitals.measure()
        fit = code == 0 and spotless and now.is_as_good_as(clean) and jobs < _MOST_JOBS
        imported = origins.libraries_imported_since(loaded)
        uplink.send("ended", code, now.memory if fit else None, imported)
        if not fit:
            os._exit(code)


def _run(job: Job, uplink: Uplink) -> tuple[int, bool]:
    """The exit code, and whether all trace of the user's code has gone."""
    folder, sources = os.getcwd(), set(linecache.cache)
    with Patches() as patches:
        _survive_bootstrap(patches)
        logs.restore_later(patches)
        code = runner.run(job, uplink, patches)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        canary = _Canary()
        origins.main_globals()["__canary__"] = canary
        watched = weakref.ref(canary)
        del canary
        own_modules = [name for name in origins.user_modules() if name not in origins.MAIN_NAMES]
        interrupted = bool(uplink.status and uplink.status.state != "finished")
    with Patches() as patches:
        _mute_finalizers(patches)
        _forget(own_modules, sources)
    os.chdir(os.path.abspath(os.sep) if system.locks_working_folder else folder)
    streams.release_unfinished_lines(all_of_them=True)
    # Something still holds the job's code. A compiler's cache is harmless, and a patch is not.
    return code, not interrupted and (watched() is None or not scan.find(own_modules))


def _mute_finalizers(patches: Patches) -> None:
    """A forked worker never finalizes what it inherited. A __del__ might delete shared files."""
    for kind in unpickler.arrivals.finalized:
        owner: Any = next(base for base in kind.__mro__ if "__del__" in vars(base))
        if origins.is_user_module(owner.__module__):
            owner.__del__ = ignore
        else:
            patches.set(owner, "__del__", ignore)


class _Canary:
    """Lives in the job's `__main__`, and so for as long as any of the job's functions."""


def _survive_bootstrap(patches: Patches) -> None:
    """Process._bootstrap expects to be the last thing that an interpreter does."""
    patches.set(threading, "_shutdown", ignore)
    patches.wrap("atexit:register", _unless_importing)
    for backend in BACKENDS:
        if util := sys.modules.get(f"{backend}.util"):
            patches.set(util, "_close_stdin", ignore)
            patches.wrap(f"{backend}.util:_exit_function", _stop_sharing_first)
            _put_back_later(util, ("_exiting",), patches)
            process_module = sys.modules[f"{backend}.process"]
            _put_back_later(process_module, ("_current_process", "_parent_process"), patches)
    handlers = {number: signal.getsignal(number) for number in signal.valid_signals()}
    patches.on_undo(lambda: _restore_signals(handlers))


def _unless_importing(register: Any, handler: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A library stays for the next job, so it must not be shut down after this one."""
    callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    return handler if "importlib._bootstrap" in callers else register(handler, *args, **kwargs)


def _put_back_later(module: Any, names: tuple[str, ...], patches: Patches) -> None:
    before = {name: getattr(module, name) for name in names}
    patches.on_undo(lambda: vars(module).update(before))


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


def _forget(own_modules: list[str], sources: set[str]) -> None:
    for name in own_modules:
        sys.modules.pop(name, None)
    for name in set(linecache.cache) - sources:
        del linecache.cache[name]
    for backend in BACKENDS:
        getattr(sys.modules.get(f"{backend}.spawn"), "old_main_modules", []).clear()
    for clear_cache in getattr(typing, "_cleanups", ()):
        clear_cache()
    vars(unpickler.arrivals).update(vars(unpickler.Arrivals()))
    tripwires.roots, tripwires.report = dict, None
    for room in (bindings, identity, messages, libraries):
        room.forget()
    gc.collect()
