"""%load_ext and %unload_ext."""

from __future__ import annotations

import sys
from typing import Any

from nbsafeloader import shim
from nbsafeloader.base import settings
from nbsafeloader.base.patches import Patches
from nbsafeloader.base.this_process import session
from nbsafeloader.jupyter.magics import Commands
from nbsafeloader.jupyter.spawnable_magics import SpawnableMagics
from nbsafeloader.processes.parent import child, listener, output

_patches = Patches()


def load_ipython_extension(shell: Any) -> None:
    _patches.undo()
    settings.configured.update_config(shell.config)
    shim.install()
    _patches.on_undo(shim.uninstall)
    shell.configurables.append(settings.configured)
    _patches.on_undo(lambda: shell.configurables.remove(settings.configured))
    _on(shell, "pre_run_cell", _before_cell)
    _on(shell, "post_run_cell", _after_cell)
    _patches.on_undo(lambda: _tell_panels("freeze_all"))
    _before_cell(None)
    spawnable = SpawnableMagics(shell)
    spawnable.attach(_patches)
    _on(shell, "pre_run_cell", spawnable.before_cell)
    _on(shell, "post_run_cell", spawnable.after_cell)
    for magics in (spawnable, Commands(shell)):
        for kind, table in magics.magics.items():
            for name, function in table.items():
                _patches.set_item(shell.magics_manager.magics[kind], name, function)


def unload_ipython_extension(_shell: Any) -> None:
    _patches.undo()


def _on(shell: Any, event: str, callback: Any) -> None:
    shell.events.register(event, callback)
    _patches.on_undo(lambda: shell.events.unregister(event, callback))


def _before_cell(_info: Any) -> None:
    session.cell_number += 1
    output.begin_cell()


def _after_cell(result: Any) -> None:
    if isinstance(getattr(result, "error_in_exec", None), KeyboardInterrupt):
        child.stop_workers_and_ranks()
    listener.catch_up()
    _tell_panels("refresh")  # Colab shows no update from a thread once the cell has ended


def _tell_panels(action: str) -> None:
    if panel := sys.modules.get("nbsafeloader.jupyter.panel"):  # loaded only if there is one
        getattr(panel, action)()
