"""Keep interpreters ready for DataLoader workers, and let them go when they are not used."""

from __future__ import annotations

import collections
import contextlib
import itertools
import multiprocessing.util
import os
import re
import sys
import threading
import time
import warnings
import weakref
from collections.abc import Iterable, Mapping

from nbsafeloader.base import settings
from nbsafeloader.base.system import system
from nbsafeloader.base.this_process import after_fork
from nbsafeloader.memory.handles import Handles
from nbsafeloader.objects import origins
from nbsafeloader.processes.channel import Channel
from nbsafeloader.processes.parent import child, interpreter, listener
from nbsafeloader.processes.parent.interpreter import Interpreter
from nbsafeloader.processes.protocol import WORKER, Preload, Terms
from nbsafeloader.shipping.parcel import Parcel
from nbsafeloader.shipping.state.process import ProcessState

# Read once, when a process starts or a library loads, so a change needs a new process.
_READ_AT_START = tuple(
    """
    OMP_ MKL_ OPENBLAS_ BLIS_ VECLIB_ NUMEXPR_ KMP_ GOMP_ NUMBA_ OPENCV_ RAYON_ ATEN_
    CUDA_ NVIDIA_ HIP_ ROCR_ PYTORCH_ TORCH_ LD_ DYLD_ MALLOC_ PYTHON LC_ LANG TZ
    """.split()
)
_SHARE_OF_FREE_MEMORY = 0.25
_USUAL_HOST_BYTES = 250_000_000
_ATTEMPTS = 5
_libraries: dict[str, None] = {}
_unfit: set[str] = set()
_hosts: weakref.WeakSet[Interpreter] = weakref.WeakSet()
_at_exit: list[multiprocessing.util.Finalize] = []


class _Pool:
    """The hosts of the `reuse` mode, each of which comes back after its job."""

    def __init__(self, key: object, terms: Terms) -> None:
        self.key, self.terms = key, terms
        self.idle: collections.deque[Interpreter] = collections.deque()
        self.host_bytes = _USUAL_HOST_BYTES
        self.last_used = time.monotonic()
        self.closed = False

    def fill(self, count: int, needed_now: bool) -> None:
        while len(self.idle) < count and (needed_now or self._has_room()):
            self.idle.append(self._new_host())
        for waiting in list(self.idle):
            _preload(waiting)

    def take(self) -> Interpreter | None:
        with contextlib.suppress(IndexError):
            while (chosen := self.idle.popleft()).gone:
                pass
            return chosen
        return None

    def close(self) -> None:
        self.closed = True
        self._dismiss_idle()

    def _dismiss_idle(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self.idle.pop().dismiss()

    def _has_room(self) -> bool:
        return (
            len(self.idle) + 1
        ) * self.host_bytes <= _SHARE_OF_FREE_MEMORY * system.free_memory()

    def _new_host(self) -> Interpreter:
        new = interpreter.launch(
            "multiprocessing", "spawn", "nbsafeloader-idle", self.terms, "reuse"
        )
        new.on_job_end = self._job_ended
        _listen(new)
        return new

    def _job_ended(self, used: Interpreter, memory: int | None, imported: list[str]) -> None:
        self.last_used = time.monotonic()
        # What the notebook has not imported, a forked worker would import anew each time.
        _want(name for name in imported if name.partition(".")[0] in sys.modules)
        self.host_bytes = memory or self.host_bytes
        if memory is not None and not self.closed and self._has_room():
            used.libraries.update(imported)
            self.idle.appendleft(used)
        else:
            used.dismiss()


class _ForkPool(_Pool):
    """The hosts of the `fork` mode, each forked by a server for one job."""

    def __init__(self, key: object, terms: Terms) -> None:
        super().__init__(key, terms)
        self.server = interpreter.launch(
            "multiprocessing", "spawn", "nbsafeloader-server", terms, "fork"
        )
        self.server.on_message, self.server.on_gone = self._hear, self._server_gone
        _listen(self.server)
        self._forks: dict[int, tuple[Interpreter, threading.Event]] = {}
        self._serials = itertools.count()
        self.host_bytes = 10_000_000

    def fill(self, count: int, needed_now: bool) -> None:
        _preload(self.server)
        while len(self.idle) < count and needed_now and not self.closed:
            self.idle.append(self._new_host())

    def take(self) -> Interpreter | None:
        chosen = super().take()
        for fork, announced in list(self._forks.values()):
            if fork is chosen:
                try:
                    listener.wait(announced, None)
                except KeyboardInterrupt:
                    self.idle.appendleft(fork)  # or it would wait for a job for ever
                    raise
        return chosen if chosen and chosen.pid and not chosen.gone else None

    def close(self) -> None:
        super().close()
        with contextlib.suppress(OSError):
            self.server.channel.send("retire")  # it stays until its last worker has ended

    def _new_host(self) -> Interpreter:
        ours, theirs = Channel.pair()
        new, serial, envelope = Interpreter(ours), next(self._serials), Handles()
        new.on_job_end = self._job_ended
        self._forks[serial] = new, threading.Event()
        _listen(new)
        with contextlib.closing(theirs), envelope.collecting():
            try:
                self.server.channel.send("fork", serial, theirs, envelope=envelope)
            except OSError:
                self.closed = True
        if self.closed:
            listener.call_soon(self._drop_unborn)
        return new

    def _hear(self, kind: str, *details: int) -> None:
        if kind == "unfit":
            _unfit.add(str(details[0]).partition(".")[0])
            self.closed = True
            self._drop_unborn()
        elif kind == "forked":
            fork, announced = self._forks[details[0]]
            fork.pid = details[1]
            announced.set()
        elif kind == "exited":
            self._forks.pop(details[0])[0].exited(details[1])

    def _drop_unborn(self) -> None:
        for serial, (fork, announced) in list(self._forks.items()):
            if not fork.pid or self.server.gone:
                del self._forks[serial]
                fork.exited(-9)  # a worker does not outlive its server
                announced.set()

    def _server_gone(self) -> None:
        self.closed = True
        self._drop_unborn()


_pool: _Pool | None = None
_lock = threading.RLock()


def prepare(count: int, libraries: Iterable[str], terms: Terms) -> None:
    """Get ready for `count` workers, in the background."""
    with _lock:
        _want(libraries)
        if pool := _current_pool(terms, os.environ):
            pool.fill(count, needed_now=False)


def acquire(count: int, parcel: Parcel, terms: Terms) -> Interpreter | None:
    """A host for the first of `count` workers that are about to start. None means: start cold."""
    with _lock:
        _want(parcel.libraries)
        for _ in range(_ATTEMPTS):
            if (pool := _current_pool(terms, parcel.process_state.environment)) is None:
                break
            pool.fill(count, needed_now=True)
            if chosen := pool.take():
                return chosen
    return None


def close() -> None:
    global _pool
    pool, _pool = _pool, None
    if pool:
        pool.close()


def _listen(new: Interpreter) -> None:
    new.listen()
    _hosts.add(new)
    if not (_at_exit and _at_exit[0].still_active()):
        # A priority below 0 runs once the workers have been ended.
        _at_exit[:] = [multiprocessing.util.Finalize(None, _dismiss_all, exitpriority=-1)]


def _dismiss_all() -> None:
    """Python 3.12 does not exit while a child holds the resource tracker's pipe."""
    close()
    for each in list(_hosts):
        each.dismiss()
    listener.catch_up()


def _current_pool(terms: Terms, environment: Mapping[str, str]) -> _Pool | None:
    global _pool
    mode = settings.warm_mode()
    variables = {k: v for k, v in environment.items() if k.startswith(_READ_AT_START)}
    variables.pop("PYTHONHASHSEED", None)
    key = mode, variables, terms, origins.exclusions()
    if _pool and (_pool.closed or _pool.key != key):
        close()
    if _pool is None and mode != "off":
        _pool = (_ForkPool if mode == "fork" else _Pool)(key, terms)
        _watch_for_idleness(_pool)
    if _pool:
        _pool.last_used = time.monotonic()
    return _pool


def _watch_for_idleness(pool: _Pool) -> None:
    patience = settings.read("idle_seconds")

    def check() -> None:
        in_use = any(each.role == WORKER for each in list(child.running))
        unused = not in_use and time.monotonic() - pool.last_used >= patience
        if unused and _lock.acquire(blocking=False):
            pool.close()
            _lock.release()
        elif not pool.closed:
            _watch_for_idleness(pool)

    listener.call_soon(check, min(max(patience / 4, 0.1), 5))


def _want(libraries: Iterable[str]) -> None:
    _libraries.update(dict.fromkeys(libraries))


def _preload(target: Interpreter) -> None:
    left_out = (*_unfit, *origins.exclusions())
    new = [name for name in list(_libraries) if name not in target.libraries]
    target.libraries.update(new)
    if new := [name for name in new if not origins.within(name, left_out)]:
        with contextlib.suppress(OSError):  # it has died, which the listener will notice
            order = Preload(
                new, ProcessState.capture(), interpreter.search_path(), _filter_patterns()
            )
            target.channel.send("preload", order)


def _filter_patterns() -> list[tuple[str, int]]:
    parts = (part for entry in warnings.filters for part in entry)
    return [(part.pattern, part.flags) for part in parts if isinstance(part, re.Pattern)]


def _reset() -> None:
    global _pool, _lock
    _pool, _lock = None, threading.RLock()
    _hosts.clear()
    _at_exit.clear()


after_fork(_reset)
