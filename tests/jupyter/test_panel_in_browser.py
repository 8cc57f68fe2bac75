"""The panel in real JupyterLab. Set NBSAFELOADER_SCREENSHOTS to a folder to keep pictures."""

import contextlib
import json
import os
import re
import secrets
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import pytest

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
HOW = 'needs Chromium on PATH, and pip install -e ".[browser]"'
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason=HOW)]
playwright = pytest.importorskip("playwright.sync_api", reason=HOW)
pytest.importorskip("jupyterlab", reason=HOW)
expect = playwright.expect

CELLS = [
    """import json, multiprocessing, os, time, torch, warnings
from torch.utils.data import DataLoader
warnings.simplefilter("ignore")
multiprocessing.set_start_method("spawn", force=True)
%load_ext nbsafeloader
%nbsafeloader status""",
    """class Scans:
    def __init__(self, length, read): self.length, self.read, self.mean = length, read, torch.rand(3, 512, 512)
    def __len__(self): return self.length
    def __getitem__(self, index):
        self.read(index)
        return self.mean[:, :32, :32]

LABELS = json.dumps([{"box": [1.5] * 4}] * 3000)
def download(index):
    time.sleep(0.016)
    return json.loads(LABELS)[index % 3000]

val_loader = DataLoader(Scans(64, abs), 8, num_workers=1)
for batch in val_loader:
    time.sleep(0.1)
train_loader = DataLoader(Scans(80000, download), 8, num_workers=2)
for batch in train_loader:
    time.sleep(0.04)
    if os.path.exists("enough"): break""",
    """def fetch(index):
    time.sleep(600)  # <img src=x> $a$
list(DataLoader(Scans(1, fetch), num_workers=2))""",
    """def parse(index):
    return json.loads("<img src=x> $a$")
list(DataLoader(Scans(1, parse), num_workers=1))""",
    """from tqdm.auto import tqdm
def train(rank):
    for batch in tqdm(DataLoader(Scans(40, download), num_workers=1), desc=f"rank {rank}"): pass
torch.multiprocessing.spawn(train, nprocs=2)""",
]
LIVE = ".nbsl.jupyter-widgets"
QUIET = "--disable-quic --no-first-run --disable-background-networking --disable-component-update --disable-sync"


@contextlib.contextmanager
def jupyterlab(folder):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    token = secrets.token_hex()
    options = [
        *(
            "--no-browser",
            "--allow-root",
            "--ip=127.0.0.1",
            f"--port={port}",
            "--expose-app-in-browser",
        ),
        *(
            f"--IdentityProvider.token={token}",
            "--LabApp.news_url=",
            "--LabApp.extension_manager=readonly",
        ),
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]
    homes = {f"JUPYTER_{kind}_DIR": str(folder / kind) for kind in ("CONFIG", "DATA", "RUNTIME")}
    with open(folder / "lab.log", "wb") as log:
        command = [sys.executable, "-m", "jupyterlab", *options]
        server = subprocess.Popen(
            command, cwd=folder, env=os.environ | homes, stdout=log, stderr=log
        )
    try:
        for _ in range(600):
            with contextlib.suppress(OSError):
                direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
                direct.open(f"http://127.0.0.1:{port}/api").close()
                break
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}/lab/tree/panel.ipynb?token={token}"
    finally:
        server.terminate()
        server.wait(60)


@pytest.fixture
def page(tmp_path):
    blank = {"cell_type": "code", "metadata": {}, "outputs": [], "execution_count": None}
    metadata = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    cells = [{**blank, "source": text} for text in CELLS]
    content = {"cells": cells, "metadata": metadata, "nbformat": 4, "nbformat_minor": 4}
    (tmp_path / "panel.ipynb").write_text(json.dumps(content))
    expect.set_options(timeout=120_000)
    with jupyterlab(tmp_path) as address, playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=CHROMIUM, args=QUIET.split())
        page = browser.new_page(viewport={"width": 1200, "height": 4000}, device_scale_factor=1.5)
        page.set_default_timeout(120_000)
        page.goto(address)
        wait_for_the_kernel(page)
        yield page
        browser.close()


def test_the_panel_from_training_to_a_reopened_notebook(page, tmp_path):
    panel, copy = page.locator(LIVE), page.locator(".nbsl-copy")
    verdict, not_live = panel.locator(".nbsl-verdict"), page.locator(".nbsl-not-live:visible")

    def picture(name, shown=panel):
        folder = Path(os.environ.get("NBSAFELOADER_SCREENSHOTS", tmp_path))
        box = shown.bounding_box()
        edges = {"x": -3, "y": -3, "width": 6, "height": 6}
        page.screenshot(path=folder / name, clip={key: box[key] + edges[key] for key in edges})

    def wait_for_more_batches(shown, count):
        batch = r"document.querySelector('%s .nbsl-progress')?.innerText.match(/batch (\d+)/)[1]"
        done = page.wait_for_function(batch % shown).json_value()
        page.wait_for_function(f"{batch % shown} > {int(done) + count}")

    command(page, "notebook:run-all-cells")
    expect(panel.locator(".nbsl-name")).to_have_text("train_loader (Scans)")
    expect(verdict).to_contain_text("is slowing your training")
    expect(copy).to_be_hidden()
    expect(not_live).to_have_count(0)

    hot_lines = panel.get_by_text("which calls time.sleep").first
    expect(hot_lines).to_be_hidden()
    panel.locator("summary").click()
    wait_for_more_batches(LIVE, 20)
    expect(hot_lines).to_be_visible()
    panel.locator("summary").click()
    if "NBSAFELOADER_SCREENSHOTS" in os.environ:
        wait_for_more_batches(LIVE, 500)  # so that the timeline fills
    picture("panel.png")

    # JupyterLab gets no widget back while the cell runs.
    page.evaluate("jupyterapp.shell.currentWidget.context.save()")
    page.reload()
    wait_for_more_batches(".nbsl-copy", 100)
    expect(not_live).to_have_count(0)
    (tmp_path / "enough").touch()
    expect(copy.locator(".nbsl-verdict")).to_contain_text("is stuck")
    command(page, "notebook:interrupt-kernel")
    expect(verdict).to_contain_text("was stuck when it was stopped")
    expect(copy).to_be_hidden()
    run_cell(page, 0)  # JupyterLab no longer updates the saved copy of the earlier panel
    wait_for_the_kernel(page)

    light = panel.evaluate("node => getComputedStyle(node).color")
    command(page, "apputils:change-theme", {"theme": "JupyterLab Dark"})
    expect(panel).not_to_have_css("color", light)
    expect(page.locator("#jupyterlab-splash")).to_have_count(0)
    command(page, "application:toggle-left-area")
    page.set_viewport_size({"width": 420, "height": 4000})
    run_cell(page, 2)
    expect(panel.locator(".nbsl-workers tr.nbsl-stuck")).to_contain_text("Worker 0")
    expect(panel.locator("path.nbsl-stuck")).to_have_count(1)
    expect(verdict.locator("pre")).to_contain_text("# <img src=x> $a$")
    picture("panel-stuck.png")
    assert panel.evaluate("node => node.scrollWidth <= node.clientWidth + 1")
    verdict.evaluate("node => getSelection().selectAllChildren(node)")
    seconds = panel.locator(".nbsl-evidence").inner_text()
    expect(panel.locator(".nbsl-evidence")).not_to_have_text(seconds)
    assert "time.sleep(600)" in page.evaluate("getSelection().toString()")

    page.set_viewport_size({"width": 1200, "height": 4000})
    command(page, "notebook:interrupt-kernel")
    expect(page.get_by_text("when you pressed Stop")).to_contain_text("time.sleep(600)")
    run_cell(page, 3)
    expect(verdict.locator("pre")).to_contain_text("line 2, in parse: return json.loads(")
    assert panel.locator("img, mjx-container").count() == 0
    run_cell(page, 4)
    bars = page.locator(".jp-CodeCell").nth(4).locator(".jp-OutputArea-output")
    expect(bars.filter(has_text=re.compile(r"^rank \d: 100%"))).to_have_count(2)
    expect(panel.locator("tr.nbsl-finished")).to_have_count(4)
    wait_for_the_kernel(page)
    expect(panel.locator(".nbsl-name").first).to_contain_text("Rank 0")
    picture("panel-ranks.png")

    page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    expect(not_live).to_have_count(1)
    has_icon = "nodes => nodes.map(node => getComputedStyle(node, '::before').display != 'none')"
    marked = page.locator(".jupyter-widgets-disconnected").evaluate_all(has_icon)
    assert marked and not any(marked)
    picture("panel-restarted.png")

    page.evaluate("jupyterapp.shell.currentWidget.context.save()")
    page.reload()
    wait_for_the_kernel(page)
    expect(copy.locator("tr.nbsl-finished")).to_have_count(4)
    expect(not_live).to_contain_text("dates from")
    expect(page.get_by_text("model not found")).to_be_hidden()

    saved = json.loads((tmp_path / "panel.ipynb").read_text("utf-8"))
    saved["cells"][0]["source"] += ["  # an edit from outside, which ends the trust"]
    (tmp_path / "panel.ipynb").write_text(json.dumps(saved))
    page.reload()
    expect(page.get_by_text("which ends the trust")).to_be_visible()
    expect(copy.locator("svg")).to_have_count(0)
    row = copy.locator(".nbsl-workers tr").nth(2)
    expect(row.locator("td")).to_contain_text(["Worker 0", "finished"])
    expect(not_live).to_be_visible()
    assert "{" not in copy.locator("..").inner_text(), "a style or a script shows as text"
    picture("panel-untrusted.png", page.locator(".jp-CodeCell").first)


def command(page, name, arguments=None):
    page.evaluate(
        "([name, given]) => void jupyterapp.commands.execute(name, given)", [name, arguments or {}]
    )


def run_cell(page, number):
    wait_for_the_kernel(page)
    page.evaluate(f"jupyterapp.shell.currentWidget.content.activeCellIndex = {number}")
    command(page, "notebook:run-cell")


def wait_for_the_kernel(page):
    page.wait_for_function(
        "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status == 'idle'"
    )
