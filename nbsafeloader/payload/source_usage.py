"""Find the lines of the user's source that mention an object.

It goes by names, and rather finds too many: a line too many only withholds an edit.

Signs that an object made again in each worker would damage a file, or give other data.
"""

from __future__ import annotations

import ast
import functools
import linecache
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from types import FunctionType, ModuleType
from typing import Any

from nbsafeloader.base.objects import attributes, origins
from nbsafeloader.base.objects.object_graph import Route
from nbsafeloader.pickling import source_lines
from nbsafeloader.pickling.problem_paths import CONTAINERS
from nbsafeloader.pickling.source_lines import SourceDocument, SourceScope, access_chain, last_name

_OUTPUT_NAME = re.compile(r"_+\d*")  # IPython's, for what a cell has shown


@dataclass(frozen=True, eq=False)
class Use:
    """A name or an attribute, at one place."""

    source: SourceScope  # its whole cell or file
    node: ast.Name | ast.Attribute
    around: tuple[ast.AST, ...]  # outermost first

    @functools.cached_property
    def class_name(self) -> str | None:
        return next((each.name for each in self.around[::-1] if type(each) is ast.ClassDef), None)

    @functools.cached_property
    def scope(self) -> SourceScope:
        """Its method or outermost function, or else its cell or file."""
        found = self.source
        for outer, inner in zip(self.around, self.around[1:], strict=False):
            if type(outer) is ast.ClassDef:
                found = self.source
            elif type(outer) is ast.FunctionDef and inner in outer.body and not found.is_method:
                found = replace(self.source, node=outer)
        return found

    @property
    def function_name(self) -> str | None:
        return getattr(self.scope.node, "name", None)

    @property
    def statement(self) -> ast.stmt:
        return next(each for each in reversed(self.around) if isinstance(each, ast.stmt))

    @property
    def is_store(self) -> bool:
        return not isinstance(self.node.ctx, ast.Load)

    @property
    def is_unconditional(self) -> bool:
        """Whether no block, such as `if`, `try` or `with`, lies between it and its scope."""
        return self.statement in self.scope.node.body

    def __str__(self) -> str:
        row = source_lines.byte_lines(self.source.text)[self.node.lineno - 1].decode().strip()
        return f"{self.source.document.place(self.node.lineno)}: {row[:200]}"


class Usage:
    """What the source shows of the object at the end of a route."""

    def __init__(self, route: Route) -> None:
        self.subject, named = route[-1][1], len(route) - 1
        while named > 1 and issubclass(type(route[named - 1][1]), CONTAINERS):
            named -= 1  # an item has no name, but its container has
        self.owner = route[named - 1][1] if named else None
        form, name = route[named][0][1]
        is_attribute = form == ".{}" and not issubclass(type(self.owner), ModuleType)
        self._attribute = name if is_attribute else None
        namespace, held = _globals_around(self.owner), {id(part) for _, part in route[named:]}
        names = (name for name, value in list(namespace.items()) if id(value) in held)
        self._globals = {name for name in names if not _OUTPUT_NAME.fullmatch(name)}
        self.uses = _without_earlier_objects(list(self._find(namespace)))

    def _find(self, namespace: dict[str, Any]) -> Iterator[Use]:
        own_sources = _sources_of_class(self.owner)
        bases = type(self.owner).__mro__
        own_classes = {base.__name__ for base in bases if origins.is_user_module(base.__module__)}
        nodes = (node for source in own_sources for node in ast.walk(source.node))
        unlocated = own_classes - {node.name for node in nodes if type(node) is ast.ClassDef}
        words = [*self._globals, *filter(None, [self._attribute])]
        others = source_lines.top_level_scopes(namespace, words) if words else []
        latest: dict[tuple[str, ...], SourceScope] = {}  # of a cell that has run several times
        for source in (*others, *own_sources):
            latest.pop(text := tuple(source.text.strip().splitlines()), None)
            latest[text] = source
        for source in latest.values():
            mentions = list(_mentions(source, source.node, ()))
            classes = own_classes if source in own_sources else unlocated
            found = {use for use in mentions if self._may_be_it(use, classes)}
            # As in `self.slide = slide`, where the set-up is done under the local name.
            aliases = {(use.scope.node, _assigned_name(use)) for use in found if use.is_store}
            for use in mentions:
                if use in found or (use.scope.node, getattr(use.node, "id", "")) in aliases:
                    yield use

    def _may_be_it(self, use: Use, own_classes: set[str]) -> bool:
        """In any other class, or an earlier version of its own, `self.name` is another object."""
        if isinstance(use.node, ast.Name):
            return use.node.id in self._globals
        if use.node.attr != self._attribute:
            return False
        is_of_self = getattr(use.node.value, "id", None) in use.scope.parameters[:1]
        return not (use.class_name and is_of_self) or use.class_name in own_classes


def _mentions(source: SourceScope, node: ast.AST, around: tuple[ast.AST, ...]) -> Iterator[Use]:
    if isinstance(node, ast.Name | ast.Attribute):
        yield Use(source, node, around)
    for part in ast.iter_child_nodes(node):
        yield from _mentions(source, part, (*around, node))


def _assigned_name(store: Use) -> str | None:
    return getattr(getattr(store.statement, "value", None), "id", None)


def _without_earlier_objects(uses: list[Use]) -> list[Use]:
    """Until a cell last assigned a global, the name meant another object."""
    kept: list[Use] = []
    for use in uses:
        if (
            isinstance(use.node, ast.Name)
            and use.is_store
            and use.statement in use.source.node.body
        ):
            name = use.node.id
            kept = [e for e in kept if e.function_name or getattr(e.node, "id", None) != name]
        kept.append(use)
    return kept


def _globals_around(owner: Any) -> dict[str, Any]:
    """The notebook's, unless the object is a global of one of the user's modules."""
    is_module = issubclass(type(owner), ModuleType)
    own = origins.namespace_of(owner) if is_module else {}
    own = owner.__globals__ if type(owner) is FunctionType else own
    is_file = "__file__" in own and not origins.is_spawnable_namespace(own)
    return own if is_file and origins.is_user_namespace(own) else origins.main_globals()


def _sources_of_class(owner: Any) -> list[SourceScope]:
    """The cells and files in which the user wrote its methods. A library's are never read."""
    members = (each for base in type(owner).__mro__[::-1] for each in list(vars(base).values()))
    files = {
        each.__code__.co_filename: each.__globals__
        for each in members
        if type(each) is FunctionType and origins.is_user_namespace(each.__globals__)
    }
    texts = {file: "".join(linecache.getlines(file)) for file in files}
    return [
        SourceScope(SourceDocument.of_file(file), text, source_lines.parse(text), files[file])
        for file, text in texts.items()
    ]


_WRITER = re.compile("(?i)writ|sink|logg|recorder|popen|out(put)?_?(stream|file)")
_WRITING = re.compile(
    "(?i)(write|insert|put|commit|flush|truncate|dump|log|save|export)[_ a-z]*|"
    "to_(csv|parquet|json|file|disk|sql|netcdf)"
)
_WRITING_MODE = re.compile(r"[wax][btchuzs0-9+]*([:|]\w*)?|r[bt]?\+[bts]?|rw\w?|update|append")
_WRITING_QUERY = re.compile(r"(?i)\s*(create|insert|update|delete|drop|alter|copy)\s")
_NEXT_IN_LINE = re.compile("(?i)read(line|_next.*)?|next.*|grab|recv|decode|fetch(one|many)")


def may_write(usage: Usage) -> bool:
    subject, held = usage.subject, attributes.read_all(usage.subject)
    if _WRITER.search(type(subject).__name__) or _is_writing_mode(held.get("mode")):
        return True
    if hasattr(type(subject), "writable") and subject.writable() is True:
        return True
    if any(_WRITING.fullmatch(last_name(call)) for use in usage.uses for call in _calls_on(use)):
        return True
    making = ((use, n) for use in usage.uses if use.is_store for n in ast.walk(use.statement))
    return any(_call_may_write(use.scope, n) for use, n in making if isinstance(n, ast.Call))


def is_read_in_sequence(usage: Usage) -> bool:
    iterable, kind = origins.find_loaded("torch.utils.data", "IterableDataset"), type(usage.subject)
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
        if use.node
        in (*access_chain(call.func), *call.args, *(each.value for each in call.keywords))
    ]


def _is_bare(call: ast.Call) -> bool:
    return last_name(call) == "next" or all(type(each) is ast.Constant for each in call.args)


def _call_may_write(scope: SourceScope, call: ast.Call) -> bool:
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
        if (name == "mode" and value is source_lines.UNKNOWN) or (
            _WRITER.search(name) and value is not False
        ):
            return True
    return bool(_WRITER.search(last_name(call)) or _WRITING.fullmatch(last_name(call)))


def _is_writing_mode(value: Any) -> bool:
    return type(value) is str and bool(_WRITING_MODE.fullmatch(value))
