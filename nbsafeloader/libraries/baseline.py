"""The baseline: what libraries hold just after their import, recorded by the reference interpreter.

`BaselineBuilder` runs in the reference interpreter. The parent gets a `Baseline` to compare with.
"""

from __future__ import annotations

import logging
import marshal
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from nbsafeloader.libraries import library_modules, raw_access
from nbsafeloader.libraries.change_detector import ChangeDetector
from nbsafeloader.libraries.fingerprints import Fingerprint, Fingerprinter, Key

_NODES_PER_MESSAGE = 12_000  # which take a quarter of a second to describe

Node = int  # the id of a composite object in the reference interpreter
LoggerOutline = dict[str, Any]  # its plain settings, and a label for each handler and filter
LOGGER_LISTS = ("handlers", "filters")


@dataclass
class Baseline:
    """A graph with one node for each composite object in the libraries, or an addition to one."""

    modules: dict[str, Node] = field(default_factory=dict)
    nodes: dict[Node, bytes] = field(default_factory=dict)  # marshalled, at a tenth of the size
    failures: dict[str, str] = field(default_factory=dict)  # why a module did not import
    loggers: dict[str, LoggerOutline] = field(default_factory=dict)

    def read(self, node: Node) -> tuple[dict[Key, Fingerprint], dict[Key, Node]]:
        """Return the fingerprints of the node's parts, and the nodes of its composite parts."""
        return marshal.loads(self.nodes[node])  # type: ignore[no-any-return]

    def uncompared(self) -> dict[str, str]:
        """Return the outermost modules that the reference could not import, each with its error."""
        lacking = self.failures.keys() - self.modules.keys()
        return {
            name: self.failures[name]
            for name in lacking
            if library_modules.is_compared(name) and name.rpartition(".")[0] not in lacking
        }

    def modules_registered_in(self, module: str) -> list[str]:
        """Return the modules that have a function or class in one of `module`'s containers."""
        _, children = self.read(self.modules[module])
        items = tuple(
            fingerprint
            for child in children.values()
            for key, fingerprint in self.read(child)[0].items()
            if type(key) is tuple
        )
        return sorted({*_modules_named(items)} & self.modules.keys())


def _modules_named(fingerprint: tuple[Fingerprint, ...]) -> Iterator[str]:
    if fingerprint[:1] in (("def",), ("class",)):
        yield fingerprint[1]
    for inner in fingerprint:
        if type(inner) is tuple:
            yield from _modules_named(inner)


class BaselineBuilder:
    """Describes the reference interpreter's libraries, each time that it has imported more.

    It lives as long as that interpreter, and runs on its main thread. An import may change what
    earlier imports made, so it watches each object that it has described.
    """

    def __init__(self) -> None:
        self._objects: dict[Node, Any] = {}  # held, so that their ids stay valid
        self._sent_hashes: dict[Node, int] = {}  # of the description that the parent has
        self._detector: ChangeDetector[Any] = ChangeDetector()
        self._per_thread: list[Any] = []  # which the detector cannot watch

    def describe_new(
        self, failures: dict[str, str], send_part: Callable[[Baseline], object]
    ) -> Baseline:
        """Describe all that is new or has changed since the last call.

        A large answer goes to `send_part` in pieces, and the last piece is returned. Each has whole
        modules, so the parent can compare one while the next is described.
        """
        addition, fingerprinter = Baseline(), Fingerprinter(is_baseline=True)
        suspects, self._per_thread = [*self._detector.take_suspects(), *self._per_thread], []
        self._describe(suspects, fingerprinter, addition)
        for name, module in library_modules.compared_modules().items():
            if len(addition.nodes) > _NODES_PER_MESSAGE:
                send_part(addition)
                addition = Baseline()
            if id(module) not in self._objects:
                addition.modules[name], self._objects[id(module)] = id(module), module
                self._describe([module], fingerprinter, addition)
        self._detector.watch_functions(fingerprinter.simple_functions)
        fingerprinter.clear()
        addition.loggers = {name: logger_outline(each) for name, each in all_loggers().items()}
        addition.failures = failures
        return addition

    def _describe(self, queue: list[Any], fingerprinter: Fingerprinter, into: Baseline) -> None:
        """Add the objects in `queue` and all that they lead to, unless the parent has them."""
        for owner in queue:
            self._detector.watch(owner, owner)
            description = fingerprinter.describe(owner)
            self._detector.watch_natives(description.natives)
            if issubclass(type(owner), raw_access.PER_THREAD):
                self._per_thread.append(owner)
            children = {}
            for key in description.composite_keys:
                part = description.parts[key]
                children[key] = node = id(part)
                if node not in self._objects:
                    self._objects[node] = part
                    queue.append(part)
            marshalled = marshal.dumps((description.fingerprints, children))
            if hash(marshalled) != self._sent_hashes.get(id(owner)):
                into.nodes[id(owner)], self._sent_hashes[id(owner)] = marshalled, hash(marshalled)


def all_loggers() -> dict[str, logging.Logger]:
    known = {"": logging.root, **logging.root.manager.loggerDict}
    return {name: each for name, each in known.items() if isinstance(each, logging.Logger)}


def logger_outline(logger: logging.Logger) -> LoggerOutline:
    """Describe a logger in terms that can be compared between processes."""
    lists = {key: [*map(_label, getattr(logger, key))] for key in LOGGER_LISTS}
    switches = {key: bool(getattr(logger, key)) for key in ("propagate", "disabled")}
    return {"level": logger.level, **switches, **lists}


def _label(member: Any) -> str:
    """Name a handler, filter or formatter by its class, and a handler by its usual settings too."""
    kind = type(member)
    if not isinstance(member, logging.Handler):
        return f"{kind.__module__}.{kind.__qualname__}"
    held = vars(member)
    formatter, filters = held.get("formatter"), [*map(_label, held.get("filters", ()))]
    target = held.get("baseFilename") or held.get("stream") is sys.stdout
    form = _label(formatter), getattr(formatter, "_fmt", None), getattr(formatter, "datefmt", None)
    return repr((kind.__qualname__, held.get("level"), target, form, filters))
