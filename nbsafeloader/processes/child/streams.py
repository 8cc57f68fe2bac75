"""A child's sys.stdout and sys.stderr, which send whole lines home."""

from __future__ import annotations

import codecs
import io
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from nbsafeloader.base.this_process import after_fork
from nbsafeloader.processes.parent.output import Allowance

_LONGEST_LINE = 65536
_PATIENCE_SECONDS = 0.5


class _Sink(io.RawIOBase):
    def __init__(self, stream: str, fd: int) -> None:
        self.name, self._stream, self._fd = f"<{stream}>", stream, fd
        self.connect(None)

    def connect(self, send: Callable[..., object] | None) -> None:
        self._send, self._allowance = send, Allowance()
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._lock = threading.RLock()
        self._held, self._held_since = "", 0.0

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._fd

    def write(self, data: Any) -> int:
        if self._send is None:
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
        with self._lock:
            if time.monotonic() - self._held_since >= older_than:
                self._pass_on(len(self._held))

    def _pass_on(self, count: int) -> None:
        text, self._held = self._held[:count], self._held[count:]
        if text and self._send and (text := self._allowance.admit(text)):
            self._send("output", self._stream, text)


_sinks = {"stdout": _Sink("stdout", 1), "stderr": _Sink("stderr", 2)}
_streams: dict[str, io.TextIOWrapper] = {}


def redirect(send: Callable[..., object]) -> None:
    """The stream objects last as long as the process, since libraries keep them."""
    for name, sink in _sinks.items():
        sink.connect(send)
        if name not in _streams:
            raw: Any = sink
            _streams[name] = io.TextIOWrapper(raw, "utf-8", "backslashreplace", "\n", False, True)
        setattr(sys, name, _streams[name])


def release_unfinished_lines(all_of_them: bool) -> None:
    for sink in _sinks.values():
        sink.release(0 if all_of_them else _PATIENCE_SECONDS)


def _disconnect() -> None:
    for sink in _sinks.values():
        sink.connect(None)


after_fork(_disconnect)
