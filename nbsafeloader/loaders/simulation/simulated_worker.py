"""A worker that runs in the notebook's process, on state of its own."""

from __future__ import annotations

import contextlib
import os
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
from nbsafeloader.loaders.simulation.worker_objects import WorkerObjects
from nbsafeloader.pickling import job_state

Result = TypeVar("Result")
Settings = dict[str, Any]
_GPUS = ("cuda", "mps", "xpu", "mtia")
_INFERENCE = "inference mode"


class SimulatedWorker:
    """It starts with the notebook's objects, generators and settings, as a forked worker does.

    From then on each side's changes are its own. Between two calls of `run` all is the notebook's,
    so an error, a `break` or an interrupt leaves nothing to undo. Any thread may call it.
    """

    _running = threading.RLock()  # swaps must be undone in the reverse order

    def __init__(
        self,
        parts: dict[str, Any],
        settings: Settings | None = None,
        spares_streams: bool = False,
        files: ArrayFiles | None = None,
        starts_workers: bool = False,
    ) -> None:
        """`settings` are from an earlier `read_settings`. Workers may share `files`, and so one
        copy of each large array, for as long as the notebook does not change those arrays.
        One that `starts_workers` leaves it to them to give unseeded generators fresh entropy."""
        with self._running:
            objects = WorkerObjects(parts, spares_streams, ArrayFiles() if files is None else files)
            if objects.unseeded and not starts_workers:
                _give_fresh_entropy(objects.unseeded, parts)
            generators = [*switched_state.global_generators().values()]
            cuda = sys.modules["torch"].cuda
            self._has_cuda = cuda.is_initialized()  # or else reading a state would start the GPU
            generators += cuda.default_generators if self._has_cuda else ()
            self._generators = list(map(switched_state.of_generator, generators))
            self._settings = switched_state.SwitchedValue(
                read_settings, _write_settings, settings or read_settings()
            )
        self.parts, self._arrays = objects.roots, objects.arrays
        weakref.finalize(self, objects.readers.close)
        # What a worker does to a per_worker value is not set-up that the notebook's would lose.
        notices = switched_state.of_entries(job_state.current().lost_set_up_notices)
        self._places = [self._settings, *self._generators, notices, *objects.places]
        self._first_states = [swap.other for swap in self._generators]
        self._states: dict[int, list[Any]] = {}  # of the global generators, by worker number
        self._is_inside = False

    def run(self, work: Callable[[], Result], number: int = 0) -> Result:
        """Call `work` on the worker's state. Each `number` has global generators of its own."""
        __tracebackhide__ = True
        with self._running:
            if self._is_inside:
                return work()
            torch, imported = sys.modules["torch"], len(sys.modules)
            handler = signal.getsignal(signal.SIGINT)
            with Patches() as patches, torch.inference_mode(self._settings.other[_INFERENCE]):
                self._spare_gpu_generators(patches)
                try:
                    self._enter(number)
                    return work()
                finally:
                    try:
                        self._leave(number, imported, handler)
                    finally:  # an interrupt may come before it has been put off
                        self._leave(number, imported, handler)

    def run_if_free(self, work: Callable[[], object]) -> None:
        """For a finalizer, which must not wait for another thread."""
        if self._running.acquire(blocking=False):
            try:
                self.run(work)
            finally:
                self._running.release()

    def send(self, batch: Any) -> Any:
        """Inside `run`: the batch as it would arrive, with no part that is still the worker's."""
        return Copier(self._arrays.detached).copy_all(batch)

    def _enter(self, number: int) -> None:
        with concurrency.defer_interrupts():
            states = self._states.get(number, self._first_states)
            for swap, state in zip(self._generators, states, strict=True):
                swap.other = state
            switched_state.switch_all(self._places)
            self._is_inside = True

    def _leave(self, number: int, imported: int, handler: Any) -> None:
        if not self._is_inside:
            return
        if handler is not None and signal.getsignal(signal.SIGINT) != handler:
            with contextlib.suppress(ValueError):  # only the main thread can have changed it
                signal.signal(signal.SIGINT, handler)  # many a worker_init_fn turns interrupts off
        with concurrency.defer_interrupts():
            self._is_inside = False
            self._keep_imports(origins.imported_since(imported))
            switched_state.switch_all(self._places)
            self._states[number] = [swap.other for swap in self._generators]

    def _keep_imports(self, names: list[str]) -> None:
        """What a module of the user's registered is the worker's, so the module must be too."""
        for name in filter(origins.is_user_module, names):
            if origins.namespace_of(sys.modules[name]).get("__spec__"):  # it can be imported again
                package, _, last = name.rpartition(".")
                home = origins.namespace_of(sys.modules.get(package))
                for place in (
                    switched_state.of_entries(sys.modules, [name]),
                    switched_state.of_entries(home, [last]),
                ):
                    place.other = {}
                    self._places.append(place)

    def _spare_gpu_generators(self, patches: Patches) -> None:
        """torch.manual_seed() seeds them too, and those of an idle GPU cannot be read."""
        for kind in _GPUS[self._has_cuda :]:
            device = getattr(sys.modules["torch"], kind, None)
            for name in ("manual_seed", "manual_seed_all"):
                if hasattr(device, name):
                    patches.set(device, name, do_nothing)


def _give_fresh_entropy(
    unseeded: list[tuple[Any, switched_state.SwitchedValue]], arguments: dict[str, Any]
) -> None:
    copied = random_seeds.engines_held_by(arguments)
    for generator, place in unseeded:
        if id(random_seeds.engine_of(generator)) not in copied:
            place.other = switched_state.get_rng_state(random_seeds.fresh_like(generator))


def begin_worker(number: int, seed: int, init: Callable[[int], object] | None) -> None:
    """What torch does as a worker starts."""
    switched_state.seed_as_worker(seed, number)
    if init is not None:
        init(number)


def read_settings() -> Settings:
    """What a worker inherits from its process and thread, and may change for itself."""
    torch = sys.modules["torch"]
    settings: Settings = dict(native_settings.capture(remote=False, for_loader=True))
    settings.pop("rank", None)  # a worker's is only a likeness of the process group
    if modes := torch_private.function_modes():
        settings["function modes"] = modes
        settings.pop("default device", None)  # it is one of them
    with contextlib.suppress(OSError):  # the folder has been deleted
        settings["folder"] = os.getcwd()
    return settings | {
        "environment": os.environ.copy(),
        "cores": system.cores(),
        "threads": torch.get_num_threads(),
        _INFERENCE: torch.is_inference_mode_enabled(),
    }


def _write_settings(new: Settings, old: Settings) -> None:
    for name, value in new.items():
        if value == old.get(name) or name == _INFERENCE:  # only its context manager can set that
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
