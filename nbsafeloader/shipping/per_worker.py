"""A value that each process builds for itself."""

from __future__ import annotations

import operator
import os
import threading
from collections.abc import Callable
from typing import Any, TypeVar

Value = TypeVar("Value")


def per_worker(factory: Callable[[], Value]) -> Value:
    """A proxy for `factory()`, which is called on first use, once in each process.

    Only the factory travels, so the value may be anything: a connection, a generator, a model.
    """
    if not callable(factory):
        raise TypeError("per_worker() needs a function, as in per_worker(lambda: connect(url)).")
    return _PerWorker(factory)  # type: ignore[return-value]


def is_per_worker(value: Any) -> bool:
    return type(value) is _PerWorker


# wrapt's lazy proxy builds once for good, but a forked child must build again.
class _PerWorker:
    __slots__ = ("__weakref__", "_per_worker")

    def __init__(self, factory: Callable[[], Any]) -> None:
        object.__setattr__(self, "_per_worker", (factory, {}))

    def __getattr__(self, name: str) -> Any:
        return getattr(_value(self), name)

    def __reduce__(self) -> tuple[Any, ...]:
        return per_worker, (self._per_worker[0],)

    def __deepcopy__(self, _memo: Any) -> Any:
        return per_worker(self._per_worker[0])

    def __repr__(self) -> str:
        return f"per_worker({self._per_worker[0]!r})"


def _value(proxy: _PerWorker) -> Any:
    factory, by_process = proxy._per_worker
    pid = os.getpid()
    if pid not in by_process:
        with by_process.setdefault(("lock", pid), threading.RLock()):
            if pid not in by_process:
                by_process[pid] = factory()
    return by_process[pid]


def _forward(operation: Callable[..., Any]) -> Callable[..., Any]:
    return lambda proxy, *args, **kwargs: operation(_value(proxy), *args, **kwargs)


def _swapped(operation: Callable[..., Any]) -> Callable[..., Any]:
    return lambda value, other: operation(other, value)


_ARITHMETIC = "add sub mul matmul truediv floordiv mod pow and or xor".split()
_OTHER = "getitem setitem delitem contains index neg eq ne lt le gt ge".split()
_OPERATIONS: dict[str, Callable[..., Any]] = {
    "call": lambda value, *args, **kwargs: value(*args, **kwargs),
    "enter": lambda value: value.__enter__(),
    "exit": lambda value, *error: value.__exit__(*error),
    "fspath": os.fspath,
    **{use.__name__: use for use in (setattr, delattr, dir, iter, next, reversed, len, hash)},
    **{use.__name__: use for use in (bool, str, bytes, int, float, format, abs)},
    **{name: getattr(operator, f"__{name}__") for name in [*_ARITHMETIC, *_OTHER]},
    **{f"r{name}": _swapped(getattr(operator, f"__{name}__")) for name in _ARITHMETIC},
}
for _name, _operation in _OPERATIONS.items():
    setattr(_PerWorker, f"__{_name}__", _forward(_operation))
