"""What the notebook does to a per_worker value reaches workers, or gets a notice."""

import sys

import pytest

READER = """
    class Reader:
        def __init__(self): self.gain, self.options, self.rows, self.spare = 1, {}, [0, 1, 2], 0
        def __getitem__(self, key): return self.rows[key]
        def __setitem__(self, key, value): self.rows[key] = value
        def __delitem__(self, key): del self.rows[key]
        def configure(self, gain): self.gain = gain
        def set_gain(self, gain): return True
        def get(self, key): return None
        def tuned(self): return self
        def state(self): return vars(self)
    reader = nbsafeloader.per_worker(Reader)
"""


@pytest.mark.parametrize("method", ["spawn"] if sys.platform == "win32" else ["spawn", "fork"])
def test_assignments_reach_workers_in_order(notebook, method):
    notebook.run(READER)
    assert not notebook.run(f"""
        reader.gain = 2; reader.gain += 1; del reader.spare
        reader[1] = "a"; del reader[0]; reader[1] = "b"; reader[2:] = [np.float32(5)]
        found = values(Calls(lambda _: reader.state()), multiprocessing_context={method!r})
        assert found == [reader.state()] * 2 and reader.rows == ["a", "b", 5]
    """)


@pytest.mark.slow
def test_a_ranks_workers_get_the_assignments_of_both(notebook):
    notebook.run(READER)
    notebook.run("""
        reader.gain = 2
        def rank(_):
            reader.spare = 3
            assert in_worker(lambda: (reader.gain, reader.spare)) == (2, 3)
        torch.multiprocessing.spawn(rank)
    """)


@pytest.mark.parametrize(
    "line, named",
    [
        ("reader.configure(2)", "it calls configure()"),
        ("reader.tuned()", "it calls tuned()"),
        ("assert reader.set_gain(2)", "it calls set_gain()"),
        ("reader.rows.append(3)", "a part of reader"),
        ("part = reader.options; part['gain'] = 2", "a part of reader"),
        ("reader.options['gain'] = 2", "a part of reader"),
        ("reader.options.update(gain=2)", "a part of reader"),
    ],
)
def test_other_set_up_gets_one_notice_at_the_next_start(notebook, line, named):
    notebook.run(READER)
    assert not notebook.run(f"for _ in range(2):\n    {line}\nnbsafeloader.check(reader);")
    start = "assert values(Calls(lambda _: (reader.gain, reader.options))) == [(1, {})] * 2"
    _, notice = notebook.run(start).split("nbsafeloader: ")
    assert named in notice and f"], line 2: {line}" in notice
    assert not notebook.run(start)


def test_a_pool_that_is_running_gets_the_notice_too(notebook):
    notebook.run(READER)
    assert "configure()" in notebook.run("""
        with mp.Pool(1) as pool:
            reader.configure(2)
            assert pool.apply(lambda: reader.gain) == 1
    """)


def test_reading_gets_no_notice_and_nor_does_compare(notebook):
    notebook.run(READER)
    assert not notebook.run("""
        seen = {0: []}
        seen[0].append(reader.rows[0]); same = reader.tuned(); reader.options.get(1); reader.get(1)
        class Rows:
            def __getitem__(self, index): reader.configure(1)
        Rows()[0]
        def sample(index):
            reader.configure(index); reader.spare = 9
            return reader.gain
        assert nbsafeloader.compare(DataLoader(Calls(sample), num_workers=1)).ok
        assert in_worker(lambda: reader.spare) == reader.spare == 0
    """)


def test_workers_never_write_an_item_to_a_file_again(notebook):
    printed = notebook.run("""
        np.save("rows.npy", np.zeros(2))
        rows = nbsafeloader.per_worker(lambda: np.load("rows.npy", "r+"))
        rows[0] = 5
        np.load("rows.npy", "r+")[:] = 7
        assert in_worker(lambda: rows.tolist()) == np.load("rows.npy").tolist() == [7, 7]
    """)
    assert "kept in a file" in printed


def test_per_worker_builds_once_in_each_process(notebook):
    notebook.run("""
        rows = nbsafeloader.per_worker(lambda: ((os.getpid(), n) for n in range(9)))
        assert next(rows) == (os.getpid(), 0)
        pids, numbers = zip(*values(Calls(lambda _: next(rows), 4)))
        assert numbers == (0, 0, 1, 1) and len(set(pids) - {os.getpid()}) == 2
    """)
