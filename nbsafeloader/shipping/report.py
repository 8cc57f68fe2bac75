"""Stored pickles of a check()'s result name this module, so it leads to their classes."""

from __future__ import annotations

import importlib
from typing import Any


def __getattr__(name: str) -> Any:
    if name in ("Part", "Problem", "Report"):
        return getattr(importlib.import_module("nbsafeloader.diagnosis.report"), name)
    raise AttributeError(name)
