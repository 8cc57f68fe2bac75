"""Every message that our processes send each other.

parent to child         Preload, Hold, Resume, Job, ModuleSent, ChangesSent
child to parent         Output, Display, Bar, Notice, Delivered, Loaded, LoadFailed, PlaceholderUsed,
                        SetUp, ModuleWanted, ChangesWanted, ChangesUsed, RankStatus, Imported,
                        Compared, UnfitToWait, Ended
parent to fork server   Preload, Hold, Fork, Retire
fork server to parent   Holding, Forked, Exited, UnfitToWait, HasThreads
parent to reference     Follow, Describe
reference to parent     Importing, DescribedInPart, Described, AnsweredOnDisk
worker to its loader    Batch, BatchFailed
rank to launch()        Returned, Raised
"""

from __future__ import annotations

import enum
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from nbsafeloader.base.module_table import ModuleTable
from nbsafeloader.libraries.baseline import Baseline
from nbsafeloader.libraries.process_state import ProcessState
from nbsafeloader.payload.receiver import PayloadHandles
from nbsafeloader.pickling.problem_paths import LocatedProblem
from nbsafeloader.processes.baseline_cache import BaselineQuery
from nbsafeloader.processes.import_environment import ImportEnvironment
from nbsafeloader.status.records import StatusSnapshot
from nbsafeloader.status.shared_status import SharedStatus


class Role(enum.Enum):
    WORKER = enum.auto()
    RANK = enum.auto()
    POOL_WORKER = enum.auto()
    PROCESS = enum.auto()


@dataclass(frozen=True)
class ChildOptions:
    """Fixed for the life of an interpreter."""

    interactive: bool  # its output goes to a cell
    tied: bool  # it ends when its parent does


@dataclass
class Reporting:
    """How a child shows what it is doing."""

    status: SharedStatus | None = None
    own_children: Callable[[], StatusSnapshot] | None = None  # for a rank to call
    is_watched: bool = False  # it is in the panel, so its stack is looked at
    has_panel: bool = False  # one is open, so a rank times loaders that have no workers too


class Message:
    """A channel carries nothing else."""


@dataclass
class Preload(Message):
    """Import these ahead of need."""

    libraries: list[str]
    state: ProcessState
    search_path: list[str]
    patterns: list[tuple[str, int]]  # of the warning filters, which every job brings
    settings: dict[str, Any]
    questions: list[
        BaselineQuery
    ]  # for the baseline that a rank will probably need for its workers


@dataclass
class Job(Message):
    """All that a child needs to run one Process."""

    role: Role
    parent_pid: int
    hash_seed: str
    preparation: dict[str, dict[str, Any]]  # multiprocessing's own, by back end
    main_labels: dict[str, Any] | None  # for a blank `__main__`, or None if the script runs again
    state: ProcessState
    modules: ModuleTable
    settings: dict[str, Any]
    reporting: Reporting
    shared: (
        PayloadHandles | None
    )  # the user's part, if it was packed apart, as for a loader's workers
    own: PayloadHandles
    tracker: Any = None  # multiprocess's resource tracker, which no warm interpreter has inherited
    has_a_spare: bool = False  # so if its set-up fails, it can run in a new interpreter
    first_task: bytes | None = None  # from a Resume


@dataclass
class RetryJob(Message):
    """The job to come has failed once, as a worker that had taken this from its queue."""

    first_task: bytes | None


@dataclass
class Output(Message):
    stream: str
    text: str


@dataclass
class Display(Message):
    """A call of IPython's display publisher."""

    method: str  # publish or clear_output
    arguments: dict[str, Any]


@dataclass
class BarUpdate(Message):
    """A progress bar's present text."""

    key: str
    text: str


@dataclass
class Notice(Message):
    """The parent says it once, however many children find the same."""

    text: str


@dataclass
class HandlesReceived(Message):
    """The job's handles have arrived."""


@dataclass
class JobLoaded(Message):
    """The parent may let go of the payloads."""


@dataclass
class LoadFailed(Message):
    explanation: str
    found: list[LocatedProblem]  # the objects that failed, if that is why


@dataclass
class SetUpEnded(Message):
    """For a job that has a spare: its start hooks and its `worker_init_fn` have run.

    If it has left out plugins, so has its first batch.
    """

    has_failed: bool  # and the interpreter is leaving
    lacks_plugins: bool
    first_task: bytes | None


@dataclass
class ModuleWanted(Message):
    """The child is importing one of the user's modules, which it was not sent."""

    name: str


@dataclass
class ModuleSent(Message):
    pickled: bytes | None  # None if it cannot be


@dataclass
class ChangesWanted(Message):
    """A worker has imported a module whose changes were held back."""

    module: str


@dataclass
class ChangesUsed(Message):
    """A worker has imported a module whose changes are costly, so they must not be held back."""

    module: str


@dataclass
class ChangesSent(Message):
    pickled: bytes | str  # or why they cannot be


@dataclass
class PlaceholderUsed(Message):
    explanation: str


@dataclass
class RankStatus(Message):
    snapshot: StatusSnapshot


@dataclass
class LibrariesImported(Message):
    """Libraries that a warm interpreter did not have ready."""

    libraries: list[str]


@dataclass
class BaselineUsed(Message):
    """What a child asked for, before it could start its own first child."""

    questions: list[BaselineQuery]


@dataclass
class JobEnded(Message):
    """A DataLoader's warm worker is done. Any other job ends with its process."""

    code: int
    idle_bytes: int | None = None  # what it takes to keep, if it is fit for another job
    why_retired: str | None = None
    own_packages: frozenset[str] = frozenset()  # that it has imported, and the parent had not
    files: dict[str, Any] = field(default_factory=dict)  # that such imports read, with their stamps


@dataclass
class Fork(Message):
    serial: int
    channel: Any  # the new process's end
    is_server: bool
    is_rank: bool


@dataclass
class LoadContainers(Message):
    """Unpickle a loader's bulk, for all further forks or for the next job. None drops it."""

    fd: Any


@dataclass
class ContainersLoaded(Message):
    added_bytes: int


@dataclass
class Retire(Message):
    """Fork no more, and leave after the last fork has."""


@dataclass
class Forked(Message):
    serial: int
    pid: int


@dataclass
class Exited(Message):
    serial: int
    code: int


@dataclass
class PreloadRefused(Message):
    library: str  # whose import opened a GPU or, in a server, started a thread


@dataclass
class HasThreads(Message):
    """An import ran a parallel operation. Only workers, which use one thread, may be forked."""


@dataclass
class ImportModules(Message):
    """These will be asked about."""

    modules: list[str]
    state: ProcessState
    search_path: list[str]
    settings: dict[str, Any]
    shell: tuple[str, str, bool] | None  # the parent's, as `jupyter.lookalike` takes it


@dataclass
class DescribeModules(ImportModules):
    """Tell what is new with these."""

    question: BaselineQuery


@dataclass
class Importing(Message):
    module: str | None  # to blame, should the reference die now. None once it has done.


@dataclass
class BaselinePart(Message):
    baseline: Baseline


@dataclass
class LastBaselinePart(BaselinePart):
    """The last part of an answer."""

    files: dict[str, str]  # by module
    environments: list[ImportEnvironment]
    memory: int  # what an interpreter takes with these libraries


@dataclass
class AnsweredOnDisk(Message):
    """Another reference was asked the same a moment earlier. This one has no answer."""


@dataclass
class Batch(Message):
    """What torch's worker loop put on its queue: a batch, an exception or a sign of its own."""

    index: Any
    content: Any


@dataclass
class BatchFailed(Message):
    cause: LocatedProblem | str  # a stand-in that was used, or why the batch cannot be sent


@dataclass
class Returned(Message):
    pickled: bytes


@dataclass
class Raised(Message):
    rank: int
    summary: str
    trace: str = ""
    pickled: bytes | None = None
    node: str | None = None
    when: float = field(default_factory=time.time)
