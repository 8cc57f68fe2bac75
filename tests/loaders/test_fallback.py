"""A loader whose workers use a placeholder carries on in the notebook, or else raises."""

import os

import pytest
from kernel_fixtures import with_pinning

NOTICE = "is loading as with num_workers=0"
ROWS = """
    allow_fallback()
    class Rows(torch.utils.data.Dataset):
        def __init__(self, trips_at=23):
            self.trips_at, self.extra = trips_at, (n for n in range(100, 999))
        def __len__(self): return 40
        def __getitem__(self, index):
            return next(self.extra) if index == self.trips_at else index
    def shuffled(dataset, workers, **options):
        options.setdefault("batch_size", 3)
        generator = torch.Generator().manual_seed(1)
        return DataLoader(dataset, shuffle=True, num_workers=workers, generator=generator, **options)
    def epochs(loader, count=3):
        return [[torch.as_tensor(batch).tolist() for batch in loader] for _ in range(count)]
    def started(loader):
        iterator = iter(loader)
        return list(iterator) and hasattr(iterator, "_workers")
"""


@pytest.fixture
def notebook(notebook):
    notebook.run(ROWS)
    yield notebook
    for setting in ("fallback", "strict"):
        notebook.run(f"%config NBSafeLoader.{setting} = None")


@pytest.mark.parametrize(
    "of_workers, of_both",
    [
        ("", ""),
        ("timeout=200, prefetch_factor=5", ""),
        ("", "batch_size=None"),
        ("", "drop_last=True"),
    ],
)
def test_each_item_once_in_order_and_one_notice(notebook, of_workers, of_both):
    printed = notebook.run(f"""
        assert epochs(shuffled(Rows(), 2, {of_workers or of_both})) == epochs(shuffled(Rows(), 0, {of_both}))
    """)
    assert printed.count("nbsafeloader: ") == printed.count(NOTICE) == 1
    assert "dataset.extra is of type generator" in printed


def test_at_each_place_in_the_epoch(notebook):
    printed = notebook.run("""
        for place in (0, 1, 20, 38, 39):
            assert values(Rows(place)) == values(Rows(place), 0), place
    """)
    assert printed.count(NOTICE) == 1  # since one cell made them all


AS_FORKED = """
    import ctypes, random
    handle = ctypes.pointer(ctypes.c_int(2))
    def same_as_forked(story):
        torch.manual_seed(0), np.random.seed(0), random.seed(0)
        forked = story(multiprocessing_context="fork")
        torch.manual_seed(0), np.random.seed(0), random.seed(0)
        assert (here := story()) == forked, (here, forked)
    def draws(): return torch.rand(1).item(), np.random.rand(), random.random()
"""


needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="it compares with fork")


@needs_fork
@pytest.mark.parametrize("persistent", [False, True])
def test_the_batches_and_the_notebook_are_as_under_fork(notebook, persistent):
    notebook.run(AS_FORKED)
    printed = notebook.run(f"""
        class Tiles:
            def __len__(self): return 6
            def __getitem__(self, index):
                gain, noise = handle[0], draws()
                reads[index] += 1
                if index == 0: torch.manual_seed(0), np.random.seed(0), torch.set_grad_enabled(False)
                # A copy: under fork, sending a view moves its storage and may lose the next edit.
                return self.pixels[index].mul_(gain).clone(), noise, reads[index], self.step
        def story(**options):
            global reads
            tiles, reads, log = Tiles(), [0] * 6, []
            tiles.pixels, tiles.step = torch.ones(6, 1), 0
            # One persistent worker, since each real one compounds only its own edits.
            loader = DataLoader(tiles, None, shuffle=True, num_workers=2 - {persistent}, persistent_workers={persistent}, **options)
            for epoch in range(3):
                for number, (pixels, *rest) in enumerate(loader):
                    log.append((pixels.item(), rest, draws(), torch.is_grad_enabled()))
                    tiles.step += 1
                    tiles.pixels[0] += 1
                    # Real workers read ahead, which persistent ones would remember.
                    if number == 2 and epoch == 1 and not {persistent}: break
            return log, tiles.pixels.tolist(), tiles.step, reads, draws()
        same_as_forked(story)
    """)
    assert printed.count(NOTICE) == 1


@needs_fork
def test_an_iterable_dataset_that_is_left_early_or_fails(notebook):
    notebook.run(AS_FORKED)
    notebook.run("""
        class Stream(torch.utils.data.IterableDataset):
            def __iter__(self):
                try:
                    with torch.no_grad():
                        while self.rows: yield handle[0] // self.rows.pop(), draws()
                finally:
                    self.is_closed = True
                    random.seed(1)
        def story(**options):
            stream, log = Stream(), []
            stream.rows = [0, 2, 1]
            loader = DataLoader(stream, None, num_workers=1, **options)
            for wanted in (1, 2, 1, 3):
                try:
                    for number, batch in enumerate(loader, 1):
                        log.append((batch, torch.is_grad_enabled()))
                        if number == wanted: break
                except ZeroDivisionError: log.append("failed")
                log.append((draws(), repr(vars(stream)), torch.is_grad_enabled()))
            return log
        same_as_forked(story)
    """)


def test_numbers_that_workers_have_drawn_do_not_come_again(notebook):
    notebook.run("""
        class Noisy(Rows):
            def __getitem__(self, index): return super().__getitem__(index) * 0 + torch.rand(()).item()
        assert len(set(values(Noisy()))) == 40
    """)


def test_the_global_generator_ends_as_without_workers(notebook):
    notebook.run("""
        def drawn(workers):
            torch.manual_seed(3)
            return epochs(DataLoader(Rows(), 3, shuffle=True, num_workers=workers)), torch.rand(1)
        assert drawn(2) == drawn(0)
    """)


@pytest.mark.skipif("not hasattr(__import__('torch'), 'accelerator')", reason="in_order came later")
def test_out_of_order(notebook):
    notebook.run("""
        class Uneven(Rows):
            def __getitem__(self, index):
                time.sleep(0.5 * (index == 2))
                return super().__getitem__(index)
        assert sorted(values(Uneven(), in_order=False)) == sorted(values(Uneven(), 0))
    """)


def test_errors_of_the_dataset_still_come_in_their_turn(notebook):
    notebook.run("""
        class Faulty(Rows):
            def __getitem__(self, index):
                return 1 // 0 if index in (3, 24) else super().__getitem__(index)
        def outcomes(workers):
            iterator = iter(DataLoader(Faulty(), None, num_workers=workers))
            for _ in range(41):
                try: yield next(iterator)
                except (ZeroDivisionError, StopIteration) as error: yield type(error)
        assert list(outcomes(2)) == list(outcomes(0))
    """)


def test_a_use_that_the_dataset_swallows(notebook):
    notebook.run("""
        class Quiet(Rows):
            def __getitem__(self, index):
                try: return super().__getitem__(index)
                except BaseException: return -1
        assert values(Quiet()) == values(Quiet(), 0)
    """)


@pytest.mark.slow
@with_pinning
@pytest.mark.parametrize("persistent", [False, True])
def test_with_a_pinning_thread(notebook, persistent):
    printed = notebook.run(f"""
        with mock_accelerator():
            loader = shuffled(Rows(), 2, collate_fn=PinnableBatch, pin_memory=True, persistent_workers={persistent})
            found = [*loader, *loader]
        assert all(each.pinned for each in found)
        sound = shuffled(Rows(None), 2, persistent_workers={persistent})
        indices = [[23 if row >= 100 else row for row in each.rows] for each in found]
        assert indices == sum(epochs(sound, 2), [])
    """)
    assert NOTICE in printed and "Traceback" not in printed


@pytest.mark.slow
def test_a_use_in_what_persistent_workers_had_read_ahead(notebook):
    notebook.run("""
        class Late(Rows):
            def __getitem__(self, index):
                time.sleep(1 * (index == self.trips_at))
                return super().__getitem__(index)
        loader = DataLoader(Late(2), None, num_workers=2, persistent_workers=True)
        assert next(iter(loader)) == 0
        assert list(loader) == values(Late(2), 0)
    """)


def test_later_epochs_start_no_worker_until_the_placeholders_change(notebook):
    notebook.run("""
        loader = DataLoader(Rows(), 4, num_workers=2)
        assert [started(loader) for _ in range(3)] == [True, False, False] and loader.num_workers == 2
    """)
    shown = notebook.execute("%nbsafeloader status").displays[0]
    assert "loader (Rows): epoch 3, batch 10 of 10" in shown["text/plain"]
    assert "because dataset.extra (generator) cannot be sent" in shown["text/plain"]
    later = notebook.execute(
        "loader.dataset.extra = iter(range(9))\nassert started(loader) and started(loader)"
    )
    (panel,) = later.latest.values()
    assert not later.error and later.printed == panel["text/plain"], "only the panel's copy changes"
    assert "without workers" not in panel["text/plain"].split("\n\n")[0]


def test_the_setting_and_strict_end_it(notebook):
    notebook.run("loader = DataLoader(Rows(), 4, num_workers=2); list(loader);")
    for setting in ("strict = True", "fallback = False"):
        assert "dataset.extra" in notebook.fail(f"%config NBSafeLoader.{setting}\nlist(loader)")
        notebook.run(f"%config NBSafeLoader.{setting.split()[0]} = None\nlist(loader);")


def test_compare_never_falls_back(notebook):
    printed = notebook.run("""
        report = nbsafeloader.compare(DataLoader(Rows(0), num_workers=2))
        assert not report.ok and "dataset.extra" in repr(report) and "cannot go on" not in repr(report)
    """)
    assert NOTICE not in printed


def test_an_iterable_dataset_before_it_has_yielded(notebook):
    notebook.run("""
        class Stream(torch.utils.data.IterableDataset):
            def __init__(self, lead): self.lead, self.rows = lead, (n for n in range(7))
            def __iter__(self):
                for n in range(self.lead):
                    yield n
                    time.sleep(1)
                yield from self.rows
        assert [*map(list, batches(Stream(0)))] == [[0, 1], [2, 3], [4, 5], [6]]
        pipe = lambda: torch.utils.data.datapipes.iter.IterableWrapper(range(9)).shuffle().map(Rows(0).__getitem__).batch(9)
        assert sorted(values(pipe())[0]) == sorted(values(pipe(), 0)[0])
    """)
    error = notebook.fail("values(Stream(1), 1)")
    assert error.startswith("NotShippableError: dataset.rows") and "would repeat the items" in error


@pytest.mark.parametrize(
    "cell, words",
    [
        ("values(Rows(), worker_init_fn=lambda _: None)", "worker_init_fn would not run"),
        (
            "def share(): return torch.utils.data.get_worker_info()\nbatches(Rows(), collate_fn=lambda rows: (rows, bool(share())))",
            "share names get_worker_info",
        ),
        (
            "from torch.utils.data import get_worker_info as who\nbatches(Rows(), collate_fn=lambda rows: (rows, bool(who())))",
            "names get_worker_info",
        ),
        (
            "class Own(torch.utils.data.dataloader._MultiProcessingDataLoaderIter): pass\nlist(Own(DataLoader(Rows(), num_workers=1)))",
            "dataset.extra",
        ),
        (
            "class Licence:\n    def __setstate__(self, state): raise OSError('down')\n"
            "key = Licence(); key.ready = True\nin_worker(lambda: key.ready)",
            "OSError: down",
        ),
        ("in_worker(lambda: (n for n in ()))", "batch is of type generator"),
    ],
    ids=["init", "worker info", "renamed", "iterator", "setstate", "batch"],
)
def test_where_it_cannot_be_exact(notebook, cell, words):
    outcome = notebook.execute(cell)
    assert outcome.error.startswith("NotShippableError") and words in outcome.error
    assert NOTICE not in outcome.printed


@pytest.mark.parametrize("slots", ["", "__slots__ = ('pid',)"])
def test_a_librarys_object_that_fails_to_load(notebook, slots):
    name = f"licences{len(slots)}"
    notebook.write(
        f"site-packages/{name}.py",
        f"""
        class Licence:
            {slots}
            def __init__(self): self.pid = 7
            def __setstate__(self, state): raise OSError("not in this process")
        """,
    )
    printed = notebook.run(f"""
        sys.path.append(os.path.abspath("site-packages"))
        from {name} import Licence
        key = Licence()
        loader = DataLoader(Calls(lambda index: key.pid + index), None, num_workers=1)
        assert list(loader) == [7, 8] and not started(loader)
        key = nbsafeloader.per_worker(Licence)
        assert started(loader)
    """)
    assert printed.count(NOTICE) == 1


REJECTED = {
    "ctypes": ("ctypes.pointer(number)", "ctypes.addressof(self.handle) > 0"),
    "a capsule": ("datetime.datetime_CAPI", "name_of(self.handle)"),
    "in a thread": (
        "ctypes.pointer(number)",
        "ThreadPool(1).apply(ctypes.addressof, [self.handle]) > 0",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("handler", ["raise", "return None"])
@pytest.mark.parametrize("kind", REJECTED)
def test_a_placeholder_that_c_code_rejects(notebook, kind, handler):
    made, used = REJECTED[kind]
    notebook.run(f"""
        import ctypes, datetime
        from multiprocessing.pool import ThreadPool
        number = ctypes.c_int(1)
        def name_of(capsule):
            return ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))(capsule)
        class Native(Calls):
            def __init__(self): self.length, self.handle = 2, {made}
            def __getitem__(self, index):
                try: return {used}
                except Exception: {handler}
        assert values(Native()) == values(Native(), 0)
        %config NBSafeLoader.fallback = False
    """)
    assert notebook.fail("values(Native())").startswith("NotShippableError: dataset.handle is")


def test_a_rejection_in_a_pool_and_errors_that_are_none(notebook):
    notebook.run("""
        import ctypes
        handle = ctypes.pointer(ctypes.c_int(1))
        def careless(index):
            try:
                if handle is not None:
                    return int("x")
            except ValueError: return os.getpid()
        assert os.getpid() not in values(Calls(careless))
        assert in_worker(sys.gettrace) is None
    """)
    error = notebook.fail("with mp.Pool(1) as pool: pool.apply(lambda: ctypes.addressof(handle))")
    assert "handle is of type LP_c_" in error and "per_worker" in error


@pytest.mark.slow
def test_it_is_off_in_a_script_unless_asked_for(notebook):
    notebook.write(
        "train.py",
        """
        import nbsafeloader
        from torch.utils.data import DataLoader
        def main():
            nbsafeloader.install()
            rows = (n for n in range(2))
            print(list(DataLoader("ab", num_workers=1, collate_fn=lambda _: next(rows), multiprocessing_context="spawn")))
        if __name__ == "__main__":
            main()
        """,
    )
    notebook.run("""
        import subprocess
        run = lambda **added: subprocess.run([sys.executable, "train.py"], capture_output=True, text=True, env=os.environ | added)
        assert "NotShippableError" in run().stderr
        assert run(NBSAFELOADER_FALLBACK="true").stdout.strip() == "[0, 1]"
    """)


@pytest.mark.slow
def test_a_librarys_own_type_of_error_for_a_rejection(notebook):
    notebook.run("""
        import cv2
        pixels = cv2.UMat(np.ones((2, 2), "uint8"))
        def total(_):
            try: return cv2.sumElems(pixels)[0]
            except Exception: return -1
        assert values(Calls(total)) == [4, 4]
    """)


def test_a_c_library_and_a_type_of_callback(notebook):
    printed = notebook.run("""
        import ctypes
        dataset, Callback = Calls(lambda n: Callback(lambda x: 2 * x)(n)), ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int)
        dataset.library = ctypes.PyDLL("python", handle=ctypes.pythonapi._handle)
        assert values(dataset) == [0, 2]
        dataset.function = lambda _: dataset.library.Py_IsInitialized()
        assert values(dataset) == [1, 1]
    """)
    assert printed.count(NOTICE) == 1 and "dataset.library is of type PyDLL" in printed
