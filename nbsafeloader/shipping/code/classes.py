"""Copy a class as it stands, as fork would: its metaclass and hooks do not run again."""

from __future__ import annotations

import abc
import ctypes
import enum
import functools
import operator
import sys
import types
from typing import Any

from nbsafeloader.base.patches import Patches, ignore
from nbsafeloader.objects import guarded_code, main_script, names, origins
from nbsafeloader.objects.attributes import methods_of
from nbsafeloader.objects.steps import Call, Reduced
from nbsafeloader.shipping import received
from nbsafeloader.shipping.code import functions, modules, overlay, source_text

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
    current = origins.found_by_name(cls)
    # A metaclass written in C may have no name to be found by.
    inherited = (Call(type, base) for base in cls.__bases__ if type(base) is type(cls))
    metaclass = next(inherited, type(cls))
    token = received.current().definitions.token_of(cls)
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
            for name in names.used_by(function.__code__).globals:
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
    known = received.current().definitions
    if (cls := known.get(token)) is not None:
        return cls
    if current and (cls := _imported_twin(namespace)) is not None:
        if received.current().is_spawned:
            known.adopted.add(id(cls))
    else:
        cls = _create_bare(metaclass, name, bases, namespace)
        known.blank.add(id(cls))
    known.enrol(token, cls)
    return cls


def has_no_c_base(cls: type) -> bool:
    return all(map(is_made_in_python, cls.__mro__[:-1]))


def new_instance(cls: Any) -> Any:
    is_blank = id(cls) in received.current().definitions.blank
    return object.__new__(cls) if is_blank else cls.__new__(cls)


def set_attribute(cls: type, name: str, value: Any, whole: bool = True) -> None:
    job = received.current()
    if id(cls) in job.definitions.blank:
        assign(cls, name, value)
    elif id(cls) in job.definitions.adopted and (not whole or overlay.has_a_stand_in(value)):
        _keep_what_the_file_made(cls, name, value)
    elif id(cls) in job.definitions.adopted and _is_setting(name, value):
        job.replaced[id(cls), name] = vars(cls).get(name, _ABSENT)
        assign(cls, name, value)


def set_attributes(cls: type, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        set_attribute(cls, name, value)


def finish_class(cls: Any, virtual: list[type], abstract: list[Any]) -> None:
    known = received.current().definitions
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
    is_new = is_stray or id(cls) in received.current().definitions.blank
    return base.__new__(cls, *arguments) if is_new else cls(value)


def fill_member(member: Any, attributes: dict[str, Any]) -> None:
    if "_value_" not in vars(member):
        vars(member).update(attributes)


def _imported_twin(namespace: dict[str, Any]) -> type | None:
    """The class that this process got by running the same file."""
    module = namespace.get("__module__", "")
    if module in origins.MAIN_NAMES:
        module = "__main__" if main_script.runs_again() else ""
    if module in sys.modules and modules.ran_its_file(module):
        twin = origins.look_up(module, namespace["__qualname__"])
        if issubclass(type(twin), type) and not received.current().definitions.inherited_token(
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
    return not name.startswith("_") or any(unmangled in text for text in source_text.texts())


def _keep_what_the_file_made(cls: type, name: str, incomplete: Any) -> None:
    made = vars(cls).get(name, _ABSENT)
    if _is_setting(name, made) and (new := overlay.laid_over(made, incomplete)) is not _ABSENT:
        assign(cls, name, new)
    replaced = received.current().replaced
    for flag in guarded_code.going_with({name}, methods_of(cls.__mro__)):
        if (id(cls), flag) in replaced:
            own = replaced.pop((id(cls), flag))
            type.__delattr__(cls, flag) if own is _ABSENT else assign(cls, flag, own)


def _create_bare(
    metaclass: Any, name: str, bases: tuple[type, ...], namespace: dict[str, Any]
) -> type:
    creator = _native_metaclass(metaclass, "__new__")
    if creator is type and issubclass(metaclass, abc.ABCMeta):
        creator = abc.ABCMeta
    with Patches() as patches:
        for ancestor in {kind for base in bases for kind in base.__mro__}:
            if "__init_subclass__" in vars(ancestor) and is_made_in_python(ancestor):
                swap_hook(ancestor, "__init_subclass__", classmethod(ignore), patches)
        cls: type = creator.__new__(metaclass, name, bases, namespace)
    _native_metaclass(metaclass, "__init__").__init__(cls, name, bases, namespace)
    return cls


def swap_hook(owner: type, name: str, substitute: Any, patches: Patches) -> None:
    patches.callback(assign, owner, name, vars(owner)[name])
    assign(owner, name, substitute)


def assign(cls: type, name: str, value: Any) -> None:
    """Past any __setattr__ of a metaclass."""
    _native_metaclass(type(cls), "__setattr__").__setattr__(cls, name, value)


def _native_metaclass(metaclass: type, method: str) -> Any:
    """The nearest metaclass whose `method` is written in C, and so cannot be skipped."""
    native = (types.BuiltinFunctionType, types.WrapperDescriptorType)
    return next(kind for kind in metaclass.__mro__ if isinstance(vars(kind).get(method), native))
