"""Values that a pickle names by number, because they can be chosen only once it is written."""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any

# Set only while a pickle loads.
_VALUES: ContextVar[Sequence[Any]] = ContextVar("deferred")


@contextlib.contextmanager
def delivering(values: Sequence[Any]) -> Iterator[None]:
    outer = _VALUES.set(values)
    try:
        yield
    finally:
        _VALUES.reset(outer)


def load(pickled: bytes, values: Sequence[Any]) -> Any:
    with delivering(values):
        return pickle.loads(pickled)


def take(number: int) -> Any:
    return _VALUES.get()[number]
