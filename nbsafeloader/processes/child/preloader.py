"""Get a fork server or an idle interpreter ready while it waits for a job."""

from __future__ import annotations

import contextlib
import gc
import importlib
import linecache
import re
import sys
import traceback
from collections.abc import Callable

from nbsafeloader.base import gc_control, torch_private
from nbsafeloader.base.objects import origins, random_seeds
from nbsafeloader.base.patches import do_nothing
from nbsafeloader.base.system import system
from nbsafeloader.base.this_process import this_process
from nbsafeloader.libraries.process_state import leave_working_folder
from nbsafeloader.pickling.destination import ToLoaderWorker
from nbsafeloader.pickling.pickler import Pickler
from nbsafeloader.processes.baseline_state import BaselineState
from nbsafeloader.processes.child import job_exit, streams
from nbsafeloader.processes.protocol import Preload

_SEEDING_MODULES = re.compile(
    r"multiprocessing\.process|.*\.worker|torch\.random|torch\.(cuda|xpu|mtia)(\.random)?"
)


def preload(message: Preload, is_unfit: Callable[[], bool]) -> str | None:
    """Import libraries ahead of need.

    If `is_unfit()` becomes true, this stops and returns the library that was just imported.
    """
    message.state.apply()
    this_process.settings.override(message.settings)
    system.lift_handle_limit()
    sys.path[:] = message.search_path
    if this_process.interactive:
        streams.redirect(do_nothing)  # the notebook has shown what the imports print
    with gc_control.youngest_generation_only():
        for name in message.libraries:
            if name not in sys.modules:
                with contextlib.suppress(Exception):  # the job that needs it will report this
                    importlib.import_module(name)
                if is_unfit():
                    return name
        _warm_caches(message.patterns)
        if message.queries:
            with contextlib.suppress(Exception):  # the rank will meet it again, and report it
                this_process.prepared_baseline = BaselineState.compared_from_cache(message.queries)
        job_exit.clear_typing_caches()
        random_seeds.record_imported_generators()
        gc.freeze()  # so a collection in a job neither scans these objects nor copies their pages
    leave_working_folder()
    return None


def forget_missing_folders() -> None:
    """Have imports look again for folders on `sys.path` that the notebook may have made since."""
    for missing in [path for path, finder in sys.path_importer_cache.items() if not finder]:
        del sys.path_importer_cache[missing]


def _warm_caches(patterns: list[tuple[str, int]]) -> None:
    """Fill the caches that each worker would otherwise fill for itself."""
    origins.refresh()
    origins.user_modules()
    for pattern in patterns:
        re.compile(*pattern)
    if torch := sys.modules.get("torch"):
        torch_private.resolve_names_now()
        Pickler(ToLoaderWorker()).dumps(torch.zeros(1))
        # Seeding formats the stack, which reads source files. Read them without seeding, since a
        # seed set here would be every rank's.
        traceback.format_stack()
        for name in filter(_SEEDING_MODULES.fullmatch, list(sys.modules)):
            linecache.getlines(getattr(sys.modules[name], "__file__", None) or "")
