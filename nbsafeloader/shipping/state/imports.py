"""Tell a job when libraries are about to be imported, and when that is over."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from typing import Any

from nbsafeloader.base.patches import Patches
from nbsafeloader.objects import origins
from nbsafeloader.shipping.code import modules


class _Progress(threading.local):
    depth = 0
    has_begun = False


class Imports:
    """A library and all that it imports count as one, so nothing is half imported `after`.

    Each call comes on the thread that imports.
    """

    def __init__(self, patches: Patches) -> None:
        self.before: list[Callable[[], object]] = []
        self.after: list[Callable[[], object]] = []
        self._progress = _Progress()
        patches.wrap("importlib._bootstrap:_load_unlocked", self._run_module)
        patches.wrap("importlib._bootstrap:_find_and_load_unlocked", self._find_module)

    def import_as_one(self, names: Iterable[str]) -> None:
        self.call_as_one(lambda: modules.import_libraries(names))

    def call_as_one(self, importing: Callable[[], Any]) -> Any:
        self._progress.depth += 1
        try:
            return importing()
        finally:
            self._progress.depth -= 1
            self._end()

    def _run_module(self, original: Any, spec: Any) -> Any:
        __tracebackhide__ = True
        progress = self._progress
        if not progress.depth and origins.is_users(spec):
            try:
                return original(spec)
            finally:
                progress.has_begun = True
        if not progress.has_begun:
            progress.has_begun = True
            for action in self.before:
                action()
        progress.depth += 1
        try:
            return original(spec)
        finally:
            progress.depth -= 1

    def _find_module(self, original: Any, *args: Any) -> Any:
        __tracebackhide__ = True
        try:
            return original(*args)
        finally:
            self._end()

    def _end(self) -> None:
        if self._progress.has_begun and not self._progress.depth:
            self._progress.has_begun = False
            for action in self.after:
                action()
