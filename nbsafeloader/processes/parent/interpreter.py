"""The parent's handle on one child process, and the launch of a new one."""

from __future__ import annotations

import contextlib
import importlib
import os
import secrets
import sys
from collections.abc import Iterator
from typing import Any

from nbsafeloader.base import main_script
from nbsafeloader.base.concurrency import HiddenThread
from nbsafeloader.base.errors import is_new_notice
from nbsafeloader.base.objects import origins
from nbsafeloader.base.patches import Patches
from nbsafeloader.base.system import system
from nbsafeloader.base.this_process import this_process
from nbsafeloader.libraries.process_state import working_folder
from nbsafeloader.memory.handles import OutgoingHandles
from nbsafeloader.processes import protocol
from nbsafeloader.processes.channel import Channel
from nbsafeloader.processes.child import entry_point
from nbsafeloader.processes.parent.child_handle import Child, send_signal
from nbsafeloader.processes.parent.listener import Listener
from nbsafeloader.processes.protocol import ChildOptions

KILLED = -9


class Interpreter:
    """One process and its channel, until that process has exited. It runs one job at a time.

    The thread that starts a job calls `assign`, `listen` and `send`, and any thread may call
    `dismiss`. All the rest runs on the listener thread.
    """

    def __init__(self, listener: Listener, channel: Channel, popen: Any = None) -> None:
        """`popen` is multiprocessing's, or None if a fork server is the process's OS parent."""
        self.pid = channel.peer_pid = popen.pid if popen else 0
        self.child: Child | None = None
        self.exit_code: int | None = None
        self.cold_start_reason: str | None = "NBSafeLoader.warm is 'off'"  # None if it was warm
        self._listener, self._channel, self._popen = listener, channel, popen

    @property
    def has_exited(self) -> bool:
        return self.exit_code is not None

    def listen(self) -> None:
        sentinels = [self._popen.sentinel] if self._popen and self._popen.sentinel else []
        self._listener.watch(self, self._channel.pipe, *sentinels)

    def assign(self, child: Child) -> None:
        """Make `child` this interpreter's job. The Job message is sent separately."""
        child.enter_interpreter(self.pid, self._popen)
        child.entry.cold_start_reason = None if child.method == "fork" else self.cold_start_reason
        self.child = child
        if (code := self.exit_code) is not None:  # it died as it was being chosen
            self._listener.call_soon(lambda: self._end_job(code))

    def send(self, message: protocol.Message, outgoing: OutgoingHandles | None = None) -> None:
        with self._sending():
            self._channel.send(message, outgoing)

    def send_pickled(self, message: bytes, handles: list[int]) -> None:
        with self._sending():
            self._channel.send_pickled(message, handles)

    @contextlib.contextmanager
    def _sending(self) -> Iterator[None]:
        try:
            with contextlib.suppress(ConnectionError):  # its exit will say how it died
                yield
        finally:
            if self._channel.is_broken:
                self.dismiss()

    def dismiss(self) -> None:
        """Close the channel, at which an idle interpreter exits."""
        self._listener.call_soon(self._hang_up)

    def read(self, source: Any) -> None:
        """Handle a ready `source`, which is the channel or the process's sentinel."""
        if source is not self._channel.pipe:
            self._listener.unwatch(source)
            self._reap()
            return
        try:
            packet = self._channel.receive()
        except (EOFError, OSError):
            self._hang_up()
        else:
            self.on_message(packet.load())

    def on_message(self, message: protocol.Message) -> None:
        child, output = self.child, self._listener.output
        starter = child.starter if child else None
        match message:
            case protocol.Output():
                output.show(self.pid, message, starter)
            case protocol.Display() | protocol.BarUpdate():
                output.display(message, starter)
            case protocol.Notice(text) if is_new_notice(text):
                output.notify(text, starter)
            case protocol.Question() if child:
                HiddenThread(lambda: self.send(protocol.Answer(child.answer(message))))
            case _ if child:
                child.on_message(message)

    def on_exit(self, code: int) -> None:
        """Read the process's last messages, and end its job with `code`."""
        if self.has_exited:
            return
        with contextlib.suppress(OSError):
            while not self._channel.pipe.closed and self._channel.pipe.poll():
                self.read(self._channel.pipe)
        self.exit_code = code
        self._hang_up()
        if self._popen:
            self._listener.unwatch(self._popen.sentinel)
            self._popen.close()
        self._end_job(code)
        self._listener.watchers.discard(self)

    def abort(self, reason: str) -> None:
        """Kill the process and end its job, since the listener can no longer read its channel."""
        was_running, self.exit_code = self.pid and not self.has_exited, KILLED
        try:
            if self.child:
                self.child.record_abort(reason)
            if was_running:
                send_signal(self.pid, self._popen, "kill")
            with contextlib.suppress(OSError):  # a closed descriptor may be the very cause
                self._channel.hang_up()
            if was_running and self._popen:
                self._popen.wait()
        finally:
            self._end_job(KILLED)

    def _hang_up(self) -> None:
        if not self._channel.pipe.closed:
            self._listener.unwatch(self._channel.pipe)
            self._channel.hang_up()
            if self._popen:
                self._listener.call_soon(self._reap)

    def _reap(self, delay: float = 0.001) -> None:
        """Poll until the process has exited, ever more slowly.

        Neither a closed channel nor a ready sentinel is proof: the exit may be a moment away, or
        the child may have made itself a daemon.
        """
        if self.has_exited:
            return
        if (code := self._popen.poll()) is not None:
            self.on_exit(code)
        else:
            self._listener.call_soon(lambda: self._reap(min(delay * 1.3, 1)), delay)

    def _end_job(self, code: int) -> None:
        child, self.child = self.child, None
        if child:
            child.end(code)


def launch_interpreter(
    backend: str, method: str, name: str, options: ChildOptions, mode: str
) -> tuple[Channel, Any]:
    """Start an interpreter through multiprocessing's Popen. Returns our channel and that Popen.

    The caller holds `Supervisor.start_lock`. See `SpawnEntryPoint` for the values of `mode`.
    """
    module = system.spawn_module if method == "spawn" else f"popen_{method}"
    popen_class = importlib.import_module(f"{backend}.{module}").Popen
    ours, theirs = Channel.pair()
    with contextlib.closing(theirs), Patches() as patches:
        unpatched = origins.find_loaded("pydevd", "skip_subprocess_arg_patch")
        if unpatched and (options.interactive or mode == "reference"):  # which are never debugged
            patches.enter_context(unpatched())  # or the child and resource tracker would wait
        # The reference gets another seed, to differ from a child in all that hashes decide.
        if mode != "reference":
            patches.set_item(os.environ, "PYTHONHASHSEED", hash_seed())
        if mode != "off":  # it must survive an interrupt that comes while it is starting
            patches.enter_context(system.block_sigint())
        if mode != "off" or not main_script.ends_with_its_guard():  # the Job brings the rest
            patches.wrap(f"{backend}.spawn:get_preparation_data", _minimal_preparation_data)
        popen = popen_class(entry_point.SpawnEntryPoint(name, theirs, options, mode))
    if method == "spawn":
        system.release_sentinel(popen)
    return ours, popen


def hash_seed() -> str:
    """Return the PYTHONHASHSEED that all children share: the user's, or else a random one."""
    if not this_process.hash_seed:
        chosen = os.environ.get("PYTHONHASHSEED", "")
        this_process.hash_seed = chosen if chosen.isdigit() else str(secrets.randbits(31) + 1)
    return this_process.hash_seed


def preparation_data(backend: str, name: str) -> dict[str, Any]:
    """Return what multiprocessing would tell a child, less a `__main__` that must not run there."""
    working_folder()  # if it has gone, multiprocessing's error would not say what
    spawn = importlib.import_module(f"{backend}.spawn")
    with Patches() as patches:
        if not hasattr(sys.modules["__main__"], "__spec__"):
            patches.set(sys.modules["__main__"], "__spec__", None)
        data: dict[str, Any] = spawn.get_preparation_data(name)
    if not main_script.is_rerun_in_child():
        data = {key: value for key, value in data.items() if not key.startswith("init_main")}
    if this_process.interactive:
        # In a notebook, "" on the path means the folder of the moment, as it would after a fork.
        data["sys_path"] = list(sys.path)
    return {**data, "authkey": bytes(data["authkey"])}


def search_path() -> list[str]:
    return [os.path.abspath(entry) for entry in sys.path]


def _minimal_preparation_data(_original: Any, name: str) -> dict[str, Any]:
    """Replace `get_preparation_data` during a launch.

    The original would have the child run the `__file__` of `__main__`, and would fix the parent's
    start method for good.
    """
    return {"name": name, "sys_path": search_path()}
