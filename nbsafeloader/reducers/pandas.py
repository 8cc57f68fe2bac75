"""The reducer that keeps pandas' Copy-on-Write working in a child.

A frame and its slices share memory only until one of them is written. Their arrays still share
memory in the child, but pandas' own pickles drop its record of that.
"""

from __future__ import annotations

from typing import Any

from nbsafeloader.base.pickle_steps import Reduced
from nbsafeloader.pickling import unpickler
from nbsafeloader.pickling.destination import Destination
from nbsafeloader.pickling.reducer_registry import reducer_for


@reducer_for("pandas.core.internals.managers:BaseBlockManager", subclasses=True)
def reduce_manager(manager: Any, destination: Destination) -> Reduced:
    records = filter(None, (getattr(block, "refs", None) for block in manager.blocks))
    if not (destination.accepts_placeholders and any(each.has_reference() for each in records)):
        return NotImplemented
    create, arguments, state = (*manager.__reduce_ex__(destination.protocol), None)[:3]
    return create, arguments, (state,), None, None, _mark_as_shared


def _mark_as_shared(manager: Any, wrapped_state: tuple[Any]) -> None:
    if (state := wrapped_state[0]) is not None:
        unpickler.set_state(manager, None, state)
    manager.nbsafeloader_view = manager.copy(deep=False)  # while it lives, a write copies first
