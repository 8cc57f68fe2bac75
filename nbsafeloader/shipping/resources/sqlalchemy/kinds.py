"""Recognise the library's classes without importing its modules."""

from __future__ import annotations

import functools
import sys
from typing import Any

from nbsafeloader.objects import origins


def is_a(part: Any, *names: str) -> bool:
    return issubclass(type(part), _classes(names, len(sys.modules)))


@functools.lru_cache(maxsize=64)
def _classes(names: tuple[str, ...], _imported: int) -> tuple[type, ...]:
    found = (origins.look_up(*f"sqlalchemy.{name}".split(":")) for name in names)
    return tuple(filter(None, found))
