"""Small values of the standard library that are written in C, and have no pickle of their own."""

from __future__ import annotations

import ast
import csv
import itertools
import struct
from typing import Any

from nbsafeloader.objects.steps import Reduced
from nbsafeloader.shipping.destination import Destination
from nbsafeloader.shipping.reducers import reduces

_DIALECT = type(csv.get_dialect("excel"))
_OF_A_DIALECT = """
    delimiter doublequote escapechar lineterminator quotechar quoting skipinitialspace strict
""".split()


@reduces(struct.Struct)
def reduce_struct(layout: struct.Struct, _destination: Destination) -> Reduced:
    return struct.Struct, (layout.format,)


@reduces(_DIALECT)
def reduce_dialect(dialect: Any, _destination: Destination) -> Reduced:
    return _dialect, ({name: getattr(dialect, name) for name in _OF_A_DIALECT},)


@reduces(itertools.count)
def reduce_counter(counter: Any, _destination: Destination) -> Reduced:
    """From Python 3.14, only its repr shows where it stands."""
    return itertools.count, tuple(ast.literal_eval(f"[{repr(counter)[6:-1]}]"))


def _dialect(options: dict[str, Any]) -> Any:
    return csv.reader([], **options).dialect
