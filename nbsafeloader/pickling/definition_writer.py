"""Send functions, classes and modules by value, followed by the globals that they name.

Globals are not nested inside the function that names them. They queue up, and go out once the
outermost definition is complete, code before data. So no instance is rebuilt from half a class,
and a long chain of helpers does not deepen the recursion.
"""

from __future__ import annotations

import copyreg
import enum
import functools
import importlib
import importlib.util
import marshal
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from types import CodeType, FunctionType, ModuleType
from typing import Any

from nbsafeloader.base.errors import SendProblem
from nbsafeloader.base.objects import code_analysis, object_graph, origins, process_local
from nbsafeloader.base.pickle_steps import (
    CallOnLoad,
    LazyList,
    LazyValue,
    Reduced,
    return_last,
    with_steps_after,
)
from nbsafeloader.pickling import (
    classes,
    functions,
    global_bindings,
    hooks_and_signals,
    modules,
    raw_handles,
    source_text,
)
from nbsafeloader.pickling.placeholders import Placeholder

SMALL_BYTES = 1_000_000
_NEW_OBJECT = vars(copyreg)["__newobj__"]
_TOO_LARGE = SendProblem(
    "it is a large global variable, and those are sent only if your code uses them by name",
    "Use the variable directly in the function that needs it, not through globals()[...] or eval.",
)


@dataclass
class SentGlobals:
    """One dictionary of globals, and how the receiver finds its own."""

    namespace: dict[str, Any]
    module: str | None
    reference: Any
    sent: dict[str, Any] = field(default_factory=dict)


class DefinitionWriter:
    """The code in one pickle."""

    def __init__(
        self,
        obstacles: list[tuple[Any, SendProblem]],
        stamps: global_bindings.BindingVersions | None,
    ) -> None:
        self.namespaces: dict[int, SentGlobals] = {}
        self.libraries: dict[str, None] = {}
        self.deferred_plugins: list[str] = []
        self.sent_definitions: list[Any] = []
        self.mentioned: set[str] = set()
        self.looks_up_by_name = self.may_unpickle = False
        self.small_values_only = False
        self.weighs_by_pickling = False  # which also tells of data that is held in C
        self.incomplete_modules: dict[
            str, list[int]
        ] = {}  # by user module: its obstacles, by position
        self._obstacles, self._stamps = obstacles, stamps
        self._pending: dict[tuple[int, str], SentGlobals] = {}
        self._pending_modules: dict[str, None] = {}
        self._parts: dict[int, tuple[Any, Any]] = {}
        self._sources: set[str] = set()
        self._open_classes: set[int] = set()
        self._depth = self._open_values = 0
        self._unregistered: list[dict[str, Any]] = []  # modules whose hooks are yet to be sent

    @property
    def is_inside(self) -> bool:
        """Whether the pickler is inside a definition, or the value of a global."""
        return bool(self._depth or self._open_values)

    @functools.cached_property
    def assigned_by_cells(self) -> set[int]:
        return source_text.assigned_by_cells()

    @functools.cached_property
    def set_from_outside(self) -> set[str]:
        return source_text.set_from_outside()

    def reduce_function(self, function: FunctionType, token: str | None) -> Reduced:
        code, space = function.__code__, self.space(function.__globals__)
        attributes, contents = functions.attributes_of(function), functions.cell_contents(function)
        used = code_analysis.names_used_by(code)
        if functions.has_own_globals(function):
            self.need(space, used.globals)
            self.need(space, functions.names_in_annotations(attributes["__annotations__"]))
            self._note_uses(used, space.namespace, contents.values())
            self._note_expressions(used, space)
        self._announce(function)
        fill = CallOnLoad(functions.fill_function, function, attributes, contents)
        arguments = token, self.code(code), space.reference, self.closure(function)
        return with_steps_after(functions.make_function, arguments, fill, self._open())

    def reduce_class(self, cls: type, is_only_here: bool) -> Reduced:
        """If it `is_only_here`, no reader has its data, which then goes whatever its size."""
        attributes = classes.attributes_of(cls)
        self._announce(cls)
        if space := self._home_of(cls):
            self.need(space, functions.names_in_annotations(functions.annotations_of(cls)))
        simple = {
            name: value
            for name, value in attributes.items()
            if type(value)
            in (FunctionType, property, classmethod, staticmethod, *object_graph.SCALAR_TYPES)
        }
        send = self._watched if is_only_here else self._watched_unless_large
        self._open_classes.add(id(cls))
        *arguments, is_current = classes.creation_arguments(cls)
        closing = self._open()

        def close_if_sent() -> CallOnLoad:
            """If a base refers to it, it has gone with that base, and pickle skips the steps."""
            return CallOnLoad(
                return_last, None if id(cls) in self._open_classes else closing, is_current
            )

        return with_steps_after(
            classes.make_class,
            (*arguments, LazyValue(close_if_sent)),
            space and space.reference,
            CallOnLoad(classes.set_attributes, cls, simple),
            [
                CallOnLoad(classes.set_attribute, cls, name, *send(value, cls.__module__))
                for name, value in attributes.items()
                if name not in simple
            ],
            CallOnLoad(
                classes.finish_class,
                cls,
                classes.virtual_subclasses(cls),
                classes.virtual_bases(cls),
            ),
            LazyValue(lambda: self._open_classes.discard(id(cls))),
            classes.subclasses_of(cls) if self._lists_subclasses else None,
            closing,
        )

    def reduce_member(self, member: enum.Enum) -> Reduced:
        is_stray = classes.is_stray(member)
        if not is_stray and id(type(member)) not in self._open_classes:
            return NotImplemented
        fill = CallOnLoad(classes.fill_member, member, dict(vars(member)))
        return with_steps_after(
            classes.make_member, (*classes.member_arguments(member), is_stray), fill
        )

    def reduce_module(self, module: ModuleType) -> Reduced:
        namespace = origins.namespace_of(module)
        name = origins.module_with_globals(namespace)
        if name == "__main__":
            self.looks_up_by_name = True
            return modules.main_module, ()
        if name is not None and not origins.is_user_module(name):
            self.libraries[name] = None
            return importlib.import_module, (name,)
        if name is None:
            for alias, listed in list(sys.modules.items()):
                if listed is module and not origins.is_user_module(alias):
                    return importlib.import_module, (alias,)
        elif (package := name.rpartition(".")[0]) in sys.modules:
            self._pending_modules[package] = None
        space = self.namespaces.setdefault(
            id(namespace), SentGlobals(namespace, name, CallOnLoad(vars, module))
        )
        if isinstance(space.reference, dict):  # its functions went first, not knowing of it
            space = self.namespaces[id(module)] = SentGlobals(
                namespace, name, CallOnLoad(vars, module)
            )
        is_whole = not origins.is_spawnable_namespace(namespace)
        self.need(space, namespace if is_whole else [origins.SPAWNABLE_MARK])
        if is_whole:
            self._unregistered.append(namespace)
        folders = list(namespace["__path__"]) if "__path__" in namespace else None
        arguments = namespace["__name__"], namespace.get("__file__"), folders, name is not None
        forgetting = (
            CallOnLoad(global_bindings.drop_others, space.reference, [*namespace])
            if is_whole
            else None
        )
        return with_steps_after(modules.make_module, arguments, forgetting, self._open())

    def closure(self, function: FunctionType) -> Any:
        """One new cell for each old one, so that two functions still share a nonlocal."""
        return function.__closure__ and tuple(
            self._once(cell, lambda: CallOnLoad(functions.make_cell))
            for cell in function.__closure__
        )

    def code(self, code: CodeType) -> Any:
        def pack() -> CallOnLoad:
            filename, source = code.co_filename, None
            if filename not in self._sources and (lines := modules.cell_source(filename)):
                source = CallOnLoad(modules.add_cell_source, filename, lines)
            self._sources.add(filename)
            return CallOnLoad(return_last, source, CallOnLoad(marshal.loads, marshal.dumps(code)))

        return self._once(code, pack)

    def space(self, namespace: dict[str, Any]) -> SentGlobals:
        if id(namespace) not in self.namespaces:
            name = origins.module_with_globals(namespace)
            if name is None:
                labels = ("__name__", "__package__", "__file__")
                reference: Any = {key: namespace[key] for key in labels if key in namespace}
            elif name == "__main__":
                reference = CallOnLoad(vars, CallOnLoad(modules.main_module))
            else:
                reference = CallOnLoad(vars, sys.modules[name])
            self.namespaces[id(namespace)] = SentGlobals(namespace, name, reference)
        return self.namespaces[id(namespace)]

    def need(self, space: SentGlobals, wanted: Iterable[str]) -> None:
        for name in list(wanted):
            if name in space.namespace and name not in space.sent and not _is_given(space, name):
                self._pending[id(space), name] = space

    def need_module(self, name: str) -> None:
        self._pending_modules[name] = None

    def as_globals(self, steps: Any) -> list[Any]:
        """For what belongs to definitions that have been sent, such as the entries of a cache."""

        def count(change: int) -> None:
            self._open_values += change

        return [LazyValue(lambda: count(1)), steps, LazyValue(lambda: count(-1))]

    def flush(self) -> LazyValue:
        """A step that sends whatever is needed by the time the pickler reaches it."""
        return LazyValue(lambda: None if self._depth else self._drain())

    def without_constructor(self, kind: type, reduced: Reduced) -> Reduced:
        """A class that holds its own instance is only half there when that instance is rebuilt."""
        is_bare = reduced[0] is _NEW_OBJECT and len(reduced[1]) == 1 and classes.has_no_c_base(kind)
        if is_bare and id(kind) in self._open_classes:
            return classes.new_instance, *reduced[1:]
        return reduced

    def ahead_of_instance(self, kind: type) -> list[LazyValue]:
        """An instance inside a definition cannot wait: rebuilding it may run its class's code."""
        if not self._depth:
            return []
        if not origins.is_user_module(kind.__module__) and origins.is_found_by_name(kind):
            return []
        wanted = classes.globals_read_while_loading(kind)
        spaces = [(self.space(namespace), name) for namespace, name in wanted]
        return [self._binding(space, name) for space, name in spaces if not _is_given(space, name)]

    def _open(self, then_flush: bool = True) -> LazyValue:
        """Hold back globals until the pickler reaches the step that this returns."""
        self._depth += 1

        def close() -> LazyValue | None:
            self._depth -= 1
            return self.flush() if then_flush else None

        return LazyValue(close)

    def _drain(self) -> list[Any] | None:
        if not self._pending and not self._pending_modules:
            return None
        closing, finished = self._open(then_flush=False), False

        def next_round() -> list[Any]:
            nonlocal finished
            steps = [*self._take(code_only=True), *map(sys.modules.get, self._pending_modules)]
            self._pending_modules.clear()
            finished = not steps
            return steps

        rounds = LazyList(iter(lambda: None if finished else LazyValue(next_round), None))
        return [rounds, closing, LazyValue(self._data_and_hooks)]

    def _data_and_hooks(self) -> list[Any]:
        namespaces, self._unregistered = self._unregistered, []
        hooks = [
            hooks_and_signals.registration_step(namespace, namespace.copy())
            for namespace in namespaces
        ]
        return [*self._take(code_only=False), *hooks]

    def _take(self, code_only: bool) -> list[LazyValue]:
        waiting = sorted(((space, name) for (_, name), space in self._pending.items()), key=_rank)
        chosen = [entry for entry in waiting if not code_only or _rank(entry) == 0]
        for space, name in chosen:
            del self._pending[id(space), name]
        return [self._binding(space, name) for space, name in chosen]

    def _binding(self, space: SentGlobals, name: str) -> LazyValue:
        def produce() -> CallOnLoad | None:
            if name in space.sent or name not in space.namespace:
                return None
            value = space.namespace[name]
            stamp = self._stamps.version_of(space.namespace, name) if self._stamps else None
            if space.module:
                named = self._descriptor_names.get(id(space.namespace), ())
                value = raw_handles.in_place_of_global(space.namespace, name, named)
            if value is True and type(space.namespace.get("__file__")) is str:
                value = code_analysis.flag_value_to_send(space.namespace, name)
            if type(value) is SendProblem and value is not space.namespace[name]:
                space.sent[name] = None
                self.incomplete_modules.setdefault(
                    str(space.module), []
                )  # its file makes the child's own
                return CallOnLoad(
                    global_bindings.bind,
                    space.reference,
                    name,
                    stamp,
                    CallOnLoad(Placeholder, value),
                    False,
                )
            steps = self._watched_unless_large(value, space.module)
            space.sent[name] = value if steps[1] else None  # what stays is not kept alive
            return CallOnLoad(global_bindings.bind, space.reference, name, stamp, *steps)

        return LazyValue(produce)

    def _watched_unless_large(self, value: Any, module: str | None) -> tuple[Any, Any]:
        if self.small_values_only and self._is_large(value):
            return CallOnLoad(Placeholder, SendProblem.for_type(type(value), _TOO_LARGE)), False
        return self._watched(value, module)

    def _is_large(self, value: Any) -> bool:
        if object_graph.total_size(value, SMALL_BYTES) > SMALL_BYTES:
            return True
        return self.weighs_by_pickling and object_graph.pickles_to_more_than(SMALL_BYTES, value)

    def _watched(self, value: Any, module: str | None) -> tuple[Any, Any]:
        """The value, and a step after it that says whether all of it travelled."""
        if type(value) in object_graph.SCALAR_TYPES or object_graph.is_code(value):
            return value, True
        start = 0

        def begin() -> Any:
            nonlocal start
            start = len(self._obstacles)
            self._open_values += 1
            return value

        def end() -> bool:
            self._open_values -= 1
            inside = self._obstacles[start:]
            for at, (_, obstacle) in enumerate(inside, start):
                if module and not obstacle.is_assigned:
                    self.incomplete_modules.setdefault(module, []).append(at)
            return not inside

        return LazyValue(begin), LazyValue(end)

    def _announce(self, definition: Any) -> None:
        """Bind it by name as well, so that plain pickle finds it in the child."""
        self.sent_definitions.append(definition)
        if (space := self._home_of(definition)) and origins.is_found_by_name(definition):
            self.need(space, [definition.__qualname__.partition(".")[0]])

    def _home_of(self, definition: Any) -> SentGlobals | None:
        if not origins.is_user_module(definition.__module__):
            return None
        return self.space(origins.namespace_of(sys.modules.get(definition.__module__)))

    def _note_uses(
        self, used: code_analysis.UsedNames, namespace: dict[str, Any], held: Iterable[Any]
    ) -> None:
        self.looks_up_by_name |= used.looks_up_by_name and origins.is_user_namespace(namespace)
        self.may_unpickle |= used.may_unpickle
        self.mentioned |= used.mentioned
        if used.mentioned & classes.IMPORTING and origins.is_user_namespace(namespace):
            self._pending_modules.update(dict.fromkeys(self._importable_modules))
        for level, name in used.imports:
            if level and namespace.get("__package__"):
                name = importlib.util.resolve_name("." * level + name, namespace["__package__"])
            if name not in origins.MAIN_NAMES and origins.is_user_module(name):
                self.need_module(name)
                self._note_submodules(sys.modules[name], used.mentioned)
        for value in [*held, *map(namespace.get, used.globals)]:
            self._note_submodules(value, used.mentioned)

    def _note_expressions(self, used: code_analysis.UsedNames, space: SentGlobals) -> None:
        """pandas looks up `@LIMIT` among its caller's globals. The text may come from anywhere."""
        self.need(space, used.evaluated)
        if used.may_query and "pandas" in sys.modules:
            self.need(space, self._after_at_signs)
            self.looks_up_by_name |= "" in self._after_at_signs  # as in f"@{name}"

    @functools.cached_property
    def _descriptor_names(self) -> dict[int, set[str]]:
        """By the id of each namespace of the user's."""
        found: dict[int, set[str]] = {}
        for namespace, lines in source_text.user_sources():
            found.setdefault(id(namespace), set()).update(
                process_local.descriptor_names("".join(lines))
            )
        return found

    @functools.cached_property
    def _importable_modules(self) -> list[str]:
        return classes.importable_modules()

    @functools.cached_property
    def _lists_subclasses(self) -> bool:
        return classes.user_lists_subclasses()

    @functools.cached_property
    def _after_at_signs(self) -> list[str]:
        return source_text.names_after_at_signs()

    def _note_submodules(self, value: Any, mentioned: frozenset[str]) -> None:
        """`package.part` works only after something has imported the part."""
        if issubclass(type(value), ModuleType):
            if origins.is_spawnable_namespace(origins.namespace_of(value)):
                self.need(self.space(vars(value)), sorted(mentioned))
            for attribute in mentioned:
                name = f"{origins.namespace_of(value).get('__name__')}.{attribute}"
                if name in sys.modules and not origins.is_user_module(name):
                    self.libraries[name] = None
                    self._note_submodules(sys.modules[name], mentioned - {attribute})

    def _once(self, original: Any, make: Callable[[], Any]) -> Any:
        if id(original) not in self._parts:
            self._parts[id(original)] = original, make()
        return self._parts[id(original)][1]


def _rank(entry: tuple[SentGlobals, str]) -> int:
    """Code first, then library data, then instances, whose hooks may read either."""
    value = entry[0].namespace.get(entry[1])
    if type(value) in object_graph.SCALAR_TYPES or object_graph.is_code(value):
        return 0
    return 2 if origins.is_user_module(type(value).__module__) else 1


def _is_given(space: SentGlobals, name: str) -> bool:
    """The receiver has its own. IPython also puts a guard around open() in the namespace."""
    if name == "open" and type(value := space.namespace[name]) is FunctionType:
        return str(value.__globals__.get("__name__")).startswith("IPython.")
    return name in modules.NOT_SHIPPED
