"""What takes the place of a value that cannot travel. It raises when it is used."""

from __future__ import annotations

import copy
from typing import Any, NoReturn

from nbsafeloader.base import torch_private
from nbsafeloader.base.errors import NotShippableError, Obstacle
from nbsafeloader.objects import origins, paths
from nbsafeloader.shipping import received


class StandIn:
    """It holds only its Obstacle. Using it raises that, with the path to the value."""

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
        roots = {**received.current().roots, **origins.main_globals()}
        notes["path"] = paths.find(roots, [stand_in]).get(id(stand_in), "A value")
    return obstacle_of(stand_in).explain(notes["path"])


def explain_all(roots: dict[str, Any], obstacles: list[tuple[Any, Obstacle]]) -> list[str]:
    found = paths.find(roots, (value for value, _ in obstacles))
    fallback = f"A part of {next(iter(roots), 'it')}"
    return [obstacle.explain(found.get(id(value), fallback)) for value, obstacle in obstacles]


def trip(stand_in: StandIn, *_args: Any, **_kwargs: Any) -> NoReturn:
    job = received.current()
    if job.alarm is None or job.loading.active:
        raise copy.copy(obstacle_of(stand_in))  # so that the stand-in holds no traceback
    message = explain(stand_in)
    job.alarm(message)  # the caller may swallow the exception
    raise NotShippableError(message)


_OPERATORS = "add sub mul matmul truediv floordiv mod pow lshift rshift and or xor"
_USES = (
    "setattr delattr call iter next reversed len contains getitem setitem delitem bool str format "
    "bytes int float index neg abs invert lt le gt ge enter exit aenter aexit aiter anext await "
    "fspath"
)
for _use in [*_USES.split(), *(side + name for name in _OPERATORS.split() for side in ("", "r"))]:
    setattr(StandIn, f"__{_use}__", trip)
