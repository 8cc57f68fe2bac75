"""Scripted and traced modules and functions, through TorchScript's own format."""

from __future__ import annotations

import contextlib
import io
import warnings
from collections.abc import Iterator
from typing import Any

from nbsafeloader.base import torch_private
from nbsafeloader.objects.steps import Reduced
from nbsafeloader.shipping.destination import Destination
from nbsafeloader.shipping.reducers import reduces


@reduces("torch.jit:ScriptModule", subclasses=True, messages=True)
def reduce_module(scripted: Any, _destination: Destination) -> Reduced:
    return _load, (_save(scripted),)


@reduces("torch.jit:ScriptFunction", messages=True)
def reduce_function(scripted: Any, _destination: Destination) -> Reduced:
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
