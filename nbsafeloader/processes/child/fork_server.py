"""The `fork` warm mode: a clean process with libraries loaded, which forks each worker."""

from __future__ import annotations

import contextlib
import gc
import os
import signal
import sys
import threading
import traceback
from typing import NoReturn

from nbsafeloader.base.patches import Patches
from nbsafeloader.base.system import system
from nbsafeloader.objects import origins
from nbsafeloader.processes.channel import Channel
from nbsafeloader.processes.child import runner
from nbsafeloader.processes.child.uplink import Uplink


def serve(channel: Channel, parent_sentinel: int | None) -> int:
    system.die_with(parent_sentinel)
    channel.kept_from_forks()
    bell, ringer = os.pipe()
    os.set_blocking(ringer, False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(ringer, warn_on_full_buffer=False)
    children: dict[int, int] = {}
    open_for_work = True
    with contextlib.suppress(EOFError, OSError):  # the parent has gone
        while open_for_work or children:
            ready = system.wait_for([channel.pipe, bell], None)
            if bell in ready:
                os.read(bell, 4096)
                for pid in list(children):
                    ended, status = os.waitpid(pid, os.WNOHANG)
                    if ended:
                        channel.send("exited", children.pop(pid), os.waitstatus_to_exitcode(status))
            if channel.pipe not in ready:
                continue
            order, *details = channel.receive()
            if order == "fork" and open_for_work:
                if (pid := os.fork()) == 0:
                    _work(details[1], parent_sentinel, (bell, ringer))
                children[pid] = details[0]
                channel.send("forked", details[0], pid)
            elif order == "preload" and open_for_work:
                if culprit := runner.preload(details[0], _is_unfit_to_fork):
                    channel.send("unfit", culprit)
                    open_for_work = False
                gc.freeze()  # so that workers' collections do not copy these pages
            elif order == "retire":
                open_for_work = False
            del details  # which closes our copy of a worker's channel
    os._exit(0)


def _work(channel: Channel, parent_sentinel: int | None, server_fds: tuple[int, int]) -> NoReturn:
    code = 1
    try:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for fd in server_fds:
            os.close(fd)
        uplink = Uplink(channel, True, parent_sentinel)
        loaded = len(sys.modules)
        _, job = uplink.next_order()
        code = runner.run(job, uplink, Patches())
        # The parent need not wait while the system frees our memory.
        uplink.send("ended", code, None, origins.libraries_imported_since(loaded))
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)


def _is_unfit_to_fork() -> bool:
    """A thread does not survive a fork, and neither does CUDA."""
    return threading.active_count() > 1 or system.has_opened_gpu()
