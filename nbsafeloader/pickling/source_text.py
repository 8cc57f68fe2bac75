"""The text of the user's code: their cells, and the files of their modules."""

from __future__ import annotations

import ast
import functools
import itertools
import linecache
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from nbsafeloader.base.objects import code_analysis, object_graph, origins
from nbsafeloader.base.this_process import this_process
from nbsafeloader.pickling import modules

SPAWNABLE_COMMENT = "# %%spawnable\n"  # takes the place of that header, so lines keep their numbers
_AFTER_AT_SIGN = re.compile(r"(?<!\w)@(\w+|(?=[{%]|$))")
_SEARCHED_PARTS = 1000


def user_sources() -> Iterator[tuple[dict[str, Any], list[str]]]:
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
    with_signs = (text for text in user_texts() if "@" in text)
    return sorted({name for text in with_signs for name in _read(text).after_at_signs})


def set_from_outside() -> set[str]:
    """The attributes that the user's code sets on anything but `self`."""
    return {name for text in user_texts() for name in _read(text).set_from_outside}


def assigned_names() -> set[object]:
    """The attributes and constant keys that the user's code assigns to."""
    return {name for text in user_texts() for name in _read(text).last_names}


def dotted_targets() -> Iterator[tuple[dict[str, Any], list[str]]]:
    """Such as `library.options.level`, each with the globals of the code that assigns to it."""
    for namespace, lines in user_sources():
        yield from ((namespace, steps) for steps in _read("".join(lines)).dotted)


def assigned_by_cells() -> set[int]:
    """The ids of what lies where a cell has assigned into a module, or into one of its globals."""
    main, roots = origins.main_globals(), set[int]()
    for module in map(sys.modules.get, {*origins.user_modules()}.difference(origins.MAIN_NAMES)):
        roots.update(map(id, [module, *origins.namespace_of(module).values()]))

    def read(node: ast.expr) -> Any:
        match node:
            case ast.Name(name) if id(main.get(name)) in roots:
                return main.get(name)
            case ast.Attribute(owner, key) | ast.Subscript(owner, ast.Constant(key)):
                parts = object_graph.all_parts(read(owner), _SEARCHED_PARTS)
                return next(
                    (p for (_, at), p in parts if type(at) is type(key) and at == key), None
                )
        return None

    cells = ("".join(lines) for namespace, lines in user_sources() if namespace is main)
    assigned = [read(target) for text in cells for target in _read(text).targets]
    return {
        *map(id, object_graph.nearest_objects({"": assigned}, _SEARCHED_PARTS, through_code=False))
    }


@dataclass
class _SourceFacts:
    after_at_signs: set[str] = field(default_factory=set)
    set_from_outside: set[str] = field(default_factory=set)
    targets: list[ast.expr] = field(default_factory=list)  # of values other than constants
    last_names: set[object] = field(default_factory=set)
    dotted: list[list[str]] = field(default_factory=list)


def user_texts() -> Iterator[str]:
    return ("".join(lines) for _, lines in user_sources())


@functools.lru_cache(maxsize=4096)
def _read(text: str) -> _SourceFacts:
    found, given_a_constant = _SourceFacts(), list[ast.expr]()
    for node in ast.walk(code_analysis.parse_source(text)):
        match node:
            case ast.Constant(str(literal)):
                found.after_at_signs.update(_AFTER_AT_SIGN.findall(literal))
            case ast.Call(ast.Name("setattr"), [_, ast.Constant(str(name)), _]):
                found.set_from_outside.add(name)
            case ast.Assign(targets, ast.Constant()):
                given_a_constant += targets
            case ast.Subscript(_, ast.Constant(key), ast.Store()):
                found.targets.append(node)
                found.last_names.add(key)
            case ast.Attribute(_, name, ast.Store()):
                found.targets.append(node)
                found.last_names.add(name)
                if (steps := ast.unparse(node).split(".")) != ["self", name]:
                    found.set_from_outside.add(name)
                if all(map(str.isidentifier, steps)):
                    found.dotted.append(steps)
    found.targets = [*{*found.targets}.difference(given_a_constant)]
    return found


def cell_texts() -> dict[int, str]:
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
    if cell_texts().get(number, "").startswith(SPAWNABLE_COMMENT.strip()):
        return 0
    typed = origins.main_globals().get(f"_i{number}")
    rows = typed.splitlines() if type(typed) is str else []
    return len(list(itertools.takewhile(lambda row: row.strip()[:2] in ("", "%%"), rows)))
