"""A parent's view of one interpreter that runs jobs: cold, forked or kept."""

from __future__ import annotations

import contextlib
import importlib
import os
import secrets
import sys
import threading
from collections.abc import Callable
from typing import Any

from nbsafeloader.base.patches import Patches
from nbsafeloader.base.system import system
from nbsafeloader.base.this_process import after_fork, session
from nbsafeloader.processes.channel import Channel
from nbsafeloader.processes.child import arrival
from nbsafeloader.processes.parent import listener, output
from nbsafeloader.processes.parent.child import Child
from nbsafeloader.processes.protocol import Terms

_launching = threading.RLock()


class Interpreter:
    def __init__(self, channel: Channel, popen: Any = None) -> None:
        """`popen` is multiprocessing's, or None if the fork server is the host's parent."""
        self.channel, self.popen = channel, popen
        self.pid = channel.peer_pid = popen.pid if popen else 0
        self.child: Child | None = None
        self.gone = False
        self.libraries: set[str] = set()
        self.on_message: Callable[..., object] | None = None
        self.on_job_end: Callable[[Interpreter, int | None, list[str]], object] | None = None
        self.on_gone: Callable[[], object] | None = None
        self._code: int | None = None

    def listen(self) -> None:
        listener.watch(self.channel.pipe, self._read)
        if self.popen:
            listener.watch(self.popen.sentinel, self._sentinel_is_ready)

    def take(self, child: Child) -> None:
        self.child = child
        if self.gone:  # it died as it was being chosen
            listener.call_soon(lambda: self._end_job(1 if self._code is None else self._code))

    def dismiss(self) -> None:
        """An idle host leaves when its channel closes."""
        listener.call_soon(self._hang_up)

    def exited(self, code: int) -> None:
        if self.gone:
            return
        with contextlib.suppress(OSError):
            while not self.channel.pipe.closed and self.channel.pipe.poll():
                self._read()
        self._code, self.gone = code, True
        self._hang_up()
        if self.popen:
            listener.unwatch(self.popen.sentinel)
            self.popen.close()
        self._end_job(code)
        if self.on_gone:
            self.on_gone()

    def _read(self) -> None:
        try:
            kind, *details = self.channel.receive()
        except (EOFError, OSError):
            self._hang_up()
            return
        if kind == "output":
            output.show(self.pid, *details)
        elif kind == "ended":
            code, memory, imported = details
            child, self.child = self.child, None
            if child:
                child.leave_host()
                if self.on_job_end:
                    self.on_job_end(self, None if child.signalled else memory, imported)
                child.end(code)
        elif self.on_message:
            self.on_message(kind, *details)
        elif self.child:
            self.child.hear(kind, *details)

    def _hang_up(self) -> None:
        if not self.channel.pipe.closed:
            listener.unwatch(self.channel.pipe)
            self.channel.close()
            if self.popen:
                listener.call_soon(self._reap)

    def _sentinel_is_ready(self) -> None:
        listener.unwatch(self.popen.sentinel)
        self._reap()

    def _reap(self, delay: float = 0.001) -> None:
        """Neither sign is proof: the exit may be a moment away, or the child a daemon."""
        if self.gone:
            return
        if (code := self.popen.poll()) is not None:
            self.exited(code)
        else:
            listener.call_soon(lambda: self._reap(min(delay * 1.3, 1)), delay)

    def _end_job(self, code: int) -> None:
        child, self.child = self.child, None
        if child:
            child.end(code)


def launch(backend: str, method: str, name: str, terms: Terms, mode: str = "off") -> Interpreter:
    """Start an interpreter with multiprocessing's own Popen."""
    module = system.spawn_module if method == "spawn" else f"popen_{method}"
    stock = importlib.import_module(f"{backend}.{module}").Popen
    deaf = contextlib.nullcontext() if mode == "off" else system.deaf_children()
    ours, theirs = Channel.pair()
    with _launching, Patches() as patches, contextlib.closing(theirs), deaf:
        patches.set_item(os.environ, "PYTHONHASHSEED", hash_seed())
        if mode != "off" or terms.interactive:  # the job brings the rest
            patches.wrap(f"{backend}.spawn:get_preparation_data", _bare_preparation)
        return Interpreter(ours, stock(arrival.Spawned(name, theirs, terms, mode)))


def hash_seed() -> str:
    if not session.hash_seed:
        chosen = os.environ.get("PYTHONHASHSEED", "")
        session.hash_seed = chosen if chosen.isdigit() else str(secrets.randbits(31) + 1)
    return session.hash_seed


def preparation(backend: str, name: str) -> dict[str, Any]:
    """What multiprocessing would tell the child, less a notebook's `__main__`."""
    spawn = importlib.import_module(f"{backend}.spawn")
    with _launching, Patches() as patches:
        if not hasattr(sys.modules["__main__"], "__spec__"):
            patches.set(sys.modules["__main__"], "__spec__", None)
        data: dict[str, Any] = spawn.get_preparation_data(name)
    if session.interactive:
        data = {key: value for key, value in data.items() if not key.startswith("init_main")}
        # In a notebook, "" on the path means the folder of the moment, as it would after a fork.
        data["sys_path"] = list(sys.path)
    return {**data, "authkey": bytes(data["authkey"])}


def search_path() -> list[str]:
    return [os.path.abspath(entry) for entry in sys.path]


def _bare_preparation(_original: Any, name: str) -> dict[str, Any]:
    """The original would run a notebook's `__file__`, and fix the start method for good."""
    return {"name": name, "sys_path": search_path()}


def _reset() -> None:
    global _launching
    _launching = threading.RLock()


after_fork(_reset)
