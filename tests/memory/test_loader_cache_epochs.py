"""A loader's large data is kept between epochs, and each epoch still sees it as it is then."""

import os

import pytest
from kernel_fixtures import each_warm_mode

pytestmark = [pytest.mark.slow, each_warm_mode]

linux = pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="looks for memory files")
DATA = """
    class Data:
        def __init__(self):
            self.files = [(f"photo {n}", n) for n in range(20_000)]
            self.notes = [{"id": n, "box": [n / 2, 1]} for n in range(8_000)]
            self.text, self.raw = "a" * 2**21, bytearray(2**21)
            self.array, self.twin = np.zeros(2**18), np.zeros(2**18)
            self.tensor, self.last = torch.zeros(2**19), self.notes[-1]
        def __len__(self): return 4
        def look(self):
            return repr([self.files[7], len(self.files), self.notes[7], self.text[-1], self.raw[-1],
                         self.array[-1], self.twin[-1], self.tensor[-1], self.last is self.notes[-1],
                         self.notes[8]["box"] is self.notes[9]["box"], self.files[8] is self.files[9]])
        def __getitem__(self, _): return self.look()
    data = Data()
    loader = DataLoader(data, None, num_workers=2)
"""
EDITS = [
    "data.files[7] = ('other', 7)",
    "data.files[7] = ('other', 7.0)",
    "data.files.pop()",
    "data.files[8] = data.files[9]",
    "data.notes[7]['box'][1] = True",
    "data.notes[7]['id'] = data.notes[7].pop('id')",
    "data.notes[8]['box'] = list(data.notes[9]['box'])",
    "data.notes[8]['box'] = data.notes[9]['box']",
    "data.last = dict(data.last)",
    "data.notes[7]['id'] = np.int64(3)",
    "data.text = data.text[:-1] + 'b'",
    "memoryview(data.raw)[-1] = 1",
    "data.array[-1] = -0.0",
    "__import__('ctypes').memset(data.twin.ctypes.data + data.twin.nbytes - 1, 64, 1)",
    "data.tensor.numpy()[-1] = 4",
    "data.array, data.twin = data.twin, data.array",
]


@pytest.fixture
def notebook(notebook):
    notebook.run(DATA)
    return notebook


def test_one_edit_by_any_route_arrives(notebook):
    notebook.run(f"""
        for edit in ["", *{EDITS!r}]:
            exec(edit)
            assert list(loader) == list(loader) == [data.look()] * 4, edit
    """)


def test_a_workers_edits_never_last_and_reach_no_equal_array(notebook):
    notebook.run("""
        def edit(self, index):
            before = self.look()
            self.files[7], self.notes[7]["id"], self.raw[-1], self.array[-1], self.tensor[-1] = 1, 2, 3, 4, 5
            return before, float(self.twin[-1])
        Data.__getitem__ = edit
        for _ in range(3):
            assert list(loader)[:2] == [[data.look(), 0]] * 2
    """)


def test_rows_that_share_nothing_are_pickled_without_a_memo(notebook):
    notebook.run("""
        from unittest import mock
        from nbsafeloader.payload import large_containers
        files = [(f"{number}.jpg", number) for number in range(50_000)]
        with mock.patch.object(large_containers, "_dump_without_memo", wraps=large_containers._dump_without_memo) as quick:
            assert next(iter(DataLoader(files, None, num_workers=1))) == ["0.jpg", 0]
        assert quick.call_count == 1
    """)


def test_an_older_iterator_keeps_what_it_began_with(notebook):
    notebook.run("""
        Data.__len__ = lambda _: 20
        older, before = iter(loader), data.look()
        data.array[-1] = data.tensor[-1] = data.notes[7]["id"] = 9
        assert set(loader) == {data.look()} != {before} and list(older) == [before] * 20
    """)


def test_hooks_and_handles_run_in_each_worker_and_its_own_files_are_closed(notebook):
    notebook.run("""
        import gzip
        pathlib.Path("rows.txt").write_text("abcd")
        class Hooked(Data):
            def __setstate__(self, state):
                vars(self).update(state, pid=os.getpid())
                self.notes.append("again")
            def __getitem__(self, index):
                self.packed = gzip.open(f"{index}.gz", "wt")
                self.packed.write("closed")
                return self.pid == os.getpid(), len(self.notes), self.file.read(1)
        hooked = Hooked()
        hooked.file = open("rows.txt")
        loader = DataLoader(hooked, None, num_workers=2)
        for _ in range(2):
            assert list(loader) == [[True, 8001, letter] for letter in "aabb"]
            assert [gzip.open(f"{index}.gz", "rt").read() for index in range(4)] == ["closed"] * 4
    """)


@pytest.mark.parametrize("is_a_cycle", [False, True])
def test_a_workers_objects_end_with_it_though_it_put_one_among_the_rows(notebook, is_a_cycle):
    notebook.run(f"""
        class Log:
            def __del__(self):
                with open("ended.txt", "a") as file: file.write(".")
        class Caching(Data):
            def __getitem__(self, index):
                global log
                log, self.files[7] = Log(), Caching.__new__(Caching)
                self.files[7].rows = self.files if {is_a_cycle} else None
                return os.getpid()
        (ended := pathlib.Path("ended.txt")).write_text("")
        loader = DataLoader(Caching(), None, sampler=[0], num_workers=1)
        for epoch in (1, 2, 3):
            assert os.getpid() not in list(loader) and ended.read_text() == "." * epoch
    """)


def test_what_a_hook_leaves_out_is_not_sent(notebook):
    notebook.run("""
        from nbsafeloader.processes.parent.supervisor import snapshot
        class Lean(Data):
            def __getstate__(self):
                self.files.reverse()
                return {"files": self.files}
            def __getitem__(self, _): return self.files[0][1]
        assert values(Lean()) == [19_999] * 4 and snapshot().loaders[-1].sent_bytes < 2**20
    """)


@linux
def test_only_what_has_changed_is_written_and_all_goes_with_the_last_loader(notebook, warm):
    notebook.run("""
        def kept():
            list(loader)
            return large_memory_files()
        first = kept()
        assert len(first) == 2 and kept() == first
        data.small = np.ones(9000)
        other = DataLoader(data, None, num_workers=1)
        assert list(other) and kept() == first
        data.twin[0] = 1
        second = kept()
        assert len(second - first) == 1 and kept() == second
        Data.__getitem__ = lambda self, _: os.getppid()
        server = list(loader)[0]
        del loader
        assert eventually(lambda: memory_files(family()) & second == first) and server in family()
        del other
        assert eventually(lambda: not memory_files(family()) & second)
    """)
    if warm == "fork":
        notebook.run("assert eventually(lambda: server not in family())")


@linux
@pytest.mark.parametrize("limit", ["memory", "time"])
def test_nothing_is_kept_beyond_the_budget_or_when_idle(notebook, limit):
    notebook.run(f"""
        from unittest import mock
        from nbsafeloader.base.system import system
        assert list(loader) and large_memory_files()
        with mock.patch.object(type(system), "free_memory", lambda _: {10**7 if limit == "memory" else 10**11}):
            assert list(loader) == [data.look()] * 4
        %config NBSafeLoader.idle_seconds = {0.2 if limit == "time" else None}
        is_gone = eventually(lambda: not large_memory_files())
        %config NBSafeLoader.idle_seconds = None
        assert is_gone and list(loader) == [data.look()] * 4
    """)


@linux
def test_workers_share_one_unpickled_copy_or_keep_none(notebook, warm):
    notebook.run(f"""
        import psutil
        rows = [[float(n), f"row {{n}}"] for n in range(600_000)]
        class Cached: pass
        def read(index):
            rows[index].append(Cached())  # a cycle, by way of this function's globals
            return private_megabytes(), os.getpid()
        Cached.method = read
        bare = in_worker(private_megabytes)
        loader = DataLoader(Calls(read), None, num_workers=2)
        for _ in range(3):
            sizes, pids = zip(*loader)
        if {warm == "fork"}:
            assert max(sizes) < bare + 40, (bare, sizes)
        else:
            assert set(pids) == {{pid for _, pid in loader}}
            idle = [psutil.Process(pid).memory_full_info().uss / 2**20 for pid in pids]
            assert max(idle) < min(sizes) - 60, (idle, sizes)
    """)


@linux
def test_a_dataset_fork_server_that_is_killed_costs_no_epoch(notebook, warm):
    if warm != "fork":
        pytest.skip("there is none")
    notebook.run("""
        import psutil
        Data.__getitem__ = lambda self, _: (os.getppid(), self.look())
        server = psutil.Process(list(loader)[0][0])
        assert server.ppid() != os.getpid() != server.pid
        server.kill()
        assert eventually(lambda: server.pid not in family())
        assert {look for _, look in loader} == {data.look()}
    """)


@linux
def test_turning_warm_off_lets_all_go(notebook):
    notebook.run("""
        assert list(loader) and memory_files(family())
        %config NBSafeLoader.warm = "off"
        found = list(loader)
        %config NBSafeLoader.warm = None
        assert found == [data.look()] * 4
        assert eventually(lambda: not memory_files(family()) and len(helpers()) <= 1)  # the reference
    """)
