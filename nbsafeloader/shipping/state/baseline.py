"""What libraries hold in a clean interpreter: how it is described there, and kept here."""

from __future__ import annotations

import marshal
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from nbsafeloader.shipping.state import library_loggers, scope
from nbsafeloader.shipping.state.tokens import Key, Reader, Token
from nbsafeloader.shipping.state.watch import Watch

Node = int  # the number of one object in the clean interpreter


@dataclass
class Baseline:
    """A graph of descriptions, or the part of one that is new."""

    modules: dict[str, Node] = field(default_factory=dict)
    nodes: dict[Node, bytes] = field(default_factory=dict)  # a tenth of the size that way
    failures: dict[str, str] = field(default_factory=dict)  # why a module did not import
    loggers: dict[str, library_loggers.Outline] = field(default_factory=dict)

    def read(self, node: Node) -> tuple[dict[Key, Token], dict[Key, Node]]:
        """The tokens of its parts, and the nodes of those that are open."""
        return marshal.loads(self.nodes[node])  # type: ignore[no-any-return]

    def uncompared(self) -> dict[str, str]:
        """The outermost modules that it lacks, each with its error."""
        lacking = self.failures.keys() - self.modules.keys()
        return {
            name: self.failures[name]
            for name in lacking
            if scope.is_compared(name) and name.rpartition(".")[0] not in lacking
        }

    def contributors(self, module: str) -> list[str]:
        """The modules whose code is entered in `module`'s lists and tables."""
        held = (self.read(node)[0] for node in self.read(self.modules[module])[1].values())
        entries = tuple(
            token for tokens in held for key, token in tokens.items() if type(key) is tuple
        )
        return sorted({*_modules_named(entries)} & self.modules.keys())


def _modules_named(token: tuple[Token, ...]) -> Iterator[str]:
    if token[:1] in (("def",), ("class",)):
        yield token[1]
    for part in token:
        if type(part) is tuple:
            yield from _modules_named(part)


class Describer:
    """The clean interpreter's side. An import may change what earlier ones made."""

    def __init__(self) -> None:
        self._objects: dict[Node, Any] = {}  # by id, which they keep while they are held
        self._told: dict[Node, bytes] = {}
        self._watch: Watch[Any] = Watch()
        self._unwatched: list[Any] = []

    def news(self, failures: dict[str, str]) -> Baseline:
        found, reader = Baseline(failures=failures), Reader(is_baseline=True)
        waiting, self._unwatched = [*self._watch.take_suspects(), *self._unwatched], []

        def node_of(value: Any) -> Node:
            if id(value) not in self._objects:
                self._objects[id(value)] = value
                waiting.append(value)
            return id(value)

        for name, module in scope.compared_modules().items():
            if id(module) not in self._objects:
                found.modules[name] = node_of(module)
        for owner in waiting:
            self._watch.add(owner, owner)
            seen = reader.describe(owner)
            self._watch.add_to_last(seen.natives)
            if seen.is_per_thread:
                self._unwatched.append(owner)
            told = marshal.dumps(
                (seen.tokens, {key: node_of(seen.parts[key]) for key in seen.open})
            )
            if told != self._told.get(id(owner)):
                found.nodes[id(owner)] = self._told[id(owner)] = told
        self._watch.add_functions(reader.plain_functions)
        for name, logger in library_loggers.loggers().items():
            found.loggers[name] = library_loggers.outline(logger)
        return found
