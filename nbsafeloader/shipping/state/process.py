"""The environment and limits of this process."""

from __future__ import annotations

import contextlib
import os
import sys
from dataclasses import dataclass


@dataclass(frozen=True)
class ProcessState:
    """Applied before anything else, since libraries read it as they are imported."""

    environment: dict[str, str]
    limits: dict[int, tuple[int, int]]
    cores: set[int] | None
    umask: int

    @classmethod
    def capture(cls) -> ProcessState:
        umask = os.umask(0o077)  # the only way to read it
        os.umask(umask)
        return cls(dict(os.environ), current_limits(), current_cores(), umask)

    def apply(self) -> None:
        os.umask(self.umask)
        present = dict(os.environ)
        for name in present.keys() - self.environment.keys():
            del os.environ[name]
        os.environ.update(self.environment.items() - present.items())
        if sys.platform != "win32":
            import resource

            for kind, limit in self.limits.items() - current_limits().items():
                with contextlib.suppress(ValueError, OSError):  # only root may raise a hard limit
                    resource.setrlimit(kind, limit)
        if sys.platform == "linux" and self.cores and self.cores != current_cores():
            os.sched_setaffinity(0, self.cores)


def current_limits() -> dict[int, tuple[int, int]]:
    if sys.platform == "win32":
        return {}
    import resource

    kinds = (value for name, value in vars(resource).items() if name.startswith("RLIMIT_"))
    return {kind: resource.getrlimit(kind) for kind in kinds}


def current_hard_limits() -> list[int]:
    return [hard for _, hard in current_limits().values()]


def current_cores() -> set[int] | None:
    return os.sched_getaffinity(0) if sys.platform == "linux" else None
