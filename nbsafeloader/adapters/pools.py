"""Pools and executors, whose processes are sent more code as they go."""

from __future__ import annotations

import contextlib
import functools
import importlib
import itertools
import multiprocessing.util
import pickletools
import re
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NoReturn

from nbsafeloader.adapters import pool_waits
from nbsafeloader.base.concurrency import HiddenThread
from nbsafeloader.base.errors import NotShippableError, WorkerError
from nbsafeloader.base.patches import Patches
from nbsafeloader.base.this_process import BACKENDS, EXECUTOR_MODULE
from nbsafeloader.payload import sender
from nbsafeloader.payload.messages import snapshot_task
from nbsafeloader.payload.sender import Payload
from nbsafeloader.pickling import job_state
from nbsafeloader.pickling.destination import ToPoolWorker
from nbsafeloader.processes.child import runner
from nbsafeloader.processes.parent import start
from nbsafeloader.processes.parent.child_handle import Child, ChildGroup
from nbsafeloader.processes.parent.start import StartPlan
from nbsafeloader.processes.parent.supervisor import supervisor
from nbsafeloader.processes.protocol import Role
from nbsafeloader.status.shared_status import SharedStatus

# The protocol, a frame, the mark of a long tuple, and two numbers of 1, 2 or 4 bytes.
_USUAL_BEGINNING = re.compile(rb"\x80.(?:\x95.{8})?\(?" + rb"(K.|M..|J...[\0-\x7f])" * 2, re.DOTALL)
_MODULES = (EXECUTOR_MODULE, *(f"{backend}.pool" for backend in BACKENDS))


def plan(process: Any, method: str) -> StartPlan | None:
    loop: Any = getattr(process, "_target", None)
    if method == "fork" or getattr(loop, "__module__", None) not in _MODULES:
        return None
    tasks, results, initializer, initargs, *rest = process._args
    group = vars(tasks).get("_nbsafeloader")
    if (shared := group and group.payload) is None:
        roots = {"initializer": initializer, "initargs": initargs}
        destination = ToPoolWorker(
            sender.share_argument_tensors(initargs), supervisor().definition_payloads.stamps
        )
        shared = start.build_start_payload(roots, roots, destination, Role.POOL_WORKER)
    group, status = group or _PoolWorkers(tasks, results), SharedStatus.create()
    # An executor spawns workers as it needs them, but would fork all at once.
    if loop.__module__ == EXECUTOR_MODULE or hasattr(tasks, "_nbsafeloader_filling"):
        group.payload = shared
    process._target, process._args = _serve, (loop, status, tasks, results, *rest)
    return StartPlan(
        process.name, Role.POOL_WORKER, ToPoolWorker(), shared=shared, group=group, status=status
    )


class _PoolWorkers(ChildGroup):
    """The parent's side. It lasts as long as the pool's queue of tasks.

    Tasks are pickled while a worker is being replaced, so a seat is kept for the one to come.
    """

    def __init__(self, tasks: Any, results: Any) -> None:
        self.payload: Payload | None = None  # for workers that must start as the first one did
        self._results = results
        self._vacant: list[Child] = []
        tasks._nbsafeloader = self
        # Not inside a garbage collection, which may come in the middle of another start.
        multiprocessing.util.Finalize(tasks, supervisor().listener().call_soon, [self._free_seats])

    def add(self, child: Child) -> None:
        self._free_seats()

    def note_end(self, child: Child) -> None:
        status = child.entry.status
        self._vacant.append(child)
        if child.signalled or not status or status.state == "finished":
            self.payload = None  # the pool is closing
            self._free_seats()
        elif status.task_label:
            self._fail_task(child, *map(int, status.task_label.split()))

    def _free_seats(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self._vacant.pop().cleanup.close()

    def _fail_task(self, worker: Child, job: int, position: int) -> None:
        """A Pool would wait for ever for the result of a worker that has died."""
        error = WorkerError(
            worker.error
            or (
                f"{worker} ended in the middle of a task: it was interrupted, or the task called "
                "exit()."
            )
        )

        def answer() -> None:
            with contextlib.suppress(OSError):  # the pool has been closed
                self._results.put((job, position, (False, error)))

        HiddenThread(answer)  # the dead worker may hold the lock


def _serve(
    loop: Callable[..., None], status: SharedStatus, tasks: Any, results: Any, *rest: Any
) -> None:
    shared, is_executor = job_state.shared_value(), loop.__module__ == EXECUTOR_MODULE
    failure = shared if isinstance(shared, Exception) else None
    if failure and is_executor:
        raise failure  # the executor then fails its futures
    reader = _TaskReader(tasks, status, is_executor, failure)
    initial = (None, ()) if failure else (shared["initializer"], shared["initargs"])
    loop(tasks, results, *initial, *rest)
    status.enter("finished" if reader.dismissed else "waiting")


class _TaskReader:
    """Reads a task's number before loading it, so that a task that cannot load still fails."""

    def __init__(
        self, tasks: Any, status: SharedStatus, is_executor: bool, failure: Exception | None
    ) -> None:
        self.dismissed = False
        self._status, self._is_executor, self._failure = status, is_executor, failure
        self._numbers: list[int] = []
        self._report_imports = job_state.current().report_imports
        self._get, self._receive = tasks.get, tasks._reader.recv_bytes
        tasks.get = self._next_task
        tasks._reader.recv_bytes = tasks._recv_bytes = self._next_pickle  # a SimpleQueue; a Queue

    def _next_pickle(self) -> bytes:
        data: bytes = self._receive()
        self._numbers = leading_integers(data, 1 if self._is_executor else 2)
        if not self._is_executor:  # for the parent to read, should this process die
            self._status.task_label = " ".join(map(str, self._numbers))
        return data

    def _next_task(self, *args: Any, **kwargs: Any) -> Any:
        self._status.enter("waiting")
        self._numbers = []
        self._report_imports()
        try:
            task = self._get(*args, **kwargs)
        except Exception as error:
            if not self._numbers:
                raise
            explanation = f"A pool worker could not load its task:\n{runner.explain_error(error)}"
            return self._failing(NotShippableError(explanation))
        self.dismissed = task is None
        self._report_imports()  # a pool ends its workers without notice
        return self._failing(self._failure) if self._failure and task else task

    def _failing(self, error: Exception) -> Any:
        function = functools.partial(_raise, error)
        if self._is_executor:
            return SimpleNamespace(work_id=self._numbers[0], fn=function, args=(), kwargs={})
        return *self._numbers, function, (), {}


def _patch(backend: str, patches: Patches) -> None:
    loads = importlib.import_module(f"{backend}.reduction").ForkingPickler.loads

    def set_up_queues(original: Any, pool: Any) -> None:
        original(pool)
        pool._quick_get = functools.partial(_next_result, pool._outqueue._reader, loads)

    patches.wrap(f"{backend}.pool:Pool._setup_queues", set_up_queues)
    patches.wrap(f"{backend}.pool:Pool._repopulate_pool", _start_from_one_payload)
    patches.wrap(f"{backend}.pool:Pool._get_sentinels", _without_results)
    patches.wrap(f"{backend}.pool:Pool.apply_async", _apply_async)
    for method in ("map", "map_async", "starmap", "starmap_async", "imap", "imap_unordered"):
        patches.wrap(f"{backend}.pool:Pool.{method}", _map_async)


def _patch_executor(patches: Patches) -> None:
    patches.wrap(f"{EXECUTOR_MODULE}:ProcessPoolExecutor.submit", _submit)


PATCHES = {
    EXECUTOR_MODULE: _patch_executor,
    **{f"{backend}.pool": functools.partial(_patch, backend) for backend in BACKENDS},
}


def _start_from_one_payload(original: Any, pool: Any) -> None:
    """Only its constructor calls this. A later worker gets the globals of its own time."""
    __tracebackhide__ = True
    notes = getattr(pool._inqueue, "__dict__", {})  # a ThreadPool's has none
    notes["_nbsafeloader_filling"] = True
    try:
        original(pool)
    finally:
        del notes["_nbsafeloader_filling"]
        if group := notes.get("_nbsafeloader"):
            group.payload = None


def _without_results(original: Any, pool: Any) -> list[Any]:
    """The thread that replaces workers would spin for as long as any result waits."""
    is_spawned = hasattr(pool._inqueue, "_nbsafeloader")
    return [each for each in original(pool) if not (is_spawned and each is pool._outqueue._reader)]


def _apply_async(
    original: Any, pool: Any, func: Any, args: Any = (), *rest: Any, **more: Any
) -> Any:
    given = args if isinstance(args, tuple | list) else ()
    return original(pool, _for_pool(pool, func, given), args, *rest, **more)


def _map_async(original: Any, pool: Any, func: Any, *rest: Any, **more: Any) -> Any:
    items = rest[0] if rest else more.get("iterable")
    return original(pool, _for_pool(pool, func, (), items), *rest, **more)


def _for_pool(pool: Any, function: Any, given: Sequence[Any], items: Any = ()) -> Any:
    is_spawned = hasattr(pool._inqueue, "_nbsafeloader")
    return (
        snapshot_task(function, given, supervisor().definition_payloads, items)
        if is_spawned
        else function
    )


def _submit(original: Any, executor: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if executor._mp_context.get_start_method() in ("spawn", "forkserver"):
        function = snapshot_task(
            function, [*args, *kwargs.values()], supervisor().definition_payloads
        )
    return pool_waits.answering_stop(original(executor, function, *args, **kwargs))


def _next_result(reader: Any, loads: Callable[[bytes], Any]) -> Any:
    """An error here would end the pool's thread, and every task would wait for ever."""
    data = reader.recv_bytes()
    try:
        return loads(data)
    except Exception as error:
        failure = NotShippableError(
            f"A task's result cannot be loaded:\n{runner.explain_error(error)}"
        )
        return *leading_integers(data, 2), (False, failure)


def leading_integers(pickled: bytes, count: int) -> list[int]:
    """A Pool's messages begin with a job and a position, and an executor's task with its id."""
    if count == 2 and (usual := _USUAL_BEGINNING.match(pickled)):  # parsing costs more than a task
        return [int.from_bytes(number[1:], "little") for number in usual.groups()]
    steps = pickletools.genops(pickled)
    found = (value for step, value, _ in steps if step.name.startswith(("BININT", "LONG1")))
    return list(itertools.islice(found, count))  # type: ignore[arg-type]


def _raise(error: Exception) -> NoReturn:
    raise error
