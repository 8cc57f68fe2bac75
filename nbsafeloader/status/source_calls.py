"""The call at a place in compiled code. A function in C has no frame that would name it."""

from __future__ import annotations

import functools
import itertools
import linecache
import re
from types import CodeType
from typing import Any

_NAME_AT_THE_END = re.compile(rb"[\w.]*$")


@functools.lru_cache(maxsize=256)
def called_at(code: CodeType, offset: int) -> str:
    """As it is written, such as `cv2.imread`. Python 3.10 keeps no columns, and gives nothing."""
    positions: Any = getattr(code, "co_positions", tuple)()
    position: Any = next(itertools.islice(positions, max(offset, 0) // 2, None), (None,))
    if None in position:
        return ""
    first, last, start, end = position
    rows = [linecache.getline(code.co_filename, row).encode() for row in range(first, last + 1)]
    text = b"".join([*rows[:-1], rows[-1][:end]])[start:]
    depth = 0
    for at in reversed(range(len(text)) if text.endswith(b")") else ()):
        depth += (text[at] == ord(")")) - (text[at] == ord("("))
        if not depth:
            return next(_NAME_AT_THE_END.finditer(text[:at]))[0].decode()
    return ""
