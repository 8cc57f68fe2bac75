"""A kernel's streams, which become the child's own, and so lead back to the cell."""

from __future__ import annotations

import inspect
import sys
from types import FunctionType
from typing import Any

from nbsafeloader.objects.steps import Reduced, last
from nbsafeloader.shipping.destination import Destination
from nbsafeloader.shipping.reducers import reduces


@reduces("ipykernel.iostream:OutStream", subclasses=True)
def reduce_kernel_stream(stream: Any, _destination: Destination) -> Reduced:
    return getattr, (sys, stream.name)


@reduces(FunctionType)
def reduce_recording_write(function: FunctionType, _destination: Destination) -> Reduced:
    """While a cell runs, IPython 9 wraps `sys.stdout.write` in a closure over the shell."""
    if function.__qualname__ != "InteractiveShell._tee.<locals>.write":
        return NotImplemented
    original = inspect.getclosurevars(function).nonlocals.get("original_write")
    return (last, (original,)) if original else NotImplemented
