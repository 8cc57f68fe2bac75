"""The reference interpreter: it imports what the parent has, runs nothing, and describes it."""

from __future__ import annotations

import atexit
import builtins
import gc
import importlib
import os
import sys
from typing import NoReturn

from nbsafeloader.base.errors import describe
from nbsafeloader.base.patches import Patches
from nbsafeloader.base.this_process import this_process
from nbsafeloader.objects import origins, random_generators
from nbsafeloader.processes import protocol
from nbsafeloader.processes.child import import_reads, runner
from nbsafeloader.processes.child.uplink import Uplink
from nbsafeloader.shipping.state.baseline import Describer
from nbsafeloader.shipping.state.process import leave_working_folder


def serve(uplink: Uplink) -> NoReturn:
    _silence()  # the parent has seen what they print
    gc.disable()  # all that it makes is kept
    random_generators.observe(Patches())
    describer = Describer()
    while packet := uplink.next_order():
        uplink.is_between_jobs = False
        order = packet.load()
        assert isinstance(order, protocol.Follow)
        failures = _import_all(order, uplink)
        if isinstance(order, protocol.Describe):
            uplink.send(
                protocol.Described(describer.news(failures), origins.files_of(order.modules))
            )
        leave_working_folder()
        uplink.is_between_jobs = True
    atexit._run_exitfuncs()
    os._exit(0)


def _silence() -> None:
    with open(os.devnull, "wb") as nowhere:
        for number in (1, 2):
            os.dup2(nowhere.fileno(), number)


def _import_all(order: protocol.Follow, uplink: Uplink) -> dict[str, str]:
    """Returns the errors, by module."""
    order.state.apply()
    sys.path[:] = order.search_path
    runner.forget_missing_folders()
    importlib.invalidate_caches()
    this_process.settings.override(order.settings)
    origins.refresh()
    if order.shell and not hasattr(builtins, "__IPYTHON__"):
        importlib.import_module("nbsafeloader.jupyter.lookalike").start(*order.shell)
    failures = {}
    with import_reads.noted() as reads:
        for name in order.modules:
            if name not in sys.modules:
                uplink.send(protocol.Importing(name))
                try:
                    importlib.import_module(name)
                except (Exception, SystemExit) as error:
                    if not _is_made_at_run_time(name, error):
                        failures[name] = describe(error).partition("\n")[0]
    origins.refresh()
    uplink.send(protocol.Followed(reads))
    return failures


def _is_made_at_run_time(module: str, error: BaseException) -> bool:
    """No import finds it, so a child can only make its own."""
    return isinstance(error, ModuleNotFoundError) and origins.within(module, (str(error.name),))
