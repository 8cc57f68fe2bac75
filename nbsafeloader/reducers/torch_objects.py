"""Scripted and traced modules and functions, through TorchScript's own format.

Modules with a parametrization, such as weight_norm, which refuse to be pickled.

torch's DataPipe wrapper, whose own pickling falls back on dill, which truncates files.
"""

from __future__ import annotations

import contextlib
import io
import warnings
from collections.abc import Iterator
from typing import Any

from nbsafeloader.base import torch_private
from nbsafeloader.base.pickle_steps import Reduced
from nbsafeloader.pickling.destination import Destination
from nbsafeloader.pickling.reducer_registry import TypeFamily, overrides_reduce, reducer_for


@reducer_for("torch.jit:ScriptModule", subclasses=True, messages=True)
def reduce_script_module(scripted: Any, _destination: Destination) -> Reduced:
    return _load, (_save(scripted),)


@reducer_for("torch.jit:ScriptFunction", messages=True)
def reduce_script_function(scripted: Any, _destination: Destination) -> Reduced:
    parameters = scripted.schema.arguments
    defaults = [(each.name, each.has_default_value(), each.default_value) for each in parameters]
    source = torch_private.SCRIPT_SOURCE.of(scripted)
    return _load_function, (_save(scripted), defaults, source, scripted.code)


class _SavedFunction:
    """A function loads as a module, which has lost its default arguments."""

    def __init__(self, module: Any, defaults: list[tuple[str, bool, Any]]) -> None:
        self.module, self.defaults = module, defaults

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        rest = {name: value for name, exists, value in self.defaults[len(args) :] if exists}
        return self.module.forward(*args, **rest | kwargs)  # past the hooks on all modules


def _load_function(saved: bytes, defaults: Any, source: Any, code: str) -> Any:
    import torch

    # Other scripts can call only a real ScriptFunction. Globals are baked in, so compare.
    with _quietly(), contextlib.suppress(Exception):  # the saved one serves as well
        if source and (again := torch.jit.script(source)).code == code:
            return again
    return _SavedFunction(_load(saved), defaults)


def _save(scripted: Any) -> bytes:
    import torch

    saved = io.BytesIO()
    with _quietly():
        torch.jit.save(scripted, saved)
    return saved.getvalue()


def _load(saved: bytes) -> Any:
    import torch

    with _quietly():
        return torch.jit.load(io.BytesIO(saved))


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that it is deprecated, as the notebook was told
        yield


_MODULE = torch_private.PARAMETRIZE_CLASS.module


def _is_injected(cls: Any) -> bool:
    """torch gives each such module a class of its own, whose properties refer to that module."""
    return getattr(vars(cls).get("__getstate__"), "__module__", None) == _MODULE


@reducer_for(TypeFamily(_MODULE, _is_injected), messages=True)
def reduce_parametrized(module: Any, _destination: Destination) -> Reduced:
    kind: Any = type(module)
    can_inject = torch_private.PARAMETRIZE_CLASS.find() and torch_private.PARAMETRIZE_TENSOR.find()
    if overrides_reduce(kind) or not can_inject:
        return NotImplemented
    # Copies of a module share its class, which has the properties of them all.
    tensors = [name for name, member in vars(kind).items() if _is_tensor(member)]
    others = {
        name: member
        for name, member in vars(kind).items()
        if name not in tensors and not name.startswith(("__", "_abc_"))
    }
    return (
        _rebuild_parametrized,
        (kind.__base__, tensors, others),
        kind.__base__.__getstate__(module),
    )


def _is_tensor(member: Any) -> bool:
    return type(member) is property and member.fget.__module__ == _MODULE


def _rebuild_parametrized(base: Any, tensors: list[str], others: dict[str, Any]) -> Any:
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


@reducer_for(torch_private.PIPE_WRAPPER.target, subclasses=True)
def reduce_wrapper(wrapper: Any, _destination: Destination) -> Reduced:
    pipe = torch_private.WRAPPED_PIPE.of(wrapper)
    return NotImplemented if pipe is None else (type(wrapper), (pipe,))
