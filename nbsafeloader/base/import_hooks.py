"""Run something once a module is imported, without importing it."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType

import wrapt

from nbsafeloader.base.this_process import this_process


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
