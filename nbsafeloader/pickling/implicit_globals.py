"""Choose, in the sender, the globals that no sent code names but that a child may still reach.

A child can reach one by `globals()[name]`, through a later task of its pool, or by loading a pickle
that names it. That pickle may be a file, or may be nested in the state of an object.
"""

from __future__ import annotations

import contextlib
import os
import pickletools
import re
import sys
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any

from nbsafeloader.base import main_script
from nbsafeloader.base.objects import object_graph, origins
from nbsafeloader.base.pickle_steps import CallOnLoad, LazyValue, Reduced, with_step_before
from nbsafeloader.base.this_process import BACKENDS
from nbsafeloader.memory import regions
from nbsafeloader.pickling.definition_writer import DefinitionWriter
from nbsafeloader.pickling.plugins import choose_plugins, import_plugins

_SHELL_NAMES = re.compile(r"_+|_i+|_i?\d+|_[iod]h|In|Out|exit|quit|get_ipython|__\w+__")
_MAX_SEARCHED_FOR_HANDLES, _MAX_SEARCHED_FOR_LIBRARIES = 300, 500  # numbers of objects
# Pools, managers and loaders hold locks for their own use, which are no reason to send them.
_PROCESS_OWNERS = (
    *(f"{name}.{part}" for name in BACKENDS for part in ("pool", "context", "managers")),
    "concurrent",
    "torch.utils.data.dataloader",
)


def pickle_steps(
    definitions: DefinitionWriter, roots: dict[str, Any], takes_tasks: bool
) -> list[Any]:
    """Return the steps that follow a payload's value: plugins, and then the implicit globals.

    If the sent code looks globals up by name, they include all code and all small values. If the
    child `takes_tasks`, they include what can only be sent as a process starts.
    """
    table, own = definitions.globals_of(origins.main_globals()), _notebook_globals()
    if definitions.looks_up_by_name:
        definitions.queue(table, [name for name in own if object_graph.is_code(own[name])])
    if takes_tasks:
        scratch: dict[Any, Any] = {}
        definitions.queue(table, [name for name in own if _must_be_inherited(own[name], scratch)])
    plugins, definitions.deferred_plugins = choose_plugins(definitions.libraries, roots)
    definitions.libraries.update(dict.fromkeys(plugins))
    import_step = CallOnLoad(import_plugins, plugins, os.getpid())

    def small_values() -> LazyValue:
        definitions.small_values_only = True
        if definitions.looks_up_by_name:
            # Not `own`: the pickler keeps this function alive, which would keep those values too.
            definitions.queue(table, _notebook_globals())
        return definitions.flush()

    return [import_step, definitions.flush(), LazyValue(small_values)]


def unsent_definition_names(definitions: DefinitionWriter) -> list[str]:
    """List the notebook's definitions that have not been sent, which a pickle file may name."""
    if main_script.is_rerun_in_child():
        return []
    sent = definitions.globals_of(origins.main_globals()).sent
    return [
        name
        for name, value in _notebook_globals().items()
        if object_graph.is_code(value)
        and origins.is_user_module(getattr(value, "__module__", None))
        and name not in sent
    ]


def likely_libraries(roots: dict[str, Any], known: Iterable[str] = ()) -> list[str]:
    """Guess quickly which libraries a child will import. Only pickling tells for certain."""
    origins.refresh()
    found = [*known]
    for part in object_graph.nearest_objects(roots, _MAX_SEARCHED_FOR_LIBRARIES):
        if issubclass(type(part), ModuleType):
            found.append(origins.namespace_of(part).get("__name__", ""))
        elif object_graph.is_code(part):
            found.append(part.__module__)
    found = [name for name in found if name and type(name) is str]
    found = [name for name in found if not origins.is_user_module(name)]
    plugins, _ = choose_plugins(found, roots)
    return found + plugins


def _notebook_globals() -> dict[str, Any]:
    """Return the globals of `__main__`, without those of IPython and of the import system."""
    return {
        name: value
        for name, value in list(origins.main_globals().items())
        if isinstance(name, str) and not _SHELL_NAMES.fullmatch(name)
    }


def _must_be_inherited(value: Any, scratch: dict[Any, Any]) -> bool:
    """Whether `value` holds a lock, shared memory or an open log, which no task could bring."""
    kind = type(value)
    if (
        kind in object_graph.SCALAR_TYPES
        or object_graph.is_code(value)
        or origins.is_in_packages(kind.__module__, _PROCESS_OWNERS)
    ):
        return False
    roots = {"": value}
    nearby = object_graph.nearest_objects(roots, _MAX_SEARCHED_FOR_HANDLES, through_code=False)
    return any(_is_shared(part, scratch) for part in nearby)


def _is_shared(part: Any, scratch: dict[Any, Any]) -> bool:
    kind = type(part)
    if origins.is_in_packages(kind.__module__, BACKENDS):
        return kind.__module__.endswith((".synchronize", ".heap"))
    if kind.__module__ == "_io":
        return hasattr(part, "name") and not part.closed and part.writable()
    if kind is memoryview:
        with contextlib.suppress(ValueError, BufferError):  # the view is released, or has gaps
            return _is_shared_address(regions.address_of(part), scratch)
    if kind is origins.find_loaded("numpy", "ndarray") and part.base is not None:
        return _is_shared(part.base, scratch) or _is_shared_address(part.ctypes.data, scratch)
    if issubclass(kind, origins.find_loaded("torch", "Tensor") or ()):
        with contextlib.suppress(RuntimeError):  # the tensor has no storage of its own
            return part.is_shared() or _is_shared_address(part.data_ptr(), scratch)
    return False


def _is_shared_address(address: int, scratch: dict[Any, Any]) -> bool:
    region = regions.region_at(address, 0, scratch)
    return bool(region and region.is_inherited_only)


# Nested pickles. An object's state may be bytes that plain pickle wrote, with the user's names in.


def with_nested_pickle_globals(
    reduced: tuple[Any, ...], definitions: DefinitionWriter, pickles: Iterable[bytes] | None = None
) -> Reduced:
    """Return `reduced`, preceded by the user's globals that `pickles` will look up.

    By default, the pickles are those found near the top of its arguments and state.
    """
    pickles = pickles or _nested_pickles(reduced[1:3], 3)
    words = {word for pickled in pickles for word in _words_in(pickled)}
    modules = [word for word in words if origins.is_user_module(word)]
    if not modules:
        return reduced
    for name in modules:
        table = definitions.globals_of(origins.namespace_of(sys.modules[name]))
        definitions.queue(table, sorted(word.partition(".")[0] for word in words))
    return with_step_before(definitions.flush(), reduced)


def globals_in_nested_pickles(values: Any, depth: int) -> tuple[str, ...]:
    """Return the notebook's globals that the pickles among `values` may look up, sorted."""
    found = (pickled for pickled in _nested_pickles(values, depth) if b"__main__" in pickled)
    words = {word.partition(".")[0] for pickled in found for word in _words_in(pickled)}
    names = _notebook_globals().keys() & words if words else ()
    return tuple(sorted(filter(str.isidentifier, names)))


def _nested_pickles(state: Any, depth: int) -> Iterator[bytes]:
    """Yield the bytes that look like pickles, in small containers up to `depth` levels down."""
    if type(state) is bytes:
        if state[:1] == b"\x80" and state[-1:] == b".":
            yield state
    elif depth and type(state) in (tuple, list, dict) and len(state) < 100:
        for part in list(state.values()) if type(state) is dict else state:
            if type(part) in (bytes, tuple, list, dict):
                yield from _nested_pickles(part, depth - 1)


def _words_in(pickled: bytes) -> Iterator[str]:
    """Yield the words of a pickle's short texts, if it mentions a module of the user's."""
    if any(name.encode() in pickled for name in origins.user_modules()):  # the parse is slow
        with contextlib.suppress(ValueError):  # the bytes only looked like a pickle
            for _, argument, _ in pickletools.genops(pickled):
                if isinstance(argument, str) and len(argument) < 200:
                    yield from argument.split()
