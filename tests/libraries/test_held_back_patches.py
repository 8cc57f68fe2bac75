"""Large changes in a module that no worker imports are not pickled at every start."""

import pytest
from kernel_fixtures import each_warm_mode

pytestmark = [each_warm_mode, pytest.mark.slow]


@pytest.fixture
def notebook(new_kernel):
    kernel = new_kernel()
    kernel.install("tracker.__init__", "level = 1")
    kernel.install(
        "tracker.history",
        """
        rows, mode, hook = [], "off", None
        class Row:
            def __init__(self, number): self.number = number
            def __reduce__(self):
                if self.number == 0:
                    __import__("typing").pickled = True  # which is not compared
                return Row, (self.number,)
        def record(count): rows.extend(map(Row, range(count)))
        """,
    )
    kernel.run("""
        import importlib, typing, tracker, tracker.history as history
        history.record(6000)
        setattr(tracker, "level", 3), setattr(history, "mode", "on")
        def is_pickled_at_a_start():
            typing.pickled = False
            assert in_worker(lambda: tracker.level) == 3
            return typing.pickled
        def name(): return "yrotsih.rekcart"[::-1]  # so that no code names it
        def hidden(): return importlib.import_module(name())
        def look(): return hidden().mode, len(hidden().rows)
    """)
    return kernel


def test_only_the_first_start_pays_and_the_rest_of_the_package_is_still_sent(notebook):
    assert not notebook.run("""
        assert [is_pickled_at_a_start() for _ in range(3)] == [True, False, False]
        assert not in_worker(lambda: name() in __import__("sys").modules)
    """)


@pytest.mark.parametrize("reading", ["look", "lambda: (history.mode, len(history.rows))"])
@pytest.mark.parametrize("earlier", [0, 2])
def test_a_worker_that_needs_the_patch_asks_and_later_ones_get_it_at_once(
    notebook, reading, earlier
):
    assert not notebook.run(f"""
        for _ in range({earlier}): is_pickled_at_a_start()
        assert same_in_worker({reading}) == ("on", 6000)
        assert is_pickled_at_a_start()
    """)


def test_a_worker_that_asks_late_gets_what_was_there_at_its_start(notebook):
    assert not notebook.run("""
        is_pickled_at_a_start(), is_pickled_at_a_start()
        setattr(history, "hook", lambda: "mine")
        def late(_):
            assert eventually(lambda: os.path.exists("moved on"), 30)
            return (*look(), hidden().hook())
        epoch = iter(DataLoader(Calls(late), None, num_workers=1))
        setattr(history, "mode", "later"), history.record(5)
        open("moved on", "w").close()
        assert tuple(next(epoch)) == ("on", 6000, "mine")
    """)


def test_what_only_a_start_can_send_is_an_error_and_then_works(notebook):
    notebook.run("""
        is_pickled_at_a_start(), is_pickled_at_a_start()
        setattr(history, "hook", lock := mp.get_context("spawn").Lock())
        read = lambda: hidden().hook.acquire()
        try: in_worker(read)
        except Exception as error: assert "Run the cell again" in str(error), error
        else: assert False
        assert in_worker(read) and not lock.acquire(False)
    """)


def test_other_children_get_the_patch_at_their_start(notebook):
    notebook.run("""
        is_pickled_at_a_start(), is_pickled_at_a_start()
        typing.pickled = False
        assert in_child(int) == 0 and typing.pickled
    """)
