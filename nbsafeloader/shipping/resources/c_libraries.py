"""A C library that ctypes has loaded."""

from __future__ import annotations

from typing import Any

from nbsafeloader.base.errors import Obstacle
from nbsafeloader.objects.steps import Reduced
from nbsafeloader.shipping.destination import Destination
from nbsafeloader.shipping.reducers import reduces


@reduces("ctypes:CDLL", subclasses=True)
def refuse_library(_library: Any, _destination: Destination) -> Reduced:
    raise Obstacle("it is a loaded C library, whose state cannot be copied")
