"""Children's output, on its way into the cell that is running."""

from __future__ import annotations

import contextlib
import contextvars
import sys

from nbsafeloader.processes.allowance import Allowance
from nbsafeloader.processes.protocol import Output


class _Cell:
    def __init__(self) -> None:
        # ipykernel decides by a context variable which cell a write belongs to.
        self.context = contextvars.copy_context()
        self.allowances = {"stdout": Allowance(), "stderr": Allowance()}
        self.unfinished_line_of: dict[str, int] = {}


class CellOutput:
    """The main thread begins each cell, and the listener writes to it."""

    def __init__(self) -> None:
        self._cell = _Cell()

    def begin_cell(self) -> None:
        self._cell = _Cell()

    def show(self, pid: int, output: Output) -> None:
        cell, stream = self._cell, output.stream
        if text := cell.allowances[stream].admit(output.text):
            if cell.unfinished_line_of.pop(stream, pid) != pid and not text.startswith("\r"):
                text = f"\n{text}"
            if not text.endswith("\n"):
                cell.unfinished_line_of[stream] = pid
            with contextlib.suppress(OSError, ValueError):  # the user has closed the stream
                cell.context.copy().run(print, text, end="", file=getattr(sys, stream))

    def notify(self, text: str) -> None:
        self.show(0, Output("stderr", f"nbsafeloader: {text}\n"))
