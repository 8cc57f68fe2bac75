"""Helpers for the code that tests type into a kernel. casekit has those that need torch."""

from __future__ import annotations

import _thread
import concurrent.futures
import contextlib
import gc
import importlib.util
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil

PROCESS_HAS_GONE = psutil.Error, OSError, SystemError  # psutil raises the last on macOS


def in_child(function: Callable[[], Any]) -> Any:
    with concurrent.futures.ProcessPoolExecutor(1) as pool:
        return pool.submit(function).result()


def in_prepared_child(function: Callable[[], Any]) -> Any:
    """The start itself sends `function`, as a worker's does, so its libraries are imported ahead."""
    with concurrent.futures.ProcessPoolExecutor(1, initializer=id, initargs=(function,)) as pool:
        return pool.submit(function).result()


def same_in_child(function: Callable[[], Any]) -> Any:
    there, here = in_child(function), function()
    assert there == here, (there, here)
    return there


def stuck(*_: Any) -> None:
    Path("ready").touch()
    time.sleep(600)


def stop_once_stuck() -> None:
    """Press Jupyter's Stop as it is on Windows: it sets a flag, and wakes no wait."""

    def press() -> None:
        eventually(Path("ready").exists)
        time.sleep(0.5)
        _thread.interrupt_main()

    threading.Thread(target=press, daemon=True).start()


def install(name: str, source: str) -> None:
    """Write a made-up library. A module of the user's would be sent, and this is imported."""
    file = Path(os.environ["NBSAFELOADER_TEST_SITE"], *name.split(".")).with_suffix(".py")
    if file.exists() and file.read_text("utf-8") == source:
        return  # or it would have changed on disk
    file.parent.mkdir(exist_ok=True)
    file.write_text(source, "utf-8")
    Path(importlib.util.cache_from_source(file)).unlink(missing_ok=True)  # it may look current
    importlib.invalidate_caches()


def private_megabytes() -> float:
    """Memory that this process shares with no other."""
    return psutil.Process().memory_full_info().uss / 2**20


def open_handles() -> int:
    me = psutil.Process()
    return me.num_handles() if os.name == "nt" else me.num_fds()


def large_memory_files() -> set[int]:
    """The inodes of our memory files over 1 MB that this process has open. Linux only."""
    return {each.st_ino for each in _open_memory_files(os.getpid()) if each.st_size > 2**20}


def memory_files(pids: list[int]) -> set[int]:
    """The inodes of our memory files that these processes have open or mapped. Linux only."""
    found = set()
    for pid in pids if sys.platform == "linux" else ():
        with contextlib.suppress(OSError):  # it has ended
            maps = Path(f"/proc/{pid}/maps").read_text().splitlines()
            found |= {int(line.split()[4]) for line in maps if "memfd:nbsafeloader" in line}
            found |= {each.st_ino for each in _open_memory_files(pid)}
    return found


def _open_memory_files(pid: int) -> Iterator[os.stat_result]:
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(OSError):  # it has just been closed
            if "memfd:nbsafeloader" in os.readlink(link):
                yield link.stat()


def is_in_shared_memory(name: str | bytes) -> bool:
    """By the name that torch gives it. Only Linux lists those, in /dev/shm."""
    name = os.fsdecode(name)
    try:
        if sys.platform == "win32":
            import _winapi

            _winapi.CloseHandle(_winapi.OpenFileMapping(_winapi.FILE_MAP_READ, False, name[1:]))
        else:
            import _posixshmem

            os.close(_posixshmem.shm_open(name, os.O_RDONLY))
    except FileNotFoundError:
        return False
    return True


def family() -> list[int]:
    """This process, and all below it that are running."""
    found = [os.getpid()]
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            found += [child.pid] * (child.status() != "zombie")
    return found


def helpers() -> list[psutil.Process]:
    """This process's children, without multiprocessing's and joblib's resource trackers."""
    found = []
    for child in psutil.Process().children():
        with contextlib.suppress(*PROCESS_HAS_GONE):
            found += [child] * ("resource_tracker" not in str(child.cmdline()))
    return found


def forget_last_error() -> None:
    """IPython keeps its traceback, and so all of its locals."""
    from IPython import get_ipython

    shell = get_ipython()
    sys.last_value = sys.last_traceback = sys.last_exc = shell.InteractiveTB.tb = None
    shell.last_execution_result = None
    gc.collect()


def own_modules() -> list[str]:
    """Those in the working folder, whose names the next test may use too."""
    from nbsafeloader.base.objects import origins

    files = origins.files_of([name for name in origins.user_modules() if not name.startswith("__")])
    return [name for name, file in files.items() if Path(file).is_relative_to(Path.cwd())]


def retire_panels() -> None:
    """An open one would print in every later cell that runs a loader."""
    from nbsafeloader.processes.parent.supervisor import supervisor

    supervisor().board.retire_viewers()


def eventually(condition: Callable[[], Any], seconds: float = 200) -> bool:
    """The wait is long enough for a cold start on a busy machine, and ends before the cell's."""
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.1)
    return True
