"""Hugging Face's datasets, whose cache tells functions apart by a hash of their pickles."""

from __future__ import annotations

import sys
from typing import Any

from nbsafeloader.base.objects import origins
from nbsafeloader.base.patches import Patches

_MODULE = "datasets.utils._dill"


def _patch(patches: Patches) -> None:
    patches.wrap("dill._dill:_locate_function", _by_value_if_spawnable)


PATCHES = {_MODULE: _patch}


def _by_value_if_spawnable(original: Any, definition: Any, pickler: Any = None) -> Any:
    """Its name alone would hash alike after an edit. dill treats a plain cell's this way too."""
    if type(pickler).__module__ == _MODULE:
        home = sys.modules.get(getattr(definition, "__module__", None) or "")
        if origins.is_spawnable_namespace(origins.namespace_of(home)):
            return False
    return original(definition, pickler)
