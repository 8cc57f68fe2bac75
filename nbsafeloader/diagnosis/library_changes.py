"""What the notebook has changed in libraries, and which of that child processes get."""

from __future__ import annotations

import html
import sys
from collections import defaultdict
from dataclasses import dataclass

from nbsafeloader.base import torch_private
from nbsafeloader.base.errors import ON_CHILD_START
from nbsafeloader.diagnosis.markup import code, page, paragraph, table
from nbsafeloader.objects import origins
from nbsafeloader.processes.parent.supervisor import supervisor
from nbsafeloader.shipping.destination import ToProcess
from nbsafeloader.shipping.state import assigned, caches, intent, places
from nbsafeloader.shipping.state.differences import Difference
from nbsafeloader.shipping.state.outgoing import Sender
from nbsafeloader.shipping.state.surveyor import Survey

_NAMED_FOR_A_LIBRARY = 8
_ALWAYS_SENT = (
    "They also get environment variables, logging, warning filters, and common settings that live "
    "in C, such as torch's default dtype. Other changes inside C code cannot be seen or sent."
)


@dataclass(frozen=True)
class Change:
    name: str
    is_yours: bool  # or else the library has probably made it, by itself or when it was called
    value: str = ""  # only a number, a boolean or None, since text may be a secret
    why_not_sent: str | None = None


@dataclass(frozen=True, repr=False)
class LibraryChanges:
    """It shows as tables in a notebook, and as text elsewhere."""

    sent: tuple[Change, ...]
    not_sent: tuple[Change, ...]

    def __repr__(self) -> str:
        lines = [self._headline()]
        for (heading, _), rows in self._tables():
            lines += [f"{heading}:"] * bool(rows)
            lines += [f"  {name}" + f"  ({remark})" * bool(remark) for name, remark in rows]
        return "\n".join([*lines, *self._notes()])

    def _repr_html_(self) -> str:
        tables = [
            table(headings, [(code(name), html.escape(remark)) for name, remark in rows])
            for headings, rows in self._tables()
        ]
        return page(self._headline(), *tables, *map(paragraph, self._notes()))

    def _headline(self) -> str:
        if count := sum(change.is_yours for change in self.not_sent):
            return f"Child processes will not get {count} of your changes to libraries."
        return "Child processes get every change of yours that was found in a library."

    def _tables(self) -> list[tuple[tuple[str, str], list[tuple[str, str]]]]:
        yours, others = "your changes", "changes that libraries made, or made for you"
        return [
            ((f"Not sent: {yours}", "Why"), _rows(self.not_sent, are_yours=True)),
            ((f"Sent: {yours}", "Value"), _rows(self.sent, are_yours=True)),
            ((f"Not sent: {others}", "Why"), _rows(self.not_sent, are_yours=False)),
            ((f"Sent: {others}", "Value"), _rows(self.sent, are_yours=False)),
        ]

    def _notes(self) -> list[str]:
        return [_ALWAYS_SENT, f"If children need a change that is not sent, {ON_CHILD_START}"]


def _rows(changes: tuple[Change, ...], are_yours: bool) -> list[tuple[str, str]]:
    by_library, rows = defaultdict(list), []
    for change in changes:
        if change.is_yours == are_yours:
            by_library[change.name.partition(".")[0]].append(change)
    for library, own in by_library.items():
        shown = own if are_yours else own[:_NAMED_FOR_A_LIBRARY]
        rows += [(each.name, each.why_not_sent or each.value) for each in shown]
        if len(own) > len(shown):
            rows.append((f"and {len(own) - len(shown)} more in {library}", ""))
    return rows


def check_libraries() -> LibraryChanges:
    """Decide as a start does, without starting a child."""
    with supervisor().survey() as survey:
        found = [*survey.differences, *assigned.unnoticed(survey)]
        sender = Sender(Survey(survey.surveyor, found), ToProcess())
        sender.changes()
        changes = [
            _change(each, intent.is_deliberate(each, survey.surveyor), sender.left_out.get(each))
            for each in found
            if not (caches.is_cache(each) or each.is_a_reordering)
        ]
        uncompared = survey.surveyor.baseline.uncompared()
    changes += [
        Change(places.spell(place), True, _value(value))
        for place, value in assigned.properties([]).items()
    ]
    whole = {name: f"a new process cannot import it: {why}" for name, why in uncompared.items()}
    excluded = (name for name in origins.exclusions() if name in sys.modules)
    whole |= dict.fromkeys(excluded, "it is in NBSafeLoader.exclude")
    changes += [Change(f"{name}.*", False, "", why) for name, why in whole.items()]
    changes += [
        Change(f"the torch mode {mode}", True, "", "a mode is active only where it was entered")
        for mode in torch_private.active_modes()
    ]
    ordered = sorted(set(changes), key=lambda change: ("._" in change.name, change.name))
    return LibraryChanges(
        tuple(each for each in ordered if each.why_not_sent is None),
        tuple(each for each in ordered if each.why_not_sent is not None),
    )


def _change(found: Difference, is_yours: bool, why_not_sent: str | None) -> Change:
    return Change(places.spell(found.place), is_yours, _value(found.value), why_not_sent)


def _value(value: object) -> str:
    is_short = type(value) in (bool, float, type(None)) or (
        type(value) is int and abs(value) < 2**63
    )
    return repr(value) if is_short else ""
