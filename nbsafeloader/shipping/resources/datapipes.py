"""torch's DataPipe wrapper, whose own pickling falls back on dill, which truncates files."""

from __future__ import annotations

from typing import Any

from nbsafeloader.objects.steps import Reduced
from nbsafeloader.shipping.pickler import Pickler
from nbsafeloader.shipping.reducers import reduces


@reduces("torch.utils.data.datapipes.datapipe:_DataPipeSerializationWrapper", subclasses=True)
def reduce_wrapper(wrapper: Any, _pickler: Pickler) -> Reduced:
    return type(wrapper), (wrapper._datapipe,)
