"""A little shared memory in which a child notes what it is doing. It costs no messages."""

from __future__ import annotations

import mmap
import os
import struct
import time
from typing import IO

from nbsafeloader.memory import files

STATES = ("starting", "loading", "waiting", "running", "finished", "interrupted")
_PROGRESS = struct.Struct("Qd")  # state, and since when
_BATCHES = struct.Struct("Q")
_BATCHES_AT, _LINE_AT, _CRASH_AT, _SIZE = 16, 64, 1024, 32768


class SharedStatus:
    def __init__(self, fd: int) -> None:
        self._memory = mmap.mmap(fd, _SIZE)

    @staticmethod
    def new_file() -> IO[bytes]:
        return files.create(_SIZE, lambda file: file.write(bytes(_SIZE)))[0]

    @staticmethod
    def seek_crash_log(fd: int) -> None:
        os.lseek(fd, _CRASH_AT, os.SEEK_SET)

    def enter(self, state: str) -> None:
        _PROGRESS.pack_into(self._memory, 0, STATES.index(state), time.time())
        self._memory[_LINE_AT] = 0

    def count_batch(self) -> None:
        _BATCHES.pack_into(self._memory, _BATCHES_AT, self.batches + 1)

    @property
    def state(self) -> str:
        return STATES[int(_PROGRESS.unpack_from(self._memory)[0])]

    @property
    def seconds_in_state(self) -> float:
        return time.time() - float(_PROGRESS.unpack_from(self._memory)[1])

    @property
    def batches(self) -> int:
        return int(_BATCHES.unpack_from(self._memory, _BATCHES_AT)[0])

    @property
    def line(self) -> str:
        return self._text(_LINE_AT, _CRASH_AT)

    @line.setter
    def line(self, text: str) -> None:
        encoded = text.encode(errors="replace")[: _CRASH_AT - _LINE_AT - 1] + b"\0"
        self._memory[_LINE_AT : _LINE_AT + len(encoded)] = encoded

    @property
    def crash_log(self) -> str:
        return self._text(_CRASH_AT, _SIZE)

    def _text(self, start: int, end: int) -> str:
        return self._memory[start:end].partition(b"\0")[0].decode(errors="replace")
