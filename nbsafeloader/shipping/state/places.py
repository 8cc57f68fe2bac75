"""A place in an installed library: a module, and the steps from it to a value."""

from __future__ import annotations

import gc
import importlib
import inspect
import sys
from dataclasses import dataclass
from typing import Any

from nbsafeloader.base.errors import describe, say_once
from nbsafeloader.base.patches import Patches
from nbsafeloader.objects import origins

ATTRIBUTE, ITEM, ELEMENT, BEHIND_PROXY = "attribute", "item", "element", "behind proxy"
Step = tuple[str, Any]


@dataclass(frozen=True)
class Place:
    module: str
    steps: tuple[Step, ...]

    def __str__(self) -> str:
        forms = {ATTRIBUTE: ".{}", ITEM: "[{!r}]", ELEMENT: "[{}]", BEHIND_PROXY: ""}
        return self.module + "".join(forms[how].format(key) for how, key in self.steps)

    def read(self) -> Any:
        """Raises LookupError or AttributeError if nothing is there now."""
        value = sys.modules[self.module]
        for step in self.steps:
            value = _follow(value, step)
        return value

    def write(self, value: Any, patches: Patches) -> None:
        try:
            self._write(value, patches)
        except Exception as error:
            say_once(
                f"{self} was changed in the notebook, but could not be changed in a child "
                f"({describe(error)}). Make that change in worker_init_fn as well."
            )

    def _write(self, value: Any, patches: Patches) -> None:
        owner: Any = importlib.import_module(self.module)
        for step, (next_how, _) in zip(self.steps, self.steps[1:], strict=False):
            if step[0] == ITEM and step[1] not in owner:
                patches.set_item(owner, step[1], [] if next_how == ELEMENT else {})
            if step[0] == ATTRIBUTE and hasattr(owner, "_clear_cache"):
                owner._clear_cache()  # a singledispatch function
            owner = _follow(owner, step)
        how, key = self.steps[-1]
        if how == ITEM:
            patches.set_item(owner, key, value)
        elif how == ELEMENT:
            _add(owner, key, value, patches)
        elif _is_stored(owner, key):
            patches.set(owner, key, value)
        else:
            before = getattr(owner, key, value)
            setattr(owner, key, value)
            patches.callback(lambda: setattr(owner, key, before))


def _follow(owner: Any, step: Step) -> Any:
    how, key = step
    if how == ATTRIBUTE:
        stored = vars(owner) if isinstance(owner, type) else origins.namespace_of(owner)
        return stored[key] if key in stored else getattr(owner, key)
    if how == BEHIND_PROXY:
        return gc.get_referents(owner)[0]
    if how == ITEM and key not in owner:
        raise KeyError(key)  # a defaultdict would grow
    return list(owner)[key] if how == ELEMENT else owner[key]


def _is_stored(owner: Any, name: str) -> bool:
    """As opposed to handled by a property or by __setattr__."""
    if isinstance(owner, type) or name in origins.namespace_of(owner):
        return True
    setter: Any = type(owner).__setattr__
    plain = setter in (object.__setattr__, type(sys).__setattr__)
    return plain and inspect.getattr_static(type(owner), name, None) is None


def _add(container: Any, position: int, value: Any, patches: Patches) -> None:
    if any(element is value for element in container):
        return
    if isinstance(container, set):
        container.add(value)
    else:
        container.insert(position, value)
    patches.callback(lambda: value in container and container.remove(value))
