"""End a child's job as Python's exit would: run its exit handlers, and free its objects.

A fork ends by `os._exit()` and a reused interpreter lives on, so Python does neither for them.
"""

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


def run_exit_steps(run_exit_handlers: Callable[[], object]) -> None:
    job_state.current().rollback_before_exit.close()
    run_exit_handlers()
    _flush(reversed(job_state.current().writers))
    streams.release_unfinished_lines()
    warnings.simplefilter("ignore", ResourceWarning)  # the job need not close its own files


def drop_job(own_modules: Iterable[str]) -> None:
    """Drop the job's modules, and all else that it received, for the next collection to free."""
    dropped = [name for name in own_modules if name not in origins.MAIN_NAMES]
    job_state.end()
    for name in dropped:
        sys.modules.pop(name, None)
    for backend in BACKENDS:
        getattr(sys.modules.get(f"{backend}.spawn"), "old_main_modules", []).clear()
    clear_typing_caches()


def clear_typing_caches() -> None:
    """Clear the caches of `typing`, which would keep a job's classes alive.

    A fork server clears them too, or each fork would spend time freeing the same entries.
    """
    for clear_cache in getattr(typing, "_cleanups", ()):
        clear_cache()


def free_objects(own_modules: Iterable[str], containers: PayloadUnpickler | None = None) -> None:
    """Drop the job and finalize its objects.

    `os._exit()` would not, and Python's own exit may close a file before flushing it.
    """
    definitions = job_state.current().definitions
    drop_job(own_modules)
    collect()
    # An instance that the job put into the large containers holds all of its class's globals.
    # Freeing the containers is slow, so that is done only if the job's definitions are still alive.
    if containers and not definitions.is_empty:
        containers.memo.clear()
        gc.unfreeze()
        collect()


def collect() -> None:
    """Flush every buffered file, and collect garbage.

    The flush comes first because a collection closes a file's layers in any order, and because a
    library may hold a file for good.
    """
    _flush([each for each in gc.get_objects() if type(each) in _BUFFERING])
    if gc.collect():  # weak references' callbacks may have released more
        gc.collect()
    streams.release_unfinished_lines()


def disable_existing_finalizers() -> None:
    """In a fork server, keep its forks from finalizing at exit what its imports made.

    The forks share such an object, for example a temp folder, so none may clean it up.
    """
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        finalizer.atexit = False
    # torch makes dozens of stream handlers. They buffer no records, and closing them at exit would
    # make each fork copy their pages.
    logs: list[Any] = logging._handlerList  # type: ignore[attr-defined]
    logs[:] = [reference for reference in logs if type(reference()) is not logging.StreamHandler]


def ignore_missing_files() -> None:
    """Hide a FileNotFoundError in the exit handlers that remain.

    Each fork runs the exit handlers of the server's imports, and only the first finds their files.
    """
    report = sys.unraisablehook
    sys.unraisablehook = lambda failure: failure.exc_type is FileNotFoundError or report(failure)


def track_exit_handlers() -> list[Any]:
    """Return a list that gains each handler which reaches `atexit` from now on.

    These are the libraries' own, since `JobExitHandlers` intercepts those of a job.
    """
    handlers = []

    def register(original: Any, handler: Any, /, *args: Any, **kwargs: Any) -> Any:
        handlers.append(handler)
        return original(handler, *args, **kwargs)

    Patches().wrap("atexit:register", register)
    return handlers


class JobExitHandlers:
    """Takes the place of `atexit` for one job in a reused interpreter.

    A handler that a library registers as it is imported still goes to `atexit`, since the library
    stays after the job.
    """

    def __init__(self, patches: Patches, predates_job: Callable[[Any], bool]) -> None:
        self.library_shut_down: str | None = None  # a library whose handler will have run
        self._predates_job = predates_job
        self._calls: list[tuple[Any, Any, Any]] = []
        self._earlier_logs = list(logging._handlerList)  # type: ignore[attr-defined]
        weakref.finalize(self, int).detach()  # the first finalizer registers a handler for all
        patches.wrap("atexit:register", self._register)
        patches.wrap("atexit:unregister", self._unregister)

    def run(self) -> None:
        """Run the job's handlers, last first, and then those of logging and multiprocessing."""
        while self._calls:
            handler, args, kwargs = self._calls.pop()
            try:
                handler(*args, **kwargs)
            except (Exception, SystemExit):  # as atexit does
                traceback.print_exc()
        for reference in logging._handlerList[::-1]:  # type: ignore[attr-defined]
            if reference not in self._earlier_logs:
                _flush(filter(None, [reference()]))
        for backend in BACKENDS:  # from Python 3.12.4, this function is an exit handler too
            if util := sys.modules.get(f"{backend}.util"):
                util._exit_function()

    def _register(self, original: Any, handler: Any, /, *args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(2)
        if not callable(handler) or origins.library_being_imported(caller):
            return original(handler, *args, **kwargs)
        # A handler that only closes an object of this job's leaves the library as it was.
        is_of_the_job = type(handler) is MethodType and not self._predates_job(handler.__self__)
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
