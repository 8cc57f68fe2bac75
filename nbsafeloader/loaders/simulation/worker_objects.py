"""A simulated worker's version of all that a dataset holds, or names in its code.

Code and the nearest objects keep their identity, since a handle may call back into them: their
contents are swapped for each batch. The rest is copied once, so a batch costs the same whatever
the size of the data.
"""

from __future__ import annotations

import builtins
import collections
import contextlib
import copy
import functools
import importlib.util
import os
import sys
import threading
import types
import warnings
from collections.abc import Iterable
from typing import Any

from nbsafeloader.base.errors import SendProblem
from nbsafeloader.base.objects import (
    attributes,
    code_analysis,
    cpython_tables,
    object_graph,
    origins,
    random_seeds,
)
from nbsafeloader.base.patches import Rollback
from nbsafeloader.libraries import raw_access
from nbsafeloader.loaders.simulation import shared_objects, switched_state
from nbsafeloader.loaders.simulation.array_copies import ArrayFiles, WorkerArrays
from nbsafeloader.loaders.simulation.copier import (
    CONTAINERS,
    PLAIN,
    Copier,
    ObjectKind,
    generator_behind,
    is_channel,
    is_users_code,
    reopen,
)
from nbsafeloader.pickling import placeholders
from nbsafeloader.reducers.per_worker import is_per_worker

SPARED = "reading it here would use up its items"
_MOST_IN_PLACE = 100
_READERS = (ObjectKind.STREAM, ObjectKind.ITERATOR)
_STARTING_THREADS = frozenset({"Thread", "Timer", "submit", "apply_async"})


class WorkerObjects(Copier):
    """`roots` are the worker's, and complete only while `places` hold the worker's values."""

    def __init__(self, roots: dict[str, Any], spares_streams: bool, files: ArrayFiles) -> None:
        """A stream that cannot be reopened is shared, or with `spares_streams` a placeholder."""
        self.places: list[switched_state.SwitchedValue] = []
        self.readers = Rollback()  # it closes those that were opened for the worker
        self._spares_streams, self._room = spares_streams, _MOST_IN_PLACE
        self.unseeded: list[
            tuple[Any, switched_state.SwitchedValue]
        ] = []  # generators, each with its state
        near = shared_objects.nearest_objects(roots)
        self.arrays = WorkerArrays(self.places, shared_objects.raw_addresses(near), files)
        super().__init__(self.arrays.view_of)
        self._near, self._held_elsewhere = (
            set(map(id, near)),
            shared_objects.held_elsewhere(near, self._kinds),
        )
        self._variables: set[object] = set()  # the globals and cells that have been dealt with
        self._global_generators = set(map(id, switched_state.global_generators().values()))
        self._trackers: set[int] = set()
        self._mirrors: dict[int, set[str]] = {}  # attributes, by the id of their owner
        if not spares_streams:
            self._find_trackers(near)
            self._find_what_is_in_step(near)
        self._unfilled.append((self._reach_behind_handles, near))
        self.roots = dict(zip(roots, self.copy_all(tuple(roots.values())), strict=True))
        self.arrays.finish()

    def _is_own_instance(self, value: Any) -> bool:
        return self._kinds.of(value) is ObjectKind.OWN and type(value) not in CONTAINERS

    def _find_trackers(self, near: list[Any]) -> None:
        """Find the objects and functions that follow something which cannot be swapped.

        One that reads a shared stream may note its place, as in `self.next_frame`. One that starts
        a thread works on between batches. So their plain values are shared with the notebook.
        """

        def is_followed(part: Any) -> bool:
            if type(part) is types.FunctionType and is_users_code(part):
                return not _STARTING_THREADS.isdisjoint(
                    code_analysis.names_used_by(part.__code__).mentioned
                )
            if issubclass(type(part), type):
                return issubclass(part, threading.Thread)
            return self._has_shared_stream([part])

        def is_tracker(owner: Any) -> bool:
            def opening(part: Any) -> Iterable[tuple[object_graph.PathStep, Any]]:
                is_open = part is owner or type(part) in PLAIN
                if not object_graph.is_code(
                    owner
                ):  # an instance may read through its code or its parts
                    is_open = is_open or self._kinds.of(part) in (ObjectKind.CODE, ObjectKind.OWN)
                return (
                    object_graph.first_non_scalar_parts(part, shared_objects.FIRST_ITEMS)
                    if is_open
                    else ()
                )

            return any(
                map(
                    is_followed,
                    object_graph.nearest_objects(
                        {"": owner}, shared_objects.MOST_OBJECTS, opening=opening
                    ),
                )
            )

        if not any(self._kinds.of(part) in _READERS or is_followed(part) for part in near):
            return
        for part in near:
            if self._is_own_instance(part) and is_tracker(part):
                self._trackers.add(id(part))
            elif type(part) is types.FunctionType and is_users_code(part) and is_tracker(part):
                self._unfilled.extend(
                    (self._keep_tracked, each) for each in self._variables_of(part)
                )

    def _find_what_is_in_step(self, near: list[Any]) -> None:
        """An array that a shared stream fills, and a note of a handle's setting, are shared too."""
        for part in near:
            is_a_function = type(part) is types.FunctionType and is_users_code(part)
            if not (is_a_function or self._is_own_instance(part)):
                continue
            held, functions = shared_objects.variables_of(part)
            kinds = {name: self._kinds.of(value) for name, value in held.items()}
            if handles := {name for name, kind in kinds.items() if kind is ObjectKind.HANDLE}:
                self._mirrors[id(part)] = shared_objects.mirroring(handles, functions)
            if streams := {
                name
                for name, value in held.items()
                if id(value) in self._trackers or self._has_shared_stream([value])
            }:
                for name in shared_objects.filled_from(streams, functions):
                    if kinds.get(name) is ObjectKind.ARRAY:
                        self.arrays.leave_alone(held[name])

    def _has_shared_stream(self, values: Iterable[Any]) -> bool:
        return any(
            type(value) not in object_graph.SCALAR_TYPES
            and self._kinds.of(value) in _READERS
            and self._copy(value) is value
            for value in values
        )

    def _reach_behind_handles(self, near: list[Any]) -> None:
        """A library's object that is left alone may hold the user's objects, or a generator."""
        for part in near:
            if self._is_own_instance(part) or self._kinds.of(part) in (
                ObjectKind.CODE,
                ObjectKind.GENERATOR,
            ):
                self._unfilled.append((self._copy, part))

    def _make(self, value: Any, kind: ObjectKind) -> Any:
        match kind:
            case ObjectKind.CODE:
                self._unfilled.append((self._keep_code, value))
                return value
            case ObjectKind.GENERATOR:
                return self._make_generator(value)
            case ObjectKind.FRAME:
                return self._make_frame(value)
            case ObjectKind.IMAGE:
                return self._make_image(value)
            case ObjectKind.BUFFER:
                return value if id(value) in self._held_elsewhere else copy.copy(value)
            case ObjectKind.ITERATOR:
                return self._make_iterator(value)
            case ObjectKind.STREAM:
                return self._make_stream(value)
            case ObjectKind.WRAPPER if is_per_worker(value):
                return self._make_per_worker(value)
            case ObjectKind.WRAPPER if type(value) is cpython_tables.LRU_CACHE_TYPE:
                return self._make_cache(value)
        return super()._make(value, kind)

    def _make_instance(self, value: Any) -> Any:
        cls, base = type(value), raw_access.base_among(type(value), CONTAINERS)
        is_small = base is None or base.__len__(value) <= shared_objects.SMALL_CONTAINER
        may_stay = id(value) in self._near and is_small and self._room > 0
        if id(value) in self._trackers:
            return self._keep_tracker(value)
        if may_stay and (cls not in CONTAINERS or id(value) in self._held_elsewhere):
            return self._keep_in_place(value, base)
        if cls is set and raw_access.are_identical(
            self._copy_each(members := list(value)), members
        ):
            # A set's order depends on its history, and a dataset may go by that order.
            for candidate in (value.copy(), set(members)):
                if raw_access.are_identical(list(candidate), members):
                    return candidate
            return self._keep_in_place(value, base) if may_stay else value
        if cls is not base and self._has_shared_stream(attributes.read_all(value).values()):
            return value
        return super()._make_instance(value)

    def _keep_in_place(self, value: Any, base: type | None) -> Any:
        self._room -= 1
        if base:
            self._unfilled.append((self._keep_items, value))
        if type(value) is not base:
            place = switched_state.without(
                switched_state.of_attributes(value), self._mirrors.get(id(value), ())
            )
            self._unfilled.append((self._keep, place))
        return value

    def _keep_tracker(self, value: Any) -> Any:
        for name in attributes.read_all(value):
            self._unfilled.append((self._keep_tracked, switched_state.of_attributes(value, [name])))
        return value

    def _keep_tracked(self, place: switched_state.SwitchedValue) -> None:
        """One variable of a tracker. Arrays, instances and containers of such are still data."""
        value: Any = next(iter(place.other.values()), None)
        if type(value) not in PLAIN:
            if self._kinds.of(value) not in (ObjectKind.CONSTANT, ObjectKind.HANDLE, *_READERS):
                self._keep(place)
        elif type(value) is not collections.deque and any(
            object_graph.first_non_scalar_parts(value, shared_objects.FIRST_ITEMS)
        ):
            self._keep(place)
            copied, size = self._copy(value), len(value)
            # One that grows or is replaced is being filled from the stream after all.
            switched_state.hand_over_unless(
                place,
                lambda now: (
                    raw_access.are_identical([*now.values()], [copied]) and len(copied) == size
                ),
            )

    def _keep(self, place: switched_state.SwitchedValue) -> None:
        """Python's own entries, such as __annotations__, are no data."""
        for name, value in place.other.items():
            is_pythons = str(name).startswith("__") and name.endswith("__")
            if not is_pythons or self._kinds.of(value) in (ObjectKind.CODE, ObjectKind.WRAPPER):
                place.other[name] = self._copy(value)
        self.places.append(place)

    def _keep_items(self, container: Any) -> None:
        self.places.append(place := switched_state.of_items(container))
        place.other = [(self._copy(key), self._copy(value)) for key, value in place.other]

    def _keep_code(self, code: Any) -> None:
        if not is_users_code(code):  # but a decorator or a property may hold some
            self._copy_each(
                part
                for _, part in object_graph.non_scalar_parts(code)
                if object_graph.is_code(part)
            )
        elif issubclass(type(code), type):
            self._keep(switched_state.of_class(code))
            self._copy_each(code.__bases__)
        elif type(code) is types.FunctionType:
            self._keep_function(code)
        elif (namespace := origins.namespace_of(code)) is not origins.main_globals():
            self._keep(switched_state.of_entries(namespace))

    def _keep_function(self, function: types.FunctionType) -> None:
        namespace, used = function.__globals__, code_analysis.names_used_by(function.__code__)
        places = self._variables_of(function)
        if function.__defaults__ or function.__kwdefaults__:
            places.append(
                defaults := switched_state.of_fields(function, "__defaults__", "__kwdefaults__")
            )
            defaults.other["__kwdefaults__"] = self._copy(function.__kwdefaults__)
        for place in (*places, switched_state.of_attributes(function)):
            self._keep(place)
        for level, name in used.imports:
            with contextlib.suppress(ImportError):  # a relative one, outside any package
                whole = importlib.util.resolve_name(
                    "." * level + name, namespace.get("__package__")
                )
                self._copy(sys.modules.get(whole))

    def _variables_of(self, function: types.FunctionType) -> list[switched_state.SwitchedValue]:
        """The globals and the cells that it uses, other than those of earlier functions."""
        namespace, found = function.__globals__, dict[object, switched_state.SwitchedValue]()
        for name in code_analysis.names_used_by(function.__code__).globals:
            if name in namespace or not hasattr(builtins, name):
                found[id(namespace), name] = switched_state.of_entries(namespace, [name])
        for cell in function.__closure__ or ():
            found[id(cell)] = switched_state.of_fields(cell, "cell_contents")
        new = [place for key, place in found.items() if key not in self._variables]
        self._variables.update(found)
        return new

    def _make_generator(self, value: Any) -> Any:
        generator = generator_behind(value)
        if generator is not value:  # NumPy's Generator, around the one that has the state
            copied = self._copy(generator)
            return value if copied is generator else type(value)(copied)
        if id(value) in self._global_generators:
            return value
        if self._room <= 0 and id(value) not in self._near:
            return copy.deepcopy(value)
        self._room -= 1
        self.places.append(place := switched_state.of_generator(value))
        if random_seeds.is_unseeded(value):
            self.unseeded.append((value, place))
        return value

    def _make_frame(self, frame: Any) -> Any:
        if type(copied := frame.copy()) is not type(frame):
            return frame
        added = {name: part for name, part in vars(frame).items() if name not in vars(copied)}
        self._unfilled.append((self._fill_attributes, copied, added))
        columns = [copied] if copied.ndim == 1 else [column for _, column in copied.items()]
        for column in columns:
            if column.dtype == object:  # the cells may hold arrays or lists
                (cells := column.to_numpy()).flags.writeable = True
                self._unfilled.append((self._fill_objects, cells))
        return copied

    def _make_image(self, image: Any) -> Any:
        """PIL's own copy() drops the class and the format. One that reads a file is left alone."""
        with contextlib.suppress(ValueError):  # asking for further frames finds the file closed
            if getattr(image, "tile", None) or getattr(image, "is_animated", False):
                return image
        copied = object.__new__(type(image))
        vars(copied).update(vars(image))
        with contextlib.suppress(ValueError):  # close() has dropped its pixels
            copied.im = image.im.copy()
        copied.info, copied.palette = self._copy_each([image.info, image.palette])
        return copied

    def _make_per_worker(self, proxy: Any) -> Any:
        """A worker builds its own value, but some handles refuse to be open twice in a process."""
        built = proxy._per_worker[1].get(os.getpid())
        if self._kinds.of(built) is ObjectKind.HANDLE and not self._spares_streams:
            return proxy
        return self._rebuild(*proxy.__reduce__())

    def _make_cache(self, cached: Any) -> Any:
        if not origins.is_user_module(getattr(cached, "__module__", None)):
            return cached
        copied = functools.lru_cache(**cached.cache_parameters())(self._copy(cached.__wrapped__))
        vars(copied).update(vars(cached) | vars(copied))
        self._last.append(
            (
                cpython_tables.refill_lru_cache,
                copied,
                self._copy(cpython_tables.lru_entries(cached)),
            )
        )
        return copied

    def _make_iterator(self, iterator: Any) -> Any:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # that itertools will not pickle from Python 3.14
                make, arguments, *state = iterator.__reduce__()
            if not self._has_shared_stream(arguments):
                return self._rebuild(make, arguments, *state)
        except (TypeError, SendProblem):  # it has no such method, or is over a placeholder
            return self._unreadable(iterator)
        return iterator

    def _rebuild(self, make: Any, arguments: Any, state: Any = None, *rest: Any) -> Any:
        """From what a __reduce__ of Python's or of ours has returned."""
        copied = make(*self._copy_each(arguments))
        if state is not None:
            setter = rest[-1] if rest else type(copied).__setstate__
            self._last.append((setter, copied, self._copy(state)))
        return copied

    def _make_stream(self, stream: Any) -> Any:
        """One that a handle reads too, as a csv.reader does its file, must stay the same one."""
        if id(stream) in self._held_elsewhere and not self._spares_streams:
            return stream
        again = None if is_channel(stream) else reopen(stream, self.readers)
        is_new = type(again) is type(stream) and again is not stream
        return again if is_new else self._unreadable(stream)

    def _unreadable(self, stream: Any) -> Any:
        if not self._spares_streams:
            return stream
        obstacle = SendProblem.for_type(type(stream), SendProblem(SPARED, ""))
        return placeholders.Placeholder(obstacle, placeholders.base_names_of(type(stream)))
