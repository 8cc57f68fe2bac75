"""compare() loads in workers and in the notebook, shows what differs, and leaves no trace."""

import pytest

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


def test_compare_simulates_a_worker_and_leaves_no_trace(comparing):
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
                assert noted(report, "also ran in the notebook") and not noted(report, "could not be compared")
                assert state() == before
        finally:
            torch.set_num_threads(threads)
            torch.cuda.manual_seed_all = seed_gpus
        assert "the notebook, batch 0 raised OSError: gone" in repr(report) and next(serials) == 1
    """)


def test_compare_tells_chance_from_a_difference(comparing):
    comparing.run("""
        scaler = Forgetful(5)
        report = compared(Calls(lambda _: (os.urandom(8), scaler.gain, scaler.rng.random())), None, 1)
        assert paths(report) == ["batch[1]", "batch[2]"] and noted(report, "batch[0] could not be compared")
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
        assert "rows is of type generator" in found.in_worker and "not tried" in found.in_notebook
        assert next(rows) == 0
        (found,) = compared(Calls(lambda _: os._exit(3))).differences
        assert "exit code 3" in found.in_worker and "not tried" in found.in_notebook
        assert not compared([]).ok
    """)


def test_compare_uses_up_no_stream(comparing):
    comparing.run("""
        class Lines(IterableDataset):
            def __init__(self, stream): self.stream = stream
            def __iter__(self): return map(int, self.stream)
        def report_on(stream, **options):
            report = compared(Lines(stream), num_workers=1, **options)
            assert list(map(int, stream)) == list(range(40)), report
            return report
        pathlib.Path("rows").write_text("".join(f"{n}\\n" for n in range(40)))
        for context in {"spawn", "fork"}.intersection(mp.get_all_start_methods()):
            with open("rows") as file:
                assert report_on(file, multiprocessing_context=context).ok
        if hasattr(os, "fork"):
            with open("rows") as file:
                report = report_on((line for line in file), multiprocessing_context="fork")
            assert not report.ok and not report.differences and "would use up" in repr(report)
        tasks = mp.Queue()
        tasks.put(7)
        report = compared(Calls(lambda _: tasks.get(timeout=1)), num_workers=1)
        assert "would use up" in repr(report) and tasks.get() == 7
        tasks.close(), tasks.join_thread()
    """)


def test_compare_shows_and_undoes_what_a_pickling_hook_does_to_its_object(comparing):
    comparing.run("""
        class Careless(Calls):
            def __getstate__(self):
                self.function = abs
                return vars(self)
        rows = Careless(float)
        assert paths(compared(rows, num_workers=1)) == ["batch"] and rows.function is float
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
def test_compare_refuses_in_one_line(notebook, line, start):
    error = notebook.fail(line)
    assert error.startswith(start) and "\n" not in error
