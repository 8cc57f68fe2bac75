"""Start a new interpreter with multiprocessing's own Popen. Hold `Supervisor.starting`."""

from __future__ import annotations

import contextlib
import importlib
import os
import secrets
import sys
from typing import Any

from nbsafeloader.base.patches import Patches
from nbsafeloader.base.system import system
from nbsafeloader.base.this_process import this_process
from nbsafeloader.objects import main_script, origins
from nbsafeloader.processes.channel import Channel
from nbsafeloader.processes.child import arrival
from nbsafeloader.processes.protocol import Terms
from nbsafeloader.shipping.state.process import working_folder


def launch(backend: str, method: str, name: str, terms: Terms, mode: str) -> tuple[Channel, Any]:
    """Our end of its channel, and its Popen. `mode` is as in `arrival.BySpawn`."""
    module = system.spawn_module if method == "spawn" else f"popen_{method}"
    stock = importlib.import_module(f"{backend}.{module}").Popen
    ours, theirs = Channel.pair()
    with contextlib.closing(theirs), Patches() as patches:
        is_never_debugged = terms.interactive or mode == "reference"
        if is_never_debugged and (
            unpatched := origins.look_up("pydevd", "skip_subprocess_arg_patch")
        ):
            patches.enter_context(unpatched())  # or it, and the resource tracker, would wait
        if mode != "reference":  # which must disagree with a child on all that hashes decide
            patches.set_item(os.environ, "PYTHONHASHSEED", hash_seed())
        if mode != "off":  # it must survive an interrupt that comes while it is starting
            patches.enter_context(system.deaf_children())
        if mode != "off" or not main_script.ends_with_its_guard():  # the job brings the rest
            patches.wrap(f"{backend}.spawn:get_preparation_data", _bare_preparation)
        popen = stock(arrival.BySpawn(name, theirs, terms, mode))
    if method == "spawn":
        system.spare_sentinel(popen)
    return ours, popen


def hash_seed() -> str:
    if not this_process.hash_seed:
        chosen = os.environ.get("PYTHONHASHSEED", "")
        this_process.hash_seed = chosen if chosen.isdigit() else str(secrets.randbits(31) + 1)
    return this_process.hash_seed


def preparation(backend: str, name: str) -> dict[str, Any]:
    """What multiprocessing would tell the child, less a `__main__` that must not run there."""
    working_folder()  # if it has gone, multiprocessing's error would not say what has
    spawn = importlib.import_module(f"{backend}.spawn")
    with Patches() as patches:
        if not hasattr(sys.modules["__main__"], "__spec__"):
            patches.set(sys.modules["__main__"], "__spec__", None)
        data: dict[str, Any] = spawn.get_preparation_data(name)
    if not main_script.runs_again():
        data = {key: value for key, value in data.items() if not key.startswith("init_main")}
    if this_process.interactive:
        # In a notebook, "" on the path means the folder of the moment, as it would after a fork.
        data["sys_path"] = list(sys.path)
    return {**data, "authkey": bytes(data["authkey"])}


def search_path() -> list[str]:
    return [os.path.abspath(entry) for entry in sys.path]


def _bare_preparation(_original: Any, name: str) -> dict[str, Any]:
    """The original would run the `__file__` of `__main__`, and fix the start method for good."""
    return {"name": name, "sys_path": search_path()}
