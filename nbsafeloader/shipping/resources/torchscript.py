"""Scripted and traced modules and functions, through TorchScript's own format."""

from __future__ import annotations

import io
import warnings
from typing import Any

from nbsafeloader.shipping.pickler import Pickler
from nbsafeloader.shipping.reducers import reduces
from nbsafeloader.shipping.steps import Reduced


@reduces("torch.jit:ScriptModule", "torch.jit:ScriptFunction", subclasses=True, messages=True)
def reduce_script(scripted: Any, _pickler: Pickler) -> Reduced:
    import torch

    saved = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that it is deprecated, as the notebook was told
        torch.jit.save(scripted, saved)
    return _load, (saved.getvalue(),)


def _load(saved: bytes) -> Any:
    import torch

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.jit.load(io.BytesIO(saved))
