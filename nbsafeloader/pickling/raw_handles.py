"""Find file descriptors and pointers that the user's globals and instances hold as plain integers.

Either would mean something else in a child. So the descriptor of a regular file arrives open, and
the address of a ctypes object in the same namespace or instance arrives as that of its copy. Any
other becomes a placeholder. Nothing tells a pointer from an `id()`, so pointers are looked for only
where code uses ctypes or cffi.
"""

from __future__ import annotations

import copyreg
import ctypes
import inspect
import io
import os
import stat
import threading
from collections.abc import Container, Iterable
from types import FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

from nbsafeloader.base.errors import SendProblem
from nbsafeloader.base.objects import (
    attributes,
    code_analysis,
    origins,
    process_local,
    source_index,
)
from nbsafeloader.base.pickle_steps import CallOnLoad, FallibleCallOnLoad, Reduced
from nbsafeloader.base.system import system
from nbsafeloader.pickling.placeholders import Placeholder

if TYPE_CHECKING:
    from nbsafeloader.pickling.destination import Destination

_FFI_PACKAGES = ("ctypes", "_ctypes", "cffi", "_cffi_backend")
_ADDRESS = SendProblem("it is an address in the memory of the process that made it")
_DESCRIPTOR = SendProblem(
    "it holds a file descriptor, which is only a number in another process",
    "Keep a file object instead, and call its fileno() where you need the number.",
)


def may_hold_raw_handles(kind: type, destination: Destination) -> bool:
    """Whether the source of a class suggests that its instances hold descriptors or pointers."""
    return any(_handle_hints(kind, destination))


def reduce_instance(instance: Any, destination: Destination) -> Reduced:
    """Reduce an instance that is only its attributes, if any of them is a raw handle."""
    held = attributes.read_all(instance)
    descriptor_names, has_pointers = _handle_hints(type(instance), destination)
    found = {name: _value_to_send(name, held, descriptor_names, has_pointers) for name in held}
    if all(found[name] is held[name] for name in held):
        return NotImplemented
    for name, replacement in found.items():
        if type(replacement) is SendProblem:
            destination.problems.append((held[name], replacement))
            found[name] = CallOnLoad(Placeholder, replacement)
    return copyreg.__newobj__, (type(instance),), found, None, None, attributes.write  # type: ignore[attr-defined]


def global_to_send(namespace: dict[str, Any], name: str, descriptor_names: Container[str]) -> Any:
    """Return the global itself, or what loads as its counterpart, or a `SendProblem`."""
    has_pointers = _is_address(namespace[name]) and any(map(_is_from_ffi, list(namespace.values())))
    return _value_to_send(name, namespace, descriptor_names, has_pointers)


def caches_descriptors(cached: Any, entries: list[tuple[Any, Any]]) -> bool:
    """Whether an `lru_cache` holds descriptors. It then goes empty, so the child opens its own."""
    if (code := getattr(inspect.unwrap(cached), "__code__", None)) is None:
        return False
    is_named = code.co_name in _descriptor_names_in(code.co_filename)
    return is_named and any(process_local.holds_open_descriptor(result) for _, result in entries)


def _value_to_send(
    name: str, held: dict[str, Any], descriptor_names: Container[str], has_pointers: bool
) -> Any:
    value = held[name]
    if has_pointers and _is_address(value):
        return _address_step(list(held.values()), value) or SendProblem.for_type(int, _ADDRESS)
    if name not in descriptor_names or not process_local.holds_open_descriptor(value):
        return value
    numbers = value.values() if type(value) is dict else value if type(value) is list else [value]
    if not all(map(_is_regular_file, numbers)):
        return SendProblem.for_type(type(value), _DESCRIPTOR)
    if type(value) is dict:
        return {key: _reopen_step(number) for key, number in value.items()}
    return [*map(_reopen_step, value)] if type(value) is list else _reopen_step(value)


def _address_step(neighbours: Iterable[Any], address: int) -> CallOnLoad | None:
    """Return a step that gives the new address of the ctypes object at `address`, or None."""
    for each in filter(process_local.is_ctypes_data, neighbours):
        if ctypes.addressof(each) == address:
            return FallibleCallOnLoad(ctypes.addressof, each)
    return None


def _is_regular_file(number: Any) -> bool:
    is_open = type(number) is int and process_local.holds_open_descriptor(number)
    return is_open and stat.S_ISREG(os.fstat(number).st_mode)


def _reopen_step(number: int) -> CallOnLoad:
    """Send a descriptor as a file object is sent: a reader gets its own offset, a writer shares."""
    return FallibleCallOnLoad(
        _duplicate_descriptor, io.FileIO(number, system.mode_of(number), closefd=False)
    )


def _duplicate_descriptor(file: Any) -> int:
    """Return a new descriptor of a received file, since the user's code may close it.

    For a writer, it is a duplicate of the descriptor that is shared with the parent.
    """
    with file:
        return os.dup(getattr(file, "shared", file).fileno())


def _handle_hints(kind: type, destination: Destination) -> tuple[set[str], bool]:
    """Return the names that a class treats as descriptors, and whether it uses ctypes or cffi."""
    if (key := (_handle_hints, kind)) not in destination.scratch:
        own = (base for base in kind.__mro__ if origins.is_user_module(base.__module__))
        methods = attributes.methods_of(own)
        codes = [method.__code__ for method in methods]
        files = {code.co_filename for code in codes}
        in_files = {name for file in files for name in _descriptor_names_in(file)}
        descriptor_names = in_files.intersection(name for code in codes for name in code.co_names)
        destination.scratch[key] = descriptor_names, any(map(_uses_ffi, methods))
    return destination.scratch[key]  # type: ignore[no-any-return]


def _descriptor_names_in(file: str) -> set[str]:
    return process_local.descriptor_names(source_index.text_of(file))


def _uses_ffi(function: FunctionType) -> bool:
    used = code_analysis.names_used_by(function.__code__)
    imports_it = any(origins.is_in_packages(name, _FFI_PACKAGES) for _, name in used.imports)
    return imports_it or any(map(_is_from_ffi, map(function.__globals__.get, used.globals)))


def _is_from_ffi(value: Any) -> bool:
    if issubclass(type(value), ModuleType):
        return origins.is_in_packages(origins.namespace_of(value).get("__name__"), _FFI_PACKAGES)
    definition = value if type(value) is FunctionType else type(value)
    return origins.is_in_packages(definition.__module__, _FFI_PACKAGES)


def _is_address(value: Any) -> bool:
    """Whether `value` looks like a pointer. A thread's id does too, and is excluded."""
    return process_local.is_address(value) and all(
        each.ident != value for each in threading.enumerate()
    )
