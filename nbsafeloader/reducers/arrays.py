"""Reducers for NumPy arrays. Mapped arrays are mapped again, and views remain views.

An array's bytes are not written into the pickle. The reducer claims them from `MemoryClaims`, which
sends memory that several arrays or tensors share only once.
"""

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

ArraySpec = tuple[Any, tuple[int, ...], Any, bool]  # type, shape, dtype, and whether it is writable


@reducer_for("numpy:ndarray", "numpy:memmap", subclasses=True)
def reduce_array(array: Any, destination: Destination) -> Reduced:
    import numpy as np

    kind = type(array)
    if kind is not np.ndarray and _has_own_pickling(kind):
        return NotImplemented
    plain = array if kind is np.ndarray else np.ndarray.view(array, np.ndarray)
    if plain.dtype.hasobject:
        return _reduce_object_array(array, destination)
    spec = kind, plain.shape, plain.dtype, plain.flags.writeable
    if not plain.nbytes:
        return _with_attributes(array, _rebuild_array, spec, bytearray(), 0, None)
    if array.base is not None and (reduced := _reduce_view(array, plain, spec, destination)):
        return reduced
    if (claims := MemoryClaims.of(destination)) is None:
        return NotImplemented
    flags = plain.flags
    if flags.forc:
        number, strides = claims.claim_all(array, _address(plain), plain.nbytes), plain.strides
    else:
        number, strides = claims.claim(array, _footprint(plain), plain, _copy_into), None
    owns_its_data = flags.owndata and plain is array
    return _with_attributes(array, _rebuild_claimed, spec, number, strides, owns_its_data)


def _reduce_object_array(array: Any, destination: Destination) -> Reduced:
    """Reduce an array of Python objects, so that it still shares its slots with its views.

    The base is sent empty. Each view puts its own items into it, so no other items are sent.
    """
    import numpy as np

    root = _root_of(array)
    is_plain = type(array) is type(root) is np.ndarray and array.dtype == root.dtype == object
    can_be_filled = is_plain and array.size and root.flags.forc and root.flags.writeable
    if not (can_be_filled and MemoryClaims.of(destination)):
        return NotImplemented
    if not array_memory.is_worth_sending_whole(root.nbytes, array.nbytes):
        return NotImplemented
    empty = CallOnLoad(np.empty, root.shape, object, "C" if root.flags.c_contiguous else "F")
    _, base = destination.scratch.setdefault(("objects", id(root)), (root, empty))
    offset = _address(array) - _address(root)
    place = None if array is root else (array.shape, offset, array.strides)
    state = array.ravel().tolist(), array.flags.writeable
    return _rebuild_object_view, (base, place), state, None, None, _fill_objects


def _rebuild_object_view(base: Any, place: tuple[Any, int, Any] | None) -> Any:
    import numpy as np

    return np.ndarray(place[0], object, base.ravel("K"), *place[1:]) if place else base


def _fill_objects(array: Any, state: tuple[list[Any], bool]) -> None:
    import numpy as np

    items, writeable = state
    array[...] = np.fromiter(items, object, len(items)).reshape(array.shape)
    array.flags.writeable = writeable


def _reduce_view(array: Any, plain: Any, spec: ArraySpec, destination: Destination) -> Reduced:
    """Reduce `array` as a view of its base, or return None if that base is not sent."""
    root, start, strides = _root_of(array), _address(plain), plain.strides
    if root.base is not None:
        if remapped := _remap_base(root, destination):
            mapped, first = remapped
            arguments = spec, mapped, start - first, strides, _attributes_of(array)
            return _rebuild_view_of_map, arguments
        if (buffer := _shared_buffer(root)) is not None:
            offset = start - regions.address_of(buffer)
            return _with_attributes(array, _rebuild_array, spec, buffer, offset, strides)
        over_tensor = isinstance(root.base, origins.find_loaded("torch", "Tensor") or ())
        if over_tensor and root.base.is_shared():
            storage = root.base.untyped_storage()
            over = FallibleCallOnLoad(_array_over_storage, storage), start - storage.data_ptr()
            return _with_attributes(array, _rebuild_view_of_array, spec, *over, strides)
    if root is not array and _is_base_sent(root, plain):
        offset = start - _address(root)
        return _with_attributes(array, _rebuild_view_of_array, spec, root, offset, strides)
    return None


def _has_own_pickling(kind: type) -> bool:
    """Return whether an ndarray subclass has pickling hooks that must be left to run.

    A masked array's do not count: they only copy its parts, which are all among its attributes.
    """
    ordinary = sys.modules["numpy"].ndarray, origins.find_loaded("numpy.ma", "MaskedArray")
    bases = (base for base in kind.__mro__[:-1] if base not in ordinary)
    return any(hook in vars(base) for base in bases for hook in _PICKLING_HOOKS)


def _is_base_sent(root: Any, view: Any) -> bool:
    """Return whether `root` is sent too, and so is still the base of `view` in the child."""
    import numpy as np

    used = view.nbytes if view.flags.forc else _footprint(view).nbytes()
    can_hold_it = type(root) is np.ndarray and root.flags.forc and not root.dtype.hasobject
    return (
        can_hold_it
        and root.flags.writeable >= view.flags.writeable
        and array_memory.is_worth_sending_whole(root.nbytes, used)
    )


def _root_of(array: Any) -> Any:
    """Return the last array in the chain of bases. as_strided puts a helper object in between."""
    import numpy as np

    root, link = array, array.base
    while isinstance(link, np.ndarray) or type(link).__name__ == "DummyArray":
        root = link if isinstance(link, np.ndarray) else root
        link = link.base
    return root


def _shared_buffer(root: Any) -> Any:
    """Return the bytearray or array.array under `root`, if another owner could see a write."""
    is_indirect = isinstance(root.base, memoryview)
    source = root.base.obj if is_indirect else root.base
    is_held = sys.getrefcount(source) > 3  # by the array or its view, by `source`, and the argument
    return source if is_held and type(source) in (bytearray, TypedArray) else None


def _remap_base(root: Any, destination: Destination) -> tuple[CallOnLoad, int] | None:
    """Return a step that maps the file under `root` again, and the address here of its first byte.

    Returns None if `root` is not mapped, or if a copy will do.
    """
    source = root.base.obj if isinstance(root.base, memoryview) else root.base
    if not isinstance(source, mmap.mmap | ctypes.Array):
        return None
    low, high = _footprint(root).span()
    declared = None if system.lists_maps else _memmap_region(root)  # saves a search
    region = declared or regions.map_containing(low, high - low, destination.scratch)
    remapped = region and memory_maps.remap_once(region, destination)
    if not remapped and getattr(root, "mode", None) in ("r+", "w+") and destination.handles:
        raise open_files.file_gone()  # a copy would silently lose the workers' writes
    if not remapped and region and region.is_inherited_only and destination.handles:
        raise memory_maps.UNMAPPABLE.copy_with()
    return remapped or None


def _memmap_region(root: Any) -> regions.Region | None:
    """Return the region that an np.memmap's own attributes describe, or None for another array."""
    if getattr(root, "filename", None) is None or getattr(root, "_mmap", None) is None:
        return None
    access = {"r": mmap.ACCESS_READ, "c": mmap.ACCESS_COPY}.get(root.mode, mmap.ACCESS_WRITE)
    return regions.Region(_address(root), root.nbytes, str(root.filename), root.offset, access)


def _address(array: Any) -> int:
    return int(array.__array_interface__["data"][0])


def _footprint(array: Any) -> Footprint:
    return Footprint(_address(array), array.itemsize, array.shape, array.strides)


def _attributes_of(array: Any) -> dict[str, Any]:
    return {name: value for name, value in origins.namespace_of(array).items() if name != "_mmap"}


def _with_attributes(array: Any, rebuild: Any, *arguments: Any) -> Reduced:
    """Reduce to `rebuild(*arguments)`, with a subclass's attributes, which NumPy would drop."""
    if type(array).__dictoffset__ and (attributes := _attributes_of(array)):
        return rebuild, arguments, attributes, None, None, _set_attributes
    return rebuild, arguments


def _set_attributes(array: Any, attributes: dict[str, Any]) -> None:
    origins.namespace_of(array).update(attributes)


def _copy_into(view: Any, memory: Any, place: Footprint) -> None:
    """Copy a view's items into the buffer `memory`, at the offset and strides of `place`."""
    import numpy as np

    # The items are copied as raw bytes, and one that a broadcast repeats is written once.
    once = tuple(slice(None if stride else 1) for stride in place.strides)
    raw = np.dtype((np.void, view.itemsize))
    np.ndarray(place.shape, raw, memory, place.start, place.strides)[once] = view.view(raw)[once]


def _rebuild_array(spec: ArraySpec, memory: Any, offset: int, strides: Any) -> Any:
    import numpy as np

    kind, shape, dtype, writeable = spec
    array: Any = np.ndarray.__new__(kind, shape, dtype, memory, offset, strides)
    if not writeable:
        array.flags.writeable = False
    return array


def _rebuild_claimed(spec: ArraySpec, number: int, strides: Any, owned_its_data: bool) -> Any:
    """Rebuild an array over the memory of claim `number`.

    `strides` is given only for a contiguous array. Any other takes the strides that come with the
    claim, since its gaps may have been narrowed.
    """
    area, offset, given = array_memory.received_claim(number)
    array = _rebuild_array(spec, area.memory, offset, strides or given)
    if owned_its_data and area.may_copy:
        array = array.copy("K")
        array.flags.writeable = spec[-1]
    return array


def _rebuild_view_of_array(spec: ArraySpec, root: Any, offset: int, strides: Any) -> Any:
    return _rebuild_array(spec, root.ravel("K").view("u1"), offset, strides)


def _rebuild_view_of_map(
    spec: ArraySpec, mapped: mmap.mmap, offset: int, strides: Any, attributes: dict[str, Any]
) -> Any:
    import numpy as np

    # The view gets a flat array as its base, so that this process can send it on as a map.
    is_memmap = issubclass(spec[0], np.memmap)
    flat: Any = np.ndarray.__new__(
        np.memmap if is_memmap else np.ndarray, len(mapped), "u1", mapped
    )
    if is_memmap:
        vars(flat).update(attributes, _mmap=mapped, offset=regions.describe_mmap(mapped).offset)
    view = _rebuild_array(spec, flat, offset, strides)
    _set_attributes(view, {**attributes, "_mmap": mapped} if is_memmap else attributes)
    return view


def _array_over_storage(storage: Any) -> Any:
    import torch

    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy()
