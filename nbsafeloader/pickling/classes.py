"""Copy a class as it stands, as fork would: its metaclass and hooks do not run again.

What an extension module defines is imported again. A copy would be another, empty class.

Modules and classes that code does not name, but finds by importlib or `__subclasses__`.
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
from importlib.machinery import EXTENSION_SUFFIXES
from types import ModuleType
from typing import Any

from nbsafeloader.base import main_script
from nbsafeloader.base.objects import code_analysis, origins
from nbsafeloader.base.objects.attributes import methods_of
from nbsafeloader.base.patches import Patches, do_nothing
from nbsafeloader.base.pickle_steps import CallOnLoad, Reduced
from nbsafeloader.pickling import functions, global_bindings, job_state, modules, source_text

_AT_CREATION = ("__module__", "__doc__", "__slots__", "__firstlineno__")
_C_FUNCTION: Any = vars(ctypes)["_CFuncPtr"]
_C_TYPES, _C_LAYOUT = (ctypes.Array, ctypes._Pointer, ctypes._SimpleCData), ("_type_", "_length_")
_BYTE_ORDERS = ("__ctype_le__", "__ctype_be__")
_OWN_ORDER, _OTHER_ORDER = _BYTE_ORDERS if sys.byteorder == "little" else _BYTE_ORDERS[::-1]
_MADE_BY_PYTHON = {
    "__weakref__",
    "_abc_impl",
    "__annotations__",
    "__annotate_func__",
    "__annotations_cache__",
}
_SLOT_TYPES = (types.MemberDescriptorType, types.GetSetDescriptorType)
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
_ABSENT = object()


def is_made_in_python(cls: type) -> bool:
    return cls.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE


def reduce_derived_c_type(cls: Any) -> Reduced | None:
    """ctypes makes array, pointer and byte-swapped types itself, and compares them by identity."""
    if issubclass(cls, ctypes._SimpleCData) and vars(cls).get(_OWN_ORDER, cls) is not cls:
        return getattr, (vars(cls)[_OWN_ORDER], _OTHER_ORDER)
    if cls.__base__ is ctypes.Array and cls is cls._type_ * cls._length_:
        return operator.mul, (cls._type_, cls._length_)
    if cls.__base__ is _C_FUNCTION and "_argtypes_" in vars(cls):
        signature = {name: vars(cls)[name] for name in ("_argtypes_", "_restype_", "_flags_")}
        return _c_function_type, (cls.__name__, signature)
    target = vars(cls).get("_type_") if cls.__base__ is ctypes._Pointer else None
    if target and cls is ctypes.POINTER(target):
        return ctypes.POINTER, (target,)
    return None


def _c_function_type(name: str, signature: dict[str, Any]) -> Any:
    return type(_C_FUNCTION)(name, (_C_FUNCTION,), signature)


def creation_arguments(cls: type) -> tuple[Any, ...]:
    early = _AT_CREATION + _C_LAYOUT * issubclass(cls, _C_TYPES)
    namespace = {name: vars(cls)[name] for name in early if name in vars(cls)}
    namespace["__qualname__"] = cls.__qualname__
    if isinstance(vars(cls).get("__dict__"), property):
        namespace["__dict__"] = vars(cls)["__dict__"]
    current = origins.is_found_by_name(cls)
    # A metaclass written in C may have no name to be found by.
    inherited = (CallOnLoad(type, base) for base in cls.__bases__ if type(base) is type(cls))
    metaclass = next(inherited, type(cls))
    token = job_state.current().definitions.token_of(cls)
    return token, metaclass, cls.__name__, cls.__bases__, namespace, current


def attributes_of(cls: type) -> dict[str, Any]:
    attributes = {
        name: value
        for name, value in vars(cls).copy().items()
        if name not in (*_AT_CREATION, *_MADE_BY_PYTHON, *_BYTE_ORDERS, "__dict__")
        and not (type(value) in _SLOT_TYPES and value.__objclass__ is cls)
        and type(value).__name__ != "CField"  # ctypes makes them again from _fields_
    }
    if annotations := functions.annotations_of(cls):
        attributes["__annotations__"] = annotations
    return attributes


def virtual_subclasses(cls: type) -> list[type]:
    # One made by type.__new__, as by `with_metaclass`, has no registry, or only its base's.
    if not isinstance(cls, abc.ABCMeta) or "_abc_impl" not in vars(cls):
        return []
    return [found for reference in vars(abc)["_get_dump"](cls)[0] if (found := reference())]


def virtual_bases(cls: type) -> list[type]:
    """Libraries' abstract classes that it is registered with, as by `Sequence.register(cls)`."""
    return [
        base
        for base in _with_registrations(abc.get_cache_token())
        if id(cls) in map(id, virtual_subclasses(base))
    ]


@functools.lru_cache(maxsize=1)
def _with_registrations(_token: object) -> list[type]:
    """Those that have one of the user's classes."""
    waiting: list[type] = [object]
    for cls in waiting:
        subclasses: list[type] = type.__subclasses__(cls)
        waiting += (each for each in subclasses if each.__base__ is cls)  # so each comes once
    return [
        base
        for base in waiting
        if any(origins.is_user_module(each.__module__) for each in virtual_subclasses(base))
        and not origins.is_user_module(base.__module__)
    ]


def globals_read_while_loading(cls: type) -> list[tuple[dict[str, Any], str]]:
    """What the hooks that rebuild an instance name, and the helpers that those call."""
    hooks = [getattr(cls, name, None) for name in ("__new__", "__init__", "__setstate__")]
    found = []
    for function in hooks:
        if type(function) is types.FunctionType and functions.has_own_globals(function):
            namespace = function.__globals__
            for name in code_analysis.names_used_by(function.__code__).globals:
                if name in namespace and all(namespace[name] is not seen for seen in hooks):
                    hooks.append(namespace[name])
                found.append((namespace, name))
    return found


def make_class(
    token: str,
    metaclass: Any,
    name: str,
    bases: tuple[type, ...],
    namespace: dict[str, Any],
    current: bool,
) -> Any:
    known = job_state.current().definitions
    if (cls := known.get(token)) is not None:
        return cls
    if current and (cls := _imported_twin(namespace)) is not None:
        if job_state.current().is_spawned:
            known.adopted.add(id(cls))
    else:
        cls = _create_bare(metaclass, name, bases, namespace)
        known.blank.add(id(cls))
    known.add(token, cls)
    return cls


def has_no_c_base(cls: type) -> bool:
    return all(map(is_made_in_python, cls.__mro__[:-1]))


def new_instance(cls: Any) -> Any:
    is_blank = id(cls) in job_state.current().definitions.blank
    return object.__new__(cls) if is_blank else cls.__new__(cls)


def set_attribute(cls: type, name: str, value: Any, whole: bool = True) -> None:
    job = job_state.current()
    if id(cls) in job.definitions.blank:
        set_class_attribute(cls, name, value)
    elif id(cls) in job.definitions.adopted and (
        not whole or global_bindings.has_a_placeholder(value)
    ):
        _keep_what_the_file_made(cls, name, value)
    elif id(cls) in job.definitions.adopted and _is_setting(name, value):
        job.replaced[id(cls), name] = vars(cls).get(name, _ABSENT)
        set_class_attribute(cls, name, value)


def set_attributes(cls: type, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        set_attribute(cls, name, value)


def finish_class(cls: Any, virtual: list[type], abstract: list[Any]) -> None:
    known = job_state.current().definitions
    if id(cls) in known.blank:
        for subclass in virtual:
            abc.ABCMeta.register(cls, subclass)
        for base in abstract:
            abc.ABCMeta.register(base, cls)
    known.blank.discard(id(cls))
    known.adopted.discard(id(cls))


def is_stray(member: Any) -> bool:
    """Whether its enum holds some other member in its place, as after %autoreload."""
    cls = type(member)
    if not origins.is_user_module(cls.__module__) or cls._member_map_.get(member._name_) is member:
        return False
    return all(each is not member for each in list(cls._value2member_map_.values()))


def member_arguments(member: enum.Enum) -> tuple[Any, ...]:
    """For a member that cannot be looked up: a stray, or one whose enum is still being sent."""
    base: Any = next(kind for kind in type(member).__mro__ if not is_made_in_python(kind))
    if hasattr(base, "__getnewargs__"):
        arguments = base.__getnewargs__(member)
    else:
        arguments = () if base is object else base.__reduce__(member)[1]
    return type(member), member._value_, base, arguments


def make_member(cls: Any, value: Any, base: Any, arguments: Any, is_stray: bool) -> Any:
    is_new = is_stray or id(cls) in job_state.current().definitions.blank
    return base.__new__(cls, *arguments) if is_new else cls(value)


def fill_member(member: Any, attributes: dict[str, Any]) -> None:
    if "_value_" not in vars(member):
        vars(member).update(attributes)


def _imported_twin(namespace: dict[str, Any]) -> type | None:
    """The class that this process got by running the same file."""
    module = namespace.get("__module__", "")
    if module in origins.MAIN_NAMES:
        module = "__main__" if main_script.is_rerun_in_child() else ""
    if module in sys.modules and modules.was_imported_from_file(module):
        twin = origins.find_loaded(module, namespace["__qualname__"])
        if issubclass(type(twin), type) and not job_state.current().definitions.inherited_token(
            twin
        ):
            return twin  # type: ignore[no-any-return]
    return None


def _is_setting(name: str, value: Any) -> bool:
    """Methods and the user's data override an imported twin's. A metaclass's is left alone."""
    if type(value) is types.FunctionType:
        return True
    if hasattr(type(value), "__get__") or (name.startswith("_") and name.endswith("_")):
        return False
    unmangled = name[name.find("__") :] if "__" in name else name
    return not name.startswith("_") or any(unmangled in text for text in source_text.user_texts())


def _keep_what_the_file_made(cls: type, name: str, incomplete: Any) -> None:
    made = vars(cls).get(name, _ABSENT)
    if (
        _is_setting(name, made)
        and (new := global_bindings.laid_over(made, incomplete)) is not _ABSENT
    ):
        set_class_attribute(cls, name, new)
    replaced = job_state.current().replaced
    for flag in code_analysis.init_flags_of({name}, methods_of(cls.__mro__)):
        if (id(cls), flag) in replaced:
            own = replaced.pop((id(cls), flag))
            type.__delattr__(cls, flag) if own is _ABSENT else set_class_attribute(cls, flag, own)


def _create_bare(
    metaclass: Any, name: str, bases: tuple[type, ...], namespace: dict[str, Any]
) -> type:
    creator = _native_metaclass(metaclass, "__new__")
    if creator is type and issubclass(metaclass, abc.ABCMeta):
        creator = abc.ABCMeta
    with Patches() as patches:
        for ancestor in {kind for base in bases for kind in base.__mro__}:
            if "__init_subclass__" in vars(ancestor) and is_made_in_python(ancestor):
                swap_hook(ancestor, "__init_subclass__", classmethod(do_nothing), patches)
        cls: type = creator.__new__(metaclass, name, bases, namespace)
    _native_metaclass(metaclass, "__init__").__init__(cls, name, bases, namespace)
    return cls


def swap_hook(owner: type, name: str, substitute: Any, patches: Patches) -> None:
    patches.callback(set_class_attribute, owner, name, vars(owner)[name])
    set_class_attribute(owner, name, substitute)


def set_class_attribute(cls: type, name: str, value: Any) -> None:
    """Past any __setattr__ of a metaclass."""
    _native_metaclass(type(cls), "__setattr__").__setattr__(cls, name, value)


def _native_metaclass(metaclass: type, method: str) -> Any:
    """The nearest metaclass whose `method` is written in C, and so cannot be skipped."""
    native = (types.BuiltinFunctionType, types.WrapperDescriptorType)
    return next(kind for kind in metaclass.__mro__ if isinstance(vars(kind).get(method), native))


Home = tuple[str, str]  # a module, and a name in it
_NATIVE_MEMBERS = (
    types.MethodDescriptorType,
    types.ClassMethodDescriptorType,
    types.WrapperDescriptorType,
    types.GetSetDescriptorType,
)
_BINDING_METACLASSES = ("pybind11_builtins", "nanobind", "Boost.Python")


def is_native(cls: type) -> bool:
    """PyO3, pybind11 and the like make classes whose flags are those of a class in Python."""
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


def home_of(value: Any) -> Home | None:
    """Where to import it from, when its own module and name lead nowhere."""
    name = getattr(value, "__name__", "")
    modules = _libraries(len(sys.modules))
    if home := _holder(value, name, modules):
        return home
    for module in ("types", *modules):  # every start sends the type of methods
        for alias, held in list(origins.namespace_of(sys.modules.get(module)).items()):
            if held is value:
                return module, alias
    return None


def home_in_an_extension(cls: type) -> Home | None:
    """An exception or an enum that one makes shows no other sign of being native."""
    return _holder(cls, cls.__name__, _extensions(len(sys.modules)))


def import_name(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def _holder(value: Any, name: str, modules: tuple[str, ...]) -> Home | None:
    for module in _having(name, modules):
        if origins.namespace_of(sys.modules.get(module)).get(name) is value:
            return module, name
    return None


@functools.lru_cache(maxsize=64)
def _having(name: str, modules: tuple[str, ...]) -> list[str]:
    return [each for each in modules if name in origins.namespace_of(sys.modules.get(each))]


@functools.lru_cache(maxsize=1)
def _libraries(_imported: int) -> tuple[str, ...]:
    """In the order in which their imports ended, so a class's maker comes before its users."""
    return tuple(
        name
        for name, module in list(sys.modules.items())
        if origins.namespace_of(module).get("__spec__") and not origins.is_user_module(name)
    )


@functools.lru_cache(maxsize=1)
def _extensions(imported: int) -> tuple[str, ...]:
    suffixes = tuple(EXTENSION_SUFFIXES)
    return tuple(
        name
        for name in _libraries(imported)
        if str(origins.namespace_of(sys.modules.get(name)).get("__file__")).endswith(suffixes)
    )


IMPORTING = frozenset({"import_module", "__import__"})
_LISTING = "__subclasses__"
_IN_A_FUNCTION = re.compile(rf"^([ \t]|.*\b(def|lambda)\b).*{_LISTING}", re.MULTILINE)


def importable_modules() -> list[str]:
    """The user's modules that a cell holds, or whose name is in one of the user's strings.

    A child would import any other from its file. To send them all would cost it their libraries.
    """
    values = list(origins.main_globals().values())
    held = {id(value) for value in values if issubclass(type(value), ModuleType)}
    text = "".join(source_text.user_texts())
    return [
        name
        for name in origins.user_modules()
        if name not in origins.MAIN_NAMES
        and (id(sys.modules[name]) in held or re.search(rf"""["']{re.escape(name)}["'.:]""", text))
    ]


def user_lists_subclasses() -> bool:
    """In a function, since a child runs no other line."""
    return any(
        _LISTING in text and _IN_A_FUNCTION.search(text) for text in source_text.user_texts()
    )


def subclasses_of(base: type) -> list[type]:
    """The user's, oldest first."""
    subclasses: list[type] = type.__subclasses__(base)
    return [*filter(_is_users, subclasses)]


def subclasses_listed_by_libraries() -> list[type]:
    """The user's, for each base of a cell's class whose library module looks for subclasses."""
    classes = [
        each for each in list(origins.main_globals().values()) if issubclass(type(each), type)
    ]
    bases = {id(base): base for each in classes if _is_users(each) for base in each.__bases__}
    listed = (base for base in bases.values() if _library_lists_subclasses(str(base.__module__)))
    return [each for base in listed for each in subclasses_of(base)]


def _is_users(cls: type) -> bool:
    return origins.is_user_module(cls.__module__)


@functools.lru_cache(maxsize=256)
def _library_lists_subclasses(module: str) -> bool:
    if origins.is_user_module(module) or module.partition(".")[0] in sys.stdlib_module_names:
        return False
    files = origins.files_of([module]).values()
    return any(_LISTING in line for file in files for line in linecache.getlines(file))
