"""Says which modules are compared with the baseline, and whether their code is still the same.

The lists below are the only ones that keep libraries' state from being sent. `ModuleVersions` tells
the parent when a new interpreter would no longer import the code that is running there.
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

# These compile the user's code, or keep records of this one process.
_NOT_COMPARED = torch_private.INTERNAL_MODULES + tuple(
    """
    nbsafeloader cloudpickle dill wrapt psutil traitlets zmq tornado unittest
    multiprocessing multiprocess concurrent asyncio _asyncio threading sys gc weakref _weakrefset
    linecache typing site importlib _frozen_importlib _frozen_importlib_external zipimport
    triton.language triton.compiler triton._C cuda.bindings torchgen
    numba llvmlite torch.jit torch.library torch.ops torch.distributed.distributed_c10d
    """.split()
)
# The data of these belongs to a device or a process, or is sent another way. Only their functions,
# classes and public scalars are compared, since the user may patch those.
_CODE_ONLY = tuple(
    """
    torch.cuda torch.xpu torch.mps torch.mtia torch.distributed torch.multiprocessing
    accelerate.state deepspeed.comm ray cupy mpi4py sqlalchemy.event sqlalchemy.orm
    os posix nt io _io subprocess signal socket ctypes _ctypes queue encodings re inspect tokenize
    logging warnings _warnings _py_warnings random numpy.random
    """.split()
)
# Instances from these only describe code, or count.
_DESCRIPTIVE = ("ast", "dataclasses", "typing_extensions", "__future__", "itertools")
# These are large, and their subpackages are imported apart. Each of those counts as a package.
_SPLIT_PACKAGES = ("torch", "numpy", "scipy")
_CLOCK_SLACK_SECONDS = 2


def is_compared(module: str) -> bool:
    return not (_is_skipped(module, origins.excluded_modules()) or origins.is_user_module(module))


def affects_baseline(module: str) -> bool:
    """Whether the reference interpreter must import this module too.

    Any library's import may change the compared modules. That of Python's own machinery does not.
    """
    return is_compared(module) or module.partition(".")[0] not in sys.stdlib_module_names


def is_code_only(module: object) -> bool:
    return origins.is_in_packages(module, _CODE_ONLY)


def are_instances_compared(module: str) -> bool:
    """Whether instances of the module's classes are compared, rather than left opaque."""
    is_opaque = origins.is_in_packages(module, _CODE_ONLY + _DESCRIPTIVE)
    return is_compared(module) and (makes_random_numbers(module) or not is_opaque)


def makes_random_numbers(module: str) -> bool:
    return module == "random" or module.startswith("numpy.random")


@functools.cache
def interpreter_registries() -> dict[int, Any]:
    """Return by id Python's own lists and dicts, such as sys.path, which a library may hold too."""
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
    """Return the package in whose patch a module's changes are sent."""
    names = module.split(".")
    return ".".join(names[: 2 if names[0] in _SPLIT_PACKAGES else 1])


def is_library(name: str, module: Any) -> bool:
    """Whether this is an installed library's module, fully imported and not excluded."""
    namespace = origins.namespace_of(module)
    is_ours = origins.is_in_packages(name, ("nbsafeloader",))
    if not namespace or is_ours or origins.is_front_end(name):
        return False
    if issubclass(type(module), ModuleType) and namespace.get("__name__") != name:
        return False  # an alias of another module
    is_lazy = type(module).__module__ == "importlib.util"
    return not (
        is_lazy
        or is_being_imported(module)
        or origins.is_excluded(name)
        or origins.is_user_module(name)
    )


def is_being_imported(module: Any) -> bool:
    return bool(getattr(origins.namespace_of(module).get("__spec__"), "_initializing", False))


def compared_modules(among: dict[str, Any] = sys.modules) -> dict[str, Any]:
    """Return the modules that are compared, in the order in which their imports ended."""
    loaded = among.copy().items()
    return {name: each for name, each in loaded if is_compared(name) and is_library(name, each)}


@functools.lru_cache(maxsize=20_000)
def _is_skipped(module: str, excluded: tuple[str, ...]) -> bool:
    return origins.is_front_end(module) or origins.is_in_packages(module, _NOT_COMPARED + excluded)


@dataclass(frozen=True)
class _ModuleVersion:
    module: Any
    file: str | None
    stamp: tuple[int, int] | None


class ModuleVersions:
    """The libraries' modules and files, as they were when the baseline was asked for.

    It lives as long as that baseline. The three sets name top-level packages.
    """

    def __init__(self) -> None:
        self.known: dict[str, _ModuleVersion] = {}
        self.outdated: set[str] = set()  # whose files have changed since their import
        self.shadowed: set[str] = set()  # which a new interpreter finds in another folder
        self.not_comparable: set[str] = set()  # whose baseline was made from other code
        self._namespaces: list[dict[str, Any]] = []
        self._specs: list[Any] = []  # a reload gives a module a new spec
        self._process_start_ns = (psutil.Process().create_time() - _CLOCK_SLACK_SECONDS) * 1e9

    def add(self, name: str, module: Any) -> None:
        namespace = origins.namespace_of(module)
        file = namespace.get("__file__") if type(namespace.get("__file__")) is str else None
        status = _stat(file)
        stamp = status and (status.st_mtime_ns, status.st_size)
        self.known[name] = _ModuleVersion(module, file, stamp)
        self._namespaces.append(namespace)
        self._specs.append(namespace.get("__spec__"))
        # A file that has changed since this process began may have done so before or after its
        # import. Only comparing the code can tell.
        is_newer = file and status and system.change_time_ns(file, status) > self._process_start_ns
        if is_newer and modules.differs_from_its_file(name):
            package = name.partition(".")[0]
            self.not_comparable.add(package)
            self.outdated.add(package)

    def any_was_reloaded(self) -> bool:
        specs = map(dict.get, self._namespaces, itertools.repeat("__spec__"))
        return any(map(operator.is_not, specs, self._specs))

    def is_replaced(self, name: str, module: Any) -> bool:
        """Whether `module` is another object than the one that was added under this name."""
        return name in self.known and self.known[name].module is not module

    def check_files(self) -> None:
        """Add the packages whose files have changed to `outdated`."""
        self.outdated.update(
            name.partition(".")[0]
            for name, each in self.known.items()
            if file_stamp(each.file) != each.stamp
        )

    def check_sources(self, files: dict[str, str]) -> None:
        """Compare each module's file with the one that the reference interpreter has imported."""
        for name, file in files.items():
            own = self.known[name].file if name in self.known else None
            if own and own != file and os.path.realpath(own) != os.path.realpath(file):
                package = name.partition(".")[0]
                self.not_comparable.add(package)
                if not _is_bundled(name, file):
                    self.shadowed.add(package)


def _is_bundled(module: str, file: str) -> bool:
    """Whether the file's folder is one that a package put on the path, through no user's fault."""
    depth = module.count(".") + os.path.basename(file).startswith("__init__.")
    return any((folder / "__init__.py").exists() for folder in Path(file).parents[depth:][:2])


def first_stale_file(stamps: dict[str, Any]) -> str | None:
    """Return the first of these files that no longer has its `file_stamp`, or None."""
    return next((file for file, stamp in stamps.items() if file_stamp(file) != stamp), None)


def file_stamp(file: str | None) -> tuple[int, int] | None:
    """Return a value that changes when the file does, or None if there is no such file.

    A folder has one only if its path ends in a separator.
    """
    if not (status := _stat(file)):
        return None
    has_a_stamp = stat.S_ISREG(status.st_mode) or str(file).endswith(os.sep)
    return (status.st_mtime_ns, status.st_size) if has_a_stamp else None


def _stat(file: str | None) -> os.stat_result | None:
    try:
        return os.stat(file) if file else None
    except (OSError, ValueError):  # the file is in an archive, or has been uninstalled
        return None
