"""The results of `check()` and `compare()`: tables in a notebook, and text elsewhere.

Users may store these objects, so keep their names and fields.
"""

from __future__ import annotations

import html
from collections.abc import Sequence
from dataclasses import dataclass

from nbsafeloader.base.errors import ON_CHILD_START_FIX, format_size
from nbsafeloader.base.stable_names import stable_name

_PROBLEMS_SHOWN = 50
_DIFFERENCES_SHOWN = 20
_ALWAYS_SENT = (
    "They also get environment variables, logging, warning filters, and common settings that "
    "live in C, such as those of torch.set_default_dtype, np.seterr, decimal and csv. These are "
    "not listed. Other changes inside C code cannot be seen or sent."
)


@stable_name
@dataclass(frozen=True)
class Problem:
    """A part of the checked value that cannot be sent to workers."""

    path: str
    type: str
    reason: str
    fix: str


@stable_name
@dataclass(frozen=True)
class PartSize:
    """A part of the checked value, and the bytes that it adds to what is sent."""

    path: str
    size: int
    is_large_array: bool = False


@stable_name
@dataclass(frozen=True, repr=False)
class Report:
    """What `check` found. It shows as a table in a notebook, and as text elsewhere.

    `size` is the number of bytes that would be sent.
    """

    name: str
    size: int
    problems: tuple[Problem, ...]
    largest: tuple[PartSize, ...]

    @property
    def ok(self) -> bool:
        return not self.problems

    def __repr__(self) -> str:
        lines = [self._headline()]
        for fix, problems in self._problems_by_fix().items():
            lines += [f"  {each.path} ({each.type}): {each.reason}" for each in problems]
            lines.append(f"    Fix: {fix}")  # its code keeps the indentation of the cell
        if self.largest:
            lines.append("Largest parts:")
            lines += [
                f"  {format_size(part.size):>7}  {part.path}" for part in self._largest_and_rest()
            ]
        return "\n".join([*lines, *self._advice()])

    def _repr_html_(self) -> str:
        problems = [
            (
                _html_code(each.path),
                _html_code(each.type),
                html.escape(each.reason),
                _html_block(each.fix),
            )
            for each in self.problems[:_PROBLEMS_SHOWN]
        ]
        largest = [
            (_html_code(part.path), format_size(part.size)) for part in self._largest_and_rest()
        ]
        return _html_page(
            self._headline(),
            _html_table(("Part", "Type", "Why", "Fix"), problems),
            _html_table(("Largest parts", "Size"), largest),
            *map(_html_paragraph, self._advice()),
        )

    def _largest_and_rest(self) -> list[PartSize]:
        parts = list(self.largest)
        rest = self.size - sum(part.size for part in parts)
        return [*parts, PartSize("all else", rest)] if parts and rest > 0 else parts

    def _advice(self) -> list[str]:
        arrays = ", ".join(part.path for part in self.largest if part.is_large_array)
        advice = (
            f"Large arrays ({arrays}) are copied once for all workers, and checked for changes at "
            "each epoch. To save that memory and time, write them with np.save and open them "
            "with np.load(path, mmap_mode='r'), which gives an np.memmap. With "
            "persistent_workers=True they are checked only once."
        )
        return [advice] if arrays else []

    def _headline(self) -> str:
        count = len(self.problems)
        if not count:
            return f"All of {self.name} can be sent to workers: {format_size(self.size)}."
        headline = (
            f"{count} part{'s' * (count > 1)} of {self.name} cannot be sent to workers. That is "
            f"harmless unless a worker uses {'one' if count > 1 else 'it'}."
        )
        if count > _PROBLEMS_SHOWN:
            headline += f" The first {_PROBLEMS_SHOWN} are shown; .problems has all."
        if self.largest:
            headline += f" The rest is {format_size(self.size)} to send."
        return headline

    def _problems_by_fix(self) -> dict[str, list[Problem]]:
        groups: dict[str, list[Problem]] = {}
        for problem in self.problems[:_PROBLEMS_SHOWN]:
            groups.setdefault(problem.fix, []).append(problem)
        return groups


@stable_name
@dataclass(frozen=True)
class ReportedChange:
    """One value in a library that differs from a clean import."""

    name: str
    is_shown: bool  # False if it looks like a library's own bookkeeping
    value: str = ""  # only a number, a boolean or None, since text may be a secret
    why_not_sent: str | None = None


@stable_name
@dataclass(frozen=True, repr=False)
class LibraryChanges:
    """The notebook's changes to libraries, as `%nbsafeloader check` lists them."""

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
            _html_table(
                headings, [(_html_code(name), html.escape(remark)) for name, remark in rows]
            )
            for headings, rows in self._tables().items()
        ]
        return _html_page(self._headline(), *tables, *map(_html_paragraph, self._notes()))

    def _headline(self) -> str:
        sent, not_sent = len(_shown_rows(self.sent)), len(_shown_rows(self.not_sent))
        return (
            f"Changes to libraries since their import: {sent} will reach workers and other child "
            f"processes, and {not_sent or 'none'} will {'not' if not_sent else 'be left out'}."
        )

    def _tables(self) -> dict[tuple[str, str], list[tuple[str, str]]]:
        """Return the rows of each table, by its two headings."""
        return {
            ("Not sent", "Why"): _shown_rows(self.not_sent),
            ("Sent", "Value"): _shown_rows(self.sent),
        }

    def _notes(self) -> list[str]:
        notes = [_ALWAYS_SENT]
        if _shown_rows(self.not_sent):
            notes.insert(0, f"If they need a change that is not sent, {ON_CHILD_START_FIX}")
        if hidden := sum(not each.is_shown for each in (*self.sent, *self.not_sent)):
            notes.append(
                f"{hidden} more look like the libraries' own bookkeeping. This report's .sent and "
                ".not_sent have them all."
            )
        return notes


def _shown_rows(changes: tuple[ReportedChange, ...]) -> list[tuple[str, str]]:
    return [(each.name, each.why_not_sent or each.value) for each in changes if each.is_shown]


@stable_name
@dataclass(frozen=True)
class Difference:
    """A path that differs, in the first batch where it does, with both values as short text."""

    path: str
    batch: int
    in_worker: str
    in_notebook: str


@stable_name
@dataclass(frozen=True, repr=False)
class Comparison:
    """What `compare` found. It shows as a table in a notebook, and as text elsewhere."""

    batches: int
    differences: tuple[Difference, ...] = ()
    notes: tuple[str, ...] = ()
    inconclusive: str = ""  # why a lack of differences would prove nothing

    @property
    def ok(self) -> bool:
        return bool(self.batches) and not self.differences and not self.inconclusive

    def __repr__(self) -> str:
        lines = [self._headline()]
        for each in self.differences[:_DIFFERENCES_SHOWN]:
            lines.append(f"  {each.path}, in batch {each.batch}")
            for side, text in (("worker:  ", each.in_worker), ("notebook:", each.in_notebook)):
                lines.append(f"    {side} {text}".replace("\n", "\n" + " " * 14))
        return "\n".join([*lines, *(f"Note: {note}" for note in self.notes)])

    def _repr_html_(self) -> str:
        rows = [
            (
                _html_code(each.path),
                str(each.batch),
                _html_code(each.in_worker),
                _html_code(each.in_notebook),
            )
            for each in self.differences[:_DIFFERENCES_SHOWN]
        ]
        return _html_page(
            self._headline(),
            _html_table(("Value", "Batch", "In a worker", "In the notebook"), rows),
            *(_html_paragraph(f"Note: {note}") for note in self.notes),
        )

    def _headline(self) -> str:
        if count := len(self.differences):
            more = f" The first {_DIFFERENCES_SHOWN} are shown; .differences has all."
            headline = f"Workers and the notebook differ in {count} value{'s' * (count > 1)}."
            return headline + more * (count > _DIFFERENCES_SHOWN)
        if not self.ok:
            return f"The comparison is inconclusive: {self.inconclusive}"
        return f"Workers and the notebook agree on {self.batches} batch{'es' * (self.batches > 1)}."


def _html_page(headline: str, *blocks: str) -> str:
    # The CSS classes keep MathJax from reading dollar signs as formulas.
    body = f"<b>{html.escape(headline)}</b>{''.join(blocks)}"
    return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'


def _html_code(text: str) -> str:
    return f"<code>{html.escape(text)}</code>"


def _html_block(text: str) -> str:
    """Return `text` with its lines kept, so that code in it can be pasted."""
    return f'<pre style="white-space:pre-wrap;word-break:normal">{html.escape(text)}</pre>'


def _html_paragraph(text: str) -> str:
    return f"<p>{html.escape(text)}</p>"


def _html_table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Return a table of cells that are HTML already, or nothing if there are no rows."""

    def row(tag: str, cells: Sequence[str]) -> str:
        return (
            "<tr>" + "".join(f'<{tag} style="text-align:left">{c}</{tag}>' for c in cells) + "</tr>"
        )

    body = "".join(row("td", cells) for cells in rows)
    return f"<table>{row('th', headings)}{body}</table>" if rows else ""
