"""check(): what would stay behind, and what weighs most."""

from __future__ import annotations

import heapq
import html
from dataclasses import dataclass
from typing import Any

from nbsafeloader.base.errors import NotShippableError, format_size
from nbsafeloader.shipping import parcel, paths
from nbsafeloader.shipping.pickler import Options

_LARGEST_SHOWN = 5
_PROBLEMS_SHOWN = 50
_CROWDED = 50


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
            lines.append(f"    Fix: {fix}")
        if self.largest:
            lines.append("Largest parts:")
            lines += [f"  {format_size(part.size):>7}  {part.path}" for part in self.largest]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        problems = [
            (_code(each.path), _code(each.type), html.escape(each.reason), html.escape(each.fix))
            for each in self.problems[:_PROBLEMS_SHOWN]
        ]
        largest = [(_code(part.path), format_size(part.size)) for part in self.largest]
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><b>{html.escape(self._headline())}</b>'
            f"{_table(('Path', 'Type', 'Why', 'Fix'), problems)}"
            f"{_table(('Largest parts', 'Size'), largest)}</div>"
        )

    def _headline(self) -> str:
        count = len(self.problems)
        if not count:
            return f"{self.name} can travel whole: {format_size(self.size)} to send."
        more = f" The first {_PROBLEMS_SHOWN} are shown; .problems has all." * (
            count > _PROBLEMS_SHOWN
        )
        return (
            f"{count} part{'s' * (count > 1)} of {self.name} cannot travel. "
            f"That is harmless unless a worker uses {'one' if count > 1 else 'it'}.{more}"
        )

    def _by_fix(self) -> dict[str, list[Problem]]:
        groups: dict[str, list[Problem]] = {}
        for problem in self.problems[:_PROBLEMS_SHOWN]:
            groups.setdefault(problem.fix, []).append(problem)
        return groups


def check(obj: Any) -> Report:
    """Pack `obj` as for a worker, without starting one, and report on the result."""
    return check_named(obj, "obj")


def check_named(value: Any, name: str) -> Report:
    roots = {name: value}
    if any(kind.__name__ == "DataLoader" for kind in type(value).__mro__):
        sent = ("dataset", "collate_fn", "worker_init_fn")
        roots = {f"{name}.{part}": getattr(value, part, None) for part in sent}
    try:
        packed = parcel.pack(roots, roots, Options(with_state=False, for_loader=True))
    except NotShippableError as error:
        why, _, fix = str(error).partition(". ")
        whole = Problem(name, type(value).__qualname__, why, fix)
        return Report(name, 0, (whole,), _largest(roots))
    found = paths.find(roots, (value for value, _ in packed.problems))
    problems = tuple(
        Problem(found.get(id(value), f"a part of {name}"), why.type_name, why.reason, why.fix)
        for value, why in packed.problems
    )
    return Report(name, packed.size, problems, _largest(roots))


def _largest(roots: dict[str, Any]) -> tuple[Part, ...]:
    """Open up objects and short containers, and weigh the rest whole."""
    parts, opened, weighed = [], set(), set[int]()
    queue: list[tuple[Any, Any, int]] = [((None, ("{}", k)), v, 0) for k, v in roots.items()]
    for trail, value, depth in queue:
        if id(value) in opened:
            continue
        opened.add(id(value))
        inside = paths.few_parts(value, _CROWDED) if depth < 8 and len(queue) < 5000 else None
        if inside:
            queue += [((trail, step), part, depth + 1) for step, part in inside]
        elif size := paths.weigh(value, seen=weighed):
            parts.append((size, trail))
    largest = heapq.nlargest(_LARGEST_SHOWN, parts, key=lambda part: part[0])
    return tuple(Part(paths.spell(trail), size) for size, trail in largest if size >= 1000)


def _code(text: str) -> str:
    return f"<code>{html.escape(text)}</code>"


def _table(headings: tuple[str, ...], rows: list[Any]) -> str:
    def row(tag: str, cells: tuple[str, ...]) -> str:
        return (
            "<tr>" + "".join(f'<{tag} style="text-align:left">{c}</{tag}>' for c in cells) + "</tr>"
        )

    body = "".join(row("td", cells) for cells in rows)
    return f"<table>{row('th', headings)}{body}</table>" if rows else ""
