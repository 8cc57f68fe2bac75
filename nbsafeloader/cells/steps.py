"""The records that provenance.py keeps, and that composer.py writes a file from."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from nbsafeloader.cells.contents import Contents
from nbsafeloader.cells.uses import Uses


@dataclass(eq=False)
class Step:
    """One statement of a cell that made a definition, or a value that depends on the machine."""

    order: int
    questions: frozenset[str] = frozenset()  # that it, or a step before it, asked of the machine
    variables: dict[str, str] = field(default_factory=dict)  # that were set. "" if not known.
    uses: Uses = field(default_factory=Uses)
    inputs: dict[str, Version] = field(default_factory=dict)
    results: dict[str, Contents] = field(default_factory=dict)  # that running it again would give
    rebinds: frozenset[str] = frozenset()
    needs_later: frozenset[str] = frozenset()  # the globals of its lambdas
    text: str = ""  # a definition's is in its recipe
    # Of a definition: the last step on each object that it read, if that name is now another's.
    outlived: dict[str, Step] = field(default_factory=dict)
    is_exact: bool = True  # no other statement ran before its results were noted

    def repeats(self, name: str) -> bool:
        return bool(self.text) and name in self.results

    def frozen(self) -> Step:
        """For a value that depends on the same things, but that no statement would give again."""
        return Step(self.order, self.questions, self.variables)


@dataclass(frozen=True, eq=False)
class Version:
    """A global at one moment."""

    contents: Contents
    step: Step | None = None  # the last that set or changed it
    code: Any = None  # the value itself, if it is a function, a class or a module
    binding: int = -1  # counts the times that its name has been bound, since ids are used again
