"""Reversible monkeypatching, and hooks that wait for a module's import.

Every function or attribute of another library that we replace goes through `Patches` (the *patch
registry*), in parents and children alike, so that unloading the extension or ending a job can undo
it.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import operator
import sys
from collections.abc import Callable, MutableMapping
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import wrapt

from nbsafeloader.base.errors import print_notice_once
from nbsafeloader.base.this_process import this_process

_ABSENT = object()


class Patches(contextlib.ExitStack):
    """A stack of changes that `close()` undoes, last first.

    An attribute or item that someone else has replaced since is left as they set it.
    """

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
        """Turn calls of `module:dotted.name` into `around(original, *args, **kwargs)`.

        If the target does not exist, print one notice and patch nothing.
        """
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
        active = [True]  # emptied on close, in case someone has kept the wrapper

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True  # IPython and pytest leave this frame out
            try:
                return around(original, *args, **kwargs) if active else original(*args, **kwargs)
            finally:
                # Or this frame would keep the arguments alive in a traceback. Not `del`, since
                # IPython cannot show a frame whose arguments are deleted.
                args, kwargs = (), {}

        if type(found) in (BuiltinFunctionType, _BuiltinWrapper):
            binder = _BuiltinWrapper
        self.set(owner, name, binder(wrapper) if binder else wrapper)
        self.callback(active.clear)

    def _may_restore(self, present: Any, ours: Any) -> bool:
        # Strings are compared by value, since os.environ returns a new one each time.
        return present is ours or (type(present) is type(ours) is str and present == ours)


class Rollback(Patches):
    """Patches that `close()` undoes even if someone has changed the same place since.

    A job's patches are of this kind, since the job's own later changes must not reach the next job.
    """

    def _may_restore(self, present: Any, ours: Any) -> bool:
        return True


def when_imported(name: str, action: Callable[[], object], patches: contextlib.ExitStack) -> None:
    """Call `action` once module `name` is imported, or now if it already is. Never import it.

    Closing `patches` cancels a call that is still waiting.
    """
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


def unwrap_patch(value: Any) -> Any:
    """Return the original behind a wrapper made by `Patches.wrap`, or any other value unchanged."""
    if type(value) is _BuiltinWrapper:
        return unwrap_patch(value.__func__)
    if type(value) is FunctionType and value.__globals__ is globals():
        return unwrap_patch(value.__wrapped__) if vars(value) else value  # type: ignore[attr-defined]
    return value


def do_nothing(*_args: Any, **_kwargs: Any) -> None:
    """A replacement for a function that must not run."""


class _BuiltinWrapper(staticmethod):  # type: ignore[type-arg]
    """Makes the wrapper of a built-in function behave like one, since a library may store it.

    It does not bind to an instance, and copying or pickling it gives the original function.
    """

    def __reduce__(self) -> Any:
        return operator.getitem, ([unwrap_patch(self)], 0)
