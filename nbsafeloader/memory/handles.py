"""Pass file descriptors and Windows handles to another process, along with a pickle.

The sender collects them in `OutgoingHandles`, and the pickle refers to each by its position there.
The receiver loads the pickle inside `receiving`, with the numbers that they have in its process.
"""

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
    """The handles to send with one pickle. Only the pickling thread uses it.

    It also acts as the Popen object that multiprocessing's reducers ask to pass a handle to a
    child. That interface fixes the names `duplicate_for_child` and `DupFd`.
    """

    def __init__(self) -> None:
        self.numbers: list[int] = []
        # Values whose pickled form only one receiver can use, to be reduced again for each.
        self.single_use: list[tuple[Callable[[Any], Reduced], Any]] = []

    def duplicate_for_child(self, handle: int) -> CallOnLoad:
        """Add a handle, and return a step that unpickles as its number in the receiver."""
        self.numbers.append(int(handle))
        return CallOnLoad(_take, len(self.numbers) - 1)

    def DupFd(self, taken: CallOnLoad) -> CallOnLoad:
        return CallOnLoad(_Detachable, taken)

    def descriptor(self, fd: int) -> CallOnLoad:
        """Add a file descriptor, and return a step that unpickles as one, on Windows too."""
        return CallOnLoad(system.descriptor_of, self.duplicate_for_child(system.handle_of(fd)))

    def for_each_child(self, reducer: Callable[[Any], Reduced], value: Any) -> Reduced:
        """Reduce `value` to a reference, so that `reducer(value)` can run anew for each child."""
        self.single_use.append((reducer, value))
        return _take_single_use, (len(self.single_use) - 1,)

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        """Make multiprocessing's reducers add their handles to this object."""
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
    """Return the Popen or `OutgoingHandles` in use by multiprocessing or multiprocess just now."""
    contexts = filter(None, (sys.modules.get(f"{backend}.context") for backend in BACKENDS))
    return next(filter(None, (context.get_spawning_popen() for context in contexts)))


class _Detachable:
    """What multiprocessing's rebuild functions expect in place of a descriptor."""

    def __init__(self, fd: int) -> None:
        self.fd = fd

    def detach(self) -> int:
        return self.fd


class _ReceivedHandles(NamedTuple):
    """The handles that came with a pickle. An entry is None once the pickle has taken it."""

    untaken: list[int | None]
    single_use: Sequence[Any]


# Set only while a pickle loads. A pin-memory thread loads batches beside the main one.
_RECEIVED: ContextVar[_ReceivedHandles] = ContextVar("delivery")


@contextlib.contextmanager
def receiving(
    numbers: list[int], single_use: Sequence[Any] = (), until: contextlib.ExitStack | None = None
) -> Iterator[None]:
    """Offer received handles to the pickle being loaded, and close those that it does not take.

    With `until`, they stay open until that stack closes. Until then, a copy of the present
    `contextvars` context can still take them.
    """
    untaken: list[int | None] = list(numbers)
    outer = _RECEIVED.set(_ReceivedHandles(untaken, single_use))
    try:
        yield
    finally:
        _RECEIVED.reset(outer)
        if until is None:
            _close_untaken(untaken)
        else:
            until.callback(_close_untaken, untaken)


def _close_untaken(untaken: list[int | None]) -> None:
    for number in untaken:
        if number is not None:
            system.close_handle(number)


def _take(position: int) -> int | None:
    untaken = _RECEIVED.get().untaken
    number, untaken[position] = untaken[position], None
    return number


def _take_single_use(position: int) -> Any:
    return _RECEIVED.get().single_use[position]
