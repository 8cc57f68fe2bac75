"""Compare ways to start workers, ranks and pools, each in a fresh kernel, and draw the chart."""

import argparse
import contextlib
import json
import multiprocessing
import statistics
import sys
import tempfile
from pathlib import Path

import busy

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent / "tests/support"))
from kernel import Kernel  # noqa: E402

CONTENDERS = {  # label, start method, NBSAFELOADER_WARM
    "fork": ("fork", "fork", None),
    "spawn": ("stock spawn", "spawn", None),
    "preload": ("forkserver + preload", "forkserver", None),
    "loky": ("loky", "spawn", None),
    "ours": ("nbsafeloader", "spawn", "auto"),
    "ours-reuse": ("nbsafeloader, reuse", "spawn", "reuse"),
}
FIGURES = [  # workload, figure, heading
    ("run_all", "imports", "Busy notebook: the imports (s)"),
    ("run_all", "run_all", "Run All, to the end of an epoch (s)"),
    ("run_all", "cpu", "CPU time by then (s)"),
    ("run_all", "memory", "Memory during an epoch (MB)"),
    ("run_all", "idle_memory", "Memory 10 s later (MB)"),
    ("run_all", "new run_all", "With an empty cache: Run All (s)"),
    ("run_all", "new cpu", "With an empty cache: CPU time (s)"),
    ("run_all", "new memory", "With an empty cache: memory (MB)"),
    ("launches", "first", "Ranks with workers, first launch (s)"),
    ("launches", "second", "Ranks with workers, second launch (s)"),
    ("launches", "new first", "With an empty cache: first launch (s)"),
    ("launches", "new second", "With an empty cache: second launch (s)"),
    ("busy", "same_cell", "Later epoch, busy notebook (s)"),
    ("busy", "new_cell", "The same in a new cell (s)"),
    ("busy", "fold", "With a new model and loader (s)"),
    ("busy", "ranks", "Two ranks, a second time (s)"),
    ("busy", "pool", "A pool, a second time (s)"),
    ("start", "first", "Only torch: first epoch (s)"),
    ("start", "later", "Only torch: later epoch (s)"),
    ("files", "later", "Later epoch, 1.28 million tuples (s)"),
    ("annotations", "later", "Later epoch, 300,000 annotations (s)"),
    ("gigabyte", "later", "Later epoch, 1 GB array (s)"),
    ("gigabyte", "memory", "Memory, 1 GB array (MB)"),
    ("rate", "rate", "Small batches a second"),
    ("images", "rate", "19 MB batches a second"),
    ("photos", "later", "Epoch of JPEG decoding (s)"),
    ("overheads", "tasks", "5,000 pool tasks (s)"),
    ("overheads", "messages", "5,000 messages on a pipe (CPU s)"),
    ("overheads", "pool", "A pool beside a list of 10 million (s)"),
    ("overheads", "cells", "100 cells after 2,000 (CPU s)"),
]
CHARTED = [FIGURES[position] for position in (1, 2, 3, 9, 12, 23)]
WORKLOADS = [*dict.fromkeys(workload for workload, _, _ in FIGURES), "panel"]


def cells_of(workload):
    """They find `contender` and `pause`, and leave `result`."""
    if cells := {"busy": busy.CELLS, "run_all": busy.RUN_ALL, "launches": [busy.LAUNCHES]}.get(
        workload
    ):
        return cells
    if workload == "overheads":
        run = "overheads.measure_all(measure.context_for(contender), get_ipython(), measure.repeat)"
        return ["import measure, overheads", f"result = {run}"]
    dataset, action = (
        ("rate", "compare_with_panel") if workload == "panel" else (workload, "run_epochs")
    )
    sizes = (32, 1) if workload == "panel" else ()
    return [
        f"import measure; loader = measure.build_loader({dataset!r}, contender)",
        "time.sleep(pause)" if workload == "start" else "time.sleep(pause / 4)",
        f"result = measure.{action}(loader)",
        *[f"result |= measure.{action}(measure.without_workers({size}))" for size in sizes],
    ]


def measure(workload, contender, pause):
    """A figure that begins with "new" is from a run with no baselines on disk."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        new = measure_once(workload, contender, pause, folder)
        runs_again = CONTENDERS[contender][2] and workload in ("run_all", "launches")
        usual = measure_once(workload, contender, pause, folder) if runs_again else new
    return usual | {f"new {name}": values for name, values in new.items()}


def measure_once(workload, contender, pause, folder):
    """`folder` has a site-packages, so a run in another would count as another environment."""
    _, method, warm = CONTENDERS[contender]
    cache = str(Path(folder, "cache"))
    variables = {"NBSAFELOADER_WARM": warm, "NBSAFELOADER_CACHE": cache} if warm else {}
    with contextlib.closing(Kernel(folder, method, bool(warm), **variables)) as kernel:
        kernel.run(f"import json, sys, time; sys.path.append({str(HERE)!r})")
        kernel.run(f"contender, pause = {contender!r}, {pause if warm else 0}")  # only we use it
        for cell in cells_of(workload):
            kernel.run(cell)
        return json.loads(kernel.run("print(json.dumps(result))"))


def number(value):
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}" if value >= 1 else f"{value:.2g}"


def summary(values):
    spread = f" ({number(min(values))}-{number(max(values))})" * (len(values) > 1)
    return number(statistics.median(values)) + spread


def table(results, contenders):
    rows = [["", *(CONTENDERS[name][0] for name in contenders)], ["---"] * (len(contenders) + 1)]
    for workload, figure, heading in FIGURES:
        if workload in results:
            rows.append([heading, *(summary(results[workload][n][figure]) for n in contenders)])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def draw(results, contenders, path):
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(3, 2, figsize=(10.5, 6.6), sharey=True, layout="constrained")
    for axis, (workload, name, heading) in zip(axes.flat, CHARTED, strict=True):
        medians = [statistics.median(results[workload][each][name]) for each in contenders]
        colours = ["#1565c0" if CONTENDERS[each][2] else "#b0b7bf" for each in contenders]
        bars = axis.barh([CONTENDERS[each][0] for each in contenders], medians, color=colours)
        axis.bar_label(bars, map(number, medians), padding=3)
        better = "more" if name == "rate" else "less"
        axis.set_title(f"{heading}: {better} is better", loc="left", fontsize=10, weight="bold")
        axis.set(xticks=[], xlim=(0, max(medians) * 1.15), frame_on=False)
        axis.tick_params(left=False)
    axes[0, 0].invert_yaxis()
    figure.savefig(path, dpi=110)


def main():
    methods = multiprocessing.get_all_start_methods()
    possible = [name for name, (_, method, _) in CONTENDERS.items() if method in methods]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--contenders", nargs="+", choices=possible, default=possible)
    parser.add_argument(
        "--pause", type=float, default=20, help="seconds that a user reads or types"
    )
    parser.add_argument("--chart", type=Path, default=HERE.parent / "docs/images/benchmark.png")
    options = parser.parse_args()
    results = {}
    for workload in options.workloads:
        for name in ["ours"] if workload == "panel" else options.contenders:
            found = measure(workload, name, options.pause)
            results.setdefault(workload, {})[name] = found
            print(workload, name, {key: summary(v) for key, v in found.items()}, file=sys.stderr)
    print(table(results, options.contenders))
    if "panel" in results:
        figures = results["panel"]["ours"]
        print("\nThe rate with the panel open, over the rate without:")
        for name in (each for each in figures if f"core, {each}" in figures):
            low, middle, high = statistics.quantiles(figures[name])
            core = f"{figures[f'core, {name}'][0]:.2%} of one core"
            print(f"  {name}: {middle:.3f} (quartiles {low:.3f}-{high:.3f}), {core}")
    if all(workload in results for workload, _, _ in CHARTED):
        draw(results, options.contenders, options.chart)


if __name__ == "__main__":
    main()
