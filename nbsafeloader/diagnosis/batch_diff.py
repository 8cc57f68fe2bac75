"""Find where two runs of the same batches differ, for `compare()`.

`copy_batch` turns each batch into a tree of `BatchNode`s as it arrives, since a dataset may write
to the batch again. `find_differences` walks two such trees side by side.
"""

from __future__ import annotations

import copyreg
import dataclasses
import enum
import reprlib
import sys
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from nbsafeloader.base.objects import object_graph, origins
from nbsafeloader.diagnosis.reports import Difference
from nbsafeloader.loaders.simulation.copier import is_a

ROOT_PATH = "batch"
_CHARACTERS_SHOWN = 60  # of one value
_LONG_LIST = 32  # a longer list of numbers or texts counts as one value, as an array does
_SEQUENCES = (str, bytes, list)

_Parts = Iterable[tuple[str, Any]]  # an object's children, each with its step, such as ".x"


class Aspect(enum.IntEnum):
    """What can differ about an object. Each is compared only where those before it agree."""

    TYPE = enum.auto()
    FORM = enum.auto()
    VALUE = enum.auto()


DifferenceKey = tuple[str, Aspect]  # a path in a batch, and what differs there


class NoValue(enum.Enum):
    """Why a `BatchNode` has no value of its own to compare."""

    CONTAINER = enum.auto()
    ADDRESS = enum.auto()  # the id() of an object, which means nothing in another process


@dataclass(eq=False)
class BatchNode:
    """One object in a batch. `parts` is keyed by the step that leads to each, such as `['x']`."""

    type: str
    form: str = ""  # what must agree before values can be compared: dtype, shape, length
    value: Any = NoValue.CONTAINER
    parts: dict[str, BatchNode] = field(default_factory=dict)


def copy_batch(batch: Any, object_ids: Container[int] = ()) -> BatchNode:
    """Copy all that can be compared about a batch. Integers among `object_ids` are left out."""
    known: dict[int, tuple[BatchNode, Any]] = {}  # it keeps each object, so no id is used twice
    unfilled: list[tuple[BatchNode, _Parts]] = []

    def node_of(value: Any) -> BatchNode:
        if type(value) is int and value in object_ids:
            return BatchNode("int", value=NoValue.ADDRESS)
        if type(value) in object_graph.SCALAR_TYPES:
            return BatchNode(type(value).__name__, value=value)
        if id(value) not in known:
            form, own_value, parts = _unpack(value)
            node = BatchNode(_type_name(type(value)), form, own_value)
            known[id(value)] = node, value
            unfilled.append((node, parts))
        return known[id(value)][0]

    root = node_of(batch)
    for node, parts in unfilled:
        node.parts = {step: node_of(part) for step, part in parts}
    return root


def find_differences(
    worker: Sequence[BatchNode], notebook: Sequence[BatchNode]
) -> dict[DifferenceKey, Difference]:
    """Return the first difference of each path and aspect, in the batches that both sides have."""
    found: dict[DifferenceKey, Difference] = {}
    for number, batches in enumerate(zip(worker, notebook, strict=False)):
        for path, in_worker, in_notebook in _pairs(*batches):
            if mismatch := _mismatch(in_worker, in_notebook):
                aspect, *texts = mismatch
                found.setdefault((path, aspect), Difference(path, number, *texts))
    return found


def without_random(
    found: Mapping[DifferenceKey, Difference], random_keys: Iterable[DifferenceKey]
) -> list[Difference]:
    """Return one difference for each path, leaving out those that `random_keys` explain."""
    explanations, by_path = set(random_keys), dict[str, Difference]()
    for key, difference in found.items():
        if not _is_explained(key, explanations):
            by_path.setdefault(difference.path, difference)
    return list(by_path.values())


def has_any_value(batches: Iterable[BatchNode]) -> bool:
    """Whether the batches hold anything to compare besides types and shapes."""
    return any(
        node and not isinstance(node.value, NoValue)
        for batch in batches
        for _, _, node in _pairs(batch, batch)
    )


def shorten(text: str, most: int = _CHARACTERS_SHOWN) -> str:
    return text if len(text) <= most else f"{text[: most - 3]}..."


def _type_name(cls: type) -> str:
    is_plain = cls.__module__ in ("builtins", *origins.MAIN_NAMES)
    return cls.__qualname__ if is_plain else f"{cls.__module__}.{cls.__qualname__}"


def _unpack(value: Any) -> tuple[str, Any, _Parts]:
    """Return an object's form, a copy of its own value, and its children."""
    if is_a(value, "torch", "Tensor"):
        return _unpack_tensor(value)
    if is_a(value, "numpy", "ndarray") or is_a(value, "numpy", "generic"):
        return _unpack_array(value)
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
        _, own_value, parts = _unpack_array(value.to_numpy())
        labels = [(f".{name}", getattr(value, name, None)) for name in ("name", "index")]
        return f"{value.dtype}, shape {value.shape}", own_value, [*parts, *labels]
    if object_graph.is_code(value):
        return "", getattr(value, "__qualname__", value.__name__), ()
    if isinstance(value, enum.Enum):
        return "", value.name, ()
    return _unpack_object(value)


def _unpack_tensor(tensor: Any) -> tuple[str, Any, _Parts]:
    torch, parts = sys.modules["torch"], _attributes(tensor)
    if tensor.is_nested:
        form = f"{tensor.dtype}, length {tensor.size(0)}"
        return form, NoValue.CONTAINER, _items(tensor.unbind())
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


def _unpack_array(array: Any) -> tuple[str, Any, _Parts]:
    numpy, form = sys.modules["numpy"], f"{array.dtype}, shape {array.shape}"
    if is_a(array, "numpy.ma", "MaskedArray"):
        parts = [(".filled()", array.filled()), (".mask", numpy.ma.getmaskarray(array))]
        return form, NoValue.CONTAINER, parts
    if array.dtype.names:
        return form, NoValue.CONTAINER, [(f"[{name!r}]", array[name]) for name in array.dtype.names]
    if array.dtype.kind == "O":
        return form, *_unpack_sequence(list(array.flat), ".flat" * (array.ndim != 1))
    return form, numpy.array(array), ()


def _unpack_object(value: Any) -> tuple[str, Any, _Parts]:
    cls: Any = type(value)
    is_record = dataclasses.is_dataclass(cls) or origins.is_user_module(cls.__module__)
    # The attributes of a library's object include caches. Only its pickling knows which count.
    attributes = _attributes(value) if is_record else []
    if isinstance(value, Mapping):
        entries = [(f"[{key!r}]", part) for key, part in value.items()]
        return "", NoValue.CONTAINER, [*entries, *attributes]
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        fields = zip((f".{name}" for name in value._fields), value, strict=True)
        return "", NoValue.CONTAINER, [*fields, *attributes]
    if isinstance(value, (*object_graph.SEQUENCE_TYPES, set, frozenset)):
        items = sorted(value, key=repr) if isinstance(value, set | frozenset) else list(value)
        own_value, parts = _unpack_sequence(items)
        return f"length {len(items)}", own_value, [*parts, *attributes]
    if isinstance(value, bytearray):
        return "", bytes(value), attributes
    if attributes and not isinstance(value, str | bytes | int | float):
        return "", NoValue.CONTAINER, attributes
    if cls.__eq__ is not object.__eq__ and cls.__hash__ not in (None, object.__hash__):
        return "", value, attributes  # by convention it never changes: a date, a path, a fraction
    return "", NoValue.CONTAINER, _pickled_parts(value)


def _unpack_sequence(items: list[Any], prefix: str = "") -> tuple[Any, _Parts]:
    if len(items) > _LONG_LIST and object_graph.SCALAR_TYPES.issuperset(map(type, items)):
        return items, ()
    return NoValue.CONTAINER, _items(items, prefix)


def _items(items: Iterable[Any], prefix: str = "") -> _Parts:
    return [(f"{prefix}[{index}]", item) for index, item in enumerate(items)]


def _attributes(value: Any) -> list[tuple[str, Any]]:
    parts = object_graph.all_parts(value)
    return [(f".{name}", part) for (template, name), part in parts if template == ".{}"]


def _pickled_parts(value: Any) -> _Parts:
    """Return the parts that pickle would save of an object."""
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


def _is_explained(key: DifferenceKey, random_keys: set[DifferenceKey]) -> bool:
    """Whether a difference may be chance, given what varies between loads in the notebook.

    Random values do not explain another shape. A random type or form explains all parts within.
    """
    path, aspect = key
    ancestors = (path[:end] for end, letter in enumerate(path) if letter in ".[")
    return any((path, each) in random_keys for each in Aspect if each <= aspect) or any(
        (ancestor, each) in random_keys
        for ancestor in ancestors
        for each in (Aspect.TYPE, Aspect.FORM)
    )


def _pairs(
    first: BatchNode, second: BatchNode
) -> Iterator[tuple[str, BatchNode | None, BatchNode | None]]:
    """Yield each path with the node on each side, depth first. A cycle is followed only once."""
    seen: set[tuple[BatchNode, BatchNode]] = set()
    stack: list[tuple[str, BatchNode | None, BatchNode | None]] = [(ROOT_PATH, first, second)]
    while stack:
        path, one, other = pair = stack.pop()
        if not (one and other):
            yield pair
        elif (one, other) not in seen:
            seen.add((one, other))
            yield pair
            if (one.type, one.form) == (other.type, other.form):
                steps = reversed({**one.parts, **other.parts})
                stack += [
                    (path + shorten(step), one.parts.get(step), other.parts.get(step))
                    for step in steps
                ]


def _mismatch(one: BatchNode | None, other: BatchNode | None) -> tuple[Aspect, str, str] | None:
    """Return the first aspect in which two nodes differ, with a text for each, or None."""
    if not (one and other) or one.type != other.type:
        return Aspect.TYPE, _summary(one), _summary(other)
    if one.form != other.form:
        return Aspect.FORM, _summary(one), _summary(other)
    if other.value is NoValue.ADDRESS:
        return None
    if type(one.value) is not type(other.value):
        return Aspect.VALUE, _summary(one), _summary(other)
    texts = _show_if_unequal(one.value, other.value)
    return (Aspect.VALUE, *texts) if texts else None


def _show_if_unequal(one: Any, other: Any) -> tuple[str, str] | None:
    """Return a short text for each of two values of one type, or None if they are equal."""
    if is_a(one, "torch", "Tensor") or is_a(one, "numpy", "ndarray"):
        return _show_unequal_arrays(one, other)
    if type(one) in _SEQUENCES and max(len(one), len(other)) > _CHARACTERS_SHOWN // 2:
        return _show_unequal_sequences(one, other)
    return None if _is_same(one, other) else (_show(one), _show(other))


def _show_unequal_arrays(one: Any, other: Any) -> tuple[str, str] | None:
    first, second = one.reshape(-1), other.reshape(-1)
    differs = (first != second) & ((first == first) | (second == second))  # NaN equals NaN
    if not (count := int(differs.sum())):
        return None
    if is_a(differs, "torch", "Tensor"):
        differs = differs.to(sys.modules["torch"].uint8)
    offset = rest = int(differs.argmax())
    index: list[int] = []
    for size in reversed(one.shape):
        rest, position = divmod(rest, size)
        index.insert(0, position)
    where = f" at {index} ({count} of {len(first)} differ)" if index else ""
    return _show(first[offset].item()) + where, _show(second[offset].item()) + where


def _show_unequal_sequences(one: Any, other: Any) -> tuple[str, str] | None:
    """Show two long sequences from their first unequal item."""
    if type(one) is not list and one == other:
        return None
    pairs = enumerate(zip(one, other, strict=False))
    start = next((n for n, pair in pairs if not _is_same(*pair)), min(len(one), len(other)))
    if start == len(one) == len(other):
        return None
    shown, where = slice(start, start + _CHARACTERS_SHOWN), f" from [{start}]"
    return _show(one[shown]) + where, _show(other[shown]) + where


def _is_same(one: Any, other: Any) -> bool:
    if one is other or type(one) is not type(other):
        return one is other
    try:
        return bool(one == other or (one != one and other != other))
    except Exception:  # == has given an array, or has raised
        return repr(one) == repr(other)


def _summary(node: BatchNode | None) -> str:
    if node is None:
        return "missing"
    if node.form or isinstance(node.value, NoValue):
        return ", ".join(filter(None, (node.type, shorten(node.form, 2 * _CHARACTERS_SHOWN))))
    return f"{_show(node.value)} ({node.type})"


def _show(value: Any) -> str:
    if type(value) is int and value.bit_length() > 4 * _CHARACTERS_SHOWN:
        return shorten(hex(value))  # Python refuses to write a very long integer in decimal
    short = reprlib.Repr()
    short.maxstring = short.maxother = short.maxlong = _CHARACTERS_SHOWN
    return shorten(short.repr(value))
