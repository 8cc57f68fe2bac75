"""A DataLoader worker that runs in the notebook's process, on state of its own."""

from __future__ import annotations

import contextlib
import os
import random
import signal
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from nbsafeloader.base import concurrency, torch_private
from nbsafeloader.base.objects import origins, random_seeds
from nbsafeloader.base.patches import Patches, do_nothing
from nbsafeloader.base.system import system
from nbsafeloader.libraries import native_settings
from nbsafeloader.loaders.simulation import switched_state
from nbsafeloader.loaders.simulation.array_copies import ArrayFiles
from nbsafeloader.loaders.simulation.copier import Copier
from nbsafeloader.loaders.simulation.switched_state import SwitchedValue
from nbsafeloader.loaders.simulation.worker_objects import WorkerObjects
from nbsafeloader.pickling import job_state

Result = TypeVar("Result")
ProcessSettings = dict[str, Any]
_INFERENCE_MODE = "inference mode"


class SimulatedWorker:
    """Starts with the notebook's objects, random generators and settings, as a forked worker does.

    From then on, each side's changes are its own. `run` switches to the worker's state and back,
    so an error, a `break` or an interrupt between batches leaves nothing to undo. Any thread may
    call it, and only one runs at a time.
    """

    _lock = threading.RLock()  # one for all instances, as switches must be undone in reverse order

    def __init__(
        self,
        roots: dict[str, Any],
        settings: ProcessSettings | None = None,
        *,
        protects_streams: bool = False,
        array_files: ArrayFiles | None = None,
        starts_workers: bool = False,
    ) -> None:
        """Make the worker's version of `roots`, such as the dataset. That becomes `self.roots`.

        settings: from an earlier `read_process_settings()`. The default is the current ones.
        protects_streams: a stream that cannot be opened again becomes a placeholder, so that the
            worker cannot use up its items. Otherwise the worker reads the notebook's.
        array_files: lets several workers share one copy of each very large array, for as long as
            the notebook does not change those arrays.
        starts_workers: it simulates the parent of real workers, and so leaves it to them to give
            unseeded generators fresh entropy.
        """
        with self._lock:
            files = ArrayFiles() if array_files is None else array_files
            objects = WorkerObjects(roots, protects_streams, files)
            if objects.unseeded_generators and not starts_workers:
                _give_fresh_entropy(objects.unseeded_generators, roots)
            generators = [*switched_state.global_generators().values()]
            cuda = sys.modules["torch"].cuda
            self._has_cuda = cuda.is_initialized()  # reading a generator's state would start CUDA
            generators += cuda.default_generators if self._has_cuda else ()
            self._generators = list(map(switched_state.of_generator, generators))
            self._settings = SwitchedValue(
                read_process_settings, _write_process_settings, settings or read_process_settings()
            )
        self.roots, self._arrays = objects.roots, objects.arrays
        weakref.finalize(self, objects.opened_readers.close)
        # What the worker does to a per_worker value must not cause the notice that real workers
        # will miss the notebook's set-up.
        notices = switched_state.of_entries(job_state.current().lost_set_up_notices)
        self._switched = [self._settings, *self._generators, notices, *objects.switched]
        self._initial_rng_states = [each.inactive for each in self._generators]
        self._rng_states: dict[int, list[Any]] = {}  # of the global generators, by worker id
        self._is_running = False

    def run(self, work: Callable[[], Result], worker_id: int = 0) -> Result:
        """Call `work` on the worker's state. Each `worker_id` has global generators of its own."""
        __tracebackhide__ = True
        with self._lock:
            if self._is_running:
                return work()
            torch, module_count = sys.modules["torch"], len(sys.modules)
            sigint_handler = signal.getsignal(signal.SIGINT)
            is_inference = self._settings.inactive[_INFERENCE_MODE]
            with Patches() as patches, torch.inference_mode(is_inference):
                self._disable_gpu_seeding(patches)
                try:
                    self._switch_in(worker_id)
                    return work()
                finally:
                    try:
                        self._switch_out(worker_id, module_count, sigint_handler)
                    finally:  # an interrupt may end the first call before it defers interrupts
                        self._switch_out(worker_id, module_count, sigint_handler)

    def run_unless_busy(self, work: Callable[[], object]) -> None:
        """As `run`, but do nothing if another thread is running. A finalizer must not wait."""
        concurrency.run_if_unlocked(self._lock, lambda: self.run(work))

    def copy_out(self, batch: Any) -> Any:
        """Copy a batch so that it shares nothing with the worker's state. Call it inside `run`."""
        return Copier(self._arrays.copy_if_in_worker_memory).copy_all(batch)

    def _switch_in(self, worker_id: int) -> None:
        with concurrency.defer_interrupts():
            states = self._rng_states.get(worker_id, self._initial_rng_states)
            for generator, state in zip(self._generators, states, strict=True):
                generator.inactive = state
            switched_state.switch_all(self._switched)
            self._is_running = True

    def _switch_out(self, worker_id: int, module_count: int, sigint_handler: Any) -> None:
        if not self._is_running:
            return
        # Many a worker_init_fn turns interrupts off.
        if sigint_handler is not None and signal.getsignal(signal.SIGINT) != sigint_handler:
            with contextlib.suppress(ValueError):  # only the main thread can have changed it
                signal.signal(signal.SIGINT, sigint_handler)
        with concurrency.defer_interrupts():
            self._is_running = False
            self._hide_imports_from_notebook(origins.imported_since(module_count))
            switched_state.switch_all(self._switched)
            self._rng_states[worker_id] = [each.inactive for each in self._generators]

    def _hide_imports_from_notebook(self, module_names: list[str]) -> None:
        """Make the user's modules that the worker has imported exist only for the worker.

        What such an import registered is the worker's, so the notebook must import it afresh.
        """
        for name in filter(origins.is_user_module, module_names):
            if origins.namespace_of(sys.modules[name]).get("__spec__"):  # it can be imported again
                package, _, last = name.rpartition(".")
                package_globals = origins.namespace_of(sys.modules.get(package))
                for namespace, key in ((sys.modules, name), (package_globals, last)):
                    entry = switched_state.of_entries(namespace, [key])
                    entry.inactive = {}
                    self._switched.append(entry)

    def _disable_gpu_seeding(self, patches: Patches) -> None:
        """Keep `torch.manual_seed` away from the GPU generators that are not switched.

        The state of a GPU that has not been started cannot be read, and so could not be restored.
        """
        for kind in ("mps", "xpu", "mtia") if self._has_cuda else ("cuda", "mps", "xpu", "mtia"):
            backend = getattr(sys.modules["torch"], kind, None)
            for name in ("manual_seed", "manual_seed_all"):
                if hasattr(backend, name):
                    patches.set(backend, name, do_nothing)


def seed_and_init_worker(worker_id: int, seed: int, init: Callable[[int], object] | None) -> None:
    """Seed the global generators and call `init`, as torch does when a worker starts.

    `seed` is that worker's `get_worker_info().seed`.
    """
    random.seed(seed)
    sys.modules["torch"].manual_seed(seed)
    if numpy := sys.modules.get("numpy"):
        derive = torch_private.NUMPY_SEED.find()
        numpy.random.seed(derive(seed - worker_id, worker_id) if derive else seed % 2**32)
    if init is not None:
        init(worker_id)


def read_process_settings() -> ProcessSettings:
    """Return what a worker inherits from this process and thread, and may change for itself."""
    torch = sys.modules["torch"]
    settings: ProcessSettings = dict(native_settings.capture(remote=False, for_loader=True))
    settings.pop("rank", None)  # applying it would put an imitation in the process group's place
    if modes := torch_private.function_modes():
        settings["function modes"] = modes
        settings.pop("default device", None)  # the default device is one of those modes
    with contextlib.suppress(OSError):  # the folder has been deleted
        settings["folder"] = os.getcwd()
    return settings | {
        "environment": os.environ.copy(),
        "cores": system.cores(),
        "threads": torch.get_num_threads(),
        _INFERENCE_MODE: torch.is_inference_mode_enabled(),
    }


def _write_process_settings(new: ProcessSettings, old: ProcessSettings) -> None:
    for name, value in new.items():
        # Only its context manager can set inference mode, so `SimulatedWorker.run` does that.
        if value == old.get(name) or name == _INFERENCE_MODE:
            continue
        if name == "environment":
            for variable in old[name].keys() - value.keys():
                os.environ.pop(variable, None)
            os.environ.update(value.items() - old[name].items())
        elif name == "folder":
            with contextlib.suppress(OSError):
                os.chdir(value)
        elif name == "function modes":
            torch_private.set_function_modes(*value)
        elif name == "cores":
            system.set_cores(value)
        elif name == "threads":
            sys.modules["torch"].set_num_threads(value)
        else:
            native_settings.apply(name, value)


def _give_fresh_entropy(unseeded: list[tuple[Any, SwitchedValue]], roots: dict[str, Any]) -> None:
    """Reseed the worker's unseeded generators, as a real worker's are.

    The exception is a generator that the dataset holds, which fork and stock spawn both copy.
    """
    held = random_seeds.engines_held_by(roots)
    for generator, state in unseeded:
        if id(random_seeds.engine_of(generator)) not in held:
            state.inactive = switched_state.get_rng_state(random_seeds.fresh_like(generator))
