"""Send what a child passes to `display()` to the notebook, in order with what the child prints.

The first part runs in children, and the functions from `can_update` on run in the notebook. A child
imports this module by name, either during its import of IPython or without IPython at all. So only
the functions here import IPython.
"""

from __future__ import annotations

import functools
import importlib
import sys
from types import SimpleNamespace
from typing import Any

from nbsafeloader.base.patches import Patches
from nbsafeloader.base.this_process import this_process
from nbsafeloader.processes.child import streams
from nbsafeloader.processes.protocol import Display

_DISPLAY_FUNCTIONS = ("IPython.core.display", "IPython.core.display_functions")
WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"


def redirect_display_in_fork(shell_class: Any, patches: Patches) -> None:
    """Send a forked child's displays to the parent.

    A fork has a copy of the notebook's shell, whose own connection to the front end loses displays.
    """
    if shell_class.initialized():
        publisher = shell_class.instance().display_pub
        patches.set(publisher, "publish", _send_display)
        patches.set(publisher, "clear_output", _send_clear_output)


def redirect_display_in_spawn(shell_class: Any, patches: Patches) -> None:
    """Send a spawned child's displays to the parent, by giving `display()` a `_DisplayShell`.

    Any other caller is still told that there is no shell, and get_ipython() stays None.
    """
    shell = functools.cache(_DisplayShell)

    def answer_for_display(name: str, answer: Any) -> None:
        stock = getattr(shell_class, name).__func__

        def method(kind: Any, *args: Any, **kwargs: Any) -> Any:
            is_for_display = sys._getframe(1).f_globals.get("__name__") in _DISPLAY_FUNCTIONS
            return answer() if is_for_display else stock(kind, *args, **kwargs)

        patches.set(shell_class, name, classmethod(method))

    answer_for_display("initialized", lambda: True)
    answer_for_display("instance", shell)


def show_figures(patches: Patches) -> None:
    """Make `fig.show()` display the figure, under matplotlib's inline back end.

    That back end has no window to open. It shows figures as a cell ends, and a child has no cells.
    """

    def show(original: Any, figure: Any, *args: Any, **kwargs: Any) -> None:
        if "inline" in sys.modules["matplotlib"].get_backend():
            importlib.import_module("IPython.display").display(figure)
        else:
            original(figure, *args, **kwargs)

    patches.wrap("matplotlib.figure:Figure.show", show)


class _DisplayShell:
    """As much of a shell as IPython's display functions use, for a spawned child."""

    def __init__(self) -> None:
        from IPython.core.formatters import DisplayFormatter

        self.display_pub = SimpleNamespace(publish=_send_display, clear_output=_send_clear_output)
        self._formatter = DisplayFormatter()
        self._has_figures = False

    @property
    def display_formatter(self) -> Any:
        if "matplotlib.figure" in sys.modules and not self._has_figures:
            from IPython.core.pylabtools import select_figure_formats

            self._has_figures = True
            select_figure_formats(self, {"png"})
        return self._formatter


def _send_display(data: dict[str, Any], metadata: Any = None, **options: Any) -> None:
    # A widget's model exists only in the child.
    data = {kind: content for kind, content in data.items() if kind != WIDGET_VIEW}
    _send(Display("publish", {"data": data, "metadata": metadata, **options}))


def _send_clear_output(wait: bool = False) -> None:
    _send(Display("clear_output", {"wait": wait}))


def _send(message: Display) -> None:
    streams.release_unfinished_lines()
    if this_process.send_to_parent:
        this_process.send_to_parent(message)


def can_update() -> bool:
    """Return whether the front end can update a display in place.

    A terminal, or %%capture, would show each update as one more output.
    """
    return hasattr(getattr(_running_shell(), "display_pub", None), "pub_socket")


def progress_bar_display(text: str, name: str, is_update: bool) -> Display:
    """Return the message that shows or updates a progress bar's line of text."""
    shown = {"data": {"text/plain": text}, "transient": {"display_id": name}}
    return Display("publish", {**shown, "update": is_update})


def publish(message: Display) -> None:
    """Show a child's display in the notebook."""
    if shell := _running_shell():
        getattr(shell.display_pub, message.method)(**message.arguments)


def _running_shell() -> Any:
    from IPython.core.getipython import get_ipython

    return get_ipython()
