"""How much output a child may send, and a cell may show.

A child's sys.stdout and sys.stderr, which send whole lines home.

tqdm in a child. Each bar gets a line of its own in the cell, since a stream has only one.
"""

from __future__ import annotations

import codecs
import io
import os
import sys
import threading
import time
import uuid
import weakref
from collections.abc import Callable
from typing import Any

from nbsafeloader.base.patches import Patches, do_nothing, when_imported
from nbsafeloader.base.this_process import this_process
from nbsafeloader.processes.protocol import BarUpdate, Output

_BURST = 200_000
_PER_SECOND = 4_000
_COST_OF_A_LINE = 40
_NOTICE = (
    "[nbsafeloader: too much output from workers, so some is hidden. Print less, or log to a "
    "file]\n"
)


class OutputLimiter:
    """Lets a burst of text through, and after that a trickle."""

    def __init__(self) -> None:
        self._left, self._counted = float(_BURST), time.monotonic()
        self._noticed = False

    def admit(self, text: str) -> str:
        now = time.monotonic()
        self._left = min(self._left + (now - self._counted) * _PER_SECOND, _BURST)
        self._counted = now
        cost = len(text) + _COST_OF_A_LINE * max(text.count("\n"), 1)
        if cost <= self._left:
            self._left -= cost
            self._noticed &= self._left < _BURST / 2
            return text
        if self._noticed:
            return ""
        head = text[: int(len(text) * self._left / cost)]
        self._noticed, self._left = True, 0
        return (head[: head.rfind("\n") + 1] or (head and f"{head}\n")) + _NOTICE


_LONGEST_LINE = 65536
Send = Callable[[Output], object]


class _Sink(io.RawIOBase):
    """Any thread may write. In a fork, it goes to the descriptor until it is connected anew."""

    def __init__(self, stream: str, fd: int, send: Send) -> None:
        self.name, self._stream, self._fd = f"<{stream}>", stream, fd
        self.connect(send)

    def connect(self, send: Send) -> None:
        self._send, self._pid, self._allowance = send, os.getpid(), OutputLimiter()
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._lock = threading.RLock()
        self._held, self._held_since = "", 0.0

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._fd

    def write(self, data: Any) -> int:
        if self._pid != os.getpid():
            return os.write(self._fd, data)
        with self._lock:
            if not self._held:
                self._held_since = time.monotonic()
            self._held += self._decoder.decode(data)
            whole = len(self._held) > _LONGEST_LINE
            self._pass_on(len(self._held) if whole else self._held.rfind("\n") + 1)
        return len(data)

    def flush(self) -> None:
        if "\r" in self._held:  # a progress bar, which never ends its line
            self.release(0)

    def release(self, older_than: float) -> None:
        if self._pid == os.getpid():
            with self._lock:
                if time.monotonic() - self._held_since >= older_than:
                    self._pass_on(len(self._held))

    def _pass_on(self, count: int) -> None:
        text, self._held = self._held[:count], self._held[count:]
        if text and (text := self._allowance.admit(text)):
            self._send(Output(self._stream, text))


class _Stream(io.TextIOWrapper):
    def __init__(self, sink: Any) -> None:
        super().__init__(sink, "utf-8", "backslashreplace", "\n", write_through=True)
        self.sink: _Sink = sink  # even after the user's code has detached it


def redirect(send: Send) -> None:
    """The stream objects last as long as the process, since libraries keep them."""
    for fd, name in enumerate(("stdout", "stderr"), 1):
        if stream := this_process.streams.get(name):
            stream.sink.connect(send)
        else:
            stream = this_process.streams[name] = _Stream(_Sink(name, fd, send))
        setattr(sys, name, stream)


def release_unfinished_lines(older_than: float = 0.0) -> None:
    for stream in list(this_process.streams.values()):
        stream.sink.release(older_than)
    if this_process.bars:
        this_process.bars.release()


_SECONDS_BETWEEN = 0.25


class _BarSender:
    """Those of one job. Any thread may draw."""

    def __init__(self, send: Callable[[BarUpdate], object]) -> None:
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
                    self._send(BarUpdate(key, text))


class _BarFile(io.TextIOBase):
    """One bar's file. tqdm begins each drawing with a return, and all else moves the cursor."""

    encoding = "utf-8"

    def __init__(self, bars: _BarSender, bar: Any) -> None:
        self._bars, self._bar = bars, weakref.ref(bar)
        self._key: str | None = None

    def write(self, text: str) -> int:
        if text.startswith("\r") and text != "\r":
            is_closing = getattr(self._bar(), "disable", True)
            self._key = self._bars.draw(self._key, text[1:].rstrip(), is_closing)
        return len(text)


def forward_progress_bars(send: Callable[[BarUpdate], object], patches: Patches) -> None:
    bars = _BarSender(send)

    def take_file(original: Any, wrapper: Any, file: Any, tqdm_instance: Any) -> None:
        """Each bar wraps its file so. People change `tqdm.__init__` itself, to set defaults."""
        is_ours = file in this_process.streams.values()
        original(wrapper, _BarFile(bars, tqdm_instance) if is_ours else file, tqdm_instance)

    def with_lines() -> None:
        patches.wrap("tqdm.utils:DisableOnWriteError.__init__", take_file)

    def without_widgets() -> None:
        patches.wrap("tqdm.notebook:tqdm_notebook.__init__", _create_unseen)
        patches.wrap("tqdm.notebook:tqdm_notebook.display", _draw_as_text)
        # It is kept in the widget, which a bar that comes from the notebook lacks.
        patches.set(sys.modules["tqdm.notebook"].tqdm_notebook, "colour", None)

    def without_a_printer() -> None:
        """A bar of tqdm.auto that comes from the notebook was a widget there, and draws nothing."""
        for name, default in ("sp", staticmethod(do_nothing)), ("colour", None):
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
