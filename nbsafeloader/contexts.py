"""`get_context()`: our start of a process for one context only, with nothing installed."""

from __future__ import annotations

import functools
import importlib
import multiprocessing.context
from typing import Any

from nbsafeloader import shim
from nbsafeloader.base.stable_names import stable_name
from nbsafeloader.base.this_process import BACKENDS


@stable_name
def get_context(
    method: str = "spawn", backend: str = "multiprocessing"
) -> multiprocessing.context.SpawnContext:
    """Return a multiprocessing context whose processes see what forked ones would.

    `backend="multiprocess"` builds it on the multiprocess library.
    """
    if backend not in BACKENDS:
        raise ValueError(f"backend is {backend!r}, but must be one of {BACKENDS}.")
    methods = shim.start_methods(backend)
    if method not in methods:
        raise ValueError(f"method is {method!r}, but must be one of {tuple(methods)} here.")
    return _make_context(method, backend)  # type: ignore[no-any-return]


@functools.cache
def _make_context(method: str, backend: str) -> Any:
    stock = importlib.import_module(backend).get_context(method)

    def start(process: Any) -> Any:
        return shim.start_process(backend, method, process, patch_queues=True)

    def get_own_context(context: Any, wanted: str | None = None) -> Any:
        return context if wanted is None else get_context(wanted, backend)

    name = f"_Process_{backend}_{method}"
    process = type(name, (stock.Process,), {"_Popen": staticmethod(start), "__module__": __name__})
    # DataLoader accepts only multiprocessing's BaseContext.
    extra = () if backend == "multiprocessing" else (multiprocessing.context.BaseContext,)
    members = {
        "Process": process,
        "get_context": get_own_context,
        "__reduce__": lambda _: (get_context, (method, backend)),
    }
    return type("Context", (type(stock), *extra), members)()


def __getattr__(name: str) -> Any:
    """Return a generated Process class by its name, which is how a child unpickles it."""
    if name.startswith("_Process_"):
        *_, backend, method = name.split("_")
        return get_context(method, backend).Process
    raise AttributeError(name)
