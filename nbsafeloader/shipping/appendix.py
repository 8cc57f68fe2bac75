"""Definitions that no code names, for a pickle that the child may read. They may need any library.

They follow the parcel's pickle as a second one with the same memo, so a child can leave them
unread until something looks for one in `__main__`.
"""

from __future__ import annotations

import contextvars
from dataclasses import dataclass
from typing import Any

from nbsafeloader.objects import origins
from nbsafeloader.shipping import cache_entries, received
from nbsafeloader.shipping.code import file_imports, implicit_globals, modules
from nbsafeloader.shipping.destination import ToPool, ToWorker
from nbsafeloader.shipping.pickler import Pickler
from nbsafeloader.shipping.unpickler import Unpickler


@dataclass(frozen=True)
class Appendix:
    names: list[str]
    libraries: list[str]
    from_files: list[str]
    can_wait: bool  # a child whose own code unpickles may pass them on, unless it is a worker

    @classmethod
    def write(cls, pickler: Pickler) -> Appendix | None:
        """What it needs stays out of the parcel's own lists."""
        destination, definitions = pickler.destination, pickler.destination.definitions
        # Nobody knows yet what a pool's tasks will read. Most read no pickle, and must not suffer.
        is_precaution = isinstance(destination, ToPool) and not definitions.may_unpickle
        is_wanted = definitions.may_unpickle or is_precaution
        if not (is_wanted and (names := implicit_globals.for_pickles(definitions))):
            return None
        definitions.weighs_by_pickling = is_precaution
        can_wait = is_precaution or isinstance(destination, ToWorker)
        before = definitions.libraries, definitions.incomplete
        definitions.libraries, definitions.incomplete = {}, {}
        steps = [implicit_globals.sending(definitions, names), cache_entries.step(pickler)]
        try:
            pickler.dumps(steps).release()
        except Exception:
            if is_precaution:  # what has been written of it is never read
                return None
            raise
        finally:
            libraries, incomplete = definitions.libraries, definitions.incomplete
            definitions.libraries, definitions.incomplete = before
        from_files = (
            [] if destination.is_remote else filter(file_imports.importable_unchanged, incomplete)
        )
        return cls(names, list(libraries), list(from_files), can_wait)

    def offer(self, loader: Unpickler) -> None:
        """While the parcel's buffers and handles are being delivered."""
        if not self.can_wait:
            return self._load(loader)
        main, waiting = origins.main_globals(), [contextvars.copy_context()]

        def look_for(name: str) -> Any:
            with (definitions := received.current().definitions).lock:
                if name in self.names and waiting:
                    waiting.pop().run(self._load, loader)
                    definitions.mark_all_inherited()
            if name not in main:
                raise AttributeError(f"module '__main__' has no attribute {name!r}")
            return main[name]

        main["__getattr__"] = look_for
        return None

    def _load(self, loader: Unpickler) -> None:
        modules.import_libraries(self.libraries)
        file_imports.import_all(self.from_files)
        loader.load()
