"""The one place where someone else's attribute is replaced, and put back.

Run something once a module is imported, without importing it.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import operator
import sys
from collections.abc import Callable, MutableMapping
from contextlib import ExitStack
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import wrapt

from nbsafeloader.base.errors import print_notice_once
from nbsafeloader.base.this_process import this_process

_ABSENT = object()


class _LikeABuiltin(staticmethod):  # type: ignore[type-arg]
    """A library may keep it. So it must not bind to an instance, and can be copied."""

    def __reduce__(self) -> Any:
        return operator.getitem, ([unwrap_patch(self)], 0)


class Patches(contextlib.ExitStack):
    """Changes that `close()` undoes, last first. What someone has changed since stays theirs."""

    def set(self, owner: Any, name: str, value: Any) -> None:
        before = vars(owner).get(name, _ABSENT)
        setattr(owner, name, value)

        @self.callback
        def restore() -> None:
            if self._may_restore(vars(owner).get(name, _ABSENT), value):
                if before is not _ABSENT:
                    setattr(owner, name, before)
                elif name in vars(owner):
                    delattr(owner, name)

    def set_item(self, mapping: MutableMapping[Any, Any], key: Any, value: Any) -> None:
        before = mapping.get(key, _ABSENT)
        mapping[key] = value

        @self.callback
        def restore() -> None:
            if self._may_restore(mapping.get(key, _ABSENT), value):
                if before is not _ABSENT:
                    mapping[key] = before
                else:
                    mapping.pop(key, None)

    def wrap(self, target: str, around: Callable[..., Any]) -> None:
        """Turn calls of `module:dotted.name` into `around(original, *args, **kwargs)`."""
        module_name, _, path = target.partition(":")
        *parents, name = path.split(".")
        try:
            owner = functools.reduce(getattr, parents, importlib.import_module(module_name))
            found = vars(owner).get(name) or getattr(owner, name)
        except (AttributeError, ImportError):
            print_notice_once(
                f"{target} does not exist in this release of its library, so the nbsafeloader "
                "feature that needs it is off. Upgrade nbsafeloader."
            )
            return
        binder: Any = type(found) if type(found) in (staticmethod, classmethod, property) else None
        original = found.fget if binder is property else found.__func__ if binder else found
        active = [True]

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True  # IPython and pytest leave this frame out
            try:
                return around(original, *args, **kwargs) if active else original(*args, **kwargs)
            finally:
                # Or a traceback would hold them because of us. IPython cannot show deleted ones.
                args, kwargs = (), {}

        if type(found) in (BuiltinFunctionType, _LikeABuiltin):
            binder = _LikeABuiltin
        self.set(owner, name, binder(wrapper) if binder else wrapper)
        self.callback(active.clear)

    def _may_restore(self, present: Any, ours: Any) -> bool:
        # os.environ gives a new string each time.
        return present is ours or (type(present) is type(ours) is str and present == ours)


class Rollback(Patches):
    """For a job, whose own later changes must not reach the next one either."""

    def _may_restore(self, present: Any, ours: Any) -> bool:
        return True


def unwrap_patch(value: Any) -> Any:
    """What `wrap` found in the place where it put `value`. Anything else is itself."""
    if type(value) is _LikeABuiltin:
        return unwrap_patch(value.__func__)
    if type(value) is FunctionType and value.__globals__ is globals():
        return unwrap_patch(value.__wrapped__) if vars(value) else value  # type: ignore[attr-defined]
    return value


def do_nothing(*_args: Any, **_kwargs: Any) -> None:
    """Stands in for a function that must not run."""


def when_imported(name: str, action: Callable[[], object], patches: ExitStack) -> None:
    """Call `action` now if `name` is loaded, else when it is, unless `patches` is undone first."""
    if name in sys.modules:
        action()
        return

    # wrapt cannot withdraw a hook, so it gets one for each module, and we keep the lists.
    hooks = this_process.import_hooks

    def fire(_module: ModuleType) -> None:
        for waiting in hooks.pop(name, ()):
            waiting()

    def withdraw() -> None:
        if action in hooks.get(name, ()):
            hooks[name].remove(action)

    if name not in hooks:
        hooks[name] = []
        wrapt.register_post_import_hook(fire, name)
    hooks[name].append(action)
    patches.callback(withdraw)
