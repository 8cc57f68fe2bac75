"""Let notebook code work in spawned DataLoader workers and ranks: `%load_ext nbsafeloader`.

This file has the public names. To read the code, start with shim.py, which hooks
`Process.start()`. docs/how-it-works.md explains the idea; docs/internals.md has a reading order.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from nbsafeloader.base.stable_names import add_removed_modules

if TYPE_CHECKING:
    from nbsafeloader.base.errors import NotShippableError, WorkerError
    from nbsafeloader.contexts import get_context
    from nbsafeloader.diagnosis.check import check
    from nbsafeloader.diagnosis.compare import compare
    from nbsafeloader.distributed.launch import launch
    from nbsafeloader.jupyter.extension import load_ipython_extension, unload_ipython_extension
    from nbsafeloader.jupyter.panel import dashboard
    from nbsafeloader.payload.start_hooks import on_child_start
    from nbsafeloader.pickling.reducer_registry import register
    from nbsafeloader.processes.parent.supervisor import workers
    from nbsafeloader.reducers.per_worker import per_worker
    from nbsafeloader.shim import install, uninstall

__all__ = [
    "NotShippableError",
    "WorkerError",
    "check",
    "compare",
    "dashboard",
    "get_context",
    "install",
    "launch",
    "load_ipython_extension",
    "on_child_start",
    "per_worker",
    "register",
    "uninstall",
    "unload_ipython_extension",
    "workers",
]

# The public names, and those that only stored pickles use (see base/stable_names.py). Each module
# is imported on first use, so that a child process never pays for IPython.
_DEFINED_IN = {
    "base.errors": ("NotShippableError", "WorkerError", "SendProblem"),
    "contexts": ("get_context",),
    "diagnosis.check": ("check",),
    "diagnosis.compare": ("compare",),
    "diagnosis.reports": (
        "Report",
        "Problem",
        "PartSize",
        "Comparison",
        "Difference",
        "LibraryChanges",
        "ReportedChange",
    ),
    "distributed.launch": ("launch",),
    "jupyter.extension": ("load_ipython_extension", "unload_ipython_extension"),
    "jupyter.panel": ("dashboard",),
    "payload.start_hooks": ("on_child_start",),
    "pickling.reducer_registry": ("register",),
    "processes.parent.supervisor": ("workers",),
    "reducers.per_worker": ("per_worker", "_record_assignments"),
    "shim": ("install", "uninstall"),
    "status.advice": ("LoaderRecord",),
    "status.records": ("Worker", "Timing", "HotLine", "Latecomer", "Second", "StatusSnapshot"),
}

add_removed_modules()


def __getattr__(name: str) -> Any:
    for module, names in _DEFINED_IN.items():
        if name in names:
            try:
                return getattr(importlib.import_module(f"{__name__}.{module}"), name)
            except AttributeError as error:  # for which IPython would say that this is no extension
                raise ImportError(f"{__name__}.{module} cannot be imported: {error}") from error
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
