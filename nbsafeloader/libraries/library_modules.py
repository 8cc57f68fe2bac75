"""Which modules are compared with a clean interpreter's. These lists are what must never travel.

Whether a new interpreter would import the very code that is running here.
"""

from __future__ import annotations

import functools
import itertools
import operator
import os
import stat
import sys
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import psutil

from nbsafeloader.base import torch_private
from nbsafeloader.base.objects import origins
from nbsafeloader.base.system import system
from nbsafeloader.pickling import modules

# They compile the user's code, or keep books on this one process.
_UNSEEN = torch_private.INTERNAL_MODULES + tuple(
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
    return not (_is_unseen(module, origins.excluded_modules()) or origins.is_user_module(module))


def affects_baseline(module: str) -> bool:
    """Any library's import may change those that are compared. Python's machinery does not."""
    return is_compared(module) or module.partition(".")[0] not in sys.stdlib_module_names


def is_code_only(module: object) -> bool:
    return origins.is_in_packages(module, _CODE_ONLY)


def has_settings(module: str) -> bool:
    """Whether instances of its classes are compared."""
    is_opaque = origins.is_in_packages(module, _CODE_ONLY + _DESCRIPTIVE)
    return is_compared(module) and (makes_random_numbers(module) or not is_opaque)


def makes_random_numbers(module: str) -> bool:
    return module == "random" or module.startswith("numpy.random")


@functools.cache
def interpreter_registries() -> dict[int, Any]:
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
    if (
        not namespace
        or origins.is_front_end(name)
        or origins.is_in_packages(name, ("nbsafeloader",))
    ):
        return False
    if issubclass(type(module), ModuleType) and namespace.get("__name__") != name:
        return False  # another name for one
    is_lazy = type(module).__module__ == "importlib.util"
    return not (
        is_lazy
        or is_being_imported(module)
        or origins.is_excluded(name)
        or origins.is_user_module(name)
    )


def is_being_imported(module: Any) -> bool:
    """Whether its import is under way."""
    return bool(getattr(origins.namespace_of(module).get("__spec__"), "_initializing", False))


def compared_modules(among: dict[str, Any] = sys.modules) -> dict[str, Any]:
    """In the order in which their imports ended."""
    loaded = among.copy().items()
    return {name: each for name, each in loaded if is_compared(name) and is_library(name, each)}


@functools.lru_cache(maxsize=20_000)
def _is_unseen(module: str, excluded: tuple[str, ...]) -> bool:
    return origins.is_front_end(module) or origins.is_in_packages(module, _UNSEEN + excluded)


_CLOCK_SLACK_SECONDS = 2


@dataclass(frozen=True)
class _ModuleVersion:
    module: Any
    file: str | None
    stamp: tuple[int, int] | None


class ModuleVersions:
    """The libraries' modules as they were when a clean interpreter was asked to import them."""

    def __init__(self) -> None:
        self.known: dict[str, _ModuleVersion] = {}
        self.outdated: set[str] = set()  # top-level packages whose files have changed
        self.shadowed: set[str] = set()  # those that a clean interpreter finds in another place
        self.not_comparable: set[str] = set()  # those of either kind that the baseline is untrue of
        self._namespaces: list[dict[str, Any]] = []
        self._specs: list[Any] = []  # a reload makes a new one
        self._began_ns = (psutil.Process().create_time() - _CLOCK_SLACK_SECONDS) * 1e9

    def add(self, name: str, module: Any) -> None:
        namespace = origins.namespace_of(module)
        file = namespace.get("__file__") if type(namespace.get("__file__")) is str else None
        status = _status(file)
        self.known[name] = _ModuleVersion(
            module, file, status and (status.st_mtime_ns, status.st_size)
        )
        self._namespaces.append(namespace)
        self._specs.append(namespace.get("__spec__"))
        # It may have changed before or after it was imported, and only its code can tell.
        is_newer = file and status and system.change_time_ns(file, status) > self._began_ns
        if is_newer and modules.differs_from_its_file(name):
            self._note_other_code(name, self.outdated)

    def any_was_reloaded(self) -> bool:
        specs = map(dict.get, self._namespaces, itertools.repeat("__spec__"))
        return any(map(operator.is_not, specs, self._specs))

    def is_replaced(self, name: str, module: Any) -> bool:
        return name in self.known and self.known[name].module is not module

    def check_files(self) -> None:
        self.outdated.update(
            name.partition(".")[0]
            for name, each in self.known.items()
            if file_stamp(each.file) != each.stamp
        )

    def check_sources(self, files: dict[str, str]) -> None:
        """`files` are those that the clean interpreter found."""
        for name, file in files.items():
            own = self.known[name].file if name in self.known else None
            if own and own != file and os.path.realpath(own) != os.path.realpath(file):
                self._note_other_code(name, set() if _is_bundled(name, file) else self.shadowed)

    def _note_other_code(self, module: str, kind: set[str]) -> None:
        self.not_comparable.add(package := module.partition(".")[0])
        kind.add(package)


def _is_bundled(module: str, file: str) -> bool:
    """Whether it is in a folder that a package has put on the path, which the user cannot help."""
    depth = module.count(".") + os.path.basename(file).startswith("__init__.")
    return any((folder / "__init__.py").exists() for folder in Path(file).parents[depth:][:2])


def first_stale_file(stamps: dict[str, Any]) -> str | None:
    """The first of these files that no longer has its stamp."""
    return next((file for file, stamp in stamps.items() if file_stamp(file) != stamp), None)


def file_stamp(file: str | None) -> tuple[int, int] | None:
    """It changes when the file does. A folder has one only if its path ends in a separator."""
    if not (status := _status(file)):
        return None
    is_meant = stat.S_ISREG(status.st_mode) or str(file).endswith(os.sep)
    return (status.st_mtime_ns, status.st_size) if is_meant else None


def _status(file: str | None) -> os.stat_result | None:
    try:
        return os.stat(file) if file else None
    except (OSError, ValueError):  # it is in an archive, or has been uninstalled
        return None
