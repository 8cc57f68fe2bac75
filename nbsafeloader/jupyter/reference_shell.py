"""A dummy IPython shell for the reference interpreter, which imports this module by name.

Many libraries look for a shell as they are imported, and then set things up for a notebook, such as
widgets for progress bars. With this shell they do the same in the reference interpreter. So that
set-up is not taken for a change of the user's, and is not sent to children.
"""

from __future__ import annotations

import contextlib
import importlib
import tempfile
from types import SimpleNamespace

from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from nbsafeloader.base.patches import do_nothing


def start(module: str, name: str, has_kernel: bool) -> None:
    """Create a plain shell whose class has the module and name of the notebook's shell.

    What it displays goes nowhere.
    """
    with contextlib.suppress(ImportError):
        importlib.import_module(module)
    config = Config({"HistoryManager": {"enabled": False}})
    if has_kernel:
        config["IPKernelApp"] = Config()
    # init_virtualenv would put the packages of $VIRTUAL_ENV first on the path, as no kernel does.
    kind = type(name, (InteractiveShell,), {"__module__": module, "init_virtualenv": do_nothing})
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        shell = kind.instance(config=config, ipython_dir=folder)  # type: ignore[attr-defined]
    if has_kernel:
        # ipywidgets 7 registers there. A library that fails to import is not compared.
        shell.kernel = SimpleNamespace(comm_manager=SimpleNamespace(register_target=do_nothing))
    shell.builtin_trap.__enter__()  # as while a cell runs
