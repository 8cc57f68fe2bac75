"""The errors that users see, and the notices that are not errors."""

from __future__ import annotations

import sys


class NotShippableError(RuntimeError):
    """A value that another process needs cannot be sent to it."""


class WorkerError(RuntimeError):
    """A worker or a rank failed or died."""


_said: set[str] = set()


def say(text: str) -> None:
    # Not warnings.warn: a filter set to "error" must not break our threads.
    print(f"nbsafeloader: {text}", file=sys.stderr, flush=True)


def say_once(text: str) -> None:
    if text not in _said:
        _said.add(text)
        say(text)


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def format_size(size: float) -> str:
    for unit in ("B", "kB", "MB"):
        if size < 999.5:
            return f"{size:.0f} {unit}"
        size /= 1000
    return f"{size:.1f} GB"
