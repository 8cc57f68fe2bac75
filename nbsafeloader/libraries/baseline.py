"""What libraries hold in a clean interpreter: how it is described there, and kept here.

What has changed in a library's logger since its import, which a child repeats for itself.
"""

from __future__ import annotations

import logging
import marshal
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from nbsafeloader.libraries import library_modules
from nbsafeloader.libraries.change_detector import ChangeDetector
from nbsafeloader.libraries.fingerprints import Fingerprint, Fingerprinter, Key

_NODES_IN_A_PART = 12_000  # which take a quarter of a second
Node = int  # the number of one object in the clean interpreter


@dataclass
class Baseline:
    """A graph of descriptions, or the part of one that is new."""

    modules: dict[str, Node] = field(default_factory=dict)
    nodes: dict[Node, bytes] = field(default_factory=dict)  # a tenth of the size that way
    failures: dict[str, str] = field(default_factory=dict)  # why a module did not import
    loggers: dict[str, LoggerOutline] = field(default_factory=dict)

    def read(self, node: Node) -> tuple[dict[Key, Fingerprint], dict[Key, Node]]:
        """The tokens of its parts, and the nodes of those that are open."""
        return marshal.loads(self.nodes[node])  # type: ignore[no-any-return]

    def uncompared(self) -> dict[str, str]:
        """The outermost modules that it lacks, each with its error."""
        lacking = self.failures.keys() - self.modules.keys()
        return {
            name: self.failures[name]
            for name in lacking
            if library_modules.is_compared(name) and name.rpartition(".")[0] not in lacking
        }

    def contributors(self, module: str) -> list[str]:
        """The modules whose code is entered in `module`'s lists and tables."""
        held = (self.read(node)[0] for node in self.read(self.modules[module])[1].values())
        entries = tuple(
            token for tokens in held for key, token in tokens.items() if type(key) is tuple
        )
        return sorted({*_modules_named(entries)} & self.modules.keys())


def _modules_named(token: tuple[Fingerprint, ...]) -> Iterator[str]:
    if token[:1] in (("def",), ("class",)):
        yield token[1]
    for part in token:
        if type(part) is tuple:
            yield from _modules_named(part)


class BaselineBuilder:
    """The clean interpreter's side. An import may change what earlier ones made."""

    def __init__(self) -> None:
        self._objects: dict[Node, Any] = {}  # by id, which they keep while they are held
        self._told: dict[Node, int] = {}  # hashes
        self._watch: ChangeDetector[Any] = ChangeDetector()
        self._unwatched: list[Any] = []

    def describe_new(
        self, failures: dict[str, str], send_part: Callable[[Baseline], object]
    ) -> Baseline:
        """The last part. Each has whole modules, so the parent can compare it in the meantime."""
        found, reader = Baseline(), Fingerprinter(is_baseline=True)
        suspects, self._unwatched = [*self._watch.take_suspects(), *self._unwatched], []
        self._describe(suspects, reader, found)
        for name, module in library_modules.compared_modules().items():
            if len(found.nodes) > _NODES_IN_A_PART:
                send_part(found)
                found = Baseline()
            if id(module) not in self._objects:
                found.modules[name], self._objects[id(module)] = id(module), module
                self._describe([module], reader, found)
        self._watch.add_functions(reader.plain_functions)
        reader.forget()
        for name, logger in all_loggers().items():
            found.loggers[name] = logger_outline(logger)
        found.failures = failures
        return found

    def _describe(self, owners: list[Any], reader: Fingerprinter, found: Baseline) -> None:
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


LoggerOutline = dict[str, Any]  # `propagate`, and a label for each handler and filter
_LISTS = ("handlers", "filters")


def all_loggers() -> dict[str, logging.Logger]:
    known = {"": logging.root, **logging.root.manager.loggerDict}
    return {name: each for name, each in known.items() if isinstance(each, logging.Logger)}


def logger_outline(logger: logging.Logger) -> LoggerOutline:
    """In terms that can be compared between processes."""
    lists = {key: [*map(_label, getattr(logger, key))] for key in _LISTS}
    return {"propagate": bool(logger.propagate), **lists}


def logger_changes(
    logger: logging.Logger, clean: LoggerOutline | None, can_send: Callable[[list[Any], str], bool]
) -> dict[str, Any]:
    """In a list, a number stands for the member that the import puts at that position."""
    now, clean = logger_outline(logger), clean or {"propagate": True, "handlers": [], "filters": []}
    found = {key: getattr(logger, key) for key in now if now[key] != clean[key]}
    for key in found.keys() & _LISTS:
        unmatched, members = list(clean[key]), []
        for member, label in zip(found[key], now[key], strict=False):
            if label in unmatched:
                member = unmatched.index(label)
                unmatched[member] = None
            members.append(member)
        found[key] = members
        if not can_send(members, f"the list of {key} of the logger {logger.name!r}"):
            del found[key]
    return found


def with_own_members(members: list[Any], own: list[Any]) -> list[Any]:
    """The child's side of such a list."""
    return [m for each in members for m in (own[each : each + 1] if type(each) is int else [each])]


def _label(member: Any) -> str:
    """Its class, and the settings that people change on a handler."""
    kind = type(member)
    if not isinstance(member, logging.Handler):
        return f"{kind.__module__}.{kind.__qualname__}"
    held = vars(member)
    formatter, filters = held.get("formatter"), [*map(_label, held.get("filters", ()))]
    target = held.get("baseFilename") or held.get("stream") is sys.stdout
    form = _label(formatter), getattr(formatter, "_fmt", None), getattr(formatter, "datefmt", None)
    return repr((kind.__qualname__, held.get("level"), target, form, filters))
