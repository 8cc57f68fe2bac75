"""Event listeners, which the library's own pickling drops."""

from __future__ import annotations

import sys
from typing import Any

from nbsafeloader.objects import origins
from nbsafeloader.objects.steps import Call
from nbsafeloader.shipping import received
from nbsafeloader.shipping.resources.sqlalchemy.kinds import is_a


def empty_dispatch(dispatch: Any) -> Call:
    if is_a(dispatch, "event.base:_JoinedDispatcher"):
        return Call(_join, dispatch.local, dispatch.parent)
    return Call(_create_dispatch, dispatch._events, dispatch._instance_cls)


def of_dispatch(dispatch: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """For each event that has any, and the dispatch's other attributes."""
    found = {}
    for name in dispatch._events.dispatch._event_names:
        own = _own_collection(getattr(dispatch, name))
        if own.listeners:
            found[name] = list(own.listeners), set(own.propagate), own._exec_once, own._is_asyncio
    return found, dict(origins.namespace_of(dispatch))


def _own_collection(collection: Any) -> Any:
    return collection.local if is_a(collection, "event.attr:_JoinedListener") else collection


def of_classes() -> list[tuple[Any, ...]]:
    """As from listens_for(Engine, ...). A sessionmaker's are among them, since it has a class."""
    registrars = sys.modules["sqlalchemy.event.base"]._registrars
    return [
        (events, name, target, list(listeners), getattr(target, "_has_events", None) is True)
        for name, declared in list(registrars.items())
        for events in declared
        for target, listeners in list(getattr(events.dispatch, name)._clslevel.items())
        if listeners
    ]


def _create_dispatch(events: Any, target: type) -> Any:
    return events.dispatch._for_class(target)


def _join(local: Any, parent: Any) -> Any:
    return local._join(parent)


def add_to_dispatch(dispatch: Any, packed: tuple[dict[str, Any], dict[str, Any]]) -> None:
    found, others = packed
    origins.namespace_of(dispatch).update(others)
    for name, (listeners, propagated, has_run, is_asyncio) in found.items():
        own = _own_collection(getattr(dispatch, name).for_modify(dispatch))
        own.listeners.extend(listeners)
        own.propagate.update(propagated)
        own._exec_once, own._is_asyncio = has_run, is_asyncio


def add_to_classes(found: list[tuple[Any, ...]]) -> None:
    job = received.current()
    for events, name, target, listeners, has_events in found if job.is_spawned else ():
        event = getattr(events.dispatch, name)
        before = {cls: list(present) for cls, present in event._clslevel.items()}
        job.changes.callback(_put_back, event, before)
        event.update_subclass(target)
        event._clslevel[target].clear()
        event._clslevel[target].extend(listeners)
        if has_events and not target._has_events:
            job.changes.set(target, "_has_events", True)


def _put_back(event: Any, before: dict[type, list[Any]]) -> None:
    """Classes that were first used during the job have inherited its listeners too."""
    classes_now = dict(event._clslevel)
    for cls, present in classes_now.items():
        present.clear()
        present.extend(before.get(cls, ()))
    for cls in classes_now.keys() - before.keys():
        event.update_subclass(cls)
