"""pandas objects that share memory only until one of them is written (Copy-on-Write).

Their arrays arrive sharing memory too, but pandas' pickles drop its record of that.
"""

from __future__ import annotations

from typing import Any

from nbsafeloader.objects.steps import Reduced
from nbsafeloader.shipping import unpickler
from nbsafeloader.shipping.destination import Destination
from nbsafeloader.shipping.reducers import reduces


@reduces("pandas.core.internals.managers:BaseBlockManager", subclasses=True)
def reduce_manager(manager: Any, destination: Destination) -> Reduced:
    records = filter(None, (getattr(block, "refs", None) for block in manager.blocks))
    if not (destination.gets_stand_ins and any(each.has_reference() for each in records)):
        return NotImplemented
    create, arguments, state = (*manager.__reduce_ex__(destination.protocol), None)[:3]
    return create, arguments, (state,), None, None, _mark_as_shared


def _mark_as_shared(manager: Any, packed: tuple[Any]) -> None:
    if (state := packed[0]) is not None:
        unpickler.set_state(manager, None, state)
    manager.nbsafeloader_view = manager.copy(deep=False)  # while it lives, a write copies first
