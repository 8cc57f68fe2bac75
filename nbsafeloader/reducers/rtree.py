"""The reducer for rtree's indexes, which a child gets as a copy in memory.

An index's own pickle is empty, and loading it may truncate the index's file. The only public way to
copy an index is to insert its entries again. That builds another tree, so queries would give their
hits in another order than in the parent. So the child writes the same leaves, in the same order, as
the pages of a `CustomStorage`. Their format is libspatialindex's own, and any release that has not
been tested is refused.
"""

from __future__ import annotations

import functools
import itertools
import math
import struct
from typing import Any, NamedTuple

from nbsafeloader.base import errors
from nbsafeloader.base.errors import SendProblem
from nbsafeloader.base.objects import attributes, origins
from nbsafeloader.base.pickle_steps import Reduced
from nbsafeloader.pickling import implicit_globals, unpickler
from nbsafeloader.pickling.destination import Destination
from nbsafeloader.pickling.reducer_registry import TypeFamily, overrides_reduce, reducer_for

TESTED_RELEASES = ("1.9", "2.0", "2.1")  # of libspatialindex, the C++ library under rtree
_MODULE = "rtree.index"
_BRANCH, _LEAF = 1, 2  # the kinds of page
_STORAGE_SETTINGS = (
    "storage",
    "index_id",
    "custom_storage_callbacks",
    "custom_storage_callbacks_size",
)
Entry = tuple[int, list[float], bytes]  # an id, the lower and then the upper bounds, and a pickle


class _Tree(NamedTuple):
    """All that is needed to build an index again."""

    settings: dict[str, Any]
    leaves: list[tuple[int, list[Entry]]]  # each with its page number
    window: tuple[int, int]  # the limit and the offset of results


def _is_index(cls: type) -> bool:
    return issubclass(cls, origins.find_loaded(_MODULE, "Index") or ())


@reducer_for(TypeFamily(_MODULE, _is_index), messages=True)
def reduce_index(index: Any, destination: Destination) -> Reduced:
    from rtree.index import Property, RT_Memory, RT_RTree, major_version, minor_version

    kind = type(index)
    if overrides_reduce(kind):
        return NotImplemented
    if index.handle is None:
        raise errors.closed_handle_problem()
    if index.properties.type != RT_RTree:
        raise SendProblem("it is a TPR-tree, whose entries cannot be read back")
    if (release := f"{major_version}.{minor_version}") not in TESTED_RELEASES:
        raise SendProblem(f"nbsafeloader does not support indexes of libspatialindex {release}")
    tree = _read_tree(index)
    state = index.__getstate__()
    if type(state) is dict and state.get("properties") is index.properties:
        # Point the properties at memory, or __setstate__ would open the parent's file.
        state = {**state, "properties": Property(storage=RT_Memory, **tree.settings)}
        state.pop("customstorage", None)
    slots = {
        name: held for name, held in attributes.read_all(index).items() if name not in vars(index)
    }
    reduced = object.__new__, (kind,), (tree, state, slots), None, None, _restore_index
    stored = (data for _, entries in tree.leaves for _, _, data in entries if data)
    return implicit_globals.with_nested_pickle_globals(reduced, destination.definitions, stored)


def _read_tree(index: Any) -> _Tree:
    from rtree.index import Index

    settings = {
        key: value
        for key, value in index.properties.as_dict().items()
        if key not in _STORAGE_SETTINGS
    }
    # A plain index over the same handle, which leaves the stored objects as their bytes.
    plain = object.__new__(Index)
    vars(plain).update(
        handle=index.handle, properties=index.properties, interleaved=True, loads=bytes
    )
    window, dimension = (plain.result_limit, plain.result_offset), settings["dimension"]
    plain.result_limit = plain.result_offset = 0
    try:
        items = plain.intersection([-math.inf] * dimension + [math.inf] * dimension, objects=True)
        entries = [
            (item.id, item.bounds[::2] + item.bounds[1::2], item.object or b"") for item in items
        ]
    finally:
        plain.result_limit, plain.result_offset = window
    # A query visits the leaves from last to first.
    rest, listed = iter(entries), plain.leaves() if entries else []
    leaves = [(page, list(itertools.islice(rest, len(ids)))) for page, ids, _ in reversed(listed)]
    if sum(len(ids) for _, ids, _ in listed) != len(entries):
        raise SendProblem("some of its entries cannot be copied")
    return _Tree(settings, leaves[::-1], window)


def _restore_index(index: Any, saved: tuple[_Tree, Any, dict[str, Any]]) -> None:
    from rtree.index import Index, RtreeContainer

    tree, state, slots = saved
    attributes.write(index, slots)
    unpickler.set_state(index, None, state)
    if "handle" not in vars(index) or not tree.leaves or Index.__len__(index):
        return  # there is nothing to add, or a subclass's own hooks have seen to it
    if isinstance(index, RtreeContainer):  # its ids are the addresses of its objects
        moved = {old: id(held) for old, (_, held) in index._objects.items()}
        index._objects = {moved[old]: pair for old, pair in index._objects.items()}
        for _, entries in tree.leaves:
            entries[:] = [(moved.get(old, old), bounds, data) for old, bounds, data in entries]
    index.handle = _open_tree(tree)
    index.result_limit, index.result_offset = tree.window


def _open_tree(tree: _Tree) -> Any:
    """Return the handle of a new index over the pages of `tree`."""
    from rtree.index import Index, Property

    pages = _write_pages(tree)
    # Each page is kept in C once it has been read, so later queries do not call back.
    changed = {"index_id": max(pages), "buffering_capacity": 2 * len(pages), "writethrough": True}
    storage = _storage_class()(pages)
    opened = Index(storage, properties=Property(**tree.settings | changed), interleaved=True)
    if len(opened) != sum(len(entries) for _, entries in tree.leaves):
        raise SendProblem("this release of libspatialindex lays out its pages differently")
    opened.handle.storage = storage  # keeps the storage alive, since closing the handle calls it
    return opened.handle


def _write_pages(tree: _Tree) -> dict[int, bytes]:
    """Return pages in libspatialindex's format: the leaves, the branches, and last the header."""
    settings, nodes, pages = tree.settings, tree.leaves, {}
    dimension, per_branch = settings["dimension"], settings["index_capacity"]
    entry, box = struct.Struct(f"={2 * dimension}dqI"), struct.Struct(f"={2 * dimension}d")
    unused = itertools.count(max(page for page, _ in nodes) + 1)
    nodes_per_level: list[int] = []
    while nodes:
        above: list[Entry] = []
        for page, entries in nodes:
            sides = list(zip(*(bounds for _, bounds, _ in entries), strict=True))
            bounding_box = [*map(min, sides[:dimension]), *map(max, sides[dimension:])]
            head = struct.pack(
                "=3I", _BRANCH if nodes_per_level else _LEAF, len(nodes_per_level), len(entries)
            )
            body = (entry.pack(*bounds, key, len(data)) + data for key, bounds, data in entries)
            pages[page] = b"".join((head, *body, box.pack(*bounding_box)))
            above.append((page, bounding_box, b""))
        nodes_per_level.append(len(nodes))
        starts = range(0, len(above), per_branch) if len(above) > 1 else ()
        nodes = [(next(unused), above[start : start + per_branch]) for start in starts]
    in_header = "variant fill_factor index_capacity leaf_capacity near_minimum_overlap_factor "
    in_header += "split_distribution_factor reinsert_factor dimension tight_mbr"
    pages[next(unused)] = struct.pack(
        f"=qId3I2dI?IQI{len(nodes_per_level)}I",
        above[0][0],
        *(settings[name] for name in in_header.split()),
        sum(nodes_per_level),
        sum(len(entries) for _, entries in tree.leaves),
        len(nodes_per_level),
        *nodes_per_level,
    )
    return pages


@functools.cache
def _storage_class() -> Any:
    """Return a `CustomStorage` over a dict of pages. It is defined late, since it needs rtree."""
    from rtree.index import CustomStorage

    class Pages(CustomStorage):  # type: ignore[misc]
        hasData = True

        def __init__(self, pages: dict[int, bytes]) -> None:
            self.pages, self.unused = pages, itertools.count(max(pages) + 1)

        def loadByteArray(self, page: int, _error: Any) -> bytes:
            return self.pages[page]

        def storeByteArray(self, page: int, data: bytes, _error: Any) -> int:
            page = next(self.unused) if page == self.NewPage else page
            self.pages[page] = data
            return page

        def deleteByteArray(self, page: int, _error: Any) -> None:
            del self.pages[page]

        def flush(self, _error: Any) -> None:
            """Memory needs no setting up, flushing or closing."""

        create = destroy = flush

    return Pages
