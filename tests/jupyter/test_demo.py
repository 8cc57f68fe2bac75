"""The demo and the notebooks run."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from nbsafeloader.jupyter import demo

NOTEBOOKS = Path(__file__).parents[2] / "notebooks"
FALLBACK = "is loading as with num_workers=0"
SHOWS = {
    "awkward-datasets": [
        "dataset.hasher (HASH)",
        'self.hasher.update(b"study 7")',
        "agree on 2 batches",
        "differ in 1 value",
    ],
    "ddp": ["rank 1: loss", "rank 1 failed with ValueError: loss is nan"],
    "notebook-to-script": ["Computed again on import: DEVICE, WORKERS", "The script agrees"],
    "slow-loader": [
        "in __getitem__: offset = np.median(BACKGROUND)",
        "raise num_workers from 1 to",
    ],
    "spawnable-to-file": ["TURNS = 7", "class Spiral:"],
}


@pytest.mark.slow
def test_the_demo_from_any_folder(tmp_path):
    command = [sys.executable, "-m", "nbsafeloader", "demo"]
    variables = {**os.environ, "NBSAFELOADER_FALLBACK": "false"}
    printed = subprocess.check_output(
        command, cwd=tmp_path, env=variables, stderr=subprocess.STDOUT, text=True, timeout=400
    )
    accuracies = [float(found) for found in re.findall(r"Test accuracy .*: (.*)%", printed)]
    assert "nbsafeloader: " not in printed
    assert "As expected: RuntimeError" in printed and len(accuracies) == 2 and min(accuracies) > 90


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", sorted({path.stem for path in NOTEBOOKS.glob("*.ipynb")} - {"quickstart"})
)
def test_a_notebook_shows_what_it_says_twice_in_one_kernel(name, tmp_path, capsys):
    for printed in run_twice(name, tmp_path, capsys):
        assert all(words in printed for words in SHOWS[name]), printed
        assert printed.count(FALLBACK) == (name == "awkward-datasets")  # or it would hide a failure
        assert printed.count("nbsafeloader: ") == printed.count(FALLBACK), printed
        assert "As expected" not in printed  # an error that no text announces


def run_twice(name, folder, capsys):
    cells = json.loads((NOTEBOOKS / f"{name}.ipynb").read_text("utf-8"))["cells"]
    again = {"cell_type": "markdown", "source": ["# From the top"]}
    (folder / "twice.ipynb").write_text(json.dumps({"cells": [*cells, again, *cells]}))
    assert demo.run(folder / "twice.ipynb")
    return capsys.readouterr().out.split("== From the top")


@pytest.mark.slow
def test_the_quickstarts_ranks_meet_in_a_temp_folder_with_any_letters(new_kernel, tmp_path):
    """Only Windows has the fault."""
    cells = json.loads((NOTEBOOKS / "quickstart.ipynb").read_text("utf-8"))["cells"]
    up_to_the_store = "".join(cells[-1]["source"]).partition("    dist.init_process_group")[0]
    (folder := tmp_path / "Zoë 一時").mkdir()
    kernel = new_kernel()
    kernel.run(f"{up_to_the_store}    store.set('key', 'value')")
    kernel.run(f"torch.multiprocessing.spawn(train_rank, (Path({str(folder)!r}),))")
    assert os.listdir(folder) == ["rendezvous"]


@pytest.mark.integration
def test_an_unexpected_failure_fails_the_demo(tmp_path, capsys):
    cells = [{"cell_type": "code", "source": ["1 / 0"], "metadata": {}}]
    (tmp_path / "broken.ipynb").write_text(json.dumps({"cells": cells}))
    assert not demo.run(tmp_path / "broken.ipynb")
    assert "ZeroDivisionError" in capsys.readouterr().err


@pytest.mark.soak
def test_the_quickstart_runs_twice_in_one_kernel(tmp_path, capsys):
    for printed in run_twice("quickstart", tmp_path, capsys):
        assert "As expected: RuntimeError" in printed and "Test accuracy on two ranks" in printed
