"""Keep interpreters ready for workers, ranks and pools, and let them go when they are not used."""

from __future__ import annotations

import builtins
import contextlib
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
from nbsafeloader.processes.parent.cell_output import CellOutput
from nbsafeloader.processes.parent.child_handle import Child
from nbsafeloader.processes.parent.fork_pool import ForkPool
from nbsafeloader.processes.parent.idling import close_when_unused
from nbsafeloader.processes.parent.listener import Listener
from nbsafeloader.processes.parent.warm_pool import (
    SHORT_OF_MEMORY,
    PreloadList,
    ReusePool,
    WarmInterpreter,
    WarmPool,
)
from nbsafeloader.processes.protocol import ChildOptions, Role

_ATTEMPTS = 5
_RESTOCK_SECONDS = 0.2


def starts_warm(role: Role) -> bool:
    """A script's ranks and pools must run it again, as they do under stock spawn."""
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
    """What a pool's interpreters were started for."""

    kind: tuple[str, ChildOptions]
    variables: dict[str, str]
    generation: int
    start_hooks: object


class _PoolSlot:
    """For one pool at a time, with what outlasts it."""

    def __init__(self) -> None:
        self.libraries = PreloadList()
        self.pool: WarmPool | None = None
        self.fit: _PoolConfig | None = None
        self.why_new = "these were the first workers, which have to import their libraries"

    def close(self) -> None:
        pool, self.pool = self.pool, None
        if pool:
            pool.close()


class WarmInterpreters:
    """The pools that fit the present settings. Each is replaced when they change.

    Callers hold `starting`. The listener tends a pool only if it finds that lock free.
    """

    def __init__(
        self,
        listener: Listener,
        output: CellOutput,
        running: set[Child],
        starting: threading.RLock,
        state: BaselineManager,
    ) -> None:
        self._listener, self._output = listener, output
        self._running, self._starting, self._state = running, starting, state
        self._main, self._fresh = _PoolSlot(), _PoolSlot()
        self._most_together: dict[Role, int] = {}  # in the last run of ranks, or of pools

    def prepare(
        self, role: Role, count: int, libraries: Iterable[str], terms: ChildOptions
    ) -> None:
        """Get ready for `count` children, in the background."""
        if self._state.needs_all_room:
            return
        with concurrency.defer_interrupts():
            if pool := self._pool_for(role, libraries, terms, ProcessState.capture()):
                pool.prepare(count)

    def top_up(self, count: int) -> None:
        """The same, for more workers like the last."""
        self._prepare_as_before(self._main, count)

    def are_all_busy(self, count: int) -> bool:
        """Whether workers would start cold because others have the kept interpreters."""
        pool = self._main.pool
        return (
            type(pool) is ReusePool and len(pool.usable()) < count and self._count(Role.WORKER) > 0
        )

    def expect(self, count: int, bulk: Segment | None, set_up: Hashable = None) -> None:
        """Have workers forked while their payload is being packed."""
        if self._main.pool:
            self._main.pool.role, self._main.pool.set_up = Role.WORKER, set_up
        self._tell(self._main, lambda pool: pool.expect(count, bulk))

    def acquire(
        self, role: Role, count: int, payload: Payload, terms: ChildOptions, set_up: Hashable
    ) -> WarmInterpreter | None:
        """For the first of `count` children that are about to start. None means: start cold."""
        alongside = self._count(role)
        earlier = self._most_together.get(role, 0) if alongside else 0
        self._most_together[role] = max(earlier, alongside + 1)
        for _ in range(_ATTEMPTS):
            pool = self._pool_for(role, payload.libraries, terms, payload.process_state)
            if pool is None:
                break
            pool.role, pool.set_up = role, set_up
            if chosen := pool.take(count, payload.large_containers):
                if self._may_serve(pool, role):  # which is known only once it has imported
                    return chosen
                chosen.dismiss()
        return None

    def restock_soon(self, role: Role) -> None:
        """Any thread may call it, as a rank or a pool's worker ends."""

        def attempt() -> None:
            if not run_if_unlocked(self._starting, lambda: self._restock(role)):
                self.restock_soon(role)

        self._listener.call_soon(attempt, _RESTOCK_SECONDS)

    def cancel_start(self) -> None:
        self._tell(self._main, lambda pool: pool.cancel_start())

    def close(self) -> None:
        self._main.close()
        self._fresh.close()

    def _restock(self, role: Role) -> None:
        """Once the last has ended, so that imports take no core and no memory from them."""
        # A start will say what is wrong, and another thread may be setting a variable.
        with contextlib.suppress(OSError, ValueError, KeyError):
            if not self._count(role):
                self._prepare_as_before(place := self._place_for(role), self._most_together[role])
                if role is Role.RANK:
                    self._tell(place, lambda pool: pool.compare_ahead())

    def _prepare_as_before(self, place: _PoolSlot, count: int) -> None:
        """Not if a new process would start with other variables than the pool was made for."""
        if place.fit and place.fit.variables == read_at_start(os.environ):
            self._tell(place, lambda pool: pool.prepare(count))

    def _count(self, role: Role) -> int:
        return sum(each.role is role and each.returncode is None for each in list(self._running))

    def _tell(self, place: _PoolSlot, action: Callable[[WarmPool], None]) -> None:
        if place.pool and not place.pool.is_closed:
            with concurrency.defer_interrupts():
                action(place.pool)

    def _may_serve(self, pool: WarmPool | None, role: Role) -> bool:
        return role is Role.WORKER or not (isinstance(pool, ForkPool) and pool.has_threads)

    def _place_for(self, role: Role) -> _PoolSlot:
        shares_the_server = _mode() == "fork" and self._may_serve(self._main.pool, role)
        return self._main if role is Role.WORKER or shares_the_server else self._fresh

    def _pool_for(
        self, role: Role, libraries: Iterable[str], terms: ChildOptions, state: ProcessState
    ) -> WarmPool | None:
        mode, place = _mode(), self._place_for(role)
        if place.fit and place.fit.kind[0] != mode:  # a server may keep less than `reuse` has
            place.libraries.wanted.clear()
        place.libraries.wanted.update(dict.fromkeys(libraries))
        kind = WarmPool if place is self._fresh else ForkPool if mode == "fork" else ReusePool
        hooks = start_hooks.hook_ids() if kind is ReusePool else None  # what they set up in C stays
        at_start = read_at_start(state.environment)
        fit = _PoolConfig((mode, terms), at_start, self._state.generation, hooks)
        if place.pool and place.fit and (why := self._why_unfit(place.pool, place.fit, fit)):
            place.why_new = why
            place.close()
        if place.pool is None and mode != "off":
            this_process.settings.read("idle_seconds")  # raises if it is bad
            place.pool = kind(
                terms, state, place.libraries, self._listener, self._output, place.why_new
            )
            place.fit = fit
            close_when_unused(place.pool, self._listener, self._starting, self._running)
        if place.pool:
            place.pool.last_used, place.pool.state = time.monotonic(), state
            if kind is WarmPool:  # none comes back to be weighed
                place.pool.idle_bytes = max(place.pool.idle_bytes, self._state.clean_bytes)
        return place.pool

    def _why_unfit(self, pool: WarmPool, was: _PoolConfig, now: _PoolConfig) -> str | None:
        if variable := first_changed_variable(was.variables, now.variables):
            return f"the environment variable {variable} has changed, which costs one slow start"
        if was.generation != now.generation:
            return self._state.why_anew
        if pool.inherited_state and (why := self._state.why_untrue_of(pool.inherited_state)):
            return why
        if was.start_hooks != now.start_hooks:
            return "an on_child_start function is new or has changed"
        if was.kind != now.kind:
            return "NBSafeLoader.warm has changed"
        if not pool.is_closed:
            return None
        if pool.why_short == SHORT_OF_MEMORY:
            return SHORT_OF_MEMORY
        if time.monotonic() - pool.last_used >= this_process.settings.read("idle_seconds"):
            return "the earlier ones were idle for longer than NBSafeLoader.idle_seconds"
        return "the process that forks workers had to be replaced"


def _mode() -> str:
    return choose_mode(this_process.settings.read("warm"), system.can_serve_forks)
