"""Hold back the garbage collector, which takes most of the time when many objects are created."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

_MANY_OBJECTS = 100_000
_NEVER = 10**9  # a threshold that is never reached
# Python 3.12 freezes a few objects itself. More were frozen on purpose, and must stay frozen.
_FROZEN_BY_PYTHON = 1000


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Turn the garbage collector off for a block that creates long-lived objects.

    If they are many, freezing and unfreezing moves them straight to the oldest generation.
    Otherwise the collection of each generation would walk them all in turn.
    """
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_collecting:
            if gc.get_count()[0] > _MANY_OBJECTS and gc.get_freeze_count() < _FROZEN_BY_PYTHON:
                gc.freeze()
                gc.unfreeze()
            gc.enable()


@contextlib.contextmanager
def youngest_generation_only() -> Iterator[None]:
    """Collect only the youngest generation in this block, so that each object is scanned once.

    This suits imports, whose garbage dies young.
    """
    thresholds = gc.get_threshold()
    gc.set_threshold(thresholds[0], _NEVER)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
