"""The reducer for SQLAlchemy's engines, sessions, tables and models.

It copies them attribute by attribute, as fork would, since the library's own pickling drops event
listeners, and looks for mappers that a child does not have yet. Database connections are not sent:
a child makes its own, and an object is refused if that would lose something.

The objects form one dense graph, too deep to recurse into, whose sets hold objects that are still
being built. So each is unpickled empty, and a queue of later steps fills them all.
"""

from __future__ import annotations

import collections
import enum
import functools
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic

from nbsafeloader.base.errors import SendProblem
from nbsafeloader.base.objects import attributes, origins
from nbsafeloader.base.pickle_steps import (
    CallOnLoad,
    LazyList,
    LazyValue,
    Reduced,
    with_steps_after,
)
from nbsafeloader.memory.open_files import FileRef
from nbsafeloader.pickling import classes, job_state, unpickler
from nbsafeloader.pickling.destination import Destination
from nbsafeloader.pickling.reducer_registry import TypeFamily, reducer_for
from nbsafeloader.reducers import sqlite

_CONTAINERS = (dict, list, set)
# These are hashed or built by value, so they cannot start empty. Their own pickling is complete.
_VALUE_CLASSES = ("util:immutabledict", "sql.operators:custom_op", "engine:Row")
# These are sent with a token, as classes are, so that a process which has one already uses its own.
_DEFINITION_CLASSES = (
    "sql.schema:SchemaItem",
    "sql.schema:MetaData",
    "orm:registry",
    "orm:Mapper",
    "orm:MapperProperty",
    "orm:ClassManager",
    "orm:QueryableAttribute",
)
_SESSION_ID_SHIFT = 2**32  # subtracted from a session's id, since a child counts its own from 1


@dataclass
class _GraphState:
    """The state of one pickling, kept in `Destination.scratch`."""

    waiting: collections.deque[CallOnLoad] | None = None  # None until an outermost object begins
    queued: set[int] = field(default_factory=set)
    constants: dict[type, dict[int, tuple[type, str]]] = field(default_factory=dict)


def _is_from_sqlalchemy(cls: type) -> bool:
    return origins.is_in_packages(cls.__module__, ("sqlalchemy",))


@reducer_for(TypeFamily("sqlalchemy", _is_from_sqlalchemy))
def reduce_sqlalchemy_object(part: Any, destination: Destination) -> Reduced:
    kind, graph = type(part), destination.scratch.setdefault(_GraphState, _GraphState())
    if place := _class_constants(kind, graph).get(id(part)):
        return getattr, place
    if _is_a(part, "util:OrderedSet", "util:IdentitySet"):
        return kind, (list(part),)
    if _is_a(part, "util:symbol") and int(part) == hash(part.name):
        return kind, (part.name,)  # its own pickle insists on that hash, which differs in a child
    # A model's instance is a plain object, and only its InstanceState needs this reducer.
    is_row = hasattr(kind, "_sa_class_manager")
    if is_row or issubclass(kind, enum.Enum) or _is_a(part, *_VALUE_CLASSES):
        return NotImplemented
    if _is_a(part, "event.base:_Dispatch") and part._instance_cls is None:
        return getattr, (part._events, "dispatch")
    if _is_a(part, "event.base:_Dispatch", "event.base:_JoinedDispatcher"):
        create = _empty_dispatch(part)
        fill = CallOnLoad(_add_dispatch_listeners, part, _dispatch_listeners(part))
    elif _is_only_attributes(kind):
        held, steps = _attributes_and_steps(part, destination)
        create = _creation_step(part)
        fill = CallOnLoad(_fill, part, held, _container_items(part), *steps)
    else:
        return NotImplemented
    return with_steps_after(create.function, create.args, _queue_fill(part, fill, graph))


def _class_constants(kind: type, graph: _GraphState) -> dict[int, tuple[type, str]]:
    """Return where the library keeps constants of type `kind`, such as null(), by their ids.

    They are attributes of a class, and the library tests them by identity.
    """
    if kind not in graph.constants:
        graph.constants[kind] = {
            id(member): (base, name)
            for base in kind.__mro__
            if _is_from_sqlalchemy(base) and origins.is_found_by_name(base)
            for name, member in vars(base).copy().items()
            if type(member) is kind
        }
    return graph.constants[kind]


def _is_only_attributes(kind: type) -> bool:
    """Return whether attributes and a built-in container's items are all that an instance holds."""
    plain = (object, Generic, *_CONTAINERS)
    return all(classes.is_made_in_python(base) or base in plain for base in kind.__mro__)


def _queue_fill(part: Any, fill: CallOnLoad, graph: _GraphState) -> LazyList | None:
    """Queue the step `fill`. For the outermost object, return the step that runs the queue."""
    if id(part) in graph.queued:  # a cycle through its own arguments has led back to it
        return None
    is_first = not graph.queued
    graph.queued.add(id(part))
    if graph.waiting is not None:
        graph.waiting.append(fill)
        return None
    waiting = graph.waiting = collections.deque([fill])
    if is_first:
        waiting.append(CallOnLoad(_add_class_listeners, _class_listeners()))

    def next_round() -> list[CallOnLoad]:
        fills = list(waiting)
        waiting.clear()
        if not fills:
            graph.waiting = None
        return fills

    return LazyList(iter(lambda: LazyValue(next_round) if graph.waiting is waiting else None, None))


def _creation_step(part: Any) -> CallOnLoad:
    """Return a step that unpickles as an empty `part`, or as the receiver's own one."""
    kind = type(part)
    if _is_a(part, "sql.annotation:Annotated"):
        # Its class is made on demand, and it hashes as the element that it stands for.
        return CallOnLoad(_create_annotated, kind.__bases__[-1], part._Annotated__element)
    if not (kind.__weakrefoffset__ and _is_a(part, *_DEFINITION_CLASSES)):
        return CallOnLoad(_create_blank, kind)
    token = job_state.current().definitions.token_of(part)
    model = attributes.read_all(part).get("class_")
    members = vars(model).copy() if isinstance(model, type) else {}
    name = next((name for name, member in members.items() if member is part), None)
    if name is None:
        return CallOnLoad(_create_definition, kind, token)
    is_configured = getattr(members.get("__mapper__"), "configured", False)
    return CallOnLoad(_create_member, kind, token, model, name, is_configured)


def _container_items(part: Any) -> Any:
    if isinstance(part, dict):
        return list(dict.items(part))
    base = next((base for base in _CONTAINERS if isinstance(part, base)), None)
    return base and list(base.__iter__(part))


def _attributes_and_steps(
    part: Any, destination: Destination
) -> tuple[dict[str, Any], list[CallOnLoad]]:
    """Return the attributes that `part` should have in the child, and any further steps."""
    held, steps = attributes.read_all(part), []
    if _is_a(part, "sql.annotation:Annotated"):
        del held["_hash"]
    elif _is_a(part, "util:LRUCache"):
        held["_data"] = {}  # compiled statements
    elif _is_a(part, "pool:Pool"):
        held = _pool_without_connections(part, destination)
    elif _is_a(part, "engine:Engine"):
        _refuse_shared_memory(part.url)
    elif _is_a(part, "engine:Connection"):
        _refuse_unfinished(part)
        held.update(_dbapi_connection=None, _transaction=None, _nested_transaction=None)
        held.pop("_trans_context_manager", None)
    elif _is_a(part, "orm:Session"):
        for connection, *_ in part._transaction._connections.values() if part._transaction else ():
            _refuse_unfinished(connection)
        held.update(_transaction=None, _nested_transaction=None)
        held.pop("_trans_context_manager", None)
        held["hash_key"] -= _SESSION_ID_SHIFT
        steps.append(CallOnLoad(_register_session, held["hash_key"], part))
    elif _is_a(part, "orm:InstanceState") and (session := part.session):
        held["session_id"] -= _SESSION_ID_SHIFT
        steps.append(CallOnLoad(_register_session, held["session_id"], session))
    return held, steps


def _create_blank(kind: Any) -> Any:
    base: Any = next((base for base in _CONTAINERS if issubclass(kind, base)), object)
    part = base.__new__(kind)
    job_state.current().definitions.blank.add(id(part))
    return part


def _create_definition(kind: type, token: str) -> Any:
    known = job_state.current().definitions
    if (part := known.get(token)) is None:
        known.add(token, part := _create_blank(kind))
    return part


def _create_member(kind: type, token: str, model: Any, name: str, is_configured: bool) -> Any:
    """Create a model's attribute, unless this process imported the model and so has its own."""
    known = job_state.current().definitions
    mapper = vars(model).get("__mapper__")
    if mapper is None or known.get(token) is not None or id(model) in known.blank:
        return _create_definition(kind, token)
    if is_configured and id(mapper) not in known.blank:
        mapper._check_configure()
    return vars(model)[name] if name in vars(model) else _create_definition(kind, token)


def _create_annotated(original: type, element: Any) -> Any:
    from sqlalchemy.sql import annotation

    part = _create_blank(annotation._new_annotation_type(original, annotation.Annotated))
    vars(part)["_hash"] = hash(element)
    return part


def _fill(part: Any, held: dict[str, Any], items: Any, *_steps: Any) -> None:
    """Fill an object from `_create_blank`, and leave alone one that this process had already."""
    if id(part) not in (blank := job_state.current().definitions.blank):
        return
    blank.remove(id(part))
    attributes.write(part, held)
    for base, add in ((dict, dict.update), (list, list.extend), (set, set.update)):
        if items and issubclass(type(part), base):
            add(part, items)  # bypasses the instrumentation, which would record a change


def _register_session(number: int, session: Any) -> None:
    """Register a session under its id, by which its rows find it to load what they lack."""
    sys.modules["sqlalchemy.orm.session"]._sessions[number] = unpickler.keep_alive(session)


def _pool_without_connections(pool: Any, destination: Destination) -> dict[str, Any]:
    """Return the attributes of a pool like this one that has not connected yet.

    If the database may exist only in the pool's connection, that is sent too, for the first use.
    """
    held = {**vars(pool), **vars(pool.recreate()), "dispatch": pool.dispatch}
    record, has_only_one = held.pop("connection", None), True  # a StaticPool's
    if _is_a(pool, "pool:SingletonThreadPool"):
        record = getattr(pool._conn, "current", lambda: None)()
    elif _is_a(pool, "pool:QueuePool"):
        record, has_only_one = next(iter(getattr(pool._pool, "queue", ())), None), False
    held["_invoke_creator"] = connect = pool._invoke_creator
    if (connection := record and record.dbapi_connection) is None:
        return held
    if path := _sqlite_file(connection):
        held["_invoke_creator"] = _PoolConnector(connect, FileRef.at(path, destination.is_remote))
    elif has_only_one or path is not None:  # the database may exist only in that connection
        held["_invoke_creator"] = _PoolConnector(connect, None, connection)
    return held


def _sqlite_file(connection: Any) -> str | None:
    """Return a connection's file, or "" if it is in memory, or None if it is not sqlite's."""
    if not isinstance(connection, origins.find_loaded("sqlite3", "Connection") or ()):
        return None
    cursor = connection.cursor()
    cursor.row_factory = None
    path = cursor.execute("pragma database_list").fetchall()[0][2]
    return sqlite.file_path_or_empty(os.fsdecode(path))


def _refuse_shared_memory(url: Any) -> None:
    text = url.render_as_string()
    is_named = "cache=shared" in text and "memory" in text
    if url.get_backend_name() == "sqlite" and (is_named or "vfs=memdb" in text):
        raise SendProblem(
            "its database is in memory that several connections share",
            "Keep the database in a file. Or create and fill it through "
            "create_engine('sqlite://'), which is copied to each worker.",
        )


def _refuse_unfinished(connection: Any) -> None:
    """Raise if a connection has state that the child's new connection would not see."""
    if connection.closed or connection.invalidated:
        return
    driver = connection.connection.dbapi_connection
    path = _sqlite_file(driver)
    # Only sqlite says whether a transaction has written anything.
    if connection.in_transaction() if path is None else driver.in_transaction:
        raise SendProblem(
            "it is in a transaction, which no other process can see", "Call its commit() first."
        )
    if path == "" and not _is_a(
        connection.engine.pool, "pool:StaticPool", "pool:SingletonThreadPool"
    ):
        raise SendProblem(
            "its database is in memory, and its pool would connect to a new, empty one",
            "Pass poolclass=sqlalchemy.StaticPool to create_engine().",
        )
    level = "isolation_level"
    if connection.get_execution_options().get(level):
        raise SendProblem(
            f"its {level} setting cannot be copied", f"Pass {level} to create_engine()."
        )


@dataclass
class _PoolConnector:
    """Replaces a pool's function for connecting. The pool runs its listeners on the result."""

    connect: Callable[[Any], Any]
    file: FileRef | None
    connection: Any = None

    def __call__(self, record: Any) -> Any:
        if self.file:
            self.file.verified()  # or sqlite would create an empty one
        first, self.connection = self.connection, None
        return self.connect(record) if first is None else first


def _empty_dispatch(dispatch: Any) -> CallOnLoad:
    """Return a step that unpickles as `dispatch`, which holds event listeners, without them."""
    if _is_a(dispatch, "event.base:_JoinedDispatcher"):
        return CallOnLoad(_join, dispatch.local, dispatch.parent)
    return CallOnLoad(_create_dispatch, dispatch._events, dispatch._instance_cls)


def _dispatch_listeners(dispatch: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return a dispatch's listeners, by the name of their event, and its other attributes."""
    found = {}
    for name in dispatch._events.dispatch._event_names:
        own = _own_collection(getattr(dispatch, name))
        if own.listeners:
            found[name] = list(own.listeners), set(own.propagate), own._exec_once, own._is_asyncio
    return found, dict(origins.namespace_of(dispatch))


def _own_collection(collection: Any) -> Any:
    return collection.local if _is_a(collection, "event.attr:_JoinedListener") else collection


def _class_listeners() -> list[tuple[Any, ...]]:
    """Return the listeners on whole classes, as from listens_for(Engine, ...).

    A sessionmaker's are among them, since each sessionmaker has a class of its own.
    """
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


def _add_dispatch_listeners(dispatch: Any, saved: tuple[dict[str, Any], dict[str, Any]]) -> None:
    found, others = saved
    origins.namespace_of(dispatch).update(others)
    for name, (listeners, propagated, has_run, is_asyncio) in found.items():
        own = _own_collection(getattr(dispatch, name).for_modify(dispatch))
        own.listeners.extend(listeners)
        own.propagate.update(propagated)
        own._exec_once, own._is_asyncio = has_run, is_asyncio


def _add_class_listeners(found: list[tuple[Any, ...]]) -> None:
    job = job_state.current()
    for events, name, target, listeners, has_events in found if job.is_spawned else ():
        event = getattr(events.dispatch, name)
        before = {cls: list(present) for cls, present in event._clslevel.items()}
        job.rollback.callback(_restore_class_listeners, event, before)
        event.update_subclass(target)
        event._clslevel[target].clear()
        event._clslevel[target].extend(listeners)
        if has_events and not target._has_events:
            job.rollback.set(target, "_has_events", True)


def _restore_class_listeners(event: Any, before: dict[type, list[Any]]) -> None:
    """Undo a job's listeners, also in classes that inherited them during the job."""
    classes_now = dict(event._clslevel)
    for cls, present in classes_now.items():
        present.clear()
        present.extend(before.get(cls, ()))
    for cls in classes_now.keys() - before.keys():
        event.update_subclass(cls)


def _is_a(part: Any, *names: str) -> bool:
    """Test for classes such as "pool:QueuePool", without importing their modules."""
    return issubclass(type(part), _loaded_classes(names, len(sys.modules)))


@functools.lru_cache(maxsize=64)
def _loaded_classes(names: tuple[str, ...], _imported: int) -> tuple[type, ...]:
    """Look up classes. `_imported` counts the modules, so that an import renews the cache."""
    found = (origins.find_loaded(*f"sqlalchemy.{name}".split(":")) for name in names)
    return tuple(filter(None, found))
