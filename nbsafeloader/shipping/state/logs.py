"""How logging and warnings are set up."""

from __future__ import annotations

import logging
import sys
import warnings
from typing import Any

from nbsafeloader.base.patches import Patches
from nbsafeloader.shipping import origins


def capture() -> tuple[Any, ...]:
    loggers = {"": logging.root, **logging.root.manager.loggerDict}
    described = {
        name: _describe(name, logger)
        for name, logger in loggers.items()
        if isinstance(logger, logging.Logger)
    }
    # By name, so that a filter for a library's warning does not import that library.
    filters = [
        (action, text, (kind.__module__, kind.__qualname__), module, line)
        for action, text, kinds, module, line in warnings.filters
        for kind in (kinds if isinstance(kinds, tuple) else [kinds])
    ]
    used = {name: setup for name, setup in described.items() if setup}
    return used, logging.root.manager.disable, filters


def apply(captured: tuple[Any, ...], patches: Patches) -> None:
    loggers, disabled_below, filters = captured
    for name, setup in loggers.items():
        for attribute, value in setup.items():
            patches.set(logging.getLogger(name), attribute, value)
    logging.disable(disabled_below)  # also clears what loggers have cached of their levels
    warnings.resetwarnings()
    for action, text, kind, module, line in filters:
        if category := origins.look_up(*kind):
            warnings.filters.append((action, text, category, module, line))  # type: ignore[attr-defined]


def _describe(name: str, logger: logging.Logger) -> dict[str, Any]:
    blank = {"level": logging.NOTSET, "propagate": True, "disabled": False}
    setup = {
        key: vars(logger)[key] for key in blank if vars(logger).get(key, blank[key]) != blank[key]
    }
    package = name.partition(".")[0]
    if package in sys.modules and not origins.is_user_module(package):
        return {key: value for key, value in setup.items() if key != "propagate"}
    if not name or logger.handlers or logger.filters:  # a library adds its own handlers again
        setup.update(handlers=list(logger.handlers), filters=list(logger.filters))
    return setup
