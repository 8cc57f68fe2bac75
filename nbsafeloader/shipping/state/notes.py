"""Tell a setting from a note that start-up has happened, such as `_registered = True`.

A comparison cannot, and a child that gets a note without its effects never makes them. So this
reads the library's code that assigns the name.
"""

from __future__ import annotations

import dis
import functools
import itertools
import re
import sys
from collections.abc import Iterator
from importlib.machinery import EXTENSION_SUFFIXES
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from nbsafeloader.objects import origins, paths
from nbsafeloader.shipping.code import modules
from nbsafeloader.shipping.state import parts, places
from nbsafeloader.shipping.state.differences import Difference
from nbsafeloader.shipping.state.parts import ABSENT

_BLANK = (ABSENT, None, 0, "", ("builtins", "bool", "False"))
# For an extension module, whose code cannot be read.
_SOUNDS_LIKE_A_NOTE = re.compile("initiali|regist|loaded|started|ready|installed", re.IGNORECASE)
_IN_A_TEST = ("LOAD_CONST", "LOAD_SMALL_INT", "COMPARE_OP", "IS_OP", "TO_BOOL", "UNARY_NOT")


class _Use(NamedTuple):
    """What one function does with a name."""

    assigns: bool
    from_argument: bool
    tests: bool


class Writers(NamedTuple):
    reaches: list[set[str]]  # for each, the names that it and its helpers use
    take_arguments: bool
    is_their_guard: bool  # they test it, and no other code looks at it


def may_be_a_note(found: Difference) -> bool:
    is_named = type(found.place[-1]) is str and type(found.value) in paths.ATOMS
    return is_named and found.before in _BLANK


def without_effects(found: list[Difference], stayed: list[Difference]) -> Iterator[Difference]:
    """The notes among one package's differences whose effects stay behind, or are not seen."""
    left = {places.name_at(each.place) for each in stayed}
    sent = {places.name_at(each.place) for each in found} - left
    for each in filter(may_be_a_note, found):
        name, writers = places.name_at(each.place), writers_of(each)
        if not writers.reaches:
            if _is_in_an_extension(each) and _SOUNDS_LIKE_A_NOTE.search(name):
                yield each
        elif not writers.take_arguments:
            is_of_machinery = all(reach & left for reach in writers.reaches)
            has_effects = any(reach & sent - {name} for reach in writers.reaches)
            if is_of_machinery or (writers.is_their_guard and not has_effects):
                yield each


def writers_of(found: Difference) -> Writers:
    if found.writers is None:
        name, code = places.name_at(found.place), _code_near(found)
        uses = {each: _use(each, name) for each in code if name in each.co_names + each.co_freevars}
        writers = [each for each, use in uses.items() if use.assigns]
        found.writers = Writers(
            [_reach(writer, code) for writer in writers],
            any(use.from_argument for use in uses.values()),
            all(use.assigns and use.tests for use in uses.values()),
        )
    return found.writers  # type: ignore[no-any-return]


def _is_in_an_extension(found: Difference) -> bool:
    file = str(parts.namespace(found.owner).get("__file__"))
    return file.endswith(tuple(EXTENSION_SUFFIXES))


def _code_near(found: Difference) -> list[CodeType]:
    """That of its module, of those beside it that this names, and of its owner's class."""
    package = found.place[0].partition(".")[0]
    held = list(origins.namespace_of(sys.modules.get(found.place[0])).values())
    for module in [each for each in held if type(each) is ModuleType]:
        held += list(vars(module).values()) if origins.within(module.__name__, (package,)) else ()
    kind = found.owner if issubclass(type(found.owner), type) else type(found.owner)
    own = [
        each for each in held if issubclass(type(each), type) and each.__module__ == found.place[0]
    ]
    for cls in [*own, *kind.__mro__]:
        held += list(vars(cls).values())
    code = itertools.chain.from_iterable(map(_code_in, held))
    # A constructor assigns every attribute of its instance.
    is_of_an_instance = not paths.is_code(found.owner)
    return [each for each in code if not (is_of_an_instance and each.co_name == "__init__")]


def _code_in(value: Any) -> Iterator[CodeType]:
    if type(value) is FunctionType:
        yield from modules.nested_code(value.__code__)
        if wrapped := vars(value).get("__wrapped__"):
            yield from _code_in(wrapped)
    elif type(value) in (staticmethod, classmethod, property):
        for function in parts.attributes(value).values():
            yield from _code_in(function)


@functools.lru_cache(maxsize=1024)
def _use(code: CodeType, name: str) -> _Use:
    arguments = {*code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]} - {"self", "cls"}
    assigns = from_argument = tests = has_argument = has_name = False
    for step in dis.get_instructions(code):
        verb = step.opname.partition("_")[0]
        operands = step.argval if type(step.argval) is tuple else (step.argval,)
        tests |= has_name and "JUMP_" in step.opname and "_IF_" in step.opname
        if step.opname not in _IN_A_TEST:
            has_name = verb == "LOAD" and name in operands
        if step.opname.startswith("LOAD_FAST"):
            has_argument |= not arguments.isdisjoint(operands)
        elif verb in ("STORE", "POP"):
            if verb == "STORE" and "FAST" not in step.opname and name in operands:
                assigns, from_argument = True, from_argument or has_argument
            has_argument = False
    return _Use(assigns, from_argument, tests)


def _reach(writer: CodeType, code: list[CodeType]) -> set[str]:
    helpers = [each for each in code if each.co_name in writer.co_names]
    return {name for each in (writer, *helpers) for name in each.co_names + each.co_freevars}
