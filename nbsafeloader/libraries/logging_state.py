"""Sends the set-up of `logging` and `warnings` from the parent to a child.

The user's loggers are sent whole. A library's logger is sent its level, and whatever else has
changed since its import. `LoggerRestorer` undoes a job's changes in a reused interpreter.
"""

from __future__ import annotations

import contextlib
import logging
import sys
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from nbsafeloader.base.objects import origins
from nbsafeloader.base.patches import Patches
from nbsafeloader.libraries import library_modules, raw_access, send_rules
from nbsafeloader.libraries.baseline import LOGGER_LISTS, all_loggers, logger_outline
from nbsafeloader.libraries.patch_applier import pending_patches
from nbsafeloader.libraries.patch_builder import PatchBuilder
from nbsafeloader.pickling import job_state

# Attributes of a logger, by name. In a list of handlers or filters, a number stands for the member
# that the library's import puts at that position.
_Setup = dict[str, Any]
_DEFAULTS = {"level": logging.NOTSET, "propagate": True, "disabled": False}


class LoggingState(NamedTuple):
    loggers: list[tuple[str, Any, _Setup]]  # a name, the module that creates it or None, a set-up
    disabled_level: int  # as given to `logging.disable`
    level_names: dict[int, str]
    warning_filters: list[tuple[Any, ...]]


def capture(builder: PatchBuilder, lost: list[str]) -> LoggingState:
    """Read the set-up in the parent, and add the user's changes that cannot be sent to `lost`."""
    loggers = [
        (name, _creating_module(name, logger), setup)
        for name, logger in all_loggers().items()
        if (setup := _setup_to_send(name, logger, builder, lost))
    ]
    # What this process was sent for a library that it has not imported is passed on unchanged.
    if received := job_state.current().pending_patches:
        loggers += [each for each in received.loggers if each[1] not in sys.modules]
    filters = [
        (action, text, _portable_category(category), module, line)
        for action, text, categories, module, line in warnings.filters
        for category in (categories if isinstance(categories, tuple) else [categories])
    ]
    return LoggingState(loggers, logging.root.manager.disable, dict(logging._levelToName), filters)


def _setup_to_send(
    name: str, logger: logging.Logger, builder: PatchBuilder, lost: list[str]
) -> _Setup:
    if _is_library_logger(name):
        # Sent even if unchanged: they may come from a library that the child does not import.
        levels = {key: value for key in ("level", "disabled") if (value := getattr(logger, key))}
        return levels | _changes_since_import(logger, builder, lost)
    setup = _setup_of(logger)
    return setup if any(value != _DEFAULTS.get(key, []) for key, value in setup.items()) else {}


def _changes_since_import(logger: logging.Logger, builder: PatchBuilder, lost: list[str]) -> _Setup:
    """Return a library logger's settings, handlers and filters, if the baseline's differ."""
    baseline, package = builder.differ.baseline, logger.name.partition(".")[0]
    if not (library_modules.is_compared(logger.name) and package in baseline.modules):
        return {}
    before = {**_DEFAULTS, "handlers": [], "filters": [], **baseline.loggers.get(logger.name, {})}
    now = logger_outline(logger)
    changes = {key: getattr(logger, key) for key in now if now[key] != before[key]}
    for key in changes.keys() & LOGGER_LISTS:
        changes[key] = members = _with_positions(changes[key], now[key], before[key])
        if (why := builder.why_not_sendable(members)) is not None:
            del changes[key]
            if send_rules.any_is_a_notebook_variable(members):
                lost.append(f"the list of {key} of the logger {logger.name!r} ({why})")
    return changes


def _with_positions(members: list[Any], labels: list[str], baseline_labels: list[str]) -> list[Any]:
    """Replace each handler or filter that the baseline has too by its position there."""
    unmatched: list[str | None] = [*baseline_labels]
    replaced = []
    for member, label in zip(members, labels, strict=False):
        if label in unmatched:
            member = unmatched.index(label)
            unmatched[member] = None
        replaced.append(member)
    return replaced


def _creating_module(name: str, logger: logging.Logger) -> str | None:
    """Return the module whose import creates a logger, or None if it is not a library's."""
    if not _is_library_logger(name):
        return None
    package, of_class = name.partition(".")[0], type(logger).__module__
    return of_class if origins.is_in_packages(of_class, (package,)) else package


def _portable_category(category: type) -> Any:
    """Return a library's warning class as its name, so that its filter imports nothing."""
    module = category.__module__
    return category if origins.is_user_module(module) else (module, category.__qualname__)


def _setup_of(logger: logging.Logger) -> _Setup:
    lists = {"handlers": list(logger.handlers), "filters": list(logger.filters)}
    return {**{key: getattr(logger, key) for key in _DEFAULTS}, **lists}


def _is_library_logger(name: str) -> bool:
    package = name.partition(".")[0]
    return package in sys.modules and not origins.is_user_module(package)


def apply(state: LoggingState) -> None:
    """Set up logging and warnings in a child. What concerns a library waits for its import."""
    pending = pending_patches()
    for name, creator, setup in state.loggers:
        if creator is None or creator in sys.modules:
            _set_up_logger(name, setup)
        else:  # the import may need a logger of its own class, or set the level again
            pending.loggers.append((name, creator, setup))
            pending.on_import(creator, _set_up_logger, name, setup)
            pending.on_import(creator, _clear_cached_levels)
    for level, name in state.level_names.items():
        logging.addLevelName(level, name)
    logging.disable(state.disabled_level)  # this also clears the loggers' cached levels
    warnings.resetwarnings()
    added: list[Any] = [None] * len(state.warning_filters)
    for position, described in enumerate(state.warning_filters):
        category = described[2]
        if type(category) is tuple and category[0] not in sys.modules:
            pending.on_import(category[0], _add_warning_filter, described, position, added)
        else:
            _add_warning_filter(described, position, added)


def _set_up_logger(name: str, setup: _Setup) -> None:
    job, logger = job_state.current(), logging.getLogger(name)
    for key, value in setup.items():
        if type(value) is list:
            value = _without_positions(value, getattr(logger, key))
            job.filled_by_parent.append((value, value.copy()))
        job.rollback.set(logger, key, value)
    job.filled_by_parent.append((vars(logger), vars(logger).copy()))


def _without_positions(members: list[Any], own: list[Any]) -> list[Any]:
    """Replace each position by the child's `own` handler or filter there, if it has one."""
    return [m for each in members for m in (own[each : each + 1] if type(each) is int else [each])]


def _clear_cached_levels() -> None:
    logging.disable(logging.root.manager.disable)


def _add_warning_filter(described: tuple[Any, ...], position: int, added: list[Any]) -> None:
    """Insert the parent's filter number `position`, ahead of its later ones that are `added`."""
    action, text, portable, module, line = described
    if category := origins.find_loaded(*portable) if type(portable) is tuple else portable:
        filters: Any = warnings.filters
        later = {id(each) for each in added[position:]}
        index = next((at for at, each in enumerate(filters) if id(each) in later), len(filters))
        added[position] = action, text, category, module, line
        filters.insert(index, added[position])


class LoggerRestorer:
    """Undoes whatever one job does to the loggers and their handlers, when `patches` close."""

    def __init__(self, patches: Patches) -> None:
        self._saved = _save_setups(all_loggers().values())
        patches.callback(self._restore)
        for table in (logging._levelToName, logging._nameToLevel):
            patches.callback(raw_access.refill, table, raw_access.items(table))

    @contextlib.contextmanager
    def keeping_new_loggers(self) -> Iterator[None]:
        """Keep the loggers that an import in this block sets up. The next job will not redo it."""
        known = set(all_loggers().values())
        yield
        self._saved = _save_setups({*all_loggers().values()} - known) | self._saved

    def _restore(self) -> None:
        for name, logger in all_loggers().items():
            if logger not in self._saved and not _is_library_logger(name):
                vars(logger).update(_setup_of(logging.Logger(name)))
        for each, setup in self._saved.items():
            vars(each).update(setup)
        logging.disable(logging.NOTSET)
        warnings.simplefilter("ignore")  # such as about the job's open files, as they are freed


def _save_setups(loggers: Iterable[logging.Logger]) -> dict[logging.Filterer, _Setup]:
    """Return the set-up of each logger, and of each of its handlers."""
    saved: dict[logging.Filterer, _Setup] = {}
    for logger in loggers:
        saved[logger] = _setup_of(logger)
        for handler in logger.handlers:
            own = {
                key: held for key, held in vars(handler).items() if key in ("level", "formatter")
            }
            saved[handler] = {**own, "filters": list(getattr(handler, "filters", ()))}
    return saved
