"""The text of the user's code: their cells, and the files of their modules."""

from __future__ import annotations

import ast
import functools
import itertools
import linecache
import re
import sys
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

from nbsafeloader.base.this_process import this_process
from nbsafeloader.objects import origins
from nbsafeloader.shipping.code import modules

_AFTER_AT_SIGN = re.compile(r"(?<!\w)@(\w+|(?=[{%]|$))")


def of_all() -> Iterator[tuple[dict[str, Any], list[str]]]:
    """Each with its globals. A child knows only the cells whose code it was sent."""
    for name in origins.user_modules():
        namespace = origins.namespace_of(sys.modules[name])
        if type(file := namespace.get("__file__")) is str:
            yield namespace, linecache.getlines(file)
    if this_process.interactive:
        for lines in filter(None, map(modules.cell_source, list(linecache.cache))):
            yield origins.main_globals(), lines


def names_after_at_signs() -> list[str]:
    """Those in the user's string literals. The name is "" if code fills it in, as in f"@{name}"."""
    with_signs = (text for text in texts() if "@" in text)
    return sorted({name for text in with_signs for name in _read(text).after_at_signs})


def assigns_from_outside(attribute: str) -> bool:
    """Whether the user's code sets that attribute on anything but `self`."""
    return any(attribute in _read(text).assigned for text in texts() if attribute in text)


class _Reading(NamedTuple):
    after_at_signs: set[str]
    assigned: set[str]


def texts() -> Iterator[str]:
    return ("".join(lines) for _, lines in of_all())


@functools.lru_cache(maxsize=2048)
def _read(text: str) -> _Reading:
    found = _Reading(set(), set())
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # it was warned of when it was compiled
            nodes = ast.walk(ast.parse(text))
    except (SyntaxError, ValueError):  # a cell that failed, or a file that has changed
        return found
    for node in nodes:
        match node:
            case ast.Constant(str(literal)):
                found.after_at_signs.update(_AFTER_AT_SIGN.findall(literal))
            case ast.Attribute(ast.Name("self")):
                pass
            case ast.Attribute(_, name, ast.Store()):
                found.assigned.add(name)
            case ast.Call(ast.Name("setattr"), [_, ast.Constant(str(name)), _]):
                found.assigned.add(name)
    return found


def of_cells() -> dict[int, str]:
    """By number, oldest first, with magics translated.

    IPython's list of inputs leaves some cells out, so the numbers are those of its `_i7` and so on.
    """
    names = list(namespace := origins.main_globals())
    numbers = sorted(int(name[2:]) for name in names if re.fullmatch(r"_i\d+", str(name)))
    history = namespace.get("_ih")
    texts = list(history) if type(history) is list else []
    return dict(reversed(list(zip(reversed(numbers), reversed(texts), strict=False))))


def lines_above(number: int) -> int:
    """How many lines a cell has, as it was typed, before its code: blank ones, and a %%magic."""
    typed = origins.main_globals().get(f"_i{number}")
    rows = typed.splitlines() if type(typed) is str else []
    return len(list(itertools.takewhile(lambda row: row.strip()[:2] in ("", "%%"), rows)))
