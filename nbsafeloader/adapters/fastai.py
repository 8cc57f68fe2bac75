"""Let fastai's loaders keep their workers and the user's start method.

fastai sets `num_workers` to 0 in Windows notebooks and on macOS, where it also forces fork.
"""

from __future__ import annotations

import multiprocessing
import sys
from typing import Any

from nbsafeloader.base.patches import Patches, when_imported

_WORKERS_POSITION = 2  # of `num_workers` among the arguments of fastai's DataLoader


def _keep_workers(patches: Patches) -> None:
    patches.wrap("fastai.data.load:DataLoader.__init__", _create_loader)


def _keep_start_method(patches: Patches) -> None:
    """Restore the start method after the import of `fastai.torch_basics`, which may change it."""
    if "fastai.torch_basics" not in sys.modules:
        chosen = multiprocessing.get_start_method(allow_none=True)
        when_imported(
            "fastai.torch_basics",
            lambda: multiprocessing.set_start_method(chosen, force=True),
            patches,
        )


PATCHES = {"fastai": _keep_start_method, "fastai.data.load": _keep_workers}


def _create_loader(original: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
    original(loader, *args, **kwargs)
    given = args[_WORKERS_POSITION] if len(args) > _WORKERS_POSITION else kwargs.get("num_workers")
    if given:
        loader.fake_l.num_workers = given
