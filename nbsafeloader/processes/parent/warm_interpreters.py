"""Choose the `WarmPool` of interpreters for each start, and replace one that no longer fits.

This runs in the parent, for DataLoader workers, ranks and the workers of a `multiprocessing.Pool`.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import os
import threading
import time
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

from nbsafeloader.base import concurrency
from nbsafeloader.base.concurrency import run_if_unlocked
from nbsafeloader.base.errors import print_notice_once
from nbsafeloader.base.system import system
from nbsafeloader.base.this_process import this_process
from nbsafeloader.libraries.process_state import ProcessState, first_changed_variable
from nbsafeloader.memory.loader_cache import Segment
from nbsafeloader.payload import start_hooks
from nbsafeloader.payload.sender import Payload
from nbsafeloader.processes.import_environment import read_at_start
from nbsafeloader.processes.parent.baseline_manager import BaselineManager
from nbsafeloader.processes.parent.child_handle import Child, any_worker_or_rank
from nbsafeloader.processes.parent.fork_pool import ForkPool
from nbsafeloader.processes.parent.listener import Listener, close_when_unused
from nbsafeloader.processes.parent.reuse_pool import ReusePool
from nbsafeloader.processes.parent.warm_pool import (
    SHORT_OF_MEMORY,
    PreloadList,
    WarmInterpreter,
    WarmPool,
)
from nbsafeloader.processes.protocol import ChildOptions, Role

_ATTEMPTS = 5
_RESTOCK_SECONDS = 0.2
_FIRST_START = "these were the first workers, which have to import their libraries"


def starts_warm(role: Role) -> bool:
    """Whether children in this role get a warm interpreter.

    Ranks and pools get one only in a notebook. A script's must run the script again, as under stock
    spawn.
    """
    is_a_notebook = hasattr(builtins, "__IPYTHON__") and not this_process.forked
    is_eligible = role is Role.WORKER or (is_a_notebook and role is not Role.PROCESS)
    return is_eligible and this_process.settings.read("warm") != "off"


def choose_mode(wanted: str, can_fork: bool) -> str:
    if wanted == "fork" and not can_fork:
        print_notice_once(
            "NBSafeLoader.warm = 'fork' works only on Linux, so 'reuse' is used. Leave it at "
            "'auto'."
        )
        return "reuse"
    return wanted if wanted != "auto" else "fork" if can_fork else "reuse"


class _PoolConfig(NamedTuple):
    """What a pool's interpreters were started for. Any change calls for a new pool."""

    mode: str
    options: ChildOptions
    variables: dict[str, str]  # those that are read only as a process starts
    generation: int  # the BaselineManager's
    start_hooks: object


class _PoolSlot:
    """Holds one pool at a time, and what carries over to the next."""

    def __init__(self) -> None:
        self.preloads = PreloadList()
        self.pool: WarmPool | None = None
        self.config: _PoolConfig | None = None
        self.cold_start_reason = _FIRST_START

    def close(self) -> None:
        pool, self.pool = self.pool, None
        if pool:
            pool.close()


class WarmInterpreters:
    """The pools that fit the present settings. The Supervisor has one for each Listener.

    Callers hold `Supervisor.start_lock`, except for `restock_soon`. The listener thread refills or
    closes a pool only if it finds that lock free.
    """

    def __init__(
        self,
        listener: Listener,
        running: set[Child],
        start_lock: threading.RLock,
        baselines: BaselineManager,
    ) -> None:
        self._listener = listener
        self._running, self._start_lock, self._baselines = running, start_lock, baselines
        self._main = _PoolSlot()  # for DataLoader workers, and all who can share their fork server
        self._fresh = _PoolSlot()  # for ranks and pools that cannot
        self._peak_counts: dict[Role, int] = {}  # the most at once, in each role's last run

    def prepare(
        self, role: Role, count: int, libraries: Iterable[str], options: ChildOptions
    ) -> None:
        """Have interpreters import `libraries` in the background, for `count` children to come."""
        if self._baselines.needs_free_memory:
            return
        with concurrency.defer_interrupts():
            if pool := self._pool_for(role, libraries, options, ProcessState.capture()):
                pool.prepare(count)

    def top_up(self, count: int) -> None:
        """Get ready for `count` more DataLoader workers like the last ones."""
        self._prepare_as_before(self._main, count)

    def are_all_busy(self, count: int) -> bool:
        """Whether `count` workers would start cold, since others have the reused interpreters."""
        pool = self._main.pool
        has_too_few = type(pool) is ReusePool and len(pool.usable()) < count
        return has_too_few and self._running_count(Role.WORKER) > 0

    def expect(self, count: int, containers: Segment | None, init_key: Hashable = None) -> None:
        """Have workers forked, or their `containers` unpickled, while their payload is pickled."""
        if self._main.pool:
            self._main.pool.role, self._main.pool.init_key = Role.WORKER, init_key
        self._apply_to_pool(self._main, lambda pool: pool.expect(count, containers))

    def acquire(
        self, role: Role, count: int, payload: Payload, options: ChildOptions, init_key: Hashable
    ) -> WarmInterpreter | None:
        """Return an interpreter for the first of `count` children, or None for a cold start."""
        running = self._running_count(role)
        earlier = self._peak_counts.get(role, 0) if running else 0
        self._peak_counts[role] = max(earlier, running + 1)
        for _ in range(_ATTEMPTS):
            pool = self._pool_for(role, payload.libraries, options, payload.process_state)
            if pool is None:
                break
            pool.role, pool.init_key = role, init_key
            if chosen := pool.take(count, payload.large_containers):
                if self._may_serve(pool, role):  # known only once the server has imported
                    return chosen
                chosen.dismiss()
        return None

    def restock_soon(self, role: Role) -> None:
        """Have new interpreters made ready after a rank or a pool's worker. Any thread may call."""

        def attempt() -> None:
            if not run_if_unlocked(self._start_lock, lambda: self._restock(role)):
                self.restock_soon(role)

        self._listener.call_soon(attempt, _RESTOCK_SECONDS)

    def cancel_start(self) -> None:
        self._apply_to_pool(self._main, lambda pool: pool.cancel_start())

    def close(self) -> None:
        self._main.close()
        self._fresh.close()

    def _restock(self, role: Role) -> None:
        """Prepare as many as last ran, once all have ended, so that imports do not slow them."""
        # A start will report what is wrong, and another thread may be setting a variable.
        with contextlib.suppress(OSError, ValueError, KeyError):
            if not self._running_count(role):
                self._prepare_as_before(slot := self._slot_for(role), self._peak_counts[role])
                if role is Role.RANK:
                    self._apply_to_pool(slot, lambda pool: pool.compare_ahead())

    def _prepare_as_before(self, slot: _PoolSlot, count: int) -> None:
        """Refill the slot's pool, unless new processes would get other variables than it had."""
        if slot.config and slot.config.variables == read_at_start(os.environ):
            self._apply_to_pool(slot, lambda pool: pool.prepare(count))

    def _running_count(self, role: Role) -> int:
        return sum(each.role is role and each.returncode is None for each in list(self._running))

    def _apply_to_pool(self, slot: _PoolSlot, action: Callable[[WarmPool], None]) -> None:
        if slot.pool and not slot.pool.is_closed:
            with concurrency.defer_interrupts():
                action(slot.pool)

    def _may_serve(self, pool: WarmPool | None, role: Role) -> bool:
        """Whether `role` may use the pool. Only workers can fork from a server with threads."""
        return role is Role.WORKER or not (isinstance(pool, ForkPool) and pool.has_threads)

    def _slot_for(self, role: Role) -> _PoolSlot:
        shares_the_server = _current_mode() == "fork" and self._may_serve(self._main.pool, role)
        return self._main if role is Role.WORKER or shares_the_server else self._fresh

    def _pool_for(
        self, role: Role, libraries: Iterable[str], options: ChildOptions, state: ProcessState
    ) -> WarmPool | None:
        """Return the pool for `role`, replacing one that does not fit. None if warm is off."""
        mode, slot = _current_mode(), self._slot_for(role)
        if slot.config and slot.config.mode != mode:  # `reuse` preloads more than a server may
            slot.preloads.wanted.clear()
        slot.preloads.wanted.update(dict.fromkeys(libraries))
        kind = WarmPool if slot is self._fresh else ForkPool if mode == "fork" else ReusePool
        hooks = start_hooks.hook_ids() if kind is ReusePool else None  # their effects in C stay
        at_start = read_at_start(state.environment)
        config = _PoolConfig(mode, options, at_start, self._baselines.generation, hooks)
        if slot.pool and slot.config and (why := self._why_replace(slot.pool, slot.config, config)):
            slot.cold_start_reason = why
            slot.close()
        if slot.pool is None and mode != "off":
            this_process.settings.read("idle_seconds")  # raises if it is bad
            slot.pool = kind(options, state, slot.preloads, self._listener, slot.cold_start_reason)
            slot.config = config
            is_in_use = functools.partial(any_worker_or_rank, self._running)
            close_when_unused(slot.pool, self._listener, self._start_lock, is_in_use)
        if slot.pool:
            slot.pool.last_used, slot.pool.state = time.monotonic(), state
            if kind is WarmPool:  # no interpreter comes back to report its size
                slot.pool.idle_bytes = max(slot.pool.idle_bytes, self._baselines.clean_bytes)
        return slot.pool

    def _why_replace(self, pool: WarmPool, old: _PoolConfig, new: _PoolConfig) -> str | None:
        if variable := first_changed_variable(old.variables, new.variables):
            return f"the environment variable {variable} has changed, which costs one slow start"
        if old.generation != new.generation:
            return self._baselines.why_outdated
        inherited = pool.inherited_state
        if inherited and (why := self._baselines.why_outdated_under(inherited)):
            return why
        if old.start_hooks != new.start_hooks:
            return "an on_child_start function is new or has changed"
        if (old.mode, old.options) != (new.mode, new.options):
            return "NBSafeLoader.warm has changed"
        if not pool.is_closed:
            return None
        if pool.next_cold_reason == SHORT_OF_MEMORY:
            return SHORT_OF_MEMORY
        if time.monotonic() - pool.last_used >= this_process.settings.read("idle_seconds"):
            return "the earlier ones were idle for longer than NBSafeLoader.idle_seconds"
        return "the process that forks workers had to be replaced"


def _current_mode() -> str:
    return choose_mode(this_process.settings.read("warm"), system.can_serve_forks)
