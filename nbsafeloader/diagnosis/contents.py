"""What a batch holds, copied out as it arrives, since a dataset may write to it again."""

from __future__ import annotations

import copyreg
import dataclasses
import enum
import sys
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from nbsafeloader.loaders.simulation.kinds import is_a
from nbsafeloader.objects import origins, paths

_LONG_LIST = 32  # a longer one of numbers or text is one value, like an array

Parts = Iterable[tuple[str, Any]]


class NoValue(enum.Enum):
    CONTAINER = enum.auto()
    ADDRESS = enum.auto()  # the id() of an object, which means nothing in another process


@dataclass(eq=False)
class Content:
    """One object in a batch. `parts` is keyed by the step that leads to each, such as `['x']`."""

    type: str
    form: str = ""  # what must agree before values can be compared: dtype, shape, length
    value: Any = NoValue.CONTAINER
    parts: dict[str, Content] = field(default_factory=dict)


def read(batch: Any, addresses: Container[int] = ()) -> Content:
    known: dict[int, tuple[Content, Any]] = {}  # it keeps each object, so no id is used twice
    unopened: list[tuple[Content, Parts]] = []

    def content_of(value: Any) -> Content:
        if type(value) is int and value in addresses:
            return Content("int", value=NoValue.ADDRESS)
        if type(value) in paths.ATOMS:
            return Content(type(value).__name__, value=value)
        if id(value) not in known:
            form, own_value, parts = _open(value)
            content = Content(_name_of(type(value)), form, own_value)
            known[id(value)] = content, value
            unopened.append((content, parts))
        return known[id(value)][0]

    root = content_of(batch)
    for content, parts in unopened:
        content.parts = {step: content_of(part) for step, part in parts}
    return root


def _name_of(kind: type) -> str:
    is_plain = kind.__module__ in ("builtins", *origins.MAIN_NAMES)
    return kind.__qualname__ if is_plain else f"{kind.__module__}.{kind.__qualname__}"


def _open(value: Any) -> tuple[str, Any, Parts]:
    """Its form, its own value and its parts."""
    if is_a(value, "torch", "Tensor"):
        return _open_tensor(value)
    if is_a(value, "numpy", "ndarray") or is_a(value, "numpy", "generic"):
        return _open_array(value)
    if is_a(value, "PIL.Image", "Image"):
        form = f"mode {value.mode}, size {value.size}"
        return form, value.tobytes(), [(".getpalette()", value.getpalette())]
    if is_a(value, "pandas", "DataFrame"):
        columns = [(f"[{name!r}]", column) for name, column in value.items()]
        if not value.columns.is_unique:
            columns = [(f".iloc[:, {n}]", column) for n, (_, column) in enumerate(columns)]
        labels = [(".columns", value.columns), (".index", value.index)]
        return f"shape {value.shape}", NoValue.CONTAINER, [*labels, *columns]
    if is_a(value, "pandas", "Series") or is_a(value, "pandas", "Index"):
        _, own_value, parts = _open_array(value.to_numpy())
        labels = [(f".{name}", getattr(value, name, None)) for name in ("name", "index")]
        return f"{value.dtype}, shape {value.shape}", own_value, [*parts, *labels]
    if paths.is_code(value):
        return "", getattr(value, "__qualname__", value.__name__), ()
    if isinstance(value, enum.Enum):
        return "", value.name, ()
    return _open_object(value)


def _open_tensor(tensor: Any) -> tuple[str, Any, Parts]:
    torch, parts = sys.modules["torch"], _attributes(tensor)
    if tensor.is_nested:
        return (
            f"{tensor.dtype}, length {tensor.size(0)}",
            NoValue.CONTAINER,
            _items(tensor.unbind()),
        )
    form = f"{tensor.dtype}, shape {tuple(tensor.shape)}"
    form += f", on {tensor.device}" * (not tensor.is_cpu) + ", requires_grad" * tensor.requires_grad
    if tensor.is_meta:
        return form, NoValue.CONTAINER, parts
    if tensor.layout is not torch.strided:
        entries = tensor.detach().to_sparse_coo().coalesce()
        parts += [(".indices()", entries.indices()), (".values()", entries.values())]
        return f"{form}, {tensor.layout}", NoValue.CONTAINER, parts
    plain = tensor.as_subclass(torch.Tensor).detach().cpu()
    return form, plain.dequantize() if plain.is_quantized else plain.clone(), parts


def _open_array(array: Any) -> tuple[str, Any, Parts]:
    numpy, form = sys.modules["numpy"], f"{array.dtype}, shape {array.shape}"
    if is_a(array, "numpy.ma", "MaskedArray"):
        parts = [(".filled()", array.filled()), (".mask", numpy.ma.getmaskarray(array))]
        return form, NoValue.CONTAINER, parts
    if array.dtype.names:
        return form, NoValue.CONTAINER, [(f"[{name!r}]", array[name]) for name in array.dtype.names]
    if array.dtype.kind == "O":
        return form, *_open_sequence(list(array.flat), ".flat" * (array.ndim != 1))
    return form, numpy.array(array), ()


def _open_object(value: Any) -> tuple[str, Any, Parts]:
    kind: Any = type(value)
    is_record = dataclasses.is_dataclass(kind) or origins.is_user_module(kind.__module__)
    # A library's attributes include its caches, so only its pickling knows which of them count.
    attributes = _attributes(value) if is_record else []
    if isinstance(value, Mapping):
        entries = [(f"[{key!r}]", part) for key, part in value.items()]
        return "", NoValue.CONTAINER, [*entries, *attributes]
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        fields = zip((f".{name}" for name in value._fields), value, strict=True)
        return "", NoValue.CONTAINER, [*fields, *attributes]
    if isinstance(value, (*paths.SEQUENCES, set, frozenset)):
        items = sorted(value, key=repr) if isinstance(value, set | frozenset) else list(value)
        own_value, parts = _open_sequence(items)
        return f"length {len(items)}", own_value, [*parts, *attributes]
    if isinstance(value, bytearray):
        return "", bytes(value), attributes
    if attributes and not isinstance(value, str | bytes | int | float):
        return "", NoValue.CONTAINER, attributes
    if kind.__eq__ is not object.__eq__ and kind.__hash__ not in (None, object.__hash__):
        return "", value, attributes  # by convention it never changes: a date, a path, a fraction
    return "", NoValue.CONTAINER, _pickled_parts(value)


def _open_sequence(items: list[Any], prefix: str = "") -> tuple[Any, Parts]:
    if len(items) > _LONG_LIST and paths.ATOMS.issuperset(map(type, items)):
        return items, ()
    return NoValue.CONTAINER, _items(items, prefix)


def _items(items: Iterable[Any], prefix: str = "") -> Parts:
    return [(f"{prefix}[{index}]", item) for index, item in enumerate(items)]


def _attributes(value: Any) -> list[tuple[str, Any]]:
    return [(f".{name}", part) for (form, name), part in paths.all_parts(value) if form == ".{}"]


def _pickled_parts(value: Any) -> Parts:
    reducer = copyreg.dispatch_table.get(type(value))
    try:
        reduced: Any = reducer(value) if reducer else value.__reduce_ex__(4)
    except Exception:  # then only its type and attributes can be compared
        return _attributes(value)
    if isinstance(reduced, str):
        return [(".__reduce__()", reduced)]
    arguments, state, items, entries = (list(reduced) + [None] * 3)[1:5]
    parts = [(".__reduce__()[1]", arguments), *_items(items or ())]
    parts += [(f"[{key!r}]", part) for key, part in entries or ()]
    if isinstance(state, dict):
        return [*parts, *((f".{name}", part) for name, part in state.items())]
    return [*parts, (".__getstate__()", state)]
