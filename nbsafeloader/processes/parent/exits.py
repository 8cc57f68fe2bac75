"""Say how a child ended, what probably caused it, and what to do."""

from __future__ import annotations

import signal

_DEBUG = (
    "To see where, save your work and run the same code without child processes, as with "
    "num_workers=0."
)
_NATIVE = (
    "Native code crashed, often on a corrupt file or an object that was opened in another "
    f"process. {_DEBUG}"
)
_CAUSES = {
    "SIGKILL": "The system usually does this when memory runs out. Use fewer processes or, in a "
    "loader, a smaller batch or prefetch_factor.",
    "SIGBUS": (
        "Either shared memory is full (use a smaller batch or, in Docker, raise --shm-size), or "
        "a memory-mapped file was overwritten while in use."
    ),
    "SIGTERM": "Another program asked it to stop, such as a job scheduler.",
    "SIGSEGV": _NATIVE,
    "SIGABRT": _NATIVE,
    "SIGFPE": _NATIVE,
    "SIGILL": _NATIVE,
}
_WINDOWS_ERRORS = 0xC0000000
_SHOWN_CRASH_LINES = 12


def explain(code: int, crash_log: str, task: str = "") -> str:
    if code >= _WINDOWS_ERRORS:
        text = f"crashed with the status {code:#x}. {_NATIVE}"
    elif code >= 0:
        text = f"ended early, with exit code {code}. {_DEBUG}"
    else:
        name = next((each.name for each in signal.Signals if each == -code), f"signal {-code}")
        text = f"was killed by {name}. {_CAUSES.get(name, _DEBUG)}"
    text += f" It was{task}." * bool(task)
    return "\n".join([text, *crash_log.strip().splitlines()[:_SHOWN_CRASH_LINES]])
