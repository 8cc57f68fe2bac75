"""What an exported file needs so that the notebook's checkpoints load beside it."""

from __future__ import annotations

import contextlib
import pickle
import sys
import textwrap
from pathlib import Path
from typing import Any

from nbsafeloader.base.objects import object_graph, origins
from nbsafeloader.spawnable.history import DefinitionHistory

# A stored format: checkpoints name it, so it must never change.
DEFAULT_MODULE = "spawnable_cells"
# The docstring of every export, old ones too, and of the modules that one makes.
EXPORT_HEADING = "Definitions exported from a notebook."

_SEARCHED_PARTS = 2000
_OFFER = f'''\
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


def is_an_export(file: Path) -> bool:
    with contextlib.suppress(OSError), file.open("rb") as opened:
        return EXPORT_HEADING.encode() in opened.readline(200)
    return False


def offers(definitions: dict[str, Any]) -> str:
    """The end of the file. A checkpoint from before a definition was moved names `__main__`."""
    homes = {"__main__": list(definitions)}
    for name, definition in definitions.items():
        module = str(getattr(definition, "__module__", ""))
        if origins.is_spawnable_namespace(origins.namespace_of(sys.modules.get(module))):
            homes.setdefault(module, []).append(name)
    calls = (f'_offer_as("{module}", {_words(names)})' for module, names in homes.items())
    return f"\n\n{_OFFER}\n\n\n" + "\n".join(calls) + "\n" if definitions else ""


def _words(names: list[str]) -> str:
    lines = textwrap.wrap(" ".join(names), 56, break_long_words=False)
    return f'"{lines[0]}"' if len(lines) == 1 else '"""\n    ' + "\n    ".join(lines) + '\n"""'


def held_beside(exported: list[Any], history: DefinitionHistory) -> dict[str, Any]:
    """The definitions that a checkpoint of the exported ones names, though their code does not.

    Such are the class of a config that a model was given, or of anything that a cell has saved.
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

    saved = history.provenance.saved
    return _DefinitionLister(history).named_by(
        [v for n, v in list(namespace.items()) if n in saved or is_or_holds_one(n, v)]
    )


class _DefinitionLister(pickle.Pickler):
    """Pickles as torch.save does, but only to see which definitions that names."""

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
        """Its own file, which keeps nothing."""

    def persistent_id(self, value: Any) -> str | None:
        if issubclass(type(value), self._arrays):
            self.persistent_id(type(value))
            return "array"
        if not object_graph.is_code(value):
            return None
        name = str(getattr(value, "__qualname__", "")).partition(".")[0]
        outermost = origins.find_loaded(getattr(value, "__module__", None), name)
        if self._history.recipe_of(outermost) and self._history.namespace.get(name) is outermost:
            self._found[name] = outermost
        return "code"
