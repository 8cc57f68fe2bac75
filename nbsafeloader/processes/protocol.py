"""Every message that our processes send each other through a Channel.

parent to child         Preload, LoadContainers, RetryJob, Job, Answer
child to parent         Output, Display, BarUpdate, Notice, PlaceholderUsed, RankStatus,
                        HandlesReceived, JobLoaded, LoadFailed, SetUpEnded, JobEnded,
                        ModuleWanted, PatchesWanted, PatchesUsed,
                        LibrariesImported, BaselineUsed, PreloadRefused
parent to fork server   Preload, LoadContainers, Fork, Retire
fork server to parent   ContainersLoaded, Forked, Exited, PreloadRefused, HasThreads
parent to reference     ImportModules, DescribeModules
reference to parent     Importing, BaselinePart, LastBaselinePart, AnsweredOnDisk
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
    """What a child is for. WORKER is a DataLoader's, and PROCESS is any other Process."""

    WORKER = enum.auto()
    RANK = enum.auto()
    POOL_WORKER = enum.auto()
    PROCESS = enum.auto()


@dataclass(frozen=True)
class ChildOptions:
    """The options that an interpreter is launched with, and keeps for its life."""

    interactive: bool  # its output goes to a cell
    exits_with_parent: bool


@dataclass
class Reporting:
    status: SharedStatus | None = None
    take_snapshot: Callable[[], StatusSnapshot] | None = None  # for a rank to report its loaders
    is_watched: bool = False  # the child is shown in the panel, so its stack is sampled
    has_panel: bool = False  # a panel is open, so a rank times loaders that have no workers too


class Message:
    """The base of all that a channel carries."""


@dataclass
class Preload(Message):
    """Tells an idle interpreter or a fork server to import libraries ahead of a job."""

    libraries: list[str]
    state: ProcessState
    search_path: list[str]
    patterns: list[tuple[str, int]]  # to compile: those in the warning filters of every job
    settings: dict[str, Any]
    queries: list[BaselineQuery]  # for the baseline that a rank will probably need for its workers


@dataclass
class Job(Message):
    """All that a child needs to run one Process."""

    role: Role
    parent_pid: int
    hash_seed: str
    preparation: dict[str, dict[str, Any]]  # multiprocessing's preparation data, by back end
    main_globals: dict[str, Any] | None  # for a blank `__main__`; None if the script runs again
    state: ProcessState
    modules: ModuleTable
    settings: dict[str, Any]
    reporting: Reporting
    shared: PayloadHandles | None  # pickled once for several children, as for a loader's workers
    own: PayloadHandles  # the Process itself
    tracker: Any = None  # multiprocess's resource tracker, which no warm interpreter has inherited
    can_retry: bool = False  # if its set-up fails, the parent can send it to a new interpreter
    first_task: bytes | None = None  # from a RetryJob


@dataclass
class RetryJob(Message):
    """Precedes a Job whose set-up failed in another interpreter.

    `first_task` is what that worker had already taken from its queue.
    """

    first_task: bytes | None


@dataclass
class Output(Message):
    """Text that a child has written to "stdout" or "stderr"."""

    stream: str
    text: str


@dataclass
class Display(Message):
    """A call of IPython's display publisher."""

    method: str  # publish or clear_output
    arguments: dict[str, Any]


@dataclass
class BarUpdate(Message):
    """The present text of the progress bar on the line `key`."""

    key: str
    text: str


@dataclass
class Notice(Message):
    """A notice for the user. The parent shows it once, however many children send the same."""

    text: str


@dataclass
class HandlesReceived(Message):
    """The handles sent with a message have arrived, so the parent may close its copies."""


@dataclass
class JobLoaded(Message):
    """The child has loaded its payloads, so the parent may drop them."""


@dataclass
class LoadFailed(Message):
    """The child could not load its job, and will exit."""

    explanation: str
    found: list[LocatedProblem]  # the objects that failed, if that is why


@dataclass
class SetUpEnded(Message):
    """The set-up of a job that can be retried is over.

    The set-up is the start hooks and `worker_init_fn`. For a job that lacks plugins, it also
    includes the first batch.
    """

    has_failed: bool  # in which case the interpreter exits
    lacks_plugins: bool  # the job was started without some of the notebook's plugin imports
    first_task: bytes | None  # what the worker has already taken from its queue


@dataclass
class Question(Message):
    """A child's request for more than its payload holds. The child waits for the Answer."""

    module: str


class ModuleWanted(Question):
    """The child is importing one of the user's modules, which it was not sent."""


class PatchesWanted(Question):
    """A worker has imported a library module whose patches the parent held back."""


@dataclass
class Answer(Message):
    pickled: Any  # None for a module that cannot be sent; for such patches, a text that says why


@dataclass
class PatchesUsed(Message):
    """A worker has imported a module with costly patches, so these must not be held back."""

    module: str


@dataclass
class PlaceholderUsed(Message):
    """The job has used the placeholder of an object that could not be sent."""

    explanation: str


@dataclass
class RankStatus(Message):
    snapshot: StatusSnapshot


@dataclass
class LibrariesImported(Message):
    """A job has imported libraries that its warm interpreter had not preloaded."""

    libraries: list[str]


@dataclass
class BaselineUsed(Message):
    """The baseline that a child needed for its own first child, which the next rank can prepare."""

    queries: list[BaselineQuery]


@dataclass
class JobEnded(Message):
    """A warm DataLoader worker has finished. Any other job ends with its process."""

    code: int
    idle_bytes: int | None = None  # the interpreter's memory, if it can run another job
    why_retired: str | None = None
    worker_only_packages: frozenset[str] = frozenset()  # imported here, and not in the parent
    files: dict[str, Any] = field(default_factory=dict)  # that those imports read, with stamps


@dataclass
class Fork(Message):
    """Tells a fork server to fork."""

    serial: int  # names the fork until it has a pid
    channel: Any  # the new process's end
    is_server: bool  # a dataset fork server
    is_rank: bool  # which first forks a server for its own workers


@dataclass
class LoadContainers(Message):
    """Unpickle a loader's large containers, for all further forks or for the next job.

    An `fd` of None drops those that are loaded.
    """

    fd: Any


@dataclass
class ContainersLoaded(Message):
    """A dataset fork server's answer to LoadContainers."""

    added_bytes: int


@dataclass
class Retire(Message):
    """Tells a fork server to fork no more, and to exit after its last fork has."""


@dataclass
class Forked(Message):
    serial: int
    pid: int


@dataclass
class Exited(Message):
    """A fork has exited, or could not be made."""

    serial: int
    code: int


@dataclass
class PreloadRefused(Message):
    """Importing `library` opened a GPU or, in a fork server, started a Python thread."""

    library: str


@dataclass
class HasThreads(Message):
    """A fork server's import ran a parallel operation, which left native threads.

    From now on it may fork only DataLoader workers, which use one thread. Others could hang.
    """


@dataclass
class ImportModules(Message):
    """Tells the reference interpreter to import modules that it will be asked about later."""

    modules: list[str]
    state: ProcessState
    search_path: list[str]
    settings: dict[str, Any]
    shell: tuple[str, str, bool] | None  # see `import_environment.shell`


@dataclass
class DescribeModules(ImportModules):
    """Tells the reference interpreter to import modules, and send what they add to the baseline."""

    query: BaselineQuery


@dataclass
class Importing(Message):
    """The module that the reference is about to import, which is blamed if it dies now."""

    module: str | None  # None once the imports are over


@dataclass
class BaselinePart(Message):
    """Part of the answer to DescribeModules."""

    baseline: Baseline


@dataclass
class LastBaselinePart(BaselinePart):
    """The part that completes an answer."""

    files: dict[str, str]  # by module
    environments: list[ImportEnvironment]
    memory: int  # in bytes, of an interpreter that has imported these libraries


@dataclass
class AnsweredOnDisk(Message):
    """Another reference has just put the answer in the disk cache, so this one gives none."""


@dataclass
class Batch(Message):
    """What torch's worker loop put on its queue: a batch, an exception or a marker."""

    index: Any
    content: Any


@dataclass
class BatchFailed(Message):
    cause: LocatedProblem | str  # a placeholder that was used, or why the batch cannot be sent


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
