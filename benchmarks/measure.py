"""What runs inside each contender's kernel."""

import multiprocessing
import statistics
import threading
import time
import warnings

import psutil
import torch
from workloads import WORKLOADS

_FEWEST_EPOCHS, _MOST_EPOCHS, _SECONDS = 2, 30, 6
_PANEL_SECONDS = 1.5


def build_loader(workload_name, contender):
    warnings.filterwarnings("ignore", "This DataLoader will create")
    context = None
    if contender == "preload":
        libraries = ["torch", "numpy.random", "torch.utils.data.graph_settings"]
        multiprocessing.set_forkserver_preload(libraries)
    if contender == "loky":
        import loky.backend

        context = loky.backend.get_context("loky")
    workload = WORKLOADS[workload_name]
    return torch.utils.data.DataLoader(
        workload.dataset(),
        workload.batch_size,
        num_workers=workload.workers,
        multiprocessing_context=context,
    )


def run_epochs(loader):
    """The first epoch, then later ones: two at least, and more while they are quick."""
    first, _, memory = epoch(loader, weigh=True)
    later, started = [], time.perf_counter()
    while len(later) < _FEWEST_EPOCHS or (
        len(later) < _MOST_EPOCHS and time.perf_counter() - started < _SECONDS
    ):
        later.append(epoch(loader))
    seconds, rates, _ = zip(*later, strict=True)
    return {"first": [first], "later": seconds, "rate": rates, "memory": [memory]}


def compare_with_panel(loader, pairs=24):
    """The rate with the panel open over the rate without, and the CPU that the panel takes."""
    import nbsafeloader

    def rate(with_panel):
        panel = with_panel and nbsafeloader.dashboard()
        rates, started, used = [], time.perf_counter(), _panel_cpu_seconds()
        while time.perf_counter() - started < _PANEL_SECONDS:
            rates.append(epoch(loader)[1])
        if panel:
            spent.append((_panel_cpu_seconds() - used, time.perf_counter() - started))
            panel.close()
        return statistics.mean(rates)

    epoch(loader)
    ratios, spent = [], []
    for pair in range(pairs):
        rates = {with_panel: rate(with_panel) for with_panel in (pair % 2 == 0, pair % 2 == 1)}
        ratios.append(rates[True] / rates[False])
    cpu, elapsed = map(sum, zip(*spent, strict=True))
    return {"ratio": ratios, "share": [cpu / elapsed]}


def _panel_cpu_seconds():
    """Of the thread that draws it, and the kernel's thread that sends it."""
    names = ("nbsafeloader-panel", "IOPub")
    ids = [thread.native_id for thread in threading.enumerate() if thread.name in names]
    return sum(t.user_time + t.system_time for t in psutil.Process().threads() if t.id in ids)


def epoch(loader, weigh=False):
    """Seconds, batches a second once they flow, and the megabytes of all processes."""
    started, memory = time.perf_counter(), None
    for count, _ in enumerate(loader):
        last = time.perf_counter()
        if count == loader.num_workers:
            flowing = last
        if weigh and count == len(loader) - 2:
            memory = megabytes()
            started += time.perf_counter() - last
    return time.perf_counter() - started, (count - loader.num_workers) / (last - flowing), memory


def megabytes():
    """Of this process and all below it, with shared pages counted once."""
    total = 0
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        try:
            memory = process.memory_full_info()
            total += getattr(memory, "pss", memory.uss)
        except (psutil.Error, OSError):  # it has just ended, or this is Wine
            continue
    return total / 2**20
