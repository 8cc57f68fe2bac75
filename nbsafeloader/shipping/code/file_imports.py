"""Run the file of a module of the user's in a child, since it holds what cannot be sent."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
import tokenize
from collections.abc import Iterator
from typing import Any

from nbsafeloader.base.patches import Patches
from nbsafeloader.objects import origins
from nbsafeloader.shipping import received
from nbsafeloader.shipping.code import bindings
from nbsafeloader.shipping.code.modules import live_code, nested_code


def import_all(names: list[str]) -> None:
    """Import as stock spawn does, and let the parent's values override what that made."""
    if not names:
        return
    before, job = set(sys.modules), received.current()
    with Patches() as patches:
        patches.set(job.loading, "from_files", True)
        patches.wrap("logging:FileHandler.__init__", _keeping_the_log)
        if all(name in job.parents_modules for name in names):  # so these show its effects already
            patches.enter_context(_keeping(job.filled_by_parent))
        for name in names:
            importlib.import_module(name)
    for name in set(sys.modules) - before:
        if origins.is_user_module(name):
            bindings.mark_from_file(vars(sys.modules[name]))


def _keeping_the_log(
    original: Any, handler: Any, filename: Any, mode: str = "a", *args: Any, **options: Any
) -> None:
    original(handler, filename, mode.replace("w", "a"), *args, **options)


@contextlib.contextmanager
def _keeping(filled: list[tuple[Any, Any]]) -> Iterator[None]:
    """A library that the file is the first to import adds to `filled` meanwhile."""
    containers: list[Any] = [sys.path, *(each for each, _ in filled)]
    earlier, count = [(each, each.copy()) for each in containers], len(filled)
    try:
        yield
    finally:
        for container, contents in earlier + filled[count:]:
            if type(container) is dict:
                container.update(contents)
            else:
                container[:] = contents


def importable_unchanged(name: str) -> bool:
    """Whether importing `name` elsewhere would give the code that is loaded here."""
    namespace = origins.namespace_of(sys.modules.get(name))
    file = namespace.get("__file__")
    if name in origins.MAIN_NAMES or origins.is_partial(namespace) or not isinstance(file, str):
        return False
    stem = os.path.splitext(file)[0].removesuffix(f"{os.sep}__init__")
    tail = name.replace(".", os.sep)
    if not stem.endswith(os.sep + tail):
        return False  # loaded by path, under an invented name
    try:
        with tokenize.open(file) as source:
            on_disk = set(nested_code(compile(source.read(), file, "exec", dont_inherit=True)))
    except (OSError, SyntaxError, ValueError):
        return False
    return all(code in on_disk for code in live_code(namespace) if code.co_filename == file)
