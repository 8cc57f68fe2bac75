"""The reference interpreter: it describes the parent's libraries as a clean import leaves them.

It either repeats an earlier reference's answers from disk, or imports and records its own.
"""

from __future__ import annotations

import atexit
import builtins
import gc
import importlib
import os
import pickle
import sys
from typing import NoReturn

from nbsafeloader.base.errors import describe
from nbsafeloader.base.patches import Patches
from nbsafeloader.base.system import system
from nbsafeloader.base.this_process import this_process
from nbsafeloader.objects import origins, random_generators
from nbsafeloader.processes import protocol
from nbsafeloader.processes.child import baseline_cache, import_reads, runner
from nbsafeloader.processes.child.uplink import Uplink
from nbsafeloader.processes.import_environment import ImportEnvironment
from nbsafeloader.shipping.state.baseline import Describer
from nbsafeloader.shipping.state.process import leave_working_folder


def serve(uplink: Uplink) -> NoReturn:
    _silence()  # the parent has seen what they print
    gc.disable()  # all that it makes is kept
    random_generators.observe(Patches())
    reference = _Reference(uplink)
    while packet := uplink.next_order():
        uplink.is_between_jobs = False
        order = packet.load()
        assert isinstance(order, protocol.Follow)
        _take_on_setting(order)
        if isinstance(order, protocol.Describe):
            reference.describe(order)
        else:
            reference.follow(order)
        leave_working_folder()
        uplink.is_between_jobs = True
    atexit._run_exitfuncs()
    os._exit(0)


class _Reference:
    def __init__(self, uplink: Uplink) -> None:
        self._uplink = uplink
        self._followed: dict[str, None] = {}
        self._asked: dict[str, None] = {}
        self._replay = baseline_cache.Replay()
        self._recorder: baseline_cache.Recorder | None = None  # once it has begun to import
        self._describer = Describer()
        self._environments: list[ImportEnvironment] = []  # of the imports since its last answer

    def follow(self, order: protocol.Follow) -> None:
        self._followed.update(dict.fromkeys(order.modules))
        if self._recorder:
            self._import_all(order.modules, order)
        elif self._replay.may_answer(self._followed.keys()):
            self._uplink.send(protocol.Importing(None))
        else:
            self._import_all([*self._followed], order)

    def describe(self, order: protocol.Describe) -> None:
        self._asked.update(dict.fromkeys(order.modules))
        question = baseline_cache.Question.about(self._asked, order.shell)
        with baseline_cache.one_at_a_time(question):
            if self._recorder or not self._repeat(question):
                self._import_and_describe(order, question)

    def _import_and_describe(
        self, order: protocol.Describe, question: baseline_cache.Question
    ) -> None:
        failures, sent = self._import_all(order.modules, order), list[bytes]()

        def send(part: protocol.DescribedInPart) -> None:
            sent.append(pickle.dumps(part))
            self._uplink.send_pickled(sent[-1])

        last = self._describer.news(failures, lambda part: send(protocol.DescribedInPart(part)))
        environments, self._environments = self._environments, []
        files, memory = origins.files_of(order.modules), system.private_memory(os.getpid())
        send(protocol.Described(last, files, environments, memory))
        self._uplink.is_between_jobs = True  # so that being dismissed leaves it time to write
        assert self._recorder
        self._recorder.add(question, sent, environments, failures)

    def _repeat(self, question: baseline_cache.Question) -> bool:
        """Whether this reference lives on what is on disk. It cannot add to that by importing."""
        for part in self._replay.answer(question):
            self._uplink.send_pickled(part)
        if self._replay.has_begun and not self._replay.has_more:
            self._uplink.send(protocol.Spent())
        return self._replay.has_begun

    def _import_all(self, modules: list[str], order: protocol.Follow) -> dict[str, str]:
        """Returns the errors, by module."""
        self._recorder, failures = self._recorder or baseline_cache.Recorder(), {}
        if order.shell and not hasattr(builtins, "__IPYTHON__"):
            importlib.import_module("nbsafeloader.jupyter.lookalike").start(*order.shell)
        with import_reads.noted() as reads:
            for name in modules:
                if name not in sys.modules:
                    self._uplink.send(protocol.Importing(name))
                    try:
                        importlib.import_module(name)
                    except (Exception, SystemExit) as error:
                        if not _is_made_at_run_time(name, error):
                            failures[name] = describe(error).partition("\n")[0]
        self._uplink.send(protocol.Importing(None))
        self._environments.append(ImportEnvironment.of(reads, order.state))
        self._recorder.note_imports(reads.other_files)
        origins.refresh()
        return failures


def _silence() -> None:
    with open(os.devnull, "wb") as nowhere:
        for number in (1, 2):
            os.dup2(nowhere.fileno(), number)


def _take_on_setting(order: protocol.Follow) -> None:
    order.state.apply()
    sys.path[:] = order.search_path
    runner.forget_missing_folders()
    importlib.invalidate_caches()
    this_process.settings.override(order.settings)
    origins.refresh()


def _is_made_at_run_time(module: str, error: BaseException) -> bool:
    """No import finds it, so a child can only make its own."""
    return isinstance(error, ModuleNotFoundError) and origins.within(module, (str(error.name),))
