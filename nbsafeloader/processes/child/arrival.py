"""What multiprocessing starts in place of the user's Process. It is tiny, so no start blocks."""

from __future__ import annotations

import ctypes
import importlib
import signal
from dataclasses import dataclass
from typing import Any

from nbsafeloader.base.patches import Patches
from nbsafeloader.base.system import system
from nbsafeloader.base.this_process import session
from nbsafeloader.processes.channel import Channel
from nbsafeloader.processes.child import fork_server, reuse, runner
from nbsafeloader.processes.child.uplink import Uplink
from nbsafeloader.processes.protocol import Terms
from nbsafeloader.shipping import unpickler


@dataclass
class Spawned:
    _name: str
    channel: Channel
    terms: Terms
    mode: str  # the warm mode, or "off" for a single job

    def _bootstrap(self, parent_sentinel: int | None = None) -> int:
        session.notebook_above = self.terms.interactive
        if self.mode != "off":
            signal.signal(signal.SIGINT, signal.SIG_IGN)  # Jupyter interrupts the whole group
            system.hear_interrupts()
        importlib.import_module("nbsafeloader").install()  # a rank's own workers need it
        if self.mode == "fork":
            return fork_server.serve(self.channel, parent_sentinel)
        uplink = Uplink(self.channel, self.terms.tied, parent_sentinel)
        if self.mode == "reuse":
            return reuse.serve(uplink)
        _, job = uplink.next_order()
        # Leaked, so that the interpreter's exit finalizes nothing that was inherited.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(unpickler.arrivals.kept))
        return runner.run(job, uplink, Patches())


@dataclass
class Forked:
    process: Any
    channel: Channel
    role: str
    status_fd: int | None

    def _bootstrap(self, parent_sentinel: int | None = None) -> int:
        uplink = Uplink(self.channel, True, parent_sentinel)
        runner.attend(self.role, self.status_fd, uplink, Patches())
        return runner.bootstrap(self.process, uplink)
