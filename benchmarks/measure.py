"""What runs inside each contender's kernel."""

import contextlib
import multiprocessing
import statistics
import threading
import time
import warnings

import psutil
import torch
from workloads import WORKLOADS

_FEWEST_RUNS, _MOST_RUNS, _SECONDS = 2, 30, 6
_PANEL_SECONDS = 1.5


def context_for(contender, libraries=()):
    warnings.filterwarnings("ignore", "This DataLoader will create")
    if contender == "preload":
        needed = ["torch", "numpy.random", "torch.utils.data.graph_settings", *libraries]
        multiprocessing.set_forkserver_preload(needed)
    if contender == "loky":
        import loky.backend

        return loky.backend.get_context("loky")
    return multiprocessing.get_context()


def build_loader(workload_name, contender):
    workload = WORKLOADS[workload_name]
    return torch.utils.data.DataLoader(
        workload.dataset(),
        workload.batch_size,
        num_workers=workload.workers,
        multiprocessing_context=context_for(contender),
    )


def seconds(run, clock=time.perf_counter):
    started = clock()
    run()
    return clock() - started


def again_and_again(run):
    """Twice at least, and more while it is quick."""
    results, started = [], time.perf_counter()
    while len(results) < _FEWEST_RUNS or (
        len(results) < _MOST_RUNS and time.perf_counter() - started < _SECONDS
    ):
        results.append(run())
    return results


def repeat(run, clock=time.perf_counter):
    return again_and_again(lambda: seconds(run, clock))


def run_epochs(loader):
    first, _, memory = epoch(loader, weigh=True)
    later, rates, _ = zip(*again_and_again(lambda: epoch(loader)), strict=True)
    return {"first": [first], "later": later, "rate": rates, "memory": [memory]}


def without_workers(batch_size):
    rows = torch.utils.data.TensorDataset(torch.zeros(6400, 8))
    return torch.utils.data.DataLoader(rows, batch_size)


def compare_with_panel(loader, pairs=24):
    """The rate with the panel open over the rate without, and the CPU that the panel takes."""
    from IPython.display import display

    import nbsafeloader

    def rate(with_panel):
        if panel := with_panel and nbsafeloader.dashboard():
            display(panel)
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
    name = f"num_workers={loader.num_workers}, batch_size={loader.batch_size}"
    cpu, elapsed = map(sum, zip(*spent, strict=True))
    return {name: ratios, f"core, {name}": [cpu / elapsed]}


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


def cpu_seconds():
    """Of this process and all below it, with those that have ended."""
    total = 0
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with contextlib.suppress(psutil.Error):  # it has just ended
            total += sum(process.cpu_times()[:4])
    return total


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
