"""The reference interpreter: it describes the parent's libraries as a clean import leaves them.

The reference's notes on what its imports depended on, which go to disk with its answers.
"""

from __future__ import annotations

import atexit
import builtins
import contextlib
import functools
import importlib
import os
import pickle
import re
import sys
import traceback
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

from nbsafeloader.base import gc_control
from nbsafeloader.base.errors import describe_error
from nbsafeloader.base.objects import origins, random_seeds
from nbsafeloader.base.patches import Patches, when_imported
from nbsafeloader.base.system import system
from nbsafeloader.base.this_process import this_process
from nbsafeloader.libraries import library_modules
from nbsafeloader.libraries.baseline import BaselineBuilder
from nbsafeloader.libraries.process_state import leave_working_folder
from nbsafeloader.processes import baseline_cache, import_environment, protocol
from nbsafeloader.processes.baseline_cache import BaselineQuery, CachedAnswer
from nbsafeloader.processes.child import preloader
from nbsafeloader.processes.child.uplink import Uplink
from nbsafeloader.processes.import_environment import ImportEnvironment, ImportReads


def serve(uplink: Uplink) -> NoReturn:
    _silence()  # the parent has seen what they print
    random_seeds.track_seeding(Patches())
    reference = _ReferenceServer(uplink)
    while packet := uplink.next_order():
        uplink.is_between_jobs = False
        order = packet.load()
        assert isinstance(order, protocol.ImportModules)
        _take_on_setting(order)
        with gc_control.youngest_generation_only():
            if isinstance(order, protocol.DescribeModules):
                reference.describe(order)
            else:
                reference.import_all(order)
        leave_working_folder()
        system.return_freed_memory()
        uplink.is_between_jobs = True
    atexit._run_exitfuncs()
    os._exit(0)


class _ReferenceServer:
    def __init__(self, uplink: Uplink) -> None:
        self._uplink = uplink
        self._recorder, self._has_answered = _CacheRecorder(), False
        self._describer = BaselineBuilder()
        self._environments: list[ImportEnvironment] = []  # of the imports since its last answer

    def describe(self, order: protocol.DescribeModules) -> None:
        with baseline_cache.turn_to_answer(order.question) as is_ours:
            if is_ours or self._has_answered:
                self._answer(order)
            else:
                self._uplink.send(protocol.AnsweredOnDisk())

    def _answer(self, order: protocol.DescribeModules) -> None:
        failures, sent, self._has_answered = self.import_all(order), list[bytes](), True

        def send(part: protocol.BaselinePart) -> None:
            sent.append(pickle.dumps(part))
            self._uplink.send_pickled(sent[-1])

        last = self._describer.describe_new(
            failures, lambda part: send(protocol.BaselinePart(part))
        )
        environments, self._environments = self._environments, []
        files, memory = origins.files_of(order.modules), system.private_memory(os.getpid())
        self._uplink.is_between_jobs = True  # so that being dismissed leaves it time to write
        send(protocol.LastBaselinePart(last, files, environments, memory))
        self._recorder.add(order.question, sent, environments, failures)

    def import_all(self, order: protocol.ImportModules) -> dict[str, str]:
        """Returns the errors, by module."""
        failures = {}
        if order.shell and not hasattr(builtins, "__IPYTHON__"):
            importlib.import_module("nbsafeloader.jupyter.reference_shell").start(*order.shell)
        with self._recorder.importing() as reads:
            for name in order.modules:
                if name not in sys.modules:
                    self._uplink.send(protocol.Importing(name))
                    try:
                        importlib.import_module(name)
                    except (Exception, SystemExit) as error:
                        if not _is_made_at_run_time(name, error):
                            failures[name] = describe_error(error).partition("\n")[0]
        self._uplink.send(protocol.Importing(None))
        self._environments.append(ImportEnvironment.of(reads, order.state))
        origins.refresh()
        return failures


def _silence() -> None:
    with open(os.devnull, "wb") as nowhere:
        for number in (1, 2):
            os.dup2(nowhere.fileno(), number)


def _take_on_setting(order: protocol.ImportModules) -> None:
    order.state.apply()
    sys.path[:] = order.search_path
    preloader.forget_missing_folders()
    importlib.invalidate_caches()
    this_process.settings.override(order.settings)
    origins.refresh()


def _is_made_at_run_time(module: str, error: BaseException) -> bool:
    """No import finds it, so a child can only make its own."""
    return isinstance(error, ModuleNotFoundError) and origins.is_in_packages(
        module, (str(error.name),)
    )


# A library may hold what it read, and a baseline holds that library's text.
_CREDENTIAL = re.compile(
    r"(?is)(\w*_)?(\w*(token|key|secret|password|passwd)|pass|auth|credentials?)(_\w*)?=.{6}"
    r"|.*://[^/]*@"
)
# What a program, a server or a database would answer next time cannot be checked.
_ASKING_OUTSIDE = (
    "subprocess:Popen.__init__",
    "os:system",
    "socket:socket.connect",
    "sqlite3:connect",
    "sqlite3.dbapi2:connect",
)
_ASKING_ABOUT_THE_MACHINE = ("platform", "ctypes.util", "uuid")


class _CacheRecorder:
    """Make it before the imports. It is a finder on `sys.meta_path` that only takes notes."""

    def __init__(self) -> None:
        self._records: list[CachedAnswer] | None = []  # None once an answer cannot be kept
        self._looked_for = {name.partition(".")[0] for name in sys.modules}
        self._known: set[str] = set()  # the paths in any record
        self._fingerprints: dict[str, object] = {}  # these two are for the next one
        self._locations: dict[str, str | None] = {}
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        self._looked_for.add(name.partition(".")[0])

    @contextlib.contextmanager
    def importing(self) -> Iterator[ImportReads]:
        """Files are looked at as it ends, since a library may be upgraded before the question."""
        with import_environment.record_reads() as reads, Patches() as patches:
            for target in _ASKING_OUTSIDE:
                self._refuse_after(target, patches)
            patches.wrap("os:open", functools.partial(_open_descriptor, reads.paths))
            yield reads
        files = origins.files_of(list(sys.modules)).values()
        folders = {os.path.join(os.path.dirname(f), "") for f in files if os.path.isabs(f)}
        paths = {*files, *folders, *baseline_cache.library_folders(), *reads.paths}
        new, self._known = paths - self._known, paths | self._known
        self._fingerprints.update((path, baseline_cache.fingerprint(path)) for path in new)
        looked_for, self._looked_for = self._looked_for, set()
        self._locations = baseline_cache.locate(looked_for) | self._locations

    def add(
        self,
        question: BaselineQuery,
        answer: list[bytes],
        environments: list[ImportEnvironment],
        failures: Iterable[str],
    ) -> None:
        records, self._records = self._records, None
        if records is None or not _may_be_kept(environments, failures):
            return
        compressed = [zlib.compress(part, 1) for part in answer]
        records.append(
            CachedAnswer(question, compressed, environments, self._fingerprints, self._locations)
        )
        with contextlib.suppress(OSError):  # the cache only saves time
            baseline_cache.write(records)
            self._records, self._fingerprints, self._locations = records, {}, {}

    def _refuse_after(self, target: str, patches: Patches) -> None:
        def ask(original: Any, *args: Any, **kwargs: Any) -> Any:
            frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
            if not any(f.f_globals.get("__name__") in _ASKING_ABOUT_THE_MACHINE for f in frames):
                self._records = None
            return original(*args, **kwargs)

        when_imported(target.partition(":")[0], lambda: patches.wrap(target, ask), patches)


def _open_descriptor(
    paths: set[str], original: Any, path: Any, flags: int, *args: Any, **kwargs: Any
) -> Any:
    if not flags & (os.O_WRONLY | os.O_RDWR):
        paths.add(os.fsdecode(path))
    return original(path, flags, *args, **kwargs)


def _may_be_kept(environments: list[ImportEnvironment], failures: Iterable[str]) -> bool:
    """Not a failed import, which may succeed next time, and nothing that may hold a secret."""
    variables = (pair for each in environments for pair in each.variables.items())
    has_a_secret = any(value and _CREDENTIAL.match(f"{name}={value}") for name, value in variables)
    has_every_variable = any("" in each.prefixes for each in environments)
    has_failed = any(map(library_modules.is_compared, {*failures} - sys.modules.keys()))
    return not (has_a_secret or has_every_variable or has_failed)
