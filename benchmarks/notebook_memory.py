"""The peak memory of each notebook, with all its processes. Binder allows 2 GB."""

import contextlib
import io
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from measure import megabytes

from nbsafeloader.jupyter import demo


def peak_megabytes(notebook):
    peak, before = 0, megabytes()
    with ThreadPoolExecutor(1) as executor, contextlib.redirect_stdout(io.StringIO()):
        running = executor.submit(demo.run, notebook)
        while not running.done():
            peak = max(peak, megabytes())
            time.sleep(0.2)
    if not running.result():
        sys.exit(f"{notebook.name} failed")
    return peak, before


if __name__ == "__main__":
    for notebook in sorted(Path(__file__).parent.parent.glob("notebooks/*.ipynb")):
        peak, own = peak_megabytes(notebook)
        print(f"{notebook.name}: {peak:.0f} MB, with this program's {own:.0f} MB", flush=True)
