"""What libraries hold in a clean interpreter: how it is described there, and kept here."""

from __future__ import annotations

import marshal
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from nbsafeloader.shipping.state import library_loggers, scope
from nbsafeloader.shipping.state.tokens import Key, Reader, Token
from nbsafeloader.shipping.state.watch import Watch

_NODES_IN_A_PART = 12_000  # which take a quarter of a second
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
        self._told: dict[Node, int] = {}  # hashes
        self._watch: Watch[Any] = Watch()
        self._unwatched: list[Any] = []

    def news(self, failures: dict[str, str], send_part: Callable[[Baseline], object]) -> Baseline:
        """The last part. Each has whole modules, so the parent can compare it in the meantime."""
        found, reader = Baseline(), Reader(is_baseline=True)
        suspects, self._unwatched = [*self._watch.take_suspects(), *self._unwatched], []
        self._describe(suspects, reader, found)
        for name, module in scope.compared_modules().items():
            if len(found.nodes) > _NODES_IN_A_PART:
                send_part(found)
                found = Baseline()
            if id(module) not in self._objects:
                found.modules[name], self._objects[id(module)] = id(module), module
                self._describe([module], reader, found)
        self._watch.add_functions(reader.plain_functions)
        reader.forget()
        for name, logger in library_loggers.loggers().items():
            found.loggers[name] = library_loggers.outline(logger)
        found.failures = failures
        return found

    def _describe(self, owners: list[Any], reader: Reader, found: Baseline) -> None:
        """With all that they lead to, unless that has been told."""
        for owner in owners:
            self._watch.add(owner, owner)
            seen = reader.describe(owner)
            self._watch.add_to_last(seen.natives)
            if seen.is_per_thread:
                self._unwatched.append(owner)
            nodes = {}
            for key in seen.open:
                if (node := id(part := seen.parts[key])) not in self._objects:
                    self._objects[node] = part
                    owners.append(part)
                nodes[key] = node
            if hash(told := marshal.dumps((seen.tokens, nodes))) != self._told.get(id(owner)):
                found.nodes[id(owner)], self._told[id(owner)] = told, hash(told)
