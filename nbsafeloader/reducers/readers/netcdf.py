"""Reducers for netCDF4's files, groups, variables and dimensions.

Each variable keeps its switches, such as masking and scaling, and the size of its chunk cache.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from nbsafeloader.base import errors
from nbsafeloader.base.pickle_steps import Reduced
from nbsafeloader.pickling.destination import Destination
from nbsafeloader.pickling.reducer_registry import reducer_for
from nbsafeloader.reducers.readers import reopening
from nbsafeloader.reducers.readers.reopening import ReaderFile

_SWITCHES = ("mask", "scale", "always_mask", "chartostring", "_use_get_vars")


@reducer_for("netCDF4:Dataset")
def reduce_file(file: Any, destination: Destination) -> Reduced:
    if not file.isopen():
        raise errors.closed_handle_problem()
    if not _is_read_only(file):
        raise errors.open_writer_problem()
    source = ReaderFile.of_open_file(file.filepath(), destination)
    options = {"keepweakref": file.keepweakref}
    if getattr(file, "auto_complex", False):  # from release 1.7
        options["auto_complex"] = True
    settings = [(_switches(each), _chunk_cache(each)) for each in _variables(file)]
    arguments = type(file), source.name, options, settings
    return reopening.reduce_reader(file, destination, source, _describe, _open, *arguments)


@reducer_for("netCDF4:Group")
def reduce_group(group: Any, _destination: Destination) -> Reduced:
    return _member, (group.parent, "groups", group.name)


@reducer_for("netCDF4:Variable")
def reduce_variable(variable: Any, _destination: Destination) -> Reduced:
    return _member, (variable.group(), "variables", variable._name)


@reducer_for("netCDF4:Dimension")
def reduce_dimension(dimension: Any, _destination: Destination) -> Reduced:
    return _member, (dimension.group(), "dimensions", dimension._name)


def _is_read_only(file: Any) -> bool:
    """Probe a file's mode, which has no attribute, with a write that can never succeed.

    netCDF checks the mode before it looks for the attribute to rename.
    """
    try:
        file.renameAttribute("/", "/")  # no attribute may have this name
    except (AttributeError, RuntimeError) as error:
        return "read only" in str(error)
    return False


def _variables(group: Any) -> Iterator[Any]:
    yield from group.variables.values()
    for inner in group.groups.values():
        yield from _variables(inner)


def _switches(variable: Any) -> dict[str, Any]:
    return {name: getattr(variable, name) for name in _SWITCHES}


def _chunk_cache(variable: Any) -> tuple[Any, ...] | None:
    with contextlib.suppress(RuntimeError):  # the classic formats have none
        return tuple(variable.get_var_chunk_cache())
    return None


def _describe(file: Any) -> object:
    return [(each.name, each.shape, each.dtype, _switches(each)) for each in _variables(file)]


def _open(kind: Any, name: str, options: dict[str, Any], settings: list[Any]) -> Any:
    file = kind(name, "r", **options)
    for variable, (switches, cache) in zip(_variables(file), settings, strict=False):
        for switch, value in switches.items():
            getattr(type(variable), switch).__set__(variable, value)
        if cache and cache != _chunk_cache(variable):
            variable.set_var_chunk_cache(*cache)
    return file


def _member(group: Any, table: str, name: str) -> Any:
    return getattr(group, table)[name]
