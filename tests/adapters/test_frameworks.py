"""Fabric, accelerate and fastai: what their cases leave out."""

import pytest

pytestmark = pytest.mark.ecosystem


@pytest.mark.usefixtures("only_loopback")
def test_fabric_ddp_spawn_and_the_automatic_strategy(notebook):
    notebook.run("""
        import lightning as L
        use_free_port()
        def total(fabric):
            return fabric.all_reduce(torch.tensor(fabric.global_rank + 1.0), reduce_op="sum").item()
        assert L.Fabric(accelerator="cpu", strategy="ddp_spawn", devices=2).launch(total) == 3
        from unittest import mock
        with mock.patch("lightning.pytorch.trainer.connectors.accelerator_connector._IS_INTERACTIVE", True):
            chosen = [L.Trainer(accelerator="cpu", devices=2, strategy=s).strategy for s in ("auto", "ddp_notebook")]
        assert [strategy._start_method for strategy in chosen] == ["spawn", "fork"]
    """)


@pytest.mark.usefixtures("only_loopback")
def test_accelerate_gives_the_stop_button_back(notebook):
    notebook.run("""
        import signal
        from accelerate import notebook_launcher
        use_free_port()
        handlers = lambda: [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
        before = handlers()
        mark = lambda: pathlib.Path(os.environ["RANK"]).write_text(mp.get_start_method())
        notebook_launcher(mark, num_processes=2, use_port=os.environ["MASTER_PORT"])
        assert handlers() == before and pathlib.Path("1").read_text() == "spawn"
    """)


def test_fastai_keeps_workers_and_start_method_where_it_believes_in_macos(new_kernel):
    new_kernel().run("""
        from unittest import mock
        with mock.patch("platform.system", lambda: "Darwin"):
            import fastai.torch_basics
        import fastai.data.load as load
        with mock.patch.object(load, "sys", mock.Mock(platform="darwin")):
            loader = load.DataLoader(range(4), 2, num_workers=1, after_item=lambda _: os.getpid())
        assert mp.get_start_method() == "spawn" and os.getpid() not in torch.cat(list(loader))
    """)
