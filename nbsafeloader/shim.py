"""`install()` and `uninstall()`: hook the start of every process, and apply the adapters.

Once installed, each `Process.start()` arrives at `start_process`. An adapter's monkeypatches are
made only when the user has imported its library, so installing never imports torch.
"""

from __future__ import annotations

import functools
import importlib
import pkgutil
import re
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

from nbsafeloader import adapters
from nbsafeloader.base.objects import random_seeds, source_index
from nbsafeloader.base.patches import Patches, when_imported
from nbsafeloader.base.stable_names import stable_name
from nbsafeloader.base.this_process import BACKENDS, EXECUTOR_MODULE, this_process
from nbsafeloader.processes.parent import queue_patch
from nbsafeloader.reducers import readers

if TYPE_CHECKING:
    from nbsafeloader.processes.parent.supervisor import Supervisor

_POOL_MODULES = (EXECUTOR_MODULE, *(f"{backend}.pool" for backend in BACKENDS))
# These adapters import most of the package, so each is imported only once one of its libraries
# is. That is why the keys of their PATCHES are repeated here.
LARGE_ADAPTERS = {
    "nbsafeloader.loaders.hooks": ("torch.utils.data",),
    "nbsafeloader.adapters.pool_waits": _POOL_MODULES,
    "nbsafeloader.adapters.pools": _POOL_MODULES,
    "nbsafeloader.adapters.torch_spawn": ("torch.multiprocessing",),
    "nbsafeloader.adapters.tqdm_auto": ("tqdm.asyncio",),
}
_SEEDING = re.compile("seed|set_?state", re.IGNORECASE)
_PROCESS_CLASSES = {
    "spawn": "SpawnProcess",
    "forkserver": "ForkServerProcess",
    "fork": "ForkProcess",
}


@stable_name
def install() -> None:
    """Make processes that spawn or forkserver starts from now on see what forked ones would."""
    install_lazily()
    _import_adapters()


def install_lazily() -> None:
    """As `install()`, but leave most of the package to be imported on first use.

    This is for a kernel, which may never start a process.
    """
    if this_process.installation is not None:
        return
    this_process.settings.check_variables()
    patches = this_process.installation = Patches()
    for backend in BACKENDS:
        when_imported(backend, functools.partial(_patch_process_classes, backend, patches), patches)
    for adapter in _adapter_names():
        libraries = LARGE_ADAPTERS.get(adapter) or getattr(
            importlib.import_module(adapter), "PATCHES", ()
        )
        for library in libraries:
            when_imported(
                library, functools.partial(_apply_adapter, adapter, library, patches), patches
            )
    patches.enter_context(queue_patch.patched())
    may_have_seeded = any(map(_SEEDING.search, source_index.user_texts()))  # before this call
    random_seeds.track_seeding(patches, may_have_seeded)


@stable_name
def uninstall() -> None:
    """Restore every patched name, and let idle warm processes go."""
    patches, this_process.installation = this_process.installation, None
    if patches is not None:
        patches.close()
        if supervisor := supervisor_if_loaded():
            supervisor.release_idle_resources()


def supervisor_if_loaded() -> Supervisor | None:
    """Return the Supervisor, or None if nothing has imported its module yet."""
    getter = getattr(
        sys.modules.get("nbsafeloader.processes.parent.supervisor"), "supervisor", None
    )
    return getter() if getter else None


def start_methods(backend: str) -> list[str]:
    """Return the start methods of `backend` that we hook.

    From Python 3.14, its full list also has those of other libraries, such as loky.
    """
    listed = importlib.import_module(backend).get_all_start_methods()
    return [method for method in listed if method in _PROCESS_CLASSES]


def start_process(backend: str, method: str, process: Any, patch_queues: bool = False) -> Any:
    """Start `process`, and return its Popen. Every `Process.start()` of the user's comes here.

    The first adapter that recognises the process plans its start. `patch_queues` is for the
    processes of `get_context()`, which need the patch of queues although nothing is installed.
    """
    from nbsafeloader.processes.parent import start

    planners = [adapter.plan for adapter in _import_adapters() if hasattr(adapter, "plan")]
    return start.plan_and_start(process, backend, method, planners, patch_queues)


def _patch_process_classes(backend: str, patches: Patches) -> None:
    def around(method: str, _original: Any, process: Any) -> Any:
        return start_process(backend, method, process)

    for method in start_methods(backend):
        target = f"{backend}.context:{_PROCESS_CLASSES[method]}._Popen"
        patches.wrap(target, functools.partial(around, method))


def _apply_adapter(adapter: str, library: str, patches: Patches) -> None:
    importlib.import_module(adapter).PATCHES[library](patches)


@functools.cache
def _import_adapters() -> list[ModuleType]:
    return [*map(importlib.import_module, ["nbsafeloader.loaders.worker_start", *_adapter_names()])]


def _adapter_names() -> list[str]:
    """List the modules that may define `PATCHES` or `plan`: see `adapters/__init__.py`."""
    folders = (
        pkgutil.iter_modules(each.__path__, f"{each.__name__}.") for each in (adapters, readers)
    )
    return ["nbsafeloader.loaders.hooks", *(module.name for found in folders for module in found)]
