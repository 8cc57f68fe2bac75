"""Copy an object graph past its pickling hooks, which may lose state or run the user's code."""

from __future__ import annotations

import collections
import functools
import operator
import sys
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from nbsafeloader.base import collector
from nbsafeloader.loaders.simulation.kinds import CONTAINERS, Kind, Kinds, is_a
from nbsafeloader.objects import attributes, origins, paths
from nbsafeloader.shipping.code import classes
from nbsafeloader.shipping.state import parts


class Copier:
    """One copying. It copies containers and instances, and shares what it cannot copy exactly.

    Each copy starts empty and is filled later, so the nearest objects come first, and no chain is
    too long.
    """

    def __init__(self, copy_array: Callable[[Any], Any]) -> None:
        """`copy_array` gives an array or a tensor, which need not have its attributes."""
        self._copy_array, self._kinds = copy_array, Kinds()
        self._copies: dict[int, Any] = {}
        self._originals: list[Any] = []  # so that no id is used twice
        self._unfilled: collections.deque[tuple[Any, ...]] = collections.deque()
        self._last: list[tuple[Any, ...]] = []  # steps that need complete objects, as hashing does

    def copy_all(self, value: Any) -> Any:
        with collector.paused():
            copy = self._copy(value)
            while self._unfilled:
                step, *arguments = self._unfilled.popleft()
                step(*arguments)
            for step, *arguments in self._last:
                step(*arguments)
        self._copies, self._originals, self._last = {}, [], []
        return copy

    def _copy(self, value: Any) -> Any:
        if type(value) in paths.ATOMS:
            return value
        if id(value) not in self._copies:
            self._originals.append(value)
            self._copies[id(value)] = self._make(value, self._kinds.of(value))
        return self._copies[id(value)]

    def _copy_each(self, values: Iterable[Any]) -> list[Any]:
        listed = list(values)
        return listed if paths.ATOMS.issuperset(map(type, listed)) else [*map(self._copy, listed)]

    def _make(self, value: Any, kind: Kind) -> Any:
        if kind in (Kind.OWN, Kind.LIBRARY):
            return self._make_instance(value)
        if kind is Kind.ARRAY:
            return self._make_array(value)
        return self._make_wrapper(value) if kind is Kind.WRAPPER else value

    def _make_instance(self, value: Any) -> Any:
        cls = type(value)
        if hasattr(cls, "__del__"):  # the end of a copy would close what the original holds
            return value
        base = parts.base_among(cls, CONTAINERS)
        maker: Any = base or (cls if cls is types.SimpleNamespace else object)
        try:
            copy = maker.__new__(cls)
        except TypeError:  # it has another base that is written in C
            return value
        if base is collections.defaultdict:
            base.__init__(copy, self._copy(value.default_factory))
        elif base is collections.deque:
            base.__init__(copy, (), value.maxlen)
        if base:
            self._unfilled.append((self._fill_items, copy, value, base))
        if cls is not base:
            self._unfilled.append((self._fill_attributes, copy, attributes.held_by(value)))
        return copy

    def _fill_attributes(self, copy: Any, held: dict[str, Any]) -> None:
        attributes.put(copy, dict(zip(held, self._copy_each(held.values()), strict=True)))

    def _fill_items(self, copy: Any, value: Any, base: Any) -> None:
        if not issubclass(base, dict):
            items = self._copy_each(paths.listed(base.__iter__, value))
            if base is set:
                self._last.append((set.update, copy, items))
            else:
                base.extend(copy, items)
            return
        keys, values = (self._copy_each(each(value)) for each in (base.keys, base.values))
        if base is not collections.OrderedDict and paths.ATOMS.issuperset(map(type, keys)):
            dict.update(copy, zip(keys, values, strict=False))
        else:
            self._last.append((parts.refill, copy, list(zip(keys, values, strict=False))))

    def _make_array(self, array: Any) -> Any:
        if is_a(array, "numpy", "ndarray") and array.dtype.hasobject:
            copy = array.copy("K")
            if array.dtype.kind == "O":
                self._unfilled.append((self._fill_objects, copy))
            return copy
        copy = self._copy_array(array)
        if copy is not array and (held := dict(origins.namespace_of(array))):
            held.pop("_mmap", None)  # a memmap's own
            self._unfilled.append((self._fill_attributes, copy, held))
        return copy

    def _fill_objects(self, array: Any) -> None:
        plain = sys.modules["numpy"].asarray(array)
        flat = plain if plain.ndim == 1 else plain.ravel("K")
        items = flat.tolist()
        for position, item in enumerate(self._copy_each(items)):
            if item is not items[position]:
                flat[position] = item

    def _make_wrapper(self, value: Any) -> Any:
        """It is made again only if one of its parts is."""
        cls = type(value)
        make: Callable[..., Any]
        if cls is tuple or (issubclass(cls, tuple) and classes.is_made_in_python(cls)):
            held, make = list(tuple.__iter__(value)), lambda *items: _new_tuple(value, items)
        elif cls is types.MethodType:
            held, make = [value.__func__, value.__self__], types.MethodType
        elif cls is types.BuiltinMethodType:
            held, make = [value.__self__], operator.attrgetter(value.__name__)
        elif cls is weakref.ref:
            held, make = [value()], weakref.ref
        elif cls is functools.partial:
            held = [value.func, *value.args, *value.keywords.values()]
            make = functools.partial(_new_partial, value)
        else:
            return value
        copies = self._copy_each(held)
        return value if parts.are_identical(copies, held) else make(*copies)


def _new_tuple(original: Any, items: tuple[Any, ...]) -> Any:
    try:
        copy = tuple.__new__(type(original), items)
    except TypeError:  # a struct sequence, such as the result of torch.max()
        return type(original)(items)
    origins.namespace_of(copy).update(origins.namespace_of(original))
    return copy


def _new_partial(original: Any, function: Any, *values: Any) -> Any:
    count = len(original.args)
    keywords = dict(zip(original.keywords, values[count:], strict=True))
    copy = functools.partial(function, *values[:count], **keywords)
    vars(copy).update(vars(original))
    return copy
