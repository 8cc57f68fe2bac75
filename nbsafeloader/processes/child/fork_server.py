"""The `fork` warm mode: a clean process with libraries loaded, which forks each child.

A rank's own fork server: a copy of the rank from before its job, with libraries still clean.

Without one, each rank would import its workers' libraries all over again at every launch.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from multiprocessing import popen_fork, resource_tracker
from typing import Any, NoReturn, cast

import psutil

from nbsafeloader.base import torch_private
from nbsafeloader.base.objects import origins, random_seeds
from nbsafeloader.base.system import system
from nbsafeloader.base.this_process import this_process
from nbsafeloader.libraries.process_state import ProcessState
from nbsafeloader.payload import large_containers
from nbsafeloader.pickling import modules
from nbsafeloader.processes import protocol
from nbsafeloader.processes.channel import Channel
from nbsafeloader.processes.child import job_exit, preloader, runner
from nbsafeloader.processes.child.uplink import Uplink


def serve(channel: Channel, parent_sentinel: int | None) -> NoReturn:
    system.die_with_parent(parent_sentinel)
    with contextlib.suppress(EOFError, OSError):  # the parent has gone
        _ForkServer(channel.closed_in_forks(), parent_sentinel).run()
    os._exit(0)


class _ForkServer:
    """It has no thread but the main one, or it could not fork."""

    def __init__(self, channel: Channel, parent_sentinel: int | None) -> None:
        self._channel, self._parent_sentinel = channel, parent_sentinel
        self._serials: dict[int, int] = {}  # by pid
        self._is_open = True
        self._held: large_containers.PayloadUnpickler | None = None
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
            case protocol.Fork() if self._is_open:
                self._fork(order)
            case protocol.LoadContainers(fd):
                before = psutil.Process().memory_info().rss
                self._held = large_containers.preload(fd)
                self._channel.send(
                    protocol.ContainersLoaded(psutil.Process().memory_info().rss - before)
                )
            case protocol.Preload() if self._is_open:
                if culprit := preloader.preload(order, _is_unfit_to_fork):
                    self._channel.send(protocol.PreloadRefused(culprit))
                    self._is_open = False
                elif system.has_threads_that_a_fork_misses():
                    self._channel.send(protocol.HasThreads())
                _prepare_to_fork()
            case protocol.Retire():
                self._is_open = False

    def _fork(self, order: protocol.Fork) -> None:
        serial = order.serial
        try:
            pid = os.fork()
        except OSError:  # no room for a process. Those that are running must carry on.
            self._channel.send(protocol.Exited(serial, 1))
            return
        if pid == 0:
            self._leave_for(order)
        self._serials[pid] = serial
        self._channel.send(protocol.Forked(serial, pid))

    def _reap(self) -> None:
        for pid in list(self._serials):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                code = os.waitstatus_to_exitcode(status)
                self._channel.send(protocol.Exited(self._serials.pop(pid), code))

    def _leave_for(self, order: protocol.Fork) -> NoReturn:
        code = 1
        try:
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            os.close(self._bell)
            os.close(self._ringer)
            resource_tracker._resource_tracker._fd = self._tracker  # type: ignore[attr-defined]
            if order.is_server:
                serve(order.channel, self._parent_sentinel)
            order.channel.closed_in_forks()
            with contextlib.suppress(OSError):  # no room for a process, so its workers start cold
                this_process.own_server = RankForkServer(serve) if order.is_rank else None
            random_seeds.reseed_imported_generators()
            system.unshare_offsets()  # of files that imports have left open
            code = _work(Uplink(order.channel, True, self._parent_sentinel), self._held)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(code)


def _work(uplink: Uplink, held: large_containers.PayloadUnpickler | None) -> int:
    atexit.register(job_exit.excuse_missing_files)  # it runs between the job's and the server's
    loaded, job = len(sys.modules), runner.await_job(uplink)
    if this_process.own_server:
        this_process.own_server.state = job.state
    code = runner.run_job(job, uplink, is_warm=True, held=held)
    if unused := this_process.own_server:
        unused.close()
    if job.role is protocol.Role.WORKER and (report := torch_private.compiler_exit_handler()):
        atexit.unregister(report)  # which would take longer than the rest of a short epoch
    job_exit.wind_up(atexit._run_exitfuncs)
    imported = origins.imported_since(loaded)
    job_exit.free_objects(set(imported).difference(modules.libraries_among(imported)), held)
    system.c_library().fflush(None)  # os._exit() would drop what C code has written
    if job.role is protocol.Role.WORKER:  # its loader need not wait while its memory is freed
        uplink.send(protocol.JobEnded(code))
    return code


def _prepare_to_fork() -> None:
    job_exit.spare_existing_objects()
    preloader.forget_missing_folders()


def _is_unfit_to_fork() -> bool:
    """A thread does not survive a fork, and neither does CUDA."""
    return threading.active_count() > 1 or system.has_opened_gpu()


class RankForkServer(popen_fork.Popen):
    """It waits until the rank's first loader takes it from `this_process.own_server`."""

    state: ProcessState  # of the rank's job, which its imports were found fit for

    def __init__(self, serve: Callable[[Channel, int], NoReturn]) -> None:
        self.channel, theirs = Channel.pair()
        parent_sentinel, self._lifeline = os.pipe()
        self.pid, self.returncode = os.fork(), None
        self.sentinel: Any = None  # the end of its channel tells
        if self.pid == 0:
            os.close(self._lifeline)
            serve(theirs, parent_sentinel)
        theirs.close()
        os.close(parent_sentinel)

    def close(self) -> None:
        os.close(self._lifeline)  # which kills it, if it is still there
        self.wait()
