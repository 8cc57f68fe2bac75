"""Make accelerate's `notebook_launcher` use the start method that the user has set.

It asks torch elastic for fork, whatever that setting is.
"""

from __future__ import annotations

import signal
import traceback
from typing import Any

from nbsafeloader.base import concurrency
from nbsafeloader.base.patches import Patches
from nbsafeloader.base.this_process import default_start_method


def _patch(patches: Patches) -> None:
    # Not notebook_launcher itself, which the user may have imported by name already.
    patches.wrap("torch.distributed.launcher.api:launch_agent", _launch)


PATCHES = {"torch.distributed.launcher.api": _patch}


def _launch(original: Any, config: Any, *args: Any, **kwargs: Any) -> Any:
    callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    if "accelerate.launchers" not in callers:
        return original(config, *args, **kwargs)
    if config.start_method == "fork":
        config.start_method = default_start_method()
    handlers = {number: signal.getsignal(number) for number in signal.valid_signals()}
    try:
        return original(config, *args, **kwargs)
    finally:
        # Elastic leaves its own signal handlers in place, which would disable the stop button.
        for number, handler in handlers.items():
            changed = handler is not None and signal.getsignal(number) is not handler
            if changed and concurrency.is_main_thread():
                signal.signal(number, handler)
