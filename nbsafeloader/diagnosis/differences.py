"""Where two loads of the same batches disagree, and which of that is only chance."""

from __future__ import annotations

import enum
import reprlib
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from nbsafeloader.diagnosis.contents import Content, NoValue
from nbsafeloader.loaders.simulation.kinds import is_a

ROOT = "batch"
_SHOWN = 60
_SEQUENCES = (str, bytes, list)


class Aspect(enum.IntEnum):
    """Each can be compared only where those before it agree."""

    TYPE = enum.auto()
    FORM = enum.auto()
    VALUE = enum.auto()


@dataclass(frozen=True)
class Difference:
    """A path that differs, in the first batch where it does, with both values as short text."""

    path: str
    batch: int
    in_worker: str
    in_notebook: str


Place = tuple[str, Aspect]


def between(worker: Sequence[Content], notebook: Sequence[Content]) -> dict[Place, Difference]:
    """In the batches that both have."""
    found: dict[Place, Difference] = {}
    for number, batches in enumerate(zip(worker, notebook, strict=False)):
        for path, there, here in _pairs(*batches):
            if mismatch := _mismatch(there, here):
                aspect, *texts = mismatch
                found.setdefault((path, aspect), Difference(path, number, *texts))
    return found


def steady(found: Mapping[Place, Difference], unsteady: Iterable[Place]) -> list[Difference]:
    """One for each path, less those that differ between two loads in the notebook as well."""
    excused, by_path = set(unsteady), dict[str, Difference]()
    for place, difference in found.items():
        if not _is_excused(place, excused):
            by_path.setdefault(difference.path, difference)
    return list(by_path.values())


def has_value(batches: Iterable[Content]) -> bool:
    return any(
        here and not isinstance(here.value, NoValue)
        for batch in batches
        for _, _, here in _pairs(batch, batch)
    )


def shorten(text: str, most: int = _SHOWN) -> str:
    return text if len(text) <= most else f"{text[: most - 3]}..."


def _is_excused(place: Place, unsteady: set[Place]) -> bool:
    """Values that vary excuse no other shape. A type or a length that varies excuses its parts."""
    path, aspect = place
    holders = (path[:end] for end, letter in enumerate(path) if letter in ".[")
    return any((path, each) in unsteady for each in Aspect if each <= aspect) or any(
        (holder, each) in unsteady for holder in holders for each in (Aspect.TYPE, Aspect.FORM)
    )


def _pairs(first: Content, second: Content) -> Iterator[tuple[str, Content | None, Content | None]]:
    """What sits at the same path on both sides, in order. A circle is followed once."""
    seen: set[tuple[Content, Content]] = set()
    stack: list[tuple[str, Content | None, Content | None]] = [(ROOT, first, second)]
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


def _mismatch(one: Content | None, other: Content | None) -> tuple[Aspect, str, str] | None:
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


def _summary(content: Content | None) -> str:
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
