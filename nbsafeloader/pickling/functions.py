"""Take a function apart in the sender, and rebuild it in the receiver.

A function is created empty and filled afterwards, since its defaults or its closure may refer to
it. `DefinitionWriter.reduce_function` puts the pieces in order.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import re
import sys
from types import CellType, CodeType, FunctionType
from typing import Any

from nbsafeloader.base.objects import origins
from nbsafeloader.pickling import job_state

_ATTRIBUTES = (
    "__name__",
    "__qualname__",
    "__module__",
    "__doc__",
    "__defaults__",
    "__kwdefaults__",
)


def has_user_globals(function: FunctionType) -> bool:
    """Whether its globals must be sent. The receiver gets a library's by importing it."""
    module = origins.module_with_globals(function.__globals__)
    return module is None or origins.is_user_module(module)


def attributes_of(function: FunctionType) -> dict[str, Any]:
    attributes = {name: getattr(function, name) for name in _ATTRIBUTES}
    attributes.update(__annotations__=annotations_of(function), __dict__={**vars(function)})
    return attributes


def cell_contents(function: FunctionType) -> dict[int, Any]:
    """Return the values in the function's closure, by position."""
    contents = {}
    for index, cell in enumerate(function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # the variable has not been assigned yet
            contents[index] = cell.cell_contents
    return contents


def annotations_of(definition: Any) -> dict[str, Any]:
    if sys.version_info >= (3, 14):
        import annotationlib

        try:
            return annotationlib.get_annotations(definition)
        except Exception:  # annotations are evaluated late, and may name what does not exist
            return annotationlib.get_annotations(definition, format=annotationlib.Format.STRING)
    if isinstance(definition, type):
        return dict(vars(definition).get("__annotations__", {}))
    return dict(definition.__annotations__)


def names_in_annotations(annotations: dict[str, Any]) -> list[str]:
    """List the names in quoted annotations. dataclasses and TorchScript look them up as globals."""
    quoted = " ".join(text for text in annotations.values() if type(text) is str)
    return re.findall(r"(?<![\w.])\w+", quoted)


def make_function(
    token: str | None,
    code: CodeType,
    namespace: dict[str, Any],
    closure: tuple[CellType, ...] | None,
) -> Any:
    """Return the function that has this token, or else a blank one for `fill_function`."""
    known = job_state.current().definitions
    if (function := known.get(token)) is None:
        namespace.setdefault("__builtins__", builtins)  # C code that imports looks for it
        function = FunctionType(code, namespace, closure=closure)
        known.blank.add(id(function))
        if token:
            known.add(token, function)
    return function


def fill_function(function: Any, attributes: dict[str, Any], contents: dict[int, Any]) -> None:
    """Set the attributes and the closure of a blank function. Any other is left as it is."""
    if id(function) in (blank := job_state.current().definitions.blank):
        blank.remove(id(function))
        for name, value in attributes.items():
            setattr(function, name, value)
        for index, value in contents.items():
            function.__closure__[index].cell_contents = value


def make_cell() -> CellType:
    return CellType()


def function_naming_globals(namespace: dict[str, Any], names: tuple[str, ...]) -> FunctionType:
    """Make a function that returns a list of these globals. A name may have dots.

    A message brings globals along by sending such a function.
    """
    return FunctionType(_code_naming(namespace["__name__"], names), namespace)


@functools.lru_cache(maxsize=64)
def _code_naming(_module: str, names: tuple[str, ...]) -> CodeType:
    """Return one code object for each module and names, since globals are pickled once for each."""
    code: CodeType = eval(f"lambda: [{', '.join(names)}]").__code__
    return code
