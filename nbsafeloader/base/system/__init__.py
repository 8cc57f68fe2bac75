"""The operating system, behind one interface. No other room asks which one this is."""

from __future__ import annotations

import sys

from nbsafeloader.base.system.interface import System

if sys.platform == "win32":
    from nbsafeloader.base.system.windows import Windows as _Platform
elif sys.platform == "linux":
    from nbsafeloader.base.system.linux import Linux as _Platform
elif sys.platform == "darwin":
    from nbsafeloader.base.system.macos import MacOS as _Platform
else:
    from nbsafeloader.base.system.posix import Posix as _Platform

system: System = _Platform()
