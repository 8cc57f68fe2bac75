"""Sends the settings that live in C or in a thread, such as torch's default dtype.

No diff can see these, so `SETTINGS` lists a getter and a setter for each, and one more line there
supports another. The parent captures them, and a child applies each once it has its module.
"""

from __future__ import annotations

import contextlib
import inspect
import operator
import pickle
import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from nbsafeloader.base import torch_private
from nbsafeloader.base.errors import LIBRARY_CHANGE_FIX, describe_error, print_notice_once
from nbsafeloader.base.objects import origins, random_seeds


@dataclass(frozen=True)
class NativeSetting:
    """How to read and write one setting. Both functions are given the imported module first."""

    module: str
    get: Callable[[Any], Any]
    set: Callable[[Any, Any], object]
    local: bool = False  # if the setting means nothing on another machine


def capture(
    remote: bool, for_loader: bool, inherited: dict[str, bytes] | None = None
) -> dict[str, bytes]:
    """Return the settings of the imported modules, and the `inherited` ones of other modules.

    Each is pickled apart, so that a child imports nothing for it before it has its library.
    """
    # torch sets a DataLoader worker's seeds and threads itself. Only a worker inherits the rank.
    skipped = (*_SEEDS, "torch threads") if for_loader else ("rank",)
    values = {}
    for name, setting in SETTINGS.items():
        if name in skipped or (remote and setting.local) or origins.is_excluded(setting.module):
            continue
        if setting.module in sys.modules:
            with _notice_on_failure(name):
                values[name] = pickle.dumps(setting.get(sys.modules[setting.module]))
        elif inherited and name in inherited:
            values[name] = inherited[name]
    return values


def apply(name: str, value: bytes) -> None:
    """Set one captured setting. Its module must have been imported."""
    setting = SETTINGS[name]
    module = sys.modules[setting.module]
    with warnings.catch_warnings(), _notice_on_failure(name):
        warnings.simplefilter("ignore")
        if name in _SEEDS or pickle.dumps(setting.get(module)) != value:
            setting.set(module, pickle.loads(value))


@contextlib.contextmanager
def _notice_on_failure(name: str) -> Iterator[None]:
    """Turn a failure into a notice, as another release may lack a getter or a setter."""
    try:
        yield
    except (AttributeError, TypeError, RuntimeError, pickle.PicklingError) as error:
        print_notice_once(
            f"child processes do not get the setting '{name}' of {SETTINGS[name].module} "
            f"({describe_error(error)}).\n{LIBRARY_CHANGE_FIX}"
        )


def _pair(module: str, getter: str, setter: str, local: bool = False) -> NativeSetting:
    """Describe a setting by the names of its getter and setter."""
    return NativeSetting(
        module, lambda m: getattr(m, getter)(), lambda m, value: getattr(m, setter)(value), local
    )


def _keywords(module: str, getter: str, setter: str) -> NativeSetting:
    """As `_pair`, for a getter that returns the setter's keyword arguments."""
    return NativeSetting(
        module, lambda m: getattr(m, getter)(), lambda m, value: getattr(m, setter)(**value)
    )


# torch's devices

_GPU_KINDS = ("cuda", "xpu")
_LARGEST_CHOSEN_SEED = 2**32  # a seed that torch made up has 53 random bits

_GpuSeed = tuple[str, str, int]  # a kind of device, its seeding function, and the seed


def _default_device(torch: Any) -> str:
    """As torch.get_default_device(), which would start the GPU and turn "cuda" into "cuda:0"."""
    modes = torch_private.device_modes()
    return str(modes[-1].device) if modes else "cpu"


def _set_default_device(torch: Any, name: str) -> None:
    torch.set_default_device(None if name == "cpu" else name)


def _gpu_seeds(torch: Any) -> list[_GpuSeed]:
    """Return the calls that give the GPUs the user's seeds, without starting a GPU."""
    found = []
    for kind in _GPU_KINDS:
        if (device := getattr(torch, kind, None)) and device.is_initialized():
            seed = device.initial_seed()
            if seed < _LARGEST_CHOSEN_SEED or seed == torch.initial_seed():
                found.append((kind, "manual_seed_all", seed))
        elif queue := torch_private.QUEUED_SEEDS.of(device):  # which a fork would inherit
            for call, _ in filter(None, queue.get_calls()):
                seed = inspect.getclosurevars(call).nonlocals.get("seed")
                if seed is not None:
                    found.append((kind, call.__qualname__.partition(".")[0], seed))
    return found


def _set_gpu_seeds(torch: Any, calls: list[_GpuSeed]) -> None:
    for kind, function, number in calls:
        getattr(getattr(torch, kind), function)(number)


# torch's flags for its back ends, which look like attributes but live in C

_BACKEND_FUNCTIONS = {
    "get_float32_matmul_precision": "set_float32_matmul_precision",
    **{
        f"backends.cuda.{kernel}_sdp_enabled": f"backends.cuda.enable_{kernel}_sdp"
        for kernel in ("flash", "mem_efficient", "math", "cudnn")
    },
}
# In the order in which to set them: an old flag also sets new ones, and a general flag the
# specific ones below it.
_BACKEND_FLAGS = """
    cudnn.benchmark cudnn.deterministic cudnn.enabled mkldnn.enabled mkldnn.deterministic
    quantized.engine cudnn.allow_tf32 cuda.matmul.allow_tf32 cuda.matmul.allow_fp16_accumulation
    cuda.matmul.allow_fp16_reduced_precision_reduction
    cuda.matmul.allow_bf16_reduced_precision_reduction
    fp32_precision cudnn.fp32_precision mkldnn.fp32_precision cuda.matmul.fp32_precision
    cudnn.conv.fp32_precision cudnn.rnn.fp32_precision mkldnn.matmul.fp32_precision
    mkldnn.conv.fp32_precision mkldnn.rnn.fp32_precision
""".split()


def _backend_flags(torch: Any) -> dict[str, Any]:
    found = {name: _backend_flag(torch, name) for name in (*_BACKEND_FUNCTIONS, *_BACKEND_FLAGS)}
    return {name: value for name, value in found.items() if value is not None}


def _set_backend_flags(torch: Any, flags: dict[str, Any]) -> None:
    for name, value in flags.items():
        if _backend_flag(torch, name) == value:
            continue
        if name in _BACKEND_FUNCTIONS:
            operator.attrgetter(_BACKEND_FUNCTIONS[name])(torch)(value)
        else:
            owner, _, last = f"backends.{name}".rpartition(".")
            setattr(operator.attrgetter(owner)(torch), last, value)


def _backend_flag(torch: Any, name: str) -> Any:
    """Return None if this release lacks the flag, or a newer flag contradicts it and it raises."""
    with contextlib.suppress(AttributeError, AssertionError, RuntimeError):
        if name in _BACKEND_FUNCTIONS:
            return operator.attrgetter(name)(torch)()
        return operator.attrgetter(name)(torch.backends)
    return None


# The other settings that need more than one call


def _deterministic(torch: Any) -> tuple[bool, bool]:
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    return torch.are_deterministic_algorithms_enabled(), warn_only


def _set_deterministic(torch: Any, mode: tuple[bool, bool]) -> None:
    """Use the private setter, since the public one takes seconds to import the compiler."""
    setter = torch_private.SET_DETERMINISTIC.find() or torch.use_deterministic_algorithms
    setter(mode[0], warn_only=mode[1])


def _autocast(torch: Any) -> list[tuple[str, bool, str]]:
    return [
        (on, torch.is_autocast_enabled(on), _dtype_name(torch.get_autocast_dtype(on)))
        for on in ("cpu", "cuda")
    ]


def _set_autocast(torch: Any, modes: list[tuple[str, bool, str]]) -> None:
    for device, is_enabled, dtype in modes:
        torch.set_autocast_enabled(device, is_enabled)
        torch.set_autocast_dtype(device, getattr(torch, dtype))


def _dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def _flushes_denormals(_torch: Any) -> bool:
    """torch has no getter, but this is the processor's mode, and so affects Python's floats."""
    return sys.float_info.min / 2 == 0


def _checks_sparse(torch: Any) -> bool:
    return bool(torch.sparse.check_sparse_tensor_invariants.is_enabled())


def _set_sparse_checks(torch: Any, is_on: bool) -> None:
    checks = torch.sparse.check_sparse_tensor_invariants
    checks.enable() if is_on else checks.disable()


def _torch_stream(torch: Any) -> bytes | None:
    """Return the state of torch's global generator, or None if nobody has seeded it."""
    is_unseeded = random_seeds.torch_is_unseeded(torch)
    return None if is_unseeded else bytes(torch.get_rng_state().tolist())


def _set_torch_stream(torch: Any, state: bytes | None) -> None:
    if state is None:
        random_seeds.reseed_torch(torch)
    else:
        torch.set_rng_state(torch.ByteTensor(list(state)))


def _numpy_stream(random: Any) -> Any:
    is_unseeded = random_seeds.is_unseeded(random.get_bit_generator())
    return None if is_unseeded else random.get_state(legacy=False)


def _set_numpy_stream(random: Any, state: Any) -> None:
    if state is not None:
        random.set_state(state)


def _rank(dist: Any) -> tuple[int, int] | None:
    ready = dist.is_available() and dist.is_initialized()
    return (dist.get_rank(), dist.get_world_size()) if ready else None


def _set_rank(dist: Any, rank_and_size: tuple[int, int] | None) -> None:
    """Install a process group with no back end. It knows its rank, and any collective raises."""
    dist.GroupMember.WORLD = rank_and_size and dist.ProcessGroup(*rank_and_size)


SETTINGS = {
    "default dtype": NativeSetting(
        "torch",
        lambda torch: _dtype_name(torch.get_default_dtype()),
        lambda torch, name: torch.set_default_dtype(getattr(torch, name)),
    ),
    "default device": NativeSetting("torch", _default_device, _set_default_device),
    "deterministic algorithms": NativeSetting("torch", _deterministic, _set_deterministic),
    "grad mode": _pair("torch", "is_grad_enabled", "set_grad_enabled"),
    "anomaly mode": _pair("torch", "is_anomaly_enabled", "set_anomaly_enabled"),
    "back ends' flags": NativeSetting("torch", _backend_flags, _set_backend_flags),
    "sparse checks": NativeSetting("torch", _checks_sparse, _set_sparse_checks),
    "torch threads": _pair("torch", "get_num_threads", "set_num_threads", local=True),
    "torch seed": NativeSetting("torch", _torch_stream, _set_torch_stream),
    "GPU seeds": NativeSetting("torch", _gpu_seeds, _set_gpu_seeds),
    "autocast": NativeSetting("torch", _autocast, _set_autocast),
    "flush denormal": NativeSetting(
        "torch", _flushes_denormals, lambda torch, mode: torch.set_flush_denormal(mode)
    ),
    "sharing strategy": _pair(
        "torch.multiprocessing", "get_sharing_strategy", "set_sharing_strategy"
    ),
    "rank": NativeSetting("torch.distributed", _rank, _set_rank, local=True),
    "numpy bit generator": NativeSetting(
        "numpy.random",
        lambda random: type(random.get_bit_generator()),
        lambda random, kind: random.set_bit_generator(kind()),
    ),
    "numpy seed": NativeSetting("numpy.random", _numpy_stream, _set_numpy_stream),
    "numpy errors": _keywords("numpy", "geterr", "seterr"),
    "numpy buffer size": _pair("numpy", "getbufsize", "setbufsize"),
    "scipy errors": _keywords("scipy.special", "geterr", "seterr"),
    "numpy printing": NativeSetting(
        "numpy",
        lambda np: {k: v for k, v in np.get_printoptions().items() if k != "formatter"},
        lambda np, options: np.set_printoptions(**options),
    ),
    "opencv threads": _pair("cv2", "getNumThreads", "setNumThreads", local=True),
    "opencv optimisations": _pair("cv2", "useOptimized", "setUseOptimized"),
    "collector": NativeSetting(
        "gc", lambda gc: gc.isenabled(), lambda gc, on: gc.enable() if on else gc.disable()
    ),
    "collector's thresholds": NativeSetting(
        "gc", lambda gc: gc.get_threshold(), lambda gc, limits: gc.set_threshold(*limits)
    ),
    "switch interval": _pair("sys", "getswitchinterval", "setswitchinterval"),
    "decimal context": _pair("decimal", "getcontext", "setcontext"),
    "csv field limit": _pair("csv", "field_size_limit", "field_size_limit"),
    "socket timeout": _pair("socket", "getdefaulttimeout", "setdefaulttimeout"),
    "recursion limit": _pair("sys", "getrecursionlimit", "setrecursionlimit"),
    "locale": NativeSetting(
        "locale",
        lambda locale: locale.setlocale(locale.LC_ALL),
        lambda locale, name: locale.setlocale(locale.LC_ALL, name),
        local=True,
    ),
}
if hasattr(sys, "get_int_max_str_digits"):  # from Python 3.10.7
    SETTINGS["digit limit"] = _pair("sys", "get_int_max_str_digits", "set_int_max_str_digits")
_SEEDS = ("torch seed", "GPU seeds", "numpy seed")
