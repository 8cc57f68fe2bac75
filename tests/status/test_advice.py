"""The verdict on a loader, and which loader the panel leads with."""

import itertools
import pickle
import subprocess
import sys
from dataclasses import replace

import pytest

from nbsafeloader.status import advice, text
from nbsafeloader.status.advice import LoaderRecord
from nbsafeloader.status.records import HotLine, StatusSnapshot, Timing, Worker
from nbsafeloader.status.text import Overview

WORKER = Worker(1, "DataLoader worker 0", "finished", "loader", None, 9, 1.0, 0, 1, None, None)
NO_HELP = "More workers will not help"


def loader(count, cores, working, cpu, training, idle=None, **changes):
    """With the figures that such a run would give."""
    period = (
        max(working / count, training, cpu / min(count, cores)) if count else working + training
    )
    if cpu == working:
        working *= max(count / cores, 1)
    timing = Timing(working, 0, 0, cpu, 0.0001, period, period - training, idle)
    share, workers = 1 - training / period, (WORKER,) * count
    made = LoaderRecord(
        "loader", 2, 200, 200, 0.1, 9, share, 200 * period, cores, workers, timing=timing
    )
    return replace(made, **changes)


@pytest.mark.parametrize(
    "figures, best, words",
    [
        (loader(1, 8, 0.1, 0.001, 0.021), 5, "uses the CPU for only 1.0 ms"),
        (loader(2, 2, 0.1, 0.001, 0.0001), 8, "raise num_workers from 2 to 8"),
        (loader(1, 8, 0.1, 0.1, 0.026), 4, "CPU-bound"),
        (loader(1, 8, 0.1, 0.1, 0.0001), 8, "CPU-bound"),
        (loader(2, 2, 0.1, 0.1, 0.001), 2, NO_HELP),
        (loader(8, 2, 0.1, 0.1, 0.001), 8, "CPU-bound"),
        (loader(1, 8, 0.1, 0.1, 0.001, idle=0.05), 1, "no CPU core is free"),
        (loader(1, 8, 0.1, 0.001, 0.021, idle=0.0), 5, "uses the CPU for only"),
        (loader(1, 8, 0.0004, 0.0004, 0.0001), 1, NO_HELP),
        (loader(2, 8, 0.01, 0.01, 0.1), 2, "keeps up"),
        (
            loader(1, 8, 0.1, 0.001, 0.021, total=None, is_iterable=True),
            5,
            "check that __iter__ splits",
        ),
        (loader(1, 8, 0.1, 0.1, 0.01, timing=None), None, "is slowing your training"),
        (loader(0, 8, 0.1, 0.1, 0.026), 4, "raise num_workers from 0 to 4"),
        (loader(0, 8, 0.1, 0.1, 0.2), 1, "waits for data 33% of the time"),
        (loader(0, 8, 0.1, 0.1, 0.026, idle=0.0), 0, "Workers will not help"),
        (loader(0, 8, 0.002, 0.002, 0.1), 0, "Workers will not help"),
    ],
)
def test_the_count_follows_the_figures(figures, best, words):
    assert figures.best_workers == best
    assert words in figures.advice
    assert ("raise" in figures.advice) == ((best or 0) > len(figures.workers))


@pytest.mark.parametrize("cores", [2, 8])
def test_a_busy_machine_does_not_look_like_a_slow_disk(cores):
    """Whether or not the system tells the wait for a core, and however the batches bunch up."""
    for share, told, bunching in itertools.product([0.2, 0.33, 0.5, 0.7], [0, 0.5, 1], [0.7, 1]):
        working = 0.1 / share
        period = bunching * working / cores
        timing = Timing(working, 0, 0, 0.1, 0.001, period, period, 0.02, told * (working - 0.1))
        figures = loader(cores, cores, 0.1, 0.1, 0.001, timing=timing)
        assert NO_HELP in figures.advice and figures.best_workers == cores, timing


def test_waiting_for_a_core_is_not_waiting_for_data():
    crowded = loader(1, 8, 0.1, 0.01, 0.001, idle=0.0)
    assert "uses the CPU for only" in crowded.advice
    assert "CPU-bound" in replace(crowded, timing=replace(crowded.timing, queued=0.09)).advice


def starting(imports=0, first=0.01, sampler=0):
    parts = {"imports": imports, "the first batch": first, "the sampler and other set-up": sampler}
    return {"start_parts": (*parts.items(),), "start_share": 0.5, "whole_epoch_seconds": 6}


@pytest.mark.parametrize(
    "changes, words",
    [
        ({"done": 0, "is_running": True, "is_measuring": True}, "is starting"),
        ({"done": 0}, "taken no batch"),
        ({"done": 1, "waiting_share": None}, "only one batch"),
        ({"done": 2}, "only 2 batches"),
        ({"workers": (replace(WORKER, error="KeyError", has_raised=True),)}, "replay"),
        ({"workers": (replace(WORKER, error="SIGKILL"),)}, "says where or why.\nSIGKILL"),
        (
            {"workers": (replace(WORKER, state="loading", stuck_at="9 s at x"),)},
            "\nAt x\nIt has been there for 9 s.",
        ),
        ({"workers": (), "present_wait": 9}, "press Stop"),
        ({"start_seconds": 20}, "leaves out 20.0 s for the very first batch"),
        (starting(imports=3), "persistent_workers=True"),
        (starting(first=3), "persistent_workers=True"),  # a file that opens on first use
        (starting(first=3) | {"is_iterable": True, "total": None}, "its __iter__"),
        (starting(first=3) | {"is_iterable": True, "workers": ()}, "its __iter__"),
        (starting(sampler=3), "its sampler"),
        (starting(first=3) | {"timing": Timing(3, 0, 0, 0, 0, 0.1, 0, None)}, "smaller batches"),
    ],
)
def test_trouble_and_slow_starts_are_reported_before_a_worker_count(changes, words):
    verdict = loader(2, 8, 0.01, 0.01, 0.1, **changes).advice
    assert words in verdict
    assert ("persistent" in verdict) == ("persistent" in words)


@pytest.mark.parametrize("lines", [(), (HotLine("Cell In[2], line 3", "decode(x)", "", 0.9),)])
def test_a_line_is_referred_to_only_if_it_is_shown(lines):
    verdict = advice.judge_loader(loader(2, 2, 0.1, 0.1, 0.001, hot_lines=lines))
    assert ("line" in verdict.sentence) == bool(lines)
    assert verdict.quote == "Cell In[2], line 3: decode(x)" * len(lines)


def test_a_few_slow_batches_call_for_prefetching():
    uneven = Timing(0.033, 0, 0, 0.001, 0.001, 0.058, 0.028, 1.5, longest_wait=0.7)
    assert "prefetch_factor from 2 to 14" in loader(2, 8, 0.1, 0, 0.03, timing=uneven).advice


def test_more_workers_do_not_help_a_stream_of_one_shard():
    workers = WORKER, replace(WORKER, batches=0)
    figures = loader(2, 8, 0.1, 0.001, 0.01, is_iterable=True, workers=workers)
    assert "a shard for each worker" in figures.advice and figures.best_workers == 2


def test_the_running_loader_leads_and_then_the_one_that_ran_last():
    def names(*loaders):
        return "".join(each.loader.name for each in Overview.of(StatusSnapshot(loaders)).recent)

    left = loader(
        1,
        8,
        0.1,
        0.1,
        0.1,
        name="a",
        done=5,
        last_active=1,
        workers=(replace(WORKER, state="waiting"),),
    )
    ended = replace(left, name="b", done=200, last_active=9)
    running = replace(left, name="c", began=2, last_active=3, is_running=True)
    assert names(left, ended, running) == "cba"


SLOW, QUICK = loader(1, 8, 0.1, 0.1, 0.01), loader(2, 8, 0.01, 0.01, 0.1)


@pytest.mark.parametrize(
    "train, val, first_validation, finding",
    [
        (SLOW, QUICK, 2, "DataLoader of 200 batches is slowing"),
        (SLOW, QUICK, 6, "DataLoader of 10 batches keeps up"),  # they do not take turns
        (QUICK, SLOW, 2, "Loading keeps up overall"),
    ],
)
def test_loaders_that_take_turns_are_judged_together(train, val, first_validation, finding):
    train = replace(train, name="DataLoader", began=4, last_active=5, whole_epoch_seconds=20)
    val = replace(
        val,
        name="DataLoader",
        total=10,
        first_began=first_validation,
        last_active=7,
        whole_epoch_seconds=1,
    )
    overview = Overview.of(StatusSnapshot((train, val)))
    assert overview.verdict.finding.startswith(finding)
    assert (overview.current[0].loader.total == 200) == ("200" in finding)


@pytest.mark.integration
def test_an_old_pickle_of_a_loader_has_its_advice_in_a_new_process():
    now, old = b"cnbsafeloader\nLoaderRecord\n", b"cnbsafeloader.status.records\nLoader\n"
    stored = pickle.dumps(SLOW, protocol=2)
    assert now in stored
    program = (
        "import pickle, sys; x = pickle.load(sys.stdin.buffer); print(x.best_workers, x.advice)"
    )
    said = subprocess.check_output([sys.executable, "-c", program], input=stored.replace(now, old))
    assert said.startswith(b"8 loader is slowing your training")


def test_a_drawing_judges_each_loader_once(monkeypatch):
    judged, judge = [], advice.judge_loader
    monkeypatch.setattr(advice, "judge_loader", lambda each: judged.append(each) or judge(each))
    text.panel_as_text(StatusSnapshot((SLOW, QUICK)))
    assert len(judged) == 2
