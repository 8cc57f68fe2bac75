"""Libraries that a worker imports and the notebook has not. A fork would import them in each job.

Python cannot unload a library. So an interpreter that holds one is reused only if nothing shows
that a second import would differ, or that a job which skips it could tell.
"""

from __future__ import annotations

import os
import pickle
import random
import sys
from typing import Any

from nbsafeloader.base.objects import origins
from nbsafeloader.base.patches import Patches, when_imported
from nbsafeloader.base.this_process import this_process
from nbsafeloader.libraries import patch_applier
from nbsafeloader.libraries.library_modules import file_stamp
from nbsafeloader.libraries.logging_state import LoggerRestorer
from nbsafeloader.libraries.process_state import first_changed_variable, without_library_variables
from nbsafeloader.libraries.restorer import LibraryRestorer
from nbsafeloader.pickling import source_text
from nbsafeloader.processes import import_environment
from nbsafeloader.processes.import_environment import READ_AT_START
from nbsafeloader.processes.protocol import Job

_CLOCK_AND_ENTROPY = ("time:time", "time:time_ns", "os:urandom", "random:_urandom")
_HARMLESS = ("numpy.f2py", "multiprocess", "torch")  # a date to print, a key, a cache's folder
_PASSING_ON = ("nbsafeloader", "random", "secrets", "uuid")


class WorkerImports:
    """It lasts as long as the interpreter."""

    loggers: LoggerRestorer  # the running job's

    def __init__(self, libraries: LibraryRestorer) -> None:
        self.files: dict[str, Any] = {}  # with their stamps, for the parent to watch
        self.packages: set[str] = set()
        self.why_retired: str | None = None
        self._libraries = libraries
        self._readers: dict[str, str] = {}  # by variable: a module whose import read it
        self._is_inside = False
        self._new_package: str | None = None

    def follow(self, job: Job, patches: Patches) -> None:
        self._in_notebook, self._environment = job.modules, job.state.environment
        imports = patch_applier.pending_patches().imports
        self._libraries.start_job(imports)
        imports.after.append(self._check_effects)
        patches.wrap("importlib._bootstrap:_load_unlocked", self._run_module)
        # Pillow imports its 50 plugins one by one, and each would cost two looks at all libraries.
        pillow = "PIL.Image"
        when_imported(pillow, lambda: patches.wrap(f"{pillow}:init", imports.call_as_one), patches)

    def check_source(self) -> None:
        """While the job's code is here. Another epoch may set a variable before it imports."""
        text = "".join(source_text.user_texts()).replace("'", '"') if self._readers else ""
        for variable, module in self._readers.items():
            if f'"{variable}"' in text:
                self._retire(module, f"reads the variable {variable}")

    def check_variables(self) -> None:
        """The next job begins without them. Native libraries have read theirs for good."""
        for variable, (module, _, _) in list(this_process.set_by_libraries.items()):
            is_harmless = variable.startswith(READ_AT_START) or origins.is_in_packages(
                module, _HARMLESS
            )
            if module and not is_harmless:
                self._retire(module, f"sets the variable {variable}")

    def check_generators(self) -> None:
        """Once the libraries have been restored. A new import might choose another seed."""
        for module in self._libraries.modules_with_used_generators:
            self._retire(module, "has a generator of random numbers")

    def _run_module(self, original: Any, spec: Any) -> Any:
        __tracebackhide__ = True
        name, package = spec.name, spec.name.partition(".")[0]
        is_pythons = package in (*sys.stdlib_module_names, "nbsafeloader")
        if self._is_inside or is_pythons or name in self._in_notebook or origins.is_user_spec(spec):
            return original(spec)
        if variable := first_changed_variable(
            without_library_variables(os.environ), self._environment
        ):
            self._retire(package, f"may read {variable}, which a worker has set")
        streams, count, self._is_inside = _global_streams(), len(sys.modules), True
        try:
            with (
                import_environment.record_reads() as reads,
                self.loggers.keeping_new_loggers(),
                Patches() as patches,
            ):
                for target in _CLOCK_AND_ENTROPY:
                    patches.wrap(target, self._note_clock_or_entropy)
                module = original(spec)
        finally:
            self._is_inside = False
        if not streams.items() <= _global_streams().items():
            self._retire(name, "draws random numbers, or sets a seed")
        self._readers.update(dict.fromkeys(reads.variables, name))
        self.files.update(reads.files)
        for other, file in origins.files_of(origins.imported_since(count)).items():
            package = other.partition(".")[0]
            if package not in self._in_notebook and package not in sys.stdlib_module_names:
                self.packages.add(package)
                self._new_package, self.files[file] = package, file_stamp(file)
        return module

    def _note_clock_or_entropy(self, original: Any, *args: Any) -> Any:
        """Python's own uses, such as the time of a log record, decide no library's values."""
        caller = origins.calling_module(sys._getframe(), _PASSING_ON)
        importing = origins.library_being_imported(sys._getframe())
        is_pythons = caller.partition(".")[0] in sys.stdlib_module_names
        if importing and not (is_pythons or origins.is_in_packages(importing, _HARMLESS)):
            self._retire(importing, "reads the clock, or makes up a random value")
        return original(*args)

    def _check_effects(self) -> None:
        package, self._new_package = self._new_package, None
        if package and (altered := self._libraries.altered_by_import):
            self._retire(package, f"changes {min(altered)}")

    def _retire(self, module: str, finding: str) -> None:
        if module not in self._in_notebook:
            self.why_retired = (
                f"only workers import {module}, which {finding}. Import it in the notebook"
            )


def _global_streams() -> dict[str, object]:
    found: dict[str, object] = {"random": random.getstate()}
    if numpys := origins.namespace_of(sys.modules.get("numpy.random")).get("get_state"):
        found["numpy"] = pickle.dumps(numpys(legacy=False))
    if torchs := origins.namespace_of(sys.modules.get("torch")).get("default_generator"):
        found["torch"] = torchs.get_state().tolist()
    return found
