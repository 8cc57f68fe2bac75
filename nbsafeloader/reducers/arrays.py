"""NumPy arrays: maps are mapped again, and views stay views."""

from __future__ import annotations

import ctypes
import mmap
import sys
from array import array as TypedArray
from typing import Any

from nbsafeloader.base.objects import origins
from nbsafeloader.base.pickle_steps import CallOnLoad, FallibleCallOnLoad, Reduced
from nbsafeloader.base.system import system
from nbsafeloader.memory import open_files, regions
from nbsafeloader.memory.view_blocks import Footprint
from nbsafeloader.pickling import array_memory
from nbsafeloader.pickling.array_memory import MemoryClaims
from nbsafeloader.pickling.destination import Destination
from nbsafeloader.pickling.reducer_registry import reducer_for
from nbsafeloader.reducers import memory_maps

_PICKLING_HOOKS = ("__reduce__", "__reduce_ex__", "__setstate__")

Form = tuple[Any, tuple[int, ...], Any, bool]  # type, shape, dtype, and whether it is writable


@reducer_for("numpy:ndarray", "numpy:memmap", subclasses=True)
def reduce_array(array: Any, destination: Destination) -> Reduced:
    import numpy as np

    kind = type(array)
    if kind is not np.ndarray and _pickles_itself(kind):
        return NotImplemented
    plain = array if kind is np.ndarray else np.ndarray.view(array, np.ndarray)
    if plain.dtype.hasobject:
        return _reduce_objects(array, destination)
    form = kind, plain.shape, plain.dtype, plain.flags.writeable
    if not plain.nbytes:
        return _with_labels(array, (_array, (form, bytearray(), 0, None)))
    if array.base is not None and (reduced := _reduce_view(array, plain, form, destination)):
        return reduced
    if (claims := MemoryClaims.of(destination)) is None:
        return NotImplemented
    flags = plain.flags
    if flags.forc:
        number, strides = claims.claim_all(array, _address(plain), plain.nbytes), plain.strides
    else:
        number, strides = claims.claim(array, _footprint(plain), plain, _copy_into), None
    return _with_labels(
        array, (_claimed, (form, number, strides, flags.owndata and plain is array))
    )


def _reduce_objects(array: Any, destination: Destination) -> Reduced:
    """Each view puts its own items into one empty base, so no others are sent."""
    import numpy as np

    root = _root_of(array)
    is_plain = type(array) is type(root) is np.ndarray and array.dtype == root.dtype == object
    if not (
        is_plain
        and array.size
        and root.flags.forc
        and root.flags.writeable
        and MemoryClaims.of(destination)
    ):
        return NotImplemented
    if not array_memory.is_worth_sending_whole(root.nbytes, array.nbytes):
        return NotImplemented
    empty = CallOnLoad(np.empty, root.shape, object, "C" if root.flags.c_contiguous else "F")
    _, base = destination.scratch.setdefault(("objects", id(root)), (root, empty))
    place = (
        None if array is root else (array.shape, _address(array) - _address(root), array.strides)
    )
    state = array.ravel().tolist(), array.flags.writeable
    return _view_of_objects, (base, place), state, None, None, _fill_objects


def _view_of_objects(base: Any, place: tuple[Any, int, Any] | None) -> Any:
    import numpy as np

    return np.ndarray(place[0], object, base.ravel("K"), *place[1:]) if place else base


def _fill_objects(array: Any, state: tuple[list[Any], bool]) -> None:
    import numpy as np

    items, writeable = state
    array[...] = np.fromiter(items, object, len(items)).reshape(array.shape)
    array.flags.writeable = writeable


def _reduce_view(array: Any, plain: Any, form: Form, destination: Destination) -> Reduced:
    """As a view of what it looks into, or None if that stays behind."""
    root, start, strides = _root_of(array), _address(plain), plain.strides
    if root.base is not None:
        if remapped := _mapped(root, destination):
            mapped, first = remapped
            return _view_of_map, (form, mapped, start - first, strides, _labels(array))
        if (buffer := _shared_buffer(root)) is not None:
            return _with_labels(
                array, (_array, (form, buffer, start - regions.address_of(buffer), strides))
            )
        over_tensor = isinstance(root.base, origins.find_loaded("torch", "Tensor") or ())
        if over_tensor and root.base.is_shared():
            storage = root.base.untyped_storage()
            over = FallibleCallOnLoad(_array_over, storage), start - storage.data_ptr()
            return _with_labels(array, (_view_of_array, (form, *over, strides)))
    if root is not array and _goes_along(root, plain):
        return _with_labels(array, (_view_of_array, (form, root, start - _address(root), strides)))
    return None


def _pickles_itself(kind: type) -> bool:
    """A masked array's hooks only copy its parts, which are all among its attributes."""
    ordinary = (
        origins.find_loaded("numpy", "ndarray"),
        origins.find_loaded("numpy.ma", "MaskedArray"),
    )
    bases = (base for base in kind.__mro__[:-1] if base not in ordinary)
    return any(hook in vars(base) for base in bases for hook in _PICKLING_HOOKS)


def _goes_along(root: Any, view: Any) -> bool:
    """Whether the view's base is sent too, and so is its base in the child."""
    import numpy as np

    used = view.nbytes if view.flags.forc else _footprint(view).nbytes()
    can_hold_it = type(root) is np.ndarray and root.flags.forc and not root.dtype.hasobject
    return (
        can_hold_it
        and root.flags.writeable >= view.flags.writeable
        and array_memory.is_worth_sending_whole(root.nbytes, used)
    )


def _root_of(array: Any) -> Any:
    """The array that all views lead back to. as_strided puts a helper object in between."""
    import numpy as np

    root, link = array, array.base
    while isinstance(link, np.ndarray) or type(link).__name__ == "DummyArray":
        root = link if isinstance(link, np.ndarray) else root
        link = link.base
    return root


def _shared_buffer(root: Any) -> Any:
    """The bytearray or the like under it, if anything else holds that and so can see a write."""
    is_indirect = isinstance(root.base, memoryview)
    source = root.base.obj if is_indirect else root.base
    is_held = sys.getrefcount(source) > 3  # by the array or its view, by `source`, and the argument
    return source if is_held and type(source) in (bytearray, TypedArray) else None


def _mapped(root: Any, destination: Destination) -> tuple[CallOnLoad, int] | None:
    """How the map under `root` travels, and the address here of that map's first byte."""
    source = root.base.obj if isinstance(root.base, memoryview) else root.base
    if not isinstance(source, mmap.mmap | ctypes.Array):
        return None
    low, high = _footprint(root).span()
    declared = None if system.lists_maps else _declared_region(root)  # which spares a search
    region = declared or regions.map_containing(low, high - low, destination.scratch)
    remapped = region and memory_maps.remap_once(region, destination)
    if not remapped and getattr(root, "mode", None) in ("r+", "w+") and destination.handles:
        raise open_files.file_gone()  # a copy would lose the workers' writes in silence
    if not remapped and region and region.is_inherited_only and destination.handles:
        raise memory_maps.UNMAPPABLE.copy_with()
    return remapped or None


def _declared_region(root: Any) -> regions.Region | None:
    if getattr(root, "filename", None) is None or getattr(root, "_mmap", None) is None:
        return None
    access = {"r": mmap.ACCESS_READ, "c": mmap.ACCESS_COPY}.get(root.mode, mmap.ACCESS_WRITE)
    return regions.Region(_address(root), root.nbytes, str(root.filename), root.offset, access)


def _address(array: Any) -> int:
    return int(array.__array_interface__["data"][0])


def _footprint(array: Any) -> Footprint:
    return Footprint(_address(array), array.itemsize, array.shape, array.strides)


def _labels(array: Any) -> dict[str, Any]:
    return {name: value for name, value in origins.namespace_of(array).items() if name != "_mmap"}


def _with_labels(array: Any, reduced: tuple[Any, ...]) -> Reduced:
    """NumPy's own pickling drops the attributes of a subclass."""
    labels = _labels(array) if type(array).__dictoffset__ else None
    return (*reduced, labels, None, None, _set_labels) if labels else reduced


def _set_labels(array: Any, labels: dict[str, Any]) -> None:
    origins.namespace_of(array).update(labels)


def _copy_into(view: Any, memory: Any, place: Footprint) -> None:
    import numpy as np

    # As opaque items, and with each that a broadcast repeats written once.
    once = tuple(slice(None if stride else 1) for stride in place.strides)
    raw = np.dtype((np.void, view.itemsize))
    np.ndarray(place.shape, raw, memory, place.start, place.strides)[once] = view.view(raw)[once]


def _array(form: Form, memory: Any, offset: int, strides: Any) -> Any:
    import numpy as np

    kind, shape, dtype, writeable = form
    array: Any = np.ndarray.__new__(kind, shape, dtype, memory, offset, strides)
    if not writeable:
        array.flags.writeable = False
    return array


def _claimed(form: Form, number: int, strides: Any, owned_its_data: bool) -> Any:
    """Only a contiguous array is sure to keep its `strides`."""
    area, offset, given = array_memory.received_claim(number)
    array = _array(form, area.memory, offset, strides or given)
    if owned_its_data and area.may_copy:
        array = array.copy("K")
        array.flags.writeable = form[-1]
    return array


def _view_of_array(form: Form, root: Any, offset: int, strides: Any) -> Any:
    return _array(form, root.ravel("K").view("u1"), offset, strides)


def _view_of_map(
    form: Form, mapped: mmap.mmap, offset: int, strides: Any, labels: dict[str, Any]
) -> Any:
    import numpy as np

    # One flat array under every view, so that they can travel on from here.
    is_memmap = issubclass(form[0], np.memmap)
    flat: Any = np.ndarray.__new__(
        np.memmap if is_memmap else np.ndarray, len(mapped), "u1", mapped
    )
    if is_memmap:
        vars(flat).update(labels, _mmap=mapped, offset=regions.describe_mmap(mapped).offset)
    view = _array(form, flat, offset, strides)
    _set_labels(view, {**labels, "_mmap": mapped} if is_memmap else labels)
    return view


def _array_over(storage: Any) -> Any:
    import torch

    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy()
