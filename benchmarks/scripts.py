"""Time a script under `python -m nbsafeloader run` and under stock spawn, and time %load_ext."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from run import Kernel, summary

REPEATS = 5
SCRIPT = """
import json, time
from torch.utils.data import DataLoader

class Numbers:
    def __len__(self): return 32
    def __getitem__(self, index): return index

def main():
    loader, times = DataLoader(Numbers(), 2, num_workers=2, multiprocessing_context="spawn"), []
    for _ in range(3):
        began = time.perf_counter()
        list(loader)
        times.append(time.perf_counter() - began)
    print(json.dumps([times[0], times[-1], time.time()]))

"""
GUARD, RUN = "if __name__ == '__main__': ", ["-m", "nbsafeloader", "run"]
CONTENDERS = {
    "stock spawn": ([], GUARD, "off"),
    "`run`": (RUN, GUARD, "auto"),
    "`run`, no guard": (RUN, "", "auto"),
    "`run`, reuse": (RUN, GUARD, "reuse"),
    "`run`, reuse, no guard": (RUN, "", "reuse"),
}


def time_script(command, guard, warm):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(f"{SCRIPT}{guard}main()")
        variables = os.environ | {"NBSAFELOADER_WARM": warm, "NBSAFELOADER_CACHE": "off"}
        words, began = [sys.executable, *command, "train.py"], time.time()
        first, later, done = json.loads(subprocess.check_output(words, cwd=folder, env=variables))
        return first, later, time.time() - done, time.time() - began


def time_loading():
    cell = "import time; t = time.time()\n%load_ext nbsafeloader\nprint(time.time() - t)"
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        contextlib.closing(Kernel(folder, extension=False)) as kernel,
    ):
        return float(kernel.run(cell))


def main():
    rounds = [{n: time_script(*how) for n, how in CONTENDERS.items()} for _ in range(REPEATS)]
    print(
        "| | First epoch (s) | Later epoch (s) | Exit (s) | Whole script (s) |\n"
        + "| --- " * 5
        + "|"
    )
    for name in CONTENDERS:
        columns = zip(*(each[name] for each in rounds), strict=True)
        print(f"| {name} | {' | '.join(map(summary, columns))} |")
    print("%load_ext (s):", summary([time_loading() for _ in range(REPEATS)]))


if __name__ == "__main__":
    main()
