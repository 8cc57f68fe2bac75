"""Install the shim in joblib's workers, so that a DataLoader works inside a joblib task.

Their default start method is loky's, which cannot start a plain Process, so they get the parent's.
"""

from __future__ import annotations

import functools
import importlib
import multiprocessing
import pickle
from typing import Any

from nbsafeloader.base.patches import Patches, when_imported
from nbsafeloader.base.pickle_steps import CallOnLoad
from nbsafeloader.base.this_process import default_start_method, this_process

_MODULE = "joblib.externals.loky.backend.spawn"


def _patch(patches: Patches) -> None:
    patches.wrap(f"{_MODULE}:get_preparation_data", _add_install_step)


PATCHES = {_MODULE: _patch}


def _add_install_step(original: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """Add an entry to the data that prepares a loky worker, which ignores it but unpickles it.

    The worker's `sys.path` is not set by then, so the entry sets it before it imports this package.
    """
    data: dict[str, Any] = original(*args, **kwargs)
    state = default_start_method(), this_process.interactive, this_process.settings.overrides()
    source = "import pickle, sys; sys.path[:] = path; pickle.loads(step)"
    names = {
        "path": data["sys_path"],
        "step": pickle.dumps(CallOnLoad(_install_once_torch_is_imported, *state)),
    }
    return {**data, "nbsafeloader": CallOnLoad(exec, source, names)}


def _install_once_torch_is_imported(*state: Any) -> None:
    """Wait for torch, in the worker, so that a task with no DataLoader pays for nothing more."""
    when_imported("torch.utils.data", functools.partial(_install, *state), Patches())


def _install(method: str, interactive: bool, settings: dict[str, Any]) -> None:
    multiprocessing.set_start_method(method, force=True)
    this_process.has_notebook_ancestor = interactive
    this_process.settings.override(settings)
    importlib.import_module("nbsafeloader").install()
