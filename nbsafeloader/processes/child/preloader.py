"""Get an interpreter ready while it waits for a job."""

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


def preload(order: Preload, spoiled: Callable[[], bool]) -> str | None:
    """Import libraries ahead of need. Returns the first that leaves the process `spoiled`."""
    order.state.apply()
    this_process.settings.override(order.settings)
    system.lift_handle_limit()
    sys.path[:] = order.search_path
    if this_process.interactive:
        streams.redirect(do_nothing)  # the notebook has seen what they print
    with gc_control.youngest_generation_only():
        for name in order.libraries:
            if name not in sys.modules:
                with contextlib.suppress(Exception):  # the job that needs it will report this
                    importlib.import_module(name)
                if spoiled():
                    return name
        _rehearse(order.patterns)
        if order.questions:
            with contextlib.suppress(Exception):  # a rank will meet it again, and say so
                this_process.prepared_baseline = BaselineState.paired_ahead(order.questions)
        job_exit.clear_typing_caches()
        random_seeds.record_imported_generators()
        gc.freeze()  # so a collection in a job neither looks at these nor copies their pages
    leave_working_folder()
    return None


def forget_missing_folders() -> None:
    """Imports remember which folders did not exist, and the notebook may make them later."""
    for missing in [path for path, finder in sys.path_importer_cache.items() if not finder]:
        del sys.path_importer_cache[missing]


def _rehearse(patterns: list[tuple[str, int]]) -> None:
    """Fill the caches that each worker would otherwise fill for itself."""
    origins.refresh()
    origins.user_modules()
    for pattern in patterns:
        re.compile(*pattern)
    if torch := sys.modules.get("torch"):
        torch_private.resolve_names_now()
        Pickler(ToLoaderWorker()).dumps(torch.zeros(1))
        # Seeding formats the stack, which reads its files. A seed set here would be every rank's.
        traceback.format_stack()
        for name in filter(_SEEDING_MODULES.fullmatch, list(sys.modules)):
            linecache.getlines(getattr(sys.modules[name], "__file__", None) or "")
