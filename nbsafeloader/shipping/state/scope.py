"""Which modules are compared with a clean interpreter's. These lists are what must never travel."""

from __future__ import annotations

import functools
import sys
from types import ModuleType
from typing import Any

from nbsafeloader.base import torch_private
from nbsafeloader.objects import origins

# They compile the user's code, or keep books on this one process.
_UNSEEN = torch_private.MACHINERY + tuple(
    """
    nbsafeloader cloudpickle dill wrapt psutil traitlets zmq tornado unittest
    multiprocessing multiprocess concurrent asyncio _asyncio threading sys gc weakref _weakrefset
    linecache typing site importlib _frozen_importlib _frozen_importlib_external zipimport
    triton.language triton.compiler triton._C cuda.bindings torchgen
    numba llvmlite torch.jit torch.library torch.ops torch.distributed.distributed_c10d
    """.split()
)
# Their data belongs to a device or a process, or travels another way. They can still be patched.
_CODE_ONLY = tuple(
    """
    torch.cuda torch.xpu torch.mps torch.mtia torch.distributed torch.multiprocessing
    accelerate.state deepspeed.comm ray cupy mpi4py sqlalchemy.event sqlalchemy.orm
    os posix nt io _io subprocess signal socket ctypes _ctypes queue encodings re inspect tokenize
    logging warnings _warnings _py_warnings random numpy.random
    """.split()
)
# Their instances only describe code, or count.
_DESCRIPTIVE = ("ast", "dataclasses", "typing_extensions", "__future__", "itertools")
# They are large, and their subpackages are imported apart. Each of those counts as a package.
_IN_PARTS = ("torch", "numpy", "scipy")


def is_compared(module: str) -> bool:
    return not (_is_unseen(module, origins.exclusions()) or origins.is_user_module(module))


def is_worth_asking_for(module: str) -> bool:
    """Any library's import may change those that are compared. Python's machinery does not."""
    return is_compared(module) or module.partition(".")[0] not in sys.stdlib_module_names


def is_code_only(module: object) -> bool:
    return origins.within(module, _CODE_ONLY)


def has_settings(module: str) -> bool:
    """Whether instances of its classes are compared."""
    is_opaque = origins.within(module, _CODE_ONLY + _DESCRIPTIVE)
    return is_compared(module) and (makes_random_numbers(module) or not is_opaque)


def makes_random_numbers(module: str) -> bool:
    return module == "random" or module.startswith("numpy.random")


@functools.cache
def pythons_books() -> dict[int, Any]:
    """By id, the tables of Python's own that a library may have a name for, such as sys.path."""
    namespaces = (
        vars(sys.modules[name]) for name in ("sys", "typing", "warnings", "linecache", "logging")
    )
    return {
        id(each): each
        for held in namespaces
        for each in list(held.values())
        if isinstance(each, dict | list)
    }


def package_of(module: str) -> str:
    """What a child takes on as one."""
    names = module.split(".")
    return ".".join(names[: 2 if names[0] in _IN_PARTS else 1])


def is_library(name: str, module: Any) -> bool:
    """Whether it has been imported whole, and a clean interpreter should import it too."""
    namespace = origins.namespace_of(module)
    if not namespace or origins.is_front_end(name) or origins.within(name, ("nbsafeloader",)):
        return False
    if issubclass(type(module), ModuleType) and namespace.get("__name__") != name:
        return False  # another name for one
    is_lazy = type(module).__module__ == "importlib.util"
    return not (
        is_lazy or is_midway(module) or origins.is_excluded(name) or origins.is_user_module(name)
    )


def is_midway(module: Any) -> bool:
    """Whether its import is under way."""
    return bool(getattr(origins.namespace_of(module).get("__spec__"), "_initializing", False))


def compared_modules(among: dict[str, Any] = sys.modules) -> dict[str, Any]:
    """In the order in which their imports ended."""
    loaded = among.copy().items()
    return {name: each for name, each in loaded if is_compared(name) and is_library(name, each)}


@functools.lru_cache(maxsize=20_000)
def _is_unseen(module: str, excluded: tuple[str, ...]) -> bool:
    return origins.is_front_end(module) or origins.within(module, _UNSEEN + excluded)
