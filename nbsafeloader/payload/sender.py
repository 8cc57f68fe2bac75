"""Put a payload where children on this machine can map it. This runs in the parent.

The payload is pickled once for any number of children, and written to one nameless file:

    [ main pickle | large buffers, each aligned | manifest ]

Children map the buffers copy-on-write, so arrays are held once and each child's edits stay its own.
A DataLoader's large buffers and large containers go to the segments of its `LoaderCache` instead,
which outlast the payload.
"""

from __future__ import annotations

import functools
import pickle
import sys
import time
from collections.abc import Iterable, Iterator
from typing import IO, Any

from nbsafeloader.base.errors import format_size, print_new_items
from nbsafeloader.base.objects import object_graph
from nbsafeloader.base.pickle_steps import CallOnLoad
from nbsafeloader.libraries.differ import LibraryDiff
from nbsafeloader.libraries.process_state import ProcessState
from nbsafeloader.memory import allocation, handles
from nbsafeloader.memory.loader_cache import BufferSpan, LoaderCache
from nbsafeloader.payload.builder import pickle_payload, refuse_if_strict
from nbsafeloader.payload.receiver import Manifest, PayloadHandles
from nbsafeloader.pickling.definition_writer import DefinitionWriter
from nbsafeloader.pickling.destination import Destination
from nbsafeloader.reducers import tensors

_HUGE_GLOBAL_BYTES = 500_000_000
_ARGUMENT_DEPTH = 2  # the arguments, and a list or dict among them


class Payload:
    """A payload in its file, ready to be handed to children.

    It owns the file, and keeps alive the locks and open files that the pickle refers to. So keep it
    until every child has loaded it. Only the thread that starts those children calls it.
    """

    def __init__(
        self,
        value: Any,
        roots: dict[str, Any],
        destination: Destination,
        library_diff: LibraryDiff | None = None,
        cache: LoaderCache | None = None,
    ) -> None:
        """Only a DataLoader has a `cache`. See `pickle_payload` for the other arguments."""
        began = time.perf_counter()
        pickled = pickle_payload(
            value, roots, destination, library_diff, with_large_containers=cache is not None
        )
        definitions = pickled.pickler.destination.definitions
        refuse_if_strict(roots, pickled)
        self.size = pickled.size
        self.libraries = pickled.manifest.libraries
        self.defers_plugins = bool(pickled.manifest.deferred_plugins)
        self.held_back = pickled.held_back
        self.definitions = definitions.sent_definitions
        self.type_summary = pickled.type_summary
        self._pickled = pickled

        buffers = [buffer.raw() for buffer in pickled.buffers]
        cached: list[BufferSpan | None] = (
            cache.store(pickled.large_containers, buffers) if cache else [None] * len(buffers)
        )
        self.large_containers = cache.large_containers if cache else None
        self._segments = cache.segments if cache else []
        stays_cached = cache and cache.keep_if_there_is_room()
        if self.size > _HUGE_GLOBAL_BYTES and not stays_cached:
            _warn_of_huge_globals(definitions, roots)

        uncached = (buffer for buffer, span in zip(buffers, cached, strict=True) if not span)
        parts = [pickled.graph, *uncached]
        self._file, self._manifest_at = allocation.create_nameless_file(
            sum(map(len, parts)), lambda file: _write_file(file, parts, cached, pickled.manifest)
        )
        for view in filter(None, (pickled.graph, pickled.large_containers)):
            view.release()
        pickled.pickler.file.close()
        self.seconds = time.perf_counter() - began  # that building it took

    @functools.cached_property
    def process_state(self) -> ProcessState:
        return ProcessState.capture()

    @property
    def has_single_use_values(self) -> bool:
        """Whether the result of one `handles_for_child()` call can be loaded only once."""
        in_pickle = self._pickled.pickler.destination.handles
        return bool(in_pickle and in_pickle.single_use)

    def handles_for_child(self, outgoing: handles.OutgoingHandles) -> PayloadHandles:
        """Return what one child needs to load the payload, and add its handles to `outgoing`."""
        in_pickle = self._pickled.pickler.destination.handles
        assert in_pickle is not None
        in_single_use = handles.OutgoingHandles()
        with in_single_use.collecting():
            reduced = [reducer(value) for reducer, value in in_pickle.single_use]
            single_use = pickle.dumps([CallOnLoad(each[0], *each[1]) for each in reduced])
        return PayloadHandles(
            outgoing.descriptor(self._file.fileno()),
            self._manifest_at,
            self.large_containers and outgoing.descriptor(self.large_containers.fileno()),
            [outgoing.descriptor(segment.fileno()) for segment in self._segments],
            [outgoing.duplicate_for_child(number) for number in in_pickle.numbers],
            single_use,
            [outgoing.duplicate_for_child(number) for number in in_single_use.numbers],
        )

    def close_file(self) -> None:
        """Close the parent's descriptor, once the last child has been sent its handles."""
        self._file.close()

    def __del__(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()


def _write_file(
    file: IO[bytes], parts: list[memoryview], cached: list[BufferSpan | None], manifest: Manifest
) -> int:
    """Write `parts` and then the manifest, and return the manifest's offset.

    `parts` are the main pickle, and each buffer that has None in `cached`.
    """
    spans = allocation.write_aligned(file, parts)
    manifest.graph_end, in_file = spans[0][1], iter(spans[1:])
    manifest.buffer_spans = [span or BufferSpan(None, *next(in_file)) for span in cached]
    pickle.dump(manifest, file)
    return spans[-1][1]


def _warn_of_huge_globals(definitions: DefinitionWriter, roots: dict[str, Any]) -> None:
    counted: set[int] = set()
    object_graph.total_size(roots, seen=counted)  # what the user passed is not blamed on a global
    sent = (each for space in definitions.namespaces.values() for each in space.sent.items())
    sizes = ((name, object_graph.total_size(value, seen=counted)) for name, value in sent)
    print_new_items(
        "your code uses large global variables, which are copied whenever a child process starts",
        [f"{name} ({format_size(size)})" for name, size in sizes if size > _HUGE_GLOBAL_BYTES],
        "To avoid the copy, save an array with np.save, and use np.load(file, mmap_mode='r').",
    )


def share_argument_tensors(arguments: Iterable[Any]) -> frozenset[int]:
    """Move the tensors among a process's arguments to shared memory, and return their ids.

    PyTorch documents that these are shared with the child. So are those of a module, list, tuple or
    dict that is an argument. Tensors inside other objects stay private.
    """
    found = list(_tensors_in(tuple(arguments), _ARGUMENT_DEPTH)) if "torch" in sys.modules else []
    for tensor in found:
        if tensors.is_dense_on_cpu(tensor) and not tensor.is_shared():
            tensor.share_memory_()
    return frozenset(map(id, found))


def _tensors_in(value: Any, depth: int) -> Iterator[Any]:
    torch, kind = sys.modules["torch"], type(value)
    if issubclass(kind, torch.Tensor):
        yield value
    elif issubclass(kind, torch.nn.Module):
        held = *value.parameters(), *value.buffers()
        yield from (each for each in held if not torch.nn.parameter.is_lazy(each))
    elif depth and kind in (tuple, list, dict):
        for part in list(value.values()) if kind is dict else value:
            yield from _tensors_in(part, depth - 1)
