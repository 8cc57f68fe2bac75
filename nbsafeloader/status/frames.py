"""Find the user's own line in a live stack or in a traceback's text, and name it by its cell.

Children use this on their stacks. Only the notebook's process can put in the names of cells.
"""

from __future__ import annotations

import functools
import itertools
import linecache
import os
import re
import sys
from collections.abc import Iterable
from types import CodeType
from typing import Any, NamedTuple

from nbsafeloader.base.objects import origins, source_index
from nbsafeloader.base.objects.source_index import SourceDocument
from nbsafeloader.base.this_process import this_process

_OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
# Files whose frames only pass a call on.
_PASS_THROUGH_FILES = (
    os.path.join(_OUR_FOLDER, "base", "patches.py"),
    os.path.join(_OUR_FOLDER, "loaders", "sample_tracker.py"),
)
_PLACE = re.compile(r'File "([^"\n]+)", line (\d+)')
_FRAME = re.compile(rf"^  {_PLACE.pattern}, in (.*)\n?(?:    .*\n)*", re.MULTILINE)
_MESSAGE_LINES = 8
_NAME_AT_THE_END = re.compile(rb"[\w.]*$")


class Frame(NamedTuple):
    """One frame of a stack, as plain data."""

    file: str
    line: int
    function: str

    @property
    def place(self) -> str:
        """The file, line and function as in a traceback. `name_cells` can put the cell in."""
        where = f'File "{self.file}"' if _is_user_file(self.file) else _module_name(self.file)
        return f"{where}, line {self.line}, in {self.function}"

    @property
    def code(self) -> str:
        return linecache.getline(self.file, self.line).strip()[:200]

    def __str__(self) -> str:
        return f"{self.place}: {self.code}".removesuffix(": ")


def job_frames(innermost_first: Iterable[Frame]) -> list[Frame]:
    """Return the frames inside `Process._bootstrap`.

    After a fork, the frames outside it are those of the cell that started the process.
    """
    return list(itertools.takewhile(lambda frame: frame.function != "_bootstrap", innermost_first))


def innermost_user_frame(innermost_first: list[Frame]) -> Frame | None:
    return next((frame for frame in innermost_first if _is_user_file(frame.file)), None)


def most_relevant_frame(innermost_first: list[Frame]) -> Frame | None:
    """Return the user's innermost frame, or else the innermost frame of a library.

    A dataset that comes from a library has no frame of the user's.
    """
    others = (frame for frame in innermost_first if not frame.file.startswith((_OUR_FOLDER, "<")))
    return innermost_user_frame(innermost_first) or next(others, None)


def library_call_under(line: Frame, innermost_first: list[Frame]) -> str:
    """Name the library function that `line` called, and the innermost one: "a > b"."""
    inside = innermost_first[: innermost_first.index(line)]
    inside = [frame for frame in inside if not frame.file.startswith((_OUR_FOLDER, "<"))]
    ends = inside[-1:] + inside[:1]
    return " > ".join(dict.fromkeys(f"{_module_name(each.file)}.{each.function}" for each in ends))


def summarise_traceback(trace: str) -> str:
    """Return the user's line and the message of the last exception in a traceback."""
    last = trace.rpartition("Traceback (most recent call last):\n")[2]
    stack = [Frame(file, int(row), function) for file, row, function in _FRAME.findall(last)]
    if (line := most_relevant_frame(stack[::-1])) is None:
        return name_cells(trace.strip())
    *_, innermost = _FRAME.finditer(last)
    message = last[innermost.end() :].strip().splitlines()[:_MESSAGE_LINES]
    return name_cells("\n".join([str(line), *message]))


def tidy_traceback(trace: str) -> str:
    """Name the cells in a traceback, and remove our frames that only pass a call on."""
    return name_cells(
        _FRAME.sub(lambda frame: frame[0] * (frame[1] not in _PASS_THROUGH_FILES), trace)
    )


def name_cells(text: str) -> str:
    """Replace each `File "...", line N` that lies in a cell by `Cell In[3], line N`."""

    def name(found: re.Match[str]) -> str:
        document = _cell_of(found[1], this_process.cell_number)
        return document.place(int(found[2])) if document else found[0]

    return _PLACE.sub(name, text)


def running_cell() -> str:
    """Return a name such as In[3], or "" outside the notebook's process."""
    return _latest_cell(this_process.cell_number)


@functools.lru_cache(maxsize=1)
def _latest_cell(_cells_run: int) -> str:
    """Return the name of the newest cell. `_cells_run` only renews the cache."""
    numbers = source_index.cell_texts()
    return f"In[{max(numbers)}]" if numbers else ""


@functools.lru_cache(maxsize=64)
def _cell_of(file: str, _cells_run: int) -> SourceDocument | None:
    """Return the cell that has this file name, if any. `_cells_run` only renews the cache."""
    document = SourceDocument.of_file(file)
    return document if document.name.startswith("Cell In[") else None


@functools.lru_cache(maxsize=1024)
def _is_user_file(file: str) -> bool:
    if file.startswith("<") and not file.startswith("<ipython"):  # code that a library generated
        return False
    is_own_file = os.path.isfile(file) and not (
        file.startswith(_OUR_FOLDER) or origins.is_installed(file)
    )
    return is_own_file or source_index.cell_source(file) is not None


@functools.lru_cache(maxsize=256)
def _module_name(file: str) -> str:
    folders = (folder for folder in map(str, sys.path) if file.startswith(folder + os.sep))
    inside = file.removeprefix(max(folders, key=len, default=os.path.dirname(file)) + os.sep)
    return os.path.splitext(inside)[0].replace(os.sep, ".").removesuffix(".__init__")


@functools.lru_cache(maxsize=256)
def callee_at(code: CodeType, offset: int) -> str:
    """Return what the instruction at `offset` calls, as it is written, such as `cv2.imread`.

    A function in C has no frame that would name it. Python 3.10 keeps no columns, and gives "".
    """
    positions: Any = getattr(code, "co_positions", tuple)()
    position: Any = next(itertools.islice(positions, max(offset, 0) // 2, None), (None,))
    if None in position:
        return ""
    first, last, start, end = position
    rows = [linecache.getline(code.co_filename, row).encode() for row in range(first, last + 1)]
    text = b"".join([*rows[:-1], rows[-1][:end]])[start:]
    depth = 0
    for at in reversed(range(len(text)) if text.endswith(b")") else ()):
        depth += (text[at] == ord(")")) - (text[at] == ord("("))
        if not depth:
            return next(_NAME_AT_THE_END.finditer(text[:at]))[0].decode()
    return ""
