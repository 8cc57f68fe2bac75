"""tqdm in a child. Each bar gets a line of its own in the cell, since a stream has only one."""

from __future__ import annotations

import io
import os
import sys
import threading
import time
import uuid
import weakref
from collections.abc import Callable
from typing import Any

from nbsafeloader.base.import_hooks import when_imported
from nbsafeloader.base.patches import Patches, ignore
from nbsafeloader.base.this_process import this_process
from nbsafeloader.processes.protocol import Bar

_SECONDS_BETWEEN = 0.25


class _Bars:
    """Those of one job. Any thread may draw."""

    def __init__(self, send: Callable[[Bar], object]) -> None:
        self._send, self._pid = send, os.getpid()
        self._lock = threading.RLock()
        self._blank: list[str] = []  # lines that a bar with leave=False has left
        self._unsent: dict[str, str] = {}
        self._shown: set[str] = set()  # lines that are not blank in the cell
        self._sent_at = 0.0

    def draw(self, key: str | None, text: str, is_last: bool) -> str | None:
        """Returns the key of the line that the bar now has."""
        if self._pid != os.getpid() or not (key or text):
            return key
        with self._lock:
            is_new = not (key or self._blank)
            key = key or (self._blank.pop() if self._blank else uuid.uuid4().hex)
            self._unsent[key] = text
            if not text:
                self._blank.append(key)
            is_urgent = is_last and (text or key in self._shown)  # a pool may be ended at once
            if is_new or is_urgent or time.monotonic() - self._sent_at > _SECONDS_BETWEEN:
                self.release()
        return key if text else None

    def release(self) -> None:
        if self._pid == os.getpid():
            with self._lock:
                unsent, self._unsent, self._sent_at = self._unsent, {}, time.monotonic()
                for key, text in unsent.items():
                    (self._shown.add if text else self._shown.discard)(key)
                    self._send(Bar(key, text))


class _Line(io.TextIOBase):
    """One bar's file. tqdm begins each drawing with a return, and all else moves the cursor."""

    encoding = "utf-8"

    def __init__(self, bars: _Bars, bar: Any) -> None:
        self._bars, self._bar = bars, weakref.ref(bar)
        self._key: str | None = None

    def write(self, text: str) -> int:
        if text.startswith("\r") and text != "\r":
            is_closing = getattr(self._bar(), "disable", True)
            self._key = self._bars.draw(self._key, text[1:].rstrip(), is_closing)
        return len(text)


def follow(send: Callable[[Bar], object], patches: Patches) -> None:
    bars = _Bars(send)

    def take_file(original: Any, wrapper: Any, file: Any, tqdm_instance: Any) -> None:
        """Each bar wraps its file so. People change `tqdm.__init__` itself, to set defaults."""
        is_ours = file in this_process.streams.values()
        original(wrapper, _Line(bars, tqdm_instance) if is_ours else file, tqdm_instance)

    def with_lines() -> None:
        patches.wrap("tqdm.utils:DisableOnWriteError.__init__", take_file)

    def without_widgets() -> None:
        patches.wrap("tqdm.notebook:tqdm_notebook.__init__", _create_unseen)
        patches.wrap("tqdm.notebook:tqdm_notebook.display", _draw_as_text)
        # It is kept in the widget, which a bar that comes from the notebook lacks.
        patches.set(sys.modules["tqdm.notebook"].tqdm_notebook, "colour", None)

    def without_a_printer() -> None:
        """A bar of tqdm.auto that comes from the notebook was a widget there, and draws nothing."""
        for name, default in ("sp", staticmethod(ignore)), ("colour", None):
            patches.set(sys.modules["tqdm.asyncio"].tqdm_asyncio, name, default)

    patches.set(this_process, "bars", bars)
    when_imported("tqdm.asyncio", without_a_printer, patches)
    when_imported("tqdm.utils", with_lines, patches)
    when_imported("tqdm.notebook", without_widgets, patches)


def _create_unseen(original: Any, bar: Any, *args: Any, **kwargs: Any) -> None:
    """A widget's updates have no way from a child to the browser."""
    if not isinstance(bar, sys.modules["tqdm.notebook"].tqdm_notebook):
        # The notebook has given tqdm.auto defaults, and only there is that a widget.
        sys.modules["tqdm.std"].tqdm.__init__(bar, *args, **kwargs)
        return
    original(bar, *args, **{**kwargs, "display": False})
    bar.refresh()


def _draw_as_text(_original: Any, bar: Any, *_args: Any, close: bool = False, **_: Any) -> None:
    text = " " if close else bar.format_meter(**{**bar.format_dict, "ncols": None})
    bar.fp.write(f"\r{text}")
