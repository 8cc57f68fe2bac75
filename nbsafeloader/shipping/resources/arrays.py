"""NumPy arrays: maps are mapped again, and views stay views."""

from __future__ import annotations

import ctypes
import mmap
from typing import Any

from nbsafeloader.base.system import system
from nbsafeloader.memory import filerefs, regions
from nbsafeloader.objects import origins
from nbsafeloader.objects.steps import Call, Reduced, RiskyCall
from nbsafeloader.shipping.destination import Destination
from nbsafeloader.shipping.reducers import reduces
from nbsafeloader.shipping.resources import reopening

_SMALL_BASE_BYTES = 2**20


@reduces("numpy:ndarray", "numpy:memmap", subclasses=True)
def reduce_array(array: Any, destination: Destination) -> Reduced:
    import numpy as np

    kind = type(array)
    own_pickling = any("__reduce__" in vars(base) for base in kind.__mro__[:-2])
    if array.size == 0 or array.dtype.hasobject or array.base is None or own_pickling:
        return NotImplemented
    root = _root_of(array)
    memory = _mapped(root, destination)
    if memory is not None:
        remapped, start = memory
        place = _place(array, start)
        return _view_of_map, (kind, remapped, place, array.flags.writeable, _labels(array))
    over_tensor = isinstance(root.base, origins.look_up("torch", "Tensor") or ())
    if kind is np.ndarray and over_tensor and root.base.is_shared():
        storage = root.base.untyped_storage()
        place = _place(array, storage.data_ptr())
        return _view_of_array, (RiskyCall(_array_over, storage), place, array.flags.writeable)
    # A small view of a large array is cheaper to copy than the array is to send.
    worth_it = root.nbytes <= max(_SMALL_BASE_BYTES, 4 * array.nbytes)
    if root is not array and kind is type(root) is np.ndarray and root.flags.forc and worth_it:
        return _view_of_array, (root, _place(array, _address(root)), array.flags.writeable)
    if kind is np.memmap:  # no longer a map, and only plain arrays go out of band
        return np.ndarray.view, (np.array(array), kind)
    return NotImplemented


def _place(array: Any, start: int) -> tuple[Any, ...]:
    return _address(array) - start, array.shape, array.strides, array.dtype


def _root_of(array: Any) -> Any:
    """The array that all views lead back to. as_strided puts a helper object in between."""
    import numpy as np

    root, link = array, array.base
    while isinstance(link, np.ndarray) or type(link).__name__ == "DummyArray":
        root = link if isinstance(link, np.ndarray) else root
        link = link.base
    return root


def _mapped(root: Any, destination: Destination) -> tuple[Call, int] | None:
    """How the map under `root` travels, and the address here of that map's first byte."""
    source = root.base.obj if isinstance(root.base, memoryview) else root.base
    if not isinstance(source, mmap.mmap | ctypes.Array) or not root.flags.forc:
        return None
    key = "map", id(root)
    if key not in destination.scratch:
        declared = None if system.lists_maps else _declared_region(root)  # which spares a search
        region = declared or regions.at(_address(root), root.nbytes, destination.scratch)
        remapped = region and reopening.of_region(region, destination)
        if not remapped and getattr(root, "mode", None) in ("r+", "w+") and destination.handles:
            raise filerefs.gone()  # a copy would lose the workers' writes in silence
        destination.scratch[key] = (
            root,
            region and remapped and (remapped, region.address - region.lead),
        )
    return destination.scratch[key][1]  # type: ignore[no-any-return]


def _declared_region(root: Any) -> regions.Region | None:
    if getattr(root, "filename", None) is None:
        return None
    access = {"r": mmap.ACCESS_READ, "c": mmap.ACCESS_COPY}.get(root.mode, mmap.ACCESS_WRITE)
    return regions.Region(_address(root), root.nbytes, str(root.filename), root.offset, access)


def _address(array: Any) -> int:
    return int(array.__array_interface__["data"][0])


def _labels(array: Any) -> dict[str, Any]:
    return {name: value for name, value in origins.namespace_of(array).items() if name != "_mmap"}


def _view_of_map(
    kind: Any, mapped: mmap.mmap, place: tuple[Any, ...], writeable: bool, labels: dict[str, Any]
) -> Any:
    import numpy as np

    start, shape, strides, dtype = place
    # One flat array under every view, so that they can travel on from here.
    is_memmap = issubclass(kind, np.memmap)
    flat: Any = np.ndarray.__new__(
        np.memmap if is_memmap else np.ndarray, len(mapped), "u1", mapped
    )
    if is_memmap:
        vars(flat).update(labels, _mmap=mapped, offset=regions.of_mmap(mapped).offset)
    view: Any = np.ndarray.__new__(kind, shape, dtype, flat, start, strides)
    origins.namespace_of(view).update(labels, **({"_mmap": mapped} if is_memmap else {}))
    if not writeable:
        view.flags.writeable = False
    return view


def _array_over(storage: Any) -> Any:
    import torch

    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy()


def _view_of_array(root: Any, place: tuple[Any, ...], writeable: bool) -> Any:
    import numpy as np

    offset, shape, strides, dtype = place
    view: Any = np.ndarray(shape, dtype, root.ravel("K").view("u1"), offset, strides)
    if not writeable:
        view.flags.writeable = False
    return view
