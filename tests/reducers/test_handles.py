"""Handles arrive open, and no file comes to harm."""

import sys
from unittest import mock

import pytest

from nbsafeloader.base.errors import SendProblem
from nbsafeloader.memory.open_files import FileRef
from nbsafeloader.reducers import h5py

linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")


@pytest.mark.parametrize("newline", [None, "", "\n", "\r\n"])
def test_text_reader_keeps_its_place_and_its_newlines(notebook, newline):
    notebook.run(f"""
        pathlib.Path("rows").write_bytes("héad\\r\\nr1\\rr2\\r\\n".encode() * 3000)
        file = open("rows", encoding="utf-8", newline={newline!r})
        next(file)
        assert len(same_in_worker(lambda: file.readlines())) > 1000
    """)


@pytest.mark.parametrize("mode", ["w", "a", "w+", "a+", "wb", "w+b"])
def test_writers_add_each_line_once(notebook, mode):
    notebook.run(f"""
        log = open("log", {mode!r})
        line = lambda text: f"{{text}}\\n".encode() if "b" in {mode!r} else f"{{text}}\\n"
        log.write(line("before"))
        values(Calls(lambda index: log.write(line(index)), 6))
        log.write(line("after"))
        log.close()
        first, *middle, last = pathlib.Path("log").read_text().split()
        assert (first, sorted(middle), last) == ("before", list("012345"), "after")
    """)


@pytest.mark.parametrize("library", ["gzip", "bz2", "lzma"])
def test_compressed_readers_are_sent_and_writers_are_refused(notebook, library):
    notebook.run(f"""
        import {library} as library
        with library.open("packed", "wt") as file:
            file.writelines(f"{{n}}\\n" for n in range(5000))
        file = library.open("packed", "rt")
        file.readline()
        assert same_in_worker(lambda: file.read()).startswith("1\\n2\\n")
        writer = library.open("out", "wb")
        writer.write(b"only this")
    """)
    assert "open for writing" in notebook.fail("in_worker(lambda: writer.write(b'more'))")
    notebook.run("writer.close(); assert library.open('out').read() == b'only this'")


def test_a_relative_path_after_a_change_of_folder(notebook):
    notebook.run("""
        pathlib.Path("data").write_bytes(b"right")
        file, mapped = open("data", "rb"), np.memmap("data", mode="r")
        os.mkdir("inner"); os.chdir("inner")
        pathlib.Path("data").write_bytes(b"wrong")
        assert in_worker(lambda: (file.read(), bytes(mapped))) == (b"right", b"right")
    """)


@linux
def test_a_replaced_file_is_not_swapped_in(notebook):
    notebook.run("""
        import mmap
        pathlib.Path("data").write_bytes(b"right")
        file, array = open("data", "rb"), np.memmap("data", mode="r")
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        pathlib.Path("new").write_bytes(b"wrong")
        os.replace("new", "data")
        assert in_worker(lambda: {file.read(), bytes(array), mapped[:]}) == {b"right"}
    """)


@pytest.mark.slow
@linux
@pytest.mark.parametrize(
    "opening, use",
    [
        ("h5py.File('data', 'w')", "list(handle)"),
        ("sqlite3.connect('data'); handle.execute('create table t (x)')", "handle.cursor()"),
        ("lmdb.open('data', subdir=False)", "handle.stat()"),
    ],
)
def test_a_replaced_database_is_refused(notebook, opening, use):
    notebook.run(f"""
        import h5py, lmdb, shutil, sqlite3
        handle = {opening}
        shutil.copy("data", "new")
        os.replace("new", "data")
    """)
    assert "handle is of type" in (error := notebook.fail(f"in_worker(lambda: {use})"))
    assert "deleted or replaced" in error


def test_temporary_files_and_finalizers_are_left_to_the_notebook(notebook):
    notebook.run("""
        import tempfile
        class Cache:
            def __init__(self): self.folder = tempfile.mkdtemp(dir=".")
            def __del__(self): os.rmdir(self.folder)
        cache, named = Cache(), tempfile.NamedTemporaryFile(dir=".")
        named.write(b"kept")
        def read():
            named.seek(0)
            return named.read(), os.path.isdir(cache.folder)
        assert in_worker(read) == in_worker(read) == (b"kept", True)
        process = mp.Process(target=read); process.start(); process.join()
        assert process.exitcode == 0 and os.path.exists(named.name) and os.path.isdir(cache.folder)
        del cache
    """)


def test_writes_to_a_shared_map_reach_the_parent(notebook):
    notebook.run("""
        counts = np.memmap("counts", "int64", "w+", shape=4)
        values(Calls(lambda index: counts.__setitem__(index, index + 1), 4))
        assert counts.tolist() == [1, 2, 3, 4]
    """)


def test_a_tensor_over_a_map_is_not_copied(notebook):
    notebook.run("""
        tensor = torch.from_numpy(np.memmap("big", "float32", "w+", shape=2**26))
        tensor[-1] = 5
        assert nbsafeloader.check(tensor).size < 10_000
        assert in_worker(lambda: tensor[-1].item()) == 5
    """)


SHARED = {
    "Array": "np.frombuffer(mp.Array('d', 9).get_obj())",
    "RawArray": "np.ctypeslib.as_array(mp.RawArray('d', 9))",
    "SharedMemory": "np.ndarray(9, 'd', segment.buf)",
    "its buffer": "segment.buf.cast('d')",
    "a tensor over an Array": "torch.from_numpy(np.frombuffer(mp.RawArray('d', 9)))",
    "a shared tensor": "torch.zeros(9).share_memory_().numpy()",
}


@pytest.mark.slow
@pytest.mark.parametrize("memory", SHARED)
def test_writes_through_a_view_of_shared_memory_reach_the_parent(notebook, memory):
    assert not notebook.run(f"""
        from multiprocessing.shared_memory import SharedMemory
        segment, first = SharedMemory(create=True, size=72), mp.RawArray("b", 100)
        cache = {SHARED[memory]}[2:8]
        def fill(index): cache[index] = index + 1.0
        values(Calls(fill, 4))
        with mp.Pool(1) as pool: pool.map_async(fill, [4]).get(200)
        assert cache.tolist() == [1, 2, 3, 4, 5, 0], cache.tolist()
        del cache
        segment.unlink()
    """)


def test_a_shared_segment_outlives_the_worker_that_opened_it(notebook):
    notebook.run("""
        from multiprocessing.shared_memory import SharedMemory
        segment = SharedMemory(create=True, size=8)
        segment.buf[0] = 7
        assert in_worker(lambda: (segment.buf[0], len(family()))) == (7, 1)  # no tracker of its own
        SharedMemory(segment.name).close()
        segment.unlink()
    """)


def test_maps_are_found_where_the_system_does_not_list_them(notebook):
    notebook.run(f"""
        from multiprocessing.shared_memory import SharedMemory
        from unittest import mock
        segment = SharedMemory(create=True, size=72)
        caches = [{", ".join(SHARED.values())}]
        caches.append(torch.from_numpy(np.memmap("big", "d", "w+", offset=8, shape=2**18))[3:])
        from nbsafeloader.base.system import system
        with mock.patch.object(type(system), "lists_maps", False):  # as on macOS
            values(Calls(lambda index: caches[index].__setitem__(index, 1.0), len(caches)))
        assert [float(cache[index]) for index, cache in enumerate(caches)] == [1] * len(caches)
        del caches
        segment.unlink()
    """)


def test_a_memory_view_keeps_its_items_and_its_owner(notebook):
    notebook.run("""
        import array
        owner = array.array("i", range(8))
        views = [memoryview(owner)[2:], memoryview(owner)[::-2], memoryview(b"text")[1:3],
                 memoryview(np.arange(6.0).reshape(2, 3).T), memoryview(b"")]
        def look():
            owner[2] = -1
            return [(view.tolist(), view.readonly) for view in views]
        same_in_worker(look)
    """)


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS does not name a map's file")
def test_an_mmap_is_mapped_again(notebook):
    notebook.run("""
        import mmap
        with open("data", "w+b") as file:
            file.truncate(2**22)
            mapped = mmap.mmap(file.fileno(), 2**21, offset=2**20)
        words = np.frombuffer(mapped, "u1", offset=5)
        assert nbsafeloader.check([mapped, words, memoryview(mapped)]).size < 10_000
        in_worker(lambda: (mapped.write(b"ab"), words.__setitem__(0, 7)))
        assert pathlib.Path("data").read_bytes()[2**20:][:6] == mapped[:6] == b"ab\\0\\0\\0\\7"
    """)


def test_a_map_of_a_temp_file(notebook):
    notebook.run("""
        import tempfile
        file = tempfile.NamedTemporaryFile(dir=".")
        counts = np.memmap(file, "int64", "w+", shape=2)
        values(Calls(lambda index: counts.__setitem__(index, index + 1)))
        assert counts.tolist() == [1, 2]
    """)


def test_views_still_share_memory_and_windows_are_not_unrolled(notebook):
    notebook.run("""
        array, tensor = np.zeros(10**5), torch.zeros(8)
        tail, half = array[1:], tensor[4:]
        windows = np.lib.stride_tricks.sliding_window_view(array, 10**4)
        assert nbsafeloader.check(windows).size < 2 * array.nbytes
        def write():
            array[1], tensor[4] = 3, 4
            return float(tail[0]), float(windows[0, 1]), half[0].item()
        assert same_in_worker(write) == (3, 3, 4) and not tensor.is_shared()
    """)


def test_unusual_tensors_go_there_and_back(notebook):
    notebook.run("""
        tensors = [
            torch.eye(3).to_sparse(), torch.ones(2, dtype=torch.bfloat16), torch.empty(0, 3),
            torch.nn.Parameter(torch.ones(2)), torch.tensor([1j]).conj(), torch.arange(6).view(2, 3).T,
            torch.ones(1).expand(10**5), torch.rand(10**5), torch.rand(10**6)[5:9], torch.tensor(True),
        ]
        for there, here in zip(values(tensors), tensors, strict=True):
            torch.testing.assert_close(there, here, rtol=0, atol=0)
            assert type(there) is type(here) and there.requires_grad == here.requires_grad
    """)


@pytest.mark.parametrize("use", ["torch.stack([weights])", "torch.is_tensor(weights)"])
def test_a_tensor_that_was_not_sent_is_named_when_torch_meets_it(notebook, use):
    notebook.run("""
        class Sealed(torch.Tensor):
            def __reduce_ex__(self, protocol): raise TypeError("it is sealed")
        weights = torch.ones(2).as_subclass(Sealed)
    """)
    error = notebook.fail(f"in_worker(lambda: {use})")
    assert "weights is of type Sealed" in error and "it is sealed" in error


@pytest.mark.slow
def test_hdf5_that_the_notebook_has_open_for_writing(notebook):
    notebook.run("""
        import h5py
        file = h5py.File("scans.h5", "w", locking=os.name != "nt")
        file["group/rows"] = [1, 2, 3]
        group = file["group"]
        assert same_in_worker(lambda: (list(file), group["rows"][:].tolist()))[1] == [1, 2, 3]
    """)


def test_an_hdf5_lock_that_bars_readers_is_named(tmp_path, monkeypatch):
    (tmp_path / "scans.h5").touch()
    file = FileRef.at(str(tmp_path / "scans.h5"), remote=False)
    monkeypatch.setattr("h5py.File", mock.Mock(side_effect=PermissionError))  # as on Windows
    with pytest.raises(SendProblem, match="locking=False"):
        h5py._open(file, {"locking": False})
    with pytest.raises(PermissionError):
        h5py._open(file, {})


def test_lmdb_never_guesses_a_named_database(notebook):
    notebook.run("""
        import lmdb
        store = lmdb.open("store", max_dbs=2)
        labels = store.open_db(b"labels")
        with store.begin(labels, write=True) as writer:
            writer.put(b"a", b"cat")
        del writer
        reader = store.begin(labels)
        assert in_worker(lambda: store.begin(store.open_db(b"labels")).get(b"a")) == b"cat"
    """)
    assert "named database" in notebook.fail("in_worker(lambda: reader.get(b'a'))")


def test_sqlite_cursors_types_and_open_transactions(notebook):
    notebook.run("""
        import sqlite3
        sqlite3.register_converter("twice", lambda raw: 2 * int(raw))
        database = sqlite3.connect("rows.db", detect_types=sqlite3.PARSE_DECLTYPES)
        cursor = database.execute("create table rows (n twice)")
        cursor.execute("insert into rows values (4)")
    """)
    query = "in_worker(lambda: cursor.execute('select n from rows').fetchall())"
    assert "commit()" in notebook.fail(query)
    notebook.run(f"database.commit(); assert {query} == [(8,)]")
    assert "unread rows" in notebook.fail("in_worker(lambda: cursor.fetchone())")


def test_sqlite_functions_collations_and_pragmas(notebook):
    notebook.write(
        "store.py",
        """
        import sqlite3
        def backwards(one, other): return (one < other) - (one > other)
        def scale(number): return -1
        def connect(scale):
            made = sqlite3.connect(":memory:")
            made.create_function("Twice", 1, lambda number: 2 * number, deterministic=True)
            made.create_collation("backwards", backwards)
            made.create_function("scaled", 1, scale)
            made.executescript("pragma case_sensitive_like = on; create table t (x)")
            return made
        database = connect(abs)
        def ask(query): return database.execute(query).fetchall()
        """,
    )
    notebook.run("""
        import store
        store.database.execute("insert into t values ('a'), ('b')")
        query = "select x, twice(2), x like 'A' from t order by x collate backwards"
        assert same_in_worker(lambda: store.ask(query)) == [("b", 4, 0), ("a", 4, 0)]
    """)
    error = notebook.fail("in_worker(lambda: store.ask('select scaled(1)'))")
    assert "no such function: scaled" in error  # and not the global of that name


@pytest.mark.slow
def test_clahe_and_thread_primitives(notebook):
    notebook.run("""
        import cv2, queue, threading
        clahe, image = cv2.createCLAHE(1.5, (2, 4)), np.arange(256, dtype="uint8").reshape(16, 16)
        event, local, jobs = threading.Event(), threading.local(), queue.Queue()
        event.set(); local.name = "main"; jobs.put(3)
        same_in_worker(lambda: (clahe.apply(image).tolist(), event.wait(), local.name, jobs.get()))
    """)


def test_a_scripted_function_can_be_scripted_into_another(notebook):
    notebook.run("""
        @torch.jit.script
        def clip(x: torch.Tensor, top: float = 3.0):
            return x.clamp(max=top)
        def twice(x):
            return clip(x) * 2
        assert in_worker(lambda: torch.jit.script(twice)(torch.tensor(9.0)).item()) == 6
    """)


def test_a_container_that_changes_as_it_is_sent_is_sent_again_or_explained(notebook):
    notebook.run("""
        import collections, threading
        class Interrupting:
            "Lets another thread append while the log is being pickled."
            def __init__(self, times): self.times = times
            def __reduce__(self):
                if self.times:
                    self.times -= 1
                    thread = threading.Thread(target=log.append, args=[7])
                    thread.start(), thread.join()
                return int, (1,)
        log = collections.deque([0, Interrupting(2), 0, 0])
        assert in_worker(lambda: list(log)) == [0, 1, 0, 0, 7, 7]
        log = collections.deque([0, Interrupting(1000), 0, 0])
    """)
    assert "Pause the thread" in notebook.fail("in_worker(lambda: list(log))")
