"""Descriptors and handles that go with a pickle, which refers to them by position."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from nbsafeloader.base.pickle_steps import CallOnLoad, Reduced
from nbsafeloader.base.system import system
from nbsafeloader.base.this_process import BACKENDS


class OutgoingHandles:
    """Plays the Popen that multiprocessing's reducers ask to pass a handle on."""

    def __init__(self) -> None:
        self.numbers: list[int] = []
        # Values whose pickled form only one receiver can use, to be reduced again for each.
        self.single_use: list[tuple[Callable[[Any], Reduced], Any]] = []

    def duplicate_for_child(self, handle: int) -> CallOnLoad:
        self.numbers.append(int(handle))
        return CallOnLoad(_take, len(self.numbers) - 1)

    def DupFd(self, taken: CallOnLoad) -> CallOnLoad:
        return CallOnLoad(_Detachable, taken)

    def descriptor(self, fd: int) -> CallOnLoad:
        """Arrives as a file descriptor, on Windows too."""
        return CallOnLoad(system.descriptor_of, self.duplicate_for_child(system.handle_of(fd)))

    def for_each_child(self, reducer: Callable[[Any], Reduced], value: Any) -> Reduced:
        self.single_use.append((reducer, value))
        return _take_single_use, (len(self.single_use) - 1,)

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        contexts = [sys.modules.get(f"{backend}.context") for backend in BACKENDS]
        before = [(context, context.get_spawning_popen()) for context in contexts if context]
        for context, _ in before:
            context.set_spawning_popen(self)
        try:
            yield
        finally:
            for context, popen in before:
                context.set_spawning_popen(popen)


def spawning_popen() -> Any:
    """Whatever is passing handles on at this moment, on either back end."""
    contexts = filter(None, (sys.modules.get(f"{backend}.context") for backend in BACKENDS))
    return next(filter(None, (context.get_spawning_popen() for context in contexts)))


class _Detachable:
    def __init__(self, fd: int) -> None:
        self.fd = fd

    def detach(self) -> int:
        return self.fd


class _Delivery(NamedTuple):
    left: list[int | None]
    single_use: Sequence[Any]


# Set only while a pickle loads. A pin-memory thread loads batches beside the main one.
_DELIVERY: ContextVar[_Delivery] = ContextVar("delivery")


@contextlib.contextmanager
def receiving(
    numbers: list[int], single_use: Sequence[Any] = (), until: contextlib.ExitStack | None = None
) -> Iterator[None]:
    """Offer received handles to the pickle being loaded, and close those that it leaves.

    With `until`, a copy of the present context can take them for as long as that is open.
    """
    left: list[int | None] = list(numbers)
    outer = _DELIVERY.set(_Delivery(left, single_use))
    try:
        yield
    finally:
        _DELIVERY.reset(outer)
        if until is None:
            _close(left)
        else:
            until.callback(_close, left)


def _close(left: list[int | None]) -> None:
    for number in left:
        if number is not None:
            system.close_handle(number)


def _take(position: int) -> int | None:
    left = _DELIVERY.get().left
    number, left[position] = left[position], None
    return number


def _take_single_use(position: int) -> Any:
    return _DELIVERY.get().single_use[position]
