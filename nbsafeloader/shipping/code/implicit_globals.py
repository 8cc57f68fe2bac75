"""Globals that no code names, but that a child may still reach."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable
from types import ModuleType
from typing import Any

from nbsafeloader.base.backends import BACKENDS
from nbsafeloader.memory import regions
from nbsafeloader.objects import main_script, origins, paths
from nbsafeloader.objects.steps import Later
from nbsafeloader.shipping.code.definitions import Definitions
from nbsafeloader.shipping.code.plugins import Plugins

_SHELL_NAMES = re.compile(r"_+|_i+|_i?\d+|_[iod]h|In|Out|exit|quit|get_ipython|__\w+__")
_SEARCHED_PARTS, _GUESSED_PARTS = 300, 500
# Their locks are their own business.
_OWNERS = (
    *(f"{name}.{part}" for name in BACKENDS for part in ("pool", "context", "managers")),
    "concurrent",
    "torch.utils.data.dataloader",
)


def steps(definitions: Definitions, roots: dict[str, Any], takes_tasks: bool) -> list[Any]:
    space, own = definitions.space(origins.main_globals()), _own_globals()
    code = [name for name, value in own.items() if paths.is_code(value)]
    if definitions.looks_up_by_name:
        definitions.need(space, code)
    if takes_tasks:
        scratch: dict[Any, Any] = {}
        definitions.need(space, [name for name in own if _is_inherited_only(own[name], scratch)])
    plugins = Plugins.for_child(definitions.libraries, roots)
    definitions.libraries.update(dict.fromkeys(plugins.imported))
    definitions.deferred_plugins = plugins.deferred

    def small_values() -> Later:
        definitions.small_values_only = True
        if definitions.looks_up_by_name:
            definitions.need(space, _own_globals())  # a pickler keeps this function alive
        return definitions.flush()

    return [plugins.step(), definitions.flush(), Later(small_values)]


def for_pickles(definitions: Definitions) -> list[str]:
    """The definitions that have not been sent, and that a pickle which the child reads may name."""
    if main_script.runs_again():
        return []
    sent = definitions.space(origins.main_globals()).sent
    own = _own_globals().items()
    return [
        name for name, value in own if paths.is_code(value) and _is_own(value) and name not in sent
    ]


def among(words: Iterable[str]) -> tuple[str, ...]:
    """Those that are globals of the notebook."""
    return tuple(sorted(word for word in _own_globals().keys() & words if word.isidentifier()))


def sending(definitions: Definitions, names: list[str]) -> Any:
    definitions.need(definitions.space(origins.main_globals()), names)
    return definitions.flush()


def _own_globals() -> dict[str, Any]:
    return {
        name: value
        for name, value in list(origins.main_globals().items())
        if isinstance(name, str) and not _SHELL_NAMES.fullmatch(name)
    }


def _is_own(definition: Any) -> bool:
    return origins.is_user_module(getattr(definition, "__module__", None))


def likely_libraries(roots: dict[str, Any], known: Iterable[str] = ()) -> list[str]:
    """A quick guess at what a child will import. Its parcel tells for certain."""
    origins.refresh()
    found = [*known]
    for part in paths.nearby(roots, _GUESSED_PARTS):
        if issubclass(type(part), ModuleType):
            found.append(origins.namespace_of(part).get("__name__", ""))
        elif paths.is_code(part):
            found.append(part.__module__)
    found = [name for name in found if name and type(name) is str]
    found = [name for name in found if not origins.is_user_module(name)]
    return found + Plugins.for_child(found, roots).imported


def _is_inherited_only(value: Any, scratch: dict[Any, Any]) -> bool:
    """Whether it holds a lock, shared memory or open log, which no later task could bring."""
    kind = type(value)
    if kind in paths.ATOMS or paths.is_code(value) or origins.within(kind.__module__, _OWNERS):
        return False
    nearby = paths.nearby({"": value}, _SEARCHED_PARTS, through_code=False)
    return any(_is_shared(part, scratch) for part in nearby)


def _is_shared(part: Any, scratch: dict[Any, Any]) -> bool:
    kind = type(part)
    if origins.within(kind.__module__, BACKENDS):
        return kind.__module__.endswith((".synchronize", ".heap"))
    if kind.__module__ == "_io":
        return hasattr(part, "name") and not part.closed and part.writable()
    if kind is memoryview:
        with contextlib.suppress(ValueError, BufferError):  # it is released, or has gaps
            return _lies_in_shared(regions.address_of(part), scratch)
    if kind is origins.look_up("numpy", "ndarray") and part.base is not None:
        return _is_shared(part.base, scratch) or _lies_in_shared(part.ctypes.data, scratch)
    if issubclass(kind, origins.look_up("torch", "Tensor") or ()):
        with contextlib.suppress(RuntimeError):  # it has no storage of its own
            return part.is_shared() or _lies_in_shared(part.data_ptr(), scratch)
    return False


def _lies_in_shared(address: int, scratch: dict[Any, Any]) -> bool:
    region = regions.at(address, 0, scratch)
    return bool(region and region.is_inherited_only)
