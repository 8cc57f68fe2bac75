"""What a class holds now that its statement would not give it, as after `Config.rate = 2`."""

from __future__ import annotations

import ast
import contextlib
from typing import Any

from nbsafeloader.cells import statements
from nbsafeloader.cells.history import Recipe


def unseen_changes(recipe: Recipe, cls: type, with_containers: bool) -> dict[str, Any]:
    """The members whose changes the recipe's note of the class's contents may not show."""
    literals = {}
    in_body = {getattr(p, "id", None) for p in statements.outside_functions(recipe.statement.node)}
    for part in getattr(recipe.statement.node, "body", ()):
        with contextlib.suppress(ValueError, AttributeError, TypeError):  # not a literal
            literals[statements.name_bound_by(part)] = ast.literal_eval(part.value)

    def has_changed(name: str, content: Any) -> bool:
        if not recipe.step.is_exact and recipe.members.get(name) != id(content):
            return not name.startswith("__") or callable(content)
        mutable = with_containers and name in in_body and type(content) in (list, dict, set)
        return mutable and not name.startswith("__") and repr(content) != repr(literals.get(name))

    return {name: each for name, each in vars(cls).copy().items() if has_changed(name, each)}
