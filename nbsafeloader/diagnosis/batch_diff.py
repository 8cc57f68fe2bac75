"""What a batch holds, copied out as it arrives, since a dataset may write to it again.

Where two loads of the same batches disagree, and which of that is only chance.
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
from nbsafeloader.base.stable_names import stable_name
from nbsafeloader.loaders.simulation.copier import is_a

_LONG_LIST = 32  # a longer one of numbers or text is one value, like an array

Parts = Iterable[tuple[str, Any]]


class NoValue(enum.Enum):
    CONTAINER = enum.auto()
    ADDRESS = enum.auto()  # the id() of an object, which means nothing in another process


@dataclass(eq=False)
class BatchNode:
    """One object in a batch. `parts` is keyed by the step that leads to each, such as `['x']`."""

    type: str
    form: str = ""  # what must agree before values can be compared: dtype, shape, length
    value: Any = NoValue.CONTAINER
    parts: dict[str, BatchNode] = field(default_factory=dict)


def copy_batch(batch: Any, addresses: Container[int] = ()) -> BatchNode:
    known: dict[int, tuple[BatchNode, Any]] = {}  # it keeps each object, so no id is used twice
    unopened: list[tuple[BatchNode, Parts]] = []

    def content_of(value: Any) -> BatchNode:
        if type(value) is int and value in addresses:
            return BatchNode("int", value=NoValue.ADDRESS)
        if type(value) in object_graph.SCALAR_TYPES:
            return BatchNode(type(value).__name__, value=value)
        if id(value) not in known:
            form, own_value, parts = _open(value)
            content = BatchNode(_name_of(type(value)), form, own_value)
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
    if object_graph.is_code(value):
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
    if isinstance(value, (*object_graph.SEQUENCE_TYPES, set, frozenset)):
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
    if len(items) > _LONG_LIST and object_graph.SCALAR_TYPES.issuperset(map(type, items)):
        return items, ()
    return NoValue.CONTAINER, _items(items, prefix)


def _items(items: Iterable[Any], prefix: str = "") -> Parts:
    return [(f"{prefix}[{index}]", item) for index, item in enumerate(items)]


def _attributes(value: Any) -> list[tuple[str, Any]]:
    return [
        (f".{name}", part) for (form, name), part in object_graph.all_parts(value) if form == ".{}"
    ]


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


ROOT = "batch"
_SHOWN = 60
_SEQUENCES = (str, bytes, list)


class Aspect(enum.IntEnum):
    """Each can be compared only where those before it agree."""

    TYPE = enum.auto()
    FORM = enum.auto()
    VALUE = enum.auto()


@stable_name
@dataclass(frozen=True)
class Difference:
    """A path that differs, in the first batch where it does, with both values as short text."""

    path: str
    batch: int
    in_worker: str
    in_notebook: str


DifferenceKey = tuple[str, Aspect]


def find_differences(
    worker: Sequence[BatchNode], notebook: Sequence[BatchNode]
) -> dict[DifferenceKey, Difference]:
    """In the batches that both have."""
    found: dict[DifferenceKey, Difference] = {}
    for number, batches in enumerate(zip(worker, notebook, strict=False)):
        for path, there, here in _pairs(*batches):
            if mismatch := _mismatch(there, here):
                aspect, *texts = mismatch
                found.setdefault((path, aspect), Difference(path, number, *texts))
    return found


def without_random(
    found: Mapping[DifferenceKey, Difference], unsteady: Iterable[DifferenceKey]
) -> list[Difference]:
    """One for each path, less those that differ between two loads in the notebook as well."""
    excused, by_path = set(unsteady), dict[str, Difference]()
    for place, difference in found.items():
        if not _is_excused(place, excused):
            by_path.setdefault(difference.path, difference)
    return list(by_path.values())


def has_value(batches: Iterable[BatchNode]) -> bool:
    return any(
        here and not isinstance(here.value, NoValue)
        for batch in batches
        for _, _, here in _pairs(batch, batch)
    )


def shorten(text: str, most: int = _SHOWN) -> str:
    return text if len(text) <= most else f"{text[: most - 3]}..."


def _is_excused(place: DifferenceKey, unsteady: set[DifferenceKey]) -> bool:
    """Values that vary excuse no other shape. A type or a length that varies excuses its parts."""
    path, aspect = place
    holders = (path[:end] for end, letter in enumerate(path) if letter in ".[")
    return any((path, each) in unsteady for each in Aspect if each <= aspect) or any(
        (holder, each) in unsteady for holder in holders for each in (Aspect.TYPE, Aspect.FORM)
    )


def _pairs(
    first: BatchNode, second: BatchNode
) -> Iterator[tuple[str, BatchNode | None, BatchNode | None]]:
    """What sits at the same path on both sides, in order. A circle is followed once."""
    seen: set[tuple[BatchNode, BatchNode]] = set()
    stack: list[tuple[str, BatchNode | None, BatchNode | None]] = [(ROOT, first, second)]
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
    if not (one and other) or one.type != other.type:
        return Aspect.TYPE, _summary(one), _summary(other)
    if one.form != other.form:
        return Aspect.FORM, _summary(one), _summary(other)
    if other.value is NoValue.ADDRESS:
        return None
    if type(one.value) is not type(other.value):
        return Aspect.VALUE, _summary(one), _summary(other)
    texts = _unequal(one.value, other.value)
    return (Aspect.VALUE, *texts) if texts else None


def _unequal(one: Any, other: Any) -> tuple[str, str] | None:
    if _is_array(one):
        return _unequal_arrays(one, other)
    if type(one) in _SEQUENCES and max(len(one), len(other)) > _SHOWN // 2:
        return _unequal_sequences(one, other)
    return None if _is_same(one, other) else (_show(one), _show(other))


def _unequal_arrays(one: Any, other: Any) -> tuple[str, str] | None:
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


def _unequal_sequences(one: Any, other: Any) -> tuple[str, str] | None:
    """Long ones are shown from where they part."""
    if type(one) is not list and one == other:
        return None
    pairs = enumerate(zip(one, other, strict=False))
    start = next((n for n, pair in pairs if not _is_same(*pair)), min(len(one), len(other)))
    if start == len(one) == len(other):
        return None
    shown, where = slice(start, start + _SHOWN), f" from [{start}]"
    return _show(one[shown]) + where, _show(other[shown]) + where


def _is_same(one: Any, other: Any) -> bool:
    if one is other or type(one) is not type(other):
        return one is other
    try:
        return bool(one == other or (one != one and other != other))
    except Exception:  # its == gives an array, or refuses
        return repr(one) == repr(other)


def _is_array(value: Any) -> bool:
    return is_a(value, "torch", "Tensor") or is_a(value, "numpy", "ndarray")


def _summary(content: BatchNode | None) -> str:
    if content is None:
        return "missing"
    if content.form or isinstance(content.value, NoValue):
        return ", ".join(filter(None, (content.type, shorten(content.form, 2 * _SHOWN))))
    return f"{_show(content.value)} ({content.type})"


def _show(value: Any) -> str:
    if type(value) is int and value.bit_length() > 4 * _SHOWN:
        return shorten(hex(value))  # Python refuses to write a very long one in decimal
    short = reprlib.Repr()
    short.maxstring = short.maxother = short.maxlong = _SHOWN
    return shorten(short.repr(value))
