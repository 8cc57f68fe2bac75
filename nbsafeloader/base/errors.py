"""The errors that users see, and the notices that are not errors."""

from __future__ import annotations

import copy
import re
import sys
from collections.abc import Iterable

from nbsafeloader.base.stable_names import stable_name
from nbsafeloader.base.this_process import this_process

GENERAL_FIX = (
    "If workers only read from this object, let each build its own: put the lines that create it "
    "and set it up into a function, and use nbsafeloader.per_worker(function) in its place. Or "
    "teach pickling its type, with nbsafeloader.register(cls, reducer)."
)
WRITER_FIX = (
    "If workers only read it, close it and open it for reading. Otherwise return the data and "
    "write it in the notebook, or let each worker append to a file of its own, with its pid in "
    "the name."
)
ON_CHILD_START_FIX = (
    "repeat it inside a function that you decorate with @nbsafeloader.on_child_start."
)
LIBRARY_CHANGE_FIX = (
    f"If your code changed a setting there and child processes need that change, {ON_CHILD_START_FIX} "
    "Otherwise there is nothing to do."
)
_MOST_LISTED = 10
# For errors whose own words would send the user the wrong way.
_HINTS = {
    r"WinError 1455\]|error code: <1455>": (
        "Windows has reached its commit limit, which is memory plus the paging file. Each worker "
        "counts in full for torch's DLLs and for the arrays that it is sent. Use fewer workers, "
        "keep large arrays in an np.memmap with mode='r', or enlarge the paging file."
    ),
    "unsupported gloo device": (
        "This torch was built with no transport for gloo, as the Windows wheels of 2.8 and 2.9 "
        "were, so no address or interface can help. Install another release of torch."
    ),
}


@stable_name
class NotShippableError(RuntimeError):
    """A value that another process needs cannot be sent to it."""


@stable_name
class WorkerError(RuntimeError):
    """A worker or a rank failed or died."""


@stable_name
class SendProblem(NotShippableError):
    """Why one value stays behind, and what to do.

    A reducer raises it. The pickler adds the value's type, and gives it to a stand-in.
    """

    origin = 0  # the value's id in the process that sent it
    is_assigned = False  # by a cell, in a module whose file would make another
    is_final = False  # loading in the sender would not help, or would hide the user's own error

    def __init__(
        self, reason: str, fix: str = GENERAL_FIX, type_module: str = "", type_name: str = ""
    ) -> None:
        super().__init__(reason, fix, type_module, type_name)
        self.reason, self.fix = reason, fix
        self.type_module, self.type_name = type_module, type_name

    @classmethod
    def for_type(cls, kind: type, error: BaseException) -> SendProblem:
        """A new one, so it has no traceback that would hold the value."""
        why = error if isinstance(error, SendProblem) else cls(describe_error(error))
        return why.with_type(str(kind.__module__), kind.__qualname__)

    @property
    def type_label(self) -> tuple[str, str]:
        return self.type_module, self.type_name

    def with_type(self, type_module: str, type_name: str) -> SendProblem:
        return self.copy_with(type_module=type_module, type_name=type_name)

    def copy_with(self, **changes: object) -> SendProblem:
        changed = copy.copy(self)
        vars(changed).update(changes)
        return changed

    def explain(self, path: str) -> str:
        kind = f" is of type {self.type_name}, which" if self.type_name else ""
        return f"{path}{kind} cannot be sent to another process ({self.reason}).\n{self.fix}"

    def __str__(self) -> str:
        return self.explain("A value")


def closed_handle_problem() -> SendProblem:
    return SendProblem(
        "it is closed",
        "If workers read it, open it again for reading. Otherwise remove it from the dataset.",
    )


def open_writer_problem() -> SendProblem:
    return SendProblem("it is open for writing, and several writers would corrupt it", WRITER_FIX)


def is_new_notice(text: str) -> bool:
    is_new = text not in this_process.notices_given
    this_process.notices_given.add(text)
    return is_new


def print_notice(text: str) -> None:
    # Not warnings.warn: a filter set to "error" must not break our threads.
    # One write: rich's progress bars recurse for ever if a line is left unfinished in a notebook.
    print(f"nbsafeloader: {text}\n", end="", file=sys.stderr, flush=True)


def print_notice_once(text: str) -> None:
    if is_new_notice(text):
        print_notice(text)


def format_listing(heading: str, items: Iterable[str], fix: str = "") -> str:
    """One notice for all things of one kind. It is empty if there are none."""
    lines = list(dict.fromkeys(items))
    count = f" ({len(lines)} in all)" * (len(lines) > 1)
    if len(lines) > _MOST_LISTED:
        lines[_MOST_LISTED - 1 :] = [f"and {len(lines) - _MOST_LISTED + 1} more"]
    return "\n  ".join([f"{heading}{count}:", *lines]) + f"\n{fix}" * bool(fix) if lines else ""


def print_new_items(heading: str, items: Iterable[str], fix: str = "") -> None:
    """List those that have not been listed under this heading yet."""
    if text := format_listing(heading, [i for i in items if is_new_notice(f"{heading} {i}")], fix):
        print_notice(text)


def describe_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}{hint_for(error)}"


def reason_of(error: BaseException) -> str:
    return error.reason if isinstance(error, SendProblem) else describe_error(error)


def hint_for(error: BaseException) -> str:
    """Empty if the error needs none, or has it already."""
    fitting = (text for words, text in _HINTS.items() if re.search(words, str(error)))
    return "".join(f" {text}" for text in fitting if text not in str(error))


def format_size(size: float) -> str:
    for unit in ("B", "kB", "MB"):
        if size < 999.5:
            return f"{size:.0f} {unit}"
        size /= 1000
    return f"{size:.1f} GB"


def format_seconds(seconds: float) -> str:
    if seconds >= 0.9995:
        return f"{seconds:.1f} s"
    decimals = 0 if seconds >= 0.01 else 1 if seconds >= 0.0001 else 2
    return f"{seconds * 1000:.{decimals}f} ms"
