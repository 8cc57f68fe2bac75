"""A function that only names some globals. Sending it is how a message brings them along."""

from __future__ import annotations

import functools
from types import CodeType, FunctionType
from typing import Any


def naming(namespace: dict[str, Any], names: tuple[str, ...]) -> FunctionType:
    """It returns a list of their values. A name may have dots."""
    return FunctionType(_code(namespace["__name__"], names), namespace)


@functools.lru_cache(maxsize=64)
def _code(_module: str, names: tuple[str, ...]) -> CodeType:
    """One object for each module and names, since globals are pickled once for each code object."""
    code: CodeType = eval(f"lambda: [{', '.join(names)}]").__code__
    return code
