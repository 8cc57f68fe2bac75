"""What takes the place of a value that cannot travel. It raises when it is used."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

from nbsafeloader.base import torch_private
from nbsafeloader.base.errors import NotShippableError, describe
from nbsafeloader.objects import origins, paths

GENERAL_FIX = (
    "Build it in each worker with nbsafeloader.per_worker(lambda: ...), "
    "or say how to rebuild its type with nbsafeloader.register(cls, reducer)."
)


class CannotTravel(Exception):
    """Raised by a reducer that knows why, and perhaps what to do."""

    def __init__(self, reason: str, fix: str = GENERAL_FIX) -> None:
        super().__init__(reason, fix)
        self.reason, self.fix = reason, fix


@dataclass(frozen=True)
class Obstacle:
    """Why one value stays behind."""

    type_module: str
    type_name: str
    reason: str
    fix: str = GENERAL_FIX

    @classmethod
    def of(cls, kind: type, error: BaseException) -> Obstacle:
        if isinstance(error, CannotTravel):
            return cls(str(kind.__module__), kind.__qualname__, error.reason, error.fix)
        return cls(str(kind.__module__), kind.__qualname__, describe(error))

    def explain(self, path: str) -> str:
        return (
            f"{path} is of type {self.type_name}, which cannot be sent to another process "
            f"({self.reason}).\n{self.fix}"
        )


class Tripwires:
    """How this process locates and reports the stand-ins that its code touches."""

    def __init__(self) -> None:
        self.roots: Callable[[], dict[str, Any]] = dict
        self.report: Callable[[str], object] | None = None

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """A trip while loading only spreads the stand-in to the object that needed it."""
        report, self.report = self.report, None
        try:
            yield
        finally:
            self.report = report


tripwires = Tripwires()


class Tripped(NotShippableError):
    """A stand-in was used while its parcel was still loading."""

    def __init__(self, obstacle: Obstacle) -> None:
        super().__init__(obstacle.explain("A value"))
        self.obstacle = obstacle


class StandIn:
    def __init__(self, obstacle: Obstacle) -> None:
        object.__setattr__(self, "obstacle", obstacle)

    def __getattribute__(self, name: str) -> Any:
        if name == "__class__":
            # isinstance() answers as it would have, so code takes the same branch.
            obstacle = obstacle_of(self)
            kind = origins.look_up(obstacle.type_module, obstacle.type_name)
            if not isinstance(kind, type):
                return StandIn
            # torch's C code takes isinstance() at its word, and would read a tensor's memory.
            if not torch_private.is_native(kind):
                return kind
        if name == "__deepcopy__":
            return lambda _memo: self
        return trip(self)

    def __repr__(self) -> str:
        return f"<{obstacle_of(self).type_name} that could not be sent to this process>"


def obstacle_of(stand_in: StandIn) -> Obstacle:
    obstacle: Obstacle = object.__getattribute__(stand_in, "obstacle")
    return obstacle


def explain(stand_in: StandIn) -> str:
    # Found on use, since a search at every start would slow the loaders that never trip.
    notes = object.__getattribute__(stand_in, "__dict__")
    if "path" not in notes:
        notes["path"] = paths.find(tripwires.roots(), [stand_in]).get(id(stand_in), "A value")
    return obstacle_of(stand_in).explain(notes["path"])


def trip(stand_in: StandIn, *_args: Any, **_kwargs: Any) -> NoReturn:
    if tripwires.report is None:
        raise Tripped(obstacle_of(stand_in))
    message = explain(stand_in)
    tripwires.report(message)  # the caller may swallow the exception
    raise NotShippableError(message)


_OPERATORS = "add sub mul matmul truediv floordiv mod pow lshift rshift and or xor"
_USES = (
    "setattr delattr call iter next reversed len contains getitem setitem delitem bool str format "
    "bytes int float index neg abs invert lt le gt ge enter exit aenter aexit aiter anext await "
    "fspath"
)
for _use in [*_USES.split(), *(side + name for name in _OPERATORS.split() for side in ("", "r"))]:
    setattr(StandIn, f"__{_use}__", trip)
