"""Show children's text, displays and progress bars in the parent's running cell."""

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
    """What children have written to one cell so far."""

    def __init__(self) -> None:
        # ipykernel decides by a context variable which cell a write belongs to.
        self.context = contextvars.copy_context()
        self.limiters = {"stdout": OutputLimiter(), "stderr": OutputLimiter()}
        self.pid_of_unfinished_line: dict[str, int] = {}
        self.displays = 0  # how many have been shown
        self.bars: dict[str, str] = {}  # each progress bar's display id, by its key


class CellOutput:
    """Routes children's output to cells. The Supervisor has one.

    A shell's thread calls `begin_cell`, and the listener thread does most of the writing.
    ipykernel's subshells run cells side by side, each on a thread. So a child writes to the latest
    cell of its `starter`, the thread that started it. If that thread has ended or has run no cell,
    the child writes to the main thread's.
    """

    def __init__(self) -> None:
        self._cells = weakref.WeakKeyDictionary({threading.main_thread(): _CellOutputState()})

    def begin_cell(self) -> None:
        self._cells[threading.current_thread()] = _CellOutputState()

    def _cell_for(self, starter: threading.Thread | None) -> _CellOutputState:
        own = self._cells.get(starter) if starter and starter.is_alive() else None
        return own or self._cells[threading.main_thread()]

    def show(self, pid: int, output: Output, starter: threading.Thread | None) -> None:
        """Print a child's text, on a new line if another process has left one unfinished."""
        cell, stream = self._cell_for(starter), output.stream
        if text := cell.limiters[stream].admit(output.text):
            if cell.pid_of_unfinished_line.pop(stream, pid) != pid and not text.startswith("\r"):
                text = f"\n{text}"
            if not text.endswith("\n"):
                cell.pid_of_unfinished_line[stream] = pid
            with contextlib.suppress(OSError, ValueError):  # the user has closed the stream
                cell.context.copy().run(print, text, end="", file=getattr(sys, stream))

    def display(self, message: Display | BarUpdate, starter: threading.Thread | None) -> None:
        """Publish a rich display or a progress bar. A child passes it on to its own parent."""
        if this_process.send_to_parent:
            this_process.send_to_parent(message)
            return
        cell = self._cell_for(starter)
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
                f"what a child process passed to display() cannot be shown "
                f"({describe_error(error)}). Give it data that JSON can hold.",
                starter,
            )

    def notify(self, text: str, starter: threading.Thread | None) -> None:
        self.show(0, Output("stderr", f"nbsafeloader: {text}\n"), starter)
