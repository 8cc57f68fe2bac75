"""Whether loading here can give what is left of an epoch, with each item once."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from nbsafeloader.objects import names, origins, paths, seeding

_ASKING = "get_worker_info"


def why_not(sent: dict[str, Any], has_yielded: bool) -> str | None:
    data = sys.modules["torch.utils.data"]
    if has_yielded and isinstance(sent["dataset"], data.IterableDataset):
        return "its IterableDataset would repeat the items that it has given"
    if has_own_start(sent["worker_init_fn"]):
        return "its worker_init_fn would not run"
    for function in _functions_of(sent, data.Dataset):
        used = names.used_by(function.__code__)
        renamed = (function.__globals__.get(name) is data.get_worker_info for name in used.globals)
        if _ASKING in used.mentioned or any(renamed):
            return f"{function.__qualname__} names {_ASKING}"
    return None


def has_own_start(init: Any) -> bool:
    while type(init) is functools.partial:
        init = init.func
    return init is not None and not seeding.is_of_a_framework(init)


def _functions_of(sent: dict[str, Any], dataset: type) -> Iterator[FunctionType]:
    """All of the user's that workers could reach, and the methods of a library's datasets."""
    for _, part in paths.walk(sent):
        found = [part]
        if issubclass(type(part), type) and issubclass(part, dataset):
            found = [member for base in part.__mro__ for member in list(vars(base).values())]
        for each in found:
            if type(each) is FunctionType and not origins.within(each.__module__, ("torch",)):
                yield each
