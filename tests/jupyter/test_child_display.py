"""display(), figures and progress bars from children."""

import re
import sys

import pytest

HTML = """
    class Loss:
        def _repr_html_(self): return "<b>0.5</b>"
        def __repr__(self): return "Loss"
    def show(*_):
        print("before")
        display(Loss())
        print("after")
"""


@pytest.mark.parametrize(
    "start",
    [
        "torch.multiprocessing.spawn(show)",
        "with mp.Pool(1) as pool: pool.map(show, [0])",
        "in_worker(show)",
        pytest.param(
            "torch.multiprocessing.start_processes(show, start_method='fork')",
            marks=pytest.mark.skipif(sys.platform == "win32", reason="it has no fork"),
        ),
        pytest.param(
            "torch.multiprocessing.spawn(lambda rank: in_worker(show))", marks=pytest.mark.slow
        ),
    ],
)
def test_display_is_rich_and_in_its_place(notebook, start):
    notebook.run(HTML)
    outcome = notebook.execute(start + ";")
    assert outcome.displays == [{"text/plain": "Loss", "text/html": "<b>0.5</b>"}], outcome
    assert outcome.printed == "before\nLossafter\n"


@pytest.mark.slow
def test_figures_and_updates_arrive_though_there_is_no_shell(notebook):
    notebook.run("""
        import IPython, ipywidgets, matplotlib.pyplot as plt
        from IPython.display import Markdown, display
        def show(rank):
            plt.plot([3, 1])
            plt.show()
            display(Markdown("*1*"), display_id=True).update(Markdown("*2*"))
            display(ipywidgets.IntSlider())
            assert IPython.get_ipython() is None and not plt.get_fignums()
    """)
    outcome = notebook.execute("torch.multiprocessing.spawn(show)")
    assert not outcome.error, outcome.error
    figure, first, second, widget = outcome.displays
    assert figure["image/png"].startswith("iVBOR") and list(widget) == ["text/plain"]
    assert (first["text/markdown"], second["text/markdown"]) == ("*1*", "*2*")


@pytest.mark.slow
@pytest.mark.parametrize("method", ["spawn"] if sys.platform == "win32" else ["spawn", "fork"])
def test_a_figures_own_show_arrives(notebook, method):
    notebook.run("import matplotlib.pyplot as plt\nplt.close(plt.figure())")
    outcome = notebook.execute(f"""
        def show(rank):
            figure, axes = plt.subplots()
            figure.show()
        torch.multiprocessing.start_processes(show, start_method={method!r});
    """)
    (figure,) = outcome.displays
    assert figure["image/png"].startswith("iVBOR") and "Warning" not in outcome.printed


def test_a_flood_of_displays_is_cut_short(notebook):
    outcome = notebook.execute("_ = in_worker(lambda: [display(n) for n in range(600)])")
    assert len(outcome.displays) == 500 and "the rest is left out" in outcome.printed


@pytest.mark.parametrize("module", ["tqdm", "tqdm.auto", "tqdm.notebook"])
def test_each_rank_has_its_own_bar(notebook, module):
    notebook.run(f"""
        from {module} import tqdm
        def train(rank):
            for epoch in (bar := tqdm(range(3), desc=f"rank {{rank}}")):
                for step in tqdm(range(300), leave=False, mininterval=0):
                    bar.set_postfix(step=step)
    """)
    outcome = notebook.execute("torch.multiprocessing.spawn(train, nprocs=2)")
    assert not outcome.error and "\r" not in outcome.printed, outcome
    assert len(outcome.displays) < 300
    lines = sorted(shown["text/plain"] for shown in outcome.latest.values())
    assert [re.sub(r"\|.*\|| \[.*", "", line) for line in lines] == [
        *("", ""),
        *("rank 0: 100% 3/3", "rank 1: 100% 3/3"),
    ]


@pytest.mark.no_torch
@pytest.mark.parametrize("leave, last", [(True, "3/3"), (False, "")])
def test_a_bar_ends_before_its_pool_does(notebook, leave, last):
    outcome = notebook.execute(f"""
        from tqdm import tqdm
        with mp.Pool(1) as pool:
            pool.map(lambda count: list(tqdm(range(count), leave={leave})), [3])
    """)
    (line,) = (shown["text/plain"] for shown in outcome.latest.values())
    assert re.sub(r".*\| | \[.*", "", line) == last


@pytest.mark.slow
@pytest.mark.no_torch
@pytest.mark.parametrize("module", ["tqdm", "tqdm.auto", "tqdm.notebook"])
def test_defaults_that_the_notebook_gives_tqdm_hold(new_kernel, module):
    notebook = new_kernel()
    notebook.run(f"""
        import functools
        from {module} import tqdm
        tqdm.__init__ = functools.partialmethod(tqdm.__init__, desc="by default")
    """)
    outcome = notebook.execute("_ = in_child(lambda: list(tqdm(range(3))))")
    assert not outcome.error and "\r" not in outcome.printed, outcome
    (line,) = (shown["text/plain"] for shown in outcome.latest.values())
    assert line.startswith("by default: 100%")


@pytest.mark.parametrize("module", ["tqdm.auto", "tqdm.notebook"])
def test_a_widget_bar_from_the_notebook_does_no_harm(notebook, module):
    notebook.run(f"""
        from {module} import tqdm
        bar = tqdm(total=4, mininterval=0)
        def step():
            bar.update(), bar.set_description("more"), bar.write("words"), bar.close()
            return bar.n
        assert in_worker(step) == 1
        bar.close()
    """)


def test_a_bar_with_a_file_of_its_own_keeps_it(notebook):
    notebook.run("""
        import io, tqdm
        def count():
            list(tqdm.tqdm(range(4), file=(file := io.StringIO())))
            return file.getvalue()
        assert "4/4" in in_worker(count)
    """)
