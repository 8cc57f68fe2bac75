"""What the notebook has changed in libraries, and which of that child processes get."""

from __future__ import annotations

import html
import re
import sys
from dataclasses import dataclass

from nbsafeloader.base import torch_private
from nbsafeloader.base.errors import ON_CHILD_START
from nbsafeloader.diagnosis.markup import code, page, paragraph, table
from nbsafeloader.objects import origins
from nbsafeloader.processes.parent.supervisor import supervisor
from nbsafeloader.shipping.code import source_text
from nbsafeloader.shipping.destination import ToProcess
from nbsafeloader.shipping.state import assigned, caches, intent, places
from nbsafeloader.shipping.state.differences import Difference, is_plain
from nbsafeloader.shipping.state.outgoing import Sender
from nbsafeloader.shipping.state.surveyor import Survey
from nbsafeloader.shipping.state.tokens import PID

_ALWAYS_SENT = (
    "They also get environment variables, logging, warning filters, and common settings that "
    "live in C, such as those of torch.set_default_dtype, np.seterr, decimal and csv. These are "
    "not listed. Other changes inside C code cannot be seen or sent."
)


@dataclass(frozen=True)
class Change:
    name: str
    is_shown: bool  # or else it looks like a library's own bookkeeping
    value: str = ""  # only a number, a boolean or None, since text may be a secret
    why_not_sent: str | None = None


@dataclass(frozen=True, repr=False)
class LibraryChanges:
    """It shows as tables in a notebook, and as text elsewhere."""

    sent: tuple[Change, ...]
    not_sent: tuple[Change, ...]

    def __repr__(self) -> str:
        lines = [self._headline()]
        for (heading, _), rows in self._tables().items():
            lines += [f"{heading}:"] * bool(rows)
            lines += [f"  {name}" + f"  ({remark})" * bool(remark) for name, remark in rows]
        return "\n".join([*lines, *self._notes()])

    def _repr_html_(self) -> str:
        tables = [
            table(headings, [(code(name), html.escape(remark)) for name, remark in rows])
            for headings, rows in self._tables().items()
        ]
        return page(self._headline(), *tables, *map(paragraph, self._notes()))

    def _headline(self) -> str:
        sent, not_sent = len(_rows(self.sent)), len(_rows(self.not_sent))
        return (
            f"Changes to libraries since their import: {sent} will reach workers and other child "
            f"processes, and {not_sent or 'none'} will {'not' if not_sent else 'be left out'}."
        )

    def _tables(self) -> dict[tuple[str, str], list[tuple[str, str]]]:
        return {("Not sent", "Why"): _rows(self.not_sent), ("Sent", "Value"): _rows(self.sent)}

    def _notes(self) -> list[str]:
        notes = [f"If they need a change that is not sent, {ON_CHILD_START}", _ALWAYS_SENT]
        if hidden := sum(not each.is_shown for each in (*self.sent, *self.not_sent)):
            notes.append(
                f"{hidden} more look like the libraries' own bookkeeping. This report's .sent and "
                ".not_sent have them all."
            )
        return notes[not _rows(self.not_sent) :]


def _rows(changes: tuple[Change, ...]) -> list[tuple[str, str]]:
    return [(each.name, each.why_not_sent or each.value) for each in changes if each.is_shown]


def check_libraries() -> LibraryChanges:
    """Decide as a start does, without starting a child."""
    words = set(re.findall(r"\w+", " ".join(source_text.texts())))
    with supervisor().survey() as survey:
        found = [*survey.differences, *assigned.unnoticed(survey)]
        sender = Sender(Survey(survey.surveyor, found), ToProcess())
        sender.changes()
        changes = [
            _change(each, survey, words, sender.left_out.get(each))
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
    changes += [Change(f"{name}.*", True, "", why) for name, why in whole.items()]
    changes += [
        Change(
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


def _change(found: Difference, survey: Survey, words: set[str], why_not_sent: str | None) -> Change:
    """`words` are those of the user's source. A call such as set_option() assigns no name there."""
    parts = re.findall(r"\w+", places.spell(found.place))
    is_a_switch = type(found.value) in (bool, int, float) and found.before != PID
    is_a_setting = parts[-1] in words or (is_a_switch and parts[0] in words)
    is_a_setting = is_a_setting and is_plain(*found.contents) and not why_not_sent
    is_shown = is_a_setting or intent.is_deliberate(found, survey.surveyor)
    return Change(places.spell(found.place), is_shown, _value(found.value), why_not_sent)


def _value(value: object) -> str:
    is_short = type(value) in (bool, float, type(None)) or (
        type(value) is int and abs(value) < 2**63
    )
    return repr(value) if is_short else ""
