"""Views of the C structs of objects. Comparing one touches nothing that the object refers to.

They are only read, and whoever keeps one keeps its object alive.
"""

from __future__ import annotations

import ctypes
import sys
from types import CellType, FunctionType
from typing import Any

# A function or a cell has all its references in its struct. A dict has a number there that each
# change raises (PEP 509), but from Python 3.13 an instance's attributes get past that.
_TELLING = (FunctionType, CellType, *([dict] if sys.version_info < (3, 13) else []))
_HEAD_BYTES = object.__basicsize__  # with the count of references
_BODIES = {id(kind): ctypes.c_char * (kind.__basicsize__ - _HEAD_BYTES) for kind in _TELLING}
_ID_BYTES = ctypes.sizeof(ctypes.c_void_p)
_ITEMS_AT = list.__basicsize__ - 2 * _ID_BYTES  # a list ends with its items' address, and a size


def view_of(value: Any) -> Any:
    """Its bytes differ once `value` holds something else. None if they might not."""
    body = _BODIES.get(id(type(value)))
    return body and body.from_address(id(value) + _HEAD_BYTES)


def views_of(functions: list[FunctionType]) -> list[Any]:
    """The same for many, in loops that run in C."""
    bodies = map(_HEAD_BYTES.__add__, map(id, functions))
    return [*map(_BODIES[id(FunctionType)].from_address, bodies)]


def read(views: list[Any]) -> bytes:
    return b"".join(views)


def ids_in(objects: list[Any]) -> bytes:
    """Copied from the list in one piece. No other thread may have that list."""
    first = ctypes.c_void_p.from_address(id(objects) + _ITEMS_AT).value or 0
    return ctypes.string_at(first, len(objects) * _ID_BYTES)
