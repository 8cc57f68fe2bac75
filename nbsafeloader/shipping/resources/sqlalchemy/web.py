"""Copy the library's objects attribute by attribute, as fork would.

Its own hooks drop listeners, and look for mappers that a child does not have yet. Each object
arrives empty and is filled later, from a queue: they form one dense web, too deep to recurse into,
whose sets hold objects that are still being built.
"""

from __future__ import annotations

import collections
import enum
import sys
from dataclasses import dataclass, field
from typing import Any, Generic

from nbsafeloader.objects import attributes, origins
from nbsafeloader.objects.steps import Call, Each, Later, Reduced, then
from nbsafeloader.shipping import received, unpickler
from nbsafeloader.shipping.code import classes
from nbsafeloader.shipping.destination import Destination
from nbsafeloader.shipping.reducers import Family, reduces
from nbsafeloader.shipping.resources.sqlalchemy import connections, listeners
from nbsafeloader.shipping.resources.sqlalchemy.kinds import is_a

_CONTAINERS = (dict, list, set)
# Hashed or built by value, so they cannot arrive empty. Their own pickling is complete.
_VALUES = ("util:immutabledict", "sql.operators:custom_op", "engine:Row")
# As with classes, a process that has one already uses its own.
_DEFINITIONS = (
    "sql.schema:SchemaItem",
    "sql.schema:MetaData",
    "orm:registry",
    "orm:Mapper",
    "orm:MapperProperty",
    "orm:ClassManager",
    "orm:QueryableAttribute",
)
_FOREIGN_SESSIONS = 2**32  # taken from a session's number, as a child counts its own from 1


@dataclass
class _Web:
    """Of one packing."""

    waiting: collections.deque[Call] | None = None  # None until an outermost object begins
    queued: set[int] = field(default_factory=set)
    constants: dict[type, dict[int, tuple[type, str]]] = field(default_factory=dict)


def _is_librarys(cls: type) -> bool:
    return origins.within(cls.__module__, ("sqlalchemy",))


@reduces(Family("sqlalchemy", _is_librarys))
def reduce_part(part: Any, destination: Destination) -> Reduced:
    kind, web = type(part), destination.scratch.setdefault(_Web, _Web())
    if place := _constants(kind, web).get(id(part)):
        return getattr, place
    if is_a(part, "util:OrderedSet", "util:IdentitySet"):
        return kind, (list(part),)
    if is_a(part, "util:symbol") and int(part) == hash(part.name):
        return kind, (part.name,)  # its own pickle insists on that hash, which differs in a child
    is_row = hasattr(kind, "_sa_class_manager")  # its state is a part, and the rest is plain
    if is_row or issubclass(kind, enum.Enum) or is_a(part, *_VALUES):
        return NotImplemented
    if is_a(part, "event.base:_Dispatch") and part._instance_cls is None:
        return getattr, (part._events, "dispatch")
    if is_a(part, "event.base:_Dispatch", "event.base:_JoinedDispatcher"):
        create, fill = (
            listeners.empty_dispatch(part),
            Call(listeners.add_to_dispatch, part, listeners.of_dispatch(part)),
        )
    elif _is_only_attributes(kind):
        held, steps = _contents(part, destination)
        create, fill = _empty(part), Call(_fill, part, held, _items(part), *steps)
    else:
        return NotImplemented
    return then(create.function, create.args, _enqueue(part, fill, web))


def _constants(kind: type, web: _Web) -> dict[int, tuple[type, str]]:
    """Those such as null(), which the library keeps on their class and tests by identity."""
    if kind not in web.constants:
        web.constants[kind] = {
            id(member): (base, name)
            for base in kind.__mro__
            if _is_librarys(base) and origins.found_by_name(base)
            for name, member in vars(base).copy().items()
            if type(member) is kind
        }
    return web.constants[kind]


def _is_only_attributes(kind: type) -> bool:
    plain = (object, Generic, *_CONTAINERS)
    return all(classes.is_made_in_python(base) or base in plain for base in kind.__mro__)


def _enqueue(part: Any, fill: Call, web: _Web) -> Each | None:
    """For the outermost object, the step that fills them all."""
    if id(part) in web.queued:  # a cycle through its own arguments has led back to it
        return None
    is_first = not web.queued
    web.queued.add(id(part))
    if web.waiting is not None:
        web.waiting.append(fill)
        return None
    waiting = web.waiting = collections.deque([fill])
    if is_first:
        waiting.append(Call(listeners.add_to_classes, listeners.of_classes()))

    def next_round() -> list[Call]:
        fills = list(waiting)
        waiting.clear()
        if not fills:
            web.waiting = None
        return fills

    return Each(iter(lambda: Later(next_round) if web.waiting is waiting else None, None))


def _empty(part: Any) -> Call:
    kind = type(part)
    if is_a(part, "sql.annotation:Annotated"):
        # Its class is made on demand, and it hashes as the element that it stands for.
        return Call(_create_annotated, kind.__bases__[-1], part._Annotated__element)
    if not (kind.__weakrefoffset__ and is_a(part, *_DEFINITIONS)):
        return Call(_create, kind)
    token = received.current().definitions.token_of(part)
    model = attributes.held_by(part).get("class_")
    members = vars(model).copy() if isinstance(model, type) else {}
    name = next((name for name, member in members.items() if member is part), None)
    if name is None:
        return Call(_create_definition, kind, token)
    is_configured = getattr(members.get("__mapper__"), "configured", False)
    return Call(_create_member, kind, token, model, name, is_configured)


def _items(part: Any) -> Any:
    if isinstance(part, dict):
        return list(dict.items(part))
    base = next((base for base in _CONTAINERS if isinstance(part, base)), None)
    return base and list(base.__iter__(part))


def _contents(part: Any, destination: Destination) -> tuple[dict[str, Any], list[Call]]:
    """Its attributes as they are to arrive, and the steps that go with them."""
    held, steps = attributes.held_by(part), []
    if is_a(part, "sql.annotation:Annotated"):
        del held["_hash"]
    elif is_a(part, "util:LRUCache"):
        held["_data"] = {}  # compiled statements
    elif is_a(part, "pool:Pool"):
        held = connections.pool_without_any(part, destination)
    elif is_a(part, "engine:Engine"):
        connections.refuse_shared_memory(part.url)
    elif is_a(part, "engine:Connection"):
        connections.refuse_unfinished(part)
        held.update(_dbapi_connection=None, _transaction=None, _nested_transaction=None)
        held.pop("_trans_context_manager", None)
    elif is_a(part, "orm:Session"):
        for connection, *_ in part._transaction._connections.values() if part._transaction else ():
            connections.refuse_unfinished(connection)
        held.update(_transaction=None, _nested_transaction=None)
        held.pop("_trans_context_manager", None)
        held["hash_key"] -= _FOREIGN_SESSIONS
        steps.append(Call(_enrol_session, held["hash_key"], part))
    elif is_a(part, "orm:InstanceState") and (session := part.session):
        held["session_id"] -= _FOREIGN_SESSIONS
        steps.append(Call(_enrol_session, held["session_id"], session))
    return held, steps


def _create(kind: Any) -> Any:
    base: Any = next((base for base in _CONTAINERS if issubclass(kind, base)), object)
    part = base.__new__(kind)
    received.current().definitions.blank.add(id(part))
    return part


def _create_definition(kind: type, token: str) -> Any:
    known = received.current().definitions
    if (part := known.get(token)) is None:
        known.enrol(token, part := _create(kind))
    return part


def _create_member(kind: type, token: str, model: Any, name: str, is_configured: bool) -> Any:
    """A model that this process has imported keeps the mapper that the import gave it."""
    known = received.current().definitions
    mapper = vars(model).get("__mapper__")
    if mapper is None or known.get(token) is not None or id(model) in known.blank:
        return _create_definition(kind, token)
    if is_configured and id(mapper) not in known.blank:
        mapper._check_configure()
    return vars(model)[name] if name in vars(model) else _create_definition(kind, token)


def _create_annotated(original: type, element: Any) -> Any:
    from sqlalchemy.sql import annotation

    part = _create(annotation._new_annotation_type(original, annotation.Annotated))
    vars(part)["_hash"] = hash(element)
    return part


def _fill(part: Any, held: dict[str, Any], items: Any, *_steps: Any) -> None:
    if id(part) not in (blank := received.current().definitions.blank):
        return
    blank.remove(id(part))
    attributes.put(part, held)
    for base, add in ((dict, dict.update), (list, list.extend), (set, set.update)):
        if items and issubclass(type(part), base):
            add(part, items)  # past its instrumentation, which would record a change


def _enrol_session(number: int, session: Any) -> None:
    """Its rows find it by that number, to load what they lack."""
    sys.modules["sqlalchemy.orm.session"]._sessions[number] = unpickler.keep(session)
