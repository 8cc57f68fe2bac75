"""Add to an export what it takes for the notebook's checkpoints to load once it is imported."""

from __future__ import annotations

import contextlib
import pickle
import sys
import textwrap
from typing import Any

from nbsafeloader.base.objects import object_graph, origins
from nbsafeloader.spawnable.history import DefinitionHistory
from nbsafeloader.spawnable.modules import DEFAULT_MODULE, EXPORT_HEADING

_SEARCHED_PARTS = 2000
_OFFER_FUNCTION = f'''\
def _offer_as(module_name, names):
    """Checkpoints look for these in the module that they had in the notebook."""
    import importlib.util
    import sys

    if module_name not in sys.modules:
        if module_name != "{DEFAULT_MODULE}" and importlib.util.find_spec(module_name):
            return
        sys.modules[module_name] = type(sys)(module_name, "{EXPORT_HEADING}")
    in_a_spawned_child = module_name.replace("__main__", "__mp_main__")
    for home in sys.modules.keys() & {{module_name, in_a_spawned_child}}:
        for name in names.split():
            vars(sys.modules[home]).setdefault(name, globals()[name])'''


def offer_statements(definitions: dict[str, Any]) -> str:
    """Return the end of an export, which offers its definitions under their notebook modules.

    All are offered under `__main__`, since a checkpoint may be from before a definition was moved.
    """
    by_module = {"__main__": list(definitions)}
    for name, definition in definitions.items():
        module = str(getattr(definition, "__module__", ""))
        if origins.is_spawnable_namespace(origins.namespace_of(sys.modules.get(module))):
            by_module.setdefault(module, []).append(name)
    calls = (
        f'_offer_as("{module}", {_names_literal(names)})' for module, names in by_module.items()
    )
    return f"\n\n{_OFFER_FUNCTION}\n\n\n" + "\n".join(calls) + "\n" if definitions else ""


def _names_literal(names: list[str]) -> str:
    """Return a string literal with the names, wrapped if it is long."""
    lines = textwrap.wrap(" ".join(names), 56, break_long_words=False)
    return f'"{lines[0]}"' if len(lines) == 1 else '"""\n    ' + "\n    ".join(lines) + '\n"""'


def definitions_in_checkpoints(exported: list[Any], history: DefinitionHistory) -> dict[str, Any]:
    """Return the definitions that checkpoints may name, though the exported code does not.

    Examples are the class of a config that a model holds, and of anything that a cell has saved.
    """
    namespace, wanted = history.namespace, {*map(id, exported)}
    model = origins.find_loaded("torch.nn", "Module") or ()

    def is_or_holds_one(name: str, value: Any) -> bool:
        if name.startswith("_") or not (
            id(type(value)) in wanted or issubclass(type(value), model)
        ):
            return False
        nearby = object_graph.nearest_objects({"": value}, _SEARCHED_PARTS, through_code=False)
        return not wanted.isdisjoint(map(id, map(type, nearby)))

    saved = history.provenance.hints.saved
    return _DefinitionLister(history).named_by(
        [v for n, v in list(namespace.items()) if n in saved or is_or_holds_one(n, v)]
    )


class _DefinitionLister(pickle.Pickler):
    """Pickles as torch.save does, but only to see which definitions the pickle names."""

    def __init__(self, history: DefinitionHistory) -> None:
        super().__init__(self)
        self._history, self._found = history, dict[str, Any]()
        self._arrays = (
            origins.find_loaded("torch", "Tensor") or (),
            origins.find_loaded("numpy", "ndarray") or (),
        )

    def named_by(self, values: list[Any]) -> dict[str, Any]:
        for value in values:
            with contextlib.suppress(Exception):  # then no checkpoint holds it
                self.dump(value)
        return self._found

    def write(self, _data: Any) -> None:
        """Discard the pickle. This object is its own output file."""

    def persistent_id(self, value: Any) -> str | None:
        if issubclass(type(value), self._arrays):
            self.persistent_id(type(value))
            return "array"
        if not object_graph.is_code(value):
            return None
        name = str(getattr(value, "__qualname__", "")).partition(".")[0]
        outermost = origins.find_loaded(getattr(value, "__module__", None), name)
        if self._history.record_of(outermost) and self._history.namespace.get(name) is outermost:
            self._found[name] = outermost
        return "code"
