"""The base of the parent's pools of warm interpreters, and its handle on one such interpreter.

A warm interpreter has imported libraries before its job comes. `fork_pool` and `reuse_pool` build
on this module, and `warm_interpreters` chooses among the pools.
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
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from nbsafeloader.base.objects import origins
from nbsafeloader.base.this_process import this_process
from nbsafeloader.libraries.process_state import ProcessState
from nbsafeloader.memory import allocation
from nbsafeloader.memory.handles import OutgoingHandles
from nbsafeloader.memory.loader_cache import Segment
from nbsafeloader.processes import protocol
from nbsafeloader.processes.baseline_cache import BaselineQuery
from nbsafeloader.processes.channel import Channel
from nbsafeloader.processes.parent.interpreter import Interpreter, launch_interpreter, search_path
from nbsafeloader.processes.parent.listener import Listener

_USUAL_IDLE_BYTES = 250_000_000
SHORT_OF_MEMORY = "there is too little free memory to keep idle workers"
ENDED_BADLY = "an earlier worker failed or was interrupted"
_ALL_BUSY = "more workers are running than before. If an old iterator is among them, delete it"


@dataclass
class PreloadList:
    """What children have needed so far, for the next ones to have ready. It outlasts a pool."""

    wanted: dict[str, None] = field(default_factory=dict)  # an ordered set of modules
    refused: set[str] = field(default_factory=set)  # packages that must not be imported ahead
    queries: list[BaselineQuery] = field(default_factory=list)  # of the last rank's baseline


class WarmInterpreter(Interpreter):
    """An interpreter that belongs to a pool.

    A DataLoader worker's job ends here with a JobEnded message, which comes before any exit.
    """

    def __init__(self, pool: WarmPool, channel: Channel, popen: Any = None) -> None:
        super().__init__(pool.listener, channel, popen)
        self.pool = pool
        self.libraries: set[str] = set()  # that it has imported, or been told to
        self.queries: list[BaselineQuery] = []  # of the baseline that it has been told to prepare
        self.cold_start_reason = pool.next_cold_reason
        # The next four matter only to a ReusePool.
        self.is_reused = False
        self.init_key: Hashable = None  # of the worker_init_fn that has run in it
        self.environment: dict[str, str] = {}  # of its last job, as the user set it
        self.last_job = protocol.JobEnded(0)
        self.containers: weakref.ref[Segment] | None = None  # that it was told to unpickle
        self.has_forked = threading.Event()  # for a fork: its pid is known, or never will be

    def on_message(self, message: protocol.Message) -> None:
        match message:
            case protocol.LibrariesImported(libraries):
                self.libraries.update(libraries)
                self.pool.preloads.wanted.update(dict.fromkeys(filter(_may_preload, libraries)))
            case protocol.BaselineUsed(queries) if self.pool.role is protocol.Role.RANK:
                self.pool.preloads.queries = queries
            case protocol.PreloadRefused(library):
                self.pool.preloads.refused.add(library.partition(".")[0])
                self.pool.stop_serving()
            case protocol.SetUpEnded(has_failed=True) if self.child and self.child.retry:
                failed, retry, self.child = self.child, self.child.retry, None
                failed.leave_interpreter()
                if message.lacks_plugins:
                    this_process.workers_need_all_plugins = True
                else:
                    self.pool.single_use_keys.add(self.init_key)
                failed.retry = None
                retry(message)
            case protocol.JobEnded(code) if child := self.child:
                child.leave_interpreter()
                self.child = self.cold_start_reason = self.containers = None
                try:
                    self.pool.take_back(self, message, child.signalled)
                finally:
                    child.end(code)
            case _:
                super().on_message(message)

    def on_exit(self, code: int) -> None:
        if self.child and self.child.role is protocol.Role.WORKER:
            self.pool.next_cold_reason = ENDED_BADLY
        super().on_exit(code)

    def load_containers(self, containers: Segment | None) -> None:
        """Have the interpreter unpickle a loader's large containers, or with None drop them."""
        if self.containers != (wanted := weakref.ref(containers) if containers else None):
            self.containers, outgoing = wanted, OutgoingHandles()
            fd = containers and outgoing.descriptor(containers.fileno())
            self.send(protocol.LoadContainers(fd), outgoing)

    def preload(self, queries: Sequence[BaselineQuery] = ()) -> bool:
        """Send the libraries on the pool's list that it lacks. Returns whether there were any.

        With `queries`, the interpreter also prepares that baseline from the disk cache.
        """
        preloads = self.pool.preloads
        excluded = (*preloads.refused, *origins.excluded_modules())
        new = [name for name in [*preloads.wanted] if name not in self.libraries]
        self.libraries.update(new)
        if (new := [name for name in new if not origins.is_in_packages(name, excluded)]) or queries:
            parts = (part for entry in warnings.filters for part in entry)
            patterns = [(each.pattern, each.flags) for each in parts if type(each) is re.Pattern]
            state, path = self.pool.state, search_path()
            settings = this_process.settings.overrides()
            self.send(protocol.Preload(new, state, path, patterns, settings, [*queries]))
        return bool(new)

    def compare_ahead(self) -> None:
        if self.queries != self.pool.preloads.queries:
            self.queries = self.pool.preloads.queries
            self.preload(self.queries)


class WarmPool:
    """Interpreters launched ahead of need, each of which runs one job and exits as under spawn.

    This class itself serves ranks and multiprocessing pools when there is no fork server for them.
    ForkPool and ReusePool change where interpreters come from, and what happens after a job.

    A caller holds `Supervisor.start_lock` and defers interrupts. Without that lock, the listener
    thread brings interpreters back. The two meet only in `idle`, whose operations are atomic.
    """

    mode = "fresh"

    def __init__(
        self,
        options: protocol.ChildOptions,
        state: ProcessState,
        preloads: PreloadList,
        listener: Listener,
        cold_start_reason: str,
    ) -> None:
        self.next_cold_reason: str | None = cold_start_reason  # for the next new interpreter
        self.options, self.preloads, self.listener = options, preloads, listener
        self.state = state  # of the last start; the interpreters import under this
        self.idle: collections.deque[WarmInterpreter] = collections.deque()
        self.last_used = time.monotonic()
        self.is_closed = False
        self.inherited_state: ProcessState | None = None  # that a rank's own server imported under
        self.role = protocol.Role.WORKER  # this and `init_key` describe the next children
        self.init_key: Hashable = None
        self.single_use_keys: set[Hashable] = set()  # of functions that cannot run twice
        self.idle_bytes = _USUAL_IDLE_BYTES  # the memory of one idle interpreter

    def usable(self) -> list[WarmInterpreter]:
        """Return the idle interpreters that may run the next job, best first."""
        return list(self.idle)

    def prepare(self, count: int) -> None:
        """Get ready for `count` children that may come, as far as memory allows."""
        while len(self.usable()) < count and self._has_room():
            self._add()
        for waiting in list(self.idle):
            waiting.preload()

    def compare_ahead(self) -> None:
        """Prepare the next ranks' baseline, for which their first loader would wait a second."""
        for waiting in list(self.idle):
            waiting.compare_ahead()

    def expect(self, count: int, containers: Segment | None) -> None:
        """Called as a start begins, though it may turn out to need another pool or `containers`."""

    def take(self, count: int, containers: Segment | None) -> WarmInterpreter | None:
        """Return an interpreter for the first of `count` children. None means: try again."""
        while len(self.usable()) < count:
            self._add()
        self.next_cold_reason = _ALL_BUSY
        self.prepare(0)
        for chosen in self.usable():
            with contextlib.suppress(ValueError):  # the listener has just dismissed it
                self.idle.remove(chosen)
                if not chosen.has_exited:
                    return chosen
        return None

    def take_back(
        self, used: WarmInterpreter, ended: protocol.JobEnded, was_signalled: bool
    ) -> None:
        """Keep or dismiss an interpreter whose DataLoader worker has ended."""
        self.last_used = time.monotonic()
        used.dismiss()

    def cancel_start(self) -> None:
        """Undo `expect`, since those workers will not come."""

    def make_room(self) -> None:
        """Dismiss idle interpreters while they exceed our share of free memory.

        The notebook may have grown since they were kept. The last one is the least likely to be
        next.
        """
        with contextlib.suppress(IndexError):
            while self.idle and not allocation.has_room(len(self.idle) * self.idle_bytes):
                self.idle.pop().dismiss()
                self.next_cold_reason = SHORT_OF_MEMORY

    def stop_serving(self) -> None:
        """Hand out no more interpreters, since one has imported a library that none may."""
        self.close()

    def close(self) -> None:
        self.is_closed = True
        self.listener.call_soon(lambda: self._dismiss(self.idle))  # as one may be returning there

    def _add(self) -> None:
        new = WarmInterpreter(self, *self._launch("nbsafeloader-idle"))
        new.listen()
        self.idle.append(new)

    def _dismiss(self, unwanted: Iterable[WarmInterpreter]) -> None:
        for each in list(unwanted):
            with contextlib.suppress(ValueError):  # another thread has just taken it
                self.idle.remove(each)
                each.dismiss()

    def _has_room(self) -> bool:
        return allocation.has_room((len(self.idle) + 1) * self.idle_bytes)

    def _launch(self, name: str) -> tuple[Channel, Any]:
        return launch_interpreter("multiprocessing", "spawn", name, self.options, self.mode)


def _may_preload(module: str) -> bool:
    """Whether the parent has imported `module`, or its package if that is the standard library's.

    Under plain fork, each child would import any other module anew, and so seed it anew.
    """
    package = module.partition(".")[0]
    return (package if package in sys.stdlib_module_names else module) in sys.modules
