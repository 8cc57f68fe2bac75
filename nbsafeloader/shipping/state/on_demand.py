"""Large changes to a module that no worker has imported are pickled only if one asks for them.

They are sent with the first start that finds them. If no worker imports their module then, later
ones must ask. Such a worker gets what each place held at its start, with any edits made inside
those objects since. After that, workers get them as they start again.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Collection
from typing import Any

from nbsafeloader.base.errors import NotShippableError, describe
from nbsafeloader.base.this_process import this_process
from nbsafeloader.shipping import received
from nbsafeloader.shipping.destination import ToWorker
from nbsafeloader.shipping.state import incoming, scope
from nbsafeloader.shipping.state.outgoing import Sender
from nbsafeloader.shipping.state.surveyor import Survey

_IN_A_FORK = (
    "Your dataset started a process that imported {0}, and that process cannot get the "
    "notebook's changes to {0}. Import it in __getitem__ or __iter__, before you start the "
    "process."
)


def note_use(modules: Collection[str]) -> None:
    """A worker needs these."""
    this_process.modules_of_workers.update(modules, map(scope.package_of, modules))


def pickled_changes(module: str, survey: Survey, dump: Callable[[Any], Any]) -> bytes:
    """`survey` has the differences that were held back, and `dump` pickles the user's code."""
    changes = (sender := Sender(survey, ToWorker())).changes()
    sender.tell_what_is_missed()
    return pickle.dumps((changes.early[module], bytes(dump(changes.late))))


def explain(module: str, error: Exception) -> str:
    return (
        f"A worker imported {module}, but could not be sent the notebook's changes to it "
        f"({describe(error)}). Run the cell again: from now on, workers get them as they start."
    )


def fetch(module: str) -> None:
    """In a worker that has just imported it."""
    job = received.current()
    answer = job.fetch_changes(module) if job.is_spawned else None
    if not isinstance(answer, bytes):
        why = str(answer or _IN_A_FORK.format(module))
        job.notify(why)  # a dataset may skip the sample, and go on without the changes
        raise NotShippableError(why)
    early, late = pickle.loads(answer)
    incoming.inheritance().take_on(module, pickle.loads(early))
    incoming.inheritance().apply(pickle.loads(late))
