"""macOS: no /proc, no memory files, and no safe fork once libraries have loaded."""

from __future__ import annotations

import os
from collections.abc import Sequence
from multiprocessing import connection
from typing import Any

from nbsafeloader.base.system.posix import Posix


class MacOS(Posix):
    def hold_in_flight(self, handles: Sequence[int]) -> list[Any]:
        """A descriptor can be lost if its sender closes it before it has been received."""
        return [connection.Connection(os.dup(fd)) for fd in handles]
