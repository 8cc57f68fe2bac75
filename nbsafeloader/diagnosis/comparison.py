"""What compare() found, as text and as HTML."""

from __future__ import annotations

from dataclasses import dataclass

from nbsafeloader.diagnosis.differences import Difference
from nbsafeloader.diagnosis.markup import code, page, paragraph, table

_DIFFERENCES_SHOWN = 20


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
            (code(each.path), str(each.batch), code(each.in_worker), code(each.in_notebook))
            for each in self.differences[:_DIFFERENCES_SHOWN]
        ]
        return page(
            self._headline(),
            table(("Value", "Batch", "In a worker", "In the notebook"), rows),
            *(paragraph(f"Note: {note}") for note in self.notes),
        )

    def _headline(self) -> str:
        if count := len(self.differences):
            more = f" The first {_DIFFERENCES_SHOWN} are shown; .differences has all."
            headline = f"Workers and the notebook differ in {count} value{'s' * (count > 1)}."
            return headline + more * (count > _DIFFERENCES_SHOWN)
        if not self.ok:
            return f"The comparison is inconclusive: {self.inconclusive}"
        return f"Workers and the notebook agree on {self.batches} batch{'es' * (self.batches > 1)}."
