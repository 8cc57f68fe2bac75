"""The interpreter's own lists of codecs and fork hooks, which Python lets us add to but not read.

They are ordinary lists and dicts, so the garbage collector finds each from one thing that it holds.
"""

from __future__ import annotations

import codecs
import encodings
import gc
from typing import Any

from nbsafeloader.base.this_process import after_fork


def _fork_marker() -> None:
    """Shows which list holds the hooks."""


def _find() -> tuple[dict[str, Any], list[Any], list[Any]]:
    after_fork(_fork_marker)
    strict = codecs.lookup_error("strict")
    holders = gc.get_referrers(strict, encodings.search_function, _fork_marker)

    def list_with(item: Any) -> list[Any]:
        lists = (each for each in holders if type(each) is list)
        return next((each for each in lists if id(item) in map(id, each)), [])

    handlers = (each for each in holders if type(each) is dict and each.get("strict") is strict)
    return next(handlers, {}), list_with(encodings.search_function), list_with(_fork_marker)


# Found now, since the collector does not search what has been frozen.
ERROR_HANDLERS, CODEC_SEARCHES, FORK_HOOKS = _find()
