"""What multiprocessing starts in place of the user's Process. It is tiny, so no start blocks."""

from __future__ import annotations

import atexit
import importlib
import signal
from dataclasses import dataclass
from typing import Any

from nbsafeloader.base import concurrency
from nbsafeloader.base.objects import origins
from nbsafeloader.base.patches import Patches
from nbsafeloader.base.system import system
from nbsafeloader.base.this_process import this_process
from nbsafeloader.processes.channel import Channel
from nbsafeloader.processes.child import job_exit, preloader, reuse, runner
from nbsafeloader.processes.child.uplink import Uplink
from nbsafeloader.processes.protocol import ChildOptions, Reporting


@dataclass
class SpawnEntryPoint:
    """Becomes a fork server, a kept interpreter, the reference, or the runner of one job."""

    _name: str
    channel: Channel
    terms: ChildOptions
    mode: str  # the warm mode, "reference", or for a single job "fresh" or "off"

    def _bootstrap(self, parent_sentinel: int | None = None) -> int:
        this_process.has_notebook_ancestor = self.terms.interactive
        if self.mode != "off":
            signal.signal(signal.SIGINT, signal.SIG_IGN)  # Jupyter interrupts the whole group
            system.unblock_sigint()
            system.lift_handle_limit()  # each job brings its own
            system.set_oom_expendable(True)  # until it has a job
        if self.mode == "reference":
            from nbsafeloader.processes.child import reference  # which no other child needs

            return reference.serve(Uplink(self.channel, True, parent_sentinel))
        importlib.import_module("nbsafeloader").install()  # a rank's own workers need it
        if self.mode == "fork":
            from nbsafeloader.processes.child import fork_server  # which Windows cannot import

            return fork_server.serve(self.channel, parent_sentinel)
        uplink = Uplink(self.channel, self.terms.tied, parent_sentinel)
        if self.mode == "reuse":
            return reuse.serve(uplink)
        preloader.forget_missing_folders()
        code = runner.run_job(runner.await_job(uplink), uplink, is_warm=self.mode == "fresh")
        job_exit.wind_up(atexit._run_exitfuncs)
        job_exit.free_objects(origins.user_modules())
        return code


@dataclass
class ForkEntryPoint:
    """Runs the inherited Process, with its channel home attended."""

    process: Any
    channel: Channel
    reporting: Reporting

    def _bootstrap(self, parent_sentinel: int | None = None) -> int:
        concurrency.stop_deferring_interrupts()
        uplink = Uplink(self.channel, True, parent_sentinel)
        runner.start_reporting(self.reporting, uplink, Patches(), is_spawned=False)
        return runner.bootstrap(self.process, uplink)
