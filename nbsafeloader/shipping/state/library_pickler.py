"""Pickle what a library holds, as far as the user's code, and never with a stand-in."""

from __future__ import annotations

import contextlib
import io
import pickle
import types
from collections.abc import Iterator
from typing import Any

from nbsafeloader.base.backends import BACKENDS
from nbsafeloader.base.errors import Obstacle
from nbsafeloader.base.patches import beneath_ours
from nbsafeloader.objects import addresses, attributes, descriptors, origins, paths
from nbsafeloader.objects.attributes import pickles_itself
from nbsafeloader.objects.steps import Call, Each, Later, Reduced
from nbsafeloader.shipping import reducers, unpickler
from nbsafeloader.shipping.code import classes
from nbsafeloader.shipping.destination import Destination
from nbsafeloader.shipping.per_worker import is_per_worker
from nbsafeloader.shipping.pickler import Pickler
from nbsafeloader.shipping.state import incoming, parts, scope, tokens
from nbsafeloader.shipping.state.differences import is_front_ends, is_users
from nbsafeloader.shipping.state.surveyor import Surveyor

_STEPS = (Call, Each, Later)


class _ToLibrary(Destination):
    is_starting = gets_stand_ins = False
    is_sending_globals = True


class LibraryPickler(Pickler):
    """What the child's library has already goes as its place.

    The pickle can be loaded unless it `met_users_code`, or was made `with_handles`.
    """

    def __init__(
        self, surveyor: Surveyor, opened: Any, with_handles: bool, parts_met: Iterator[int]
    ) -> None:
        super().__init__(Destination() if with_handles else _ToLibrary())
        self.met_users_code = False
        self.refusal: Exception | None = None  # by an object that was then sent another way
        self._surveyor, self._opened, self._parts = surveyor, opened, parts_met

    @property
    def has_only_files(self) -> bool:
        """Whether its handles are files, and no sockets, pipes or locks, which are machinery."""
        kinds = self.destination.handlers
        is_machinery = any(origins.within(each.__module__, ("socket", *BACKENDS)) for each in kinds)
        return not is_machinery and any(issubclass(each, io.IOBase) for each in kinds)

    def dumps(self, value: Any) -> memoryview:
        handles = self.destination.handles
        try:
            with handles.collecting() if handles else contextlib.nullcontext():
                return super().dumps(value)
        finally:
            self.clear_memo()  # it is part of a cycle

    def reducer_override(self, value: Any) -> Reduced:
        """An object that is only its attributes is copied as a fork would, though it refuses."""
        held = {} if paths.is_code(value) else origins.namespace_of(value)
        if (
            held
            and descriptors.holds_one(type(value).__module__, held)
            and not reducers.resource_for(type(value))
        ):
            raise Obstacle("it holds a file descriptor of this process")
        if base := _plain_base_of(type(value)):
            state = attributes.held_by(value), parts.items(value)
            return base.__new__, (type(value),), state, None, None, _fill
        try:
            reduced = super().reducer_override(value)
            # A semaphore's state has an address, which the child does not use.
            is_a_semaphore = self.destination.handles and "_semlock" in held
            return (object, ()) if is_a_semaphore else reduced
        except (TypeError, pickle.PicklingError, NotImplementedError) as error:
            # A new object may hold what an import made, as an edited copy of the defaults does.
            if self._opened is parts.ABSENT and (place := self._surveyor.place_of_opaque(value)):
                self.refusal = error.with_traceback(None)
                self.destination.definitions.libraries[place[0]] = None
                return incoming.original_at, (place,)
            kind = type(value)
            if not (parts.are_all_seen(kind) and scope.has_settings(str(kind.__module__))):
                raise
            self.refusal = error.with_traceback(None)
            return object.__new__, (kind,), attributes.held_by(value), None, None, attributes.put

    def persistent_id(self, value: Any) -> Any:
        kind = type(value)
        next(self._parts)
        if kind in paths.ATOMS:
            if addresses.is_address(value):
                raise Obstacle("it is a memory address in this process")
            return None
        if kind is tuple or kind in _STEPS or value is self._opened:
            return None
        if is_users(value) or is_per_worker(value):
            self.met_users_code = True
            return ""
        is_named = issubclass(kind, (type, types.FunctionType)) and origins.found_by_name(value)
        is_there_too = issubclass(kind, io.IOBase) or (
            is_named and beneath_ours(value) is not value
        )
        if is_front_ends(value) and not is_there_too:
            raise Obstacle("it belongs to the kernel")
        if kind is dict and tokens.is_of_a_module(value):
            raise Obstacle("it holds all of a module's globals")
        if place := not is_named and self._surveyor.place_of(value):
            self.destination.definitions.libraries[place[0]] = None
            return place
        if unpickler.has_finalizer(kind) and not self.destination.handles:
            raise Obstacle("a copy could close or delete what the original uses")
        return None

    def _replace(self, value: Any, obstacle: Obstacle) -> Reduced:
        raise obstacle


def _plain_base_of(kind: type) -> Any:
    """For a library's list or dict that pickle would fill through its methods, which may refuse."""
    if (base := parts.base_among(kind, (list, dict))) is None or reducers.registered_for(kind):
        return None
    own = [each for each in kind.__mro__[:-1] if each is not base]
    is_plain = all(classes.is_made_in_python(e) and not pickles_itself(e) for e in own)
    return base if is_plain and not reducers.stock_reducer(kind) else None


def _fill(container: Any, state: tuple[dict[str, Any], list[tuple[Any, Any]]]) -> None:
    attributes.put(container, state[0])
    parts.refill(container, state[1])
