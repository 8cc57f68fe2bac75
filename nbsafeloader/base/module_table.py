"""A summary of the parent's `sys.modules`, so that an import in a child finds what a fork would.

A library may import one of the user's modules by name, or a pickle may name an alias. The code that
was sent shows neither, so the parent sends this table with each job and the child's imports consult
it.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from nbsafeloader.base.objects import origins
from nbsafeloader.base.patches import Patches


@dataclass(frozen=True)
class ModuleTable:
    """The modules that a job's parent and its ancestors had loaded. It supports `name in table`."""

    # One list of module names for each ancestor. Compressed, as a job must fit the pipe's buffer.
    names: tuple[bytes, ...] = ()
    user_modules: frozenset[str] = frozenset()
    # The real name of each library that is listed under another. None blocks the import.
    aliases: dict[str, str | None] = field(default_factory=dict)

    def __contains__(self, module: object) -> bool:
        return any(f"\n{module}\n".encode() in lines for lines in self._name_lists)

    @functools.cached_property
    def _name_lists(self) -> list[bytes]:
        return [*map(zlib.decompress, self.names)]

    @classmethod
    def capture(cls, inherited: ModuleTable) -> ModuleTable:
        """Describe this process's modules, on top of the table `inherited` from its parent."""
        loaded = sys.modules.copy()
        names, aliases = _names_and_aliases(tuple(map(id, loaded.values())), tuple(loaded))
        users = {
            name
            for name in origins.user_modules()
            if not origins.is_spawnable_namespace(origins.namespace_of(loaded.get(name)))
        }
        return cls(
            (names, *inherited.names),
            inherited.user_modules.union(users).difference(origins.MAIN_NAMES),
            {**inherited.aliases, **aliases},
        )

    def apply(self, patches: Patches, fetch: Callable[[str], Any]) -> None:
        """Make imports in this child follow the table, until `patches` is closed.

        `fetch(name)` gets one of the user's modules from the parent, or returns None to have it
        imported from its file.
        """
        patches.wrap(
            "importlib._bootstrap:_find_and_load_unlocked",
            functools.partial(self._import, patches, fetch),
        )
        for name in self.user_modules.intersection(sys.modules):
            if not origins.is_user_module(name):  # the user's module replaces a loaded library
                patches.set_item(sys.modules, name, None)  # so that the library is put back
                del sys.modules[name]
        for name, target in self.aliases.items():
            if target is None or name in sys.modules:
                self._set_alias(name, patches)

    def _import(
        self, patches: Patches, fetch: Callable[[str], Any], original: Any, name: str, *args: Any
    ) -> Any:
        __tracebackhide__ = True
        if name in self.user_modules and (module := fetch(name)) is not None:
            return sys.modules.setdefault(name, module)
        if name in self.aliases:
            with contextlib.suppress(ImportError):  # a library that makes the alias may do more
                original(name, *args)
            self._set_alias(name, patches)
            if name in sys.modules:
                return sys.modules[name]
        return original(name, *args)

    def _set_alias(self, name: str, patches: Patches) -> None:
        if (target := self.aliases[name]) is None:
            patches.set_item(sys.modules, name, None)
        elif _real_name(sys.modules.get(name)) != target:
            with contextlib.suppress(ImportError):  # the parent loaded it from a path
                patches.set_item(sys.modules, name, importlib.import_module(target))


@functools.lru_cache(maxsize=1)
def _names_and_aliases(
    _ids: tuple[int, ...], names: tuple[str, ...]
) -> tuple[bytes, dict[str, str | None]]:
    """Return the compressed names, and the aliases of libraries. `_ids` only keys the cache."""
    real = {name: _real_name(sys.modules.get(name)) for name in names}
    aliases = {
        name: target
        for name, target in real.items()
        if (target not in (None, name) and not origins.is_user_module(name))
        or sys.modules.get(name, ...) is None
    }
    lines = "".join(f"\n{name}" for name in (*names, ""))
    return zlib.compress(lines.encode(errors="replace"), 1), aliases


def _real_name(module: Any) -> str | None:
    return getattr(origins.namespace_of(module).get("__spec__"), "name", None)
