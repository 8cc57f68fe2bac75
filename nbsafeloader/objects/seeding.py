"""Tell a `worker_init_fn` that only seeds the global generators, as torch does in every worker."""

from __future__ import annotations

import collections
import dis
import functools
import sys
from types import CodeType, FunctionType
from typing import Any

from nbsafeloader.objects import origins, paths

_OF_FRAMEWORKS = (
    ("lightning.fabric.utilities.seed", "pl_worker_init_function"),
    ("lightning_fabric.utilities.seed", "pl_worker_init_function"),
    ("transformers.trainer_utils", "seed_worker"),
)
_MODULES = ("random", "numpy", "torch")
_ATTRIBUTES = frozenset(
    """
    random seed get_state manual_seed initial_seed cuda manual_seed_all
    utils data get_worker_info id
    """.split()
)
_HOLDERS = (tuple, list, dict, functools.partial)


def is_of_a_framework(function: Any) -> bool:
    return any(function is origins.look_up(*name) for name in _OF_FRAMEWORKS)


def only_seeds(worker_init_fn: Any) -> bool:
    """Whether it can reach nothing else. In doubt, it does more."""
    known = [
        *map(sys.modules.get, _MODULES),
        origins.look_up("torch.utils.data", "get_worker_info"),
    ]
    return all(
        type(part) in _HOLDERS
        or any(part is each for each in known)
        or is_of_a_framework(part)
        or (type(part) is FunctionType and _names_only_seeds(part))
        for _, part in paths.walk({"": worker_init_fn})
    )


def _names_only_seeds(function: FunctionType) -> bool:
    """Its globals are judged by their values, which `paths` lists only for the user's code."""
    allowed = {
        "LOAD_GLOBAL": collections.ChainMap(function.__globals__, {"int": int}),
        "IMPORT_NAME": _MODULES,
        "LOAD_ATTR": _ATTRIBUTES,
        "LOAD_METHOD": _ATTRIBUTES,
    }
    return origins.is_user_namespace(function.__globals__) and all(
        step.argval in allowed.get(step.opname, ())
        for step in dis.get_instructions(function.__code__)
        if step.opcode in dis.hasname or type(step.argval) is CodeType
    )
