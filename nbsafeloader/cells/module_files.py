"""The files of the %%spawnable modules, and their folder's place on the search paths."""

from __future__ import annotations

import contextlib
import hashlib
import linecache
import os
import sys
from collections.abc import Callable
from pathlib import Path

from nbsafeloader.base import temp
from nbsafeloader.cells.composer import Composition


class ModuleFiles:
    """Writes only what has changed, and again whatever has been cleaned away."""

    def __init__(self, folder: Callable[[], temp.TempFolder]) -> None:
        self._temp = folder
        self._written: dict[Path, bytes] = {}
        self._on_path: str | None = None

    def write(self, name: str, composition: Composition) -> Path:
        """Raises OSError if there is no room."""
        folder = self._folder()
        file = folder / f"{name}.py"
        contents = {folder / each: content for each, content in composition.needs.files.items()}
        contents[file] = composition.source.encode()  # last, so that what it reads is there
        for path, content in contents.items():
            digest = hashlib.sha1(content, usedforsecurity=False).digest()
            if self._written.get(path) != digest or not path.exists():
                temp.write_atomically(path, content)
                self._written[path] = digest
        for path in set(folder.glob(f"{name}.*.pkl")) - set(contents):
            path.unlink()
        linecache.cache.pop(str(file), None)
        return file

    def withdraw(self, name: str) -> None:
        for path in [each for each in self._written if each.name.partition(".")[0] == name]:
            with contextlib.suppress(OSError):  # it has gone already
                path.unlink()

    def leave_search_path(self) -> None:
        """Whatever the user has added since stays."""
        entry, self._on_path = self._on_path, None
        if entry in sys.path:
            sys.path.remove(entry)
        entries = os.environ.get("PYTHONPATH", "").split(os.pathsep)
        if entries == [entry]:
            del os.environ["PYTHONPATH"]
        elif entry in entries:
            os.environ["PYTHONPATH"] = os.pathsep.join(each for each in entries if each != entry)

    def _folder(self) -> Path:
        folder = self._temp().path() / "modules"
        folder.mkdir(exist_ok=True)
        # Python trusts a bytecode file if the source has the same size and second.
        (folder / "__pycache__").touch()
        if not self._on_path:
            self._on_path = str(folder)
            sys.path.insert(0, self._on_path)
            entries = filter(None, [self._on_path, os.environ.get("PYTHONPATH")])
            os.environ["PYTHONPATH"] = os.pathsep.join(entries)
        return folder
