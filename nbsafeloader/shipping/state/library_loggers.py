"""What has changed in a library's logger since its import, which a child repeats for itself."""

from __future__ import annotations

import logging
import sys
from collections.abc import Callable
from typing import Any

Outline = dict[str, Any]  # `propagate`, and a label for each handler and filter
_LISTS = ("handlers", "filters")


def loggers() -> dict[str, logging.Logger]:
    known = {"": logging.root, **logging.root.manager.loggerDict}
    return {name: each for name, each in known.items() if isinstance(each, logging.Logger)}


def outline(logger: logging.Logger) -> Outline:
    """In terms that can be compared between processes."""
    lists = {key: [*map(_label, getattr(logger, key))] for key in _LISTS}
    return {"propagate": bool(logger.propagate), **lists}


def changes(
    logger: logging.Logger, clean: Outline | None, can_send: Callable[[list[Any], str], bool]
) -> dict[str, Any]:
    """In a list, a number stands for the member that the import puts at that position."""
    now, clean = outline(logger), clean or {"propagate": True, "handlers": [], "filters": []}
    found = {key: getattr(logger, key) for key in now if now[key] != clean[key]}
    for key in found.keys() & _LISTS:
        unmatched, members = list(clean[key]), []
        for member, label in zip(found[key], now[key], strict=False):
            if label in unmatched:
                member = unmatched.index(label)
                unmatched[member] = None
            members.append(member)
        found[key] = members
        if not can_send(members, f"the list of {key} of the logger {logger.name!r}"):
            del found[key]
    return found


def with_own_members(members: list[Any], own: list[Any]) -> list[Any]:
    """The child's side of such a list."""
    return [m for each in members for m in (own[each : each + 1] if type(each) is int else [each])]


def _label(member: Any) -> str:
    """Its class, and the settings that people change on a handler."""
    kind = type(member)
    if not isinstance(member, logging.Handler):
        return f"{kind.__module__}.{kind.__qualname__}"
    held = vars(member)
    formatter, filters = held.get("formatter"), [*map(_label, held.get("filters", ()))]
    target = held.get("baseFilename") or held.get("stream") is sys.stdout
    form = _label(formatter), getattr(formatter, "_fmt", None), getattr(formatter, "datefmt", None)
    return repr((kind.__qualname__, held.get("level"), target, form, filters))
