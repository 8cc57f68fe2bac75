"""Answer simple questions about all of the user's source at once, such as what it assigns to."""

from __future__ import annotations

import ast
import functools
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from nbsafeloader.base.objects import object_graph, origins, source_index

_AFTER_AT_SIGN = re.compile(r"(?<!\w)@(\w+|(?=[{%]|$))")
_MAX_SEARCHED_OBJECTS = 1000


def names_after_at_signs() -> list[str]:
    """List each `@name` in the user's string literals, as pandas queries have.

    The name is "" where code fills it in, as in f"@{name}".
    """
    with_signs = (text for text in source_index.user_texts() if "@" in text)
    return sorted({name for text in with_signs for name in _facts_of(text).after_at_signs})


def attributes_set_from_outside() -> set[str]:
    """Return the attributes that the user's code sets on anything but `self`."""
    return {name for text in source_index.user_texts() for name in _facts_of(text).set_from_outside}


def assigned_names() -> set[object]:
    """Return the attributes and constant keys that the user's code assigns to."""
    return {name for text in source_index.user_texts() for name in _facts_of(text).assigned_names}


def dotted_targets() -> Iterator[tuple[dict[str, Any], list[str]]]:
    """Yield each assigned name such as `library.options.level`, split, with its code's globals."""
    for namespace, text in source_index.user_sources():
        yield from ((namespace, steps) for steps in _facts_of(text).dotted)


def ids_assigned_by_cells() -> set[int]:
    """Return the ids of the objects that cells have assigned into the user's modules.

    That covers `helper.db = ...` and `helper.options["db"] = ...`, and what those objects hold.
    """
    main, roots = origins.main_globals(), set[int]()
    for module in map(sys.modules.get, {*origins.user_modules()}.difference(origins.MAIN_NAMES)):
        roots.update(map(id, [module, *origins.namespace_of(module).values()]))

    def read(node: ast.expr) -> Any:
        match node:
            case ast.Name(name) if id(main.get(name)) in roots:
                return main.get(name)
            case ast.Attribute(owner, key) | ast.Subscript(owner, ast.Constant(key)):
                parts = object_graph.all_parts(read(owner), _MAX_SEARCHED_OBJECTS)
                return next(
                    (p for (_, at), p in parts if type(at) is type(key) and at == key), None
                )
        return None

    cells = (text for namespace, text in source_index.user_sources() if namespace is main)
    assigned = [read(target) for text in cells for target in _facts_of(text).targets]
    nearby = object_graph.nearest_objects({"": assigned}, _MAX_SEARCHED_OBJECTS, through_code=False)
    return {*map(id, nearby)}


@dataclass
class _SourceFacts:
    """What one cell or file assigns to and mentions."""

    after_at_signs: set[str] = field(default_factory=set)
    set_from_outside: set[str] = field(default_factory=set)
    targets: list[ast.expr] = field(default_factory=list)  # those given more than a constant
    assigned_names: set[object] = field(default_factory=set)
    dotted: list[list[str]] = field(default_factory=list)


@functools.lru_cache(maxsize=4096)
def _facts_of(text: str) -> _SourceFacts:
    found, constant_targets = _SourceFacts(), list[ast.expr]()
    for node in ast.walk(source_index.parse(text)):
        match node:
            case ast.Constant(str(literal)):
                found.after_at_signs.update(_AFTER_AT_SIGN.findall(literal))
            case ast.Call(ast.Name("setattr"), [_, ast.Constant(str(name)), _]):
                found.set_from_outside.add(name)
            case ast.Assign(targets, ast.Constant()):
                constant_targets += targets
            case ast.Subscript(_, ast.Constant(key), ast.Store()):
                found.targets.append(node)
                found.assigned_names.add(key)
            case ast.Attribute(_, name, ast.Store()):
                found.targets.append(node)
                found.assigned_names.add(name)
                if (steps := ast.unparse(node).split(".")) != ["self", name]:
                    found.set_from_outside.add(name)
                if all(map(str.isidentifier, steps)):
                    found.dotted.append(steps)
    found.targets = [*{*found.targets}.difference(constant_targets)]
    return found
