"""install() and uninstall(): hook the start of a process, and wire in the adapters."""

from __future__ import annotations

import functools
import importlib
import pkgutil
import re
from types import ModuleType
from typing import Any

from nbsafeloader import adapters
from nbsafeloader.base import torch_private
from nbsafeloader.base.backends import BACKENDS
from nbsafeloader.base.import_hooks import when_imported
from nbsafeloader.base.patches import Patches
from nbsafeloader.base.this_process import this_process
from nbsafeloader.loaders import hooks, planning
from nbsafeloader.objects import random_generators
from nbsafeloader.processes.parent import queues, start
from nbsafeloader.processes.parent.supervisor import supervisor
from nbsafeloader.processes.protocol import Role
from nbsafeloader.shipping import arguments
from nbsafeloader.shipping.advice import lost_set_up
from nbsafeloader.shipping.code import source_text
from nbsafeloader.shipping.destination import ToProcess
from nbsafeloader.shipping.resources import readers

_SEEDING = re.compile("seed|set_?state", re.IGNORECASE)
_PROCESS_CLASSES = {
    "spawn": "SpawnProcess",
    "forkserver": "ForkServerProcess",
    "fork": "ForkProcess",
}


def install() -> None:
    """From now on, processes started by spawn or forkserver see what forked ones would."""
    if this_process.installation is not None:
        return
    this_process.settings.check_variables()
    patches = this_process.installation = Patches()
    for backend in BACKENDS:
        when_imported(backend, functools.partial(_hook_start, backend, patches), patches)
    for adapter in (*_adapters(), *_files_of(readers)):
        for module, patch in getattr(adapter, "PATCHES", {}).items():
            when_imported(module, functools.partial(patch, patches), patches)
    patches.enter_context(queues.patched())
    random_generators.observe(patches, any(map(_SEEDING.search, source_text.texts())))


def uninstall() -> None:
    """Restore every patched name, and let idle warm processes go."""
    patches, this_process.installation = this_process.installation, None
    if patches is not None:
        patches.close()
        supervisor().stand_down()


def start_methods(backend: str) -> list[str]:
    """From Python 3.14 the full list also has those of other libraries, such as loky."""
    listed = importlib.import_module(backend).get_all_start_methods()
    return [method for method in listed if method in _PROCESS_CLASSES]


def start_process(backend: str, method: str, process: Any, patch_queues: bool = False) -> Any:
    """Where every start comes in. The first adapter that knows the process says how it goes."""
    torch_private.report_missing()
    lost_set_up.tell()
    with supervisor().starting:
        planners = (adapter.plan for adapter in _adapters() if hasattr(adapter, "plan"))
        plans = (planner(process, method) for planner in planners)
        plan = next(filter(None, plans), None) or _plain_plan(process, method)
        plan.patches_queues = patch_queues
        return start.start(process, backend, method, plan)


def _plain_plan(process: Any, method: str) -> start.Plan:
    roots = {name: getattr(process, f"_{name}", None) for name in ("target", "args", "kwargs")}
    given = *(roots["args"] or ()), *(roots["kwargs"] or {}).values()
    passed = frozenset() if method == "fork" else arguments.share_tensors(given)
    destination = ToProcess(passed, supervisor().supplies.stamps)
    return start.Plan(process.name, Role.PROCESS, destination, {**roots, "process": process})


def _hook_start(backend: str, patches: Patches) -> None:
    def around(method: str, _original: Any, process: Any) -> Any:
        return start_process(backend, method, process)

    for method in start_methods(backend):
        target = f"{backend}.context:{_PROCESS_CLASSES[method]}._Popen"
        patches.wrap(target, functools.partial(around, method))


@functools.cache
def _adapters() -> list[ModuleType]:
    return [hooks, planning, *_files_of(adapters)]


def _files_of(package: ModuleType) -> list[ModuleType]:
    found = pkgutil.iter_modules(package.__path__, f"{package.__name__}.")
    return [importlib.import_module(module.name) for module in found]
