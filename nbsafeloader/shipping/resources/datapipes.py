"""torch's DataPipe wrapper, whose own pickling falls back on dill, which truncates files."""

from __future__ import annotations

from typing import Any

from nbsafeloader.base import torch_private
from nbsafeloader.objects.steps import Reduced
from nbsafeloader.shipping.destination import Destination
from nbsafeloader.shipping.reducers import reduces


@reduces(torch_private.PIPE_WRAPPER.target, subclasses=True)
def reduce_wrapper(wrapper: Any, _destination: Destination) -> Reduced:
    pipe = torch_private.WRAPPED_PIPE.of(wrapper)
    return NotImplemented if pipe is None else (type(wrapper), (pipe,))
