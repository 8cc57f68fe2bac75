"""A rank's own fork server: a copy of the rank from before its job, with libraries still clean.

Without one, each rank would import its workers' libraries all over again at every launch.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from multiprocessing import popen_fork
from typing import Any, NoReturn

from nbsafeloader.processes.channel import Channel
from nbsafeloader.shipping.state.process import ProcessState


class OwnServer(popen_fork.Popen):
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
