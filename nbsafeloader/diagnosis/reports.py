"""The results of `check()` and `compare()`: tables in a notebook, and text elsewhere.

Users may store these objects, so keep their names and fields.
"""

from __future__ import annotations

import abc
import html
from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass

from nbsafeloader.base.errors import ON_CHILD_START_FIX, format_size
from nbsafeloader.base.stable_names import stable_name

_PROBLEMS_SHOWN = 50
_DIFFERENCES_SHOWN = 20
_ALWAYS_SENT = (
    "They also get environment variables, logging, warning filters, and common settings that "
    "live in C, such as those of torch.set_default_dtype, np.seterr, decimal and csv. These are "
    "not listed. Other changes inside C code cannot be seen or sent."
)
# How a column of a table shows its cells. A block keeps its lines, so that its code can be pasted.
_TEXT, _CODE = "{}", "<code>{}</code>"
_BLOCK = '<pre style="white-space:pre-wrap;word-break:normal">{}</pre>'


class _ReportPage(abc.ABC):
    """Shows a headline, a body and notes. The body is lines in text, and tables in HTML."""

    @abc.abstractmethod
    def _headline(self) -> str: ...

    @abc.abstractmethod
    def _lines(self) -> list[str]: ...

    @abc.abstractmethod
    def _tables(self) -> list[str]: ...

    @abc.abstractmethod
    def _notes(self) -> list[str]: ...

    def __repr__(self) -> str:
        return "\n".join([self._headline(), *self._lines(), *self._notes()])

    def _repr_html_(self) -> str:
        notes = (f"<p>{html.escape(note)}</p>" for note in self._notes())
        page = "".join([f"<b>{html.escape(self._headline())}</b>", *self._tables(), *notes])
        # The CSS classes keep MathJax from reading dollar signs as formulas.
        return f'<div class="tex2jax_ignore mathjax_ignore">{page}</div>'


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
class Report(_ReportPage):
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

    def _lines(self) -> list[str]:
        lines, by_fix = [], dict[str, list[Problem]]()
        for problem in self.problems[:_PROBLEMS_SHOWN]:
            by_fix.setdefault(problem.fix, []).append(problem)
        for fix, problems in by_fix.items():
            lines += [f"  {each.path} ({each.type}): {each.reason}" for each in problems]
            lines.append(f"    Fix: {fix}")  # its code keeps the indentation of the cell
        if self.largest:
            lines.append("Largest parts:")
        return lines + [f"  {size:>7}  {path}" for path, size in self._sizes()]

    def _tables(self) -> list[str]:
        columns = {"Part": _CODE, "Type": _CODE, "Why": _TEXT, "Fix": _BLOCK}
        return [
            _html_table(columns, [*map(astuple, self.problems[:_PROBLEMS_SHOWN])]),
            _html_table({"Largest parts": _CODE, "Size": _TEXT}, self._sizes()),
        ]

    def _sizes(self) -> list[tuple[str, str]]:
        rows = [(part.path, format_size(part.size)) for part in self.largest]
        rest = self.size - sum(part.size for part in self.largest)
        return [*rows, ("all else", format_size(rest))] if rows and rest > 0 else rows

    def _notes(self) -> list[str]:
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
class LibraryChanges(_ReportPage):
    """The notebook's changes to libraries, as `%nbsafeloader check` lists them."""

    sent: tuple[ReportedChange, ...]
    not_sent: tuple[ReportedChange, ...]

    def _lines(self) -> list[str]:
        lines = []
        for heading, changes in (("Not sent:", self.not_sent), ("Sent:", self.sent)):
            if rows := _shown_rows(changes):
                lines.append(heading)
                lines += [f"  {name}" + f"  ({remark})" * bool(remark) for name, remark in rows]
        return lines

    def _tables(self) -> list[str]:
        return [
            _html_table({"Not sent": _CODE, "Why": _TEXT}, _shown_rows(self.not_sent)),
            _html_table({"Sent": _CODE, "Value": _TEXT}, _shown_rows(self.sent)),
        ]

    def _headline(self) -> str:
        sent, not_sent = len(_shown_rows(self.sent)), len(_shown_rows(self.not_sent))
        return (
            f"Changes to libraries since their import: {sent} will reach workers and other child "
            f"processes, and {not_sent or 'none'} will {'not' if not_sent else 'be left out'}."
        )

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
class Comparison(_ReportPage):
    """What `compare` found. It shows as a table in a notebook, and as text elsewhere."""

    batches: int
    differences: tuple[Difference, ...] = ()
    notes: tuple[str, ...] = ()
    inconclusive: str = ""  # why a lack of differences would prove nothing

    @property
    def ok(self) -> bool:
        return bool(self.batches) and not self.differences and not self.inconclusive

    def _lines(self) -> list[str]:
        lines = []
        for each in self.differences[:_DIFFERENCES_SHOWN]:
            lines.append(f"  {each.path}, in batch {each.batch}")
            for side, text in (("worker:  ", each.in_worker), ("notebook:", each.in_notebook)):
                lines.append(f"    {side} {text}".replace("\n", "\n" + " " * 14))
        return lines

    def _tables(self) -> list[str]:
        columns = {"Value": _CODE, "Batch": _TEXT, "In a worker": _CODE, "In the notebook": _CODE}
        return [_html_table(columns, [*map(astuple, self.differences[:_DIFFERENCES_SHOWN])])]

    def _notes(self) -> list[str]:
        return [f"Note: {note}" for note in self.notes]

    def _headline(self) -> str:
        if count := len(self.differences):
            more = f" The first {_DIFFERENCES_SHOWN} are shown; .differences has all."
            headline = f"Workers and the notebook differ in {count} value{'s' * (count > 1)}."
            return headline + more * (count > _DIFFERENCES_SHOWN)
        if not self.ok:
            return f"The comparison is inconclusive: {self.inconclusive}"
        return f"Workers and the notebook agree on {self.batches} batch{'es' * (self.batches > 1)}."


def _html_table(columns: dict[str, str], rows: Sequence[Sequence[object]]) -> str:
    """Return a table, or "" if there are no rows. `columns` has each heading with its format."""
    table = _html_row("th", columns)
    for row in rows:
        texts = (html.escape(str(cell)) for cell in row)
        table += _html_row("td", map(str.format, columns.values(), texts))
    return f"<table>{table}</table>" if rows else ""


def _html_row(tag: str, cells: Iterable[str]) -> str:
    row = "".join(f'<{tag} style="text-align:left">{cell}</{tag}>' for cell in cells)
    return f"<tr>{row}</tr>"
