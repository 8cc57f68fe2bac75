"""Globals that no code names, but that a child may still reach.

An object's state may itself be a pickle, which names the user's definitions.
"""

from __future__ import annotations

import contextlib
import pickletools
import re
import sys
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any

from nbsafeloader.base import main_script
from nbsafeloader.base.objects import object_graph, origins
from nbsafeloader.base.pickle_steps import LazyValue, Reduced, with_step_before
from nbsafeloader.base.this_process import BACKENDS
from nbsafeloader.memory import regions
from nbsafeloader.pickling.definition_writer import DefinitionWriter
from nbsafeloader.pickling.plugins import Plugins

_SHELL_NAMES = re.compile(r"_+|_i+|_i?\d+|_[iod]h|In|Out|exit|quit|get_ipython|__\w+__")
_SEARCHED_PARTS, _GUESSED_PARTS = 300, 500
# Their locks are their own business.
_OWNERS = (
    *(f"{name}.{part}" for name in BACKENDS for part in ("pool", "context", "managers")),
    "concurrent",
    "torch.utils.data.dataloader",
)


def pickle_steps(
    definitions: DefinitionWriter, roots: dict[str, Any], takes_tasks: bool
) -> list[Any]:
    space, own = definitions.space(origins.main_globals()), _own_globals()
    code = [name for name, value in own.items() if object_graph.is_code(value)]
    if definitions.looks_up_by_name:
        definitions.need(space, code)
    if takes_tasks:
        scratch: dict[Any, Any] = {}
        definitions.need(space, [name for name in own if _is_inherited_only(own[name], scratch)])
    plugins = Plugins.for_child(definitions.libraries, roots)
    definitions.libraries.update(dict.fromkeys(plugins.imported))
    definitions.deferred_plugins = plugins.deferred

    def small_values() -> LazyValue:
        definitions.small_values_only = True
        if definitions.looks_up_by_name:
            definitions.need(space, _own_globals())  # a pickler keeps this function alive
        return definitions.flush()

    return [plugins.step(), definitions.flush(), LazyValue(small_values)]


def unsent_definition_names(definitions: DefinitionWriter) -> list[str]:
    """The definitions that have not been sent, and that a pickle which the child reads may name."""
    if main_script.is_rerun_in_child():
        return []
    sent = definitions.space(origins.main_globals()).sent
    own = _own_globals().items()
    return [
        name
        for name, value in own
        if object_graph.is_code(value) and _is_own(value) and name not in sent
    ]


def main_globals_among(words: Iterable[str]) -> tuple[str, ...]:
    """Those that are globals of the notebook."""
    return tuple(sorted(word for word in _own_globals().keys() & words if word.isidentifier()))


def step_sending_globals(definitions: DefinitionWriter, names: list[str]) -> Any:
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
    """A quick guess at what a child will import. Its payload tells for certain."""
    origins.refresh()
    found = [*known]
    for part in object_graph.nearest_objects(roots, _GUESSED_PARTS):
        if issubclass(type(part), ModuleType):
            found.append(origins.namespace_of(part).get("__name__", ""))
        elif object_graph.is_code(part):
            found.append(part.__module__)
    found = [name for name in found if name and type(name) is str]
    found = [name for name in found if not origins.is_user_module(name)]
    return found + Plugins.for_child(found, roots).imported


def _is_inherited_only(value: Any, scratch: dict[Any, Any]) -> bool:
    """Whether it holds a lock, shared memory or open log, which no later task could bring."""
    kind = type(value)
    if (
        kind in object_graph.SCALAR_TYPES
        or object_graph.is_code(value)
        or origins.is_in_packages(kind.__module__, _OWNERS)
    ):
        return False
    nearby = object_graph.nearest_objects({"": value}, _SEARCHED_PARTS, through_code=False)
    return any(_is_shared(part, scratch) for part in nearby)


def _is_shared(part: Any, scratch: dict[Any, Any]) -> bool:
    kind = type(part)
    if origins.is_in_packages(kind.__module__, BACKENDS):
        return kind.__module__.endswith((".synchronize", ".heap"))
    if kind.__module__ == "_io":
        return hasattr(part, "name") and not part.closed and part.writable()
    if kind is memoryview:
        with contextlib.suppress(ValueError, BufferError):  # it is released, or has gaps
            return _lies_in_shared(regions.address_of(part), scratch)
    if kind is origins.find_loaded("numpy", "ndarray") and part.base is not None:
        return _is_shared(part.base, scratch) or _lies_in_shared(part.ctypes.data, scratch)
    if issubclass(kind, origins.find_loaded("torch", "Tensor") or ()):
        with contextlib.suppress(RuntimeError):  # it has no storage of its own
            return part.is_shared() or _lies_in_shared(part.data_ptr(), scratch)
    return False


def _lies_in_shared(address: int, scratch: dict[Any, Any]) -> bool:
    region = regions.region_at(address, 0, scratch)
    return bool(region and region.is_inherited_only)


def with_nested_pickle_globals(
    reduced: tuple[Any, ...], definitions: DefinitionWriter, pickles: Iterable[bytes] | None = None
) -> Reduced:
    """`reduced`, preceded by the definitions that `pickles`, or any near its top, will look up."""
    words = {word for inner in pickles or _pickles(reduced[1:3], 3) for word in _words(inner)}
    modules = [word for word in words if origins.is_user_module(word)]
    if not modules:
        return reduced
    for name in modules:
        space = definitions.space(origins.namespace_of(sys.modules[name]))
        definitions.need(space, sorted(word.partition(".")[0] for word in words))
    return with_step_before(definitions.flush(), reduced)


def names_in_nested_pickles(values: Any, depth: int) -> set[str]:
    """All the names in those pickles among `values` that refer to `__main__`."""
    found = (inner for inner in _pickles(values, depth) if b"__main__" in inner)
    return {word.partition(".")[0] for inner in found for word in _words(inner)}


def _pickles(state: Any, depth: int) -> Iterator[bytes]:
    if type(state) is bytes:
        if state[:1] == b"\x80" and state[-1:] == b".":
            yield state
    elif depth and type(state) in (tuple, list, dict) and len(state) < 100:
        for part in list(state.values()) if type(state) is dict else state:
            if type(part) in (bytes, tuple, list, dict):
                yield from _pickles(part, depth - 1)


def _words(inner: bytes) -> Iterator[str]:
    if any(name.encode() in inner for name in origins.user_modules()):  # the parse is slow
        with contextlib.suppress(ValueError):  # it only looked like a pickle
            for _, argument, _ in pickletools.genops(inner):
                if isinstance(argument, str) and len(argument) < 200:
                    yield from argument.split()
