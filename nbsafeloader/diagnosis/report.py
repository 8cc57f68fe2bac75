"""What check() found, as text and as HTML."""

from __future__ import annotations

import html
from dataclasses import dataclass

from nbsafeloader.base.errors import format_size
from nbsafeloader.diagnosis.markup import block, code, page, paragraph, table

_PROBLEMS_SHOWN = 50


@dataclass(frozen=True)
class Problem:
    path: str
    type: str
    reason: str
    fix: str


@dataclass(frozen=True)
class Part:
    path: str
    size: int
    is_large_array: bool = False


@dataclass(frozen=True, repr=False)
class Report:
    """What `check` found. It shows as a table in a notebook, and as text elsewhere."""

    name: str
    size: int
    problems: tuple[Problem, ...]
    largest: tuple[Part, ...]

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
            (code(each.path), code(each.type), html.escape(each.reason), block(each.fix))
            for each in self.problems[:_PROBLEMS_SHOWN]
        ]
        largest = [(code(part.path), format_size(part.size)) for part in self._parts()]
        return page(
            self._headline(),
            table(("Part", "Type", "Why", "Fix"), problems),
            table(("Largest parts", "Size"), largest),
            *map(paragraph, self._advice()),
        )

    def _parts(self) -> list[Part]:
        rest = self.size - sum(part.size for part in self.largest)
        return (
            [*self.largest, Part("all else", rest)]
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
