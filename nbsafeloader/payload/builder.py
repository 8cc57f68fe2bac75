"""Pickle a value, with its code and the process's state, into the parts of a payload.

This runs in the parent, and leaves the result in memory. `sender.py` writes it to a file for local
children, the Ray back end sends it as bytes, and `check()` only inspects it.
"""

from __future__ import annotations

import collections
import contextlib
import pickle
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from nbsafeloader.base.errors import NotShippableError, SendProblem, describe_error
from nbsafeloader.base.objects import object_graph, origins
from nbsafeloader.base.pickle_steps import LazyValue
from nbsafeloader.base.this_process import this_process
from nbsafeloader.libraries import state_capture
from nbsafeloader.libraries.differ import LibraryDiff
from nbsafeloader.payload import fixes, large_containers
from nbsafeloader.payload.fixes import PlaceholderInfo
from nbsafeloader.payload.receiver import ExtraDefinitions, Manifest
from nbsafeloader.pickling import array_memory, implicit_globals, modules, sets_and_nans
from nbsafeloader.pickling.destination import Destination, ToLoaderWorker, ToPoolWorker
from nbsafeloader.pickling.pickler import Pickler, lru_cache_step

_INLINE_BYTES = 4096  # a smaller buffer is copied into the pickle
_LINK_SPACING = 20
_ATTEMPTS = 5  # while another thread keeps changing a container


class TypeSummary(NamedTuple):
    """The types of the objects in a payload."""

    placeholder_counts: collections.Counter[tuple[str, str]]  # by the replaced type's label
    pickled_types: frozenset[type]


@dataclass
class PickledPayload:
    """The parts of a payload, in the parent's memory."""

    manifest: Manifest
    graph: memoryview  # the main pickle, followed by that of any extra definitions
    large_containers: memoryview | None  # the pickles that must be loaded before `graph`
    buffers: list[pickle.PickleBuffer]
    problems: list[tuple[Any, SendProblem]]  # the parts of the value that became placeholders
    held_back: dict[str, Any]  # large library patches, by module, which a child must ask for
    pickler: Pickler  # its memo keeps alive the locks and files that the pickle refers to

    def __del__(self) -> None:
        # The memo is part of a cycle, and would hold the user's objects until a collection.
        self.pickler.clear_memo()

    @property
    def type_summary(self) -> TypeSummary:
        counts = collections.Counter(problem.type_label for _, problem in self.problems)
        return TypeSummary(counts, frozenset(self.pickler.destination.handlers))

    @property
    def size(self) -> int:
        pickles = len(self.graph) + len(self.large_containers or b"")
        return pickles + sum(buffer.raw().nbytes for buffer in self.buffers)


def pickle_payload(
    value: Any,
    roots: dict[str, Any],
    destination: Destination,
    library_diff: LibraryDiff | None = None,
    with_large_containers: bool = False,
) -> PickledPayload:
    """Pickle `value` for `destination`, or raise NotShippableError.

    `roots` has the parts of `value` by the names that error messages use, such as "dataset".
    A child's first payload is given a `library_diff`, and then also holds the state of this
    process and the patches to its libraries.
    """
    origins.refresh()
    destination.roots = roots
    try:
        pickled = _pickle_with_retries(value, destination, library_diff, with_large_containers)
    except RecursionError:
        raise NotShippableError(
            f"{' or '.join(roots)} is nested too deeply to be sent to another process. "
            "Keep the nodes of a long linked structure in a list."
        ) from None
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise NotShippableError(
            f"{' or '.join(roots)} cannot be sent to another process ({describe_error(error)})."
        ) from error
    if library_diff and isinstance(destination, ToLoaderWorker):
        state_capture.note_used_by_worker(pickled.manifest.libraries)
        if not this_process.modules_of_workers.isdisjoint(pickled.held_back):
            # The workers turn out to need a library whose patch was held back.
            fresh = destination.fresh_copy()
            return pickle_payload(value, roots, fresh, library_diff, with_large_containers)
    if pickled.problems:
        pickled.manifest.placeholder_info = PlaceholderInfo.collect(
            roots, pickled.problems, destination
        )
    return pickled


def refuse_if_strict(roots: dict[str, Any], pickled: PickledPayload) -> None:
    """Under the `strict` setting, raise if a part of the value became a placeholder."""
    if pickled.problems and this_process.settings.read("strict"):
        found = fixes.describe_problems(roots, pickled.problems)
        raise NotShippableError("\n".join(map(str, found)))


def _pickle_with_retries(
    value: Any,
    destination: Destination,
    library_diff: LibraryDiff | None,
    with_large_containers: bool,
) -> PickledPayload:
    """Pickle `value` in the quickest way, and start again in the three cases where that fails."""
    roots, links, attempts_left = destination.roots, None, _ATTEMPTS
    preserves_sets_and_nans = False
    while True:
        try:
            if library_diff and not preserves_sets_and_nans:
                preserves_sets_and_nans = sets_and_nans.found_near_roots(roots)
            pickled = _pickle_once(
                value,
                destination,
                library_diff,
                with_large_containers,
                links or [],
                preserves_sets_and_nans,
            )
            if pickled is not None:
                return pickled
            # A set would arrive in another order, or a NaN as another object.
            assert not preserves_sets_and_nans
            preserves_sets_and_nans = True
        except RecursionError:  # as for a long linked list
            if links is not None:
                raise
            links, attempts_left = _links_of_long_chains(roots), _ATTEMPTS
        except RuntimeError as error:
            # A fork copies everything at one instant, but another thread may change a container
            # while the pickler goes through it.
            if not str(error).endswith("during iteration"):
                raise
            if not (attempts_left := attempts_left - 1):
                raise NotShippableError(
                    f"A container kept changing as it was being sent to another process ({error}). "
                    "Pause the thread that changes it until the process has started."
                ) from None
        destination = destination.fresh_copy()


def _pickle_once(
    value: Any,
    destination: Destination,
    library_diff: LibraryDiff | None,
    with_large_containers: bool,
    links: list[Any],
    preserves_sets_and_nans: bool,
) -> PickledPayload | None:
    """Make one attempt. Returns None if it turns out that `preserves_sets_and_nans` was needed."""
    buffers: list[pickle.PickleBuffer] = []
    problem_counts: list[int] = []  # just before `value` is pickled, and just after

    def keep_inline(buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes < _INLINE_BYTES:
            return True
        buffers.append(buffer)
        return False

    claims, pickler = array_memory.MemoryClaims(destination), Pickler(destination, keep_inline)
    definitions, handles = destination.definitions, destination.handles

    def count_problems() -> None:
        problem_counts.append(len(destination.problems))

    def implicit_globals_steps() -> list[Any]:
        takes_tasks = isinstance(destination, ToPoolWorker)
        return implicit_globals.pickle_steps(definitions, destination.roots, takes_tasks)

    # This comes first: if anything of ours held an item of a container, the item would look shared.
    searched = destination.roots if with_large_containers else {}
    container_memos, containers_end = large_containers.write(pickler, searched), pickler.file.tell()

    state = state_capture.StateCapture(library_diff, destination) if library_diff else None
    before = state.first_step() if state else None
    after: list[Any] = [state.last_step(), LazyValue(implicit_globals_steps)] if state else []
    if preserves_sets_and_nans:
        pickler.preserve_sets_and_nans()
    if state and state.references:
        pickler.substitute(state.references)
    with handles.collecting() if handles else contextlib.nullcontext():
        after.append(lru_cache_step(pickler))
        # receiver.load_payload() takes `value` from its position in this list.
        parts = [before, LazyValue(count_problems), links, value, LazyValue(count_problems), after]
        pickler.dumps(parts).release()
        extra_definitions = _write_extra_definitions(pickler) if state else None
    if pickler.has_altered_sets_or_nans(containers_end):
        pickler.clear_memo()
        destination.reduce_library_object = None  # a cycle, which would hold the user's objects
        return None

    # A module that could not be pickled whole is no problem if the child can import its file.
    from_files = _importable(definitions.incomplete_modules, destination)
    solved = {position for name in from_files for position in definitions.incomplete_modules[name]}
    problems = [destination.problems[at] for at in range(*problem_counts) if at not in solved]
    early_state = state.early_state() if state else None
    all_memos = large_containers.count_memos(pickler) if containers_end else 0
    manifest = Manifest(
        libraries=list(definitions.libraries),
        from_files=from_files,
        deferred_plugins=definitions.deferred_plugins,
        early_state=early_state,
        extra_definitions=extra_definitions,
        job_memos=range(container_memos, all_memos),
    )
    with pickler.file.getbuffer() as whole:
        graph = whole[containers_end:]
        containers = whole[:containers_end] if containers_end else None
    all_buffers, held_back = buffers + claims.collect_buffers(), state.held_back if state else {}
    return PickledPayload(manifest, graph, containers, all_buffers, problems, held_back, pickler)


def _write_extra_definitions(pickler: Pickler) -> ExtraDefinitions | None:
    """Append a pickle of the notebook's unsent functions and classes, if the child may need them.

    The modules that they need are listed apart, so that a child imports those only on demand.
    """
    destination, definitions = pickler.destination, pickler.destination.definitions
    # Nobody knows yet what a pool's tasks will read. Most read no pickle, and must not suffer.
    is_precaution = isinstance(destination, ToPoolWorker) and not definitions.may_unpickle
    is_wanted = definitions.may_unpickle or is_precaution
    if not (is_wanted and (names := implicit_globals.unsent_definition_names(definitions))):
        return None
    definitions.weighs_by_pickling = is_precaution
    of_main_pickle = definitions.libraries, definitions.incomplete_modules
    definitions.libraries, definitions.incomplete_modules = {}, {}
    definitions.queue(definitions.globals_of(origins.main_globals()), names)
    try:
        pickler.dumps([definitions.flush(), lru_cache_step(pickler)]).release()
    except Exception:
        if is_precaution:  # the part that has been written is never read
            return None
        raise
    finally:
        libraries, incomplete = definitions.libraries, definitions.incomplete_modules
        definitions.libraries, definitions.incomplete_modules = of_main_pickle
    # Any other child whose code unpickles loads them at once, since it may pass them on.
    is_lazy = is_precaution or isinstance(destination, ToLoaderWorker)
    return ExtraDefinitions(names, list(libraries), _importable(incomplete, destination), is_lazy)


def _importable(user_modules: Iterable[str], destination: Destination) -> list[str]:
    """The modules among `user_modules` that the child can import from their files instead."""
    return [] if destination.is_remote else [*filter(modules.is_importable_unchanged, user_modules)]


def _links_of_long_chains(roots: dict[str, Any]) -> list[Any]:
    """Return objects at intervals along deep chains of references, the far end first.

    Pickling these first puts them in the memo, so that the pickler never has to recurse far.
    """
    depths: dict[int, int] = {id(None): 0}
    links = []
    trails = []
    for trail, part in object_graph.walk(roots):
        trails.append(trail)  # keeps the ids valid
        depth = depths[id(trail)] = depths[id(trail[0])] + 1
        if depth % _LINK_SPACING == 0 and not object_graph.is_code(part):
            links.append(part)
    return links[::-1]
