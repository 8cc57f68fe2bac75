"""What cannot travel is named, by check() beforehand or by the worker that uses it."""

import html
import re

import pytest

import nbsafeloader

DATASET = """
    class Rows:
        def __init__(self): self.parts = {"rows": (n for n in range(9))}
        def __len__(self): return 2
        def __getitem__(self, index):
            %s
"""


@pytest.mark.parametrize(
    "body",
    [
        "try: return next(self.parts['rows'])\n            except Exception: return 0",
        "while True:\n                try: return next(self.parts['rows'])\n                except Exception: pass",
        "return hasattr(self.parts['rows'], 'send')",
        "return self.parts",
    ],
    ids=["swallowed", "retried for ever", "probed", "returned"],
)
def test_every_use_reaches_the_cell(notebook, body):
    notebook.run(DATASET % body)
    error = notebook.fail("values(Rows())")
    assert error.startswith("NotShippableError: dataset.parts['rows'] is of type generator")
    assert "per_worker" in error


def test_strict_refuses_what_is_never_used(notebook):
    notebook.run(DATASET % "return index")
    notebook.run("assert values(Rows()) == [0, 1]\n%config NBSafeLoader.strict = True")
    error = notebook.fail("values(Rows())")
    notebook.run("%config NBSafeLoader.strict = None")
    assert "dataset.parts['rows']" in error


@pytest.mark.parametrize("slots", ["", "__slots__ = ('ready',)"])
def test_a_failure_to_load_is_named(notebook, slots):
    notebook.run(f"""
        class Licence:
            {slots}
            def __init__(self): self.ready = True
            def __setstate__(self, state): raise OSError("server is down")
        dataset = Calls(lambda index: dataset.keys[0].ready)
        dataset.keys = [Licence()]
    """)
    error = notebook.fail("values(dataset)")
    assert "dataset.keys[0] is of type Licence" in error and "server is down" in error


def test_what_fails_to_load_is_harmless_until_used(notebook):
    notebook.run("""
        class Context:
            def __reduce__(self): return int, ("not a number",)
        dataset = Calls(lambda index: index)
        dataset.context = Context()
        assert values(dataset) == [0, 1]
    """)


def test_a_trip_that_a_process_swallows_is_shown(notebook):
    printed = notebook.run("""
        rows = (n for n in range(3))
        def quiet():
            try: next(rows)
            except Exception: pass
        process = mp.Process(target=quiet); process.start(); process.join()
    """)
    assert "rows is of type generator" in printed


class Holder:
    pass


def test_check_lists_problems_and_sizes_and_changes_nothing():
    import torch

    holder = Holder()
    holder.me, holder.weights, holder.words = holder, torch.ones(10**6), ["word"] * 10
    holder.shards = [{"rows": (n for n in (1, 2))} for _ in range(2)]
    report = nbsafeloader.check(holder)
    assert [each.path for each in report.problems] == [f"obj.shards[{n}]['rows']" for n in (0, 1)]
    assert (report.largest[0].path, report.largest[0].size) == ("obj.weights", 4 * 10**6)
    assert next(holder.shards[0]["rows"]) == 1 and not holder.weights.is_shared()


def test_check_copes_with_depth_and_millions():
    nest = innermost = []
    for _ in range(20_000):
        innermost.append([])
        innermost = innermost[0]
    innermost.append(n for n in ())
    report = nbsafeloader.check({"nest": nest, "ids": list(range(2 * 10**6))})
    (problem,) = report.problems
    assert problem.type == "generator" and problem.path.startswith("obj['nest'][0]")
    assert len(problem.path) < 100 and report.largest[0].path == "obj['ids']"


def test_check_keeps_text_as_text():
    key = "<img src=x onerror=f()>"
    page = nbsafeloader.check({key: (n for n in ())})._repr_html_()
    assert "<img" not in page and key in html.unescape(re.sub("<[^>]*>", "", page))


def test_per_worker_builds_once_in_each_process(notebook):
    notebook.run("""
        rows = nbsafeloader.per_worker(lambda: ((os.getpid(), n) for n in range(9)))
        assert next(rows) == (os.getpid(), 0)
        pids, numbers = zip(*values(Calls(lambda _: next(rows), 4)))
        assert numbers == (0, 0, 1, 1) and len(set(pids) - {os.getpid()}) == 2
    """)


@pytest.mark.parametrize(
    "call",
    [
        lambda: nbsafeloader.register(Holder(), print),
        lambda: nbsafeloader.register(Holder, None),
        lambda: nbsafeloader.per_worker(3),
    ],
)
def test_bad_arguments(call):
    with pytest.raises(TypeError, match="needs a"):
        call()


COMPARING = """
    import random, signal
    from torch.utils.data import IterableDataset, get_worker_info

    class Forgetful:
        def __init__(self, gain=1): self.gain, self.rng = gain, random.Random(gain)
        def __reduce__(self): return Forgetful, ()

    def compared(dataset, batch_size=2, num_workers=2, **options):
        return nbsafeloader.compare(DataLoader(dataset, batch_size, num_workers=num_workers, **options))

    def paths(report):
        assert report.ok != bool(report.differences), report
        return [each.path for each in report.differences]

    def noted(report, words):
        return any(words in note for note in report.notes)
"""


@pytest.fixture
def comparing(notebook):
    notebook.run(COMPARING)
    return notebook


def test_compare_plays_a_worker_and_leaves_no_trace(comparing):
    comparing.run("""
        class Turning:
            def __init__(self): self.epoch, self.rng = 0, random.Random(0)
            def __iter__(self):
                self.epoch += 1
                return iter([[self.rng.randrange(9), random.randrange(9)] for _ in range(9)])

        def init(worker):
            global offset
            offset += worker + np.random.rand()
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            torch.manual_seed(os.getpid())

        def sample(index):
            if broken: raise OSError("gone")
            noise = random.random(), np.random.rand(), torch.rand(1), rng.random()
            return index + offset, noise, get_worker_info().seed, torch.get_num_threads(), next(serials)

        def state():
            streams = random.getstate(), str(np.random.get_state()), sampler.rng.getstate()
            tensors = torch.get_rng_state().tolist(), loader.generator.get_state().tolist()
            process = torch.get_num_threads(), get_worker_info(), signal.getsignal(signal.SIGINT)
            return streams, tensors, process, rng.bit_generator.state, sampler.epoch, offset, gpu_seeds[:]

        offset, rng, sampler, gpu_seeds = 0, np.random.default_rng(), Turning(), []
        serials = nbsafeloader.per_worker(lambda: (n for n in range(99)))
        loader = DataLoader(
            Calls(sample), batch_sampler=sampler, num_workers=2, worker_init_fn=init, generator=torch.Generator()
        )
        assert next(serials) == 0
        threads, seed_gpus = torch.get_num_threads(), torch.cuda.manual_seed_all
        torch.set_num_threads(3)
        torch.cuda.manual_seed_all = gpu_seeds.append
        try:
            for broken in (False, True):
                before = state()
                report = nbsafeloader.compare(loader)
                assert report.ok != broken and not report.differences, report
                assert noted(report, "ran the dataset in the notebook") and not noted(report, "Not compared")
                assert state() == before
        finally:
            torch.set_num_threads(threads)
            torch.cuda.manual_seed_all = seed_gpus
        assert "on both sides, batch 0 raised OSError: gone" in repr(report) and next(serials) == 1
    """)


def test_compare_tells_chance_from_a_difference(comparing):
    comparing.run("""
        scaler = Forgetful(5)
        report = compared(Calls(lambda _: (os.urandom(8), scaler.gain, scaler.rng.random())), None, 1)
        assert paths(report) == ["batch[1]", "batch[2]"] and noted(report, "differ there: batch[0]")
        assert (report.differences[0].in_worker, report.differences[0].in_notebook) == ("1", "5")
    """)


def test_compare_notes_repeating_augmentations(comparing):
    comparing.run("""
        rng = np.random.default_rng(0)
        dataset = Calls(lambda _: rng.random() if random.random() < 0.5 else 0.0, 8)
        def seed_from(read):
            def init(worker):
                global rng
                rng = np.random.default_rng(read(get_worker_info()))
            return compared(dataset, worker_init_fn=init)
        reports = compared(dataset), seed_from(lambda info: info.id), seed_from(lambda info: info.seed)
        assert all(report.ok for report in reports), reports
        assert noted(reports[0], "repeat across workers and epochs") and noted(reports[0], ": rng.")
        assert noted(reports[1], "repeat across epochs") and not noted(reports[2], "repeat")
    """)


def test_compare_shards_an_iterable_dataset(comparing):
    comparing.run("""
        class Stream(IterableDataset):
            def __init__(self, gain): self.start, self.scaler = 0, Forgetful(gain)
            def __iter__(self):
                return iter(range(self.start, 100 * get_worker_info().id * self.scaler.gain + 2))
        def shard(worker): get_worker_info().dataset.start += 1 + worker
        stream = Stream(1)
        report = compared(stream, worker_init_fn=shard)
        assert report.ok and report.batches == 4 and stream.start == 0, report
        report = compared(Stream(0), num_workers=0)
        assert paths(report) == ["batch"] and report.differences[0].in_notebook == "no more batches"
        assert noted(report, "num_workers=0")
    """)


def test_compare_leaves_persistent_workers_and_a_single_use_sampler(comparing):
    comparing.run("""
        loader = DataLoader(Calls(lambda index: (index, os.getpid()), 3), None, num_workers=1, persistent_workers=True)
        whole, running = list(loader), iter(loader)
        first, report = next(running), nbsafeloader.compare(loader, batches=1)
        assert paths(report) == ["batch[1]"] and report.batches == 1 and noted(report, "left alone")
        assert [first, next(running), next(running)] == whole
        del loader, running
        sampler = (index for index in (1, 0))
        assert compared([3, 4], sampler=sampler).ok and list(sampler) == [1, 0]
    """)


def test_compare_reports_what_stops_a_worker(comparing):
    comparing.run("""
        rows = (n for n in range(9))
        (found,) = compared(Calls(lambda _: next(rows))).differences
        assert "rows is of type generator" in found.in_worker and found.in_notebook == "loaded"
        (found,) = compared(Calls(lambda _: os._exit(3))).differences
        assert "exit code 3" in found.in_worker and "not loaded" in found.in_notebook
        assert not compared([]).ok
    """)


def test_compare_puts_things_back_after_an_interrupt(comparing):
    comparing.run("""
        random.seed()
        here, before = os.getpid(), random.getstate()
        def sample(index):
            if os.getpid() == here: signal.raise_signal(signal.SIGINT)
            return index
    """)
    assert comparing.fail("compared(Calls(sample))").startswith("KeyboardInterrupt")
    comparing.run("assert random.getstate() == before and get_worker_info() is None")


@pytest.mark.parametrize(
    ("line", "start"),
    [
        ("nbsafeloader.compare([1])", "TypeError: compare needs a torch DataLoader"),
        ("nbsafeloader.compare(DataLoader([1]), 0)", "ValueError: batches is 0"),
        ("nbsafeloader.compare(DataLoader([1]), 1.5)", "TypeError: batches is of type float"),
        ("%nbsafeloader compare", "UsageError: Say what"),
        ("%nbsafeloader compare os.missing", "UsageError: Cannot evaluate"),
        ("%nbsafeloader compare [1]", "UsageError: compare needs"),
    ],
)
def test_compare_refuses_in_one_line(module_kernel, line, start):
    module_kernel.run("import os, nbsafeloader; from torch.utils.data import DataLoader")
    error = module_kernel.fail(line)
    assert error.startswith(start) and "\n" not in error


@pytest.mark.parametrize(
    "cell", ["{}", "{}  # why", "{};", "{}\npass", "if True:\n    {}", "report = {}"]
)
def test_check_shows_its_report_once_wherever_it_stands(notebook, cell):
    shown = notebook.run(cell.format("%nbsafeloader check ['#', 1]"))
    assert shown.count("['#', 1] can travel whole") == 1


def test_checks_sizes_add_up_and_a_large_array_gets_advice(notebook):
    shown = notebook.run("""
        class Scans:
            def __getstate__(self): return {**vars(self), "cache": None}
        scans = Scans()
        scans.pixels, scans.labels = np.zeros(5 * 10**6), list(range(10**5))
        scans.again, scans.cache = [scans.pixels], np.zeros(10**6)
        report = nbsafeloader.check(scans)
        assert [part.path for part in report.largest] == ["obj.pixels", "obj.labels"], report
        assert 0 <= report.size - sum(part.size for part in report.largest) < 5000
        report
    """)
    assert "all else" in shown and "Large arrays (obj.pixels)" in shown and "memmap" in shown


@pytest.mark.parametrize("command", "status check replay compare export".split())
def test_each_command_has_help(notebook, command):
    usage, meaning, *_ = notebook.run(f"%nbsafeloader {command} --help").splitlines()
    assert usage.startswith(f"%nbsafeloader {command}") and meaning.strip()


def test_help_may_follow_an_expression(notebook):
    assert notebook.run("%nbsafeloader check loader --help").startswith("%nbsafeloader check EXPR")


def test_spawnable_has_help(notebook):
    assert "--name MODULE" in notebook.run("%spawnable --help")


def test_check_in_a_function_looks_at_its_locals(notebook):
    shown = notebook.run("""
        rows = [1, 2]
        def look(rows):
            %nbsafeloader check rows
        look(row for row in range(3))
    """)
    assert "generator" in shown
