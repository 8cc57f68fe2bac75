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
    describer, variables = Describer(), set[str]()
    while packet := uplink.next_order():
        uplink.is_between_jobs = False
        order = packet.load()
        assert isinstance(order, protocol.Follow)
        _import_all(order, uplink, variables)
        uplink.send(protocol.Importing(None))
        if isinstance(order, protocol.Describe):
            uplink.send(_describe(order, describer, variables))
            variables.clear()
        uplink.is_between_jobs = True
    atexit._run_exitfuncs()
    os._exit(0)


def _silence() -> None:
    with open(os.devnull, "wb") as nowhere:
        for number in (1, 2):
            os.dup2(nowhere.fileno(), number)


def _describe(
    order: protocol.Describe, describer: Describer, variables: set[str]
) -> protocol.Described:
    files = {
        name: origins.namespace_of(sys.modules.get(name)).get("__file__") for name in order.modules
    }
    found = {name: file for name, file in files.items() if type(file) is str}
    order.state.apply()  # an import may have set some
    return protocol.Described(describer.news(), found, {n: os.environ.get(n) for n in variables})


def _import_all(order: protocol.Follow, uplink: Uplink, variables: set[str]) -> None:
    """`variables` gains those of the environment that the imports read."""
    order.state.apply()
    sys.path[:] = order.search_path
    runner.forget_missing_folders()
    importlib.invalidate_caches()
    this_process.settings.override(order.settings)
    origins.refresh()
    if order.shell and not hasattr(builtins, "__IPYTHON__"):
        importlib.import_module("nbsafeloader.jupyter.lookalike").start(*order.shell)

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
