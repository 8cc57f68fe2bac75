"""A kernel's streams, while something else is standing in for them as sys.stdout."""

from __future__ import annotations

import sys
from typing import Any

from nbsafeloader.shipping.pickler import Pickler
from nbsafeloader.shipping.reducers import reduces
from nbsafeloader.shipping.steps import Reduced


@reduces("ipykernel.iostream:OutStream", subclasses=True)
def reduce_kernel_stream(stream: Any, _pickler: Pickler) -> Reduced:
    return getattr, (sys, stream.name)
