"""Find the lines of the user's source that use an object, and what they suggest about it.

`fixes.py` asks this, in the sender, before it advises building the object anew in each worker: that
could damage a file, or give other data. The search goes by names, and prefers finding too many
lines, since a line too many only withholds an edit.
"""

from __future__ import annotations

import ast
import functools
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from types import FunctionType, ModuleType
from typing import Any

from nbsafeloader.base.objects import attributes, origins, source_index
from nbsafeloader.base.objects.object_graph import Route
from nbsafeloader.pickling import source_lines
from nbsafeloader.pickling.problem_paths import CONTAINERS
from nbsafeloader.pickling.source_lines import SourceScope, access_chain, last_name

_OUTPUT_NAME = re.compile(r"_+\d*")  # IPython's variables for what a cell has shown
_WRITER = re.compile("(?i)writ|sink|logg|recorder|popen|out(put)?_?(stream|file)")
_WRITING = re.compile(
    "(?i)(write|insert|put|commit|flush|truncate|dump|log|save|export)[_ a-z]*|"
    "to_(csv|parquet|json|file|disk|sql|netcdf)"
)
_WRITING_MODE = re.compile(r"[wax][btchuzs0-9+]*([:|]\w*)?|r[bt]?\+[bts]?|rw\w?|update|append")
_WRITING_QUERY = re.compile(r"(?i)\s*(create|insert|update|delete|drop|alter|copy)\s")
_SEQUENTIAL_READ = re.compile("(?i)read(line|_next.*)?|next.*|grab|recv|decode|fetch(one|many)")


@dataclass(frozen=True, eq=False)
class Use:
    """One place in the user's source where a name or an attribute appears."""

    source: SourceScope  # the whole cell or file
    node: ast.Name | ast.Attribute
    ancestors: tuple[ast.AST, ...]  # the nodes that enclose `node`, outermost first

    @functools.cached_property
    def class_name(self) -> str | None:
        return next(
            (each.name for each in self.ancestors[::-1] if type(each) is ast.ClassDef), None
        )

    @functools.cached_property
    def scope(self) -> SourceScope:
        """The enclosing method or outermost function, or else the cell or file."""
        found = self.source
        for outer, inner in zip(self.ancestors, self.ancestors[1:], strict=False):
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
        return next(each for each in reversed(self.ancestors) if isinstance(each, ast.stmt))

    @property
    def is_store(self) -> bool:
        return not isinstance(self.node.ctx, ast.Load)

    @property
    def is_unconditional(self) -> bool:
        """Whether no block, such as `if`, `try` or `with`, lies between this use and its scope."""
        return self.statement in self.scope.node.body

    def __str__(self) -> str:
        row = source_index.byte_lines(self.source.text)[self.node.lineno - 1].decode().strip()
        return f"{self.source.document.place(self.node.lineno)}: {row[:200]}"


class Usage:
    """What the source shows of the object at the end of a route.

    `subject` is that object, and `owner` is the nearest object that holds it under a name, such as
    the dataset. `uses` are the places that may mean the subject, in the order of the source.
    """

    def __init__(self, route: Route) -> None:
        self.subject, named = route[-1][1], len(route) - 1
        while named > 1 and issubclass(type(route[named - 1][1]), CONTAINERS):
            named -= 1  # an item has no name, but its container has
        self.owner = route[named - 1][1] if named else None
        form, name = route[named][0][1]
        is_attribute = form == ".{}" and not issubclass(type(self.owner), ModuleType)
        self._attribute = name if is_attribute else None
        namespace, held = _globals_to_search(self.owner), {id(part) for _, part in route[named:]}
        names = (name for name, value in list(namespace.items()) if id(value) in held)
        self._globals = {name for name in names if not _OUTPUT_NAME.fullmatch(name)}
        self.uses = _without_earlier_objects(list(self._find(namespace)))

    def _find(self, namespace: dict[str, Any]) -> Iterator[Use]:
        """Yield the uses in the cells or file of `namespace`, and in the owner's classes."""
        own_sources = _sources_of_class(self.owner)
        bases = type(self.owner).__mro__
        own_classes = {base.__name__ for base in bases if origins.is_user_module(base.__module__)}
        nodes = (node for source in own_sources for node in ast.walk(source.node))
        unlocated = own_classes - {node.name for node in nodes if type(node) is ast.ClassDef}
        words = [*self._globals, *filter(None, [self._attribute])]
        others = source_lines.top_level_scopes(namespace, words) if words else []
        latest: dict[tuple[str, ...], SourceScope] = {}  # each cell's last run, by its text
        for source in (*others, *own_sources):
            latest.pop(text := tuple(source.text.strip().splitlines()), None)
            latest[text] = source
        for source in latest.values():
            mentions = list(_mentions(source, source.node, ()))
            classes = own_classes if source in own_sources else unlocated
            found = {use for use in mentions if self._may_mean_subject(use, classes)}
            # As in `self.slide = slide`, where the set-up is done under the local name.
            aliases = {(use.scope.node, _assigned_name(use)) for use in found if use.is_store}
            for use in mentions:
                if use in found or (use.scope.node, getattr(use.node, "id", "")) in aliases:
                    yield use

    def _may_mean_subject(self, use: Use, own_classes: set[str]) -> bool:
        """Whether `use` may refer to the subject.

        `self.name` is another object in any class but the owner's, or in an earlier version of it.
        """
        if isinstance(use.node, ast.Name):
            return use.node.id in self._globals
        if use.node.attr != self._attribute:
            return False
        is_of_self = getattr(use.node.value, "id", None) in use.scope.parameters[:1]
        return not (use.class_name and is_of_self) or use.class_name in own_classes


def _mentions(source: SourceScope, node: ast.AST, ancestors: tuple[ast.AST, ...]) -> Iterator[Use]:
    """Yield a `Use` for every name and attribute under `node`."""
    if isinstance(node, ast.Name | ast.Attribute):
        yield Use(source, node, ancestors)
    for part in ast.iter_child_nodes(node):
        yield from _mentions(source, part, (*ancestors, node))


def _assigned_name(store: Use) -> str | None:
    """Return "slide" for `self.slide = slide`, or None if the right side is no plain name."""
    return getattr(getattr(store.statement, "value", None), "id", None)


def _without_earlier_objects(uses: list[Use]) -> list[Use]:
    """Drop a global's top-level uses before its last assignment, when it meant another object."""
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


def _globals_to_search(owner: Any) -> dict[str, Any]:
    """Return the notebook's globals, or those of the user's module that `owner` stands for."""
    is_module = issubclass(type(owner), ModuleType)
    own = origins.namespace_of(owner) if is_module else {}
    own = owner.__globals__ if type(owner) is FunctionType else own
    is_file = "__file__" in own and not origins.is_spawnable_namespace(own)
    return own if is_file and origins.is_user_namespace(own) else origins.main_globals()


def _sources_of_class(owner: Any) -> list[SourceScope]:
    """Return the cells and files that define the methods of `owner`, except a library's."""
    members = (each for base in type(owner).__mro__[::-1] for each in list(vars(base).values()))
    files = {
        each.__code__.co_filename: each.__globals__
        for each in members
        if type(each) is FunctionType and origins.is_user_namespace(each.__globals__)
    }
    return [source_lines.scope_of_file(file, namespace) for file, namespace in files.items()]


# Signs that building the object anew in each worker would do harm


def may_write(usage: Usage) -> bool:
    """Whether the object may write to a file, by its type, its methods or how it was made."""
    subject, held = usage.subject, attributes.read_all(usage.subject)
    if _WRITER.search(type(subject).__name__) or _is_writing_mode(held.get("mode")):
        return True
    if hasattr(type(subject), "writable") and subject.writable() is True:
        return True
    if any(_WRITING.fullmatch(last_name(call)) for use in usage.uses for call in _calls_on(use)):
        return True
    in_assignments = (
        (use, n) for use in usage.uses if use.is_store for n in ast.walk(use.statement)
    )
    return any(
        _call_may_write(use.scope, n) for use, n in in_assignments if isinstance(n, ast.Call)
    )


def is_read_in_sequence(usage: Usage) -> bool:
    """Whether the object seems to be read item after item, so each copy would give them all."""
    iterable, kind = origins.find_loaded("torch.utils.data", "IterableDataset"), type(usage.subject)
    calls = [call for use in usage.uses for call in _calls_on(use)]
    reads_next = any(
        _SEQUENTIAL_READ.fullmatch(last_name(call)) and _takes_no_position(call) for call in calls
    )
    seeks = any(re.match("(?i)se(ek|t)", last_name(call)) for call in calls)
    is_iterated = issubclass(type(usage.owner), iterable or ())
    return is_stream(kind) or (reads_next and not seeks) or is_iterated


def is_stream(kind: type) -> bool:
    """Whether instances of `kind` can only be read in order.

    An iterator that can also seek or be indexed, as a PyTables array can, is no stream.
    """
    return hasattr(kind, "__next__") and not (hasattr(kind, "seek") or hasattr(kind, "__getitem__"))


def _calls_on(use: Use) -> list[ast.Call]:
    """Return the calls of the object's methods or its parts', and those that are passed it."""
    calls = (each for each in use.ancestors if isinstance(each, ast.Call))
    return [
        call
        for call in calls
        if use.node
        in (*access_chain(call.func), *call.args, *(each.value for each in call.keywords))
    ]


def _takes_no_position(call: ast.Call) -> bool:
    """Whether `call` is `next(...)`, or has only constant arguments, as `read(1024)` has."""
    return last_name(call) == "next" or all(type(each) is ast.Constant for each in call.args)


def _call_may_write(scope: SourceScope, call: ast.Call) -> bool:
    """Whether `call` may open something for writing. A mode that we cannot tell may be any."""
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
