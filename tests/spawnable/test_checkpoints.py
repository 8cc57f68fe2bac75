"""What torch.save wrote in a notebook loads beside its export, and in a later kernel."""

import os
import subprocess
import sys
import textwrap

import pytest
from kernel import LOOPBACK
from kernel_fixtures import each_warm_mode


def script(folder, source, *command):
    (folder / "script.py").write_text(textwrap.dedent(source))
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    variables["GLOO_SOCKET_IFNAME"] = LOOPBACK
    words = [sys.executable, *command, "script.py"]
    run = subprocess.run(words, cwd=folder, env=variables, capture_output=True, text=True)
    assert run.returncode == 0 and not run.stderr, run.stderr
    return run.stdout.strip()


@pytest.mark.integration
@pytest.mark.parametrize("is_moved", [False, True])
def test_importing_the_file_is_enough(cells, tmp_path, is_moved):
    cells.run("""
        import pickle, types
        torch = types.SimpleNamespace(save=lambda value, name: open(name, "wb").write(pickle.dumps(value)))
        class Config:
            class Nested: pass
        class Log: pass
        class Unrelated: pass
        def activate(x): return x + 1
    """)
    cells.run("class Net:\n  def __init__(self, *parts): self.parts = parts", is_moved)
    cells.run("""
        net, other = Net(Config.Nested(), activate), Unrelated()
        def save(model):
            state = {"log": Log(), "net": model}
            torch.save(state, "out/net.pt")
        save(net), torch.save(other.__doc__, "other.pt")
    """)
    assert "Unrelated" not in cells.export("Net")
    source = """
        import multiprocessing, pickle
        import job
        def load():
            saved = pickle.load(open("net.pt", "rb"))
            print(type(saved["net"]) is job.Net, type(saved["log"]) is job.Log, saved["net"].parts[1](1))
        if __name__ == "__main__":
            load()
            multiprocessing.get_context("spawn").Process(target=load).start()
    """
    assert script(tmp_path / "out", source).split() == ["True", "True", "2"] * 2


@pytest.mark.integration
def test_an_export_replaces_no_name_and_hides_no_module(cells, tmp_path):
    cells.run("class Net: pass", move=True)
    cells.export("Net")
    (tmp_path / "out/moved.py").write_text("OWN = 2")
    assert script(tmp_path / "out", "Net = 1\nimport job, moved\nprint(Net, moved.OWN)") == "1 2"


@pytest.mark.no_torch
@pytest.mark.parametrize(
    "header, file, load",
    [
        ("%%spawnable", "spawnable_cells", ""),
        ("%%spawnable", "model", "import model"),
        ("%%spawnable --name nets", "nets", ""),
        ("%%spawnable --name nets", "model", "import model"),
    ],
)
def test_load_first_and_edit_afterwards(new_kernel, header, file, load):
    earlier = new_kernel()
    earlier.run(f"{header}\nclass Net:\n  version = 1\nclass Other: pass")
    earlier.run("import pickle\npathlib.Path('net.pt').write_bytes(pickle.dumps([Net(), Other()]))")
    earlier.run(f"%nbsafeloader export {file}.py")
    later, read = new_kernel(), "pickle.loads(pathlib.Path('net.pt').read_bytes())"
    later.run(f"import pickle\n{load}\nold, other = {read}")
    assert not later.run(f"{header}\nclass Net:\n  version = 2")
    later.run(f"""
        new, again = {read}
        assert (old.version, type(new), type(again)) == (1, Net, type(other))
        assert type(pickle.loads(pickle.dumps(other))) is type(other)
        assert in_child(lambda: (old.version, new.version, type(other).__name__)) == (1, 2, "Other")
    """)
    assert "No longer in the file: Other" in later.run(f"%nbsafeloader export {file}.py --force")


@pytest.mark.no_torch
def test_a_named_module_can_be_run_again_beside_its_export(new_kernel):
    for _ in range(2):
        kernel = new_kernel()
        kernel.run("%%spawnable --name nets\nclass Net: pass")
        assert "Definitions: Net" in kernel.run("%nbsafeloader export nets.py --force")


SETTINGS = """
    import dataclasses, os, torch, nbsafeloader
    from torch import nn
    from torch.utils.data import DataLoader
    DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
    WORKERS = min(os.cpu_count(), 2)
    @dataclasses.dataclass
    class Config:
        width: int = 2
        rate: float = 1.0
    CFG = Config()
    CFG.width, CFG.rate = 5, 0.01
"""
DEFINITIONS = """
    %%spawnable
    class Line(torch.utils.data.Dataset):
        def __len__(self): return 8
        def __getitem__(self, i): return torch.tensor([i / 8]), torch.tensor([i / 4])
    class Net(nn.Module):
        def __init__(self, config, width=CFG.width):
            super().__init__()
            self.config, self.layers = config, nn.Sequential(nn.Linear(1, width), nn.Linear(width, 1))
        def forward(self, x): return self.layers(x)
    def train(net, device=DEVICE):
        optimizer = torch.optim.SGD(net.to(device).parameters(), CFG.rate)
        for x, y in DataLoader(Line(), 2, num_workers=WORKERS, multiprocessing_context="spawn"):
            optimizer.zero_grad(), (net(x.to(device)) - y.to(device)).square().mean().backward(), optimizer.step()
        return net.cpu()
    def outputs(net): return round(net(torch.ones(1)).item(), 5)
"""


@pytest.mark.slow
@each_warm_mode
def test_from_notebook_to_script(new_kernel, tmp_path, warm, monkeypatch):
    monkeypatch.setenv("NBSAFELOADER_WARM", warm)
    first = new_kernel(prelude=False)
    first.run(SETTINGS), first.run(DEFINITIONS)
    saved = first.run("""
        def on_a_rank(net): return train(nn.parallel.DistributedDataParallel(net), "cpu").module
        net = nbsafeloader.launch(on_a_rank, train(Net(CFG)), nprocs=2, group_backend="gloo")[0]
        torch.save(net, "net.pt")
        print(outputs(net))
    """).strip()
    trained_on = first.run("print(outputs(train(net)))").strip()
    first.run("%nbsafeloader export spawnable_cells.py")
    assert saved != trained_on

    second, load = new_kernel(prelude=False), "torch.load('net.pt', weights_only=False)"
    second.run(f"import torch\nold = {load}")
    assert second.run("print(outputs(old), outputs(train(old)))").split() == [saved, trained_on]
    second.run(SETTINGS), second.run(DEFINITIONS.replace("i / 4", "i / 2"))
    edited = second.run(f"print(outputs(train({load})))").strip()
    second.run("%nbsafeloader export job.py")
    assert edited != trained_on

    unguarded = f"""
        import torch, job
        def check(rank): print(job.outputs({load}), flush=True)
        torch.multiprocessing.spawn(check)
        torch.save(net := job.train({load}), "next.pt")
        print(job.outputs(net), len(job.Net(None).layers[0].bias), net.config == job.CFG)
    """
    printed = script(tmp_path, unguarded, "-m", "nbsafeloader", "run")
    assert printed.split() == [saved, edited, "5", "True"]
    without_us = f"""
        import torch, job
        if __name__ == "__main__":
            print(job.outputs(job.train({load})), job.outputs(torch.load("next.pt", weights_only=False)))
    """
    assert script(tmp_path, without_us).split() == [edited, edited]
