"""The live panel."""

from __future__ import annotations

import collections
import threading
import time
from typing import Any

import ipywidgets

from nbsafeloader.base.this_process import after_fork
from nbsafeloader.jupyter import drawing
from nbsafeloader.status import board, text

_REFRESH_SECONDS = 0.5
_live: collections.deque[_Panel] = collections.deque(maxlen=3)  # older ones stay as they were
_painter: list[threading.Thread] = []


class _Panel(ipywidgets.HTML):  # type: ignore[misc]
    def __repr__(self) -> str:
        """What shows where there is no widget front end."""
        return text.table(board.snapshot())

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        return {**super()._repr_mimebundle_(**options), "text/plain": repr(self)}  # uncut


def dashboard() -> ipywidgets.HTML:
    """A panel of loaders, workers and ranks, which updates while other cells run."""
    panel = _Panel(drawing.draw(board.snapshot()))
    _live.append(panel)
    if not (_painter and _painter[0].is_alive()):
        _painter[:] = [threading.Thread(target=_paint, name="nbsafeloader-panel", daemon=True)]
        _painter[0].start()
    return panel


def refresh() -> None:
    if panels := [panel for panel in list(_live) if panel.comm is not None]:
        picture = drawing.draw(board.snapshot())
        for panel in panels:
            panel.value = picture  # sends nothing if nothing has changed


def freeze_all() -> None:
    _live.clear()


def _paint() -> None:
    while _live:
        time.sleep(_REFRESH_SECONDS)
        refresh()


after_fork(freeze_all)
