"""A context variable, with the value that it has where the process is started."""

from __future__ import annotations

import contextlib
import contextvars
from typing import Any

from nbsafeloader.objects.steps import Call, Reduced, then
from nbsafeloader.shipping.destination import Destination
from nbsafeloader.shipping.reducers import reduces


@reduces(contextvars.ContextVar)
def reduce_variable(variable: contextvars.ContextVar[Any], _destination: Destination) -> Reduced:
    options = {}
    with contextlib.suppress(LookupError):
        options["default"] = contextvars.Context().run(variable.get)
    is_set = variable in contextvars.copy_context()
    steps = [Call(contextvars.ContextVar.set, variable, variable.get())] if is_set else []
    return then(_create, (variable.name, options), steps)


def _create(name: str, options: dict[str, Any]) -> Any:
    return contextvars.ContextVar(name, **options)
