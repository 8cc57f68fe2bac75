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

from nbsafeloader.base.this_process import this_process
from nbsafeloader.processes.allowance import Allowance
from nbsafeloader.processes.protocol import Output

_LONGEST_LINE = 65536
Send = Callable[[Output], object]


class _Sink(io.RawIOBase):
    """Any thread may write. In a fork, it goes to the descriptor until it is connected anew."""

    def __init__(self, stream: str, fd: int, send: Send) -> None:
        self.name, self._stream, self._fd = f"<{stream}>", stream, fd
        self.connect(send)

    def connect(self, send: Send) -> None:
        self._send, self._pid, self._allowance = send, os.getpid(), Allowance()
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
