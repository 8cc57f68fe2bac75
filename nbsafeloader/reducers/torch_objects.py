"""Reducers for TorchScript code, parametrized modules and DataPipes."""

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

_PARAMETRIZE = torch_private.PARAMETRIZE_CLASS.module


@reducer_for("torch.jit:ScriptModule", subclasses=True, messages=True)
def reduce_script_module(scripted: Any, _destination: Destination) -> Reduced:
    """Send a scripted or traced module in TorchScript's own format."""
    return _jit_load, (_jit_save(scripted),)


@reducer_for("torch.jit:ScriptFunction", messages=True)
def reduce_script_function(scripted: Any, _destination: Destination) -> Reduced:
    parameters = scripted.schema.arguments
    defaults = [(each.name, each.has_default_value(), each.default_value) for each in parameters]
    source = torch_private.SCRIPT_SOURCE.of(scripted)
    return _rebuild_script_function, (_jit_save(scripted), defaults, source, scripted.code)


class _SavedFunction:
    """A saved ScriptFunction. It loads as a module, which has lost the default arguments."""

    def __init__(self, module: Any, defaults: list[tuple[str, bool, Any]]) -> None:
        self.module, self.defaults = module, defaults

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        rest = {name: value for name, exists, value in self.defaults[len(args) :] if exists}
        return self.module.forward(*args, **rest | kwargs)  # forward() skips global module hooks


def _rebuild_script_function(saved: bytes, defaults: Any, source: Any, code: str) -> Any:
    import torch

    # Other scripts can call only a real ScriptFunction, so try to script the source again.
    # Scripting bakes in the values of globals, so the new code must equal the old.
    with _without_warnings(), contextlib.suppress(Exception):  # the saved function will do
        if source and (rescripted := torch.jit.script(source)).code == code:
            return rescripted
    return _SavedFunction(_jit_load(saved), defaults)


def _jit_save(scripted: Any) -> bytes:
    import torch

    saved = io.BytesIO()
    with _without_warnings():
        torch.jit.save(scripted, saved)
    return saved.getvalue()


def _jit_load(saved: bytes) -> Any:
    import torch

    with _without_warnings():
        return torch.jit.load(io.BytesIO(saved))


@contextlib.contextmanager
def _without_warnings() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the parent has had the warning that this is deprecated
        yield


def _is_parametrized_class(cls: Any) -> bool:
    """Return whether torch made `cls` for one parametrized module, to hold its properties."""
    return getattr(vars(cls).get("__getstate__"), "__module__", None) == _PARAMETRIZE


@reducer_for(TypeFamily(_PARAMETRIZE, _is_parametrized_class), messages=True)
def reduce_parametrized(module: Any, _destination: Destination) -> Reduced:
    """Reduce a module with a parametrization, such as weight_norm, which refuses to be pickled."""
    kind: Any = type(module)
    can_inject = torch_private.PARAMETRIZE_CLASS.find() and torch_private.PARAMETRIZE_TENSOR.find()
    if overrides_reduce(kind) or not can_inject:
        return NotImplemented
    # Copies of a module share its class, which has the properties of them all.
    tensors = [name for name, member in vars(kind).items() if _is_tensor_property(member)]
    others = {
        name: member
        for name, member in vars(kind).items()
        if name not in tensors and not name.startswith(("__", "_abc_"))
    }
    state = kind.__base__.__getstate__(module)
    return _rebuild_parametrized, (kind.__base__, tensors, others), state


def _is_tensor_property(member: Any) -> bool:
    return type(member) is property and member.fget.__module__ == _PARAMETRIZE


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
def reduce_datapipe_wrapper(wrapper: Any, _destination: Destination) -> Reduced:
    """Bypass the wrapper's own pickling, which falls back on dill, which truncates files."""
    pipe = torch_private.WRAPPED_PIPE.of(wrapper)
    return NotImplemented if pipe is None else (type(wrapper), (pipe,))
