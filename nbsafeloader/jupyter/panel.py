"""The live panel."""

from __future__ import annotations

from typing import Any

import ipywidgets

from nbsafeloader.jupyter import drawing
from nbsafeloader.processes.parent.supervisor import snapshot, supervisor
from nbsafeloader.status import text
from nbsafeloader.status.records import Snapshot


class _Panel(ipywidgets.HTML):  # type: ignore[misc]
    def show(self, now: Snapshot) -> None:
        if self.comm is not None:
            self.value = drawing.draw(now)  # sends nothing if nothing has changed

    def __repr__(self) -> str:
        """What shows where there is no widget front end."""
        return text.table(snapshot())

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        return {**super()._repr_mimebundle_(**options), "text/plain": repr(self)}  # uncut


def dashboard() -> ipywidgets.HTML:
    """A panel of loaders, workers and ranks, which updates while other cells run."""
    panel = _Panel(drawing.draw(snapshot()))
    supervisor().board.add_viewer(panel)
    return panel
