"""Reducers for urllib3 and botocore, which keep a client's settings but not its connections.

Children that shared a kept-alive connection, as forked ones do, would read each other's responses.
"""

from __future__ import annotations

import queue
from typing import Any

from nbsafeloader.base.objects import attributes
from nbsafeloader.base.objects.attributes import defines_pickling
from nbsafeloader.base.pickle_steps import Reduced
from nbsafeloader.pickling.destination import Destination
from nbsafeloader.pickling.reducer_registry import reducer_for


@reducer_for("urllib3.connectionpool:HTTPConnectionPool", subclasses=True)
def reduce_pool(pool: Any, _destination: Destination) -> Reduced:
    state = dict(vars(pool))
    if (connections := state.get("pool")) is not None:  # or else it is closed
        state["pool"] = queue.LifoQueue(connections.maxsize)
        for _ in range(connections.maxsize):
            state["pool"].put(None)  # urllib3's mark for a connection that is yet to be made
    return object.__new__, (type(pool),), state, None, None, attributes.write


@reducer_for("botocore.httpsession:URLLib3Session", subclasses=True)
def reduce_boto_session(session: Any, _destination: Destination) -> Reduced:
    """Leave out the pool managers, whose SSLContext cannot be read. The child makes new ones."""
    if not hasattr(session, "_get_pool_manager_kwargs") or defines_pickling(type(session)):
        return NotImplemented
    state: dict[str, Any] = {**vars(session), "_manager": None, "_proxy_managers": {}}
    schemes = session._manager.pool_classes_by_scheme
    return object.__new__, (type(session),), (state, schemes), None, None, _restore_boto_session


def _restore_boto_session(session: Any, saved: tuple[dict[str, Any], Any]) -> None:
    import urllib3

    state, schemes = saved
    vars(session).update(state)
    session._manager = urllib3.PoolManager(**session._get_pool_manager_kwargs())
    session._manager.pool_classes_by_scheme = schemes
