"""Children's output, on its way into the cell that is running."""

from __future__ import annotations

import contextlib
import contextvars
import importlib
import sys
import threading
import uuid
import weakref

from nbsafeloader.base.errors import describe_error
from nbsafeloader.base.this_process import this_process
from nbsafeloader.processes.child.streams import OutputLimiter
from nbsafeloader.processes.protocol import BarUpdate, Display, Output

_MOST_DISPLAYS = 500


class _CellOutputState:
    def __init__(self) -> None:
        # ipykernel decides by a context variable which cell a write belongs to.
        self.context = contextvars.copy_context()
        self.allowances = {"stdout": OutputLimiter(), "stderr": OutputLimiter()}
        self.unfinished_line_of: dict[str, int] = {}
        self.displays = 0
        self.bars: dict[str, str] = {}  # the id of each one's display


class CellOutput:
    """A shell's thread begins each cell, and the listener writes to it.

    ipykernel's subshells run cells side by side, each on a thread. So a child writes to the latest
    cell of the thread that is its `starter`, while that lives and has one, or else of the main one.
    """

    def __init__(self) -> None:
        self._cells = weakref.WeakKeyDictionary({threading.main_thread(): _CellOutputState()})

    def begin_cell(self) -> None:
        self._cells[threading.current_thread()] = _CellOutputState()

    def _cell_of(self, starter: threading.Thread | None) -> _CellOutputState:
        own = self._cells.get(starter) if starter and starter.is_alive() else None
        return own or self._cells[threading.main_thread()]

    def show(self, pid: int, output: Output, starter: threading.Thread | None) -> None:
        cell, stream = self._cell_of(starter), output.stream
        if text := cell.allowances[stream].admit(output.text):
            if cell.unfinished_line_of.pop(stream, pid) != pid and not text.startswith("\r"):
                text = f"\n{text}"
            if not text.endswith("\n"):
                cell.unfinished_line_of[stream] = pid
            with contextlib.suppress(OSError, ValueError):  # the user has closed the stream
                cell.context.copy().run(print, text, end="", file=getattr(sys, stream))

    def display(self, message: Display | BarUpdate, starter: threading.Thread | None) -> None:
        if this_process.send_to_parent:
            this_process.send_to_parent(message)
            return
        cell = self._cell_of(starter)
        displays = importlib.import_module("nbsafeloader.jupyter.child_display")
        if isinstance(message, BarUpdate):
            if not displays.can_update():
                self.show(0, Output("stderr", f"\r{message.text}"), starter)
                return
            is_update = message.key in cell.bars
            if not is_update and cell.displays > _MOST_DISPLAYS:
                return
            name = cell.bars.setdefault(message.key, uuid.uuid4().hex)
            message = displays.progress_bar_display(message.text, name, is_update)
        if message.method == "clear_output":
            cell.displays, cell.bars = 0, {}
        elif not message.arguments.get("update"):
            cell.displays += 1
            if cell.displays == _MOST_DISPLAYS + 1:
                self.notify(
                    f"child processes have called display() {_MOST_DISPLAYS} times in this cell, "
                    "so the rest is left out. Display less, or save figures to files.",
                    starter,
                )
            if cell.displays > _MOST_DISPLAYS:
                return
        try:
            cell.context.copy().run(displays.publish, message)
        except Exception as error:  # as for data that is not JSON. The listener must go on.
            self.notify(
                f"what a child process passed to display() cannot be shown ({describe_error(error)}). "
                "Give it data that JSON can hold.",
                starter,
            )

    def notify(self, text: str, starter: threading.Thread | None) -> None:
        self.show(0, Output("stderr", f"nbsafeloader: {text}\n"), starter)
