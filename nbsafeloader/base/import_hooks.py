"""Run something once a module is imported, without importing it."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import ModuleType

import wrapt

from nbsafeloader.base.patches import Patches

# wrapt cannot withdraw a hook, so it gets one for each module, and we keep the lists.
_waiting: dict[str, list[Callable[[], object]]] = {}


def when_imported(name: str, action: Callable[[], object], patches: Patches) -> None:
    """Call `action` now if `name` is loaded, else when it is, unless `patches` is undone first."""
    if name in sys.modules:
        action()
        return

    def fire(_module: ModuleType) -> None:
        for waiting in _waiting.pop(name, ()):
            waiting()

    def withdraw() -> None:
        if action in _waiting.get(name, ()):
            _waiting[name].remove(action)

    if name not in _waiting:
        _waiting[name] = []
        wrapt.register_post_import_hook(fire, name)
    _waiting[name].append(action)
    patches.on_undo(withdraw)
