"""How logging and warnings are set up."""

from __future__ import annotations

import contextlib
import functools
import logging
import sys
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

from nbsafeloader.base.objects import origins
from nbsafeloader.base.patches import Patches
from nbsafeloader.libraries import baseline, patch_applier, raw_access
from nbsafeloader.libraries.patch_builder import PatchBuilder
from nbsafeloader.pickling import job_state

_BLANK = {"level": logging.NOTSET, "propagate": True, "disabled": False}


def capture(sender: PatchBuilder) -> tuple[Any, ...]:
    loggers = baseline.all_loggers()
    described = {name: _describe(name, logger, sender) for name, logger in loggers.items()}
    filters = [
        (action, text, _category(kind), module, line)
        for action, text, kinds, module, line in warnings.filters
        for kind in (kinds if isinstance(kinds, tuple) else [kinds])
    ]
    used = [
        (name, _maker(name, loggers[name]), setup) for name, setup in described.items() if setup
    ]
    parents = job_state.current().pending_patches
    # What this process was sent for a library that it has not imported goes on as it came.
    used += [each for each in (parents.loggers if parents else ()) if each[1] not in sys.modules]
    return used, logging.root.manager.disable, dict(logging._levelToName), filters


def apply(captured: tuple[Any, ...]) -> None:
    loggers, disabled_below, level_names, filters = captured
    for name, maker, setup in loggers:
        if maker is None or maker in sys.modules:
            _set_up(name, setup)
        else:  # its import may need a logger of its own class, or set the level again
            action = functools.partial(_set_up, name, setup, is_late=True)
            patch_applier.pending_patches().loggers.append((name, maker, setup))
            patch_applier.pending_patches().on_import.setdefault(maker, []).append(action)
    for level, name in level_names.items():
        logging.addLevelName(level, name)
    logging.disable(disabled_below)  # also clears what loggers have cached of their levels
    warnings.resetwarnings()
    added: list[Any] = [None] * len(filters)
    for position, (_, _, kind, _, _) in enumerate(filters):
        add = functools.partial(_add_filter, filters[position], position, added)
        if type(kind) is tuple and kind[0] not in sys.modules:
            patch_applier.pending_patches().on_import.setdefault(kind[0], []).append(add)
        else:
            add()


def _category(kind: type) -> Any:
    """A library's goes by name, so that its filter does not import that library."""
    return kind if origins.is_user_module(kind.__module__) else (kind.__module__, kind.__qualname__)


def _add_filter(described: tuple[Any, ...], position: int, added: list[Any]) -> None:
    """Ahead of those that it precedes in the parent."""
    action, text, kind, module, line = described
    if category := origins.find_loaded(*kind) if type(kind) is tuple else kind:
        filters: Any = warnings.filters
        later = {id(each) for each in added[position:]}
        at = next((at for at, each in enumerate(filters) if id(each) in later), len(filters))
        added[position] = action, text, category, module, line
        filters.insert(at, added[position])


class LoggerRestorer:
    """Undoes whatever one job does to the loggers and their handlers, when `patches` close."""

    def __init__(self, patches: Patches) -> None:
        self._clean = _setups_of(baseline.all_loggers().values())
        patches.callback(self._restore)
        for table in (logging._levelToName, logging._nameToLevel):
            patches.callback(raw_access.refill, table, raw_access.items(table))

    @contextlib.contextmanager
    def keeping_new_loggers(self) -> Iterator[None]:
        """Around an import, which the next job will not repeat."""
        known = set(baseline.all_loggers().values())
        yield
        self._clean = _setups_of({*baseline.all_loggers().values()} - known) | self._clean

    def _restore(self) -> None:
        for name, logger in baseline.all_loggers().items():
            if logger not in self._clean and not _is_a_librarys(name):
                vars(logger).update(_setup_of(logging.Logger(name)))
        for each, setup in self._clean.items():
            vars(each).update(setup)
        logging.disable(logging.NOTSET)
        warnings.simplefilter("ignore")  # such as of the job's files, as they are freed


def _setups_of(loggers: Iterable[logging.Logger]) -> dict[logging.Filterer, dict[str, Any]]:
    found: dict[logging.Filterer, dict[str, Any]] = {}
    for logger in loggers:
        found[logger] = _setup_of(logger)
        for each in logger.handlers:
            own = {key: held for key, held in vars(each).items() if key in ("level", "formatter")}
            found[each] = {**own, "filters": list(getattr(each, "filters", ()))}
    return found


def _set_up(name: str, setup: dict[str, Any], is_late: bool = False) -> None:
    job, logger = job_state.current(), logging.getLogger(name)
    for key, value in setup.items():
        if type(value) is list:
            value = baseline.with_own_members(value, getattr(logger, key))
            job.filled_by_parent.append((value, value.copy()))
        job.rollback.set(logger, key, value)
    job.filled_by_parent.append((vars(logger), vars(logger).copy()))
    if is_late:
        logging.disable(logging.root.manager.disable)


def _maker(name: str, logger: logging.Logger) -> str | None:
    """The module whose import makes it, if it is a library's."""
    if not _is_a_librarys(name):
        return None
    package, home = name.partition(".")[0], type(logger).__module__
    return home if origins.is_in_packages(home, (package,)) else package


def _setup_of(logger: logging.Logger) -> dict[str, Any]:
    lists = {"handlers": list(logger.handlers), "filters": list(logger.filters)}
    return {**{key: getattr(logger, key) for key in _BLANK}, **lists}


def _is_a_librarys(name: str) -> bool:
    package = name.partition(".")[0]
    return package in sys.modules and not origins.is_user_module(package)


def _describe(name: str, logger: logging.Logger, sender: PatchBuilder) -> dict[str, Any]:
    if _is_a_librarys(name):
        levels = {key: value for key in ("level", "disabled") if (value := getattr(logger, key))}
        return levels | sender.changes_to(logger)
    setup = _setup_of(logger)
    return setup if any(value != _BLANK.get(key, []) for key, value in setup.items()) else {}
