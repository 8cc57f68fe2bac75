"""`on_child_start()`: the user's own set-up, for state that comparing libraries cannot find.

The hooks are registered in the parent, sent with each child's first payload, and run in the child.
"""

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
    """A registered function, and the cell that registered it."""

    function: Callable[[], object]
    name: str | None  # None for a lambda, a closure or a partial, whose name is not unique
    cell: str  # the front end's id for the cell, or else its text
    cell_number: int
    unique_id: str = field(default_factory=lambda: uuid.uuid4().hex)

    def replaces(self, earlier: StartHook) -> bool:
        is_rerun = self.cell == earlier.cell and self.cell_number != earlier.cell_number
        is_redefined = self.name is not None and self.name == earlier.name
        return is_rerun or is_redefined or self.function is earlier.function


@stable_name
def on_child_start(fn: Function) -> Function:
    """Run `fn()` once in each spawned child, before the child's work. Also works as a decorator.

    Running the cell again replaces the functions that it registered. `fn` does not run in this
    process, nor in a child that is started by fork.
    """
    _check_takes_no_arguments(fn)
    is_named = type(fn) is FunctionType and "<" not in fn.__qualname__
    name = f"{fn.__module__}.{fn.__qualname__}" if is_named else None
    new, job = StartHook(fn, name, this_process.cell, this_process.cell_number), job_state.current()
    position = next(
        (n for n, hook in enumerate(job.start_hooks) if new.replaces(hook)), len(job.start_hooks)
    )
    job.start_hooks = [hook for hook in job.start_hooks if not new.replaces(hook)]
    job.start_hooks.insert(position, new)
    return fn


def run_all() -> None:
    """Run the start hooks that this child has been sent. Raises WorkerError if one fails."""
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
    """Return an id for each registered hook. The list differs whenever the hooks have changed."""
    return [hook.unique_id for hook in job_state.current().start_hooks]


def _check_takes_no_arguments(function: Any) -> None:
    try:
        inspect.signature(function).bind()
    except ValueError:  # a function written in C may have no signature
        return
    except TypeError:
        raise TypeError(
            "on_child_start() needs a function that takes no arguments, "
            "as in on_child_start(lambda: cv2.setRNGSeed(0))."
        ) from None
