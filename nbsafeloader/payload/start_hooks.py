"""on_child_start(): the user's own set-up, for state that no comparison can see."""

from __future__ import annotations

import inspect
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any, TypeVar

from nbsafeloader.base.errors import WorkerError
from nbsafeloader.base.stable_names import stable_name
from nbsafeloader.base.this_process import this_process
from nbsafeloader.pickling import job_state

Function = TypeVar("Function", bound=Callable[[], object])


@dataclass
class StartHook:
    function: Callable[[], object]
    name: str | None  # a lambda, a closure or a partial has none that is its own
    cell: str
    cell_number: int
    serial: str = field(default_factory=lambda: uuid.uuid4().hex)

    def replaces(self, earlier: StartHook) -> bool:
        is_rerun = self.cell == earlier.cell and self.cell_number != earlier.cell_number
        is_redefined = self.name is not None and self.name == earlier.name
        return is_rerun or is_redefined or self.function is earlier.function


@stable_name
def on_child_start(fn: Function) -> Function:
    """Run `fn()` once in each spawned child, before its work. It is also a decorator.

    Running its cell again replaces it. It does not run here, nor in a forked child.
    """
    _check(fn)
    is_named = type(fn) is FunctionType and "<" not in fn.__qualname__
    name = f"{fn.__module__}.{fn.__qualname__}" if is_named else None
    new, job = StartHook(fn, name, this_process.cell, this_process.cell_number), job_state.current()
    place = next(
        (n for n, hook in enumerate(job.start_hooks) if new.replaces(hook)), len(job.start_hooks)
    )
    job.start_hooks = [hook for hook in job.start_hooks if not new.replaces(hook)]
    job.start_hooks.insert(place, new)
    return fn


def run_all() -> None:
    for hook in job_state.current().start_hooks:
        try:
            hook.function()
        except (Exception, SystemExit) as error:
            job_state.current().report_set_up(has_failed=True)
            raise WorkerError(
                "An on_child_start function failed, as the traceback above shows. Fix it, and "
                "run its cell again."
            ) from error


def hook_ids() -> list[str]:
    return [hook.serial for hook in job_state.current().start_hooks]


def _check(function: Any) -> None:
    try:
        inspect.signature(function).bind()
    except ValueError:  # one written in C may not tell
        return
    except TypeError:
        raise TypeError(
            "on_child_start() needs a function that takes no arguments, "
            "as in on_child_start(lambda: cv2.setRNGSeed(0))."
        ) from None
