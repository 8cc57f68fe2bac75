"""What the parent's `sys.modules` holds, so that an import in a child finds what a fork would.

A library may import one of the user's modules by its name, or a pickle may name an alias. No code
that was sent shows that, so the child's imports consult this table.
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
    # The parent's, its parent's and so on. Compressed, since a job must fit the pipe's buffer.
    names: tuple[bytes, ...] = ()
    users: frozenset[str] = frozenset()
    aliases: dict[str, str | None] = field(default_factory=dict)  # None blocks the import

    def __contains__(self, module: object) -> bool:
        return any(f"\n{module}\n".encode() in lines for lines in self._lines)

    @functools.cached_property
    def _lines(self) -> list[bytes]:
        return [*map(zlib.decompress, self.names)]

    @classmethod
    def capture(cls, inherited: ModuleTable) -> ModuleTable:
        loaded = sys.modules.copy()
        names, aliases = _read(tuple(map(id, loaded.values())), tuple(loaded))
        users = {
            name
            for name in origins.user_modules()
            if not origins.is_spawnable_namespace(origins.namespace_of(loaded.get(name)))
        }
        return cls(
            (names, *inherited.names),
            inherited.users.union(users).difference(origins.MAIN_NAMES),
            {**inherited.aliases, **aliases},
        )

    def apply(self, patches: Patches, fetch: Callable[[str], Any]) -> None:
        """`fetch` gets a module of the user's from the parent, or gives None to use its file."""
        patches.wrap(
            "importlib._bootstrap:_find_and_load_unlocked",
            functools.partial(self._find, patches, fetch),
        )
        for name in self.users.intersection(sys.modules):
            if not origins.is_user_module(name):  # the user has put their own in a library's place
                patches.set_item(sys.modules, name, None)
                del sys.modules[name]
        for name, target in self.aliases.items():
            if target is None or name in sys.modules:
                self._point(name, patches)

    def _find(
        self, patches: Patches, fetch: Callable[[str], Any], original: Any, name: str, *args: Any
    ) -> Any:
        __tracebackhide__ = True
        if name in self.users and (module := fetch(name)) is not None:
            return sys.modules.setdefault(name, module)
        if name in self.aliases:
            with contextlib.suppress(ImportError):  # a library that makes the alias may do more
                original(name, *args)
            self._point(name, patches)
            if name in sys.modules:
                return sys.modules[name]
        return original(name, *args)

    def _point(self, name: str, patches: Patches) -> None:
        if (target := self.aliases[name]) is None:
            patches.set_item(sys.modules, name, None)
        elif _real_name(sys.modules.get(name)) != target:
            with contextlib.suppress(ImportError):  # it was loaded by path, under that name
                patches.set_item(sys.modules, name, importlib.import_module(target))


@functools.lru_cache(maxsize=1)
def _read(_ids: tuple[int, ...], names: tuple[str, ...]) -> tuple[bytes, dict[str, str | None]]:
    """The names, and the aliases of libraries."""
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
