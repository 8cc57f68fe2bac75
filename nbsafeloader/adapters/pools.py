"""Support `multiprocessing.Pool` and `ProcessPoolExecutor` under spawn and forkserver.

The workers that start together share one payload, and each task is sent with the globals that it
was submitted with. If a task or its result cannot be loaded, or a Pool's worker dies, only that
task fails, where a stock Pool would hang.
"""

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

# How a Pool's pickles begin: the protocol, a frame, the mark of a long tuple, and two integers of
# 1, 2 or 4 bytes.
_USUAL_BEGINNING = re.compile(rb"\x80.(?:\x95.{8})?\(?" + rb"(K.|M..|J...[\0-\x7f])" * 2, re.DOTALL)
_POOL_MODULES = (EXECUTOR_MODULE, *(f"{backend}.pool" for backend in BACKENDS))
# Our attributes on a pool's queue of tasks, which is all that `plan` can see of the pool.
_GROUP = "_nbsafeloader"  # its `_PoolWorkers`, once a worker has been spawned
_IS_FILLING = "_nbsafeloader_filling"  # present while the constructor starts the first workers


def plan(process: Any, method: str) -> StartPlan | None:
    """Recognise the worker of a pool or an executor, and wrap its loop in `_run_worker`."""
    loop: Any = getattr(process, "_target", None)
    if method == "fork" or getattr(loop, "__module__", None) not in _POOL_MODULES:
        return None
    tasks, results, initializer, initargs, *rest = process._args
    group = vars(tasks).get(_GROUP)
    if (shared := group and group.payload) is None:
        roots = {"initializer": initializer, "initargs": initargs}
        destination = ToPoolWorker(
            sender.share_argument_tensors(initargs),
            supervisor().definition_payloads.binding_versions,
        )
        shared = start.build_start_payload(roots, roots, destination, Role.POOL_WORKER)
    group, status = group or _PoolWorkers(tasks, results), SharedStatus.create()
    # An executor spawns workers as it needs them, but would fork all at once. So its later
    # workers get the first one's payload.
    if loop.__module__ == EXECUTOR_MODULE or hasattr(tasks, _IS_FILLING):
        group.payload = shared
    process._target, process._args = _run_worker, (loop, status, tasks, results, *rest)
    return StartPlan(
        process.name, Role.POOL_WORKER, ToPoolWorker(), shared=shared, group=group, status=status
    )


def _patch_pool(backend: str, patches: Patches) -> None:
    loads = importlib.import_module(f"{backend}.reduction").ForkingPickler.loads

    def set_up_queues(original: Any, pool: Any) -> None:
        original(pool)
        pool._quick_get = functools.partial(_next_result, pool._outqueue._reader, loads)

    patches.wrap(f"{backend}.pool:Pool._setup_queues", set_up_queues)
    patches.wrap(f"{backend}.pool:Pool._repopulate_pool", _start_from_one_payload)
    patches.wrap(f"{backend}.pool:Pool._get_sentinels", _sentinels_without_results)
    patches.wrap(f"{backend}.pool:Pool.apply_async", _apply_async)
    for method in ("map", "map_async", "starmap", "starmap_async", "imap", "imap_unordered"):
        patches.wrap(f"{backend}.pool:Pool.{method}", _map_async)


def _patch_executor(patches: Patches) -> None:
    patches.wrap(f"{EXECUTOR_MODULE}:ProcessPoolExecutor.submit", _submit)


PATCHES = {
    EXECUTOR_MODULE: _patch_executor,
    **{f"{backend}.pool": functools.partial(_patch_pool, backend) for backend in BACKENDS},
}


class _PoolWorkers(ChildGroup):
    """The parent's record of one pool's workers. It lives as long as the pool's queue of tasks.

    A worker that has died still counts as a running child until its replacement starts. Otherwise
    the tasks that are pickled in between might be pickled as if they had no spawned reader.
    """

    def __init__(self, tasks: Any, results: Any) -> None:
        self.payload: Payload | None = None  # for workers that must start as the first one did
        self._results = results
        self._ended: list[Child] = []
        setattr(tasks, _GROUP, self)
        # Release them on the listener: a garbage collection may come in the middle of a start.
        multiprocessing.util.Finalize(
            tasks, supervisor().listener().call_soon, [self._release_ended]
        )

    def add(self, child: Child) -> None:
        self._release_ended()

    def note_end(self, child: Child) -> None:
        status = child.entry.status
        self._ended.append(child)
        if child.signalled or not status or status.state == "finished":
            self.payload = None  # the pool is closing
            self._release_ended()
        elif status.task_label:
            self._fail_task(child, *map(int, status.task_label.split()))

    def _release_ended(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self._ended.pop().cleanup.close()

    def _fail_task(self, worker: Child, job: int, position: int) -> None:
        """Put an error on the result queue, or the Pool would wait for a dead worker for ever."""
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

        HiddenThread(answer)  # on a thread, since the dead worker may hold the queue's lock


def _start_from_one_payload(original: Any, pool: Any) -> None:
    """Start a Pool's first workers from one payload. Only the Pool's constructor calls this.

    A later worker gets the globals of its own time.
    """
    __tracebackhide__ = True
    attributes = getattr(pool._inqueue, "__dict__", {})  # a ThreadPool's queue has none
    attributes[_IS_FILLING] = True
    try:
        original(pool)
    finally:
        del attributes[_IS_FILLING]
        if group := attributes.get(_GROUP):
            group.payload = None


def _sentinels_without_results(original: Any, pool: Any) -> list[Any]:
    """Leave the result pipe out of what the thread that replaces workers waits on.

    That thread would spin for as long as any result is unread.
    """
    is_spawned = hasattr(pool._inqueue, _GROUP)
    return [each for each in original(pool) if not (is_spawned and each is pool._outqueue._reader)]


def _apply_async(
    original: Any, pool: Any, func: Any, args: Any = (), *rest: Any, **more: Any
) -> Any:
    given = args if isinstance(args, tuple | list) else ()
    return original(pool, _snapshot_if_spawned(pool, func, given), args, *rest, **more)


def _map_async(original: Any, pool: Any, func: Any, *rest: Any, **more: Any) -> Any:
    items = rest[0] if rest else more.get("iterable")
    return original(pool, _snapshot_if_spawned(pool, func, (), items), *rest, **more)


def _snapshot_if_spawned(pool: Any, function: Any, given: Sequence[Any], items: Any = ()) -> Any:
    if not hasattr(pool._inqueue, _GROUP):
        return function
    return snapshot_task(function, given, supervisor().definition_payloads, items)


def _submit(original: Any, executor: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if executor._mp_context.get_start_method() in ("spawn", "forkserver"):
        function = snapshot_task(
            function, [*args, *kwargs.values()], supervisor().definition_payloads
        )
    return pool_waits.make_interruptible(original(executor, function, *args, **kwargs))


def _next_result(reader: Any, loads: Callable[[bytes], Any]) -> Any:
    """Read one of a Pool's results. If it cannot be loaded, return a failure for its task.

    An error here would end the pool's result thread, and every task would wait for ever.
    """
    data = reader.recv_bytes()
    try:
        return loads(data)
    except Exception as error:
        failure = NotShippableError(
            f"A task's result cannot be loaded:\n{runner.explain_error(error)}"
        )
        return *leading_integers(data, 2), (False, failure)


# In a worker


def _run_worker(
    loop: Callable[..., None], status: SharedStatus, tasks: Any, results: Any, *rest: Any
) -> None:
    """In a worker, run the pool's own `loop`, with the initializer from the shared payload.

    If that payload could not be loaded, a Pool's worker fails each task with the error.
    """
    shared, is_executor = job_state.shared_value(), loop.__module__ == EXECUTOR_MODULE
    failure = shared if isinstance(shared, Exception) else None
    if failure and is_executor:
        raise failure  # the executor then fails its futures
    reader = _TaskReader(tasks, status, is_executor, failure)
    initial = (None, ()) if failure else (shared["initializer"], shared["initargs"])
    loop(tasks, results, *initial, *rest)
    status.enter("finished" if reader.was_told_to_exit else "waiting")


class _TaskReader:
    """Replaces the `get` of a worker's task queue, so that a task that cannot load still fails.

    It reads the numbers that identify the task from the pickle, before unpickling it.
    """

    def __init__(
        self, tasks: Any, status: SharedStatus, is_executor: bool, failure: Exception | None
    ) -> None:
        self.was_told_to_exit = False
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
            return self._task_that_raises(NotShippableError(explanation))
        self.was_told_to_exit = task is None
        self._report_imports()  # a pool ends its workers without notice
        return self._task_that_raises(self._failure) if self._failure and task else task

    def _task_that_raises(self, error: Exception) -> Any:
        function = functools.partial(_raise, error)
        if self._is_executor:
            return SimpleNamespace(work_id=self._numbers[0], fn=function, args=(), kwargs={})
        return *self._numbers, function, (), {}


def leading_integers(pickled: bytes, count: int) -> list[int]:
    """Return the first `count` integers in a pickle, without loading it.

    A Pool's tasks and results begin with a job number and a position. An executor's tasks begin
    with an id.
    """
    if count == 2 and (usual := _USUAL_BEGINNING.match(pickled)):  # parsing costs more than a task
        return [int.from_bytes(number[1:], "little") for number in usual.groups()]
    steps = pickletools.genops(pickled)
    found = (value for step, value, _ in steps if step.name.startswith(("BININT", "LONG1")))
    return list(itertools.islice(found, count))  # type: ignore[arg-type]


def _raise(error: Exception) -> NoReturn:
    raise error
