"""The reference interpreter: it describes the parent's libraries as a clean import leaves them."""

from __future__ import annotations

import atexit
import builtins
import importlib
import os
import pickle
import sys
from typing import NoReturn

from nbsafeloader.base import collector
from nbsafeloader.base.errors import describe
from nbsafeloader.base.patches import Patches
from nbsafeloader.base.system import system
from nbsafeloader.base.this_process import this_process
from nbsafeloader.objects import origins, random_generators
from nbsafeloader.processes import baseline_cache, protocol
from nbsafeloader.processes.child import preloading
from nbsafeloader.processes.child.recorder import Recorder
from nbsafeloader.processes.child.uplink import Uplink
from nbsafeloader.processes.import_environment import ImportEnvironment
from nbsafeloader.shipping.state.baseline import Describer
from nbsafeloader.shipping.state.process import leave_working_folder


def serve(uplink: Uplink) -> NoReturn:
    _silence()  # the parent has seen what they print
    random_generators.observe(Patches())
    reference = _Reference(uplink)
    while packet := uplink.next_order():
        uplink.is_between_jobs = False
        order = packet.load()
        assert isinstance(order, protocol.Follow)
        _take_on_setting(order)
        with collector.only_for_new_objects():
            if isinstance(order, protocol.Describe):
                reference.describe(order)
            else:
                reference.import_all(order)
        leave_working_folder()
        system.return_freed_memory()
        uplink.is_between_jobs = True
    atexit._run_exitfuncs()
    os._exit(0)


class _Reference:
    def __init__(self, uplink: Uplink) -> None:
        self._uplink = uplink
        self._recorder, self._has_answered = Recorder(), False
        self._describer = Describer()
        self._environments: list[ImportEnvironment] = []  # of the imports since its last answer

    def describe(self, order: protocol.Describe) -> None:
        with baseline_cache.turn_to_answer(order.question) as is_ours:
            if is_ours or self._has_answered:
                self._answer(order)
            else:
                self._uplink.send(protocol.AnsweredOnDisk())

    def _answer(self, order: protocol.Describe) -> None:
        failures, sent, self._has_answered = self.import_all(order), list[bytes](), True

        def send(part: protocol.DescribedInPart) -> None:
            sent.append(pickle.dumps(part))
            self._uplink.send_pickled(sent[-1])

        last = self._describer.news(failures, lambda part: send(protocol.DescribedInPart(part)))
        environments, self._environments = self._environments, []
        files, memory = origins.files_of(order.modules), system.private_memory(os.getpid())
        self._uplink.is_between_jobs = True  # so that being dismissed leaves it time to write
        send(protocol.Described(last, files, environments, memory))
        self._recorder.add(order.question, sent, environments, failures)

    def import_all(self, order: protocol.Follow) -> dict[str, str]:
        """Returns the errors, by module."""
        failures = {}
        if order.shell and not hasattr(builtins, "__IPYTHON__"):
            importlib.import_module("nbsafeloader.jupyter.lookalike").start(*order.shell)
        with self._recorder.importing() as reads:
            for name in order.modules:
                if name not in sys.modules:
                    self._uplink.send(protocol.Importing(name))
                    try:
                        importlib.import_module(name)
                    except (Exception, SystemExit) as error:
                        if not _is_made_at_run_time(name, error):
                            failures[name] = describe(error).partition("\n")[0]
        self._uplink.send(protocol.Importing(None))
        self._environments.append(ImportEnvironment.of(reads, order.state))
        origins.refresh()
        return failures


def _silence() -> None:
    with open(os.devnull, "wb") as nowhere:
        for number in (1, 2):
            os.dup2(nowhere.fileno(), number)


def _take_on_setting(order: protocol.Follow) -> None:
    order.state.apply()
    sys.path[:] = order.search_path
    preloading.forget_missing_folders()
    importlib.invalidate_caches()
    this_process.settings.override(order.settings)
    origins.refresh()


def _is_made_at_run_time(module: str, error: BaseException) -> bool:
    """No import finds it, so a child can only make its own."""
    return isinstance(error, ModuleNotFoundError) and origins.within(module, (str(error.name),))
