"""Compose a Python file from some definitions and all that they need."""

from __future__ import annotations

import ast
import builtins
import contextlib
import enum
import itertools
import sys
from dataclasses import dataclass, field
from typing import Any

from nbsafeloader.base.errors import describe
from nbsafeloader.cells import statements, values
from nbsafeloader.cells.history import DefinitionHistory, Recipe
from nbsafeloader.cells.readings import UNKNOWN, Reading

_LOADER = '''\
class _Values(pickle.Unpickler):
    """Reads a value from the file beside this one. It may refer to the definitions here."""

    def persistent_load(self, name):
        return globals()[name]

    @classmethod
    def read(cls, name):
        with pathlib.Path(__file__).with_name(name).open("rb") as file:
            return cls(file).load()'''
_BUILD_IT_THERE = "Create it inside the class or function that uses it, or pass it in."


@dataclass
class Composition:
    source: str = ""
    files: dict[str, bytes] = field(default_factory=dict)  # values that are not source text
    problems: dict[str, str] = field(default_factory=dict)
    code: dict[str, Any] = field(default_factory=dict)  # its imports and definitions, live
    readings: list[Reading] = field(default_factory=list)


@dataclass
class _Value:
    value: Any
    text: str | None
    definitions: list[Any]


def compose(
    history: DefinitionHistory, roots: dict[str, Any], stem: str, heading: str
) -> Composition:
    return _Composer(history, roots, stem).compose(heading)


class _Composer:
    """Definitions go in the order in which they ran, each after the values that it read then.

    So a default argument or a base class keeps its old meaning, as it does in the notebook.
    """

    def __init__(self, history: DefinitionHistory, roots: dict[str, Any], stem: str) -> None:
        self._history, self._stem = history, stem
        self._current = {**history.namespace, **roots}
        self._result = Composition()
        self._recipes: dict[Recipe, Any] = {}
        self._final: dict[str, Any] = {}
        self._values: dict[int, _Value] = {}
        self._amendments: list[tuple[Recipe, str, Any]] = []
        self._imports: set[str] = set()
        self._bound: dict[str, Any] = {}
        self._started: set[str] = set()
        self._blocks: list[str] = []
        for name in roots:
            self._need(name)

    def compose(self, heading: str) -> Composition:
        recipes = sorted(self._recipes, key=lambda recipe: recipe.order)
        self._bind_what_never_changes(recipes)
        for recipe in recipes:
            for name, reading in recipe.context.items():
                self._bind(name, reading.value(), complete=False)
            self._blocks.append(recipe.statement.text)
            self._bound[recipe.statement.name] = self._recipes[recipe]
        for name, value in self._final.items():
            self._bind(name, value, complete=True)
        for recipe, member, value in self._amendments:
            if self._bound.get(recipe.statement.name) is self._recipes[recipe]:
                self._assign(f"{recipe.statement.name}.{member}", value, complete=True)
        if self._result.files:
            self._imports |= {"import pathlib", "import pickle"}
            self._blocks.insert(0, _LOADER)
        future = {
            f"from __future__ import {n}" for m, n, _ in self._history.imports if m == "__future__"
        }
        top = "\n\n".join([f'"""{heading}"""', *_grouped(self._imports | future)])
        self._result.source = _joined([top, *self._blocks])
        self._result.code = {
            name: value
            for name, value in self._bound.items()
            if value is not UNKNOWN and id(value) not in self._values
        }
        return self._result

    def _need(self, name: str) -> None:
        if name == "get_ipython":
            self._result.problems[name] = (
                "a definition uses a %magic or !command, which works only in IPython. "
                "Write that line in plain Python."
            )
        elif name not in self._final and name in self._current and not self._is_builtin(name):
            self._final[name] = self._current[name]
            self._collect(name, self._current[name])

    def _collect(self, name: str, value: Any) -> None:
        if recipe := self._history.recipe_of(value):
            self._collect_recipe(recipe, value)
        elif value is UNKNOWN:
            self._result.problems[name] = (
                f"a definition read {name}, which has changed since. Run its cell again, and "
                "do not rebind that name later in the same cell."
            )
        elif id(value) not in self._values and not self._imports_for(name, value):
            written = self._values[id(value)] = self._write(name, value)
            for definition in written.definitions:
                self._collect(name, definition)

    def _collect_recipe(self, recipe: Recipe, value: Any) -> None:
        if recipe in self._recipes:
            return
        self._recipes[recipe] = value
        self._result.readings += recipe.context.values()
        statement = recipe.statement
        if {"eval", "exec", "globals"} & set(statement.needs_later):
            self._result.problems[statement.name] = (
                f"{statement.name} looks names up by string, so the file may lack some. "
                "Add them with %spawnable NAME."
            )
        for name, reading in recipe.context.items():
            if not self._is_builtin(name):
                self._collect(name, reading.value())
        for name in statement.needs_later:
            self._need(name)
        for follower in recipe.followers:
            self._collect_recipe(follower, UNKNOWN)
        for member, content in _changed_members(recipe, value):
            self._amendments.append((recipe, member, content))
            self._collect(f"{statement.name}.{member}", content)

    def _write(self, name: str, value: Any) -> _Value:
        with contextlib.suppress(values.NotLiteral):
            literal = values.Literal(self._history.name_of)
            text = literal.write(value)
            self._imports |= literal.imports
            return _Value(value, text, literal.definitions)
        try:
            pickled, definitions = self._pickle(value)
        except Exception as error:
            kind = type(value).__name__
            self._result.problems[name] = (
                f"{name} ({kind}) cannot be written ({describe(error)}). {_BUILD_IT_THERE}"
            )
            return _Value(value, None, [])
        file = f"{self._stem}.{name}.pkl"
        while file.lower() in map(str.lower, self._result.files):  # X and x, on Windows
            file = file.replace(".pkl", "_.pkl")
        self._result.files[file] = pickled
        return _Value(value, f"_Values.read({file!r})", definitions)

    def _pickle(self, value: Any) -> tuple[bytes, list[Any]]:
        if type(value) is values.Stored:
            return value.pickled(), value.definitions
        snapshot = values.Snapshot(self._history.name_of)
        snapshot.dump(value)
        return snapshot.file.getvalue(), snapshot.definitions

    def _bind_what_never_changes(self, recipes: list[Recipe]) -> None:
        """Imports and constants, which read best at the top."""
        meanings: dict[str, list[Any]] = {name: [value] for name, value in self._final.items()}
        for recipe in recipes:
            meanings.setdefault(recipe.statement.name, []).append(self._recipes[recipe])
            for name, reading in recipe.context.items():
                meanings.setdefault(name, []).append(reading.value())
        for name, (value, *others) in meanings.items():
            if any(other is not value for other in others) or self._history.recipe_of(value):
                continue
            if lines := self._imports_for(name, value):
                self._imports.update(lines)
                self._bound[name] = value
            elif id(value) in self._values and not self._values[id(value)].definitions:
                self._bind(name, value, complete=True)

    def _bind(self, name: str, value: Any, complete: bool) -> None:
        if value is UNKNOWN or self._bound.get(name, UNKNOWN) is value or self._is_builtin(name):
            return
        if lines := self._imports_for(name, value):
            self._blocks += lines
        elif not self._assign(name, value, complete):
            return
        self._bound[name] = value

    def _assign(self, target: str, value: Any, complete: bool) -> bool:
        """Whether `target` now has its whole value."""
        written = self._values.get(id(value))
        alias = next((name for name, held in self._bound.items() if held is value), None)
        is_constant = written and type(value) in (type(None), bool, int, float, str, bytes, tuple)
        if alias and not is_constant:
            self._blocks.append(f"{target} = {alias}")
        elif not written and "." in target and (lines := self._imports_for("_member", value)):
            self._blocks += [*lines, f"{target} = _member"]
        elif written and written.text and all(map(self._is_defined, written.definitions)):
            self._blocks.append(f"{target} = {written.text}")
        elif written and not complete and type(value) in (dict, list, set):
            if target in self._started:
                return False
            self._blocks.append(f"{target} = {type(value)()!r}")  # a registry, about to be filled
            self._started.add(target)
            return False
        else:
            if complete or not written:
                self._result.problems.setdefault(
                    target,
                    f"{target} holds an earlier version of a definition. Run its cell again.",
                )
            return False
        return True

    def _imports_for(self, name: str, value: Any) -> list[str]:
        mentioned = {word for recipe in self._recipes for word in recipe.statement.uses.mentioned}
        return values.imports_for(name, value, mentioned, self._history)

    def _is_defined(self, definition: Any) -> bool:
        return self._bound.get(self._history.name_of(definition) or "") is definition

    def _is_builtin(self, name: str) -> bool:
        """IPython puts a guard around open() in the namespace, and a few names of its own."""
        value = self._current.get(name)
        wrapped = getattr(value, "__wrapped__", None) if name == "open" else None
        return wrapped is builtins.open or name in ("__name__", "__builtins__", "get_ipython")


def _changed_members(recipe: Recipe, cls: Any) -> list[tuple[str, Any]]:
    """What a class holds now that its statement would not give it, as after `Config.rate = 2`."""
    if not isinstance(cls, type) or issubclass(cls, enum.Enum):
        return []
    literals = {}
    in_body = {
        getattr(part, "id", None) for part in statements.outside_functions(recipe.statement.node)
    }
    for part in getattr(recipe.statement.node, "body", ()):
        with contextlib.suppress(ValueError, AttributeError, TypeError):  # not a literal
            literals[statements.name_bound_by(part)] = ast.literal_eval(part.value)

    def has_changed(name: str, content: Any) -> bool:
        if recipe.members.get(name) != id(content):
            return not name.startswith("__") or callable(content)
        mutable = name in in_body and type(content) in (list, dict, set)
        return mutable and not name.startswith("__") and repr(content) != repr(literals.get(name))

    return [
        (name, content) for name, content in vars(cls).copy().items() if has_changed(name, content)
    ]


def _grouped(imports: set[str]) -> list[str]:
    def group(line: str) -> int:
        package = line.split()[1].partition(".")[0]
        return 0 if package == "__future__" else 1 if package in sys.stdlib_module_names else 2

    ordered = sorted(imports, key=lambda line: (line.startswith("from"), line.lower()))
    groups = ("\n".join(line for line in ordered if group(line) == each) for each in range(3))
    return list(filter(None, groups))


def _joined(blocks: list[str]) -> str:
    def stands_apart(block: str) -> bool:
        return any(line.startswith(("def ", "async def ", "class ")) for line in block.split("\n"))

    text = blocks[0]
    for position, (before, block) in enumerate(itertools.pairwise(blocks)):
        gap = 3 if stands_apart(before) or stands_apart(block) else 1 if position else 2
        text += "\n" * gap + block
    return text + "\n"
