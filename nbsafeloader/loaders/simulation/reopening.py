"""Open a file, a reader or a map a second time in this process, as it would be for a worker."""

from __future__ import annotations

import pickle
import sys
from types import ModuleType
from typing import Any

from nbsafeloader.base.errors import Obstacle
from nbsafeloader.base.patches import Patches, Rollback
from nbsafeloader.objects import origins
from nbsafeloader.objects.steps import Reduced
from nbsafeloader.shipping import received, reducers
from nbsafeloader.shipping.destination import Destination
from nbsafeloader.shipping.pickler import Pickler
from nbsafeloader.shipping.resources import readers


class ToThisProcess(Destination):
    """It takes no descriptor, which would share its offset, and none of the user's code."""

    is_starting = gets_stand_ins = False

    def reduce_definition(self, definition: Any) -> Reduced:
        raise Obstacle("it holds code that is loaded here already")

    def reduce_module(self, module: ModuleType) -> Reduced:
        return self.reduce_definition(module)


def reopened(value: Any, endings: Rollback | None = None) -> Any:
    """What `value` arrives as, or None if it cannot be sent. Closing `endings` closes a reader."""
    destination, resource = ToThisProcess(), reducers.resource_for(type(value))
    if resource and type(value).__module__.partition(".")[0] not in sys.stdlib_module_names:
        # Other reducers, such as SQLAlchemy's, count on being loaded in another process.
        if not origins.within(resource.reducer.__module__, (readers.__name__,)):
            return None
        destination.gets_stand_ins = True  # readers go only where they may fail
    try:
        pickled = Pickler(destination).dumps(value)
        with Patches() as patches:
            patches.set(received.current(), "changes", endings or Rollback())
            return None if destination.obstacles else pickle.loads(pickled)
    except Exception:  # a library's hooks may refuse in any way
        return None
