"""The parent's side of `warm="fork"`, in which a fork server forks an interpreter for each job.

    fork server ──┬─ DataLoader worker, or a pool's worker
                  ├─ rank ── the rank's own fork server ── worker
                  └─ dataset fork server, with one loader's large containers unpickled ── worker

The server's side is `child.fork_server`. The rules for threads are those of `WarmPool`.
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
    """A fork server, and a dataset fork server for each loader that has large containers.

    `idle` holds only the forks made for a start that is under way, which all come from one server.
    A rank's pool takes over the server that the rank forked before its job.
    """

    mode = "fork"

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        self.has_threads = False
        inherited, this_process.rank_fork_server = this_process.rank_fork_server, None
        launched = (
            (inherited.channel, inherited) if inherited else self._launch("nbsafeloader-server")
        )
        self.inherited_state = inherited and inherited.state
        self._server = self._idle_source = _ForkServerHandle(self, *launched)
        self._server.listen()
        self._dataset_servers: weakref.WeakKeyDictionary[Segment, _DatasetForkServer] = (
            weakref.WeakKeyDictionary()
        )

    def prepare(self, count: int) -> None:
        if self._server.preload():
            self._dismiss(self.idle)  # each would have to import the new libraries for itself

    def compare_ahead(self) -> None:
        self._server.compare_ahead()

    def expect(self, count: int, containers: Segment | None) -> None:
        self.prepare(count)
        source = self._server_for(containers)
        if source.preload() or source is not self._idle_source:
            self._dismiss(self.idle)
        self._idle_source = source
        while len(self.idle) < count and source.is_open:
            self.idle.append(source.fork(WarmInterpreter))

    def take(self, count: int, containers: Segment | None) -> WarmInterpreter | None:
        self.expect(count, containers)
        with contextlib.suppress(IndexError):
            # The fork stays in `idle` during the wait, in case we are interrupted.
            self.listener.wait(self.idle[0].has_forked, None)
            chosen = self.idle.popleft()
            chosen.cold_start_reason = self._server.cold_start_reason
            self._server.cold_start_reason = None  # only the first fork waits for a new server
            return chosen if chosen.pid and not chosen.has_exited else None
        return None

    def cancel_start(self) -> None:
        self._dismiss(self.idle)

    def make_room(self) -> None:
        """Close the pool if memory is short and no fork is running.

        A running fork shares the server's memory, and a rank's own server shares the rank's, so
        closing those would free little.
        """
        servers = self._server, *self._dataset_servers.values()
        if self.inherited_state or any(server.has_a_job for server in servers):
            return
        with contextlib.suppress(psutil.Error):  # the server has just exited
            if (size := system.private_memory(self._server.pid)) and not allocation.has_room(size):
                self.next_cold_reason = SHORT_OF_MEMORY
                self.close()

    def stop_serving(self) -> None:
        self.is_closed = True

    def close(self) -> None:
        super().close()
        for server in (*self._dataset_servers.values(), self._server):
            server.retire()

    def _server_for(self, containers: Segment | None) -> _ForkServerHandle:
        """Return the server to fork workers from, first forking a dataset fork server if need be.

        If that has died, the main server serves, and each worker unpickles the containers for
        itself.
        """
        if containers and containers not in self._dataset_servers and self._server.is_open:
            new = self._dataset_servers[containers] = self._server.fork(_DatasetForkServer)
            new.libraries |= self._server.libraries
            weakref.finalize(containers, self.listener.call_soon, new.retire).atexit = False
            new.load_containers(containers)
        server = self._dataset_servers.get(containers) if containers else None
        return server if server and server.is_open else self._server


class _ForkServerHandle(WarmInterpreter):
    """The parent's handle on a fork server, which runs no job itself.

    The server is the OS parent of its forks, so it reports the pid and the exit code of each.
    """

    pool: ForkPool

    def __init__(self, pool: WarmPool, channel: Channel, popen: Any = None) -> None:
        super().__init__(pool, channel, popen)
        self.is_open = True
        self._forks: dict[int, WarmInterpreter] = {}
        self._serials = itertools.count()

    @property
    def has_a_job(self) -> bool:
        """Whether a fork that is not itself a server is alive."""
        return any(not isinstance(each, _ForkServerHandle) for each in list(self._forks.values()))

    def fork(self, kind: Any) -> Any:
        """Ask for a fork, and return its handle, of the class `kind`. The pid comes later."""
        ours, theirs = Channel.pair()
        new, serial = kind(self.pool, ours), next(self._serials)
        self._forks[serial] = new
        new.listen()
        is_server, is_rank = kind is _DatasetForkServer, self.pool.role is protocol.Role.RANK
        try:
            self.send(protocol.Fork(serial, theirs, is_server, is_rank), OutgoingHandles())
        finally:
            theirs.close()
            if not self.is_open:
                self._listener.call_soon(self._stop)
        return new

    def retire(self) -> None:
        self.send(protocol.Retire())

    def on_message(self, message: protocol.Message) -> None:
        match message:
            case protocol.Forked(serial, pid) if fork := self._forks.get(serial):
                fork.pid = pid
                fork.has_forked.set()
            case protocol.Exited(serial, code):
                self._end_fork(serial, code)
            case protocol.HasThreads():
                self.pool.has_threads = True
            case protocol.PreloadRefused():
                super().on_message(message)
                self._stop()

    def on_exit(self, code: int) -> None:
        super().on_exit(code)
        self._stop()

    def abort(self, reason: str) -> None:
        for fork in list(self._forks.values()):
            self._listener.abort(fork, reason)
        super().abort(reason)
        self._stop()

    def _stop(self) -> None:
        """Fork no more, and end the forks that were never made.

        If the server has exited, end them all, since a fork does not outlive its server.
        """
        self.is_open = False
        if not isinstance(self, _DatasetForkServer):  # the pool can do without one of those
            self.pool.stop_serving()
        for serial, fork in list(self._forks.items()):
            if not fork.pid or self.has_exited:
                self._end_fork(serial, KILLED)

    def _end_fork(self, serial: int, code: int) -> None:
        if fork := self._forks.pop(serial, None):
            fork.on_exit(code)
            fork.has_forked.set()


class _DatasetForkServer(_ForkServerHandle):
    """A fork of the server that unpickles one loader's large containers, and forks its workers.

    It retires when the loader cache drops those containers, and exits after its last worker.
    """

    def on_message(self, message: protocol.Message) -> None:
        if not isinstance(message, protocol.ContainersLoaded):
            super().on_message(message)
        elif containers := self.containers and self.containers():
            containers.add_unpickled_size(message.added_bytes)
