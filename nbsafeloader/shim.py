"""install() and uninstall(): hook the start of a process, and wire in the adapters."""

from __future__ import annotations

import functools
import importlib
import pkgutil
from types import ModuleType
from typing import Any

from nbsafeloader import adapters
from nbsafeloader.base import settings, torch_private
from nbsafeloader.base.backends import BACKENDS
from nbsafeloader.base.import_hooks import when_imported
from nbsafeloader.base.patches import Patches
from nbsafeloader.loaders import hooks, planning
from nbsafeloader.processes.parent import queues, start, warm
from nbsafeloader.shipping import arguments
from nbsafeloader.shipping.pickler import Options

_PROCESS_CLASSES = {
    "spawn": "SpawnProcess",
    "forkserver": "ForkServerProcess",
    "fork": "ForkProcess",
}
_installed: list[Patches] = []


def install() -> None:
    """From now on, processes started by spawn or forkserver see what forked ones would."""
    if _installed:
        return
    settings.validate()
    patches = Patches()
    _installed.append(patches)
    for backend in BACKENDS:
        when_imported(backend, functools.partial(_hook_start, backend, patches), patches)
    for adapter in _adapters():
        for module, patch in getattr(adapter, "PATCHES", {}).items():
            when_imported(module, functools.partial(patch, patches), patches)
    queues.require("install")
    patches.on_undo(lambda: queues.release("install"))
    patches.on_undo(warm.close)


def uninstall() -> None:
    """Restore every patched name, and let idle warm processes go."""
    while _installed:
        _installed.pop().undo()


def start_methods(backend: str) -> list[str]:
    """From Python 3.14 the full list also has those of other libraries, such as loky."""
    listed = importlib.import_module(backend).get_all_start_methods()
    return [method for method in listed if method in _PROCESS_CLASSES]


def start_process(backend: str, method: str, process: Any) -> Any:
    torch_private.report_missing()
    plans = (adapter.plan(process, method) for adapter in _adapters() if hasattr(adapter, "plan"))
    plan = next(filter(None, plans), None) or _plain_plan(process, method)
    return start.start(process, backend, method, plan)


def _plain_plan(process: Any, method: str) -> start.Plan:
    roots = {name: getattr(process, f"_{name}", None) for name in ("target", "args", "kwargs")}
    given = *(roots["args"] or ()), *(roots["kwargs"] or {}).values()
    passed = frozenset() if method == "fork" else arguments.share_tensors(given)
    options = Options(long_lived=True, passed_tensors=passed)
    return start.Plan(process.name, roots={**roots, "process": process}, options=options)


def _hook_start(backend: str, patches: Patches) -> None:
    def around(method: str, _original: Any, process: Any) -> Any:
        return start_process(backend, method, process)

    for method in start_methods(backend):
        target = f"{backend}.context:{_PROCESS_CLASSES[method]}._Popen"
        patches.wrap(target, functools.partial(around, method))


@functools.cache
def _adapters() -> list[ModuleType]:
    found = pkgutil.iter_modules(adapters.__path__, f"{adapters.__name__}.")
    return [hooks, planning, *(importlib.import_module(module.name) for module in found)]
