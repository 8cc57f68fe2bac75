"""The operating system, behind the one object `system`. No other package asks which one it is.

Start with `interface.py`, which documents every method. Each platform overrides what it does
differently, in a file of its own. From the rest of nbsafeloader, only `base.patches` is imported.
"""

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
