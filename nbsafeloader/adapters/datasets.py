"""Keep the cache of Hugging Face's datasets correct for `%%spawnable` code.

That cache tells functions apart by a hash of their dill pickles.
"""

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
    """Have dill hash `%%spawnable` code by value, as it does the code of a plain cell.

    Pickled by name, a function would have the same hash after an edit.
    """
    if type(pickler).__module__ == _MODULE:
        module = sys.modules.get(getattr(definition, "__module__", None) or "")
        if origins.is_spawnable_namespace(origins.namespace_of(module)):
            return False
    return original(definition, pickler)
