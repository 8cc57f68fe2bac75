"""Settings that live in C or in a thread, where only a getter and a setter can reach them."""

from __future__ import annotations

import contextlib
import pickle
import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from nbsafeloader.base import torch_private
from nbsafeloader.base.errors import IF_IT_IS_YOURS, describe, say_once
from nbsafeloader.objects import origins, random_generators
from nbsafeloader.shipping.state import devices, torch_flags


@dataclass(frozen=True)
class Setting:
    module: str
    get: Callable[[Any], Any]
    set: Callable[[Any, Any], object]
    local: bool = False  # it means nothing on another machine


def _pair(module: str, getter: str, setter: str, local: bool = False) -> Setting:
    return Setting(
        module, lambda m: getattr(m, getter)(), lambda m, value: getattr(m, setter)(value), local
    )


def _keywords(module: str, getter: str, setter: str) -> Setting:
    return Setting(
        module, lambda m: getattr(m, getter)(), lambda m, value: getattr(m, setter)(**value)
    )


def _deterministic(torch: Any) -> tuple[bool, bool]:
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    return torch.are_deterministic_algorithms_enabled(), warn_only


def _set_deterministic(torch: Any, mode: tuple[bool, bool]) -> None:
    """The public function imports the compiler, which takes seconds."""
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
    """There is no getter, but it is the processor's mode, and so holds for Python's floats too."""
    return sys.float_info.min / 2 == 0


def _checks_sparse(torch: Any) -> bool:
    return bool(torch.sparse.check_sparse_tensor_invariants.is_enabled())


def _set_sparse_checks(torch: Any, is_on: bool) -> None:
    checks = torch.sparse.check_sparse_tensor_invariants
    checks.enable() if is_on else checks.disable()


def _bit_generator(random: Any) -> Any:
    return type(random.get_bit_generator())


def _set_bit_generator(random: Any, kind: Any) -> None:
    random.set_bit_generator(kind())


def _torch_stream(torch: Any) -> bytes | None:
    """None if nobody has seeded it."""
    is_unseeded = random_generators.torch_is_unseeded(torch)
    return None if is_unseeded else bytes(torch.get_rng_state().tolist())


def _set_torch_stream(torch: Any, state: bytes | None) -> None:
    if state is None:
        random_generators.reseed_torch(torch)
    else:
        torch.set_rng_state(torch.ByteTensor(list(state)))


def _numpy_stream(random: Any) -> Any:
    is_unseeded = random_generators.is_unseeded(random.get_bit_generator())
    return None if is_unseeded else random.get_state(legacy=False)


def _set_numpy_stream(random: Any, state: Any) -> None:
    if state is not None:
        random.set_state(state)


def _rank(dist: Any) -> tuple[int, int] | None:
    ready = dist.is_available() and dist.is_initialized()
    return (dist.get_rank(), dist.get_world_size()) if ready else None


def _set_rank(dist: Any, place: tuple[int, int] | None) -> None:
    """A group with no back end: it knows its rank and size, and any collective raises."""
    dist.GroupMember.WORLD = place and dist.ProcessGroup(*place)


SETTINGS = {
    "default dtype": Setting(
        "torch",
        lambda torch: _dtype_name(torch.get_default_dtype()),
        lambda torch, name: torch.set_default_dtype(getattr(torch, name)),
    ),
    "default device": Setting("torch", devices.default, devices.set_default),
    "deterministic algorithms": Setting("torch", _deterministic, _set_deterministic),
    "grad mode": _pair("torch", "is_grad_enabled", "set_grad_enabled"),
    "anomaly mode": _pair("torch", "is_anomaly_enabled", "set_anomaly_enabled"),
    "back ends' flags": Setting("torch", torch_flags.read, torch_flags.write),
    "sparse checks": Setting("torch", _checks_sparse, _set_sparse_checks),
    "torch threads": _pair("torch", "get_num_threads", "set_num_threads", local=True),
    "torch seed": Setting("torch", _torch_stream, _set_torch_stream),
    "GPU seeds": Setting("torch", devices.seedings, devices.seed),
    "autocast": Setting("torch", _autocast, _set_autocast),
    "flush denormal": Setting(
        "torch", _flushes_denormals, lambda torch, mode: torch.set_flush_denormal(mode)
    ),
    "sharing strategy": _pair(
        "torch.multiprocessing", "get_sharing_strategy", "set_sharing_strategy"
    ),
    "rank": Setting("torch.distributed", _rank, _set_rank, local=True),
    "numpy bit generator": Setting("numpy.random", _bit_generator, _set_bit_generator),
    "numpy seed": Setting("numpy.random", _numpy_stream, _set_numpy_stream),
    "numpy errors": _keywords("numpy", "geterr", "seterr"),
    "numpy buffer size": _pair("numpy", "getbufsize", "setbufsize"),
    "scipy errors": _keywords("scipy.special", "geterr", "seterr"),
    "numpy printing": Setting(
        "numpy",
        lambda np: {k: v for k, v in np.get_printoptions().items() if k != "formatter"},
        lambda np, options: np.set_printoptions(**options),
    ),
    "opencv threads": _pair("cv2", "getNumThreads", "setNumThreads", local=True),
    "opencv optimisations": _pair("cv2", "useOptimized", "setUseOptimized"),
    "collector": Setting(
        "gc", lambda gc: gc.isenabled(), lambda gc, on: gc.enable() if on else gc.disable()
    ),
    "collector's thresholds": Setting(
        "gc", lambda gc: gc.get_threshold(), lambda gc, limits: gc.set_threshold(*limits)
    ),
    "switch interval": _pair("sys", "getswitchinterval", "setswitchinterval"),
    "decimal context": _pair("decimal", "getcontext", "setcontext"),
    "csv field limit": _pair("csv", "field_size_limit", "field_size_limit"),
    "socket timeout": _pair("socket", "getdefaulttimeout", "setdefaulttimeout"),
    "recursion limit": _pair("sys", "getrecursionlimit", "setrecursionlimit"),
    "locale": Setting(
        "locale",
        lambda locale: locale.setlocale(locale.LC_ALL),
        lambda locale, name: locale.setlocale(locale.LC_ALL, name),
        local=True,
    ),
}
if hasattr(sys, "get_int_max_str_digits"):  # from Python 3.10.7
    SETTINGS["digit limit"] = _pair("sys", "get_int_max_str_digits", "set_int_max_str_digits")
_SEEDS = ("torch seed", "GPU seeds", "numpy seed")


def capture(
    remote: bool, for_loader: bool, inherited: dict[str, bytes] | None = None
) -> dict[str, bytes]:
    """Pickled one by one, so that reading a value imports nothing before its library."""
    skipped = (*_SEEDS, "torch threads") if for_loader else ("rank",)  # torch sets a worker's
    values = {}
    for name, setting in SETTINGS.items():
        if name in skipped or (remote and setting.local) or origins.is_excluded(setting.module):
            continue
        if setting.module in sys.modules:
            with _optional(name):
                values[name] = pickle.dumps(setting.get(sys.modules[setting.module]))
        elif inherited and name in inherited:
            values[name] = inherited[name]
    return values


def apply(name: str, value: bytes) -> None:
    setting = SETTINGS[name]
    module = sys.modules[setting.module]
    with warnings.catch_warnings(), _optional(name):
        warnings.simplefilter("ignore")
        if name in _SEEDS or pickle.dumps(setting.get(module)) != value:
            setting.set(module, pickle.loads(value))


@contextlib.contextmanager
def _optional(name: str) -> Iterator[None]:
    """Another release of a library may lack a getter or a setter."""
    try:
        yield
    except (AttributeError, TypeError, RuntimeError, pickle.PicklingError) as error:
        say_once(
            f"child processes do not get the setting '{name}' of {SETTINGS[name].module} "
            f"({describe(error)}).\n{IF_IT_IS_YOURS}"
        )
