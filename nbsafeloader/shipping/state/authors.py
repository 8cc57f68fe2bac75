"""Who assigns a name. It settles only what a comparison cannot see."""

from __future__ import annotations

import dis
import functools
import itertools
import linecache
import re
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

from nbsafeloader.base.this_process import this_process
from nbsafeloader.objects import origins, paths
from nbsafeloader.shipping.code import modules
from nbsafeloader.shipping.state import parts, places
from nbsafeloader.shipping.state.differences import Difference
from nbsafeloader.shipping.state.parts import ABSENT

_STORES = ("STORE_GLOBAL", "STORE_ATTR", "STORE_DEREF")
_BLANK = (ABSENT, None, 0, "", ("builtins", "bool", "False"))
_ASSIGNMENT = re.compile(r"""(?:\.(\w+)|\[["']([^"']+)["']\])\s*[-+*/|]?=(?!=)""")


def may_be_a_note(found: Difference) -> bool:
    """Such as `_started = True`."""
    is_named = type(found.place[-1]) is str and type(found.value) in paths.ATOMS
    return is_named and found.before in _BLANK


def notes_on(stayed: list[Difference], found: list[Difference]) -> Iterator[Difference]:
    """Those that only code which also handles what `stayed` assigns, and not from an argument.

    The child would take them to mean that it has that machinery.
    """
    left: dict[str, set[str]] = {}
    for each in stayed:
        left.setdefault(each.place[0], set()).add(places.name_at(each.place))
    for each in found:
        if each.place[0] in left and may_be_a_note(each):
            code, name = _code_near(each), places.name_at(each.place)
            writers = [function for function in code if _stores(function, name)]
            is_given = any("argument" in _stores(function, name) for function in writers)
            if (
                writers
                and not is_given
                and all(_reach(writer, code) & left[each.place[0]] for writer in writers)
            ):
                yield each


def is_assigned_by_its_library(found: Difference) -> bool:
    return any(_stores(function, found.place[-1]) for function in _code_near(found))


def names_assigned_by_the_user() -> set[str]:
    """The last attribute or key of each target in their source."""
    files = [
        origins.namespace_of(sys.modules[name]).get("__file__") for name in origins.user_modules()
    ]
    sources = [linecache.getlines(file) for file in files if isinstance(file, str)]
    if this_process.interactive:
        sources += filter(None, map(modules.cell_source, list(linecache.cache)))
    return {"".join(match) for lines in sources for match in _ASSIGNMENT.findall("".join(lines))}


def _code_near(found: Difference) -> list[CodeType]:
    """That of its module, and of its owner's class. A constructor assigns everything."""
    kind = found.owner if issubclass(type(found.owner), type) else type(found.owner)
    held = list(origins.namespace_of(sys.modules.get(found.place[0])).values())
    own = [
        each for each in held if issubclass(type(each), type) and each.__module__ == found.place[0]
    ]
    for cls in dict.fromkeys([*own, *kind.__mro__]):
        held += list(vars(cls).values())
    code = itertools.chain.from_iterable(map(_code_in, held))
    return [each for each in code if each.co_name != "__init__"]


def _code_in(value: Any) -> Iterator[CodeType]:
    if type(value) is FunctionType:
        yield from modules.nested_code(value.__code__)
        if wrapped := vars(value).get("__wrapped__"):
            yield from _code_in(wrapped)
    elif type(value) in (staticmethod, classmethod, property):
        for function in parts.attributes(value).values():
            yield from _code_in(function)


def _stores(code: CodeType, name: str) -> frozenset[str]:
    return _sources_of(code, name) if name in code.co_names + code.co_freevars else frozenset()


@functools.lru_cache(maxsize=1024)
def _sources_of(code: CodeType, name: str) -> frozenset[str]:
    """For each assignment to `name`, whether it reads an "argument", or only "other" things."""
    arguments = set(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]) - {"self", "cls"}
    found, reads_an_argument = set(), False
    for step in dis.get_instructions(code):
        if step.opname.startswith("LOAD_FAST"):
            names = step.argval if type(step.argval) is tuple else [step.argval]
            reads_an_argument |= not arguments.isdisjoint(names)
        elif step.opname.startswith(("STORE_", "POP_")):
            if step.opname in _STORES and step.argval == name:
                found.add("argument" if reads_an_argument else "other")
            reads_an_argument = False
    return frozenset(found)


def _reach(writer: CodeType, code: list[CodeType]) -> set[str]:
    """The names that it uses, and that the helpers which it calls use."""
    helpers = [each for each in code if each.co_name in writer.co_names]
    return {name for each in (writer, *helpers) for name in each.co_names + each.co_freevars}
