"""In the parent: tell which of the user's classes and functions have been redefined since.

Persistent workers keep the code that they were sent, and a replay may run old or new code. In both
cases the user is told.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterable
from types import CodeType, FunctionType
from typing import Any

from nbsafeloader.base.errors import print_notice
from nbsafeloader.base.objects import origins
from nbsafeloader.libraries import raw_access
from nbsafeloader.pickling import modules

FullName = tuple[str, str]  # the `__module__` and `__qualname__` of a class or function


class CodeVersions:
    """A record of some classes and functions as they are now. It keeps only their code alive."""

    def __init__(self, definitions: Iterable[Any] = ()) -> None:
        self._recorded = {
            full_name(each): (weakref.ref(each), _code_of(each)) for each in definitions
        }

    def redefined(self) -> list[FullName]:
        """Return the names that now refer to another object, or whose code has been replaced.

        autoreload replaces code in place. A name that has been deleted does not count.
        """
        return [
            name
            for name, (recorded, code) in self._recorded.items()
            if (current := origins.find_loaded(*name)) is not None
            and not (current is recorded() and raw_access.are_identical(_code_of(current), code))
        ]

    def warn_if_redefined(self, loader_name: str) -> None:
        """Say, only once, that the loader's persistent workers have outdated code."""
        if names := self.redefined():
            self._recorded = {}
            print_notice(
                f"the persistent workers of {loader_name} still run the old code of "
                f"{format_names(names)}, which you have redefined. To use the new code, build the "
                "dataset and the DataLoader again."
            )


def full_name(definition: Any) -> FullName:
    return definition.__module__, definition.__qualname__


def format_names(names: Iterable[FullName]) -> str:
    """Join the names for a message. A method is shown as its class, and each name only once."""
    return ", ".join(dict.fromkeys(name.partition(".")[0] for _, name in names))


def is_user_definition(value: Any) -> bool:
    """Whether `value` is a class or function that is named in one of the user's modules.

    This includes the wrapper that a library's decorator has put around the user's function.
    """
    is_definition = issubclass(type(value), (type, FunctionType))
    return is_definition and origins.is_user_module(value.__module__)


def with_dependencies(definitions: Iterable[Any]) -> list[Any]:
    """Return `definitions`, and the user's definitions that they use as globals, at any depth."""
    found: dict[FullName, Any] = {}
    waiting = list(definitions)
    for definition in waiting:
        if (name := full_name(definition)) not in found:
            found[name] = definition
            namespace = origins.namespace_of(sys.modules.get(definition.__module__))
            codes = (inner for each in _code_of(definition) for inner in modules.nested_code(each))
            used = (namespace.get(word) for code in codes for word in code.co_names)
            waiting += filter(is_user_definition, used)
    return list(found.values())


def _code_of(definition: Any) -> list[CodeType]:
    """Return the code of a function, or that of a class's methods."""
    return [*modules.loaded_code({"": definition})]
