"""The live panel, and the copy of it that a saved notebook keeps."""

from __future__ import annotations

import contextvars
import itertools
import threading
import time
import uuid
from typing import Any

import ipywidgets
import traitlets
from IPython.display import publish_display_data

from nbsafeloader.jupyter import displays, drawing
from nbsafeloader.processes.parent.supervisor import snapshot, supervisor
from nbsafeloader.status import text
from nbsafeloader.status.records import Snapshot

_WIDGET = "application/vnd.jupyter.widget-view+json"
_OVER = "This panel no longer updates.{} Run %nbsafeloader status for one that does."
_COPY_SECONDS = 2


class _Copy:
    """A plain output, since a notebook does not save a widget. The live panel's style hides it."""

    def __init__(self, name: str) -> None:
        self._name, self._context = name, contextvars.copy_context()
        self._table, self._written = "", 0.0

    def write(self, now: Snapshot, pieces: list[str], is_update: bool = True) -> None:
        if (table := text.table(now)) == self._table and is_update:
            return
        self._table, self._written = table, time.monotonic()
        over = drawing.piece(
            "over", _OVER.format(time.strftime(" It dates from %Y-%m-%d %H:%M:%S."))
        )
        html = drawing.joined([over, *pieces], "nbsl-copy", self._name)
        data = {"text/plain": table, "text/html": html}
        publish_display_data(data, transient={"display_id": self._name}, update=is_update)

    def write_if_due(self, now: Snapshot, pieces: list[str]) -> None:
        """From a thread, which ipykernel knows no cell for."""
        if time.monotonic() - self._written > _COPY_SECONDS:
            self._context.copy().run(self.write, now, pieces)


class _Panel(ipywidgets.VBox):  # type: ignore[misc]
    """The painter's thread and the main one both draw it."""

    value = traitlets.Unicode()  # all of it, as HTML

    def __init__(self) -> None:
        super().__init__()
        self._name, self._lock = f"nbsl-{uuid.uuid4().hex}", threading.RLock()
        self._copy: _Copy | None = None
        self._is_retired = False
        self._shared: dict[str, Any] = {}
        for name in drawing.CLASSES:
            self.add_class(name)
        self._draw(drawing.pieces(snapshot()), "if-disconnected")

    def show(self, now: Snapshot, cell_has_ended: bool) -> None:
        with self._lock:
            if self.comm is None or self._is_retired:
                return
            self._draw(pieces := drawing.pieces(now), "if-disconnected")
            if self._copy and displays.can_update():
                (self._copy.write if cell_has_ended else self._copy.write_if_due)(now, pieces)

    def retire(self) -> None:
        with self._lock:
            if self.comm is not None:
                self._draw(drawing.pieces(snapshot()), "")
            self._is_retired = True  # the painter may be on its way

    def close(self) -> None:
        for each in (*self.children, *self._shared.values()):
            each.close()
        super().close()

    def _draw(self, pieces: list[str], when_over: str) -> None:
        hidden = f".{self._name}.nbsl.nbsl, .jp-OutputArea-child:has(.{self._name})"
        head = f"{drawing.STYLE}<style>{hidden} {{ display: none; }}</style>"
        parts = [head + drawing.piece(f"over {when_over}", _OVER.format("")), *pieces]
        self.children += tuple(self._new_piece() for _ in parts[len(self.children) :])
        for child, html in zip(
            self.children, itertools.chain(parts, itertools.repeat("")), strict=False
        ):
            child.value = html  # sends nothing if nothing has changed
        self.value = drawing.joined([*parts[: not when_over], *pieces])

    def _new_piece(self) -> Any:
        piece = ipywidgets.HTML(**self._shared)
        self._shared = {"layout": piece.layout, "style": piece.style}
        return piece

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
                self._copy.write(now, drawing.pieces(now), is_update=False)
            bundle["text/plain"] = ""  # it would stay at the first figures
        publish_display_data(bundle)


def dashboard() -> ipywidgets.Widget:
    """A panel of loaders, workers and ranks, which updates while other cells run."""
    panel = _Panel()
    supervisor().board.add_viewer(panel)
    return panel
