"""Waits for pools, executors and their results, which on Windows would not answer Stop."""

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
    too_early = importlib.import_module(module).TimeoutError
    patches.wrap(f"{module}:ApplyResult.wait", _wait_for_result)
    patches.wrap(f"{module}:Pool.join", _join_pool)
    for method in ("next", "__next__"):
        patches.wrap(f"{module}:IMapIterator.{method}", functools.partial(_next_item, too_early))


def _patch_executor(patches: Patches) -> None:
    patches.wrap(f"{EXECUTOR_MODULE}:_ExecutorManagerThread.join", _join_thread)
    patches.wrap(f"{EXECUTOR_MODULE}:ProcessPoolExecutor.__exit__", _leave_executor)


PATCHES = {
    EXECUTOR_MODULE: _patch_executor,
    **{f"{each}.pool": functools.partial(_patch_pool, f"{each}.pool") for each in BACKENDS},
}


def answering_stop(future: Any) -> Any:
    """Only a process's future, since its class also serves threads and the kernel itself."""
    condition = weakref.proxy(future._condition)
    future._condition.wait = functools.partial(_wait_for_notice, condition, weakref.ref(future))
    return future


def _wait_for_result(original: Any, result: Any, timeout: float | None = None) -> None:
    concurrency.wait_interruptibly(
        lambda seconds: original(result, seconds) or result.ready(), timeout
    )


def _next_item(
    too_early: type[Exception], original: Any, items: Any, timeout: float | None = None
) -> Any:
    __tracebackhide__ = True
    return concurrency.get_interruptibly(functools.partial(original, items), timeout, too_early)


def _join_thread(join: Any, thread: threading.Thread, timeout: float | None = None) -> None:
    """Before Python 3.13, an interrupt inside `join` marks the thread as ended."""
    with concurrency.defer_interrupts():
        concurrency.wait_interruptibly(
            lambda left: join(thread, left) or not thread.is_alive(), timeout
        )


def _join_pool(original: Any, pool: Any) -> None:
    """The thread that takes in results lasts until every task is done."""
    __tracebackhide__ = True
    if pool._state == "CLOSE":
        _join_thread(threading.Thread.join, pool._result_handler)
    original(pool)


def _leave_executor(original: Any, executor: Any, kind: Any, *rest: Any) -> Any:
    """It waits for its tasks, and on Windows those do not hear of Stop."""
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


def _wait_for_notice(condition: Any, future: Any, timeout: float | None = None) -> bool:
    """A notice may come between two slices, so ask the future itself."""

    def is_done(seconds: float) -> bool:
        return bool(threading.Condition.wait(condition, seconds) or future().done())

    return concurrency.wait_interruptibly(is_done, timeout)
