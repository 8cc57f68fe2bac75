"""Make waits for pools, executors and their results answer the notebook's Stop button.

On Windows, Jupyter's interrupt wakes no blocking wait, so these patches wait in short slices.
They run in the parent.
"""

from __future__ import annotations

import functools
import importlib
import threading
import weakref
from typing import Any

from nbsafeloader.base import concurrency
from nbsafeloader.base.patches import Patches
from nbsafeloader.base.system import system
from nbsafeloader.base.this_process import BACKENDS, EXECUTOR_MODULE, this_process
from nbsafeloader.processes.parent import child_handle

_GRACE_SECONDS = 0.5


def _patch_pool(module: str, patches: Patches) -> None:
    timeout_error = importlib.import_module(module).TimeoutError
    patches.wrap(f"{module}:ApplyResult.wait", _wait_for_result)
    patches.wrap(f"{module}:Pool.join", _join_pool)
    for method in ("next", "__next__"):
        patches.wrap(
            f"{module}:IMapIterator.{method}", functools.partial(_next_item, timeout_error)
        )


def _patch_executor(patches: Patches) -> None:
    patches.wrap(f"{EXECUTOR_MODULE}:_ExecutorManagerThread.join", _join_thread)
    patches.wrap(f"{EXECUTOR_MODULE}:ProcessPoolExecutor.__exit__", _exit_executor)


PATCHES = {
    EXECUTOR_MODULE: _patch_executor,
    **{f"{each}.pool": functools.partial(_patch_pool, f"{each}.pool") for each in BACKENDS},
}


def make_interruptible(future: Any) -> Any:
    """Patch the wait of this one future of a process pool, and return the future.

    Its class is left alone, since that also serves threads and the kernel itself.
    """
    condition = weakref.proxy(future._condition)
    future._condition.wait = functools.partial(_wait_for_future, condition, weakref.ref(future))
    return future


def _wait_for_result(original: Any, result: Any, timeout: float | None = None) -> None:
    concurrency.wait_interruptibly(
        lambda seconds: original(result, seconds) or result.ready(), timeout
    )


def _next_item(
    timeout_error: type[Exception], original: Any, items: Any, timeout: float | None = None
) -> Any:
    __tracebackhide__ = True
    return concurrency.get_interruptibly(functools.partial(original, items), timeout, timeout_error)


def _join_thread(join: Any, thread: threading.Thread, timeout: float | None = None) -> None:
    """Join `thread`, and deliver an interrupt only between two slices of the wait.

    Before Python 3.13, an interrupt inside `join` marks the thread as ended.
    """
    with concurrency.defer_interrupts():
        concurrency.wait_interruptibly(
            lambda left: join(thread, left) or not thread.is_alive(), timeout
        )


def _join_pool(original: Any, pool: Any) -> None:
    """Wait first for the pool's result thread, which lasts until every task is done."""
    __tracebackhide__ = True
    if pool._state == "CLOSE":
        _join_thread(threading.Thread.join, pool._result_handler)
    original(pool)


def _exit_executor(original: Any, executor: Any, kind: Any, *rest: Any) -> Any:
    """Stop the tasks if an interrupt ends an executor's `with` block, or comes as it exits.

    `__exit__` waits for the tasks, and on Windows the interrupt does not reach them.
    """
    __tracebackhide__ = True
    if system.interrupt_reaches_children or not this_process.interactive:
        return original(executor, kind, *rest)
    try:
        if kind is KeyboardInterrupt:
            _stop_tasks(executor)
        return original(executor, kind, *rest)
    except KeyboardInterrupt:
        _stop_tasks(executor)
        raise


def _stop_tasks(executor: Any) -> None:
    workers = [each._popen for each in list((executor._processes or {}).values())]
    executor.shutdown(wait=False, cancel_futures=True)
    ours = [each for each in workers if isinstance(each, child_handle.Child)]
    if not all(each.await_end(_GRACE_SECONDS / len(ours)) for each in ours):
        child_handle.stop_children(ours)


def _wait_for_future(condition: Any, future: Any, timeout: float | None = None) -> bool:
    """Replace `Condition.wait`. A `notify` between two slices is lost, so ask the future too."""

    def is_done(seconds: float) -> bool:
        return bool(threading.Condition.wait(condition, seconds) or future().done())

    return concurrency.wait_interruptibly(is_done, timeout)
