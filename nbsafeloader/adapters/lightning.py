"""Let Lightning and Fabric spawn their ranks from a notebook, where they would insist on fork."""

from __future__ import annotations

import functools
from typing import Any

from nbsafeloader.base.errors import NotShippableError, WorkerError, print_notice
from nbsafeloader.base.patches import Patches
from nbsafeloader.base.this_process import default_start_method

_TRAINER_CONNECTOR = "trainer.connectors.accelerator_connector:_AcceleratorConnector"
_CONNECTORS = {
    "lightning.pytorch": _TRAINER_CONNECTOR,
    "pytorch_lightning": _TRAINER_CONNECTOR,
    "lightning.fabric": "connector:_Connector",
    "lightning_fabric": "connector:_Connector",
}


def _patch(package: str, patches: Patches) -> None:
    launcher = f"{package}.strategies.launchers.multiprocessing:_MultiProcessingLauncher"
    patches.wrap(f"{launcher}.is_interactive_compatible", lambda *_: True)
    patches.wrap(f"{package}.{_CONNECTORS[package]}._choose_strategy", _follow_start_method)
    if _CONNECTORS[package] == _TRAINER_CONNECTOR:
        patches.wrap(f"{package}.utilities.combined_loader:CombinedLoader.__iter__", _show_errors)


PATCHES = {package: functools.partial(_patch, package) for package in _CONNECTORS}


def _follow_start_method(original: Any, connector: Any) -> Any:
    """Choose `ddp_spawn` over `ddp_fork`, unless the user's start method is fork.

    Only strategy="auto" comes here. An explicit `ddp_notebook` still forks.
    """
    chosen = original(connector)
    return "ddp_spawn" if chosen == "ddp_fork" and default_start_method() != "fork" else chosen


def _show_errors(original: Any, loader: Any) -> Any:
    """Print our errors, which Lightning may mask with "Please call iter(combined_loader) first"."""
    try:
        return original(loader)
    except (NotShippableError, WorkerError) as error:
        print_notice(str(error))
        raise
