"""What an extension module defines is imported again. A copy would be another, empty class."""

from __future__ import annotations

import functools
import importlib
import sys
import types
from importlib.machinery import EXTENSION_SUFFIXES
from typing import Any

from nbsafeloader.objects import origins
from nbsafeloader.shipping.code import classes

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
    if not classes.is_made_in_python(cls):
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
