"""Compare ways to start DataLoader workers, each in a fresh kernel, and draw the chart."""

import argparse
import contextlib
import json
import multiprocessing
import statistics
import sys
import tempfile
from pathlib import Path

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
    ("start", "later", "Later epoch, 4 workers (s)"),
    ("start", "first", "First epoch (s)"),
    ("gigabyte", "later", "Later epoch, 1 GB array (s)"),
    ("gigabyte", "memory", "Memory, 1 GB array (MB)"),
    ("rate", "rate", "Small batches a second"),
    ("images", "rate", "19 MB batches a second"),
    ("photos", "later", "Epoch of JPEG decoding (s)"),
]
CHARTED = [FIGURES[position] for position in (0, 3, 4, 6)]
WORKLOADS = [*dict.fromkeys(workload for workload, _, _ in FIGURES), "panel"]


def measure(workload, contender, pause):
    _, method, warm = CONTENDERS[contender]
    variables = {"NBSAFELOADER_WARM": warm} if warm else {}
    dataset, action = (
        ("rate", "compare_with_panel") if workload == "panel" else (workload, "run_epochs")
    )
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        contextlib.closing(Kernel(folder, method, bool(warm), **variables)) as kernel,
    ):
        kernel.run(f"import json, sys, time; sys.path.append({str(HERE)!r}); import measure")
        kernel.run(f"loader = measure.build_loader({dataset!r}, {contender!r})")
        kernel.run(f"time.sleep({pause if warm else 0})")  # only nbsafeloader uses the time
        kernel.run(f"result = measure.{action}(loader)")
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

    figure, axes = plt.subplots(2, 2, figsize=(9, 4.6), sharey=True, layout="constrained")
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
    parser.add_argument("--pause", type=float, default=20, help="seconds before the first epoch")
    parser.add_argument("--chart", type=Path, default=HERE.parent / "docs/images/benchmark.png")
    options = parser.parse_args()
    results = {}
    for workload in options.workloads:
        for name in ["ours"] if workload == "panel" else options.contenders:
            pause = options.pause if workload == "start" else options.pause / 4
            found = results.setdefault(workload, {})[name] = measure(workload, name, pause)
            print(workload, name, {key: summary(v) for key, v in found.items()}, file=sys.stderr)
    print(table(results, options.contenders))
    if "panel" in results:
        low, middle, high = statistics.quantiles(results["panel"]["ours"]["ratio"])
        print(f"\nRate with the panel over without: {middle:.3f} (quartiles {low:.3f}-{high:.3f})")
        print(f"The panel takes {results['panel']['ours']['share'][0]:.2%} of one core")
    if all(workload in results for workload, _, _ in CHARTED):
        draw(results, options.contenders, options.chart)


if __name__ == "__main__":
    main()
