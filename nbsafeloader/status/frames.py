"""The user's own line in a stack, be that a live one or a traceback's text.

The call at a place in compiled code. A function in C has no frame that would name it.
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

from nbsafeloader.base.objects import origins
from nbsafeloader.base.this_process import this_process
from nbsafeloader.pickling import modules, source_text
from nbsafeloader.pickling.source_lines import SourceDocument

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_PASSING = os.path.join(_OURS, "base", "patches.py"), os.path.join(_OURS, "loaders", "samples.py")
_PLACE = re.compile(r'File "([^"\n]+)", line (\d+)')
_FRAME = re.compile(rf"^  {_PLACE.pattern}, in (.*)\n?(?:    .*\n)*", re.MULTILINE)
_MESSAGE_LINES = 8


class Frame(NamedTuple):
    file: str
    line: int
    function: str

    @property
    def place(self) -> str:
        """As a traceback has it. Only the notebook knows the cell, and `name_cells` puts it in."""
        where = f'File "{self.file}"' if _is_users(self.file) else _module(self.file)
        return f"{where}, line {self.line}, in {self.function}"

    @property
    def code(self) -> str:
        return linecache.getline(self.file, self.line).strip()[:200]

    def __str__(self) -> str:
        return f"{self.place}: {self.code}".removesuffix(": ")


def job_frames(innermost_first: Iterable[Frame]) -> list[Frame]:
    """Beyond a process's start lie, after a fork, the frames of the cell that started it."""
    return list(itertools.takewhile(lambda frame: frame.function != "_bootstrap", innermost_first))


def innermost_user_frame(innermost_first: list[Frame]) -> Frame | None:
    return next((frame for frame in innermost_first if _is_users(frame.file)), None)


def most_relevant_frame(innermost_first: list[Frame]) -> Frame | None:
    """The user's or, as in a dataset that is all a library's, the innermost that is not ours."""
    others = (frame for frame in innermost_first if not frame.file.startswith((_OURS, "<")))
    return innermost_user_frame(innermost_first) or next(others, None)


def library_call_under(line: Frame, innermost_first: list[Frame]) -> str:
    """The library function that the line has called, and the one that this has come to."""
    inside = innermost_first[: innermost_first.index(line)]
    inside = [frame for frame in inside if not frame.file.startswith((_OURS, "<"))]
    ends = inside[-1:] + inside[:1]
    return " > ".join(dict.fromkeys(f"{_module(each.file)}.{each.function}" for each in ends))


def summarise_traceback(trace: str) -> str:
    """The user's line and the message, of the last exception in a traceback."""
    last = trace.rpartition("Traceback (most recent call last):\n")[2]
    if (line := most_relevant_frame(_parse(last)[::-1])) is None:
        return name_cells(trace.strip())
    *_, innermost = _FRAME.finditer(last)
    message = last[innermost.end() :].strip().splitlines()[:_MESSAGE_LINES]
    return name_cells("\n".join([str(line), *message]))


def tidy_traceback(trace: str) -> str:
    """With cells by name, and without the frames that only pass a call on."""
    return name_cells(_FRAME.sub(lambda frame: frame[0] * (frame[1] not in _PASSING), trace))


def name_cells(text: str) -> str:
    def name(found: re.Match[str]) -> str:
        document = _cell_of(found[1], this_process.cell_number)
        return document.place(int(found[2])) if document else found[0]

    return _PLACE.sub(name, text)


def running_cell() -> str:
    """Such as In[3]. Only the notebook can tell."""
    return _latest_cell(this_process.cell_number)


@functools.lru_cache(maxsize=1)
def _latest_cell(_cells_run: int) -> str:
    numbers = source_text.cell_texts()
    return f"In[{max(numbers)}]" if numbers else ""


def _parse(text: str) -> list[Frame]:
    return [Frame(file, int(line), function) for file, line, function in _FRAME.findall(text)]


@functools.lru_cache(maxsize=64)
def _cell_of(file: str, _cells_run: int) -> SourceDocument | None:
    document = SourceDocument.of_file(file)
    return document if document.name.startswith("Cell In[") else None


@functools.lru_cache(maxsize=1024)
def _is_users(file: str) -> bool:
    if file.startswith("<") and not file.startswith("<ipython"):  # a library has generated it
        return False
    is_own_file = os.path.isfile(file) and not (
        file.startswith(_OURS) or origins.is_installed(file)
    )
    return is_own_file or modules.cell_source(file) is not None


@functools.lru_cache(maxsize=256)
def _module(file: str) -> str:
    folders = (folder for folder in map(str, sys.path) if file.startswith(folder + os.sep))
    inside = file.removeprefix(max(folders, key=len, default=os.path.dirname(file)) + os.sep)
    return os.path.splitext(inside)[0].replace(os.sep, ".").removesuffix(".__init__")


_NAME_AT_THE_END = re.compile(rb"[\w.]*$")


@functools.lru_cache(maxsize=256)
def callee_at(code: CodeType, offset: int) -> str:
    """As it is written, such as `cv2.imread`. Python 3.10 keeps no columns, and gives nothing."""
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
