"""The reference interpreter: it describes the parent's libraries as a clean import leaves them.

That description is the baseline. The reference runs no job, and writes its answers to the disk
cache when that is safe. The parent's side is `parent.reference_interpreter`.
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

# Matches NAME=value. A library may keep a secret that it read, and a baseline holds its text.
_CREDENTIAL = re.compile(
    r"(?is)(\w*_)?(\w*(token|key|secret|password|passwd)|pass|auth|credentials?)(_\w*)?=.{6}"
    r"|.*://[^/]*@"
)
# What a program, a server or a database would answer next time cannot be checked.
_EXTERNAL_CALLS = (
    "subprocess:Popen.__init__",
    "os:system",
    "socket:socket.connect",
    "sqlite3:connect",
    "sqlite3.dbapi2:connect",
)
# These modules make such calls only to ask about the machine, which is part of the cache's key.
_MACHINE_INFO_MODULES = ("platform", "ctypes.util", "uuid")


def serve(uplink: Uplink) -> NoReturn:
    """Import and describe modules as the parent asks, until it hangs up."""
    _discard_output()  # the parent has shown what the imports print
    random_seeds.track_seeding(Patches())
    reference = _ReferenceServer(uplink)
    while packet := uplink.next_packet():
        uplink.is_between_jobs = False
        message = packet.load()
        assert isinstance(message, protocol.ImportModules)
        _take_on_parent_state(message)
        with gc_control.youngest_generation_only():
            if isinstance(message, protocol.DescribeModules):
                reference.describe(message)
            else:
                reference.import_all(message)
        leave_working_folder()
        system.return_freed_memory()
        uplink.is_between_jobs = True
    atexit._run_exitfuncs()
    os._exit(0)


class _ReferenceServer:
    """Answers the parent's requests, on the main thread, for the life of the process."""

    def __init__(self, uplink: Uplink) -> None:
        self._uplink = uplink
        self._recorder, self._has_answered = _CacheRecorder(), False
        self._builder = BaselineBuilder()
        self._environments: list[ImportEnvironment] = []  # of the imports since its last answer

    def describe(self, message: protocol.DescribeModules) -> None:
        """Answer a query, unless it is the first and another reference has just cached it."""
        with baseline_cache.turn_to_answer(message.query) as is_our_turn:
            if is_our_turn or self._has_answered:
                self._answer(message)
            else:
                self._uplink.send(protocol.AnsweredOnDisk())

    def _answer(self, message: protocol.DescribeModules) -> None:
        failures, sent, self._has_answered = self.import_all(message), list[bytes](), True

        def send(part: protocol.BaselinePart) -> None:
            sent.append(pickle.dumps(part))
            self._uplink.send_pickled(sent[-1])

        last = self._builder.describe_new(failures, lambda part: send(protocol.BaselinePart(part)))
        environments, self._environments = self._environments, []
        files, memory = origins.files_of(message.modules), system.private_memory(os.getpid())
        self._uplink.is_between_jobs = True  # a dismissal now leaves time to write the cache
        send(protocol.LastBaselinePart(last, files, environments, memory))
        self._recorder.add(message.query, sent, environments, failures)

    def import_all(self, message: protocol.ImportModules) -> dict[str, str]:
        """Import the modules, and record what they read. Returns the errors, by module."""
        failures = {}
        if message.shell and not hasattr(builtins, "__IPYTHON__"):
            importlib.import_module("nbsafeloader.jupyter.reference_shell").start(*message.shell)
        with self._recorder.importing() as reads:
            for name in message.modules:
                if name not in sys.modules:
                    self._uplink.send(protocol.Importing(name))
                    try:
                        importlib.import_module(name)
                    except (Exception, SystemExit) as error:
                        if not _is_made_at_run_time(name, error):
                            failures[name] = describe_error(error).partition("\n")[0]
        self._uplink.send(protocol.Importing(None))
        self._environments.append(ImportEnvironment.of(reads, message.state))
        origins.refresh()
        return failures


def _discard_output() -> None:
    with open(os.devnull, "wb") as nowhere:
        for number in (1, 2):
            os.dup2(nowhere.fileno(), number)


def _take_on_parent_state(message: protocol.ImportModules) -> None:
    message.state.apply()
    sys.path[:] = message.search_path
    preloader.forget_missing_folders()
    importlib.invalidate_caches()
    this_process.settings.override(message.settings)
    origins.refresh()


def _is_made_at_run_time(module: str, error: BaseException) -> bool:
    """Whether no import can find `module`, so that a child can only make its own."""
    return isinstance(error, ModuleNotFoundError) and origins.is_in_packages(
        module, (str(error.name),)
    )


class _CacheRecorder:
    """Records what the reference's imports depend on, and writes that to disk with its answers.

    Make it before any import. It puts itself on `sys.meta_path`, only to see what is looked for.
    """

    def __init__(self) -> None:
        self._answers: list[CachedAnswer] | None = []  # None once one cannot be cached
        self._looked_for = {name.partition(".")[0] for name in sys.modules}
        self._known_paths: set[str] = set()  # that have a fingerprint in any answer
        self._fingerprints: dict[str, object] = {}  # this and `_locations`: for the next answer
        self._locations: dict[str, str | None] = {}
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        self._looked_for.add(name.partition(".")[0])

    @contextlib.contextmanager
    def importing(self) -> Iterator[ImportReads]:
        """Record what the imports in the block depend on.

        Files are fingerprinted as the block ends, since a library may be upgraded before the query
        comes.
        """
        with import_environment.record_reads() as reads, Patches() as patches:
            for target in _EXTERNAL_CALLS:
                self._stop_caching_on_call(target, patches)
            patches.wrap("os:open", functools.partial(_open_descriptor, reads.paths))
            yield reads
        files = origins.files_of(list(sys.modules)).values()
        folders = {os.path.join(os.path.dirname(f), "") for f in files if os.path.isabs(f)}
        paths = {*files, *folders, *baseline_cache.library_folders(), *reads.paths}
        new, self._known_paths = paths - self._known_paths, paths | self._known_paths
        self._fingerprints.update((path, baseline_cache.fingerprint(path)) for path in new)
        looked_for, self._looked_for = self._looked_for, set()
        self._locations = baseline_cache.locate(looked_for) | self._locations

    def add(
        self,
        query: BaselineQuery,
        parts: list[bytes],
        environments: list[ImportEnvironment],
        failures: Iterable[str],
    ) -> None:
        """Write the cache file anew with this answer. If it cannot be cached, no later one is."""
        answers, self._answers = self._answers, None
        if answers is None or not _may_be_cached(environments, failures):
            return
        compressed = [zlib.compress(part, 1) for part in parts]
        answers.append(
            CachedAnswer(query, compressed, environments, self._fingerprints, self._locations)
        )
        with contextlib.suppress(OSError):  # the cache only saves time
            baseline_cache.write(answers)
            self._answers, self._fingerprints, self._locations = answers, {}, {}

    def _stop_caching_on_call(self, target: str, patches: Patches) -> None:
        """Patch `target`, so that nothing more is cached once an import has called it."""

        def call(original: Any, *args: Any, **kwargs: Any) -> Any:
            frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
            if not any(f.f_globals.get("__name__") in _MACHINE_INFO_MODULES for f in frames):
                self._answers = None
            return original(*args, **kwargs)

        when_imported(target.partition(":")[0], lambda: patches.wrap(target, call), patches)


def _open_descriptor(
    paths: set[str], original: Any, path: Any, flags: int, *args: Any, **kwargs: Any
) -> Any:
    """Replace `os.open`, to add each file that is opened for reading to `paths`."""
    if not flags & (os.O_WRONLY | os.O_RDWR):
        paths.add(os.fsdecode(path))
    return original(path, flags, *args, **kwargs)


def _may_be_cached(environments: list[ImportEnvironment], failures: Iterable[str]) -> bool:
    """Whether no import may have read a secret, and none failed, which it might not next time."""
    variables = (pair for each in environments for pair in each.variables.items())
    has_a_secret = any(value and _CREDENTIAL.match(f"{name}={value}") for name, value in variables)
    has_every_variable = any("" in each.prefixes for each in environments)
    has_failed = any(map(library_modules.is_compared, {*failures} - sys.modules.keys()))
    return not (has_a_secret or has_every_variable or has_failed)
