"""Which modules are the user's, and travel by value, and which are libraries, to be imported."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import pathlib
import site
import sys
import sysconfig
import traceback
from dataclasses import dataclass, field
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec
from types import FrameType, ModuleType
from typing import Any

import cloudpickle

from nbsafeloader.base.this_process import this_process

MAIN_NAMES = ("__main__", "__mp_main__")
# Marks a module that, like `__main__`, travels only as far as shipped code names it.
SPAWNABLE_MARK = "__spawnable__"
# They host the user's code. What they put into another library stays behind too.
_FRONT_ENDS = tuple(
    """
    IPython ipykernel ipywidgets comm jupyter_client jupyter_core matplotlib_inline google.colab
    jedi parso prompt_toolkit stack_data executing asttokens pure_eval debugpy pdb bdb
    _pytest pytest pluggy hypothesis coverage
    """.split()
)
_DEBUGGERS_PARTS = ("pydev", "_pydev")  # dozens of modules begin so
# Found now, since sysconfig imports a module, and we are asked in the middle of imports.
_LIBRARY_FOLDERS = tuple(
    os.path.normcase(os.path.realpath(folder)) + os.sep
    for folder in (
        *map(sysconfig.get_path, ("stdlib", "platstdlib", "purelib", "platlib")),
        site.getusersitepackages(),
    )
)


@dataclass
class _OriginCache:
    """A cache of `_judge`, which holds while the rules stay the same."""

    excluded: tuple[str, ...] = ()
    by_value: tuple[str, ...] = ()
    by_name: dict[str, tuple[int, bool]] = field(default_factory=dict, compare=False)
    imports: object = field(default=None, compare=False)
    listed: tuple[object, list[str]] = field(default=(None, []), compare=False)


_verdicts = _OriginCache()


def refresh() -> None:
    """Take in new settings and imports. Called at each start, not for each object."""
    global _verdicts
    by_value = tuple(sorted(cloudpickle.list_registry_pickle_by_value()))
    if (now := _OriginCache(this_process.settings.excluded_modules(), by_value)) != _verdicts:
        _verdicts = now
    _take_in_imports(_verdicts)


def _take_in_imports(cache: _OriginCache) -> object:
    """Returns a new object whenever modules have come or gone since the last call."""
    if cache.imports != (imports := (len(sys.modules), _latest_imports(1))):
        for name in [name for name, (_, own) in list(cache.by_name.items()) if own]:
            cache.by_name.pop(name, None)  # its package may have loaded an extension module since
        cache.imports = imports
    return cache.imports


def namespace_of(module: object) -> dict[str, Any]:
    """A module's dictionary, read without waking a lazy module."""
    try:
        namespace: dict[str, Any] = object.__getattribute__(module, "__dict__")
    except AttributeError:
        return {}
    return namespace


def is_in_packages(name: object, packages: tuple[str, ...]) -> bool:
    # The __module__ of some of Cython's types is not text.
    return f"{name}.".startswith(_dotted(packages))


@functools.lru_cache(maxsize=64)
def _dotted(packages: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(f"{package}." for package in packages)


def is_front_end(module: object) -> bool:
    return is_in_packages(module, _FRONT_ENDS) or str(module).startswith(_DEBUGGERS_PARTS)


def excluded_modules() -> tuple[str, ...]:
    return _verdicts.excluded


def classification_rules() -> object:
    """Equal for as long as each module is judged the same. That of `%%spawnable` always is."""
    by_value = [
        n
        for n in _verdicts.by_value
        if not is_spawnable_namespace(namespace_of(sys.modules.get(n)))
    ]
    return _verdicts.excluded, by_value


def is_excluded(name: str) -> bool:
    return is_in_packages(name, _verdicts.excluded)


def is_user_module(name: object) -> bool:
    if name in MAIN_NAMES:
        return True
    if not isinstance(name, str) or (module := sys.modules.get(name)) is None:
        return False
    known = _verdicts.by_name.get(name)
    if known is None or known[0] != id(module):
        known = _verdicts.by_name[name] = id(module), _judge(name, module)
    return known[1]


def user_modules() -> list[str]:
    cache = _verdicts
    if cache.listed[0] is not (imports := _take_in_imports(cache)):
        cache.listed = imports, [name for name in list(sys.modules) if is_user_module(name)]
    return [name for name in cache.listed[1] if name in sys.modules]


def imported_since(count: int) -> list[str]:
    return _latest_imports(max(len(sys.modules) - count, 0))[::-1]


def _latest_imports(count: int) -> list[str]:
    """It leaves the earlier ones untouched: a fork copies each page where it counts a reference."""
    # Begun and read in one call into C, since another thread may be importing.
    names = itertools.chain.from_iterable(map(reversed, [sys.modules]))
    return list(itertools.islice(names, count))


def files_of(modules: list[str]) -> dict[str, str]:
    files = {name: namespace_of(sys.modules.get(name)).get("__file__") for name in modules}
    return {name: file for name, file in files.items() if type(file) is str}


def main_globals() -> dict[str, Any]:
    return namespace_of(sys.modules["__main__"])


def module_with_globals(namespace: dict[str, Any]) -> str | None:
    name = namespace.get("__name__")
    if name in MAIN_NAMES:
        name = "__main__"
    found = isinstance(name, str) and namespace_of(sys.modules.get(name)) is namespace
    return name if found else None


def is_user_namespace(namespace: dict[str, Any]) -> bool:
    return is_user_module(namespace.get("__name__"))


def is_user_spec(spec: ModuleSpec) -> bool:
    """For a module that is about to be imported."""
    return spec.has_location and not (is_installed(str(spec.origin)) or is_excluded(spec.name))


def calling_module(frame: FrameType, passing_on: tuple[str, ...]) -> str:
    """The innermost on the stack, outside the packages that only pass a call on."""
    modules = (str(outer.f_globals.get("__name__")) for outer, _ in traceback.walk_stack(frame))
    return next((each for each in modules if not is_in_packages(each, passing_on)), "os")


def library_being_imported(frame: FrameType) -> str | None:
    """By the innermost import around it. Text that `exec` runs has no spec."""
    for outer, _ in traceback.walk_stack(frame):
        if outer.f_code.co_name == "<module>" and outer.f_globals.get("__spec__") is not None:
            return None if is_user_namespace(outer.f_globals) else outer.f_globals.get("__name__")
        if outer.f_code.co_name == "<module>" and outer.f_globals is main_globals():
            break  # a cell, and beyond it the kernel's own start
    return None


def is_spawnable_namespace(namespace: dict[str, Any]) -> bool:
    return SPAWNABLE_MARK in namespace


def is_found_by_name(definition: Any) -> bool:
    """Whether the definition's module and qualified name lead back to it."""
    return find_loaded(definition.__module__, definition.__qualname__) is definition


def find_loaded(module: Any, qualified_name: str) -> Any:
    found: Any = sys.modules.get(module)
    for part in qualified_name.split("."):
        if found is None:
            break
        found = getattr(found, part, None)
    return found


def _judge(name: str, module: ModuleType) -> bool:
    package = name.partition(".")[0]
    if package == "nbsafeloader" or is_excluded(name):
        return False
    if is_in_packages(name, tuple(cloudpickle.list_registry_pickle_by_value())):
        return True
    if package != name and package in sys.modules:
        return is_user_module(package)
    namespace = namespace_of(module)
    location = namespace.get("__file__") or next(iter(namespace.get("__path__") or ()), None)
    if not isinstance(location, str):  # built in, or made with types.ModuleType
        made_by_hand = type(module) is ModuleType and namespace.get("__spec__") is None
        internal = package.startswith(("_", "cython_")) or package in sys.stdlib_module_names
        return made_by_hand and not internal
    return not is_installed(location) and not _has_extension_modules(package)


def is_installed(location: str) -> bool:
    path = os.path.normcase(os.path.realpath(location))
    in_site = {"site-packages", "dist-packages"}.intersection(path.split(os.sep))
    return bool(in_site) or path.startswith(_LIBRARY_FOLDERS) or _is_in_a_pip_target(path)


def _is_in_a_pip_target(path: str) -> bool:
    """Whether a distribution in some folder above it lists it, as after `pip install --target`."""
    folder, name = os.path.split(path)
    with contextlib.suppress(OSError):
        if name in _installed_in(folder, os.stat(folder).st_mtime_ns):
            return True
    return bool(name) and _is_in_a_pip_target(folder)


@functools.lru_cache(maxsize=256)
def _installed_in(folder: str, _modified: int) -> set[str]:
    """The first part of each path that pip has recorded there."""
    names = set()
    for record in pathlib.Path(folder).glob("*.dist-info/RECORD"):
        for line in record.read_text("utf-8", "replace").splitlines():
            names.add(os.path.normcase(line.partition(",")[0].partition("/")[0]))
    return names


def _has_extension_modules(package: str) -> bool:
    return any(
        str(namespace_of(module).get("__file__")).endswith(tuple(EXTENSION_SUFFIXES))
        for name, module in list(sys.modules.items())
        if name.startswith(package) and is_in_packages(name, (package,))
    )
