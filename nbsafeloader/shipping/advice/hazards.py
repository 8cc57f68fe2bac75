"""Signs that an object made again in each worker would damage a file, or give other data."""

from __future__ import annotations

import ast
import os
import re
from typing import Any

from nbsafeloader.objects import attributes, origins
from nbsafeloader.shipping.advice import lines
from nbsafeloader.shipping.advice.lines import Scope, chain_of, last_name
from nbsafeloader.shipping.advice.usage import Usage, Use

_WRITER = re.compile("(?i)writ|sink|logg|recorder|popen|out(put)?_?(stream|file)")
_WRITING = re.compile(
    "(?i)(write|insert|put|commit|flush|truncate|dump|log|save|export)[_ a-z]*|"
    "to_(csv|parquet|json|file|disk|sql|netcdf)"
)
_WRITING_MODE = re.compile(r"[wax][btchuzs0-9+]*([:|]\w*)?|r[bt]?\+[bts]?|rw\w?|update|append")
_WRITING_QUERY = re.compile(r"(?i)\s*(create|insert|update|delete|drop|alter|copy)\s")
_NEXT_IN_LINE = re.compile("(?i)read(line|_next.*)?|next.*|grab|recv|decode|fetch(one|many)")


def may_write(usage: Usage) -> bool:
    subject, held = usage.subject, attributes.held_by(usage.subject)
    if _WRITER.search(type(subject).__name__) or _is_writing_mode(held.get("mode")):
        return True
    if hasattr(type(subject), "writable") and subject.writable() is True:
        return True
    if any(_WRITING.fullmatch(last_name(call)) for use in usage.uses for call in _calls_on(use)):
        return True
    making = ((use, n) for use in usage.uses if use.is_store for n in ast.walk(use.statement))
    return any(_call_may_write(use.scope, n) for use, n in making if isinstance(n, ast.Call))


def is_read_in_sequence(usage: Usage) -> bool:
    iterable, kind = origins.look_up("torch.utils.data", "IterableDataset"), type(usage.subject)
    calls = [call for use in usage.uses for call in _calls_on(use)]
    is_stepped = any(_NEXT_IN_LINE.fullmatch(last_name(call)) and _is_bare(call) for call in calls)
    is_placed = any(re.match("(?i)se(ek|t)", last_name(call)) for call in calls)
    is_iterated = issubclass(type(usage.owner), iterable or ())
    return is_stream(kind) or (is_stepped and not is_placed) or is_iterated


def is_stream(kind: type) -> bool:
    """One that can also be indexed, as a PyTables array can, need not be read in order."""
    return hasattr(kind, "__next__") and not (hasattr(kind, "seek") or hasattr(kind, "__getitem__"))


def _calls_on(use: Use) -> list[ast.Call]:
    """Those of its methods, of its parts' methods, and of functions that are given it."""
    calls = (each for each in use.around if isinstance(each, ast.Call))
    return [
        call
        for call in calls
        if use.node in (*chain_of(call.func), *call.args, *(each.value for each in call.keywords))
    ]


def _is_bare(call: ast.Call) -> bool:
    return last_name(call) == "next" or all(type(each) is ast.Constant for each in call.args)


def _call_may_write(scope: Scope, call: ast.Call) -> bool:
    """A mode that cannot be read here may be any."""
    given = [(last_name(each), each) for each in call.args]
    given += [(each.arg or "", each.value) for each in call.keywords]
    is_plain_connection = last_name(call) == "connect" and "only" not in ast.unparse(call)
    for position, (name, node) in enumerate(given):
        value = node.value if isinstance(node, ast.Constant) else scope.value_of(node)
        if isinstance(node, ast.JoinedStr):
            value = getattr(node.values[0], "value", None)
        if type(value) is str and _WRITING_QUERY.match(value):
            return True
        if type(value) is str and is_plain_connection and os.path.isfile(value):
            return True
        if (position or name == "mode") and _is_writing_mode(value):
            return True
        if (name == "mode" and value is lines.UNKNOWN) or (
            _WRITER.search(name) and value is not False
        ):
            return True
    return bool(_WRITER.search(last_name(call)) or _WRITING.fullmatch(last_name(call)))


def _is_writing_mode(value: Any) -> bool:
    return type(value) is str and bool(_WRITING_MODE.fullmatch(value))
