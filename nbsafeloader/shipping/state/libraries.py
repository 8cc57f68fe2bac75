"""What the user's code has changed in installed libraries.

Three kinds of place are copied: those that hold the user's code, those that the user's source
assigns to, and public plain data in the modules that either of these, or an import, names.
No statement is run again, and the rest of a library's state is the child's own.
"""

from __future__ import annotations

import contextlib
import functools
import linecache
import pickle
import sys
import types
from dataclasses import dataclass, field
from typing import Any

from nbsafeloader.base.import_hooks import when_imported
from nbsafeloader.base.patches import Patches
from nbsafeloader.base.this_process import this_process
from nbsafeloader.objects import origins, paths
from nbsafeloader.shipping import received
from nbsafeloader.shipping.code import modules
from nbsafeloader.shipping.state import assignments, scan
from nbsafeloader.shipping.state.places import ATTRIBUTE, Place

_CONTAINERS = (dict, list, set, tuple, frozenset)
_LARGEST = 2000


@dataclass
class Survey:
    """Where to look. Finding the places is slow, and reading them is quick."""

    fingerprint: object = None
    holding_code: list[Place] = field(default_factory=list)
    assigned: list[Place] = field(default_factory=list)
    public_data: dict[str, list[str]] = field(default_factory=dict)
    inherited: list[Place] = field(default_factory=list)  # what a parent wrote here


@dataclass
class PlainData:
    """One module's settings, pickled apart, since they wait until the module is imported."""

    assigned: list[tuple[Place, bytes]] = field(default_factory=list)
    public: bytes = b""


def capture(remote: bool) -> tuple[dict[str, PlainData], list[tuple[Place, Any]]]:
    """Plain data by module, and the values that must travel in the parcel's own pickle."""
    survey = _survey()
    _update(survey)
    data: dict[str, PlainData] = {}
    user_code = None
    for module, names in survey.public_data.items():
        namespace = origins.namespace_of(sys.modules.get(module))
        values = {name: namespace[name] for name in names if name in namespace}
        if remote:  # text is often a path on this machine
            values = {k: v for k, v in values.items() if type(v) in (bool, int, float)}
        if any(place.module == module for place in survey.holding_code):
            user_code = user_code or scan.UserCode()
            values = {name: _without(user_code, value) for name, value in values.items()}
        data[module] = _pack_plain(values)
    in_parcel = []
    for place in dict.fromkeys([*survey.assigned, *survey.inherited, *survey.holding_code]):
        with contextlib.suppress(LookupError, AttributeError, TypeError):  # not there now
            value = place.read()
            if _is_plain(value, with_code=False) and _is_plain(place.steps, with_code=False):
                data.setdefault(place.module, PlainData()).assigned.append((place, _dumps(value)))
            else:
                in_parcel.append((place, value))
    return data, in_parcel


def apply_plain(data: dict[str, PlainData], patches: Patches) -> None:
    for module, plain in data.items():
        _survey().inherited.extend(place for place, _ in plain.assigned)
        when_imported(module, functools.partial(_apply_plain, module, plain, patches), patches)


def apply_places(values: list[tuple[Place, Any]], patches: Patches) -> None:
    for place, value in values:
        place.write(value, patches)
        _survey().inherited.append(place)


def _survey() -> Survey:
    job = received.current()
    survey: Survey = job.library_survey or Survey()
    job.library_survey = survey
    return survey


def _update(survey: Survey) -> None:
    own = {name: origins.namespace_of(sys.modules[name]) for name in origins.user_modules()}
    fingerprint = _fingerprint(own)
    if fingerprint == survey.fingerprint:
        return
    survey.fingerprint, survey.holding_code, survey.assigned = fingerprint, scan.find(), []
    named = [place.module for place in (*survey.holding_code, *survey.inherited)]
    for name, namespace in own.items():
        for found in map(assignments.read, _sources(name, namespace)):
            places = (assignments.place_of(chain, namespace) for chain in found.targets)
            survey.assigned += filter(None, places)
            named += found.imports
        held = (value for value in list(namespace.values()) if type(value) is types.ModuleType)
        named += (module.__name__ for module in list(held))
    survey.public_data = {
        name: _public_data(sys.modules[name])
        for name in dict.fromkeys(named)
        if name in sys.modules and scan.is_inherited(name)
    }


def _fingerprint(own: dict[str, dict[str, Any]]) -> object:
    """Changes with each cell, and within one when a definition is made or handed to anyone."""
    main = own["__main__"]
    held = [sys.getrefcount(value) for value in list(main.values()) if _is_own_code(value)]
    counts = [sys.getrefcount(namespace) for namespace in own.values()]
    return this_process.cell_number, len(sys.modules), origins.exclusions(), counts, held


def _is_own_code(value: Any) -> bool:
    is_definition = type(value) is types.FunctionType or issubclass(type(value), type)
    return is_definition and origins.is_user_module(value.__module__)


def _sources(name: str, namespace: dict[str, Any]) -> list[str]:
    if name in origins.MAIN_NAMES and this_process.interactive:
        cells = map(modules.cell_source, list(linecache.cache))
        return ["".join(lines) for lines in cells if lines]
    file = namespace.get("__file__")
    return ["".join(linecache.getlines(file))] if isinstance(file, str) else []


def _public_data(module: types.ModuleType) -> list[str]:
    return [
        name
        for name, value in list(origins.namespace_of(module).items())
        if not name.startswith("_") and not paths.is_code(value) and _is_plain(value)
    ]


def _is_plain(value: Any, with_code: bool = True, depth: int = 3) -> bool:
    """Numbers and text, and small containers of them. A registry also holds functions."""
    kind = type(value)
    if kind in paths.ATOMS:
        return True
    if kind not in _CONTAINERS:
        return with_code and (kind is types.FunctionType or issubclass(kind, type))
    if not depth or len(value) > _LARGEST:
        return False
    inside = [*value, *value.values()] if kind is dict else list(value)
    return all(_is_plain(part, with_code, depth - 1) for part in inside)


def _without(user_code: scan.UserCode, value: Any) -> Any:
    """The user's own entries are places of their own."""
    if type(value) is dict:
        return {key: part for key, part in value.items() if not user_code.in_((key, part), 3)}
    if type(value) in (list, set):
        return type(value)(part for part in value if not user_code.in_(part))
    return value


def _dumps(value: Any) -> bytes:
    return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)


def _pack_plain(values: dict[str, Any]) -> PlainData:
    packed = {}
    for name, value in values.items():
        if type(value) in paths.ATOMS:
            packed[name] = value
        elif type(value) in _CONTAINERS:
            with contextlib.suppress(pickle.PicklingError, AttributeError, TypeError):
                packed[name] = (_dumps(value),)  # fails if it holds a library's lambda
    return PlainData(public=_dumps(packed))


def _apply_plain(module: str, plain: PlainData, patches: Patches) -> None:
    values = pickle.loads(plain.public) if plain.public else {}
    containers = {name: value[0] for name, value in values.items() if type(value) is tuple}
    try:
        values.update({name: pickle.loads(packed) for name, packed in containers.items()})
    except (ImportError, AttributeError):
        # They name a module that is half imported. They may depend on each other, so all stay.
        values = {name: value for name, value in values.items() if name not in containers}
    namespace = origins.namespace_of(sys.modules[module])
    for name, value in values.items():
        current = namespace.get(name, namespace)
        if type(current) is type(value) and (current == value or current != current):
            continue
        if type(current) is type(value) and type(value) in (dict, list, set):
            patches.callback(functools.partial(_refill, current, current.copy()))
            _refill(current, value)  # in place: other modules hold it too
        else:
            Place(module, ((ATTRIBUTE, name),)).write(value, patches)
    for place, packed in plain.assigned:
        place.write(pickle.loads(packed), patches)


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    (container.extend if type(container) is list else container.update)(contents)
