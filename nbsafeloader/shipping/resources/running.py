"""Things that are running in this process, and would be dead copies anywhere else."""

from __future__ import annotations

import threading
from typing import Any

from nbsafeloader.base.backends import BACKENDS
from nbsafeloader.base.errors import Obstacle
from nbsafeloader.objects.steps import Reduced
from nbsafeloader.shipping.destination import Destination
from nbsafeloader.shipping.reducers import reduces


@reduces(
    threading.Thread,
    "asyncio:AbstractEventLoop",
    "concurrent.futures:Executor",
    "subprocess:Popen",
    *(f"{backend}.pool:Pool" for backend in BACKENDS),
    subclasses=True,
)
def refuse_running(_value: Any, _destination: Destination) -> Reduced:
    raise Obstacle("it is tied to the process that created it")


@reduces(*(f"{backend}.process:BaseProcess" for backend in BACKENDS), subclasses=True)
def refuse_started(process: Any, destination: Destination) -> Reduced:
    return NotImplemented if process._popen is None else refuse_running(process, destination)


@reduces("IPython.core.interactiveshell:InteractiveShell", "ipywidgets:Widget", subclasses=True)
def refuse_front_end(_value: Any, _destination: Destination) -> Reduced:
    raise Obstacle(
        "it belongs to the kernel",
        "Copy what workers need into a plain attribute, such as a widget's value.",
    )
