"""Treat the processes of `torch.multiprocessing.spawn` and `start_processes` as ranks.

The patches run in the parent. They stop the ranks after a failed start or an interrupt, and add
what we know to a rank's error.
"""

from __future__ import annotations

import functools
from typing import Any

from nbsafeloader.base import concurrency, torch_private
from nbsafeloader.base.errors import hint_for
from nbsafeloader.base.patches import Patches
from nbsafeloader.base.system import system
from nbsafeloader.payload import sender
from nbsafeloader.pickling.destination import ToSpawnRank
from nbsafeloader.processes.parent import child_handle
from nbsafeloader.processes.parent.start import StartPlan
from nbsafeloader.processes.parent.supervisor import supervisor
from nbsafeloader.processes.protocol import Role
from nbsafeloader.status import frames
from nbsafeloader.status.shared_status import SharedStatus

_MODULE = "torch.multiprocessing.spawn"


def plan(process: Any, method: str) -> StartPlan | None:
    if (found := torch_private.rank_arguments(process)) is None:
        return None
    function, rank, args = found
    passed = frozenset() if method == "fork" else sender.share_argument_tensors(args)
    roots = {getattr(function, "__name__", "fn"): function, "args": args}
    status = SharedStatus.create()
    process._args = functools.partial(status.call_recording_interrupt, function), *process._args[1:]
    return StartPlan(
        f"Rank {rank}", Role.RANK, ToSpawnRank(passed), roots, status=status, rank=rank
    )


def _patch(patches: Patches) -> None:
    patches.wrap(f"{_MODULE}:ProcessContext.join", _join)
    for module in (_MODULE, "torch.multiprocessing"):
        patches.wrap(f"{module}:start_processes", _start_all_or_none)


PATCHES = {"torch.multiprocessing": _patch}


def _start_all_or_none(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Stop the ranks that have started if one cannot, since they would wait for it for ever."""
    __tracebackhide__ = True
    supervisor().board.starting.ranks = args[2] if len(args) > 2 else kwargs.get("nprocs", 1)
    with supervisor().stop_children_on_error(Role.RANK):
        return original(*args, **kwargs)


def _join(
    original: Any, context: Any, timeout: float | None = None, *args: Any, **kwargs: Any
) -> Any:
    """Wait interruptibly for a rank to end, and then let torch's `join` look at the result."""
    ranks = [
        each._popen for each in context.processes if isinstance(each._popen, child_handle.Child)
    ]
    try:
        if running := list(context.sentinels):
            concurrency.wait_interruptibly(functools.partial(system.wait_for, running), timeout)
        return original(context, 0, *args, **kwargs)
    except KeyboardInterrupt:
        child_handle.stop_children(ranks, grace=1)
        raise
    except Exception as error:
        failed = getattr(error, "error_pid", getattr(error, "pid", None))  # it varies by release
        for rank in ranks:
            if rank.pid == failed and rank.error:
                if hasattr(error, "exit_code"):  # it left no traceback, and we know more
                    error.args = (f"{error}\n{rank.error}",)
                else:
                    rank.entry.error = frames.summarise_traceback(str(error))
        if advice := hint_for(error):
            error.args = (f"{error}\n{advice.strip()}",)
        raise
