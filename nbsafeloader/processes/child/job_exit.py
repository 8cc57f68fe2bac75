"""End a job as stock spawn's interpreter would exit: run exit handlers, then free its objects."""

from __future__ import annotations

import contextlib
import gc
import io
import logging
import sys
import traceback
import typing
import warnings
import weakref
from collections.abc import Callable, Iterable
from types import MethodType
from typing import Any

from nbsafeloader.base.objects import origins
from nbsafeloader.base.patches import Patches
from nbsafeloader.base.this_process import BACKENDS
from nbsafeloader.payload.large_containers import PayloadUnpickler
from nbsafeloader.pickling import job_state
from nbsafeloader.processes.child import streams

_BUFFERING = frozenset({io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom})


def wind_up(run_exit_handlers: Callable[[], object]) -> None:
    job_state.current().rollback_before_exit.close()
    run_exit_handlers()
    _flush(reversed(job_state.current().writers))
    streams.release_unfinished_lines()
    warnings.simplefilter("ignore", ResourceWarning)  # it was not for the job to close its files


def drop_job(own_modules: Iterable[str]) -> None:
    """Leave its modules, and all else that it received, to the next collection."""
    dropped = [name for name in own_modules if name not in origins.MAIN_NAMES]
    job_state.end()
    for name in dropped:
        sys.modules.pop(name, None)
    for backend in BACKENDS:
        getattr(sys.modules.get(f"{backend}.spawn"), "old_main_modules", []).clear()
    clear_typing_caches()


def clear_typing_caches() -> None:
    """They would keep a job's classes. A server clears them too, or each fork would free them."""
    for clear_cache in getattr(typing, "_cleanups", ()):
        clear_cache()


def free_objects(own_modules: Iterable[str], held: PayloadUnpickler | None = None) -> None:
    """os._exit() would not, and Python's own exit may close a file before flushing it."""
    definitions = job_state.current().definitions
    drop_job(own_modules)
    collect()
    # An instance in a loader's bulk holds all of its class's globals. Freeing a bulk is slow.
    if held and not definitions.is_empty:
        held.memo.clear()
        gc.unfreeze()
        collect()


def collect() -> None:
    # A collection closes a file's layers in any order, and a library may hold a file for good.
    _flush([each for each in gc.get_objects() if type(each) in _BUFFERING])
    if gc.collect():  # what weak references' callbacks let go of then needs another
        gc.collect()
    streams.release_unfinished_lines()


def spare_existing_objects() -> None:
    """Forks share what a server's imports made, such as a temp folder. None may clean that up."""
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        finalizer.atexit = False
    # torch makes dozens of these. They hold no records, and a fork copies each page to close them.
    logs: list[Any] = logging._handlerList  # type: ignore[attr-defined]
    logs[:] = [held for held in logs if type(held()) is not logging.StreamHandler]


def excuse_missing_files() -> None:
    """Each fork runs the exit handlers of a server's imports. Only the first finds their files."""
    report = sys.unraisablehook
    sys.unraisablehook = lambda failure: failure.exc_type is FileNotFoundError or report(failure)


def libraries_exit_handlers() -> list[Any]:
    """A list that gains each one from now on. A job's own never get this far."""
    handlers = []

    def register(original: Any, handler: Any, /, *args: Any, **kwargs: Any) -> Any:
        handlers.append(handler)
        return original(handler, *args, **kwargs)

    Patches().wrap("atexit:register", register)
    return handlers


class JobExitHandlers:
    """The exit handlers of one job in a kept interpreter.

    Those that a library registers as it is imported stay with atexit, since the library stays too.
    """

    def __init__(self, patches: Patches, is_older: Callable[[Any], bool]) -> None:
        self.library_shut_down: str | None = None
        self._is_older = is_older
        self._calls: list[tuple[Any, Any, Any]] = []
        self._earlier_logs = list(logging._handlerList)  # type: ignore[attr-defined]
        weakref.finalize(self, int).detach()  # the first one registers a handler for them all
        patches.wrap("atexit:register", self._register)
        patches.wrap("atexit:unregister", self._unregister)

    def run(self) -> None:
        while self._calls:
            handler, args, kwargs = self._calls.pop()
            try:
                handler(*args, **kwargs)
            except (Exception, SystemExit):  # as atexit does
                traceback.print_exc()
        for held in logging._handlerList[::-1]:  # type: ignore[attr-defined]
            if held not in self._earlier_logs:
                _flush(filter(None, [held()]))
        for backend in BACKENDS:  # from Python 3.12.4, that is an exit handler as well
            if util := sys.modules.get(f"{backend}.util"):
                util._exit_function()

    def _register(self, original: Any, handler: Any, /, *args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(2)
        if not callable(handler) or origins.library_being_imported(caller):
            return original(handler, *args, **kwargs)
        # One that only ends an object of this job's leaves the library as it was.
        is_of_the_job = type(handler) is MethodType and not self._is_older(handler.__self__)
        if not (origins.is_user_namespace(caller.f_globals) or is_of_the_job):
            self.library_shut_down = caller.f_globals.get("__name__")
        self._calls.append((handler, args, kwargs))
        return handler

    def _unregister(self, original: Any, handler: Any, /) -> None:
        self._calls = [call for call in self._calls if call[0] != handler]
        original(handler)


def _flush(writers: Iterable[Any]) -> None:
    for writer in writers:
        with contextlib.suppress(ValueError, OSError):  # it is closed, or its reader has gone
            writer.flush()
