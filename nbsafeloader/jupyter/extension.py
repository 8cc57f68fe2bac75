"""`%load_ext` and `%unload_ext`: install the shim, the magics and the hooks around each cell.

The state lives in `shell.meta`. Loading must be quick, so it imports neither torch nor the code
that starts processes.
"""

from __future__ import annotations

import re
import sys
from typing import TYPE_CHECKING, Any

from nbsafeloader import shim
from nbsafeloader.base import concurrency
from nbsafeloader.base.errors import print_notice
from nbsafeloader.base.patches import Patches, when_imported
from nbsafeloader.base.this_process import this_process
from nbsafeloader.jupyter.magics import NBSafeLoaderMagics
from nbsafeloader.jupyter.spawnable_magics import SpawnableMagics
from nbsafeloader.spawnable.history import DefinitionHistory
from nbsafeloader.spawnable.modules import SpawnableModules

if TYPE_CHECKING:
    from nbsafeloader.processes.parent.supervisor import Supervisor

_IMPORT_OF_TORCH = re.compile(r"^(from +|import +([\w. ]+, *)*)torch\b", re.MULTILINE)


def load_ipython_extension(shell: Any) -> None:
    """Install nbsafeloader in an IPython shell. `%load_ext nbsafeloader` calls this."""
    unload_ipython_extension(shell)
    patches = shell.meta["nbsafeloader_patches"] = Patches()
    this_process.settings.update_config(shell.config)
    shim.install_lazily()
    patches.callback(shim.uninstall)
    shell.configurables.append(this_process.settings)
    patches.callback(shell.configurables.remove, this_process.settings)
    _around_each_cell(shell, _before_cell, _after_cell, patches)
    patches.callback(_retire_viewers)
    if shell.has_trait("exit_now"):  # a kernel's shell
        shell.observe(_at_shutdown, "exit_now")
        patches.callback(shell.unobserve, _at_shutdown, "exit_now")
    _before_cell(None)
    _start_reference_with_torch(shell, patches)
    modules = shell.meta.setdefault(  # for the life of the shell, so %reload_ext loses nothing
        "nbsafeloader_modules",
        SpawnableModules(DefinitionHistory(shell.user_ns), lambda: supervisor().temp),
    )
    spawnable = SpawnableMagics(shell, modules)
    spawnable.attach(patches)
    _around_each_cell(shell, spawnable.before_cell, spawnable.after_cell, patches)
    for magics in (spawnable, NBSafeLoaderMagics(shell, spawnable)):
        for kind, table in magics.magics.items():
            for name, function in table.items():
                patches.set_item(shell.magics_manager.magics[kind], name, function)


def unload_ipython_extension(shell: Any) -> None:
    """Undo all that loading did. `%unload_ext nbsafeloader` calls this."""
    shell.meta.pop("nbsafeloader_patches", Patches()).close()


def supervisor() -> Supervisor:
    """Return this process's Supervisor, which is imported and created on first use."""
    from nbsafeloader.processes.parent import supervisor

    return supervisor.supervisor()


def _retire_viewers() -> None:
    if owner := shim.supervisor_if_loaded():
        owner.board.retire_viewers()


def _around_each_cell(shell: Any, before: Any, after: Any, patches: Patches) -> None:
    for event, callback in (("pre_run_cell", before), ("post_run_cell", after)):
        shell.events.register(event, callback)
        patches.callback(shell.events.unregister, event, callback)


def _start_reference_with_torch(shell: Any, patches: Patches) -> None:
    """Let the reference interpreter start as soon as the notebook imports torch.

    It then imports the notebook's libraries side by side with the notebook, before any loader
    exists.
    """

    def before_cell(info: Any) -> None:
        if "torch" not in sys.modules and _IMPORT_OF_TORCH.search(info.raw_cell):
            supervisor().follow_imports()

    def after_cell(_result: Any) -> None:
        if "torch" in sys.modules:  # the cell may have chosen spawn
            supervisor().follow_imports()

    _around_each_cell(shell, before_cell, after_cell, patches)
    # Another library may import torch, which imports torch.version early on.
    if "torch" not in sys.modules:
        when_imported("torch.version", lambda: supervisor().follow_imports(), patches)


def _is_on_a_subshell() -> bool:
    """Return whether this request runs on one of ipykernel's subshells.

    A variable inspector's requests do, and may come in the middle of a cell of the notebook.
    """
    return not concurrency.is_main_thread()


def _before_cell(info: Any) -> None:
    if owner := shim.supervisor_if_loaded():
        owner.output.begin_cell()
    if not _is_on_a_subshell():
        this_process.cell = getattr(info, "cell_id", None) or getattr(info, "raw_cell", "")
        this_process.cell_number += 1


def _after_cell(result: Any) -> None:
    """Show children's pending output, stop them after an interrupt, and redraw the panels."""
    if not (owner := shim.supervisor_if_loaded()):
        return
    if _is_on_a_subshell():
        owner.catch_up()
        return
    if isinstance(error := getattr(result, "error_in_exec", None), KeyboardInterrupt):
        from nbsafeloader.status import text

        owner.stop_workers_and_ranks()
        if stopped := owner.board.stopped_in_this_cell():
            print_notice(text.stop_notice(stopped))
    elif error is not None:
        owner.replace_held_workers()
    owner.catch_up()
    owner.remove_unused_files()
    owner.board.end_cell()


def _at_shutdown(change: Any) -> None:
    """Remove the temp folder as the kernel shuts down.

    No exit handler runs: ipykernel waits for the resource tracker until Jupyter kills the kernel.
    """
    if change.new and (owner := shim.supervisor_if_loaded()):
        owner.temp.remove()
