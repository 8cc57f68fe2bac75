"""joblib's workers. Their default start method is loky's, which cannot start a plain Process."""

from __future__ import annotations

import functools
import importlib
import multiprocessing
import pickle
from typing import Any

from nbsafeloader.base.patches import Patches
from nbsafeloader.base.pickle_steps import CallOnLoad
from nbsafeloader.base.this_process import default_start_method, this_process

_MODULE = "joblib.externals.loky.backend.spawn"


def _patch(patches: Patches) -> None:
    patches.wrap(f"{_MODULE}:get_preparation_data", _add_our_step)


PATCHES = {_MODULE: _patch}


def _add_our_step(original: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """loky ignores the key, but unpickles its value in the worker. That has no search path yet."""
    data: dict[str, Any] = original(*args, **kwargs)
    state = default_start_method(), this_process.interactive, this_process.settings.overrides()
    source = "import pickle, sys; sys.path[:] = path; pickle.loads(step)"
    names = {"path": data["sys_path"], "step": pickle.dumps(CallOnLoad(_wait_for_torch, *state))}
    return {**data, "nbsafeloader": CallOnLoad(exec, source, names)}


def _wait_for_torch(*state: Any) -> None:
    """A job that has no loader pays for nothing more."""
    from nbsafeloader.base.patches import when_imported

    when_imported("torch.utils.data", functools.partial(_act_as_the_parent, *state), Patches())


def _act_as_the_parent(method: str, interactive: bool, settings: dict[str, Any]) -> None:
    multiprocessing.set_start_method(method, force=True)
    this_process.has_notebook_ancestor = interactive
    this_process.settings.override(settings)
    importlib.import_module("nbsafeloader").install()
