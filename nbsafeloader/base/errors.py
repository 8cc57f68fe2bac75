"""The exceptions that users see, the notices that we print to stderr, and the wording of both."""

from __future__ import annotations

import copy
import re
import sys
from collections.abc import Iterable

from nbsafeloader.base.stable_names import add_old_names, stable_name
from nbsafeloader.base.this_process import this_process

add_old_names(__name__)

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
    "If your code changed a setting there and child processes need that change, "
    f"{ON_CHILD_START_FIX} Otherwise there is nothing to do."
)
_MOST_LISTED = 10
# Advice to add to errors whose own message would mislead, by a pattern in that message.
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
    """Why one value cannot be sent to another process, and how to fix that.

    A reducer raises it. The pickler adds the value's type, and sends a placeholder that carries the
    problem instead of the value.
    """

    origin = 0  # the value's id in the process that sent it
    is_assigned = False  # a cell assigned the value in a module, whose file would make another
    is_final = False  # the fallback would not help, or would hide the user's own error

    def __init__(
        self, reason: str, fix: str = GENERAL_FIX, type_module: str = "", type_name: str = ""
    ) -> None:
        super().__init__(reason, fix, type_module, type_name)
        self.reason, self.fix = reason, fix
        self.type_module, self.type_name = type_module, type_name

    @classmethod
    def for_type(cls, kind: type, error: BaseException) -> SendProblem:
        """Return the problem that `error` means for a value of type `kind`.

        It is always a new exception, so it has no traceback that would keep the value alive.
        """
        problem = error if isinstance(error, SendProblem) else cls(describe_error(error))
        return problem.with_type(str(kind.__module__), kind.__qualname__)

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
        """Return the message for the user. `path` names the value, as in `dataset.file`."""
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


def print_notice(text: str) -> None:
    # Not warnings.warn: a filter set to "error" must not break our threads.
    # One write: rich's progress bars recurse for ever if a line is left unfinished in a notebook.
    print(f"nbsafeloader: {text}\n", end="", file=sys.stderr, flush=True)


def print_notice_once(text: str) -> None:
    """Print a notice, unless this process has printed the same text before."""
    if is_new_notice(text):
        print_notice(text)


def print_new_items(heading: str, items: Iterable[str], fix: str = "") -> None:
    """Print one notice with the items that have not been printed under this heading before."""
    if text := format_listing(heading, [i for i in items if is_new_notice(f"{heading} {i}")], fix):
        print_notice(text)


def is_new_notice(text: str) -> bool:
    """Return True the first time that this process asks about `text`, and False afterwards."""
    is_new = text not in this_process.notices_given
    this_process.notices_given.add(text)
    return is_new


def describe_error(error: BaseException) -> str:
    """Return the error's type and message, followed by our hint if it needs one."""
    return f"{type(error).__name__}: {error}{hint_for(error)}"


def reason_of(error: BaseException) -> str:
    """Return a SendProblem's reason without its fix, or a description of any other error."""
    return error.reason if isinstance(error, SendProblem) else describe_error(error)


def hint_for(error: BaseException) -> str:
    """Return advice to append to the error's message, or "" if it needs none or has it already."""
    fitting = (text for pattern, text in _HINTS.items() if re.search(pattern, str(error)))
    return "".join(f" {text}" for text in fitting if text not in str(error))


def format_listing(heading: str, items: Iterable[str], fix: str = "") -> str:
    """Return a heading, the first few distinct items and a fix, or "" if there are no items."""
    lines = list(dict.fromkeys(items))
    if not lines:
        return ""
    count = f" ({len(lines)} in all)" if len(lines) > 1 else ""
    if len(lines) > _MOST_LISTED:
        lines[_MOST_LISTED - 1 :] = [f"and {len(lines) - _MOST_LISTED + 1} more"]
    listing = "\n  ".join([f"{heading}{count}:", *lines])
    return f"{listing}\n{fix}" if fix else listing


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
