"""The first code to run in a child: what multiprocessing starts in place of the user's Process.

multiprocessing writes this object to a pipe, and blocks if that fills. So it must stay tiny, and
the real Process follows through the channel.
"""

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
    """Turns a new interpreter into what `mode` names.

    - "off": runs one job, as a cold start.
    - "fresh": preloads libraries, and then runs one job.
    - "reuse": a reused interpreter.
    - "fork": a fork server.
    - "reference": the reference interpreter.
    """

    _name: str  # multiprocessing's Popen reads this
    channel: Channel
    options: ChildOptions
    mode: str

    def _bootstrap(self, parent_sentinel: int | None = None) -> int:
        this_process.has_notebook_ancestor = self.options.interactive
        if self.mode != "off":
            signal.signal(signal.SIGINT, signal.SIG_IGN)  # Jupyter interrupts the process group
            system.unblock_sigint()
            system.lift_handle_limit()  # each job brings its own limit
            system.set_oom_expendable(True)  # until it has a job
        if self.mode == "reference":
            from nbsafeloader.processes.child import reference  # which no other child needs

            return reference.serve(Uplink(self.channel, True, parent_sentinel))
        importlib.import_module("nbsafeloader").install()  # a rank's own workers need it
        if self.mode == "fork":
            from nbsafeloader.processes.child import fork_server  # which Windows cannot import

            return fork_server.serve(self.channel, parent_sentinel)
        uplink = Uplink(self.channel, self.options.exits_with_parent, parent_sentinel)
        if self.mode == "reuse":
            return reuse.serve(uplink)
        preloader.forget_missing_folders()
        code = runner.run_job(runner.await_job(uplink), uplink, is_warm=self.mode == "fresh")
        job_exit.run_exit_steps(atexit._run_exitfuncs)
        job_exit.free_objects(origins.user_modules())
        return code


@dataclass
class ForkEntryPoint:
    """Runs the Process that a plain fork has inherited, and reports to the parent."""

    process: Any
    channel: Channel
    reporting: Reporting

    def _bootstrap(self, parent_sentinel: int | None = None) -> int:
        concurrency.stop_deferring_interrupts()
        uplink = Uplink(self.channel, True, parent_sentinel)
        runner.start_reporting(self.reporting, uplink, Patches(), is_spawned=False)
        return runner.bootstrap(self.process, uplink)
