"""Pools and executors, whose processes are sent more code as they go."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

from nbsafeloader.processes import runner
from nbsafeloader.processes.job import POOL_WORKER
from nbsafeloader.processes.start import Plan
from nbsafeloader.shipping import arguments
from nbsafeloader.shipping.parcel import Parcel
from nbsafeloader.shipping.pickler import Options
from nbsafeloader.shipping.reducers import BACKENDS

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
    return Plan(process.name, POOL_WORKER, options=Options(with_state=False), shared=shared)


def _serve(loop: Callable[..., None], tasks: Any, results: Any, *rest: Any) -> None:
    shared = runner.shared_value()
    if not isinstance(shared, Exception):
        return loop(tasks, results, shared["initializer"], shared["initargs"], *rest)
    if loop.__module__.startswith("concurrent"):
        raise shared  # the executor then fails its futures
    # A Pool would replace a dead worker for ever, so this one stays, and fails each task.
    receive = tasks.get

    def fail(*_args: Any, **_kwargs: Any) -> NoReturn:
        raise shared

    tasks.get = lambda: (task := receive()) and (*task[:2], fail, *task[3:])
    return loop(tasks, results, None, (), *rest)
