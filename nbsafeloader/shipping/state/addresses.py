"""Tell the numbers on which no two processes agree: addresses and hashes."""

from __future__ import annotations

from typing import Any

_LOWEST_ADDRESS, _NEAR = 2**32, 2**38


def is_arbitrary(number: int, least: int) -> bool:
    """Whether it is large, and no limit that a person would choose."""
    size = abs(number)
    return size >= least and all(
        near % unit for near in (size, size + 1) for unit in (2**20, 10**6)
    )


def is_address(value: Any) -> bool:
    """Whether it is a number that points into one of this process's heaps."""
    if type(value) is not int or value % 8 or not is_arbitrary(value, _LOWEST_ADDRESS):
        return False
    return any(abs(value - id(sample)) < _NEAR for sample in (object(), bytes(4096), int))
