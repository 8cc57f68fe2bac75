"""Pools and executors, whose processes are sent more code as they go."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any, NoReturn

from nbsafeloader.base.backends import BACKENDS
from nbsafeloader.base.errors import WorkerError
from nbsafeloader.processes.child import runner, uplink
from nbsafeloader.processes.parent.child import Child
from nbsafeloader.processes.parent.start import Plan
from nbsafeloader.processes.protocol import POOL_WORKER
from nbsafeloader.shipping import arguments
from nbsafeloader.shipping.parcel import Parcel
from nbsafeloader.shipping.pickler import Options
from nbsafeloader.status.shared_status import SharedStatus

_MODULES = ("concurrent.futures.process", *(f"{backend}.pool" for backend in BACKENDS))


def plan(process: Any, method: str) -> Plan | None:
    loop = getattr(process, "_target", None)
    if method == "fork" or getattr(loop, "__module__", None) not in _MODULES:
        return None
    tasks, results, initializer, initargs, *rest = process._args
    roots = {"initializer": initializer, "initargs": initargs}
    passed = arguments.share_tensors(initargs)
    shared = Parcel(roots, roots, Options(long_lived=True, takes_tasks=True, passed_tensors=passed))
    process._target, process._args = _serve, (loop, tasks, results, *rest)

    def on_start(worker: Child) -> None:
        worker.on_end = functools.partial(_fail_its_task, worker, results)

    options = Options(with_state=False)
    return Plan(process.name, POOL_WORKER, options=options, shared=shared, on_start=on_start)


def _serve(loop: Callable[..., None], tasks: Any, results: Any, *rest: Any) -> None:
    shared = runner.shared_value()
    failure = shared if isinstance(shared, Exception) else None
    status = uplink.current[0].status
    assert status is not None
    if not loop.__module__.startswith("concurrent"):
        tasks.get = functools.partial(_next_task, tasks.get, status, failure)
    elif failure:
        raise failure  # the executor then fails its futures
    initial = (None, ()) if failure else (shared["initializer"], shared["initargs"])
    loop(tasks, results, *initial, *rest)
    status.enter("finished")


def _next_task(receive: Callable[[], Any], status: SharedStatus, failure: Exception | None) -> Any:
    """Note a Pool's task where the parent can read it, should this process die."""
    status.enter("waiting")
    if not (task := receive()):
        return task
    status.line = f"{task[0]} {task[1]}"
    # A Pool would replace a worker that cannot start for ever, so it stays, and fails each task.
    return (*task[:2], functools.partial(_raise, failure), *task[3:]) if failure else task


def _raise(error: Exception, *_args: Any, **_kwargs: Any) -> NoReturn:
    raise error


def _fail_its_task(worker: Child, results: Any) -> None:
    """A Pool would wait for ever for the result of a worker that has died."""
    status = worker.entry.status
    if worker.signalled or not (status and status.line):
        return
    job, position = map(int, status.line.split())
    error = WorkerError(worker.error or f"{worker} ended in the middle of a task.")

    def answer() -> None:
        with contextlib.suppress(OSError):  # the pool has been closed
            results.put((job, position, (False, error)))

    threading.Thread(target=answer, daemon=True).start()  # the dead worker may hold the lock
