"""What check() found, as text and as HTML.

What compare() found, as text and as HTML.

The HTML that reports are made of.
"""

from __future__ import annotations

import html
from collections.abc import Sequence
from dataclasses import dataclass

from nbsafeloader.base.errors import format_size
from nbsafeloader.base.stable_names import stable_name
from nbsafeloader.diagnosis.batch_diff import Difference

_PROBLEMS_SHOWN = 50


@stable_name
@dataclass(frozen=True)
class Problem:
    path: str
    type: str
    reason: str
    fix: str


@stable_name
@dataclass(frozen=True)
class PartSize:
    path: str
    size: int
    is_large_array: bool = False


@stable_name
@dataclass(frozen=True, repr=False)
class Report:
    """What `check` found. It shows as a table in a notebook, and as text elsewhere."""

    name: str
    size: int
    problems: tuple[Problem, ...]
    largest: tuple[PartSize, ...]

    @property
    def ok(self) -> bool:
        return not self.problems

    def __repr__(self) -> str:
        lines = [self._headline()]
        for fix, problems in self._by_fix().items():
            lines += [f"  {each.path} ({each.type}): {each.reason}" for each in problems]
            lines.append(f"    Fix: {fix}")  # its code keeps the indentation of the cell
        if self.largest:
            lines.append("Largest parts:")
            lines += [f"  {format_size(part.size):>7}  {part.path}" for part in self._parts()]
        return "\n".join([*lines, *self._advice()])

    def _repr_html_(self) -> str:
        problems = [
            (
                html_code(each.path),
                html_code(each.type),
                html.escape(each.reason),
                _html_block(each.fix),
            )
            for each in self.problems[:_PROBLEMS_SHOWN]
        ]
        largest = [(html_code(part.path), format_size(part.size)) for part in self._parts()]
        return html_page(
            self._headline(),
            html_table(("Part", "Type", "Why", "Fix"), problems),
            html_table(("Largest parts", "Size"), largest),
            *map(html_paragraph, self._advice()),
        )

    def _parts(self) -> list[PartSize]:
        rest = self.size - sum(part.size for part in self.largest)
        return (
            [*self.largest, PartSize("all else", rest)]
            if self.largest and rest > 0
            else [*self.largest]
        )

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
        more = f" The first {_PROBLEMS_SHOWN} are shown; .problems has all." * (
            count > _PROBLEMS_SHOWN
        )
        return (
            f"{count} part{'s' * (count > 1)} of {self.name} cannot be sent to workers. That is "
            f"harmless unless a worker uses {'one' if count > 1 else 'it'}.{more}"
        ) + f" The rest is {format_size(self.size)} to send." * bool(self.largest)

    def _by_fix(self) -> dict[str, list[Problem]]:
        groups: dict[str, list[Problem]] = {}
        for problem in self.problems[:_PROBLEMS_SHOWN]:
            groups.setdefault(problem.fix, []).append(problem)
        return groups


_DIFFERENCES_SHOWN = 20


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
                html_code(each.path),
                str(each.batch),
                html_code(each.in_worker),
                html_code(each.in_notebook),
            )
            for each in self.differences[:_DIFFERENCES_SHOWN]
        ]
        return html_page(
            self._headline(),
            html_table(("Value", "Batch", "In a worker", "In the notebook"), rows),
            *(html_paragraph(f"Note: {note}") for note in self.notes),
        )

    def _headline(self) -> str:
        if count := len(self.differences):
            more = f" The first {_DIFFERENCES_SHOWN} are shown; .differences has all."
            headline = f"Workers and the notebook differ in {count} value{'s' * (count > 1)}."
            return headline + more * (count > _DIFFERENCES_SHOWN)
        if not self.ok:
            return f"The comparison is inconclusive: {self.inconclusive}"
        return f"Workers and the notebook agree on {self.batches} batch{'es' * (self.batches > 1)}."


def html_page(headline: str, *blocks: str) -> str:
    """The classes keep MathJax from reading dollar signs."""
    body = f"<b>{html.escape(headline)}</b>{''.join(blocks)}"
    return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'


def html_code(text: str) -> str:
    return f"<code>{html.escape(text)}</code>"


def _html_block(text: str) -> str:
    """It keeps its lines, so that code in it can be pasted."""
    return f'<pre style="white-space:pre-wrap;word-break:normal">{html.escape(text)}</pre>'


def html_paragraph(text: str) -> str:
    return f"<p>{html.escape(text)}</p>"


def html_table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Its cells are HTML already."""

    def row(tag: str, cells: Sequence[str]) -> str:
        return (
            "<tr>" + "".join(f'<{tag} style="text-align:left">{c}</{tag}>' for c in cells) + "</tr>"
        )

    body = "".join(row("td", cells) for cells in rows)
    return f"<table>{row('th', headings)}{body}</table>" if rows else ""
