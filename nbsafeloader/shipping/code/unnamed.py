"""Modules and classes that code does not name, but finds by importlib or `__subclasses__`."""

from __future__ import annotations

import functools
import linecache
import re
import sys
from types import ModuleType

from nbsafeloader.objects import origins
from nbsafeloader.shipping.code import source_text

IMPORTING = frozenset({"import_module", "__import__"})
_LISTING = "__subclasses__"
_IN_A_FUNCTION = re.compile(rf"^([ \t]|.*\b(def|lambda)\b).*{_LISTING}", re.MULTILINE)


def importable_modules() -> list[str]:
    """The user's modules that a cell holds, or whose name is in one of the user's strings.

    A child would import any other from its file. To send them all would cost it their libraries.
    """
    values = list(origins.main_globals().values())
    held = {id(value) for value in values if issubclass(type(value), ModuleType)}
    text = "".join(source_text.texts())
    return [
        name
        for name in origins.user_modules()
        if name not in origins.MAIN_NAMES
        and (id(sys.modules[name]) in held or re.search(rf"""["']{re.escape(name)}["'.:]""", text))
    ]


def user_lists_subclasses() -> bool:
    """In a function, since a child runs no other line."""
    return any(_LISTING in text and _IN_A_FUNCTION.search(text) for text in source_text.texts())


def subclasses_of(base: type) -> list[type]:
    """The user's, oldest first."""
    subclasses: list[type] = type.__subclasses__(base)
    return [*filter(_is_users, subclasses)]


def subclasses_that_libraries_list() -> list[type]:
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
