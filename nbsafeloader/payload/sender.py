"""A payload: one object graph, packed once, that any number of children can map.

    [ pickle | large buffers, each aligned | manifest ]

Children map the buffers copy-on-write, so arrays are held once and each child's edits stay its own.
A loader's payload leaves its large buffers and its bulk to segments, which outlast it.

Tensors that are passed to a process as arguments are shared with it, as PyTorch documents.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import pickle
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

from nbsafeloader.base.errors import (
    NotShippableError,
    SendProblem,
    describe_error,
    format_size,
    print_new_items,
)
from nbsafeloader.base.objects import object_graph, origins
from nbsafeloader.base.pickle_steps import CallOnLoad, LazyValue
from nbsafeloader.base.this_process import this_process
from nbsafeloader.libraries import state_capture
from nbsafeloader.libraries.differ import LibraryDiff
from nbsafeloader.libraries.process_state import ProcessState
from nbsafeloader.memory import allocation, handles
from nbsafeloader.memory.loader_cache import BufferSpan, LoaderCache
from nbsafeloader.payload import fixes, large_containers
from nbsafeloader.payload.fixes import PlaceholderInfo
from nbsafeloader.payload.receiver import ExtraDefinitions, Manifest, PayloadHandles
from nbsafeloader.pickling import (
    array_memory,
    implicit_globals,
    modules,
    problem_paths,
    sets_and_nans,
)
from nbsafeloader.pickling import pickler as cache_entries
from nbsafeloader.pickling.definition_writer import DefinitionWriter
from nbsafeloader.pickling.destination import Destination, ToLoaderWorker, ToPoolWorker
from nbsafeloader.pickling.pickler import Pickler
from nbsafeloader.reducers import tensors

_INLINE_BYTES = 4096
_HUGE_GLOBAL_BYTES = 500_000_000
_LINK_SPACING = 20
_ATTEMPTS = 5


class TypeSummary(NamedTuple):
    """What is in a payload."""

    placeholder_counts: collections.Counter[
        tuple[str, str]
    ]  # how many stand-ins, for each type's label
    pickled_types: frozenset[type]


@dataclass
class PickledPayload:
    manifest: Manifest
    graph: memoryview
    large_containers: memoryview | None  # the pickles that come before it
    buffers: list[pickle.PickleBuffer]
    problems: list[tuple[Any, SendProblem]]  # inside the value itself
    held_back: dict[str, Any]  # the changes to libraries, by module, that wait to be asked for
    pickler: Pickler  # its memo keeps alive the locks and files that the pickle refers to

    def __del__(self) -> None:
        # The memo is part of a cycle, and would hold the user's objects until a collection.
        self.pickler.clear_memo()

    @property
    def type_summary(self) -> TypeSummary:
        stayed = collections.Counter(each.type_label for _, each in self.problems)
        return TypeSummary(stayed, frozenset(self.pickler.destination.handlers))

    @property
    def size(self) -> int:
        return (
            len(self.graph)
            + len(self.large_containers or b"")
            + sum(b.raw().nbytes for b in self.buffers)
        )


def pickle_payload(
    value: Any,
    roots: dict[str, Any],
    destination: Destination,
    survey: LibraryDiff | None = None,
    with_large_containers: bool = False,
) -> PickledPayload:
    """`roots` names the parts of `value` for messages.

    A child's first payload has a `survey`, and takes the state of this process and its libraries.
    """
    origins.refresh()
    destination.roots = roots
    pack_once = functools.partial(_pack, value, survey, roots if with_large_containers else {})

    def attempt(destination: Destination, links: list[Any]) -> PickledPayload:
        is_likely = survey is not None and sets_and_nans.found_near_roots(roots)
        packed = pack_once(destination, links, is_likely)
        if packed is None:
            packed = pack_once(destination.fresh_copy(), links, True)
        assert packed is not None
        return packed

    try:
        try:
            packed = _pack_beside_threads(attempt, destination, [])
        except RecursionError:
            packed = _pack_beside_threads(attempt, destination.fresh_copy(), _links(roots))
    except RecursionError:
        raise NotShippableError(
            f"{' or '.join(roots)} is nested too deeply to be sent to another process. "
            "Keep the nodes of a long linked structure in a list."
        ) from None
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise NotShippableError(
            f"{' or '.join(roots)} cannot be sent to another process ({describe_error(error)})."
        ) from error
    if survey and isinstance(destination, ToLoaderWorker):
        state_capture.note_used_by_worker(packed.manifest.libraries)
        if not this_process.modules_of_workers.isdisjoint(packed.held_back):
            return pickle_payload(
                value, roots, destination.fresh_copy(), survey, with_large_containers
            )
    if packed.problems:
        packed.manifest.notes = PlaceholderInfo.on(roots, packed.problems, destination)
    return packed


def _pack_beside_threads(
    attempt: Callable[[Destination, list[Any]], PickledPayload],
    destination: Destination,
    links: list[Any],
) -> PickledPayload:
    """A fork takes all at one instant. A pickler must start again if a container changes."""
    for _ in range(_ATTEMPTS):
        try:
            return attempt(destination, links)
        except RuntimeError as error:
            if not str(error).endswith("during iteration"):
                raise
            destination, reason = destination.fresh_copy(), str(error)
    raise NotShippableError(
        f"A container kept changing as it was being sent to another process ({reason}). "
        "Pause the thread that changes it until the process has started."
    )


def _pack(
    value: Any,
    survey: LibraryDiff | None,
    bulk_roots: dict[str, Any],
    destination: Destination,
    links: list[Any],
    keeps_sets_and_nans: bool,
) -> PickledPayload | None:
    """None if it turns out that `keeps_sets_and_nans` was needed."""
    buffers: list[pickle.PickleBuffer] = []

    def keep_inline(buffer: pickle.PickleBuffer) -> bool:
        if inline := buffer.raw().nbytes < _INLINE_BYTES:
            return inline
        buffers.append(buffer)
        return False

    claims = array_memory.MemoryClaims(destination)
    pickler, marks = Pickler(destination, keep_inline), list[int]()
    definitions, collected = destination.definitions, destination.handles

    def mark() -> None:
        marks.append(len(destination.problems))

    def implicit() -> list[Any]:
        return implicit_globals.pickle_steps(
            definitions, destination.roots, isinstance(destination, ToPoolWorker)
        )

    # First, while nothing of ours holds a row of it: that would make the row look shared.
    bulk_memos, bulk_end = large_containers.write(pickler, bulk_roots), pickler.file.tell()
    state = state_capture.StateCapture(survey, destination) if survey else None
    late, rest = (
        (state.first_step(), [state.last_step(), LazyValue(implicit)]) if state else (None, [])
    )
    if keeps_sets_and_nans:
        pickler.preserve_sets_and_nans()
    if state and state.references:
        pickler.substitute(state.references)
    with collected.collecting() if collected else contextlib.nullcontext():
        rest.append(cache_entries.lru_cache_step(pickler))
        pickler.dumps([late, LazyValue(mark), links, value, LazyValue(mark), rest]).release()
        appendix = ExtraDefinitions.write(pickler) if state else None
    if pickler.has_altered_sets_or_nans(bulk_end):
        pickler.clear_memo()
        destination.reduce_library_object = None  # a cycle, which would hold the user's objects
        return None
    incomplete = {} if destination.is_remote else definitions.incomplete_modules
    from_files = list(filter(modules.is_importable_unchanged, incomplete))
    mended = {position for name in from_files for position in incomplete[name]}
    obstacles = [destination.problems[at] for at in range(*marks) if at not in mended]
    early = state.early_state() if state else None
    manifest = Manifest(list(definitions.libraries), from_files, early, appendix)
    manifest.deferred_plugins = definitions.deferred_plugins
    manifest.own_memos = range(bulk_memos, large_containers.count_memos(pickler) if bulk_end else 0)
    with pickler.file.getbuffer() as whole:
        graph, ahead = whole[bulk_end:], whole[:bulk_end] if bulk_end else None
    held_back = state.held_back if state else {}
    return PickledPayload(
        manifest, graph, ahead, buffers + claims.collect_buffers(), obstacles, held_back, pickler
    )


def _links(roots: dict[str, Any]) -> list[Any]:
    """Objects along long chains, far end first. Once they are in the memo, recursion is short."""
    depths: dict[int, int] = {id(None): 0}
    chosen = []
    trails = []
    for trail, part in object_graph.walk(roots):
        trails.append(trail)  # keeps the ids valid
        depth = depths[id(trail)] = depths[id(trail[0])] + 1
        if depth % _LINK_SPACING == 0 and not object_graph.is_code(part):
            chosen.append(part)
    return chosen[::-1]


class Payload:
    """The sender's side: the file, and all that it refers to.

    Keep it until every child has loaded it. The thread that starts them makes the tickets.
    """

    def __init__(
        self,
        value: Any,
        roots: dict[str, Any],
        destination: Destination,
        survey: LibraryDiff | None = None,
        shelf: LoaderCache | None = None,
    ) -> None:
        began = time.perf_counter()
        packed = pickle_payload(
            value, roots, destination, survey, with_large_containers=shelf is not None
        )
        definitions = packed.pickler.destination.definitions
        refuse_if_strict(roots, packed)
        self.size = packed.size
        self.libraries = packed.manifest.libraries
        self.defers_plugins = bool(packed.manifest.deferred_plugins)
        self.held_back = packed.held_back
        self.definitions = definitions.sent_definitions
        self.type_summary = packed.type_summary
        self._packed = packed
        buffers = [buffer.raw() for buffer in packed.buffers]
        places: list[Any] = (
            shelf.store(packed.large_containers, buffers) if shelf else [None] * len(buffers)
        )
        self.large_containers, self._segments = (
            (shelf.large_containers, shelf.segments) if shelf else (None, [])
        )
        is_kept = shelf and shelf.keep_if_there_is_room()
        if self.size > _HUGE_GLOBAL_BYTES and not is_kept:
            _warn_of_huge_globals(definitions, roots)
        own = [packed.graph, *(b for b, place in zip(buffers, places, strict=True) if not place)]
        self._file, self._manifest_at = allocation.create_nameless_file(
            sum(map(len, own)), lambda file: _write(file, own, places, packed.manifest)
        )
        for view in filter(None, (packed.graph, packed.large_containers)):
            view.release()
        packed.pickler.file.close()
        self.seconds = time.perf_counter() - began

    @functools.cached_property
    def process_state(self) -> ProcessState:
        return ProcessState.capture()

    @property
    def has_single_use_values(self) -> bool:
        """Whether a ticket can be opened only once."""
        shared = self._packed.pickler.destination.handles
        return bool(shared and shared.single_use)

    def handles_for_child(self, envelope: handles.OutgoingHandles) -> PayloadHandles:
        """What one child needs to open the payload. Its handles go into `envelope`."""
        shared = self._packed.pickler.destination.handles
        assert shared is not None
        own = handles.OutgoingHandles()
        with own.collecting():
            single_use = pickle.dumps(
                [CallOnLoad(*_flat(r(value))) for r, value in shared.single_use]
            )
        return PayloadHandles(
            envelope.descriptor(self._file.fileno()),
            self._manifest_at,
            self.large_containers and envelope.descriptor(self.large_containers.fileno()),
            [envelope.descriptor(segment.fileno()) for segment in self._segments],
            [envelope.duplicate_for_child(number) for number in shared.numbers],
            single_use,
            [envelope.duplicate_for_child(number) for number in own.numbers],
        )

    def close_file(self) -> None:
        """Once its last ticket has been sent."""
        self._file.close()

    def __del__(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()


def refuse_if_strict(roots: dict[str, Any], packed: PickledPayload) -> None:
    if packed.problems and this_process.settings.read("strict"):
        found = fixes.describe_problems(roots, packed.problems, problem_paths.fallback_path(roots))
        raise NotShippableError("\n".join(map(str, found)))


def _flat(reduced: tuple[Callable[..., Any], tuple[Any, ...]]) -> tuple[Any, ...]:
    return reduced[0], *reduced[1]


def _write(
    file: IO[bytes], own: list[memoryview], places: list[BufferSpan | None], manifest: Manifest
) -> int:
    spans = allocation.write_aligned(file, own)
    manifest.graph_end, in_own = spans[0][1], iter(spans[1:])
    manifest.places = [place or BufferSpan(None, *next(in_own)) for place in places]
    pickle.dump(manifest, file)
    return spans[-1][1]


def _warn_of_huge_globals(definitions: DefinitionWriter, roots: dict[str, Any]) -> None:
    passed: set[int] = set()
    object_graph.total_size(roots, seen=passed)
    sent = (each for space in definitions.namespaces.values() for each in space.sent.items())
    sizes = ((name, object_graph.total_size(value, seen=passed)) for name, value in sent)
    print_new_items(
        "your code uses large global variables, which are copied whenever a child process starts",
        [f"{name} ({format_size(size)})" for name, size in sizes if size > _HUGE_GLOBAL_BYTES],
        "To avoid the copy, save an array with np.save, and use np.load(file, mmap_mode='r').",
    )


_DEPTH = 2  # the arguments, and a list or dict among them


def share_argument_tensors(arguments: Iterable[Any]) -> frozenset[int]:
    """Move them to shared memory, and return their ids. Those inside other objects stay private."""
    found = list(_tensors_in(tuple(arguments), _DEPTH)) if "torch" in sys.modules else []
    for tensor in found:
        if tensors.is_dense_on_cpu(tensor) and not tensor.is_shared():
            tensor.share_memory_()
    return frozenset(map(id, found))


def _tensors_in(value: Any, depth: int) -> Iterator[Any]:
    torch, kind = sys.modules["torch"], type(value)
    if issubclass(kind, torch.Tensor):
        yield value
    elif issubclass(kind, torch.nn.Module):
        yield from (each for each in (*value.parameters(), *value.buffers()) if not _lazy(each))
    elif depth and kind in (tuple, list, dict):
        for part in list(value.values()) if kind is dict else value:
            yield from _tensors_in(part, depth - 1)


def _lazy(tensor: Any) -> bool:
    return bool(sys.modules["torch"].nn.parameter.is_lazy(tensor))
