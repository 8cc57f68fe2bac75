"""Load one object so that, if it fails, it alone becomes a stand-in."""

from __future__ import annotations

import contextlib
import functools
import pickle
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from nbsafeloader.base.errors import describe
from nbsafeloader.objects.steps import Reduced
from nbsafeloader.shipping.standins import GENERAL_FIX, CannotTravel, Obstacle, StandIn, Tripped


@dataclass
class Arrivals:
    """What loading has left for the job to see to."""

    failed: list[StandIn] = field(default_factory=list)
    half_built: list[tuple[Any, Obstacle]] = field(default_factory=list)
    kept: list[Any] = field(default_factory=list)
    writers: list[Any] = field(default_factory=list)
    finalized: list[type] = field(default_factory=list)


arrivals = Arrivals()


class Unpickler(pickle.Unpickler):
    """A name that cannot be imported here becomes a stand-in too."""

    missing: Exception | None = None

    def find_class(self, module: str, name: str) -> Any:
        try:
            return super().find_class(module, name)
        except (ImportError, AttributeError) as error:
            self.missing = self.missing or error
            arrivals.failed.append(StandIn(_obstacle(module, name, error)))
            return arrivals.failed[-1]

    def load(self) -> Any:
        try:
            return super().load()
        except (pickle.UnpicklingError, Tripped) as error:
            raise self.missing or error from None  # the stand-in was needed as a class


def guard(kind: type, reduced: tuple[Any, ...]) -> Reduced:
    create, arguments, state, items, entries, setter = (*reduced, None, None, None, None)[:6]
    if state is not None:
        state = setter, state
    arguments = (*_label(kind), create, arguments)
    return build, arguments, state, items, entries, None if state is None else restore


def build(module: str, name: str, create: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    try:
        return create(*arguments)
    except Exception as error:
        arrivals.failed.append(StandIn(_obstacle(module, name, error)))
        return arrivals.failed[-1]


def restore(target: Any, packed: tuple[Callable[..., Any] | None, Any]) -> None:
    setter, state = packed
    if type(target) is StandIn:
        return
    try:
        # Looked up on the class: an instance's __getattr__ cannot answer before it has state.
        (setter or getattr(type(target), "__setstate__", set_plain_state))(target, state)
    except Exception as error:
        obstacle = _obstacle(*_label(type(target)), error)
        with contextlib.suppress(TypeError):  # it may have slots, or a base written in C
            object.__setattr__(target, "__class__", StandIn)
            StandIn.__init__(target, obstacle)
            arrivals.failed.append(target)
            return
        arrivals.half_built.append((target, obstacle))


def set_plain_state(target: Any, state: Any) -> None:
    attributes, slots = state if isinstance(state, tuple) and len(state) == 2 else (state, None)
    if attributes:
        object.__getattribute__(target, "__dict__").update(attributes)
    for name, value in (slots or {}).items():
        object.__setattr__(target, name, value)


def keep(value: Any) -> Any:
    """Hold what is only weakly referenced here, since its owner stayed behind."""
    arrivals.kept.append(value)
    return value


def _label(kind: type) -> tuple[str, str]:
    return _shared(str(kind.__module__)), _shared(kind.__qualname__)


@functools.lru_cache(maxsize=1024)
def _shared(text: str) -> str:
    """One object for equal texts, which a pickle then holds once."""
    return text


def _obstacle(module: str, name: str, error: Exception) -> Obstacle:
    if isinstance(error, Tripped):
        inner = error.obstacle
        ours = inner.type_module.startswith("nbsafeloader")
        reason = inner.reason if ours else f"it needs a {inner.type_name}: {inner.reason}"
        return Obstacle(module, name, reason, inner.fix)
    if isinstance(error, CannotTravel):
        return Obstacle(module, name, error.reason, error.fix)
    return Obstacle(module, name, f"rebuilding it there raised {describe(error)}", GENERAL_FIX)
