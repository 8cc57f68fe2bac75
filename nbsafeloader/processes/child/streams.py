"""A child's `sys.stdout`, `sys.stderr` and tqdm bars, which are sent to the parent's cell.

Text is sent in whole lines, so that children's lines do not mix. Each bar gets a line of its own in
the cell, since a stream has only one line to redraw.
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

_BURST_CHARACTERS = 200_000
_CHARACTERS_PER_SECOND = 4_000
_COST_OF_A_LINE = 40
_NOTICE = (
    "[nbsafeloader: too much output from workers, so some is hidden. Print less, or log to a "
    "file]\n"
)

_LONGEST_LINE = 65536
Send = Callable[[Output], object]

_BAR_UPDATE_SECONDS = 0.25


def redirect(send: Send) -> None:
    """Make `sys.stdout` and `sys.stderr` pass their text to `send`.

    The stream objects last as long as the process, since libraries keep references to them.
    """
    for fd, name in enumerate(("stdout", "stderr"), 1):
        if stream := this_process.streams.get(name):
            stream.sink.connect(send)
        else:
            stream = this_process.streams[name] = _ChildStream(_LineSender(name, fd, send))
        setattr(sys, name, stream)


def release_unfinished_lines(older_than: float = 0.0) -> None:
    """Send bars' pending updates, and unfinished lines that have waited `older_than` seconds."""
    for stream in list(this_process.streams.values()):
        stream.sink.release(older_than)
    if this_process.bars:
        this_process.bars.release()


class OutputLimiter:
    """Lets a burst of text through, and after that a trickle. Children and cells each have one."""

    def __init__(self) -> None:
        self._left, self._updated_at = float(_BURST_CHARACTERS), time.monotonic()
        self._has_warned = False

    def admit(self, text: str) -> str:
        """Return the part of `text` that may be shown, with a notice when it is first cut."""
        now = time.monotonic()
        earned = (now - self._updated_at) * _CHARACTERS_PER_SECOND
        self._left, self._updated_at = min(self._left + earned, _BURST_CHARACTERS), now
        cost = len(text) + _COST_OF_A_LINE * max(text.count("\n"), 1)
        if cost <= self._left:
            self._left -= cost
            self._has_warned &= self._left < _BURST_CHARACTERS / 2
            return text
        if self._has_warned:
            return ""
        head = text[: int(len(text) * self._left / cost)]
        self._has_warned, self._left = True, 0
        return (head[: head.rfind("\n") + 1] or (head and f"{head}\n")) + _NOTICE


class _LineSender(io.RawIOBase):
    """The raw file under a child's stream, which buffers text until a line is complete.

    Any thread may write. In a fork, text goes straight to the descriptor until `connect` is called.
    """

    def __init__(self, stream: str, fd: int, send: Send) -> None:
        self.name, self._stream, self._fd = f"<{stream}>", stream, fd
        self.connect(send)

    def connect(self, send: Send) -> None:
        self._send, self._pid, self._limiter = send, os.getpid(), OutputLimiter()
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._lock = threading.RLock()
        self._buffered, self._buffered_since = "", 0.0

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._fd

    def write(self, data: Any) -> int:
        if self._pid != os.getpid():
            return os.write(self._fd, data)
        with self._lock:
            if not self._buffered:
                self._buffered_since = time.monotonic()
            self._buffered += self._decoder.decode(data)
            is_too_long = len(self._buffered) > _LONGEST_LINE
            self._send_first(len(self._buffered) if is_too_long else self._buffered.rfind("\n") + 1)
        return len(data)

    def flush(self) -> None:
        if "\r" in self._buffered:  # a progress bar, which never ends its line
            self.release(0)

    def release(self, older_than: float) -> None:
        if self._pid == os.getpid():
            with self._lock:
                if time.monotonic() - self._buffered_since >= older_than:
                    self._send_first(len(self._buffered))

    def _send_first(self, count: int) -> None:
        text, self._buffered = self._buffered[:count], self._buffered[count:]
        if text and (text := self._limiter.admit(text)):
            self._send(Output(self._stream, text))


class _ChildStream(io.TextIOWrapper):
    def __init__(self, sink: Any) -> None:
        super().__init__(sink, "utf-8", "backslashreplace", "\n", write_through=True)
        self.sink: _LineSender = sink  # still here after the user's code calls detach()


class _BarSender:
    """Gives each progress bar of one job a line, and sends its updates. Any thread may draw."""

    def __init__(self, send: Callable[[BarUpdate], object]) -> None:
        self._send, self._pid = send, os.getpid()
        self._lock = threading.RLock()
        self._blank: list[str] = []  # lines that bars with leave=False have vacated
        self._unsent: dict[str, str] = {}
        self._shown: set[str] = set()  # lines that are not blank in the cell
        self._sent_at = 0.0

    def draw(self, key: str | None, text: str, is_last: bool) -> str | None:
        """Show `text` on the line `key`, or on a free one. Returns the bar's line from now on."""
        if self._pid != os.getpid() or not (key or text):
            return key
        with self._lock:
            is_new = not (key or self._blank)
            key = key or (self._blank.pop() if self._blank else uuid.uuid4().hex)
            self._unsent[key] = text
            if not text:
                self._blank.append(key)
            is_urgent = is_last and (text or key in self._shown)  # a pool may be ended at once
            if is_new or is_urgent or time.monotonic() - self._sent_at > _BAR_UPDATE_SECONDS:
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
    """The file that one bar writes to.

    tqdm begins each drawing with a carriage return. All that it writes besides only moves the
    cursor.
    """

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
    """Patch tqdm, whenever it is imported, so that bars on our streams go to `send`."""
    bars = _BarSender(send)

    def replace_file(original: Any, wrapper: Any, file: Any, tqdm_instance: Any) -> None:
        """Replace the wrapper that each bar puts around its file, to give it a _BarFile.

        `tqdm.__init__` is left alone, since people replace that to set defaults.
        """
        is_ours = file in this_process.streams.values()
        original(wrapper, _BarFile(bars, tqdm_instance) if is_ours else file, tqdm_instance)

    def patch_utils() -> None:
        patches.wrap("tqdm.utils:DisableOnWriteError.__init__", replace_file)

    def patch_notebook() -> None:
        patches.wrap("tqdm.notebook:tqdm_notebook.__init__", _init_without_widget)
        patches.wrap("tqdm.notebook:tqdm_notebook.display", _draw_as_text)
        # The colour is kept in the widget, which a bar that comes from the notebook lacks.
        patches.set(sys.modules["tqdm.notebook"].tqdm_notebook, "colour", None)

    def patch_asyncio() -> None:
        """Fill in what a tqdm.auto bar from the notebook lacks, having been a widget there."""
        for name, default in ("sp", staticmethod(do_nothing)), ("colour", None):
            patches.set(sys.modules["tqdm.asyncio"].tqdm_asyncio, name, default)

    patches.set(this_process, "bars", bars)
    when_imported("tqdm.asyncio", patch_asyncio, patches)
    when_imported("tqdm.utils", patch_utils, patches)
    when_imported("tqdm.notebook", patch_notebook, patches)


def _init_without_widget(original: Any, bar: Any, *args: Any, **kwargs: Any) -> None:
    """Create a notebook bar without displaying it: a child's widget cannot reach the browser."""
    if not isinstance(bar, sys.modules["tqdm.notebook"].tqdm_notebook):
        # The notebook has set defaults on tqdm.auto's class, which is a widget only there.
        sys.modules["tqdm.std"].tqdm.__init__(bar, *args, **kwargs)
        return
    original(bar, *args, **{**kwargs, "display": False})
    bar.refresh()


def _draw_as_text(_original: Any, bar: Any, *_args: Any, close: bool = False, **_: Any) -> None:
    text = " " if close else bar.format_meter(**{**bar.format_dict, "ncols": None})
    bar.fp.write(f"\r{text}")
