"""The one place where someone else's attribute is replaced, and put back."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, MutableMapping
from typing import Any

from nbsafeloader.base.errors import say_once

_ABSENT = object()


class Patches:
    """Changes that are undone together, last first. Also a context manager."""

    def __init__(self) -> None:
        self._undo_steps: list[Callable[[], object]] = []

    def on_undo(self, step: Callable[[], object]) -> None:
        self._undo_steps.append(step)

    def set(self, owner: Any, name: str, value: Any) -> None:
        before = vars(owner).get(name, _ABSENT)
        setattr(owner, name, value)

        def restore() -> None:
            if vars(owner).get(name, _ABSENT) is not value:
                return  # someone has patched over us, and keeps their patch
            if before is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, before)

        self.on_undo(restore)

    def set_item(self, mapping: MutableMapping[Any, Any], key: Any, value: Any) -> None:
        before = mapping.get(key, _ABSENT)
        mapping[key] = value
        if before is _ABSENT:
            self.on_undo(lambda: mapping.pop(key, None))
        else:
            self.on_undo(lambda: mapping.__setitem__(key, before))

    def wrap(self, target: str, around: Callable[..., Any]) -> None:
        """Turn calls of `module:dotted.name` into `around(original, *args, **kwargs)`."""
        module_name, _, path = target.partition(":")
        *parents, name = path.split(".")
        try:
            owner = functools.reduce(getattr, parents, importlib.import_module(module_name))
            found = vars(owner).get(name) or getattr(owner, name)
        except (AttributeError, ImportError):
            say_once(f"{target} is missing from this release, so the feature on it is off.")
            return
        binder: Any = type(found) if type(found) in (staticmethod, classmethod, property) else None
        original = found.fget if binder is property else found.__func__ if binder else found
        active = [True]

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True  # IPython and pytest leave this frame out
            return around(original, *args, **kwargs) if active else original(*args, **kwargs)

        self.set(owner, name, binder(wrapper) if binder else wrapper)
        self.on_undo(active.clear)

    def undo(self) -> None:
        while self._undo_steps:
            self._undo_steps.pop()()

    def __enter__(self) -> Patches:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


def ignore(*_args: Any, **_kwargs: Any) -> None:
    """Stands in for a function that must not run."""
