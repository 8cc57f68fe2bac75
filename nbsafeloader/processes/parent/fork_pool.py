"""The `fork` mode, in which a server forks an interpreter for each job.

    server ──┬─ worker, pool's worker
             ├─ rank ── its own server ── worker
             └─ holder, with one loader's bulk unpickled ── worker

The threads are as in warm_pools.py.
"""

from __future__ import annotations

import contextlib
import itertools
import weakref
from typing import Any

import psutil

from nbsafeloader.base.system import system
from nbsafeloader.base.this_process import this_process
from nbsafeloader.memory import allocation
from nbsafeloader.memory.handles import OutgoingHandles
from nbsafeloader.memory.loader_cache import Segment
from nbsafeloader.processes import protocol
from nbsafeloader.processes.channel import Channel
from nbsafeloader.processes.parent.interpreter import KILLED
from nbsafeloader.processes.parent.warm_pool import SHORT_OF_MEMORY, WarmInterpreter, WarmPool


class ForkPool(WarmPool):
    """Its idle interpreters are those of a start that is under way, and come from one server."""

    mode = "fork"

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        self.has_threads = False
        own, this_process.own_server = this_process.own_server, None
        launched = (own.channel, own) if own else self._launch("nbsafeloader-server")
        self.inherited_state = own and own.state
        self._server = self._source = _ForkServerHandle(self, *launched)
        self._server.listen()
        self._holders: weakref.WeakKeyDictionary[Segment, _DatasetForkServer] = (
            weakref.WeakKeyDictionary()
        )

    def prepare(self, count: int) -> None:
        if self._server.preload():
            self._dismiss_idle()  # each would have to import those for itself

    def compare_ahead(self) -> None:
        self._server.compare_ahead()

    def expect(self, count: int, bulk: Segment | None) -> None:
        self.prepare(count)
        source = self._server_with(bulk)
        if source.preload() or source is not self._source:
            self._dismiss_idle()
        self._source = source
        while len(self.idle) < count and source.is_open:
            self.idle.append(source.fork(WarmInterpreter))

    def take(self, count: int, bulk: Segment | None) -> WarmInterpreter | None:
        self.expect(count, bulk)
        with contextlib.suppress(IndexError):  # it stays in line, in case we are interrupted
            self.listener.wait(self.idle[0].has_answered, None)
            chosen = self.idle.popleft()
            chosen.why_new, self._server.why_new = self._server.why_new, None
            return chosen if chosen.pid and not chosen.is_gone else None
        return None

    def cancel_start(self) -> None:
        self._dismiss_idle()

    def make_room(self) -> None:
        """While a fork runs, the server's memory is that one's too. A rank's own is the rank's."""
        if self.inherited_state or any(
            s.has_a_job for s in (self._server, *self._holders.values())
        ):
            return
        with contextlib.suppress(psutil.Error):  # it has just gone
            if (size := system.private_memory(self._server.pid)) and not allocation.has_room(size):
                self.why_short = SHORT_OF_MEMORY
                self.close()

    def give_up(self) -> None:
        self.is_closed = True

    def note_stopped(self, server: _ForkServerHandle) -> None:
        if server is self._server:
            self.give_up()

    def close(self) -> None:
        super().close()
        for server in (*self._holders.values(), self._server):
            server.retire()

    def _server_with(self, bulk: Segment | None) -> _ForkServerHandle:
        """If a holder has died, each worker unpickles the bulk for itself."""
        if bulk and bulk not in self._holders and self._server.is_open:
            new = self._holders[bulk] = self._server.fork(_DatasetForkServer)
            new.libraries |= self._server.libraries
            weakref.finalize(bulk, self.listener.call_soon, new.retire).atexit = False
            new.hold(bulk)
        holder = self._holders.get(bulk) if bulk else None
        return holder if holder and holder.is_open else self._server


class _ForkServerHandle(WarmInterpreter):
    """It runs no job. It reports the pid and the exit of each fork, as their parent."""

    pool: ForkPool

    def __init__(self, pool: WarmPool, channel: Channel, popen: Any = None) -> None:
        super().__init__(pool, channel, popen)
        self.is_open = True
        self._forks: dict[int, WarmInterpreter] = {}
        self._serials = itertools.count()

    @property
    def has_a_job(self) -> bool:
        return any(not isinstance(each, _ForkServerHandle) for each in list(self._forks.values()))

    def fork(self, kind: Any) -> Any:
        ours, theirs = Channel.pair()
        new, serial = kind(self.pool, ours), next(self._serials)
        self._forks[serial] = new
        new.listen()
        try:
            is_rank = self.pool.role is protocol.Role.RANK
            self.send(
                protocol.Fork(serial, theirs, issubclass(kind, _ForkServerHandle), is_rank),
                OutgoingHandles(),
            )
        finally:
            theirs.close()
            if not self.is_open:
                self._listener.call_soon(self._stop)
        return new

    def retire(self) -> None:
        self.send(protocol.Retire())

    def hear(self, message: protocol.Message) -> None:
        match message:
            case protocol.Forked(serial, pid) if fork := self._forks.get(serial):
                fork.pid = pid
                fork.has_answered.set()
            case protocol.Exited(serial, code):
                self._drop(serial, code)
            case protocol.HasThreads():
                self.pool.has_threads = True
            case protocol.PreloadRefused():
                super().hear(message)
                self._stop()

    def exited(self, code: int) -> None:
        super().exited(code)
        self._stop()

    def lose(self, reason: str) -> None:
        for fork in list(self._forks.values()):
            self._listener.lose(fork, reason)
        super().lose(reason)
        self._stop()

    def _stop(self) -> None:
        """No more will be forked, and a fork does not outlive its server."""
        self.is_open = False
        self.pool.note_stopped(self)
        for serial, fork in list(self._forks.items()):
            if not fork.pid or self.is_gone:
                self._drop(serial, KILLED)

    def _drop(self, serial: int, code: int) -> None:
        if fork := self._forks.pop(serial, None):
            fork.exited(code)
            fork.has_answered.set()


class _DatasetForkServer(_ForkServerHandle):
    """A fork of the server that lasts as long as its bulk does, and then as its workers do."""

    def hear(self, message: protocol.Message) -> None:
        if not isinstance(message, protocol.ContainersLoaded):
            super().hear(message)
        elif bulk := self.bulk and self.bulk():
            bulk.add_unpickled_size(message.added_bytes)
