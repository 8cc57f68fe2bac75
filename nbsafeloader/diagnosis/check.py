"""check(): what would stay behind, and what weighs most.

What the notebook has changed in libraries, and which of that child processes get.
"""

from __future__ import annotations

import html
import re
import sys
from dataclasses import dataclass
from typing import Any

from nbsafeloader.base import torch_private
from nbsafeloader.base.errors import ON_CHILD_START_FIX, NotShippableError
from nbsafeloader.base.objects import object_graph, origins
from nbsafeloader.base.stable_names import stable_name
from nbsafeloader.diagnosis.reports import (
    PartSize,
    Problem,
    Report,
    html_code,
    html_page,
    html_paragraph,
    html_table,
)
from nbsafeloader.libraries import diff_entries, send_rules, source_assignments
from nbsafeloader.libraries.diff_entries import DiffEntry, is_plain
from nbsafeloader.libraries.differ import LibraryDiff
from nbsafeloader.libraries.fingerprints import PID
from nbsafeloader.libraries.patch_builder import PatchBuilder
from nbsafeloader.payload import fixes, sender
from nbsafeloader.pickling import source_text
from nbsafeloader.pickling.destination import ToLoaderWorker, ToProcess
from nbsafeloader.processes.parent.supervisor import supervisor

_LARGEST_SHOWN = 5
_PARTS_WEIGHED = 5000
_SMALLEST_SHOWN, _LARGE_ARRAY = 1000, 32 * 10**6


@stable_name
def check(obj: Any) -> Report:
    """Pack `obj` as for a worker, without starting one, and report on the result."""
    return check_named(obj, "obj")


def check_named(value: Any, name: str) -> Report:
    roots = {name: value}
    if any(kind.__name__ == "DataLoader" for kind in type(value).__mro__):
        sent = ("dataset", "collate_fn", "worker_init_fn")
        roots = {f"{name}.{part}": getattr(value, part, None) for part in sent}
    try:
        packed = sender.pickle_payload(roots, roots, ToLoaderWorker())
    except NotShippableError as error:
        why, _, fix = str(error).partition(". ")
        whole = Problem(name, type(value).__qualname__, why, fix)
        return Report(name, 0, (whole,), ())
    problems = tuple(
        Problem(each.path, each.type_name, each.reason, each.problem.fix)
        for each in fixes.describe_problems(roots, packed.problems, f"a part of {name}")
    )
    return Report(name, packed.size, problems, _largest(roots, packed))


def _largest(roots: dict[str, Any], whole: sender.PickledPayload) -> tuple[PartSize, ...]:
    """Each with the bytes that it adds to the smaller ones, so that what they share counts once."""
    sent = whole.pickler.written_ids()  # a __getstate__ may have left a part out
    likely = [
        part for part in object_graph.parts_by_size(roots, _PARTS_WEIGHED) if id(part.value) in sent
    ]
    parts, values, so_far = [], [], _size_of([])
    for _, trail, value in reversed(likely[:_LARGEST_SHOWN]):
        values.append(value)
        before, so_far = so_far, min(_size_of(values), whole.size)
        if (size := so_far - before) >= _SMALLEST_SHOWN:
            is_array = hasattr(type(value), "__array__")
            if is_array and 0 < size - object_graph.shallow_size(value) < _SMALLEST_SHOWN:
                size = object_graph.shallow_size(value)  # its nbytes, without the header
            parts.append(
                PartSize(object_graph.format_path(trail), size, is_array and size >= _LARGE_ARRAY)
            )
    return tuple(sorted(parts, key=lambda part: part.size, reverse=True))


def _size_of(values: list[Any]) -> int:
    return sender.pickle_payload(values, {"parts": values}, ToLoaderWorker()).size


_ALWAYS_SENT = (
    "They also get environment variables, logging, warning filters, and common settings that "
    "live in C, such as those of torch.set_default_dtype, np.seterr, decimal and csv. These are "
    "not listed. Other changes inside C code cannot be seen or sent."
)


@stable_name
@dataclass(frozen=True)
class ReportedChange:
    name: str
    is_shown: bool  # or else it looks like a library's own bookkeeping
    value: str = ""  # only a number, a boolean or None, since text may be a secret
    why_not_sent: str | None = None


@stable_name
@dataclass(frozen=True, repr=False)
class LibraryChanges:
    """It shows as tables in a notebook, and as text elsewhere."""

    sent: tuple[ReportedChange, ...]
    not_sent: tuple[ReportedChange, ...]

    def __repr__(self) -> str:
        lines = [self._headline()]
        for (heading, _), rows in self._tables().items():
            lines += [f"{heading}:"] * bool(rows)
            lines += [f"  {name}" + f"  ({remark})" * bool(remark) for name, remark in rows]
        return "\n".join([*lines, *self._notes()])

    def _repr_html_(self) -> str:
        tables = [
            html_table(headings, [(html_code(name), html.escape(remark)) for name, remark in rows])
            for headings, rows in self._tables().items()
        ]
        return html_page(self._headline(), *tables, *map(html_paragraph, self._notes()))

    def _headline(self) -> str:
        sent, not_sent = len(_rows(self.sent)), len(_rows(self.not_sent))
        return (
            f"Changes to libraries since their import: {sent} will reach workers and other child "
            f"processes, and {not_sent or 'none'} will {'not' if not_sent else 'be left out'}."
        )

    def _tables(self) -> dict[tuple[str, str], list[tuple[str, str]]]:
        return {("Not sent", "Why"): _rows(self.not_sent), ("Sent", "Value"): _rows(self.sent)}

    def _notes(self) -> list[str]:
        notes = [f"If they need a change that is not sent, {ON_CHILD_START_FIX}", _ALWAYS_SENT]
        if hidden := sum(not each.is_shown for each in (*self.sent, *self.not_sent)):
            notes.append(
                f"{hidden} more look like the libraries' own bookkeeping. This report's .sent and "
                ".not_sent have them all."
            )
        return notes[not _rows(self.not_sent) :]


def _rows(changes: tuple[ReportedChange, ...]) -> list[tuple[str, str]]:
    return [(each.name, each.why_not_sent or each.value) for each in changes if each.is_shown]


def check_libraries() -> LibraryChanges:
    """Decide as a start does, without starting a child."""
    words = set(re.findall(r"\w+", " ".join(source_text.user_texts())))
    with supervisor().diff_libraries() as survey:
        found = [*survey.entries, *source_assignments.values_equal_to_baseline(survey)]
        sender = PatchBuilder(LibraryDiff(survey.differ, found), ToProcess())
        sender.build()
        changes = [
            _change(each, survey, words, sender.not_sent.get(each))
            for each in found
            if not (send_rules.is_cache(each) or each.is_a_reordering)
        ]
        uncompared = survey.differ.baseline.uncompared()
    changes += [
        ReportedChange(diff_entries.format_location(place), True, _value(value))
        for place, value in source_assignments.hidden_values([]).items()
    ]
    whole = {name: f"a new process cannot import it: {why}" for name, why in uncompared.items()}
    excluded = (name for name in origins.excluded_modules() if name in sys.modules)
    whole |= dict.fromkeys(excluded, "it is in NBSafeLoader.exclude")
    changes += [ReportedChange(f"{name}.*", True, "", why) for name, why in whole.items()]
    changes += [
        ReportedChange(
            f"{mode}",
            True,
            "",
            "a TorchFunctionMode or TorchDispatchMode is active only where it was entered",
        )
        for mode in torch_private.active_modes()
    ]
    ordered = sorted(set(changes), key=lambda change: ("._" in change.name, change.name))
    return LibraryChanges(
        tuple(each for each in ordered if each.why_not_sent is None),
        tuple(each for each in ordered if each.why_not_sent is not None),
    )


def _change(
    found: DiffEntry, survey: LibraryDiff, words: set[str], why_not_sent: str | None
) -> ReportedChange:
    """`words` are those of the user's source. A call such as set_option() assigns no name there."""
    parts = re.findall(r"\w+", diff_entries.format_location(found.location))
    is_a_switch = type(found.value) in (bool, int, float) and found.before != PID
    is_a_setting = parts[-1] in words or (is_a_switch and parts[0] in words)
    is_a_setting = is_a_setting and is_plain(*found.contents) and not why_not_sent
    is_shown = is_a_setting or send_rules.is_deliberate(found, survey.differ)
    return ReportedChange(
        diff_entries.format_location(found.location), is_shown, _value(found.value), why_not_sent
    )


def _value(value: object) -> str:
    is_short = type(value) in (bool, float, type(None)) or (
        type(value) is int and abs(value) < 2**63
    )
    return repr(value) if is_short else ""
