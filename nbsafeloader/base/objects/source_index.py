"""The one place that finds source code, parses it, and names it as the user sees it.

A cell has no file: IPython keeps its text in `linecache`, and its number in `__main__`. This module
hides that difference. It works in any process, but a child knows only the cells whose code it was
sent. Syntax trees are large, so callers cache their own answers, and not the trees.
"""

from __future__ import annotations

import ast
import functools
import inspect
import itertools
import linecache
import re
import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType
from typing import Any

from nbsafeloader.base.objects import origins
from nbsafeloader.base.this_process import this_process

# Takes the place of a cell's `%%spawnable` header, so that its lines keep their numbers.
SPAWNABLE_COMMENT = "# %%spawnable\n"


def text_of(filename: str) -> str:
    """Return the text of a file or a cell, given its `co_filename`, or "" if there is none."""
    return "".join(linecache.getlines(filename))


def user_sources() -> Iterator[tuple[dict[str, Any], str]]:
    """Yield the globals and the text of each module of the user's, and of each cell."""
    for name in origins.user_modules():
        namespace = origins.namespace_of(sys.modules[name])
        if type(file := namespace.get("__file__")) is str:
            yield namespace, text_of(file)
    if this_process.interactive:
        for lines in filter(None, map(cell_source, list(linecache.cache))):
            yield origins.main_globals(), "".join(lines)


def user_texts() -> Iterator[str]:
    return (text for _, text in user_sources())


def cell_source(filename: str) -> list[str] | None:
    """Return the lines of code that has no file to read them from, such as a cell, or None."""
    dated = vars(linecache).get("_ipython_cache", {})  # IPython 7 gives its cells a time
    entry: Any = dated.get(filename) or linecache.cache.get(filename, ())
    return entry[2] if len(entry) == 4 and (entry[1] is None or filename in dated) else None


def add_cell_source(filename: str, lines: list[str]) -> None:
    # No modification time, so that linecache never looks for the file.
    linecache.cache[filename] = sum(map(len, lines)), None, lines, filename


def cell_texts() -> dict[int, str]:
    """Return the cells that have run, by number, oldest first, with magics translated.

    IPython's list of inputs leaves some cells out, so the numbers are those of its `_i7` and so on.
    """
    names = list(namespace := origins.main_globals())
    numbers = sorted(int(name[2:]) for name in names if re.fullmatch(r"_i\d+", str(name)))
    history = namespace.get("_ih")
    texts = list(history) if type(history) is list else []
    return dict(reversed(list(zip(reversed(numbers), reversed(texts), strict=False))))


def parse(source: str) -> ast.Module:
    """Parse `source` without warnings, and return an empty module if it is invalid.

    That happens for a cell that failed, or a file that has been edited since it ran.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the user saw any warnings when it was compiled
        try:
            return ast.parse(source)
        except (SyntaxError, ValueError):
            return ast.Module([], [])


@functools.lru_cache(maxsize=256)
def parse_function(code: CodeType) -> ast.Module:
    """Parse a function's own source. The module is empty if that source is not found."""
    try:
        source = inspect.getsource(code)
    except (OSError, SyntaxError):
        return ast.Module([], [])
    if not source[0].isspace():
        return parse(source)
    # Dedenting would fail on a string literal with less indentation than the function.
    match parse(f"if 1:\n{source}").body:
        case [ast.If(body=body)]:
            return ast.Module(body, [])
    return ast.Module([], [])


def byte_lines(text: str) -> list[bytes]:
    """Split text as `ast` does: its columns count bytes, and a form feed ends no line."""
    return text.encode().splitlines(keepends=True)


@dataclass(frozen=True)
class SourceDocument:
    """A cell or a file, with the name and the line numbers that the user sees."""

    name: str
    lines_above: int = 0  # typed before a cell's code, and not counted by `ast`
    typed: str | None = None  # a cell's text, before IPython translated it

    @classmethod
    def of_cell(cls, number: int) -> SourceDocument:
        typed = origins.main_globals().get(f"_i{number}")
        return cls(f"Cell In[{number}]", _lines_above(number), str(typed))

    @classmethod
    def of_file(cls, file: str) -> SourceDocument:
        """Return the document for a `co_filename`. For a cell, that is its latest run."""
        if (rows := cell_source(file)) is None:
            return cls(file)
        text, cells = "".join(rows).strip().splitlines(), cell_texts()
        runs = [number for number, cell in cells.items() if cell.strip().splitlines() == text]
        return cls.of_cell(runs[-1]) if runs else cls("its cell")

    def shows(self, first: int, rows: list[bytes]) -> bool:
        """Whether the user sees `rows` from line `first`. IPython may dedent or join lines."""
        if self.typed is None:
            return True
        seen = byte_lines(self.typed)[first - 1 + self.lines_above :][: len(rows)]
        return [*map(bytes.rstrip, seen)] == [*map(bytes.rstrip, rows)]

    def place(self, first: int, last: int | None = None) -> str:
        """Return a text such as "Cell In[3], line 4"."""
        start, end = first + self.lines_above, (last or first) + self.lines_above
        return f"{self.name}, " + (f"line {start}" if start == end else f"lines {start} to {end}")


def _lines_above(number: int) -> int:
    """Count the lines that a cell, as typed, has before its code: blank ones, and a %%magic."""
    if cell_texts().get(number, "").startswith(SPAWNABLE_COMMENT.strip()):
        return 0
    typed = origins.main_globals().get(f"_i{number}")
    rows = typed.splitlines() if type(typed) is str else []
    return len(list(itertools.takewhile(lambda row: row.strip()[:2] in ("", "%%"), rows)))
