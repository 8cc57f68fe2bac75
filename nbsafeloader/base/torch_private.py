"""Every private name of torch that we use, with what is lost in a release that lacks it.

No other file names torch's internals. A lookup never raises or prints: it returns None, and the
caller does without that feature. `report_missing` tells the user once.
"""

from __future__ import annotations

import functools
import importlib
import inspect
import multiprocessing
import pkgutil
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from nbsafeloader.base.errors import print_notice_once
from nbsafeloader.base.patches import Patches


@dataclass(frozen=True)
class PrivateName:
    """A function, class or table of torch's, found at `path` inside `module`."""

    module: str
    path: str
    loss: str  # what users lose without it, in the words of the notice

    @property
    def target(self) -> str:
        return f"{self.module}:{self.path}"

    def find(self) -> Any:
        """Return the object, importing its module if needed, or None if this release lacks it."""
        return _resolve(self.module, self.path)

    def wrap(self, patches: Patches, around: Callable[..., Any]) -> None:
        """Apply `Patches.wrap` to the function, if this release has it."""
        if self.find():
            patches.wrap(self.target, around)

    def is_type_of(self, value: Any) -> bool:
        return type(value) is self.find()


@dataclass(frozen=True)
class PrivateAttribute(PrivateName):
    """An attribute that `module` sets at run time, so only the source shows that it exists."""

    def find(self) -> Any:
        """Return True if the module's source mentions the attribute, or else None."""
        return _is_in_source(self.module, self.path) or None

    def of(self, owner: Any) -> Any:
        """Return the attribute of `owner`, or None if it is missing."""
        return getattr(owner, self.path, None) if self.find() else None

    def put(self, owner: Any, value: Any) -> None:
        setattr(owner, self.path, value)

    def clear(self, owner: Any) -> None:
        if hasattr(owner, self.path):  # not find(): reading the source would slow each fork
            setattr(owner, self.path, None)


_LOADER, _UTILS = "torch.utils.data.dataloader", "torch.utils.data._utils"
_PIPES = "torch.utils.data.datapipes.datapipe"
_UNTIMED = "the panel does not time loaders"
_STOCK_COLLATE = "large batches are copied once more"
_OWN_PICKLING = "DataPipes use their own pickling"
_PARAMETRIZE, _NO_PARAMETRIZED = "torch.nn.utils.parametrize", "parametrized modules cannot be sent"
_SPARSE_PILES_UP = "sparse batches are not freed"
_NO_FALLBACK = "loaders do not fall back to num_workers=0"
_UNSEEN_MODES = "there is no notice when workers lack an active TorchDispatchMode"
_LEAKING_MODES = "the notebook's TorchFunctionModes also apply to a dataset that has fallen back"
_DEVICE_MODE = "torch.utils._device"

# The DataLoader and its iterators.
ITERATOR_INIT = PrivateName(_LOADER, "_BaseDataLoaderIter.__init__", _UNTIMED)
ITERATOR_RESET = PrivateName(_LOADER, "_BaseDataLoaderIter._reset", _UNTIMED)
ITERATOR_NEXT = PrivateName(_LOADER, "_BaseDataLoaderIter.__next__", _UNTIMED)
RESULT_QUEUE = PrivateAttribute(_LOADER, "_worker_result_queue", _UNTIMED)
PERSISTENT_ITERATOR = PrivateAttribute(
    _LOADER, "_iterator", "stopped persistent workers are not replaced"
)
WORKERS_ITERATOR = PrivateName(_LOADER, "_MultiProcessingDataLoaderIter", _NO_FALLBACK)
INLINE_ITERATOR = PrivateName(_LOADER, "_SingleProcessDataLoaderIter", _NO_FALLBACK)
SAMPLER_ITERATOR = PrivateAttribute(_LOADER, "_sampler_iter", _NO_FALLBACK)
OPEN_TASKS = PrivateAttribute(_LOADER, "_task_info", _NO_FALLBACK)
YIELDED = PrivateAttribute(_LOADER, "_num_yielded", _NO_FALLBACK)
WORKER_COUNT = PrivateAttribute(_LOADER, "_num_workers", _NO_FALLBACK)
TIMEOUT = PrivateAttribute(_LOADER, "_timeout", _NO_FALLBACK)
DATASET = PrivateAttribute(_LOADER, "_dataset", _NO_FALLBACK)
COLLATE_FN = PrivateAttribute(_LOADER, "_collate_fn", _NO_FALLBACK)
FETCHER = PrivateAttribute(_LOADER, "_dataset_fetcher", _NO_FALLBACK)
BASE_SEED = PrivateAttribute(_LOADER, "_base_seed", _NO_FALLBACK)
PIPE_SEED = PrivateAttribute(_LOADER, "_shared_seed", _NO_FALLBACK)
PINNED_QUEUE = PrivateAttribute(_LOADER, "_data_queue", "with pin_memory, errors come late")
SET_WORKER_PIDS = PrivateName(
    f"{_UTILS}.signal_handling", "_set_worker_pids", "a worker's death is not explained"
)
REMOVE_WORKER_PIDS = PrivateName(
    f"{_UTILS}.signal_handling", "_remove_worker_pids", "the start after an interrupt may fail"
)

# A worker's side.
WORKER_LOOP = PrivateName(
    f"{_UTILS}.worker", "_worker_loop", "workers are slow to start in every epoch"
)
WORKER_INFO = PrivateAttribute(
    f"{_UTILS}.worker", "_worker_info", "idle workers hold their last dataset"
)
WORKER_INFO_TYPE = PrivateName(
    f"{_UTILS}.worker", "WorkerInfo", "compare and replay cannot imitate a worker"
)
NUMPY_SEED = PrivateName(
    f"{_UTILS}.worker", "_generate_state", "the fallback seeds NumPy unlike a worker"
)
END_OF_DATA = PrivateName(
    f"{_UTILS}.worker", "_IterableDatasetStopIteration", "batch counts may be high"
)
ERROR_IN_WORKER = PrivateName(
    "torch._utils", "ExceptionWrapper", "the panel does not show exceptions"
)
FETCH = PrivateName(
    f"{_UTILS}.fetch", "_MapDatasetFetcher.fetch", "errors do not name their sample"
)
COLLATE_TABLE = PrivateName(f"{_UTILS}.collate", "default_collate_fn_map", _STOCK_COLLATE)
COLLATE_TENSORS = PrivateName(f"{_UTILS}.collate", "collate_tensor_fn", _STOCK_COLLATE)

# Ranks.
RANK_ENTRY = PrivateName("torch.multiprocessing.spawn", "_wrap", "ranks are not in the panel")

# Shared memory.
NEW_SHARED = PrivateName(
    "torch", "UntypedStorage._new_shared", "large batches may go through a pipe"
)
SHARED_OVER_FILE = PrivateName(
    "torch", "UntypedStorage._new_shared_fd_cpu", "each large batch takes new memory"
)
SHARED_DECREF = PrivateName(
    "torch", "UntypedStorage._shared_decref", "unread batches may stay in memory"
)

# torch's own state, and objects that need a reducer.
QUEUED_SEEDS = PrivateAttribute(
    "torch.cuda", "_lazy_seed_tracker", "ranks do not get the seed for GPUs"
)
RUN_BACKWARD = PrivateName(
    "torch.autograd",
    "_engine_run_backward",
    "autograd.grad in a child may silently miss gradients of the notebook's tensors",
)
SPARSE_INDICES = PrivateName("torch", "Tensor._indices", _SPARSE_PILES_UP)
SPARSE_VALUES = PrivateName("torch", "Tensor._values", _SPARSE_PILES_UP)
SET_DETERMINISTIC = PrivateName(
    "torch._C", "_set_deterministic_algorithms", "deterministic workers start slowly"
)
PIPE_WRAPPER = PrivateName(_PIPES, "_DataPipeSerializationWrapper", _OWN_PICKLING)
WRAPPED_PIPE = PrivateAttribute(_PIPES, "_datapipe", _OWN_PICKLING)
PARAMETRIZE_CLASS = PrivateName(_PARAMETRIZE, "_inject_new_class", _NO_PARAMETRIZED)
PARAMETRIZE_TENSOR = PrivateName(_PARAMETRIZE, "_inject_property", _NO_PARAMETRIZED)
SCRIPT_SOURCE = PrivateAttribute(
    "torch.jit._script",
    "_torchdynamo_inline",
    "TorchScript in a child cannot call the notebook's scripted functions",
)

# Function and dispatch modes, which include the default device.
FUNCTION_MODES = PrivateName(
    "torch.overrides",
    "_get_current_function_mode_stack",
    "children do not get the default device",
)
DISPATCH_MODES = PrivateName(
    "torch.utils._python_dispatch", "_get_current_dispatch_mode_stack", _UNSEEN_MODES
)
POP_MODE = PrivateName("torch.overrides", "_pop_mode", _LEAKING_MODES)
PUSH_MODE = PrivateName("torch.overrides", "_push_mode", _LEAKING_MODES)
DEFAULT_DEVICE = PrivateName("torch", "_GLOBAL_DEVICE_CONTEXT", _LEAKING_MODES)

ALL = tuple(value for value in list(globals().values()) if isinstance(value, PrivateName))
FOR_FALLBACK = tuple(name for name in ALL if name.loss in (_NO_FALLBACK, _UNTIMED))

# torch's compilers, and its records about this process or its dispatcher. Their state is never
# compared or sent. We only match these names, and never look the modules up.
INTERNAL_MODULES = tuple(
    f"torch.{name}"
    for name in """
    _dynamo _inductor _jit_internal _functorch _export _subclasses _higher_order_ops _decomp _refs
    _prims _numpy _meta_registrations _library _ops _classes utils.data._utils.worker
    """.split()
)

_WORKER_PARAMETERS = frozenset(
    "dataset collate_fn init_fn index_queue data_queue done_event worker_id num_workers".split()
)


def report_missing() -> None:
    """Print one notice about the names that this release of torch lacks.

    Only the top process prints it, since each child would find the same.
    """
    if "torch" in sys.modules and multiprocessing.parent_process() is None:
        missing = [name for name in ALL if not name.find()]
        if missing:
            names = ", ".join(name.path for name in missing)
            losses = ", and ".join(dict.fromkeys(name.loss for name in missing))
            print_notice_once(
                f"this release of torch lacks {names}, so {losses}. Upgrade nbsafeloader, or use "
                "an earlier torch."
            )


def active_modes() -> list[str]:
    """Return the class names of this thread's function and dispatch modes, except device modes."""
    stacks = (name.find() for name in (FUNCTION_MODES, DISPATCH_MODES) if "torch" in sys.modules)
    kinds = (type(mode) for stack in stacks if stack for mode in stack())
    return [kind.__name__ for kind in kinds if kind.__module__ != _DEVICE_MODE]


def compiler_exit_handler() -> Any:
    """Return torch.compile's exit handler, if loaded. It imports a library only to log a table."""
    return getattr(sys.modules.get("torch._dynamo.utils"), "dump_compile_times", None)


def wrap_gpu_count(patches: Patches, around: Callable[..., Any]) -> None:
    """Wrap the count of GPUs, torch's first call into CUDA's driver. A CPU build has none."""
    if _resolve("torch._C", "_cuda_getDeviceCount"):
        patches.wrap("torch._C:_cuda_getDeviceCount", around)


def device_modes() -> list[Any]:
    """Return the modes of `set_default_device()` and `with torch.device(...)`, innermost last."""
    stack = FUNCTION_MODES.find()
    return [mode for mode in (stack() if stack else ()) if type(mode).__module__ == _DEVICE_MODE]


def function_modes() -> tuple[Any, ...] | None:
    """Save this thread's function modes and default device, as arguments for `set_function_modes`.

    Return None if this release of torch gives no way to set them.
    """
    if not all(name.find() for name in (FUNCTION_MODES, POP_MODE, PUSH_MODE, DEFAULT_DEVICE)):
        return None
    device = getattr(sys.modules.get(_DEVICE_MODE), "CURRENT_DEVICE", None)
    return FUNCTION_MODES.find()(), dict(vars(DEFAULT_DEVICE.find())), device


def set_function_modes(modes: list[Any], default: dict[str, Any], device: Any) -> None:
    """Replace this thread's function modes and default device by what `function_modes` saved."""
    for _ in FUNCTION_MODES.find()():
        POP_MODE.find()()
    for mode in modes:
        PUSH_MODE.find()(mode)
    vars(DEFAULT_DEVICE.find()).clear()
    vars(DEFAULT_DEVICE.find()).update(default)
    if module := sys.modules.get(_DEVICE_MODE):
        vars(module)["CURRENT_DEVICE"] = device


def resolve_names_now() -> None:
    """Look up the names in loaded modules now, so that no start or forked worker has to."""
    for name in ALL:
        if name.module in sys.modules:
            name.find()
    if loop := WORKER_LOOP.find():
        _parameters(loop)


def worker_arguments(process: Any) -> dict[str, Any] | None:
    """Return the arguments of a DataLoader worker by name, or None if `process` is not one.

    A worker is a process whose target is torch's worker loop, or torchdata's copy of it.
    """
    loop = getattr(process, "_target", None)
    if not (_is_from_torch(loop) and (known := WORKER_LOOP.find())):
        return None
    if getattr(loop, "__name__", None) != known.__name__:
        return None
    arguments = dict(zip(_parameters(loop), process._args, strict=False), **process._kwargs)
    if holder := arguments.pop("dataset_holder", None):  # from torch 2.14
        arguments["dataset"] = holder[0]
    if not arguments.keys() >= _WORKER_PARAMETERS:
        print_notice_once(
            f"this release of torch starts its workers differently, so {WORKER_LOOP.loss}. "
            "Upgrade nbsafeloader, or use an earlier torch."
        )
        return None
    return arguments


def run_worker_loop(loop: Callable[..., None], dataset: Any, **arguments: Any) -> None:
    """Call torch's worker loop, passing `dataset` in the form that this release expects."""
    if "dataset_holder" in _parameters(loop):
        loop(dataset_holder=[dataset], **arguments)
    else:
        loop(dataset=dataset, **arguments)


def begin_epoch(iterator: Any, loader: Any) -> None:
    """Make a DataLoader's iterator start its sampler again, as persistent workers do each epoch."""
    getattr(iterator, ITERATOR_RESET.path.rpartition(".")[2])(loader)


def simulate_worker_info(patches: Patches, **info: Any) -> None:
    """Make `get_worker_info()` return `info` in this process, until `patches` is closed.

    torch's collate would then put batches into shared memory, which may be short, so prevent that.
    """
    if kind := WORKER_INFO_TYPE.find():
        patches.set(sys.modules[WORKER_INFO.module], WORKER_INFO.path, kind(**info))
    if NEW_SHARED.find():
        storage = sys.modules["torch"].UntypedStorage
        patches.set(storage, NEW_SHARED.path.rpartition(".")[2], staticmethod(storage))


def rank_arguments(process: Any) -> tuple[Any, ...] | None:
    """Return (function, rank, arguments) if torch's `mp.spawn` made `process`, or None."""
    entry = getattr(process, "_target", None)
    return process._args[:3] if _is_from_torch(entry) and entry is RANK_ENTRY.find() else None


def is_native_class(kind: type) -> bool:
    """Return whether instances of `kind` are laid out by torch's C code."""
    return any(f"{base.__module__}.".startswith("torch._C.") for base in kind.__mro__)


def _is_from_torch(function: Any) -> bool:
    return str(getattr(function, "__module__", "")).startswith("torch")


@functools.cache
def _resolve(module: str, path: str) -> Any:
    try:
        return pkgutil.resolve_name(f"{module}:{path}")
    except (ImportError, AttributeError):
        return None


@functools.cache
def _is_in_source(module: str, word: str) -> bool:
    try:
        loader: Any = importlib.import_module(module).__loader__
    except ImportError:
        return False
    source = loader.get_source(module) or word  # a frozen program has no source
    return bool(re.search(rf"\b{word}\b", source))


@functools.cache
def _parameters(loop: Any) -> list[str]:
    return list(inspect.signature(loop).parameters)
