"""Tell a number that is an address in this process, and so means nothing in another."""

from __future__ import annotations

import ctypes
from typing import Any

from nbsafeloader.base.system import system

# Below 4 GB lie the numbers that people use, and whether one is also mapped proves nothing.
LOWEST, _HIGHEST = 2**32, 2**57
CTYPES_DATA = (ctypes._SimpleCData, ctypes.Array, ctypes.Structure)


def is_ctypes_data(value: Any) -> bool:
    return issubclass(type(value), CTYPES_DATA)


def is_address(value: Any) -> bool:
    if type(value) is not int or value % 8 or not LOWEST <= value < _HIGHEST:
        return False
    is_a_round_limit = value % 2**24 == 0 or value % 10**6 == 0
    return not is_a_round_limit and system.is_mapped(value)
