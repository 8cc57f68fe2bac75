"""Take a class apart in the sender, and rebuild it in the receiver.

A class of the user's is copied as it stands, as fork would copy it: its metaclass and
`__init_subclass__` do not run again. A native class, which an extension module defines, is imported
instead, since a copy would be another, empty class. `DefinitionWriter.reduce_class` puts the
pieces in order.
"""

from __future__ import annotations

import abc
import ctypes
import enum
import functools
import importlib
import linecache
import operator
import re
import sys
import types
from typing import Any

from nbsafeloader.base import main_script
from nbsafeloader.base.objects import code_analysis, origins, source_index
from nbsafeloader.base.objects.attributes import methods_of
from nbsafeloader.base.patches import Patches, do_nothing
from nbsafeloader.base.pickle_steps import CallOnLoad, Reduced
from nbsafeloader.pickling import functions, global_bindings, job_state, modules

ImportLocation = tuple[str, str]  # a module, and a name in it

_NEEDED_AT_CREATION = ("__module__", "__doc__", "__slots__", "__firstlineno__")
_MADE_BY_PYTHON = {
    "__weakref__",
    "_abc_impl",
    "__annotations__",
    "__annotate_func__",
    "__annotations_cache__",
}
_SLOT_TYPES = (types.MemberDescriptorType, types.GetSetDescriptorType)
_ABSENT = object()

_C_FUNCTION: Any = vars(ctypes)["_CFuncPtr"]
_CTYPES_BASES = (ctypes.Array, ctypes._Pointer, ctypes._SimpleCData)
_CTYPES_LAYOUT = ("_type_", "_length_")
_BYTE_ORDERS = ("__ctype_le__", "__ctype_be__")
_OWN_ORDER, _OTHER_ORDER = _BYTE_ORDERS if sys.byteorder == "little" else _BYTE_ORDERS[::-1]

_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8  # bits of `type.__flags__`
_NATIVE_MEMBERS = (
    types.MethodDescriptorType,
    types.ClassMethodDescriptorType,
    types.WrapperDescriptorType,
    types.GetSetDescriptorType,
)
_BINDING_METACLASSES = ("pybind11_builtins", "nanobind", "Boost.Python")

_SUBCLASSES = "__subclasses__"
_SUBCLASSES_IN_A_FUNCTION = re.compile(rf"^([ \t]|.*\b(def|lambda)\b).*{_SUBCLASSES}", re.MULTILINE)


# Taking a class apart, in the sender


def creation_arguments(cls: type) -> tuple[Any, ...]:
    """Return the arguments for `make_class`, all but the last."""
    early = _NEEDED_AT_CREATION + (_CTYPES_LAYOUT if issubclass(cls, _CTYPES_BASES) else ())
    namespace = {name: vars(cls)[name] for name in early if name in vars(cls)}
    namespace["__qualname__"] = cls.__qualname__
    if isinstance(vars(cls).get("__dict__"), property):
        namespace["__dict__"] = vars(cls)["__dict__"]
    # A metaclass written in C may have no name to be found by, so take it from a base.
    inherited = (CallOnLoad(type, base) for base in cls.__bases__ if type(base) is type(cls))
    metaclass = next(inherited, type(cls))
    token = job_state.current().definitions.token_of(cls)
    return token, metaclass, cls.__name__, cls.__bases__, namespace


def attributes_of(cls: type) -> dict[str, Any]:
    """Return the attributes to set once the class has been created."""
    attributes = {
        name: value
        for name, value in vars(cls).copy().items()
        if name not in (*_NEEDED_AT_CREATION, *_MADE_BY_PYTHON, *_BYTE_ORDERS, "__dict__")
        and not (type(value) in _SLOT_TYPES and value.__objclass__ is cls)
        and type(value).__name__ != "CField"  # ctypes makes these again from _fields_
    }
    if annotations := functions.annotations_of(cls):
        attributes["__annotations__"] = annotations
    return attributes


def virtual_subclasses(cls: type) -> list[type]:
    """List the classes that `cls.register()` has been called with."""
    # A class made by type.__new__, as by `with_metaclass`, has no registry, or only its base's.
    if not isinstance(cls, abc.ABCMeta) or "_abc_impl" not in vars(cls):
        return []
    return [found for reference in vars(abc)["_get_dump"](cls)[0] if (found := reference())]


def virtual_bases(cls: type) -> list[type]:
    """List the library classes that `cls` is registered with, as by `Sequence.register(cls)`."""
    return [
        base
        for base in _library_abcs_with_user_classes(abc.get_cache_token())
        if id(cls) in map(id, virtual_subclasses(base))
    ]


@functools.lru_cache(maxsize=1)
def _library_abcs_with_user_classes(_cache_token: object) -> list[type]:
    every_class: list[type] = [object]
    for cls in every_class:
        subclasses: list[type] = type.__subclasses__(cls)
        every_class += (each for each in subclasses if each.__base__ is cls)  # so each comes once
    return [
        base
        for base in every_class
        if any(map(_is_user_class, virtual_subclasses(base))) and not _is_user_class(base)
    ]


def globals_read_while_loading(cls: type) -> list[tuple[dict[str, Any], str]]:
    """List the globals used by the methods that rebuild an instance, and by their helpers."""
    callees = [getattr(cls, name, None) for name in ("__new__", "__init__", "__setstate__")]
    found = []
    for function in callees:
        if type(function) is types.FunctionType and functions.has_user_globals(function):
            namespace = function.__globals__
            for name in code_analysis.names_used_by(function.__code__).globals:
                if name in namespace and all(namespace[name] is not seen for seen in callees):
                    callees.append(namespace[name])
                found.append((namespace, name))
    return found


def reduce_derived_ctype(cls: Any) -> Reduced | None:
    """Have ctypes make an array, pointer, function or byte-swapped type again, or return None.

    ctypes makes these types itself, and compares them by identity, so a copy would not do.
    """
    if issubclass(cls, ctypes._SimpleCData) and vars(cls).get(_OWN_ORDER, cls) is not cls:
        return getattr, (vars(cls)[_OWN_ORDER], _OTHER_ORDER)
    if cls.__base__ is ctypes.Array and cls is cls._type_ * cls._length_:
        return operator.mul, (cls._type_, cls._length_)
    if cls.__base__ is _C_FUNCTION and "_argtypes_" in vars(cls):
        signature = {name: vars(cls)[name] for name in ("_argtypes_", "_restype_", "_flags_")}
        return _make_c_function_type, (cls.__name__, signature)
    target = vars(cls).get("_type_") if cls.__base__ is ctypes._Pointer else None
    if target and cls is ctypes.POINTER(target):
        return ctypes.POINTER, (target,)
    return None


def _make_c_function_type(name: str, signature: dict[str, Any]) -> Any:
    return type(_C_FUNCTION)(name, (_C_FUNCTION,), signature)


# Rebuilding a class, in the receiver


def make_class(
    token: str,
    metaclass: Any,
    name: str,
    bases: tuple[type, ...],
    namespace: dict[str, Any],
    is_found_by_name: bool,
) -> Any:
    """Return the class that has this token, or else the one imported here, or else a blank one."""
    known = job_state.current().definitions
    if (cls := known.get(token)) is not None:
        return cls
    if is_found_by_name and (cls := _find_imported(namespace)) is not None:
        if job_state.current().is_spawned:
            known.adopted.add(id(cls))
    else:
        cls = _create_without_hooks(metaclass, name, bases, namespace)
        known.blank.add(id(cls))
    known.add(token, cls)
    return cls


def load_attribute(cls: type, name: str, value: Any, is_complete: bool = True) -> None:
    """Set a received attribute, if the class is blank or adopted. See `DefinitionTokens`."""
    job = job_state.current()
    if id(cls) in job.definitions.blank:
        set_class_attribute(cls, name, value)
    elif id(cls) in job.definitions.adopted:
        if not is_complete or global_bindings.holds_placeholder(value):
            _merge_into_imported_attribute(cls, name, value)
        elif _overrides_imported(name, value):
            job.replaced_by_parent[id(cls), name] = vars(cls).get(name, _ABSENT)
            set_class_attribute(cls, name, value)


def load_attributes(cls: type, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        load_attribute(cls, name, value)


def finish_class(cls: Any, subclasses: list[type], bases: list[Any]) -> None:
    """Register a new class's virtual subclasses and bases, and mark the class as complete."""
    known = job_state.current().definitions
    if id(cls) in known.blank:
        for subclass in subclasses:
            abc.ABCMeta.register(cls, subclass)
        for base in bases:
            abc.ABCMeta.register(base, cls)
    known.blank.discard(id(cls))
    known.adopted.discard(id(cls))


def new_instance(cls: Any) -> Any:
    """Create an empty instance, without the class's own `__new__` while the class is blank."""
    is_blank = id(cls) in job_state.current().definitions.blank
    return object.__new__(cls) if is_blank else cls.__new__(cls)


def set_class_attribute(cls: type, name: str, value: Any) -> None:
    """Set an attribute without running any `__setattr__` that the metaclass has in Python."""
    _native_metaclass(type(cls), "__setattr__").__setattr__(cls, name, value)


def patch_class_attribute(cls: type, name: str, value: Any, patches: Patches) -> None:
    """Replace an attribute as `set_class_attribute` does, until `patches` are undone."""
    patches.callback(set_class_attribute, cls, name, vars(cls)[name])
    set_class_attribute(cls, name, value)


def _find_imported(namespace: dict[str, Any]) -> type | None:
    """Return the class of the same name that this process got by running the same file."""
    module = namespace.get("__module__", "")
    if module in origins.MAIN_NAMES:
        module = "__main__" if main_script.is_rerun_in_child() else ""
    if module in sys.modules and modules.was_imported_from_file(module):
        found = origins.find_loaded(module, namespace["__qualname__"])
        known = job_state.current().definitions
        if issubclass(type(found), type) and not known.inherited_token(found):
            return found  # type: ignore[no-any-return]
    return None


def _overrides_imported(name: str, value: Any) -> bool:
    """Whether a received attribute replaces that of an imported class.

    Methods and the user's data do. What a metaclass may have added is left alone.
    """
    if type(value) is types.FunctionType:
        return True
    if hasattr(type(value), "__get__") or (name.startswith("_") and name.endswith("_")):
        return False
    unmangled = name[name.find("__") :] if "__" in name else name
    return not name.startswith("_") or any(unmangled in text for text in source_index.user_texts())


def _merge_into_imported_attribute(cls: type, name: str, incomplete: Any) -> None:
    """Keep the handles that the import made, and the initialisation flags that go with them."""
    imported = vars(cls).get(name, _ABSENT)
    if _overrides_imported(name, imported):
        merged = global_bindings.merge_keeping_handles(imported, incomplete)
        if merged is not _ABSENT:
            set_class_attribute(cls, name, merged)
    replaced = job_state.current().replaced_by_parent
    for flag in code_analysis.init_flags_of({name}, methods_of(cls.__mro__)):
        if (id(cls), flag) in replaced:
            if (own := replaced.pop((id(cls), flag))) is _ABSENT:
                type.__delattr__(cls, flag)
            else:
                set_class_attribute(cls, flag, own)


def _create_without_hooks(
    metaclass: Any, name: str, bases: tuple[type, ...], namespace: dict[str, Any]
) -> type:
    """Create a class, skipping its metaclass's Python code and its bases' `__init_subclass__`."""
    creator = _native_metaclass(metaclass, "__new__")
    if creator is type and issubclass(metaclass, abc.ABCMeta):
        creator = abc.ABCMeta
    with Patches() as patches:
        for base in {ancestor for direct in bases for ancestor in direct.__mro__}:
            if "__init_subclass__" in vars(base) and is_made_in_python(base):
                patch_class_attribute(base, "__init_subclass__", classmethod(do_nothing), patches)
        cls: type = creator.__new__(metaclass, name, bases, namespace)
    _native_metaclass(metaclass, "__init__").__init__(cls, name, bases, namespace)
    return cls


def _native_metaclass(metaclass: type, method: str) -> Any:
    """Return the nearest metaclass whose `method` is written in C, and so cannot be skipped."""
    native = (types.BuiltinFunctionType, types.WrapperDescriptorType)
    return next(kind for kind in metaclass.__mro__ if isinstance(vars(kind).get(method), native))


# Enum members that cannot be looked up: a stale one, or one whose enum is still being sent


def is_stale_member(member: Any) -> bool:
    """Whether the member's enum now holds another in its place, as after %autoreload."""
    cls = type(member)
    if not _is_user_class(cls) or cls._member_map_.get(member._name_) is member:
        return False
    return all(each is not member for each in list(cls._value2member_map_.values()))


def member_arguments(member: enum.Enum) -> tuple[Any, ...]:
    """Return the arguments for `make_member`, all but the last."""
    base: Any = next(kind for kind in type(member).__mro__ if not is_made_in_python(kind))
    if hasattr(base, "__getnewargs__"):
        arguments = base.__getnewargs__(member)
    else:
        arguments = () if base is object else base.__reduce__(member)[1]
    return type(member), member._value_, base, arguments


def make_member(cls: Any, value: Any, base: Any, arguments: Any, is_stale: bool) -> Any:
    is_new = is_stale or id(cls) in job_state.current().definitions.blank
    return base.__new__(cls, *arguments) if is_new else cls(value)


def fill_member(member: Any, attributes: dict[str, Any]) -> None:
    if "_value_" not in vars(member):  # or else `make_member` found an existing one
        vars(member).update(attributes)


# Native classes


def is_made_in_python(cls: type) -> bool:
    """Whether the class has the flags that a `class` statement gives. `is_native` looks closer."""
    return cls.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE


def has_no_c_base(cls: type) -> bool:
    return all(map(is_made_in_python, cls.__mro__[:-1]))


def is_native(cls: type) -> bool:
    """Whether compiled code defines the class.

    PyO3, pybind11 and the like make classes whose flags are those of a class in Python.
    """
    if not is_made_in_python(cls):
        return True
    members = vars(cls).copy()
    if type(cls).__module__ in _BINDING_METACLASSES:
        return not any(type(member) is types.FunctionType for member in members.values())
    return any(
        (type(member) in _NATIVE_MEMBERS and member.__objclass__ is cls)
        or (type(member) is types.BuiltinFunctionType and member.__self__ is cls)
        for name, member in members.items()
        if name not in ("__dict__", "__weakref__")
    )


def is_in_extension_module(cls: type) -> bool:
    """Whether an extension module holds the class. Its exceptions and enums show no other sign."""
    return _find_by_name(cls, cls.__name__, _extension_modules(len(sys.modules))) is not None


def find_import_location(value: Any) -> ImportLocation | None:
    """Search the imported libraries for a class or function whose own name does not lead to it."""
    libraries = _library_modules(len(sys.modules))
    if location := _find_by_name(value, getattr(value, "__name__", ""), libraries):
        return location
    for module in ("types", *libraries):  # `types` first: every start sends the type of methods
        for alias, held in list(origins.namespace_of(sys.modules.get(module)).items()):
            if held is value:
                return module, alias
    return None


def import_name(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def _find_by_name(value: Any, name: str, candidates: tuple[str, ...]) -> ImportLocation | None:
    for module in _modules_with_name(name, candidates):
        if origins.namespace_of(sys.modules.get(module)).get(name) is value:
            return module, name
    return None


@functools.lru_cache(maxsize=64)
def _modules_with_name(name: str, candidates: tuple[str, ...]) -> list[str]:
    return [each for each in candidates if name in origins.namespace_of(sys.modules.get(each))]


@functools.lru_cache(maxsize=1)
def _library_modules(_module_count: int) -> tuple[str, ...]:
    """List them in the order in which their imports ended, so a class's maker comes first."""
    return tuple(
        name
        for name, module in list(sys.modules.items())
        if origins.namespace_of(module).get("__spec__") and not origins.is_user_module(name)
    )


@functools.lru_cache(maxsize=1)
def _extension_modules(module_count: int) -> tuple[str, ...]:
    return tuple(filter(modules.is_extension_module, _library_modules(module_count)))


# Classes that no code names, but that `__subclasses__()` finds


def user_lists_subclasses() -> bool:
    """Whether a function of the user's calls `__subclasses__`. A child runs no top-level line."""
    texts = source_index.user_texts()
    return any(_SUBCLASSES in text and _SUBCLASSES_IN_A_FUNCTION.search(text) for text in texts)


def user_subclasses_of(base: type) -> list[type]:
    """List the user's direct subclasses of `base`, oldest first."""
    subclasses: list[type] = type.__subclasses__(base)
    return [*filter(_is_user_class, subclasses)]


def subclasses_listed_by_libraries() -> list[type]:
    """List the user's subclasses of each library class whose module calls `__subclasses__`.

    Only the direct bases of the classes among the notebook's globals are considered.
    """
    values = list(origins.main_globals().values())
    own = (each for each in values if issubclass(type(each), type) and _is_user_class(each))
    bases = {id(base): base for each in own for base in each.__bases__}
    listed = (base for base in bases.values() if _library_lists_subclasses(str(base.__module__)))
    return [each for base in listed for each in user_subclasses_of(base)]


@functools.lru_cache(maxsize=256)
def _library_lists_subclasses(module: str) -> bool:
    if origins.is_user_module(module) or module.partition(".")[0] in sys.stdlib_module_names:
        return False
    files = origins.files_of([module]).values()
    return any(_SUBCLASSES in line for file in files for line in linecache.getlines(file))


def _is_user_class(cls: type) -> bool:
    return origins.is_user_module(cls.__module__)
