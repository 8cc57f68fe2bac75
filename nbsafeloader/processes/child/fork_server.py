"""The fork server: a clean process that has imported libraries, and forks each child.

The parent's side is `parent.fork_pool`. This module can be imported only on POSIX.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import signal
import sys
import threading
import traceback
from multiprocessing import popen_fork, resource_tracker
from typing import Any, NoReturn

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
    """Be a fork server until the parent hangs up, or has retired it and its forks have exited."""
    system.die_with_parent(parent_sentinel)
    with contextlib.suppress(EOFError, OSError):  # the parent has gone
        _ForkServer(channel.closed_in_forks(), parent_sentinel).run()
    os._exit(0)


class _ForkServer:
    """The server's loop. It must have no thread but the main one, or it could not fork safely."""

    def __init__(self, channel: Channel, parent_sentinel: int | None) -> None:
        self._channel, self._parent_sentinel = channel, parent_sentinel
        self._serials: dict[int, int] = {}  # by pid
        self._is_open = True
        self._containers: large_containers.PayloadUnpickler | None = None
        self._wake_reader, self._wake_writer = os.pipe()  # SIGCHLD writes to it
        os.set_blocking(self._wake_writer, False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self._wake_writer, warn_on_full_buffer=False)

    def run(self) -> None:
        _prepare_to_fork()
        while self._is_open or self._serials:
            ready = system.wait_for([self._channel.pipe, self._wake_reader], None)
            if self._wake_reader in ready:
                os.read(self._wake_reader, 4096)
                self._reap()
            if self._channel.pipe in ready:
                self._handle(self._channel.receive().load())

    def _handle(self, message: protocol.Message) -> None:
        match message:
            case protocol.Fork() if self._is_open:
                self._fork(message)
            case protocol.LoadContainers(fd):
                before = psutil.Process().memory_info().rss
                self._containers = large_containers.preload(fd)
                added_bytes = psutil.Process().memory_info().rss - before
                self._channel.send(protocol.ContainersLoaded(added_bytes))
            case protocol.Preload() if self._is_open:
                if library := preloader.preload(message, _is_unfit_to_fork):
                    self._channel.send(protocol.PreloadRefused(library))
                    self._is_open = False
                elif system.has_threads_that_a_fork_misses():
                    self._channel.send(protocol.HasThreads())
                _prepare_to_fork()
            case protocol.Retire():
                self._is_open = False

    def _fork(self, message: protocol.Fork) -> None:
        serial = message.serial
        try:
            pid = _fork_with_tracker()
        except OSError:  # no room for a process. The running forks must carry on.
            self._channel.send(protocol.Exited(serial, 1))
            return
        if pid == 0:
            self._become_fork(message)
        self._serials[pid] = serial
        self._channel.send(protocol.Forked(serial, pid))

    def _reap(self) -> None:
        for pid in list(self._serials):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                code = os.waitstatus_to_exitcode(status)
                self._channel.send(protocol.Exited(self._serials.pop(pid), code))

    def _become_fork(self, message: protocol.Fork) -> NoReturn:
        """In a new fork, leave the server's loop to run a job or be a dataset fork server."""
        code = 1
        try:
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            os.close(self._wake_reader)
            os.close(self._wake_writer)
            if message.is_server:
                serve(message.channel, self._parent_sentinel)
            message.channel.closed_in_forks()
            with contextlib.suppress(OSError):  # no room for a process, so its workers start cold
                this_process.rank_fork_server = RankForkServer() if message.is_rank else None
            random_seeds.reseed_imported_generators()
            system.unshare_offsets()  # of files that imports have left open
            uplink = Uplink(message.channel, True, self._parent_sentinel)
            code = _run_one_job(uplink, self._containers)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(code)


def _run_one_job(uplink: Uplink, containers: large_containers.PayloadUnpickler | None) -> int:
    """Wait for the job, run it, and do what Python's exit would. Returns the exit code."""
    atexit.register(job_exit.ignore_missing_files)  # between the job's handlers and the server's
    module_count, job = len(sys.modules), runner.await_job(uplink)
    if this_process.rank_fork_server:
        this_process.rank_fork_server.state = job.state
    code = runner.run_job(job, uplink, is_warm=True, containers=containers)
    if unused := this_process.rank_fork_server:
        unused.close()
    if job.role is protocol.Role.WORKER and (report := torch_private.compiler_exit_handler()):
        # torch.compile's exit report would take longer than the rest of a short epoch.
        atexit.unregister(report)
    job_exit.run_exit_steps(atexit._run_exitfuncs)
    imported = origins.imported_since(module_count)
    job_exit.free_objects(set(imported).difference(modules.libraries_among(imported)), containers)
    system.c_library().fflush(None)  # os._exit() would drop what C code has written
    if job.role is protocol.Role.WORKER:  # its loader need not wait while its memory is freed
        uplink.send(protocol.JobEnded(code))
    return code


def _fork_with_tracker() -> int:
    """Fork a process that keeps the notebook's resource tracker.

    Newer Pythons close its descriptor at a fork. The new process would then start a tracker of its
    own, which would unlink shared memory as that process ends.
    """
    tracker: Any = resource_tracker._resource_tracker
    descriptor, tracker._fd = tracker._fd, None
    try:
        return os.fork()
    finally:
        tracker._fd = descriptor


def _prepare_to_fork() -> None:
    job_exit.disable_existing_finalizers()
    preloader.forget_missing_folders()


def _is_unfit_to_fork() -> bool:
    """Whether this process has a thread or has opened a GPU. Neither survives a fork."""
    return threading.active_count() > 1 or system.has_opened_gpu()


class RankForkServer(popen_fork.Popen):
    """A rank's own fork server: a copy of the rank from before its job, with clean libraries.

    Without one, each rank would import its workers' libraries all over again at every launch. It
    waits in `this_process.rank_fork_server` until the rank's first loader takes it, and this object
    then serves as its Popen.
    """

    state: ProcessState  # of the rank's job, for which the server's imports were found fit

    def __init__(self) -> None:
        self.channel, theirs = Channel.pair()
        parent_sentinel, self._lifeline = os.pipe()
        self.pid, self.returncode = _fork_with_tracker(), None
        self.sentinel: Any = None  # the end of its channel shows its exit
        if self.pid == 0:
            os.close(self._lifeline)
            serve(theirs, parent_sentinel)
        theirs.close()
        os.close(parent_sentinel)

    def close(self) -> None:
        os.close(self._lifeline)
        self.kill()  # a server that has only just been forked is not watching the lifeline yet
        self.wait()
