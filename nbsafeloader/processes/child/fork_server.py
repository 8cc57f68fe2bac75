"""The `fork` warm mode: a clean process with libraries loaded, which forks each worker."""

from __future__ import annotations

import atexit
import contextlib
import os
import signal
import sys
import threading
import traceback
from multiprocessing import resource_tracker
from typing import NoReturn, cast

from nbsafeloader.base.system import system
from nbsafeloader.objects import origins
from nbsafeloader.processes import protocol
from nbsafeloader.processes.channel import Channel
from nbsafeloader.processes.child import ending, runner
from nbsafeloader.processes.child.uplink import Uplink
from nbsafeloader.shipping.code import modules


def serve(channel: Channel, parent_sentinel: int | None) -> NoReturn:
    system.die_with(parent_sentinel)
    with contextlib.suppress(EOFError, OSError):  # the parent has gone
        _Server(channel.kept_from_forks(), parent_sentinel).run()
    os._exit(0)


class _Server:
    """It has no thread but the main one, or it could not fork."""

    def __init__(self, channel: Channel, parent_sentinel: int | None) -> None:
        self._channel, self._parent_sentinel = channel, parent_sentinel
        self._serials: dict[int, int] = {}  # by pid
        self._is_open = True
        # Newer Pythons close it at a fork, and a worker's own tracker would unlink shared memory.
        self._tracker = os.dup(cast(int, resource_tracker.getfd()))
        self._bell, self._ringer = os.pipe()
        os.set_blocking(self._ringer, False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self._ringer, warn_on_full_buffer=False)

    def run(self) -> None:
        _prepare_to_fork()
        while self._is_open or self._serials:
            ready = system.wait_for([self._channel.pipe, self._bell], None)
            if self._bell in ready:
                os.read(self._bell, 4096)
                self._reap()
            if self._channel.pipe in ready:
                self._obey(self._channel.receive().load())

    def _obey(self, order: protocol.Message) -> None:
        match order:
            case protocol.Fork(serial, channel) if self._is_open:
                self._fork(serial, channel)
            case protocol.Preload() if self._is_open:
                if culprit := runner.preload(order, _is_unfit_to_fork):
                    self._channel.send(protocol.UnfitToFork(culprit))
                    self._is_open = False
                _prepare_to_fork()
            case protocol.Retire():
                self._is_open = False

    def _fork(self, serial: int, channel: Channel) -> None:
        try:
            pid = os.fork()
        except OSError:  # no room for a process. Those that are running must carry on.
            self._channel.send(protocol.Exited(serial, 1))
            return
        if pid == 0:
            self._work(channel)
        self._serials[pid] = serial
        self._channel.send(protocol.Forked(serial, pid))

    def _reap(self) -> None:
        for pid in list(self._serials):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                code = os.waitstatus_to_exitcode(status)
                self._channel.send(protocol.Exited(self._serials.pop(pid), code))

    def _work(self, channel: Channel) -> NoReturn:
        code = 1
        try:
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            os.close(self._bell)
            os.close(self._ringer)
            resource_tracker._resource_tracker._fd = self._tracker  # type: ignore[attr-defined]
            uplink, loaded = Uplink(channel, True, self._parent_sentinel), len(sys.modules)
            code = runner.run(uplink.only_job(), uplink, is_warm=True)
            ending.wind_up(atexit._run_exitfuncs)
            imported = origins.imported_since(loaded)
            libraries = modules.libraries_among(imported)
            ending.free_objects(set(imported).difference(libraries))
            # The parent need not wait while the system frees our memory.
            uplink.send(protocol.Ended(code, libraries))
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(code)


def _prepare_to_fork() -> None:
    ending.spare_existing_objects()
    runner.forget_missing_folders()


def _is_unfit_to_fork() -> bool:
    """A thread does not survive a fork, and neither does CUDA."""
    return threading.active_count() > 1 or system.has_opened_gpu()
