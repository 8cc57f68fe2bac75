"""The libraries that start processes: Python's own, and its fork that uses dill."""

from __future__ import annotations

import importlib

BACKENDS = ("multiprocessing", "multiprocess")
EXECUTOR = "concurrent.futures.process"


def default_start_method(backend: str = "multiprocessing") -> str:
    """Asking multiprocessing outright would fix the answer, and break set_start_method()."""
    module = importlib.import_module(backend)
    return str(module.get_start_method(allow_none=True) or module.get_all_start_methods()[0])
