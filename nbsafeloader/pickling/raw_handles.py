"""Numbers in the user's globals and instances that stand for an open file, or for memory.

Either would mean something else in a child. A descriptor of a file arrives open, and the address
of a ctypes object beside it arrives as that of its copy. Any other becomes a stand-in.

Nothing tells a pointer from an `id()`, so only code that uses ctypes or cffi is looked at.
"""

from __future__ import annotations

import copyreg
import ctypes
import inspect
import io
import linecache
import os
import stat
import threading
from collections.abc import Container, Iterable
from types import FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

from nbsafeloader.base.errors import SendProblem
from nbsafeloader.base.objects import attributes, code_analysis, origins, process_local
from nbsafeloader.base.pickle_steps import CallOnLoad, FallibleCallOnLoad, Reduced
from nbsafeloader.base.system import system
from nbsafeloader.pickling.placeholders import Placeholder

if TYPE_CHECKING:
    from nbsafeloader.pickling.destination import Destination

_FOREIGN = ("ctypes", "_ctypes", "cffi", "_cffi_backend")
_ADDRESS = SendProblem("it is an address in the memory of the process that made it")
_DESCRIPTOR = SendProblem(
    "it holds a file descriptor, which is only a number in another process",
    "Keep a file object instead, and call its fileno() where you need the number.",
)


def may_be_kept_by(kind: type, destination: Destination) -> bool:
    return any(_signs_in(kind, destination))


def reduce_holder(holder: Any, destination: Destination) -> Reduced:
    """For an instance that is only its attributes."""
    held = attributes.read_all(holder)
    named, has_pointers = _signs_in(type(holder), destination)
    found = {name: _in_place_of(name, held, named, has_pointers) for name in held}
    if all(found[name] is held[name] for name in held):
        return NotImplemented
    for name, obstacle in found.items():
        if type(obstacle) is SendProblem:
            destination.problems.append((held[name], obstacle))
            found[name] = CallOnLoad(Placeholder, obstacle)
    return copyreg.__newobj__, (type(holder),), found, None, None, attributes.write  # type: ignore[attr-defined]


def in_place_of_global(namespace: dict[str, Any], name: str, named: Container[str]) -> Any:
    """What to send for it, or an Obstacle. `named` are the names that are given descriptors."""
    has_pointers = _is_address(namespace[name]) and any(map(_is_foreign, list(namespace.values())))
    return _in_place_of(name, namespace, named, has_pointers)


def are_results(cached: Any, entries: list[tuple[Any, Any]]) -> bool:
    """Whether an `lru_cache` has descriptors. The child's function then opens its own."""
    if (code := getattr(inspect.unwrap(cached), "__code__", None)) is None:
        return False
    is_named = code.co_name in _names_in(code.co_filename)
    return is_named and any(process_local.holds_open_descriptor(result) for _, result in entries)


def _in_place_of(name: str, held: dict[str, Any], named: Container[str], has_pointers: bool) -> Any:
    value = held[name]
    if has_pointers and _is_address(value):
        return _address_among(list(held.values()), value) or SendProblem.for_type(int, _ADDRESS)
    if name not in named or not process_local.holds_open_descriptor(value):
        return value
    numbers = value.values() if type(value) is dict else value if type(value) is list else [value]
    if not all(map(_is_of_a_file, numbers)):
        return SendProblem.for_type(type(value), _DESCRIPTOR)
    if type(value) is dict:
        return {key: _opened(number) for key, number in value.items()}
    return [*map(_opened, value)] if type(value) is list else _opened(value)


def _address_among(neighbours: Iterable[Any], address: int) -> CallOnLoad | None:
    for each in filter(process_local.is_ctypes_data, neighbours):
        if ctypes.addressof(each) == address:
            return FallibleCallOnLoad(ctypes.addressof, each)
    return None


def _is_of_a_file(number: Any) -> bool:
    is_open = type(number) is int and process_local.holds_open_descriptor(number)
    return is_open and stat.S_ISREG(os.fstat(number).st_mode)


def _opened(number: int) -> CallOnLoad:
    """As a file object over it would be: a reader with an offset of its own, a writer shared."""
    return FallibleCallOnLoad(
        _descriptor_of, io.FileIO(number, system.mode_of(number), closefd=False)
    )


def _descriptor_of(file: Any) -> int:
    """One of its own, since the user's code may close it. A writer's is the shared one."""
    with file:
        return os.dup(getattr(file, "shared", file).fileno())


def _signs_in(kind: type, destination: Destination) -> tuple[set[str], bool]:
    """The names in its methods that their source gives a descriptor, and whether they use C."""
    if (key := (_signs_in, kind)) not in destination.scratch:
        own = (base for base in kind.__mro__ if origins.is_user_module(base.__module__))
        methods = attributes.methods_of(own)
        codes = [method.__code__ for method in methods]
        given = {name for file in {code.co_filename for code in codes} for name in _names_in(file)}
        named = given.intersection(name for code in codes for name in code.co_names)
        destination.scratch[key] = named, any(map(_uses_c, methods))
    return destination.scratch[key]  # type: ignore[no-any-return]


def _names_in(file: str) -> set[str]:
    return process_local.descriptor_names("".join(linecache.getlines(file)))


def _uses_c(function: FunctionType) -> bool:
    used = code_analysis.names_used_by(function.__code__)
    imports_it = any(origins.is_in_packages(name, _FOREIGN) for _, name in used.imports)
    return imports_it or any(map(_is_foreign, map(function.__globals__.get, used.globals)))


def _is_foreign(value: Any) -> bool:
    if issubclass(type(value), ModuleType):
        return origins.is_in_packages(origins.namespace_of(value).get("__name__"), _FOREIGN)
    return origins.is_in_packages(
        (value if type(value) is FunctionType else type(value)).__module__, _FOREIGN
    )


def _is_address(value: Any) -> bool:
    """A thread's id is one too, but is never followed."""
    return process_local.is_address(value) and all(
        each.ident != value for each in threading.enumerate()
    )
