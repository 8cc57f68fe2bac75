"""What lasts as long as the interpreter does, and so through every job and into every fork.

The libraries that start processes: Python's own, and its fork that uses dill.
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


@dataclass
class SystemSeeds:
    """The seeds that nobody chose. The tables are by id."""

    # Of random.Random: those that the system seeded, and those that were there before we looked.
    unseeded: MutableMapping[int, Any] = field(default_factory=weakref.WeakValueDictionary)
    unobserved: MutableMapping[int, Any] = field(default_factory=weakref.WeakValueDictionary)
    entropy: dict[int, int] = field(default_factory=dict)  # that NumPy has drawn
    engines: dict[int, Any] = field(default_factory=dict)  # that a warm interpreter's imports made
    of_torch: int | None = None


class SetByLibrary(NamedTuple):
    """What a library's import, or a trainer, did to a variable of the environment."""

    importing: str | None
    before: str | None
    after: str | None


@dataclass(eq=False)
class ThisProcess:
    """Our patches and hooks, the settings, and what kind of process this is.

    Any thread may add to its sets and lists. The two stacks of patches change under `lock`.
    """

    settings: NBSafeLoader = field(default_factory=NBSafeLoader)
    has_notebook_ancestor: bool = False
    main_is_sent: bool = False  # to children, although it may have a guard: see main_script.py
    forked: bool = False
    cell_number: int = 0
    cell: str = ""  # the front end's id for the running cell, or else its text
    has_panel: bool = False  # or is a rank, and its notebook had one as it started
    hash_seed: str = ""  # one for all children, at any depth
    seeds: SystemSeeds = field(default_factory=SystemSeeds)
    set_by_libraries: dict[str, SetByLibrary] = field(default_factory=dict)  # by variable
    dll_folders: dict[str, None] = field(default_factory=dict)  # that the user has added
    dlls: dict[str, int] = field(default_factory=dict)  # that the user has loaded, with the mode
    lock: threading.RLock = field(default_factory=threading.RLock)
    installation: Patches | None = None
    queue_patch: ExitStack = field(default_factory=ExitStack)
    queue_patch_users: int = 0
    import_hooks: dict[str, list[Callable[[], object]]] = field(default_factory=dict)
    notices_given: set[str] = field(default_factory=set)
    streams: dict[str, Any] = field(default_factory=dict)  # libraries keep these
    send_to_parent: Callable[[Any], object] | None = None  # a child's way to the notebook
    workers_need_all_plugins: bool = False  # one has failed without them
    costly_modules: set[str] = field(default_factory=set)  # these two: see state/on_demand.py
    modules_of_workers: set[str] = field(default_factory=set)
    own_server: Any = None  # in a rank, see processes/child/own_server.py
    prepared_baseline: Any = None  # for a rank to come, see processes/edition.py
    bars: Any = None  # a child's progress bars
    find_sample: Callable[[], Any] | None = None  # while a worker reads without noting each
    closed_at_fork: weakref.WeakSet[Any] = field(default_factory=weakref.WeakSet)

    @property
    def interactive(self) -> bool:
        """Whether `__main__` is a notebook's, which no import can bring back."""
        return self.has_notebook_ancestor or hasattr(builtins, "__IPYTHON__")

    def _note_fork(self) -> None:
        self.forked, self.lock = True, threading.RLock()  # its holder may have stayed behind
        self.own_server = None
        for each in list(self.closed_at_fork):
            each.close()


def after_fork(action: Callable[[], object]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=action)


this_process = ThisProcess()
after_fork(this_process._note_fork)


BACKENDS = ("multiprocessing", "multiprocess")
EXECUTOR_MODULE = "concurrent.futures.process"


def default_start_method(backend: str = "multiprocessing") -> str:
    """Asking multiprocessing outright would fix the answer, and break set_start_method()."""
    module = importlib.import_module(backend)
    return str(module.get_start_method(allow_none=True) or module.get_all_start_methods()[0])
