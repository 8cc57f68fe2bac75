"""`%nbsafeloader export`: write definitions as a file that stands alone, and report on it.

Beyond what composer.py writes, an export has all that it takes for the notebook's checkpoints to
load. It is refused if it would hold the value of an environment variable, which may be a secret.
"""

from __future__ import annotations

import ast
import contextlib
import itertools
import os
import pickle
import re
import sys
import tempfile
import textwrap
from collections.abc import Iterable
from pathlib import Path, PurePath
from typing import Any

from nbsafeloader.base import temp
from nbsafeloader.base.errors import format_listing, print_notice
from nbsafeloader.base.objects import object_graph, origins
from nbsafeloader.spawnable import composer, statements
from nbsafeloader.spawnable.composer import ComposedFile, FrozenValue
from nbsafeloader.spawnable.history import DefinitionHistory
from nbsafeloader.spawnable.modules import DEFAULT_MODULE, EXPORT_HEADING, BadRequest, is_an_export
from nbsafeloader.spawnable.provenance import SHORTEST_SECRET, ExportHints
from nbsafeloader.spawnable.uses import ANY_VARIABLE, COMMAND_LINE

_PARTS_FOR_CLASSES, _PARTS_FOR_TEXTS = 2000, 300  # how many of a value's parts are searched
_NAME_OF_A_SECRET = re.compile("KEY|TOKEN(?!IZ)|SECRET|PASS|CRED|AUTH|(^|_)PIN$", re.IGNORECASE)
_SHORT_SECRET_LENGTHS = range(4, SHORTEST_SECRET)
_NAME_OF_A_SYSTEM_FOLDER = re.compile("HOME|CACHE|APPDATA|PWD|PREFIX|PYTHON|^PATH$")
_LEAK_MESSAGE = (
    "Nothing was written, because the file would hold the value of an environment variable, which "
    "may be a secret.\n{}\nThe file cannot compute that global again on import, because a loop, "
    "random numbers or a library call went into it. Add the secret on a line of its own, after "
    "that code, as in cfg['token'] = os.environ['TOKEN']. Or create the value inside the function "
    "that uses it."
)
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


def export(history: DefinitionHistory, roots: dict[str, Any], path: Path, force: bool) -> str:
    """Write the file for the globals `roots`, with its pickles, and return the report.

    If this raises BadRequest, nothing has been written.
    """
    while True:  # until the file has all the definitions that checkpoints may name
        composed = composer.compose(
            history, roots, path.stem, EXPORT_HEADING, recompute_settings=True
        )
        definitions = {n: each for n, each in composed.code.items() if history.name_of(each) == n}
        held = _definitions_in_checkpoints(definitions.values(), history)
        if held.keys() <= definitions.keys() | roots.keys():
            break
        roots = held | roots
    source = composed.text + _offer_statements(definitions)
    if leaks := _find_leaks(composed, history.provenance.hints):
        lines = (f"  {name} comes from {_listed(sorted(each))}" for name, each in leaks.items())
        raise BadRequest(_LEAK_MESSAGE.format("\n".join(lines)))
    if f"\nfrom {path.stem} import " in source:
        raise BadRequest(
            f"The notebook has imported some of these definitions from {path.name}, so exporting "
            "would overwrite their source. Run the cells that define them, or export to another "
            "file."
        )
    files = {path.with_name(name): content for name, content in composed.dependencies.files.items()}
    files[path] = source.encode()  # last, so that what it reads is there
    for file in reversed(files):  # so an error names the file that was typed, before any pickle
        if file.is_dir() or not file.parent.is_dir():
            raise BadRequest(f"{file} is a folder, or is in a folder that does not exist.")
        if os.path.lexists(file) and not force:
            raise BadRequest(f"{file} exists. Add --force to replace it.")
    dropped = _defined_in(path) - definitions.keys()
    for file, content in files.items():
        temp.write_atomically(file.resolve(), content)
    if problems := composed.problems.values():
        print_notice(format_listing(f"{path.name} may not work as it is", problems))
    return _report(composed, [*reversed(files)], definitions, dropped)


def _defined_in(path: Path) -> set[str]:
    """Return the public definitions in an earlier export at this path."""
    if not is_an_export(path):
        return set()
    found = statements.parse_cell(path.read_text("utf-8", "replace")).statements
    return {each.name for each in found if each.is_definition and not each.name.startswith("_")}


def _report(
    composed: ComposedFile, files: list[Path], definitions: Iterable[str], dropped: set[str]
) -> str:
    """Say what was written, and what became of the values that the definitions use."""
    deps = composed.dependencies
    steps = [step for step in map(composer.step_of, deps.inputs) if step.machine_queries]
    steps.sort(key=lambda step: step.order)
    used = {*deps.final, *definitions}.union(*deps.inputs.values())
    rows = {
        "Definitions": definitions,
        "No longer in the file": sorted(dropped),
        "Computed again on import": [n for step in steps for n in sorted(used & {*step.outputs})],
        "Environment variables that those read": sorted(
            {v for s in steps for v in s.uses.variables} - {ANY_VARIABLE}
        ),
        "Saved with their present values": [each.name for each in composed.frozen],
        "Moved to the device on import": deps.devices,
        "Saved, although they depend on this machine": [
            f"{name} ({_listed(sorted(asked))})"
            for name, step in deps.frozen_from_machine
            if name not in deps.devices and (asked := step.machine_queries - {COMMAND_LINE})
        ],
        "Saved values that hold a local path": [
            f"{each.name} ({path})"
            for each in composed.frozen
            if (path := next(filter(_is_a_local_path, _texts_in(each)), None))
        ],
    }
    lines = [f"  {title}: {_listed(names)}" for title, names in rows.items() if names]
    if not files[0].stem.isidentifier() or files[0].stem in sys.stdlib_module_names:
        lines.append(
            f"  Rename {files[0].name}: `import {files[0].stem}` would fail, or would import a "
            "module of Python's own."
        )
    return "\n".join([f"Wrote {_listed(map(str, files))}", *lines])


def _is_a_local_path(text: str) -> bool:
    """Return whether a text is a path that exists, or an absolute path.

    An absolute path need not exist yet, as that of a checkpoint may not.
    """
    is_absolute = os.path.isabs(text) and len(PurePath(text).parts) > 2 and "\n" not in text
    return is_absolute or (len(text) > 1 and os.path.exists(os.path.expanduser(text)))


def _listed(names: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(names))


def _offer_statements(definitions: dict[str, Any]) -> str:
    """Return the end of an export, which offers its definitions under their notebook modules.

    All are offered under `__main__`, since a checkpoint may be from before a definition was moved.
    """
    by_module = {"__main__": list(definitions)}
    for name, definition in definitions.items():
        module = str(getattr(definition, "__module__", ""))
        if origins.is_spawnable_namespace(origins.namespace_of(sys.modules.get(module))):
            by_module.setdefault(module, []).append(name)
    text = f"\n\n{_OFFER_FUNCTION}\n\n\n"
    for module, names in by_module.items():
        lines = textwrap.wrap(" ".join(names), 56, break_long_words=False)
        listed = "\n    ".join(lines)
        literal = f'"{listed}"' if len(lines) == 1 else f'"""\n    {listed}\n"""'
        text += f'_offer_as("{module}", {literal})\n'
    return text if definitions else ""


def _definitions_in_checkpoints(
    exported: Iterable[Any], history: DefinitionHistory
) -> dict[str, Any]:
    """Return the definitions that checkpoints may name, though the exported code does not.

    Examples are the class of a config that a model holds, and of anything that a cell has saved.
    """
    namespace, wanted = history.namespace, {*map(id, exported)}
    model = origins.find_loaded("torch.nn", "Module") or ()

    def is_or_holds_one(name: str, value: Any) -> bool:
        may_hold_one = id(type(value)) in wanted or issubclass(type(value), model)
        if name.startswith("_") or not may_hold_one:
            return False
        nearby = object_graph.nearest_objects({"": value}, _PARTS_FOR_CLASSES, through_code=False)
        return not wanted.isdisjoint(map(id, map(type, nearby)))

    lister = _DefinitionLister(history)
    for name, value in list(namespace.items()):
        if name in history.provenance.hints.saved or is_or_holds_one(name, value):
            with contextlib.suppress(Exception):  # then no checkpoint holds it
                lister.dump(value)
    return lister.found


class _DefinitionLister(pickle.Pickler):
    """Pickles as torch.save does, but only to see which definitions the pickle names."""

    def __init__(self, history: DefinitionHistory) -> None:
        super().__init__(self)
        self._history, self.found = history, dict[str, Any]()
        self._arrays = (
            origins.find_loaded("torch", "Tensor") or (),
            origins.find_loaded("numpy", "ndarray") or (),
        )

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
            self.found[name] = outermost
        return "code"


def _find_leaks(composed: ComposedFile, hints: ExportHints) -> dict[str, set[str]]:
    """Return, for each global that would leak any, the names of the variables.

    provenance.py traced which variables went into each global. But a library may read a variable
    unseen, so the frozen text and pickles are also searched for the values.
    """
    leaks: dict[str, set[str]] = {}
    traced_paths: dict[str, dict[str, str]] = {}
    for name, step in composed.dependencies.frozen_from_machine:
        for variable, value in step.variables.items():
            if os.path.exists(value):  # what was read from there is data, unless it has the path
                traced_paths.setdefault(name, {})[value] = variable
            else:
                leaks.setdefault(name, set()).add(variable)
    suspects = _suspects(hints)
    for frozen in composed.frozen:
        pickled = composed.dependencies.files.get(frozen.file or "")
        paths = traced_paths.get(re.split(r"\W", frozen.name)[0], {})
        if found := _variables_in(frozen, pickled, suspects | paths, hints):
            leaks.setdefault(frozen.name, set()).update(found)
    return {name: (found - {ANY_VARIABLE}) or found for name, found in leaks.items()}


def _variables_in(
    frozen: FrozenValue, pickled: bytes | None, suspects: dict[str, str], hints: ExportHints
) -> set[str]:
    """Return the variables whose values a frozen value holds, whole or in part."""
    content, texts = pickled or frozen.text.encode(errors="replace"), _texts_in(frozen)
    # A short secret would be found by chance inside other text, so it must be a whole string.
    found = {
        variable
        for variable, value in os.environ.items()
        if _NAME_OF_A_SECRET.search(variable)
        and len(value) in _SHORT_SECRET_LENGTHS
        and value in texts
    }
    pieces = [text for text in texts if _is_distinctive(text) and not hints.was_typed(text)]
    for value, variable in suspects.items():
        holds_a_piece = not _is_a_path(value) and any(piece in value for piece in pieces)
        if holds_a_piece or any(form in content for form in _forms_of(value)):
            found.add(variable)
    return found


def _suspects(hints: ExportHints) -> dict[str, str]:
    """Return the values to search for, each with the name of its variable.

    A library may have read any variable, but some values are so ordinary that a match means
    nothing.
    """
    found = {
        value: name
        for name, value in os.environ.items()
        if _NAME_OF_A_SECRET.search(name)
        or (_is_distinctive(value) and not _is_system_folder(name, value))
    }
    return {
        value: name
        for value, name in (found | hints.variables_read).items()
        if len(value) >= SHORTEST_SECRET and not hints.was_typed(value)
    }


def _is_distinctive(text: str) -> bool:
    """Return whether a text is too long and unlike a word to appear by chance."""
    return len(text) >= SHORTEST_SECRET and not re.fullmatch(r"[A-Za-z_-]+", text)


def _is_a_path(value: str) -> bool:
    return any(map(os.path.exists, value.split(os.pathsep)))


def _is_system_folder(name: str, value: str) -> bool:
    """Return whether a variable names a folder such as HOME, with which many paths begin.

    They do so whether or not anything has read the variable.
    """
    usual = os.getcwd(), os.path.expanduser("~"), sys.prefix, tempfile.gettempdir()
    is_usual = any(each.startswith(value) for each in usual)
    return bool(is_usual or _NAME_OF_A_SYSTEM_FOLDER.search(name)) and _is_a_path(value)


def _forms_of(value: str) -> set[bytes]:
    """Return the value's bytes as a pickle, a literal or a NumPy array of text would hold them."""
    escaped = repr(value)[1:-1], repr(os.fsencode(value))[2:-1]
    wide = value.encode("utf-32-le", "replace")
    return {wide, *(text.encode(errors="replace") for text in (value, *escaped))}


def _texts_in(frozen: FrozenValue) -> list[str]:
    """Return the strings and paths in a frozen value. Of a pickled one, only the nearest."""
    if frozen.file:
        most = _PARTS_FOR_TEXTS
        parts = object_graph.nearest_objects({"": frozen.value}, most, through_code=False)
        held = (itertools.islice(object_graph.all_parts(each, most), most) for each in parts)
        parts += [part for each in held for _, part in each]
    else:
        parts = [n.value for n in ast.walk(ast.parse(frozen.text)) if isinstance(n, ast.Constant)]
    return [str(part) for part in parts if issubclass(type(part), str | PurePath)]
