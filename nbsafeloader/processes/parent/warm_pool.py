"""Interpreters that are launched ahead of need. fork_pool.py has the other way to be ready.

A pool is prepared and taken from under `Supervisor.starting` and with interrupts deferred.
The listener brings interpreters back. They meet only in `idle`, whose operations are atomic.
"""

from __future__ import annotations

import collections
import contextlib
import re
import sys
import threading
import time
import warnings
import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from nbsafeloader.base.objects import origins
from nbsafeloader.base.this_process import this_process
from nbsafeloader.libraries.library_modules import first_stale_file
from nbsafeloader.libraries.process_state import (
    ProcessState,
    first_changed_variable,
    without_library_variables,
)
from nbsafeloader.memory import allocation
from nbsafeloader.memory.handles import OutgoingHandles
from nbsafeloader.memory.loader_cache import Segment
from nbsafeloader.processes import protocol
from nbsafeloader.processes.baseline_cache import BaselineQuery
from nbsafeloader.processes.channel import Channel
from nbsafeloader.processes.parent import interpreter
from nbsafeloader.processes.parent.cell_output import CellOutput
from nbsafeloader.processes.parent.interpreter import Interpreter
from nbsafeloader.processes.parent.listener import Listener

_USUAL_IDLE_BYTES = 250_000_000
_MOST_SET_UPS = 3  # a training, a validation and a test loader
SHORT_OF_MEMORY = "there is too little free memory to keep idle workers"
_OTHER_SET_UP = "the earlier workers ran another worker_init_fn"
_ENDED_BADLY = "an earlier worker failed or was interrupted"
_ALL_BUSY = "more workers are running than before. If an old iterator is among them, delete it"


@dataclass
class PreloadList:
    """What children have needed so far. It outlasts any one pool."""

    wanted: dict[str, None] = field(default_factory=dict)
    unfit: set[str] = field(default_factory=set)  # to be imported ahead
    questions: list[BaselineQuery] = field(default_factory=list)  # that the last rank asked


def _may_be_imported_ahead(module: str) -> bool:
    """What the notebook has not imported, each fork would import anew, and seed anew."""
    package = module.partition(".")[0]
    return (package if package in sys.stdlib_module_names else module) in sys.modules


class WarmInterpreter(Interpreter):
    """A worker's job ends with a message, which comes before any exit."""

    def __init__(self, pool: WarmPool, channel: Channel, popen: Any = None) -> None:
        super().__init__(pool.listener, pool.output, channel, popen)
        self.pool = pool
        self.libraries: set[str] = set()
        self.questions: list[BaselineQuery] = []  # that it has been told to compare with
        self.why_new = pool.why_short
        self.is_reused = False
        self.set_up: Hashable = None  # that has run in it
        self.environment: dict[str, str] = {}  # of its last job, as the user set it
        self.ended = protocol.JobEnded(0)  # its last job
        self.bulk: weakref.ref[Segment] | None = None  # that it has been told to hold
        self.has_answered = threading.Event()  # for a fork: its pid is known, or never will be

    def hear(self, message: protocol.Message) -> None:
        match message:
            case protocol.LibrariesImported(libraries):
                self.libraries.update(libraries)
                self.pool.note_imports(message)
            case protocol.BaselineUsed(questions) if self.pool.role is protocol.Role.RANK:
                self.pool.libraries.questions = questions
            case protocol.PreloadRefused(library):
                self.pool.libraries.unfit.add(library.partition(".")[0])
                self.pool.give_up()
            case protocol.SetUpEnded(has_failed=True) if self.child and self.child.start_anew:
                failed, start_anew, self.child = self.child, self.child.start_anew, None
                failed.leave_interpreter()
                if message.lacks_plugins:
                    this_process.workers_need_all_plugins = True
                else:
                    self.pool.note_single_use(self.set_up)
                failed.start_anew = None
                start_anew(message)
            case protocol.JobEnded(code) if child := self.child:
                child.leave_interpreter()
                self.child = self.why_new = self.bulk = None
                try:
                    self.pool.take_back(self, message, is_sound=not child.signalled)
                finally:
                    child.end(code)
            case _:
                super().hear(message)

    def exited(self, code: int) -> None:
        if self.child and self.child.role is protocol.Role.WORKER:
            self.pool.why_short = _ENDED_BADLY
        super().exited(code)

    def why_stale(self, environment: dict[str, str]) -> str | None:
        """A fork would import anew what the notebook has not, and that may read any variable."""
        variable = first_changed_variable(self.environment, environment)
        if variable and self.ended.own_packages:
            package = min(self.ended.own_packages)
            return (
                f"the environment variable {variable} has changed, and only workers import "
                f"{package}"
            )
        file = first_stale_file(self.ended.files)
        return file and f"{file} has changed on disk"

    def hold(self, bulk: Segment | None) -> None:
        if self.bulk != (wanted := weakref.ref(bulk) if bulk else None):
            self.bulk, envelope = wanted, OutgoingHandles()
            self.send(
                protocol.LoadContainers(bulk and envelope.descriptor(bulk.fileno())), envelope
            )

    def preload(self, questions: Sequence[BaselineQuery] = ()) -> bool:
        """Whether it had anything to import."""
        known = self.pool.libraries
        left_out = (*known.unfit, *origins.excluded_modules())
        new = [name for name in [*known.wanted] if name not in self.libraries]
        self.libraries.update(new)
        if (
            new := [name for name in new if not origins.is_in_packages(name, left_out)]
        ) or questions:
            parts = (part for entry in warnings.filters for part in entry)
            patterns = [(each.pattern, each.flags) for each in parts if type(each) is re.Pattern]
            state, path = self.pool.state, interpreter.search_path()
            settings = this_process.settings.overrides()
            self.send(protocol.Preload(new, state, path, patterns, settings, [*questions]))
        return bool(new)

    def compare_ahead(self) -> None:
        if self.questions != self.pool.libraries.questions:
            self.questions = self.pool.libraries.questions
            self.preload(self.questions)


class WarmPool:
    """Fresh interpreters, each of which runs one job and exits as under stock spawn."""

    mode = "fresh"

    def __init__(
        self,
        terms: protocol.ChildOptions,
        state: ProcessState,
        libraries: PreloadList,
        listener: Listener,
        output: CellOutput,
        why_new: str,
    ) -> None:
        self.why_short: str | None = why_new  # why the next interpreter will have to be launched
        self.terms, self.libraries, self.listener, self.output = terms, libraries, listener, output
        self.state = state  # as it was last found fit for. Its interpreters import under that.
        self.idle: collections.deque[WarmInterpreter] = collections.deque()
        self.last_used = time.monotonic()
        self.is_closed = False
        self.inherited_state: ProcessState | None = None  # that a rank's server imported under
        self.role = protocol.Role.WORKER  # these two are of the children that come next
        self.set_up: Hashable = None
        self.idle_bytes = _USUAL_IDLE_BYTES

    def usable(self) -> list[WarmInterpreter]:
        """The idle ones that may serve the next job, best first."""
        return list(self.idle)

    def prepare(self, count: int) -> None:
        """For a start that may come, as far as memory allows."""
        while len(self.usable()) < count and self._has_room():
            self._add()
        for waiting in list(self.idle):
            waiting.preload()

    def compare_ahead(self) -> None:
        """A rank's first loader waits a second for the comparison of its libraries."""
        for waiting in list(self.idle):
            waiting.compare_ahead()

    def expect(self, count: int, bulk: Segment | None) -> None:
        """A start has begun, though it may turn out to need another pool or `bulk`."""

    def take(self, count: int, bulk: Segment | None) -> WarmInterpreter | None:
        """For the first of `count` children that are about to start. None means: try again."""
        while len(self.usable()) < count:
            self._add()
        self.why_short = _ALL_BUSY
        self.prepare(0)
        for chosen in self.usable():
            with contextlib.suppress(ValueError):  # the listener has just dismissed it
                self.idle.remove(chosen)
                if not chosen.is_gone:
                    return chosen
        return None

    def note_imports(self, imported: protocol.LibrariesImported) -> None:
        shared = filter(_may_be_imported_ahead, imported.libraries)
        self.libraries.wanted.update(dict.fromkeys(shared))

    def take_back(self, used: WarmInterpreter, ended: protocol.JobEnded, is_sound: bool) -> None:
        self.last_used = time.monotonic()
        used.dismiss()

    def note_single_use(self, set_up: Hashable) -> None:
        """This set-up has failed in an interpreter that had run a job."""

    def cancel_start(self) -> None:
        """The workers that it expected will not come."""

    def make_room(self) -> None:
        """The notebook may have grown since they were kept. The last is the least likely next."""
        with contextlib.suppress(IndexError):
            while self.idle and not allocation.has_room(len(self.idle) * self.idle_bytes):
                self.idle.pop().dismiss()
                self.why_short = SHORT_OF_MEMORY

    def give_up(self) -> None:
        """One of its interpreters has imported what none may."""
        self.close()

    def close(self) -> None:
        self.is_closed = True
        self.listener.call_soon(self._dismiss_idle)  # there, since one may be just coming back

    def _add(self) -> None:
        new = WarmInterpreter(self, *self._launch("nbsafeloader-idle"))
        new.listen()
        self.idle.append(new)

    def _dismiss_idle(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self.idle.pop().dismiss()

    def _has_room(self) -> bool:
        return allocation.has_room((len(self.idle) + 1) * self.idle_bytes)

    def _launch(self, name: str) -> tuple[Channel, Any]:
        return interpreter.launch_interpreter(
            "multiprocessing", "spawn", name, self.terms, self.mode
        )


class ReusePool(WarmPool):
    """For workers under `reuse`. Each interpreter comes back after its job."""

    mode = "reuse"

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        self._recent: list[Hashable] = []  # set-ups, the latest first
        self._single_use: set[Hashable] = set()

    def usable(self) -> list[WarmInterpreter]:
        fit = (each for each in list(self.idle) if each.set_up in (self.set_up, None))
        return sorted(fit, key=lambda each: each.set_up is None)

    def expect(self, count: int, bulk: Segment | None) -> None:
        next_ones = self.usable()[:count]
        for waiting in list(self.idle):
            waiting.hold(bulk if waiting in next_ones else None)

    def take(self, count: int, bulk: Segment | None) -> WarmInterpreter | None:
        self._recent = [*dict.fromkeys([self.set_up, *self._recent])][:_MOST_SET_UPS]
        if len(self.usable()) < min(count, len(self.idle)):
            self.why_short = _OTHER_SET_UP
        self._dismiss(
            [each for each in list(self.idle) if each.set_up not in (None, *self._recent)]
        )
        environment = without_library_variables(self.state.environment)
        while (fit := self.usable()) and (why := fit[0].why_stale(environment)):
            self.why_short = why
            self._dismiss([each for each in fit if each.ended == fit[0].ended])
        if chosen := super().take(count, bulk):
            chosen.set_up, chosen.environment = self.set_up, environment
            chosen.hold(bulk)
        self.expect(count - 1, bulk)
        return chosen

    def note_single_use(self, set_up: Hashable) -> None:
        self._single_use.add(set_up)

    def _dismiss(self, unwanted: list[WarmInterpreter]) -> None:
        for each in unwanted:
            with contextlib.suppress(ValueError):  # the listener has just dismissed it
                self.idle.remove(each)
                each.dismiss()

    def cancel_start(self) -> None:
        self.expect(0, None)

    def take_back(self, used: WarmInterpreter, ended: protocol.JobEnded, is_sound: bool) -> None:
        self.last_used, used.is_reused = time.monotonic(), True
        self.idle_bytes = ended.idle_bytes or self.idle_bytes
        used.ended = ended
        if used.set_up in self._single_use:
            self.why_short = (
                "worker_init_fn or an on_child_start function cannot run twice in one process"
            )
            used.dismiss()
        elif is_sound and ended.idle_bytes and not self.is_closed and self._has_room():
            self.idle.appendleft(used)
        else:
            self.why_short = ended.why_retired or (SHORT_OF_MEMORY if is_sound else _ENDED_BADLY)
            used.dismiss()
