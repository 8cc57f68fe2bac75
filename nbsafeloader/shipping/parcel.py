"""A parcel: one object graph, packed once, that any number of children can map.

    [ pickle | large buffers, each aligned | manifest ]

Children map the buffers copy-on-write, so arrays are held once and each child's edits stay its own.
A loader's parcel leaves its large buffers and its bulk to segments, which outlast it.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import pickle
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

from nbsafeloader.base.errors import NotShippableError, Obstacle, describe, format_size, say_new
from nbsafeloader.base.this_process import this_process
from nbsafeloader.memory import files, handles
from nbsafeloader.memory.segments import Place, Shelf
from nbsafeloader.objects import origins, paths
from nbsafeloader.objects.steps import Call, Later
from nbsafeloader.shipping import bulk, cache_entries, contents, findings, sets_and_nans
from nbsafeloader.shipping.advice import fixes
from nbsafeloader.shipping.appendix import Appendix
from nbsafeloader.shipping.code import file_imports, implicit_globals
from nbsafeloader.shipping.code.definitions import Definitions
from nbsafeloader.shipping.destination import Destination, ToPool, ToWorker
from nbsafeloader.shipping.opening import Manifest, Ticket
from nbsafeloader.shipping.pickler import Pickler
from nbsafeloader.shipping.stand_in_notes import StandInNotes
from nbsafeloader.shipping.state import ambient, on_demand
from nbsafeloader.shipping.state.process import ProcessState
from nbsafeloader.shipping.state.surveyor import Survey

_INLINE_BYTES = 4096
_HUGE_GLOBAL_BYTES = 500_000_000
_LINK_SPACING = 20
_ATTEMPTS = 5


class Kinds(NamedTuple):
    """What is in a parcel."""

    stayed: collections.Counter[tuple[str, str]]  # how many stand-ins, for each type's label
    met: frozenset[type]


@dataclass
class Packed:
    manifest: Manifest
    graph: memoryview
    bulk: memoryview | None  # the pickles that come before it
    buffers: list[pickle.PickleBuffer]
    obstacles: list[tuple[Any, Obstacle]]  # inside the value itself
    held_back: dict[str, Any]  # the changes to libraries, by module, that wait to be asked for
    pickler: Pickler  # its memo keeps alive the locks and files that the pickle refers to

    def __del__(self) -> None:
        # The memo is part of a cycle, and would hold the user's objects until a collection.
        self.pickler.clear_memo()

    @property
    def kinds(self) -> Kinds:
        stayed = collections.Counter(each.label for _, each in self.obstacles)
        return Kinds(stayed, frozenset(self.pickler.destination.handlers))

    @property
    def size(self) -> int:
        return len(self.graph) + len(self.bulk or b"") + sum(b.raw().nbytes for b in self.buffers)


def pack(
    value: Any,
    roots: dict[str, Any],
    destination: Destination,
    survey: Survey | None = None,
    with_bulk: bool = False,
) -> Packed:
    """`roots` names the parts of `value` for messages.

    A child's first parcel has a `survey`, and takes the state of this process and its libraries.
    """
    origins.refresh()
    destination.roots = roots
    pack_once = functools.partial(_pack, value, survey, roots if with_bulk else {})

    def attempt(destination: Destination, links: list[Any]) -> Packed:
        is_likely = survey is not None and sets_and_nans.are_near(roots)
        packed = pack_once(destination, links, is_likely)
        if packed is None:
            packed = pack_once(destination.anew(), links, True)
        assert packed is not None
        return packed

    try:
        try:
            packed = _pack_beside_threads(attempt, destination, [])
        except RecursionError:
            packed = _pack_beside_threads(attempt, destination.anew(), _links(roots))
    except RecursionError:
        raise NotShippableError(
            f"{' or '.join(roots)} is nested too deeply to be sent to another process. "
            "Keep the nodes of a long linked structure in a list."
        ) from None
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise NotShippableError(
            f"{' or '.join(roots)} cannot be sent to another process ({describe(error)})."
        ) from error
    if survey and isinstance(destination, ToWorker):
        on_demand.note_use(packed.manifest.libraries)
        if not this_process.modules_of_workers.isdisjoint(packed.held_back):
            return pack(value, roots, destination.anew(), survey, with_bulk)
    if packed.obstacles:
        packed.manifest.notes = StandInNotes.on(roots, packed.obstacles, destination)
    return packed


def _pack_beside_threads(
    attempt: Callable[[Destination, list[Any]], Packed], destination: Destination, links: list[Any]
) -> Packed:
    """A fork takes all at one instant. A pickler must start again if a container changes."""
    for _ in range(_ATTEMPTS):
        try:
            return attempt(destination, links)
        except RuntimeError as error:
            if not str(error).endswith("during iteration"):
                raise
            destination, reason = destination.anew(), str(error)
    raise NotShippableError(
        f"A container kept changing as it was being sent to another process ({reason}). "
        "Pause the thread that changes it until the process has started."
    )


def _pack(
    value: Any,
    survey: Survey | None,
    bulk_roots: dict[str, Any],
    destination: Destination,
    links: list[Any],
    keeps_sets_and_nans: bool,
) -> Packed | None:
    """None if it turns out that `keeps_sets_and_nans` was needed."""
    buffers: list[pickle.PickleBuffer] = []

    def keep_inline(buffer: pickle.PickleBuffer) -> bool:
        if inline := buffer.raw().nbytes < _INLINE_BYTES:
            return inline
        buffers.append(buffer)
        return False

    claims = contents.Contents(destination)
    pickler, marks = Pickler(destination, keep_inline), list[int]()
    definitions, collected = destination.definitions, destination.handles

    def mark() -> None:
        marks.append(len(destination.obstacles))

    def implicit() -> list[Any]:
        return implicit_globals.steps(
            definitions, destination.roots, isinstance(destination, ToPool)
        )

    # First, while nothing of ours holds a row of it: that would make the row look shared.
    bulk_memos, bulk_end = bulk.write(pickler, bulk_roots), pickler.file.tell()
    state = ambient.Ambience(survey, destination) if survey else None
    late, rest = (state.first_step(), [state.last_step(), Later(implicit)]) if state else (None, [])
    if keeps_sets_and_nans:
        pickler.keep_sets_and_nans()
    if state and state.references:
        pickler.refer_to(state.references)
    with collected.collecting() if collected else contextlib.nullcontext():
        rest.append(cache_entries.step(pickler))
        pickler.dumps([late, Later(mark), links, value, Later(mark), rest]).release()
        appendix = Appendix.write(pickler) if state else None
    if pickler.has_spoiled_sets_or_nans(bulk_end):
        pickler.clear_memo()
        destination.reference_to = None  # a cycle, which would hold the user's objects
        return None
    incomplete = {} if destination.is_remote else definitions.incomplete
    from_files = list(filter(file_imports.importable_unchanged, incomplete))
    mended = {position for name in from_files for position in incomplete[name]}
    obstacles = [destination.obstacles[at] for at in range(*marks) if at not in mended]
    early = state.early() if state else None
    manifest = Manifest(list(definitions.libraries), from_files, early, appendix)
    manifest.deferred_plugins = definitions.deferred_plugins
    manifest.own_memos = range(bulk_memos, bulk.count_memos(pickler) if bulk_end else 0)
    with pickler.file.getbuffer() as whole:
        graph, ahead = whole[bulk_end:], whole[:bulk_end] if bulk_end else None
    held_back = state.held_back if state else {}
    return Packed(manifest, graph, ahead, buffers + claims.settle(), obstacles, held_back, pickler)


def _links(roots: dict[str, Any]) -> list[Any]:
    """Objects along long chains, far end first. Once they are in the memo, recursion is short."""
    depths: dict[int, int] = {id(None): 0}
    chosen = []
    trails = []
    for trail, part in paths.walk(roots):
        trails.append(trail)  # keeps the ids valid
        depth = depths[id(trail)] = depths[id(trail[0])] + 1
        if depth % _LINK_SPACING == 0 and not paths.is_code(part):
            chosen.append(part)
    return chosen[::-1]


class Parcel:
    """The sender's side: the file, and all that it refers to.

    Keep it until every child has loaded it. The thread that starts them makes the tickets.
    """

    def __init__(
        self,
        value: Any,
        roots: dict[str, Any],
        destination: Destination,
        survey: Survey | None = None,
        shelf: Shelf | None = None,
    ) -> None:
        began = time.perf_counter()
        packed = pack(value, roots, destination, survey, with_bulk=shelf is not None)
        definitions = packed.pickler.destination.definitions
        refuse_if_strict(roots, packed)
        self.size = packed.size
        self.libraries = packed.manifest.libraries
        self.defers_plugins = bool(packed.manifest.deferred_plugins)
        self.held_back = packed.held_back
        self.definitions = definitions.shipped
        self.kinds = packed.kinds
        self._packed = packed
        buffers = [buffer.raw() for buffer in packed.buffers]
        places: list[Any] = shelf.stock(packed.bulk, buffers) if shelf else [None] * len(buffers)
        self.bulk, self._segments = (shelf.bulk, shelf.segments) if shelf else (None, [])
        is_kept = shelf and shelf.keep_if_there_is_room()
        if self.size > _HUGE_GLOBAL_BYTES and not is_kept:
            _warn_of_huge_globals(definitions, roots)
        own = [packed.graph, *(b for b, place in zip(buffers, places, strict=True) if not place)]
        self._file, self._manifest_at = files.create(
            sum(map(len, own)), lambda file: _write(file, own, places, packed.manifest)
        )
        for view in filter(None, (packed.graph, packed.bulk)):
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

    def ticket(self, envelope: handles.Handles) -> Ticket:
        """What one child needs to open the parcel. Its handles go into `envelope`."""
        shared = self._packed.pickler.destination.handles
        assert shared is not None
        own = handles.Handles()
        with own.collecting():
            single_use = pickle.dumps([Call(*_flat(r(value))) for r, value in shared.single_use])
        return Ticket(
            envelope.descriptor(self._file.fileno()),
            self._manifest_at,
            self.bulk and envelope.descriptor(self.bulk.fileno()),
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


def refuse_if_strict(roots: dict[str, Any], packed: Packed) -> None:
    if packed.obstacles and this_process.settings.read("strict"):
        found = fixes.advised(roots, packed.obstacles, findings.a_part_of(roots))
        raise NotShippableError("\n".join(map(str, found)))


def _flat(reduced: tuple[Callable[..., Any], tuple[Any, ...]]) -> tuple[Any, ...]:
    return reduced[0], *reduced[1]


def _write(
    file: IO[bytes], own: list[memoryview], places: list[Place | None], manifest: Manifest
) -> int:
    spans = files.write_aligned(file, own)
    manifest.graph_end, in_own = spans[0][1], iter(spans[1:])
    manifest.places = [place or Place(None, *next(in_own)) for place in places]
    pickle.dump(manifest, file)
    return spans[-1][1]


def _warn_of_huge_globals(definitions: Definitions, roots: dict[str, Any]) -> None:
    passed: set[int] = set()
    paths.weigh(roots, seen=passed)
    sent = (each for space in definitions.spaces.values() for each in space.sent.items())
    sizes = ((name, paths.weigh(value, seen=passed)) for name, value in sent)
    say_new(
        "your code uses large global variables, which are copied whenever a child process starts",
        [f"{name} ({format_size(size)})" for name, size in sizes if size > _HUGE_GLOBAL_BYTES],
        "To avoid the copy, save an array with np.save, and use np.load(file, mmap_mode='r').",
    )
