"""Repeat in a child the imports that a cell may have made only for their effect.

Any plain import counts as such a *plugin*: `import hdf5plugin` does, and `import numpy as np` and
`from PIL import Image` do not. A child that needs torch imports them all. A loader's worker defers
the large ones, which are nearly always frameworks. If it then fails before its first batch, it
starts once more with them.
"""

from __future__ import annotations

import collections
import dis
import functools
import importlib
import sys
from collections.abc import Collection, Iterable
from types import FunctionType, ModuleType
from typing import Any

from nbsafeloader.base import main_script
from nbsafeloader.base.errors import (
    ON_CHILD_START_FIX,
    NotShippableError,
    describe_error,
    format_listing,
)
from nbsafeloader.base.objects import origins
from nbsafeloader.base.this_process import this_process
from nbsafeloader.pickling import global_bindings, job_state

_MAX_EXTRA_MODULES = 150  # which take about a third of a second to import


def choose_plugins(needed: Collection[str], roots: dict[str, Any]) -> tuple[list[str], list[str]]:
    """In the sender: list the plugins that a child imports at its start, and those that it defers.

    `needed` are the modules that the child imports anyway.
    """
    packages = {name.partition(".")[0] for name in needed}
    packages |= {"torch"} if "dataset" in roots else set()  # a worker runs torch's loop
    names = _imported_by_own_name() if "torch" in packages else []
    if this_process.workers_need_all_plugins or not _is_map_style(roots.get("dataset")):
        return names, []
    large = _large_among(tuple(names), frozenset(packages), len(sys.modules))
    return [name for name in names if name not in large], large


def suspected_plugins(error: Exception) -> list[str]:
    """In a child: list the deferred plugins, if their absence may have caused `error`."""
    deferred = job_state.current().deferred_plugins
    return deferred if deferred and not _is_deliberate(error) else []


def restart_if_suspected(error: Exception) -> None:
    """Have the job start again in a new process if a plugin may be missing. This may not return.

    A second try in this process would meet whatever the first has changed.
    """
    if suspected_plugins(error):
        job_state.current().report_set_up(has_failed=True)


def _is_deliberate(error: Exception) -> bool:
    """Whether the error is from the user's own `raise` or `assert`, or is about a placeholder."""
    trace: Any = error.__traceback__
    while trace.tb_next:
        trace = trace.tb_next
    frame = trace.tb_frame
    is_raised = dis.opname[frame.f_code.co_code[trace.tb_lasti]] == "RAISE_VARARGS"
    is_by_user = is_raised and origins.is_user_namespace(frame.f_globals) and not error.__context__
    return is_by_user or isinstance(error, NotShippableError)


def _imported_by_own_name() -> list[str]:
    """List the libraries that the notebook holds under their own names.

    An import with an alias is made for use. A script that a child runs again makes its own imports.
    """
    if main_script.is_rerun_in_child():
        return []
    return [
        name
        for name, value in list(origins.main_globals().items())
        if issubclass(type(value), ModuleType)
        and sys.modules.get(name) is value
        and not (origins.is_user_module(name) or origins.is_front_end(name))
    ]


def _is_map_style(dataset: Any) -> bool:
    """Whether a restart is safe. A sample can be fetched twice, unlike a stream, rank or task."""
    stream = origins.find_loaded("torch.utils.data", "IterableDataset") or ()
    return dataset is not None and not issubclass(type(dataset), stream)


@functools.lru_cache(maxsize=16)
def _large_among(names: tuple[str, ...], needed: frozenset[str], _module_count: int) -> list[str]:
    """List the plugins that would bring many modules beyond those of the `needed` packages."""
    if not (unneeded := [n for n in names if n not in needed and n not in sys.stdlib_module_names]):
        return []
    modules = collections.defaultdict(list)
    for name, module in sys.modules.copy().items():
        if not (origins.is_front_end(name) or origins.is_user_module(name)):
            modules[name.partition(".")[0]].append(module)

    def with_dependencies(packages: Iterable[str], known: Collection[str]) -> list[str]:
        found = [each for each in packages if each not in known]
        for package in found:
            used = _packages_named_in(modules[package]) - sys.stdlib_module_names
            found += used.difference(found, known)
        return found

    def is_large(name: str, known: Collection[str]) -> bool:
        packages = with_dependencies([name], known)
        return sum(len(modules[each]) for each in packages) > _MAX_EXTRA_MODULES

    if not (large := [name for name in unneeded if is_large(name, needed)]):
        return []  # the usual case, which spares a look at all of torch
    present = with_dependencies(needed - sys.stdlib_module_names, ())
    return [name for name in large if is_large(name, present)]


def _packages_named_in(modules: list[Any]) -> set[str]:
    """Return the packages whose modules, classes or functions are globals of these modules."""
    module_names = set()
    for module in modules:
        for value in list(origins.namespace_of(module).values()):
            if type(value) is FunctionType or type(value) is type:
                module_names.add(getattr(value, "__module__", None))
            elif issubclass(type(value), ModuleType):
                module_names.add(origins.namespace_of(value).get("__name__"))
    return {str(name).partition(".")[0] for name in module_names}


def import_plugins(names: list[str], sender_pid: int) -> None:
    """In a child: import plugins as globals, so that this child's own children get them too."""
    failures, version = [], (sender_pid, -1)  # older than any binding that the sender sends
    for name in names:
        try:
            module = importlib.import_module(name)
            global_bindings.bind(origins.main_globals(), name, version, module, is_complete=True)
        except Exception as error:
            failures.append(f"{name} ({describe_error(error).splitlines()[0]})")
    if failures:
        heading = "a child process could not repeat these imports, and runs without them"
        fix = f"If it needs something that such an import sets up, {ON_CHILD_START_FIX}"
        job_state.current().notify(format_listing(heading, failures, fix))
