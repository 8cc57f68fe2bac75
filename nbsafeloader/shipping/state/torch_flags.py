"""torch's flags for its back ends. They look like attributes, and live in C."""

from __future__ import annotations

import contextlib
import operator
from typing import Any

_GETTERS_AND_SETTERS = {
    "get_float32_matmul_precision": "set_float32_matmul_precision",
    **{
        f"backends.cuda.{kernel}_sdp_enabled": f"backends.cuda.enable_{kernel}_sdp"
        for kernel in ("flash", "mem_efficient", "math", "cudnn")
    },
}
# In the order in which to set them: an old flag also sets new ones, and a parent its children.
_FLAGS = """
    cudnn.benchmark cudnn.deterministic cudnn.enabled mkldnn.enabled mkldnn.deterministic
    quantized.engine cudnn.allow_tf32 cuda.matmul.allow_tf32 cuda.matmul.allow_fp16_accumulation
    cuda.matmul.allow_fp16_reduced_precision_reduction
    cuda.matmul.allow_bf16_reduced_precision_reduction
    fp32_precision cudnn.fp32_precision mkldnn.fp32_precision cuda.matmul.fp32_precision
    cudnn.conv.fp32_precision cudnn.rnn.fp32_precision mkldnn.matmul.fp32_precision
    mkldnn.conv.fp32_precision mkldnn.rnn.fp32_precision
""".split()


def read(torch: Any) -> dict[str, Any]:
    found = {name: _read(torch, name) for name in (*_GETTERS_AND_SETTERS, *_FLAGS)}
    return {name: value for name, value in found.items() if value is not None}


def write(torch: Any, flags: dict[str, Any]) -> None:
    for name, value in flags.items():
        if _read(torch, name) == value:
            continue
        if name in _GETTERS_AND_SETTERS:
            operator.attrgetter(_GETTERS_AND_SETTERS[name])(torch)(value)
        else:
            owner, _, last = f"backends.{name}".rpartition(".")
            setattr(operator.attrgetter(owner)(torch), last, value)


def _read(torch: Any, name: str) -> Any:
    """None if this release lacks it. An old flag also refuses once a new one contradicts it."""
    with contextlib.suppress(AttributeError, AssertionError, RuntimeError):
        if name in _GETTERS_AND_SETTERS:
            return operator.attrgetter(name)(torch)()
        return operator.attrgetter(name)(torch.backends)
    return None
