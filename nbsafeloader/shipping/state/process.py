"""The environment and limits of this process."""

from __future__ import annotations

import os
from dataclasses import dataclass

from nbsafeloader.base.system import system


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
        return cls(dict(os.environ), system.limits(), system.cores(), umask)

    def apply(self) -> None:
        os.umask(self.umask)
        present = dict(os.environ)
        for name in present.keys() - self.environment.keys():
            del os.environ[name]
        os.environ.update(self.environment.items() - present.items())
        system.read_time_zone()  # an earlier job may have set another
        system.set_limits(self.limits)
        if self.cores:
            system.set_cores(self.cores)
