"""`check()` and `%nbsafeloader check`: report what workers would get, without starting one.

For a value, that is what cannot be sent and what takes the most room. With no value, it is which of
the notebook's changes to libraries are sent.
"""

from __future__ import annotations

import re
import sys
from typing import Any

from nbsafeloader.base import torch_private
from nbsafeloader.base.errors import NotShippableError
from nbsafeloader.base.objects import object_graph, origins, source_index
from nbsafeloader.base.stable_names import stable_name
from nbsafeloader.diagnosis.reports import LibraryChanges, PartSize, Problem, Report, ReportedChange
from nbsafeloader.libraries import diff_entries, send_rules, source_assignments
from nbsafeloader.libraries.diff_entries import DiffEntry, is_plain
from nbsafeloader.libraries.differ import LibraryDiff
from nbsafeloader.libraries.fingerprints import PID
from nbsafeloader.libraries.patch_builder import PatchBuilder
from nbsafeloader.payload import builder, fixes
from nbsafeloader.pickling.destination import ToLoaderWorker, ToProcess
from nbsafeloader.processes.parent.supervisor import supervisor

_PARTS_MEASURED, _PARTS_SHOWN = 5000, 5
_SMALLEST_SHOWN_BYTES, _LARGE_ARRAY_BYTES = 1000, 32 * 10**6


@stable_name
def check(obj: Any) -> Report:
    """Pickle `obj` as for a worker, without starting one, and report on the result.

    The report has `.ok`, `.problems`, `.size` and `.largest`.
    """
    return check_named(obj, "obj")


def check_named(value: Any, name: str) -> Report:
    """As `check`, with `name` at the start of each path in the report."""
    roots = {name: value}
    if any(cls.__name__ == "DataLoader" for cls in type(value).__mro__):
        sent = ("dataset", "collate_fn", "worker_init_fn")
        roots = {f"{name}.{part}": getattr(value, part, None) for part in sent}
    try:
        pickled = builder.pickle_payload(roots, roots, ToLoaderWorker())
    except NotShippableError as error:
        why, _, fix = str(error).partition(". ")
        return Report(name, 0, (Problem(name, type(value).__qualname__, why, fix),), ())
    problems = tuple(
        Problem(each.path, each.type_name, each.reason, each.problem.fix)
        for each in fixes.describe_problems(roots, pickled.problems, f"a part of {name}")
    )
    return Report(name, pickled.size, problems, _largest_parts(roots, pickled))


def check_libraries() -> LibraryChanges:
    """List the notebook's changes to libraries, and decide which are sent as a real start does."""
    source_words = set(re.findall(r"\w+", " ".join(source_index.user_texts())))
    with supervisor().diff_libraries() as diff:
        diff = source_assignments.with_assigned_values(diff)
        patches = PatchBuilder(diff, ToProcess())
        patches.build()
        changes = [
            _describe_entry(entry, diff, source_words, patches.not_sent.get(entry))
            for entry in diff.entries
            if not (send_rules.is_cache(entry) or entry.is_a_reordering)
        ]
        uncompared = diff.differ.baseline.uncompared()
    changes += [
        ReportedChange(diff_entries.format_location(location), True, _format_value(value))
        for location, value in source_assignments.hidden_values([]).items()
    ]
    skipped = {name: f"a new process cannot import it: {why}" for name, why in uncompared.items()}
    excluded = (name for name in origins.excluded_modules() if name in sys.modules)
    skipped |= dict.fromkeys(excluded, "it is in NBSafeLoader.exclude")
    changes += [ReportedChange(f"{name}.*", True, "", why) for name, why in skipped.items()]
    is_local = "a TorchFunctionMode or TorchDispatchMode is active only where it was entered"
    changes += [ReportedChange(f"{m}", True, "", is_local) for m in torch_private.active_modes()]
    ordered = sorted(set(changes), key=lambda change: ("._" in change.name, change.name))
    return LibraryChanges(
        tuple(each for each in ordered if each.why_not_sent is None),
        tuple(each for each in ordered if each.why_not_sent is not None),
    )


def _largest_parts(roots: dict[str, Any], whole: builder.PickledPayload) -> tuple[PartSize, ...]:
    """Return the largest parts, each with the bytes that it adds to the pickle of the smaller ones.

    That way, what two parts share is counted once.
    """
    sent_ids = whole.pickler.written_ids()  # a __getstate__ may have left a part out
    measured = object_graph.parts_by_size(roots, _PARTS_MEASURED)
    candidates = [part for part in measured if id(part.value) in sent_ids]
    parts, values, total = [], [], _pickled_size([])
    for _, trail, value in reversed(candidates[:_PARTS_SHOWN]):
        values.append(value)
        before, total = total, min(_pickled_size(values), whole.size)
        if (size := total - before) >= _SMALLEST_SHOWN_BYTES:
            is_array = hasattr(type(value), "__array__")
            if is_array and 0 < size - object_graph.shallow_size(value) < _SMALLEST_SHOWN_BYTES:
                size = object_graph.shallow_size(value)  # its nbytes, without the pickle's header
            is_large_array = is_array and size >= _LARGE_ARRAY_BYTES
            parts.append(PartSize(object_graph.format_path(trail), size, is_large_array))
    return tuple(sorted(parts, key=lambda part: part.size, reverse=True))


def _pickled_size(values: list[Any]) -> int:
    return builder.pickle_payload(values, {"parts": values}, ToLoaderWorker()).size


def _describe_entry(
    entry: DiffEntry, diff: LibraryDiff, source_words: set[str], why_not_sent: str | None
) -> ReportedChange:
    """Describe one change, and guess whether the user made it or the library did.

    Plain data counts as the user's if the user's source has its last name. For a number, the name
    of its package is enough, since a call such as `set_option()` does not name the attribute.
    """
    name = diff_entries.format_location(entry.location)
    words = re.findall(r"\w+", name)
    is_number = type(entry.value) in (bool, int, float) and entry.before != PID
    is_mentioned = words[-1] in source_words or (is_number and words[0] in source_words)
    is_setting = is_mentioned and is_plain(*entry.contents) and not why_not_sent
    is_shown = is_setting or send_rules.is_deliberate(entry, diff.differ)
    return ReportedChange(name, is_shown, _format_value(entry.value), why_not_sent)


def _format_value(value: object) -> str:
    """Show only a short number, a boolean or None, since text may be a secret."""
    is_short_int = type(value) is int and abs(value) < 2**63
    return repr(value) if is_short_int or type(value) in (bool, float, type(None)) else ""
