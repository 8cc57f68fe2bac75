"""Tell the user's modules, which are sent by value, from libraries, which a child imports.

A module is the user's if it is `__main__`, or if it is not installed, not excluded by the settings,
and in a package without extension modules. `_classify` has the details. The second half of this
file looks things up among the loaded modules and on the stack.
"""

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
# A global that marks the `%%spawnable` module. As with `__main__`, a child gets only those of its
# globals that the sent code uses.
SPAWNABLE_MARK = "__spawnable__"
# The tools that host the user's code. Neither their state nor what they put into other libraries
# is sent.
_FRONT_ENDS = tuple(
    """
    IPython ipykernel ipywidgets comm jupyter_client jupyter_core matplotlib_inline google.colab
    jedi parso prompt_toolkit stack_data executing asttokens pure_eval debugpy pdb bdb
    _pytest pytest pluggy hypothesis coverage
    """.split()
)
_DEBUGGER_PREFIXES = ("pydev", "_pydev")  # pydevd has dozens of top-level modules
# Found up front, since sysconfig imports a module, and `is_installed` runs during imports.
_LIBRARY_FOLDERS = tuple(
    os.path.normcase(os.path.realpath(folder)) + os.sep
    for folder in (
        *map(sysconfig.get_path, ("stdlib", "platstdlib", "purelib", "platlib")),
        site.getusersitepackages(),
    )
)


@dataclass
class _OriginCache:
    """The results of `_classify`. Two caches are equal if they were made under the same rules."""

    excluded: tuple[str, ...] = ()  # the `exclude` setting
    by_value: tuple[str, ...] = ()  # the modules given to cloudpickle.register_pickle_by_value
    # By name: the module's id, and whether it is the user's.
    by_name: dict[str, tuple[int, bool]] = field(default_factory=dict, compare=False)
    imports: object = field(default=None, compare=False)  # the last result of `_check_imports`
    # The result of `user_modules`, after the `imports` for which it holds.
    listed: tuple[object, list[str]] = field(default=(None, []), compare=False)


_verdicts = _OriginCache()


def is_user_module(name: object) -> bool:
    """Return whether the loaded module of this name is the user's. False if none is loaded."""
    if name in MAIN_NAMES:
        return True
    if not isinstance(name, str) or (module := sys.modules.get(name)) is None:
        return False
    known = _verdicts.by_name.get(name)
    if known is None or known[0] != id(module):
        known = _verdicts.by_name[name] = id(module), _classify(name, module)
    return known[1]


def is_user_namespace(namespace: dict[str, Any]) -> bool:
    """Return whether these are the globals of one of the user's modules, going by `__name__`."""
    return is_user_module(namespace.get("__name__"))


def is_user_spec(spec: ModuleSpec) -> bool:
    """Return whether a module that is about to be imported will be the user's."""
    return spec.has_location and not (is_installed(str(spec.origin)) or is_excluded(spec.name))


def user_modules() -> list[str]:
    """Return the names of the user's loaded modules."""
    cache = _verdicts
    if cache.listed[0] is not (imports := _check_imports(cache)):
        cache.listed = imports, [name for name in list(sys.modules) if is_user_module(name)]
    return [name for name in cache.listed[1] if name in sys.modules]


def is_spawnable_namespace(namespace: dict[str, Any]) -> bool:
    return SPAWNABLE_MARK in namespace


def is_front_end(module: object) -> bool:
    """Return whether the named module belongs to IPython, Jupyter, a debugger or a test runner."""
    return is_in_packages(module, _FRONT_ENDS) or str(module).startswith(_DEBUGGER_PREFIXES)


def is_excluded(name: str) -> bool:
    """Return whether the `exclude` setting covers the named module, as of the last `refresh`."""
    return is_in_packages(name, _verdicts.excluded)


def excluded_modules() -> tuple[str, ...]:
    return _verdicts.excluded


def is_installed(location: str) -> bool:
    """Return whether a path lies in the standard library or in an installed package."""
    path = os.path.normcase(os.path.realpath(location))
    in_site = {"site-packages", "dist-packages"}.intersection(path.split(os.sep))
    return bool(in_site) or path.startswith(_LIBRARY_FOLDERS) or _is_in_a_pip_target(path)


def refresh() -> None:
    """Take new settings and imports into account. Call it at each start, not for each object."""
    global _verdicts
    by_value = tuple(sorted(cloudpickle.list_registry_pickle_by_value()))
    if (now := _OriginCache(this_process.settings.excluded_modules(), by_value)) != _verdicts:
        _verdicts = now
    _check_imports(_verdicts)


def classification_rules() -> object:
    """Return a value that stays equal for as long as the rules of `is_user_module` do.

    The `%%spawnable` module is left out, since it is always the user's.
    """
    by_value = [
        name
        for name in _verdicts.by_value
        if not is_spawnable_namespace(namespace_of(sys.modules.get(name)))
    ]
    return _verdicts.excluded, by_value


def _classify(name: str, module: ModuleType) -> bool:
    """Decide whether a module is the user's. A submodule goes with its top-level package."""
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


def _check_imports(cache: _OriginCache) -> object:
    """Return a token that is a new object if modules have come or gone since the last call."""
    if cache.imports != (imports := (len(sys.modules), _latest_imports(1))):
        for name in [name for name, (_, own) in list(cache.by_name.items()) if own]:
            cache.by_name.pop(name, None)  # its package may have loaded an extension module since
        cache.imports = imports
    return cache.imports


def _is_in_a_pip_target(path: str) -> bool:
    """Return whether a distribution in a folder above `path` lists it: `pip install --target`."""
    folder, name = os.path.split(path)
    with contextlib.suppress(OSError):
        if name in _installed_in(folder, os.stat(folder).st_mtime_ns):
            return True
    return bool(name) and _is_in_a_pip_target(folder)


@functools.lru_cache(maxsize=256)
def _installed_in(folder: str, _modified: int) -> set[str]:
    """Return the top-level names that pip has installed in `folder`. `_modified` keys the cache."""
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


def namespace_of(module: object) -> dict[str, Any]:
    """Return the `__dict__` of a module or any other object, or an empty dict if it has none.

    No hook of the object runs, so a lazy module stays unloaded.
    """
    try:
        namespace: dict[str, Any] = object.__getattribute__(module, "__dict__")
    except AttributeError:
        return {}
    return namespace


def main_globals() -> dict[str, Any]:
    return namespace_of(sys.modules["__main__"])


def module_with_globals(namespace: dict[str, Any]) -> str | None:
    """Return the name of the loaded module whose `__dict__` is `namespace`, or None."""
    name = namespace.get("__name__")
    if name in MAIN_NAMES:
        name = "__main__"
    found = isinstance(name, str) and namespace_of(sys.modules.get(name)) is namespace
    return name if found else None


def find_loaded(module: Any, qualified_name: str) -> Any:
    """Return the object with this dotted name in the named module, or None if either is missing.

    The module is never imported.
    """
    found: Any = sys.modules.get(module)
    for part in qualified_name.split("."):
        if found is None:
            break
        found = getattr(found, part, None)
    return found


def is_found_by_name(definition: Any) -> bool:
    """Return whether a class's or function's module and qualified name lead back to it."""
    return find_loaded(definition.__module__, definition.__qualname__) is definition


def files_of(modules: list[str]) -> dict[str, str]:
    """Return the file of each of the named modules that is loaded and has one."""
    files = {name: namespace_of(sys.modules.get(name)).get("__file__") for name in modules}
    return {name: file for name, file in files.items() if type(file) is str}


def is_in_packages(name: object, packages: tuple[str, ...]) -> bool:
    """Return whether the module `name` is one of `packages`, or lies inside one."""
    # `name` is formatted, since the __module__ of some Cython types is not a string.
    return f"{name}.".startswith(_dotted(packages))


@functools.lru_cache(maxsize=64)
def _dotted(packages: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(f"{package}." for package in packages)


def imported_since(count: int) -> list[str]:
    """Return the names of the modules imported since `len(sys.modules)` was `count`, in order."""
    return _latest_imports(max(len(sys.modules) - count, 0))[::-1]


def _latest_imports(count: int) -> list[str]:
    """Return the last `count` names in `sys.modules`, newest first.

    The earlier names are not touched, since a fork copies each page on which a reference count
    changes.
    """
    # The iterator is created and read in one call into C, since another thread may be importing.
    names = itertools.chain.from_iterable(map(reversed, [sys.modules]))
    return list(itertools.islice(names, count))


def calling_module(frame: FrameType, passing_on: tuple[str, ...]) -> str:
    """Return the innermost module on the stack outside `passing_on`, which only forward calls."""
    modules = (str(outer.f_globals.get("__name__")) for outer, _ in traceback.walk_stack(frame))
    return next((each for each in modules if not is_in_packages(each, passing_on)), "os")


def library_being_imported(frame: FrameType) -> str | None:
    """Return the module of the innermost import around `frame` if it is a library's, or None."""
    for outer, _ in traceback.walk_stack(frame):
        # Code that `exec` runs is named <module> too, but has no spec.
        if outer.f_code.co_name == "<module>" and outer.f_globals.get("__spec__") is not None:
            return None if is_user_namespace(outer.f_globals) else outer.f_globals.get("__name__")
        if outer.f_code.co_name == "<module>" and outer.f_globals is main_globals():
            break  # a cell: the frames beyond it belong to the kernel's own start
    return None
