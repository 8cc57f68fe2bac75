"""Modules with a parametrization, such as weight_norm, which refuse to be pickled."""

from __future__ import annotations

from typing import Any

from nbsafeloader.base import torch_private
from nbsafeloader.objects.steps import Reduced
from nbsafeloader.shipping.destination import Destination
from nbsafeloader.shipping.reducers import Family, reduces, reduces_itself

_MODULE = torch_private.PARAMETRIZE_CLASS.module


def _is_injected(cls: Any) -> bool:
    """torch gives each such module a class of its own, whose properties refer to that module."""
    return getattr(vars(cls).get("__getstate__"), "__module__", None) == _MODULE


@reduces(Family(_MODULE, _is_injected), messages=True)
def reduce_module(module: Any, _destination: Destination) -> Reduced:
    kind: Any = type(module)
    can_inject = torch_private.PARAMETRIZE_CLASS.find() and torch_private.PARAMETRIZE_TENSOR.find()
    if reduces_itself(kind) or not can_inject:
        return NotImplemented
    # Copies of a module share its class, which has the properties of them all.
    tensors = [name for name, member in vars(kind).items() if _is_tensor(member)]
    others = {
        name: member
        for name, member in vars(kind).items()
        if name not in tensors and not name.startswith(("__", "_abc_"))
    }
    return _create, (kind.__base__, tensors, others), kind.__base__.__getstate__(module)


def _is_tensor(member: Any) -> bool:
    return type(member) is property and member.fget.__module__ == _MODULE


def _create(base: Any, tensors: list[str], others: dict[str, Any]) -> Any:
    module = base.__new__(base)
    torch_private.PARAMETRIZE_CLASS.find()(module)
    # torch asks the module whether the name is free, which a subclass's __getattr__ could not
    # answer yet.
    kind = type(module)
    kind.__getattr__ = object.__getattribute__
    for name in tensors:
        torch_private.PARAMETRIZE_TENSOR.find()(module, name)
    del kind.__getattr__
    for name, member in others.items():
        setattr(kind, name, member)
    return module
