"""What takes the place of a value that cannot travel. It raises when it is used."""

from __future__ import annotations

import copy
import types
from typing import Any, NoReturn

from nbsafeloader.base import torch_private
from nbsafeloader.base.errors import NotShippableError, Obstacle
from nbsafeloader.objects import origins, paths
from nbsafeloader.shipping import received

Label = tuple[str, str]  # a class's module and qualified name


class StandIn:
    """Using it raises its Obstacle, with the path to the value. Only repr and isinstance answer."""

    def __init__(self, obstacle: Obstacle, bases: tuple[Label, ...] = ()) -> None:
        object.__getattribute__(self, "__dict__").update(obstacle=obstacle, bases=bases)

    def __getattribute__(self, name: str) -> Any:
        if name == "__class__":
            # isinstance() answers as it would have, so code takes the same branch.
            kind = _nearest_class(self)
            # torch's C code takes isinstance() at its word, and would read a tensor's memory.
            if not torch_private.is_native(kind):
                return kind
        if name == "__deepcopy__":
            return lambda _memo: self  # so that whatever holds it can still be copied
        return trip(self)

    def __hash__(self) -> int:
        """Loading rebuilds the sets and dictionaries that hold it. Any later lookup is a use."""
        job = received.current()
        if not job.loading.active and not (job.is_spawned and job.alarm is None):
            trip(self)
        return object.__hash__(self)

    def __get__(self, _instance: Any, _owner: Any = None) -> Any:
        """Reading an attribute of a class runs it, if it was a descriptor."""
        kind = _nearest_class(self)
        return trip(self) if kind is not StandIn and hasattr(kind, "__get__") else self

    def __repr__(self) -> str:
        return f"<{obstacle_of(self).type_name} that could not be sent to this process>"


def obstacle_of(stand_in: StandIn) -> Obstacle:
    obstacle: Obstacle = object.__getattribute__(stand_in, "obstacle")
    return obstacle


def bases_of(kind: type) -> tuple[Label, ...]:
    """For isinstance(), in a process that lacks the class itself."""
    return tuple((str(base.__module__), base.__qualname__) for base in kind.__mro__[1:-1])


def _nearest_class(stand_in: StandIn) -> type:
    obstacle = obstacle_of(stand_in)
    label = obstacle.type_module, obstacle.type_name
    for module, name in (label, *object.__getattribute__(stand_in, "bases")):
        kind = origins.look_up(module, name) if module != "builtins" else _builtin(name)
        if issubclass(type(kind), type):
            return kind  # type: ignore[no-any-return]
    return StandIn


def _builtin(name: str) -> Any:
    """Such as a generator's class, which has its name only in `types`."""
    unnamed = (kind for kind in vars(types).values() if type(kind) is type)
    return origins.look_up("builtins", name) or next(
        (kind for kind in unnamed if kind.__name__ == name), None
    )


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


_OPERATORS = "add sub mul matmul truediv floordiv mod divmod pow lshift rshift and or xor"
_USES = (
    "setattr delattr call iter next reversed len contains getitem setitem delitem bool str format "
    "bytes int float index neg abs invert lt le gt ge enter exit aenter aexit aiter anext await "
    "fspath eq ne pos complex round trunc floor ceil dir buffer instancecheck subclasscheck "
    "array_ufunc array_function"
)
for _use in [*_USES.split(), *(side + name for name in _OPERATORS.split() for side in ("", "r"))]:
    setattr(StandIn, f"__{_use}__", trip)
