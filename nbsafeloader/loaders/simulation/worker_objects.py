"""Make a simulated worker's version of all that a dataset holds, or that its code names.

Code and the nearest objects keep their identity, since a handle may call back into them. Their
contents are switched for each batch. The rest is copied once, so a batch costs the same whatever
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
    CONTAINERS_AND_TUPLE,
    Copier,
    ObjectKind,
    generator_behind,
    is_channel,
    is_user_code,
    is_user_function,
    reopen,
)
from nbsafeloader.loaders.simulation.switched_state import SwitchedValue
from nbsafeloader.pickling import placeholders
from nbsafeloader.reducers.per_worker import is_per_worker

PROTECTED_STREAM_REASON = "reading it here would use up its items"
_MOST_SWITCHED_OBJECTS = 100
_STREAM_KINDS = (ObjectKind.STREAM, ObjectKind.ITERATOR)


class WorkerObjects(Copier):
    """A `Copier` that also switches, reopens or shares objects. Its constructor does all the work.

    `roots` are then the worker's, and are complete only while the values in `switched` are active.
    """

    def __init__(self, roots: dict[str, Any], protects_streams: bool, files: ArrayFiles) -> None:
        """See `SimulatedWorker` for the arguments."""
        self.switched: list[SwitchedValue] = []
        self.opened_readers = Rollback()  # closing it closes those that were opened for the worker
        self.unseeded_generators: list[tuple[Any, SwitchedValue]] = []  # each with its state
        self._protects_streams, self._switches_left = protects_streams, _MOST_SWITCHED_OBJECTS
        near = shared_objects.objects_near(roots)
        self.arrays = WorkerArrays(self.switched, shared_objects.raw_addresses(near), files)
        super().__init__(self.arrays.workers_version)

        # These sets and keys are ids.
        self._near = set(map(id, near))
        self._held_elsewhere = shared_objects.ids_held_elsewhere(near, self._classifier)
        self._global_generators = set(map(id, switched_state.global_generators().values()))
        self._sharing_scalars: set[int] = set()
        self._shared_attributes: dict[int, set[str]] = {}

        self._seen_variables: set[object] = set()  # globals and closure cells
        if not protects_streams:
            self._find_shared_scalars(near)
            self._find_variables_tied_to_handles(near)
        self._steps.append((self._reach_behind_handles, near))
        self.roots = dict(zip(roots, self.copy_all(tuple(roots.values())), strict=True))
        self.arrays.finish()

    # What the worker must share with the notebook

    def _find_shared_scalars(self, near: list[Any]) -> None:
        """Find the instances and functions whose numbers and texts the notebook must share.

        One that reads a shared stream may record its position, as in `self.next_frame`. One that
        starts a thread goes on working between batches, when the notebook's values are active.
        """

        def is_thread_or_stream(value: Any) -> bool:
            return shared_objects.starts_threads(value) or self._has_shared_stream([value])

        def may_matter(value: Any) -> bool:
            is_stream = self._classifier.kind_of(value) in _STREAM_KINDS
            return is_stream or shared_objects.starts_threads(value)

        if not any(map(may_matter, near)):
            return
        for owner in filter(self._has_user_variables, near):
            if not shared_objects.uses_any(owner, is_thread_or_stream, self._classifier):
                continue
            if is_user_function(owner):
                variables = self._unseen_variables_of(owner)
                self._steps.extend((self._switch_unless_scalar, each) for each in variables)
            else:
                self._sharing_scalars.add(id(owner))

    def _find_variables_tied_to_handles(self, near: list[Any]) -> None:
        """Share arrays that a shared stream fills, and attributes that mirror a handle's state."""
        for owner in filter(self._has_user_variables, near):
            held, setters = shared_objects.variables_and_setters(owner)
            kinds = {name: self._classifier.kind_of(value) for name, value in held.items()}
            if handles := {name for name, kind in kinds.items() if kind is ObjectKind.HANDLE}:
                mirrors = shared_objects.names_mirroring(handles, setters)
                self._shared_attributes[id(owner)] = mirrors
            if streams := {
                name
                for name, value in held.items()
                if id(value) in self._sharing_scalars or self._has_shared_stream([value])
            }:
                for name in shared_objects.names_filled_from(streams, setters):
                    if kinds.get(name) is ObjectKind.ARRAY:
                        self.arrays.share(held[name])

    def _has_shared_stream(self, values: Iterable[Any]) -> bool:
        """Whether any of `values` is a stream or an iterator of which the worker gets no copy."""
        return any(
            type(value) not in object_graph.SCALAR_TYPES
            and self._classifier.kind_of(value) in _STREAM_KINDS
            and self._copy(value) is value
            for value in values
        )

    def _has_user_variables(self, value: Any) -> bool:
        """Whether `value` is a function or an instance of the user's."""
        is_data = self._classifier.kind_of(value) is ObjectKind.USER_DATA
        return type(value) not in CONTAINERS if is_data else is_user_function(value)

    def _reach_behind_handles(self, near: list[Any]) -> None:
        """Visit the user's objects and random generators that a shared library object may hold."""
        kinds = ObjectKind.CODE, ObjectKind.RANDOM_GENERATOR
        for value in near:
            if self._has_user_variables(value) or self._classifier.kind_of(value) in kinds:
                self._steps.append((self._copy, value))

    # The worker's version of each kind of object

    def _new_copy(self, value: Any, kind: ObjectKind) -> Any:
        match kind:
            case ObjectKind.CODE:
                self._steps.append((self._switch_code, value))
                return value
            case ObjectKind.RANDOM_GENERATOR:
                return self._new_random_generator(value)
            case ObjectKind.DATA_FRAME:
                return self._new_data_frame(value)
            case ObjectKind.IMAGE:
                return self._new_image(value)
            case ObjectKind.BUFFER:
                return value if id(value) in self._held_elsewhere else copy.copy(value)
            case ObjectKind.ITERATOR:
                return self._new_iterator(value)
            case ObjectKind.STREAM:
                return self._new_stream(value)
            case ObjectKind.WRAPPER if is_per_worker(value):
                return self._new_per_worker(value)
            case ObjectKind.WRAPPER if type(value) is cpython_tables.LRU_CACHE_TYPE:
                return self._new_lru_cache(value)
        return super()._new_copy(value, kind)

    def _new_instance(self, value: Any) -> Any:
        cls, base = type(value), raw_access.base_among(type(value), CONTAINERS)
        is_small = base is None or base.__len__(value) <= shared_objects.SMALL_CONTAINER_ITEMS
        may_switch = id(value) in self._near and is_small and self._switches_left > 0
        if id(value) in self._sharing_scalars:
            for name in attributes.read_all(value):
                attribute = switched_state.of_attributes(value, [name])
                self._steps.append((self._switch_unless_scalar, attribute))
            return value
        if may_switch and (cls not in CONTAINERS or id(value) in self._held_elsewhere):
            return self._switch_contents(value, base)
        if cls is set and raw_access.are_identical(self._copy_each(items := list(value)), items):
            # A set's order depends on its history, and a dataset may go by that order.
            for candidate in (value.copy(), set(items)):
                if raw_access.are_identical(list(candidate), items):
                    return candidate
            return self._switch_contents(value, base) if may_switch else value
        if cls is not base and self._has_shared_stream(attributes.read_all(value).values()):
            return value
        return super()._new_instance(value)

    def _new_random_generator(self, value: Any) -> Any:
        generator = generator_behind(value)
        if generator is not value:  # NumPy's Generator, whose bit generator has the state
            copied = self._copy(generator)
            return value if copied is generator else type(value)(copied)
        if id(value) in self._global_generators:  # `SimulatedWorker` switches those
            return value
        if self._switches_left <= 0 and id(value) not in self._near:
            return copy.deepcopy(value)
        self._switches_left -= 1
        self.switched.append(state := switched_state.of_generator(value))
        if random_seeds.is_unseeded(value):
            self.unseeded_generators.append((value, state))
        return value

    def _new_data_frame(self, frame: Any) -> Any:
        if type(copied := frame.copy()) is not type(frame):
            return frame
        added = {name: value for name, value in vars(frame).items() if name not in vars(copied)}
        self._steps.append((self._fill_attributes, copied, added))
        columns = [copied] if copied.ndim == 1 else [column for _, column in copied.items()]
        for column in columns:
            if column.dtype == object:  # the cells may hold arrays or lists
                (cells := column.to_numpy()).flags.writeable = True
                self._steps.append((self._fill_object_array, cells))
        return copied

    def _new_image(self, image: Any) -> Any:
        """Copy a PIL image, unless it still reads its file. `Image.copy` drops class and format."""
        with contextlib.suppress(ValueError):  # asking for further frames finds the file closed
            if getattr(image, "tile", None) or getattr(image, "is_animated", False):
                return image
        copied = object.__new__(type(image))
        vars(copied).update(vars(image))
        with contextlib.suppress(ValueError):  # close() has dropped its pixels
            copied.im = image.im.copy()
        copied.info, copied.palette = self._copy_each([image.info, image.palette])
        return copied

    def _new_per_worker(self, proxy: Any) -> Any:
        """Return a proxy that will build its own value, unless the notebook's has built a handle.

        Some handles refuse to be open twice in one process.
        """
        built = proxy._per_worker.by_process.get(os.getpid())
        if self._classifier.kind_of(built) is ObjectKind.HANDLE and not self._protects_streams:
            return proxy
        return self._rebuild(*proxy.__reduce__())

    def _new_lru_cache(self, cached: Any) -> Any:
        """Copy a cached function of the user's, with its entries. A library's is shared."""
        if not origins.is_user_module(getattr(cached, "__module__", None)):
            return cached
        copied = functools.lru_cache(**cached.cache_parameters())(self._copy(cached.__wrapped__))
        vars(copied).update(vars(cached) | vars(copied))
        entries = self._copy(cpython_tables.lru_entries(cached))
        self._final_steps.append((cpython_tables.refill_lru_cache, copied, entries))
        return copied

    def _new_iterator(self, iterator: Any) -> Any:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # that itertools will not pickle from Python 3.14
                build, arguments, *state = iterator.__reduce__()
            if not self._has_shared_stream(arguments):
                return self._rebuild(build, arguments, *state)
        except (TypeError, SendProblem):  # it cannot be pickled, or it iterates over a placeholder
            return self._share_or_protect(iterator)
        return iterator

    def _rebuild(self, build: Any, arguments: Any, state: Any = None, *rest: Any) -> Any:
        """Build a copy from the result of a `__reduce__` that is Python's own or ours."""
        copied = build(*self._copy_each(arguments))
        if state is not None:
            set_state = rest[-1] if rest else type(copied).__setstate__
            self._final_steps.append((set_state, copied, self._copy(state)))
        return copied

    def _new_stream(self, stream: Any) -> Any:
        # If a handle reads the stream too, as a csv.reader does its file, both need the same one.
        if id(stream) in self._held_elsewhere and not self._protects_streams:
            return stream
        reopened = None if is_channel(stream) else reopen(stream, self.opened_readers)
        is_new = type(reopened) is type(stream) and reopened is not stream
        return reopened if is_new else self._share_or_protect(stream)

    def _share_or_protect(self, stream: Any) -> Any:
        """Return the notebook's own stream, or a placeholder if streams are protected."""
        if not self._protects_streams:
            return stream
        problem = SendProblem.for_type(type(stream), SendProblem(PROTECTED_STREAM_REASON, ""))
        return placeholders.Placeholder(problem, placeholders.base_names_of(type(stream)))

    # Objects that keep their identity

    def _switch(self, variables: SwitchedValue) -> None:
        """Switch some variables or attributes, and give the worker its version of each value."""
        for name, value in variables.inactive.items():
            # Python's own entries, such as __annotations__, are not data. Special methods count.
            is_dunder = str(name).startswith("__") and name.endswith("__")
            code_kinds = ObjectKind.CODE, ObjectKind.WRAPPER
            if not is_dunder or self._classifier.kind_of(value) in code_kinds:
                variables.inactive[name] = self._copy(value)
        self.switched.append(variables)

    def _switch_unless_scalar(self, variable: SwitchedValue) -> None:
        """Switch one variable of an owner that shares its scalars, if the variable holds data.

        Arrays, instances and containers of those are data. A deque, or a container of scalars, is
        shared as a scalar is.
        """
        value: Any = next(iter(variable.inactive.values()), None)
        if type(value) not in CONTAINERS_AND_TUPLE:
            shared_kinds = ObjectKind.CONSTANT, ObjectKind.HANDLE, *_STREAM_KINDS
            if self._classifier.kind_of(value) not in shared_kinds:
                self._switch(variable)
        elif type(value) is not collections.deque and any(shared_objects.first_children(value)):
            self._switch(variable)
            copied, size = self._copy(value), len(value)

            def is_unchanged(held: dict[str, Any]) -> bool:
                return raw_access.are_identical([*held.values()], [copied]) and len(copied) == size

            # A container that grows or is replaced is being filled from the stream after all.
            switched_state.switch_only_while(variable, is_unchanged)

    def _switch_contents(self, value: Any, container_base: type | None) -> Any:
        """Switch the items and the attributes of `value`, and return `value` itself."""
        self._switches_left -= 1
        if container_base:
            self._steps.append((self._switch_items, value))
        if type(value) is not container_base:
            shared = self._shared_attributes.get(id(value), ())
            own = switched_state.excluding(switched_state.of_attributes(value), shared)
            self._steps.append((self._switch, own))
        return value

    def _switch_items(self, container: Any) -> None:
        self.switched.append(items := switched_state.of_items(container))
        items.inactive = [(self._copy(key), self._copy(value)) for key, value in items.inactive]

    def _switch_code(self, code: Any) -> None:
        """Switch the variables of a class, a function or a module of the user's."""
        if not is_user_code(code):  # but a decorator or a property may hold the user's code
            parts = (part for _, part in object_graph.non_scalar_parts(code))
            self._copy_each(filter(object_graph.is_code, parts))
        elif issubclass(type(code), type):
            self._switch(switched_state.of_class(code))
            self._copy_each(code.__bases__)
        elif type(code) is types.FunctionType:
            self._switch_function(code)
        elif (namespace := origins.namespace_of(code)) is not origins.main_globals():
            self._switch(switched_state.of_entries(namespace))

    def _switch_function(self, function: types.FunctionType) -> None:
        """Switch a function's globals, closure, defaults, attributes and imported modules."""
        variables = self._unseen_variables_of(function)
        if function.__defaults__ or function.__kwdefaults__:
            defaults = switched_state.of_fields(function, "__defaults__", "__kwdefaults__")
            defaults.inactive["__kwdefaults__"] = self._copy(function.__kwdefaults__)
            variables.append(defaults)
        for each in (*variables, switched_state.of_attributes(function)):
            self._switch(each)
        package = function.__globals__.get("__package__")
        for level, name in code_analysis.names_used_by(function.__code__).imports:
            with contextlib.suppress(ImportError):  # a relative import, outside any package
                module_name = importlib.util.resolve_name("." * level + name, package)
                self._copy(sys.modules.get(module_name))

    def _unseen_variables_of(self, function: types.FunctionType) -> list[SwitchedValue]:
        """Return the globals and closure cells that a function uses, and no earlier one did."""
        namespace, found = function.__globals__, dict[object, SwitchedValue]()
        for name in code_analysis.names_used_by(function.__code__).globals:
            if name in namespace or not hasattr(builtins, name):
                found[id(namespace), name] = switched_state.of_entries(namespace, [name])
        for cell in function.__closure__ or ():
            found[id(cell)] = switched_state.of_fields(cell, "cell_contents")
        unseen = [variable for key, variable in found.items() if key not in self._seen_variables]
        self._seen_variables.update(found)
        return unseen
