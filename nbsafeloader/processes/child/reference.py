"""The reference interpreter: it imports what the parent has, runs nothing, and describes it."""

from __future__ import annotations

import atexit
import builtins
import contextlib
import gc
import importlib
import os
import sys
from typing import Any, NoReturn

from nbsafeloader.base.patches import Patches
from nbsafeloader.base.this_process import this_process
from nbsafeloader.objects import origins
from nbsafeloader.processes import protocol
from nbsafeloader.processes.child import runner
from nbsafeloader.processes.child.uplink import Uplink
from nbsafeloader.shipping.state.baseline import Describer

_READING_ALL = ("copy", "__iter__")


def serve(uplink: Uplink) -> NoReturn:
    _silence()  # the parent has seen what they print
    gc.disable()  # all that it makes is kept
    describer = Describer()
    while packet := uplink.next_order():
        uplink.is_between_jobs = False
        order = packet.load()
        assert isinstance(order, protocol.Describe)
        variables = _import_all(order, uplink)
        uplink.send(protocol.Importing(None))
        files = {
            name: origins.namespace_of(sys.modules.get(name)).get("__file__")
            for name in order.modules
        }
        found = {name: file for name, file in files.items() if type(file) is str}
        uplink.send(protocol.Described(describer.news(), found, variables))
        uplink.is_between_jobs = True
    atexit._run_exitfuncs()
    os._exit(0)


def _silence() -> None:
    with open(os.devnull, "wb") as nowhere:
        for number in (1, 2):
            os.dup2(nowhere.fileno(), number)


def _import_all(order: protocol.Describe, uplink: Uplink) -> dict[str, str | None]:
    """Returns the environment variables that they read, as the parent has them."""
    order.state.apply()
    sys.path[:] = order.search_path
    runner.forget_missing_folders()
    importlib.invalidate_caches()
    this_process.settings.override(order.settings)
    origins.refresh()
    if order.shell and not hasattr(builtins, "__IPYTHON__"):
        importlib.import_module("nbsafeloader.jupyter.lookalike").start(*order.shell)
    variables = set()

    def read(original: Any, environment: Any, name: str) -> Any:
        if sys._getframe(2).f_code.co_name not in _READING_ALL and type(name) is str:
            variables.add(name)
        return original(environment, name)

    with Patches() as patches:
        patches.wrap("os:_Environ.__getitem__", read)
        for name in order.modules:
            if name not in sys.modules:
                uplink.send(protocol.Importing(name))
                with contextlib.suppress(Exception, SystemExit):  # a child that needs it will say
                    importlib.import_module(name)
    origins.refresh()
    order.state.apply()  # an import may have set some
    return {name: os.environ.get(name) for name in variables}
