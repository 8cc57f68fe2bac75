"""The panel in real JupyterLab. Set NBSAFELOADER_SCREENSHOTS to a folder to keep pictures."""

import contextlib
import json
import os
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
pytestmark = pytest.mark.skipif(not CHROMIUM, reason=HOW)
playwright = pytest.importorskip("playwright.sync_api", reason=HOW)
pytest.importorskip("jupyterlab", reason=HOW)

CELLS = [
    """import multiprocessing, os, time, torch, warnings
from torch.utils.data import DataLoader
warnings.simplefilter("ignore")
multiprocessing.set_start_method("spawn")
%load_ext nbsafeloader
%nbsafeloader status""",
    """class Scans:
    def __init__(self, length, action): self.length, self.action, self.mean = length, action, torch.rand(3, 512, 512)
    def __len__(self): return self.length
    def __getitem__(self, index):
        self.action(index)
        return self.mean[:, :32, :32]

val_loader = DataLoader(Scans(64, lambda index: time.sleep(0.002)), 8, num_workers=2)
for batch in val_loader:
    time.sleep(0.1)
train_loader = DataLoader(Scans(4000, lambda index: time.sleep(0.02)), 8, num_workers=3)
for batch in train_loader:
    time.sleep(0.02)
    if os.path.exists("enough"): break""",
    """def fetch(index):
    if index:
        time.sleep(9); os.kill(os.getpid(), 9)  # <img src=x> $a$
    time.sleep(600)  # <img src=x> $a$
list(DataLoader(Scans(2, fetch), num_workers=2))""",
]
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


def test_the_panel_updates_while_a_cell_runs(tmp_path):
    cells = [
        {
            "cell_type": "code",
            "source": text,
            "metadata": {},
            "outputs": [],
            "execution_count": None,
        }
        for text in CELLS
    ]
    metadata = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    content = {"cells": cells, "metadata": metadata, "nbformat": 4, "nbformat_minor": 4}
    (tmp_path / "panel.ipynb").write_text(json.dumps(content))
    pictures = Path(os.environ.get("NBSAFELOADER_SCREENSHOTS", tmp_path))
    expect = playwright.expect
    expect.set_options(timeout=120_000)
    with jupyterlab(tmp_path) as address, playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=CHROMIUM, args=QUIET.split())
        page = browser.new_page(viewport={"width": 1200, "height": 1700}, device_scale_factor=1.5)
        page.set_default_timeout(120_000)
        page.goto(address)
        page.wait_for_function(
            "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status == 'idle'"
        )
        page.evaluate("void jupyterapp.commands.execute('notebook:run-all-cells')")
        panel = page.locator(".nbsl")
        training = panel.locator("section", has_text="train_loader (Scans)")
        expect(training).to_contain_text("Raise num_workers")
        page.wait_for_function(
            r"document.querySelector('.nbsl').innerText.match(/batch (\d+) of 500/)[1] > 120"
        )
        expect(training.locator(".loading")).not_to_have_count(0)
        picture(page, pictures / "panel.png")
        light = panel.evaluate("node => getComputedStyle(node).color")
        page.evaluate(
            "jupyterapp.commands.execute('apputils:change-theme', {theme: 'JupyterLab Dark'})"
        )
        expect(panel).not_to_have_css("color", light)
        expect(page.locator("#jupyterlab-splash")).to_have_count(0)
        (tmp_path / "enough").touch()
        expect(panel).to_contain_text("# <img src=x> $a$")
        assert panel.locator("img, mjx-container").count() == 0
        picture(page, pictures / "panel-stuck.png")
        expect(panel).to_contain_text("killed by SIGKILL")
        picture(page, pictures / "panel-failed.png")
        browser.close()


def picture(page, path):
    """By position, since each update replaces the panel's elements."""
    box = page.evaluate("document.querySelector('.nbsl').getBoundingClientRect().toJSON()")
    page.screenshot(
        path=path,
        clip={
            "x": box["x"] - 6,
            "y": box["y"] - 6,
            "width": box["width"] + 12,
            "height": box["height"] + 12,
        },
    )
