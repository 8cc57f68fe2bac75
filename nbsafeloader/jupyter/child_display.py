"""display() in a child. What it shows goes to the notebook, in order with what it prints.

The notebook's end of what children display.
"""

from __future__ import annotations

import functools
import importlib
import sys
from types import SimpleNamespace
from typing import Any

from IPython.core.getipython import get_ipython

from nbsafeloader.base.patches import Patches
from nbsafeloader.base.this_process import this_process
from nbsafeloader.processes.child import streams
from nbsafeloader.processes.protocol import Display

_DISPLAY_FUNCTIONS = ("IPython.core.display", "IPython.core.display_functions")
_WIDGET = "application/vnd.jupyter.widget-view+json"  # its model stays in this process


class _DisplayShell:
    """For a spawned child: as much of a shell as IPython's display functions use."""

    def __init__(self) -> None:
        from IPython.core.formatters import DisplayFormatter  # we are imported in IPython's import

        self.display_pub = SimpleNamespace(publish=_publish, clear_output=_clear_output)
        self._formatter = DisplayFormatter()
        self._has_figures = False

    @property
    def display_formatter(self) -> Any:
        if "matplotlib.figure" in sys.modules and not self._has_figures:
            from IPython.core.pylabtools import select_figure_formats

            self._has_figures = True
            select_figure_formats(self, {"png"})
        return self._formatter


def _publish(data: dict[str, Any], metadata: Any = None, **options: Any) -> None:
    data = {kind: content for kind, content in data.items() if kind != _WIDGET}
    _send(Display("publish", {"data": data, "metadata": metadata, **options}))


def _clear_output(wait: bool = False) -> None:
    _send(Display("clear_output", {"wait": wait}))


def redirect_display_in_fork(shell_class: Any, patches: Patches) -> None:
    """It has a copy of the notebook's shell, whose own way to the front end loses displays."""
    if shell_class.initialized():
        publisher = shell_class.instance().display_pub
        patches.set(publisher, "publish", _publish)
        patches.set(publisher, "clear_output", _clear_output)


def follow(shell_class: Any, patches: Patches) -> None:
    """All others who ask are still told that there is no shell, and get_ipython() stays None."""
    shell = functools.cache(_DisplayShell)

    def answering(name: str, answer: Any) -> None:
        stock = getattr(shell_class, name).__func__

        def method(kind: Any, *args: Any, **kwargs: Any) -> Any:
            is_for_display = sys._getframe(1).f_globals.get("__name__") in _DISPLAY_FUNCTIONS
            return answer() if is_for_display else stock(kind, *args, **kwargs)

        patches.set(shell_class, name, classmethod(method))

    answering("initialized", lambda: True)
    answering("instance", shell)


def show_figures(patches: Patches) -> None:
    """fig.show() has no window to open. A cell shows its figures as it ends, but a child cannot."""

    def show(original: Any, figure: Any, *args: Any, **kwargs: Any) -> None:
        if "inline" in sys.modules["matplotlib"].get_backend():
            importlib.import_module("IPython.display").display(figure)
        else:
            original(figure, *args, **kwargs)

    patches.wrap("matplotlib.figure:Figure.show", show)


def _send(message: Display) -> None:
    streams.release_unfinished_lines()
    if this_process.send_to_parent:
        this_process.send_to_parent(message)


def can_update() -> bool:
    """A terminal, or %%capture, would show each update as one more output."""
    return hasattr(getattr(get_ipython(), "display_pub", None), "pub_socket")


def progress_bar_display(text: str, name: str, is_update: bool) -> Display:
    shown = {"data": {"text/plain": text}, "transient": {"display_id": name}}
    return Display("publish", {**shown, "update": is_update})


def publish(message: Display) -> None:
    if shell := get_ipython():
        getattr(shell.display_pub, message.method)(**message.arguments)
