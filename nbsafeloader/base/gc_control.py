"""Python's garbage collector, which takes most of the time where many objects are made."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

_MANY, _NEVER = 100_000, 10**9
_FROZEN_BY_PYTHON = 1000  # 3.12 freezes a few. More are somebody else's, and must stay so.


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """For a block that makes objects to keep. If they are many, they count as old afterwards."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_collecting:
            if gc.get_count()[0] > _MANY and gc.get_freeze_count() < _FROZEN_BY_PYTHON:
                gc.freeze()  # or each generation's collection would walk them all in turn
                gc.unfreeze()
            gc.enable()


@contextlib.contextmanager
def youngest_generation_only() -> Iterator[None]:
    """For imports, whose garbage dies young. Each object is then looked at once."""
    thresholds = gc.get_threshold()
    gc.set_threshold(thresholds[0], _NEVER)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
