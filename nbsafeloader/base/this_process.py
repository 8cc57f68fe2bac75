"""The state that lasts as long as this interpreter, parent or child, and its start method.

State with a shorter life belongs to the `Supervisor` of a parent, the `JobState` of a child's job,
or the `Destination` of one pickling.
"""

from __future__ import annotations

import builtins
import importlib
import os
import threading
import weakref
from collections.abc import Callable, MutableMapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from nbsafeloader.base.settings import NBSafeLoader

if TYPE_CHECKING:
    from nbsafeloader.base.patches import Patches


BACKENDS = ("multiprocessing", "multiprocess")  # the second is a copy of the first that uses dill
EXECUTOR_MODULE = "concurrent.futures.process"


@dataclass
class SystemSeeds:
    """Which random generators the system seeded, and not the user. See objects/random_seeds.py.

    Every table is keyed by the id of its values.
    """

    # The random.Random objects that the system seeded.
    unseeded: MutableMapping[int, Any] = field(default_factory=weakref.WeakValueDictionary)
    # The random.Random objects that existed before tracking began, so their seed is unknown.
    unobserved: MutableMapping[int, Any] = field(default_factory=weakref.WeakValueDictionary)
    # The seeds that NumPy has drawn from the system.
    entropy: dict[int, int] = field(default_factory=dict)
    # The unseeded generators that a warm interpreter's imports made, to reseed for each job.
    imported: dict[int, Any] = field(default_factory=dict)
    torch_seed: int | None = None


class SetByLibrary(NamedTuple):
    """A change to an environment variable that a library's import, or a trainer, has made."""

    importing: str | None  # the library that was being imported, or None for a trainer
    before: str | None
    after: str | None


@dataclass(eq=False)
class ThisProcess:
    """The state that outlives every job, and that a fork inherits. `this_process` is the only one.

    Any thread may add to its sets and lists. `installation` and `queue_patch` change under `lock`.
    """

    settings: NBSafeLoader = field(default_factory=NBSafeLoader)
    notices_given: set[str] = field(default_factory=set)

    # What kind of process this is.
    has_notebook_ancestor: bool = False
    main_is_sent: bool = False  # by value, even if the script has a guard: see main_script.py
    forked: bool = False
    hash_seed: str = ""  # the PYTHONHASHSEED of all children, at any depth

    # The notebook.
    cell_number: int = 0  # goes up with each cell that runs
    cell: str = ""  # the front end's id for the running cell, or else the cell's text
    has_panel: bool = False  # in a rank: whether its notebook had a panel when it started

    # Our patches and hooks.
    lock: threading.RLock = field(default_factory=threading.RLock)
    installation: Patches | None = None  # the patches of install()
    queue_patch: ExitStack = field(default_factory=ExitStack)
    queue_patch_users: int = 0
    import_hooks: dict[str, list[Callable[[], object]]] = field(default_factory=dict)  # by module
    closed_at_fork: weakref.WeakSet[Any] = field(default_factory=weakref.WeakSet)  # in the child

    # What those hooks have seen.
    seeds: SystemSeeds = field(default_factory=SystemSeeds)
    set_by_libraries: dict[str, SetByLibrary] = field(default_factory=dict)  # by variable
    dll_folders: dict[str, None] = field(default_factory=dict)  # that the user has added
    dlls: dict[str, int] = field(default_factory=dict)  # that the user has loaded, with the mode

    # What earlier workers have shown. A large patch to a library is sent up front only if workers
    # use that library, and otherwise when one asks for it.
    costly_modules: set[str] = field(default_factory=set)  # whose patch is large
    modules_of_workers: set[str] = field(default_factory=set)
    workers_need_all_plugins: bool = False  # since a worker has failed without them

    # Only in a child.
    send_to_parent: Callable[[Any], object] | None = None
    streams: dict[str, Any] = field(default_factory=dict)  # stdout and stderr, which libraries keep
    bars: Any = None  # what sends tqdm's progress bars to the parent
    # Returns the index of the current sample, while a worker fetches without recording each one.
    find_sample: Callable[[], Any] | None = None
    rank_fork_server: Any = None  # a rank's fork server for its own workers
    prepared_baseline: Any = None  # a baseline that was compared ahead of time, for the next rank

    @property
    def interactive(self) -> bool:
        """Whether `__main__` is a notebook's, here or in an ancestor, so it cannot be imported."""
        return self.has_notebook_ancestor or hasattr(builtins, "__IPYTHON__")

    def _reset_after_fork(self) -> None:
        self.forked = True
        self.lock = threading.RLock()  # a thread that the fork lacks may hold the old one
        self.rank_fork_server = None
        for each in list(self.closed_at_fork):
            each.close()


def default_start_method(backend: str = "multiprocessing") -> str:
    """Return the start method that `backend` would use now, without fixing it.

    A plain `get_start_method()` would fix the default, and a later `set_start_method()` would
    raise.
    """
    module = importlib.import_module(backend)
    return str(module.get_start_method(allow_none=True) or module.get_all_start_methods()[0])


def after_fork(action: Callable[[], object]) -> None:
    """Call `action` in the child after every fork, on systems that can fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=action)


this_process = ThisProcess()
after_fork(this_process._reset_after_fork)
