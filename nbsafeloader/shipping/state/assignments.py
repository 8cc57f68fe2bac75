"""Find the places in installed libraries that the user's source assigns to, or imports."""

from __future__ import annotations

import ast
import functools
import sys
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from nbsafeloader.objects import origins
from nbsafeloader.shipping.state import scan
from nbsafeloader.shipping.state.places import ATTRIBUTE, ITEM, Place, Step

Chain = tuple[str, tuple[Step, ...]]  # a name, and the steps from it


@dataclass(frozen=True)
class Found:
    targets: tuple[Chain, ...]
    imports: tuple[str, ...]


@functools.lru_cache(maxsize=4096)
def read(source: str) -> Found:
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return Found((), ())
    targets: list[Chain | None] = []
    imports = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store):
            targets.append(_chain(node))
        elif isinstance(node, ast.Import):
            imports += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            imports += [node.module, *(f"{node.module}.{alias.name}" for alias in node.names)]
    return Found(tuple(filter(None, targets)), tuple(imports))


def place_of(chain: Chain, namespace: dict[str, Any]) -> Place | None:
    name, steps = chain
    root = namespace.get(name)
    if issubclass(type(root), ModuleType):
        module = str(origins.namespace_of(root).get("__name__"))
        while (
            len(steps) > 1 and steps[0][0] == ATTRIBUTE and f"{module}.{steps[0][1]}" in sys.modules
        ):
            module, steps = f"{module}.{steps[0][1]}", steps[1:]
    elif isinstance(root, type) and origins.found_by_name(root):
        module = root.__module__
        steps = (*((ATTRIBUTE, part) for part in root.__qualname__.split(".")), *steps)
    else:
        return None
    covered_elsewhere = module == "os" and steps[0] == (ATTRIBUTE, "environ")
    if module not in sys.modules or covered_elsewhere or not scan.is_inherited(module):
        return None
    return Place(module, steps)


def _chain(node: ast.expr) -> Chain | None:
    steps: list[Step] = []
    while not isinstance(node, ast.Name):
        if isinstance(node, ast.Attribute):
            steps.append((ATTRIBUTE, node.attr))
        elif isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
            steps.append((ITEM, node.slice.value))
        else:
            return None
        node = node.value
    return node.id, tuple(reversed(steps))
