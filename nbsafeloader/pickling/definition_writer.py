"""Pickle the user's functions, classes and modules by value, with the globals that they use.

Globals are not nested inside the function that uses them. They are queued, and written once the
outermost definition is complete, code before data. So no instance is rebuilt from half a class,
and a long chain of helpers does not deepen the recursion.

This runs in the sender. `functions.py`, `classes.py`, `modules.py` and `global_bindings.py` have
the functions that the pickle calls in the receiver.
"""

from __future__ import annotations

import copyreg
import enum
import functools
import importlib
import importlib.util
import marshal
import re
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from types import CodeType, FunctionType, ModuleType
from typing import Any

from nbsafeloader.base.errors import SendProblem
from nbsafeloader.base.objects import (
    code_analysis,
    object_graph,
    origins,
    process_local,
    source_index,
)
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
    source_facts,
)
from nbsafeloader.pickling.placeholders import Placeholder

_SMALL_BYTES = 1_000_000
_NEW_OBJECT = vars(copyreg)["__newobj__"]
_DYNAMIC_IMPORTS = frozenset({"import_module", "__import__"})
# Class attributes of these types are sent in one call, with no check for size or placeholders.
_SIMPLE_TYPES = (FunctionType, property, classmethod, staticmethod, *object_graph.SCALAR_TYPES)
_CODE, _LIBRARY_DATA, _USER_INSTANCE = range(3)  # the order in which globals are sent
_TOO_LARGE = SendProblem(
    "it is a large global variable, and those are sent only if your code uses them by name",
    "Use the variable directly in the function that needs it, not through globals()[...] or eval.",
)


@dataclass
class SentGlobals:
    """One dictionary of globals, and which of its names a pickle has."""

    namespace: dict[str, Any]
    module: str | None  # None if no module in `sys.modules` has this dictionary
    reference: Any  # loads as the receiver's counterpart of `namespace`
    sent: dict[str, Any] = field(default_factory=dict)  # None for a value that was left out


class DefinitionWriter:
    """Reduces the definitions in one pickle, and tracks the globals and libraries that they need.

    Its `Destination` owns it. Most methods return steps, whose code runs only when the pickler
    reaches them, so the state here follows the pickler's position.
    """

    def __init__(
        self,
        problems: list[tuple[Any, SendProblem]],
        versions: global_bindings.BindingVersions | None,
    ) -> None:
        # Options.
        self.small_values_only = False  # a large global or class attribute becomes a placeholder
        self.weighs_by_pickling = False  # slower, but sizes then include data that is held in C

        # What has been written, and what the receiver needs for it.
        self.namespaces: dict[int, SentGlobals] = {}  # by the id of the dictionary
        self.sent_definitions: list[Any] = []
        self.libraries: dict[str, None] = {}  # the modules to import, in order
        self.deferred_plugins: list[str] = []
        # The user's modules whose globals have placeholders, with the indexes of their problems.
        # The receiver may run their files to get its own values. See `modules.import_from_files`.
        self.incomplete_modules: dict[str, list[int]] = {}

        # What the code that has been written does.
        self.mentioned: set[str] = set()  # the names that it mentions
        self.looks_up_by_name = False  # it may reach any global, as by `globals()[name]`
        self.may_unpickle = False  # it may load a pickle, which can name any definition

        self._problems, self._versions = problems, versions
        self._queued_globals: dict[tuple[int, str], SentGlobals] = {}
        self._queued_modules: dict[str, None] = {}
        self._queued_callbacks: list[dict[str, Any]] = []  # modules whose fork hooks are unsent
        self._steps_by_id: dict[int, tuple[Any, Any]] = {}  # see `_one_step_for`
        self._seen_sources: set[str] = set()
        self._unfinished_classes: set[int] = set()
        self._definition_depth = 0  # how many definitions the pickler is inside
        self._value_depth = 0  # how many values of globals and class attributes it is inside

    @property
    def is_inside_global(self) -> bool:
        """Whether the pickler is inside a definition, or inside the value of a global."""
        return bool(self._definition_depth or self._value_depth)

    # Definitions

    def reduce_function(self, function: FunctionType, token: str | None) -> Reduced:
        code, table = function.__code__, self.globals_of(function.__globals__)
        attributes, contents = functions.attributes_of(function), functions.cell_contents(function)
        used = code_analysis.names_used_by(code)
        if functions.has_user_globals(function):
            self.queue(table, used.globals)
            self.queue(table, functions.names_in_annotations(attributes["__annotations__"]))
            self._record_uses(used, table.namespace, contents.values())
            self._queue_evaluated_names(used, table)
        self._record_definition(function)
        fill = CallOnLoad(functions.fill_function, function, attributes, contents)
        arguments = token, self.code(code), table.reference, self.closure(function)
        return with_steps_after(functions.make_function, arguments, fill, self._enter_definition())

    def reduce_class(self, cls: type, is_only_here: bool) -> Reduced:
        """If the class `is_only_here`, no receiver has its data, which goes whatever its size."""
        attributes = classes.attributes_of(cls)
        self._record_definition(cls)
        if table := self._module_globals_of(cls):
            self.queue(table, functions.names_in_annotations(functions.annotations_of(cls)))
        simple = {name: value for name, value in attributes.items() if type(value) in _SIMPLE_TYPES}
        send = self.value_steps if is_only_here else self._value_steps_if_small
        self._unfinished_classes.add(id(cls))
        arguments, is_found_by_name = classes.creation_arguments(cls), origins.is_found_by_name(cls)
        leave = self._enter_definition()

        def last_argument() -> CallOnLoad:
            # If a base refers to the class, the class has by now been written inside that base.
            # pickle then skips the steps below, so the definition must be left here.
            is_written = id(cls) not in self._unfinished_classes
            return CallOnLoad(return_last, leave if is_written else None, is_found_by_name)

        return with_steps_after(
            classes.make_class,
            (*arguments, LazyValue(last_argument)),
            table and table.reference,
            CallOnLoad(classes.load_attributes, cls, simple),
            [
                CallOnLoad(classes.load_attribute, cls, name, *send(value, cls.__module__))
                for name, value in attributes.items()
                if name not in simple
            ],
            CallOnLoad(
                classes.finish_class,
                cls,
                classes.virtual_subclasses(cls),
                classes.virtual_bases(cls),
            ),
            LazyValue(lambda: self._unfinished_classes.discard(id(cls))),
            classes.user_subclasses_of(cls) if self._user_lists_subclasses else None,
            leave,
        )

    def reduce_member(self, member: enum.Enum) -> Reduced:
        """Reduce an enum member that the receiver could not look up in its enum."""
        is_stale = classes.is_stale_member(member)
        if not is_stale and id(type(member)) not in self._unfinished_classes:
            return NotImplemented
        fill = CallOnLoad(classes.fill_member, member, dict(vars(member)))
        arguments = *classes.member_arguments(member), is_stale
        return with_steps_after(classes.make_member, arguments, fill)

    def reduce_module(self, module: ModuleType) -> Reduced:
        """Send a library by name, and a module of the user's by value, with all its globals.

        Of `__main__` and the `%%spawnable` module, only the globals that code uses are sent.
        """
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
            self._queued_modules[package] = None
        new_table = SentGlobals(namespace, name, CallOnLoad(vars, module))
        table = self.namespaces.setdefault(id(namespace), new_table)
        if isinstance(table.reference, dict):
            # The module is not in `sys.modules`, and its functions went first, with loose globals.
            table = self.namespaces[id(module)] = new_table
        if origins.is_spawnable_namespace(namespace):
            self.queue(table, [origins.SPAWNABLE_MARK])
            prune = None
        else:
            self.queue(table, namespace)
            self._queued_callbacks.append(namespace)
            prune = CallOnLoad(global_bindings.delete_other_names, table.reference, [*namespace])
        folders = list(namespace["__path__"]) if "__path__" in namespace else None
        arguments = namespace["__name__"], namespace.get("__file__"), folders, name is not None
        return with_steps_after(modules.make_module, arguments, prune, self._enter_definition())

    def closure(self, function: FunctionType) -> Any:
        """Return steps that make one empty cell for each cell, so a shared nonlocal stays so."""
        return function.__closure__ and tuple(
            self._one_step_for(cell, lambda: CallOnLoad(functions.make_cell))
            for cell in function.__closure__
        )

    def code(self, code: CodeType) -> Any:
        """Return a step that loads as `code`. The first from each cell brings the cell's source."""

        def make_step() -> CallOnLoad:
            filename, source = code.co_filename, None
            if filename not in self._seen_sources and (lines := source_index.cell_source(filename)):
                source = CallOnLoad(source_index.add_cell_source, filename, lines)
            self._seen_sources.add(filename)
            return CallOnLoad(return_last, source, CallOnLoad(marshal.loads, marshal.dumps(code)))

        return self._one_step_for(code, make_step)

    def _one_step_for(self, original: Any, make_step: Callable[[], Any]) -> Any:
        """Return the same step each time for `original`, so that pickle's memo loads it once."""
        if id(original) not in self._steps_by_id:
            self._steps_by_id[id(original)] = original, make_step()
        return self._steps_by_id[id(original)][1]

    # Instances inside a definition

    def skip_new_if_unfinished(self, kind: type, reduced: Reduced) -> Reduced:
        """Skip `__new__` for an instance that its own class holds. The class is only half there."""
        is_bare = reduced[0] is _NEW_OBJECT and len(reduced[1]) == 1 and classes.has_no_c_base(kind)
        if is_bare and id(kind) in self._unfinished_classes:
            return classes.new_instance, *reduced[1:]
        return reduced

    def steps_before_instance(self, kind: type) -> list[LazyValue]:
        """Return steps that send the globals which loading an instance of `kind` may read.

        Inside a definition, such as a default argument, those would otherwise be queued till later.
        """
        if not self._definition_depth:
            return []
        if not origins.is_user_module(kind.__module__) and origins.is_found_by_name(kind):
            return []
        wanted = classes.globals_read_while_loading(kind)
        entries = [(self.globals_of(namespace), name) for namespace, name in wanted]
        return [self._global_step(*entry) for entry in entries if not _receiver_has_own(*entry)]

    # The queue of globals

    def globals_of(self, namespace: dict[str, Any]) -> SentGlobals:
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

    def queue(self, table: SentGlobals, names: Iterable[str]) -> None:
        """Queue those of `names` that are globals in `table`, for the next `flush`."""
        for name in list(names):
            is_unsent = name in table.namespace and name not in table.sent
            if is_unsent and not _receiver_has_own(table, name):
                self._queued_globals[id(table), name] = table

    def flush(self) -> LazyValue:
        """Return a step that sends all that is queued, unless it is inside a definition."""
        return LazyValue(lambda: None if self._definition_depth else self._queued_steps())

    def _enter_definition(self, then_flush: bool = True) -> LazyValue:
        """Hold back queued globals until the pickler reaches the step that this returns."""
        self._definition_depth += 1

        def leave() -> LazyValue | None:
            self._definition_depth -= 1
            return self.flush() if then_flush else None

        return LazyValue(leave)

    def _queued_steps(self) -> list[Any] | None:
        """Send code in rounds, since each round may queue more. Then send the data."""
        if not self._queued_globals and not self._queued_modules:
            return None
        leave, is_finished = self._enter_definition(then_flush=False), False

        def next_round() -> list[Any]:
            nonlocal is_finished
            steps = [*self._dequeue(code_only=True), *map(sys.modules.get, self._queued_modules)]
            self._queued_modules.clear()
            is_finished = not steps
            return steps

        rounds = LazyList(iter(lambda: None if is_finished else LazyValue(next_round), None))
        return [rounds, leave, LazyValue(self._data_and_callback_steps)]

    def _data_and_callback_steps(self) -> list[Any]:
        namespaces, self._queued_callbacks = self._queued_callbacks, []
        callbacks = [hooks_and_signals.registration_step(each, each.copy()) for each in namespaces]
        return [*self._dequeue(code_only=False), *callbacks]

    def _dequeue(self, code_only: bool) -> list[LazyValue]:
        queued = ((table, name) for (_, name), table in self._queued_globals.items())
        in_order = sorted(queued, key=_send_order)
        chosen = [entry for entry in in_order if not code_only or _send_order(entry) == _CODE]
        for table, name in chosen:
            del self._queued_globals[id(table), name]
        return [self._global_step(table, name) for table, name in chosen]

    def _global_step(self, table: SentGlobals, name: str) -> LazyValue:
        return LazyValue(lambda: self._bind_call(table, name))

    def _bind_call(self, table: SentGlobals, name: str) -> CallOnLoad | None:
        """Return the call that binds one global in the receiver, unless that has been sent."""
        namespace = table.namespace
        if name in table.sent or name not in namespace:
            return None
        value = namespace[name]
        version = self._versions.version_of(namespace, name) if self._versions else None
        if table.module:
            descriptor_names = self._descriptor_names.get(id(namespace), ())
            value = raw_handles.global_to_send(namespace, name, descriptor_names)
        if value is True and type(namespace.get("__file__")) is str:
            value = code_analysis.flag_value_to_send(namespace, name)
        if type(value) is SendProblem and value is not namespace[name]:
            # A raw handle that cannot be sent. Running the module's file makes the child's own.
            self.incomplete_modules.setdefault(str(table.module), [])
            sent, is_complete = CallOnLoad(Placeholder, value), False
        else:
            sent, is_complete = self._value_steps_if_small(value, table.module)
        table.sent[name] = value if is_complete else None  # what is left out is not kept alive
        return CallOnLoad(global_bindings.bind, table.reference, name, version, sent, is_complete)

    def _value_steps_if_small(self, value: Any, module: str | None) -> tuple[Any, Any]:
        if self.small_values_only and self._is_large(value):
            return CallOnLoad(Placeholder, SendProblem.for_type(type(value), _TOO_LARGE)), False
        return self.value_steps(value, module)

    def _is_large(self, value: Any) -> bool:
        if object_graph.total_size(value, _SMALL_BYTES) > _SMALL_BYTES:
            return True
        return self.weighs_by_pickling and object_graph.pickles_to_more_than(_SMALL_BYTES, value)

    def value_steps(
        self, value: Any, module: str | None = None, is_optional: bool = False
    ) -> tuple[Any, Any]:
        """Return two steps: one loads as `value`, and the next as whether all of it was sent.

        The receiver drops an incomplete value that `is_optional`, so its problems are forgotten.
        """
        if type(value) in object_graph.SCALAR_TYPES or object_graph.is_code(value):
            return value, True
        count_before = 0

        def begin() -> Any:
            nonlocal count_before
            count_before = len(self._problems)
            self._value_depth += 1
            return value

        def is_complete() -> bool:
            self._value_depth -= 1
            inside = self._problems[count_before:]
            for index, (_, problem) in enumerate(inside, count_before):
                if module and not problem.is_assigned:
                    self.incomplete_modules.setdefault(module, []).append(index)
            if is_optional:
                del self._problems[count_before:]
            return not inside

        return LazyValue(begin), LazyValue(is_complete)

    # What a definition needs

    def _record_definition(self, definition: Any) -> None:
        """Queue the definition's own name as well, so that plain pickle finds it in the child."""
        self.sent_definitions.append(definition)
        if (table := self._module_globals_of(definition)) and origins.is_found_by_name(definition):
            self.queue(table, [definition.__qualname__.partition(".")[0]])

    def _module_globals_of(self, definition: Any) -> SentGlobals | None:
        if not origins.is_user_module(definition.__module__):
            return None
        return self.globals_of(origins.namespace_of(sys.modules.get(definition.__module__)))

    def _record_uses(
        self, used: code_analysis.UsedNames, namespace: dict[str, Any], nonlocals: Iterable[Any]
    ) -> None:
        """Record what a function's code does, and queue the modules that it may import."""
        self.looks_up_by_name |= used.looks_up_by_name and origins.is_user_namespace(namespace)
        self.may_unpickle |= used.may_unpickle
        self.mentioned |= used.mentioned
        if used.mentioned & _DYNAMIC_IMPORTS and origins.is_user_namespace(namespace):
            self._queued_modules.update(dict.fromkeys(self._dynamically_importable))
        for level, name in used.imports:
            if level and namespace.get("__package__"):
                name = importlib.util.resolve_name("." * level + name, namespace["__package__"])
            if name not in origins.MAIN_NAMES and origins.is_user_module(name):
                self._queued_modules[name] = None
                self._record_submodules(sys.modules[name], used.mentioned)
        for value in [*nonlocals, *map(namespace.get, used.globals)]:
            self._record_submodules(value, used.mentioned)

    def _record_submodules(self, value: Any, mentioned: frozenset[str]) -> None:
        """If `value` is a module, have the receiver get the parts of it that code mentions.

        `package.part` works only after something has imported the part.
        """
        if issubclass(type(value), ModuleType):
            if origins.is_spawnable_namespace(origins.namespace_of(value)):
                self.queue(self.globals_of(vars(value)), sorted(mentioned))
            for attribute in mentioned:
                name = f"{origins.namespace_of(value).get('__name__')}.{attribute}"
                if name in sys.modules and not origins.is_user_module(name):
                    self.libraries[name] = None
                    self._record_submodules(sys.modules[name], mentioned - {attribute})

    def _queue_evaluated_names(self, used: code_analysis.UsedNames, table: SentGlobals) -> None:
        """Queue the globals that are named in texts which a library evaluates.

        pandas looks up `@LIMIT` among its caller's globals, and the text may come from anywhere.
        """
        self.queue(table, used.evaluated)
        if used.may_query and "pandas" in sys.modules:
            self.queue(table, self._names_after_at_signs)
            self.looks_up_by_name |= "" in self._names_after_at_signs  # as in f"@{name}"

    # Facts about all of the user's source, each found at most once for a pickle

    @functools.cached_property
    def assigned_by_cells(self) -> set[int]:
        return source_facts.ids_assigned_by_cells()

    @functools.cached_property
    def set_from_outside(self) -> set[str]:
        return source_facts.attributes_set_from_outside()

    @functools.cached_property
    def _names_after_at_signs(self) -> list[str]:
        return source_facts.names_after_at_signs()

    @functools.cached_property
    def _user_lists_subclasses(self) -> bool:
        return classes.user_lists_subclasses()

    @functools.cached_property
    def _descriptor_names(self) -> dict[int, set[str]]:
        """The names that the source treats as file descriptors, by the id of each namespace."""
        found: dict[int, set[str]] = {}
        for namespace, text in source_index.user_sources():
            names = process_local.descriptor_names(text)
            found.setdefault(id(namespace), set()).update(names)
        return found

    @functools.cached_property
    def _dynamically_importable(self) -> list[str]:
        """The user's modules that a cell's global holds, or that one of the user's strings names.

        A child imports any other from its file. To send all would make it import their libraries.
        """
        values = list(origins.main_globals().values())
        held = {id(value) for value in values if issubclass(type(value), ModuleType)}
        text = "".join(source_index.user_texts())
        names = (name for name in origins.user_modules() if name not in origins.MAIN_NAMES)
        return [
            name
            for name in names
            if id(sys.modules[name]) in held or re.search(rf"""["']{re.escape(name)}["'.:]""", text)
        ]


def _send_order(entry: tuple[SentGlobals, str]) -> int:
    """Code and scalars come first, then library data, then instances, whose hooks may read both."""
    table, name = entry
    value = table.namespace.get(name)
    if type(value) in object_graph.SCALAR_TYPES or object_graph.is_code(value):
        return _CODE
    return _USER_INSTANCE if origins.is_user_module(type(value).__module__) else _LIBRARY_DATA


def _receiver_has_own(table: SentGlobals, name: str) -> bool:
    """Whether a global is the import system's, or the wrapper that IPython puts around `open`."""
    if name == "open" and type(value := table.namespace[name]) is FunctionType:
        return str(value.__globals__.get("__name__")).startswith("IPython.")
    return name in modules.IMPORT_SYSTEM_NAMES
