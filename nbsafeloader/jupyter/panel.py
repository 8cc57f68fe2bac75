"""The live panel, and the copy of it that a saved notebook keeps."""

from __future__ import annotations

import contextvars
import re
import threading
import time
import uuid
from importlib import resources
from typing import Any

import ipywidgets
from IPython.core.getipython import get_ipython
from IPython.display import publish_display_data

from nbsafeloader.jupyter import displays, drawing
from nbsafeloader.jupyter.drawing import Drawing
from nbsafeloader.processes.parent.supervisor import snapshot, supervisor
from nbsafeloader.status import text
from nbsafeloader.status.records import Snapshot

_WIDGET = "application/vnd.jupyter.widget-view+json"
_NOT_LIVE = "This panel is no longer live{}. Run %nbsafeloader status for a new one."
_COPY_SECONDS = 2
_LISTENER = resources.files(__package__).joinpath("panel.js").read_text("utf-8")


class _Copy:
    """A plain output, since a notebook does not save a widget. The live panel's style hides it."""

    def __init__(self, name: str) -> None:
        self._name, self._context = name, contextvars.copy_context()
        self._shown: Drawing | None = None
        self._written = 0.0
        kernel = _kernel_id()
        self._script = f'<script>({_LISTENER})("{name}", "{kernel}")</script>' if kernel else ""

    def write(self, now: Snapshot, live: Drawing) -> None:
        """Only if the live panel has changed, since it marks the notebook as unsaved."""
        if live == self._shown:
            return
        is_update, self._shown, self._written = bool(self._shown), live, time.monotonic()
        not_live = _NOT_LIVE.format(time.strftime(", and dates from %Y-%m-%d %H:%M"))
        verdict, figures, details = drawing.draw(now, not_live)
        classes = " ".join([*drawing.CLASSES, "nbsl-copy", "nbsl-over", self._name])
        body = f'<div class="{classes}">{verdict}{figures}{drawing.folded(details)}</div>'
        data = {"text/plain": text.table(now), "text/html": drawing.STYLE + body + self._script}
        publish_display_data(data, transient={"display_id": self._name}, update=is_update)

    def write_if_due(self, now: Snapshot, live: Drawing) -> None:
        """From a thread, which ipykernel knows no cell for."""
        if time.monotonic() - self._written > _COPY_SECONDS:
            self._context.copy().run(self.write, now, live)


class _Panel(ipywidgets.VBox):  # type: ignore[misc]
    """The painter's thread and the main one both draw it. Only parts that change are sent."""

    def __init__(self) -> None:
        self._name, self._lock = f"nbsl-{uuid.uuid4().hex}", threading.RLock()
        self._copy: _Copy | None = None
        self._board, self._is_retired = supervisor().board, False
        self._verdict, self._figures, self._details = (ipywidgets.HTML() for _ in range(3))
        fold = ipywidgets.HTML(drawing.STYLE + _hiding_the_copy(self._name) + drawing.folded(""))
        super().__init__([self._verdict, self._figures, fold, self._details])
        for name in (*drawing.CLASSES, self._name):
            self.add_class(name)
        self._draw(snapshot())
        self._board.add_viewer(self)

    def show(self, now: Snapshot, cell_has_ended: bool) -> None:
        with self._lock:
            if self._is_retired:
                return
            live = self._draw(now)
            if self._copy and displays.can_update():
                (self._copy.write if cell_has_ended else self._copy.write_if_due)(now, live)

    def retire(self) -> None:
        with self._lock:
            self._is_retired = True  # the painter may be on its way
            self.add_class("nbsl-over")

    def close(self) -> None:
        with self._lock:
            self._is_retired = True
            self._board.remove_viewer(self)
            for each in self.children:
                each.close()
            super().close()

    def _draw(self, now: Snapshot) -> Drawing:
        drawn = drawing.draw(now, _NOT_LIVE.format(""))
        self._verdict.value, self._figures.value, self._details.value = drawn
        return drawn

    def __repr__(self) -> str:
        """What shows where there is no widget front end."""
        return text.table(snapshot())

    def _repr_mimebundle_(self, **_options: Any) -> dict[str, Any]:
        """ipywidgets would cut the text short, and before release 8 has no such method."""
        view = {"version_major": 2, "version_minor": 0, "model_id": self.model_id}
        return {"text/plain": repr(self), _WIDGET: view}

    def _ipython_display_(self) -> None:
        bundle = self._repr_mimebundle_()
        if displays.can_update():
            with self._lock:
                self._copy, now = _Copy(self._name), snapshot()
                self._copy.write(now, self._draw(now))
            bundle["text/plain"] = ""  # it would stay at the first figures
        publish_display_data(bundle)


def _hiding_the_copy(name: str) -> str:
    """In JupyterLab only beside the live panel: a duplicate of the notebook may be open too."""
    copy, area = f".nbsl.nbsl-copy.{name}", f".jp-OutputArea:has(.jupyter-widgets.{name})"
    hidden = f"{copy}:not(.jp-OutputArea *), {area} .jp-OutputArea-child:has({copy})"
    return f"<style>{hidden} {{ display: none; }}</style>"


def _kernel_id() -> str | None:
    """A Jupyter server names the connection file after it."""
    shell: Any = get_ipython()
    file = str(shell.config.IPKernelApp.get("connection_file", ""))
    found = re.search(r"kernel-([0-9a-f-]{36})\.json$", file)
    return found[1] if found else None


def dashboard() -> ipywidgets.Widget:
    """A panel of loaders, workers and ranks, which updates while other cells run."""
    return _Panel()
