"""The names that a piece of code uses, read from its bytecode."""

from __future__ import annotations

import dis
import functools
import itertools
import re
from dataclasses import dataclass
from types import CodeType

_GLOBAL_OPERATIONS = {
    "LOAD_GLOBAL",
    "STORE_GLOBAL",
    "DELETE_GLOBAL",
    "LOAD_NAME",
    "LOAD_FROM_DICT_OR_GLOBALS",
}
_LOOKUPS = {"globals", "eval", "exec", "__main__"}
_UNPICKLERS = {"load", "loads", "read_pickle", "load_from_checkpoint"}
_EVALUATORS = ("eval", "evaluate")  # pandas' and numexpr's, which read their caller's globals


@dataclass(frozen=True)
class Names:
    globals: tuple[str, ...]
    mentioned: frozenset[str]
    imports: tuple[tuple[int, str], ...]  # how many leading dots, and the rest
    assigns_globals: bool
    evaluated: tuple[str, ...]  # the words in a text such as that of pd.eval("x > LIMIT")

    @property
    def looks_up_by_name(self) -> bool:
        return (
            not _LOOKUPS.isdisjoint(self.globals)
            or (0, "__main__") in self.imports
            or {"sys", "modules"} <= self.mentioned
        )

    @property
    def may_query(self) -> bool:
        return not self.mentioned.isdisjoint(("query", "eval"))

    @property
    def may_unpickle(self) -> bool:
        return not _UNPICKLERS.isdisjoint(self.mentioned)


@functools.lru_cache(maxsize=8192)
def used_by(code: CodeType) -> Names:
    found: dict[str, None] = {}
    mentioned, imports, evaluated = set(code.co_names), [], list[str]()
    instructions = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for index, step in enumerate(instructions):
        if step.opname in _GLOBAL_OPERATIONS:
            found[step.argval] = None
        elif step.opname == "IMPORT_NAME":
            level, members = (earlier.argval for earlier in instructions[index - 2 : index])
            imports.append((level, step.argval))
            if isinstance(members, tuple):
                imports += [(level, f"{step.argval}.{name}".lstrip(".")) for name in members]
    loads = (step for step in instructions if step.opname != "PUSH_NULL")
    for called, first in itertools.pairwise(loads):
        if first.opname == "LOAD_CONST" != called.opname and called.argval in _EVALUATORS:
            evaluated += re.findall(r"\w+", first.argval) if type(first.argval) is str else ()
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            inner = used_by(constant)
            found.update(dict.fromkeys(inner.globals))
            mentioned |= inner.mentioned
            imports += inner.imports
            evaluated += inner.evaluated
    assigns = any(step.opname == "STORE_GLOBAL" for step in instructions)
    return Names(tuple(found), frozenset(mentioned), tuple(imports), assigns, tuple(evaluated))
