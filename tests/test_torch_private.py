"""With any one of torch's private names hidden, there is one notice and the loader still works."""

import contextlib

import pytest
from conftest import PRELUDE
from kernel import Kernel

from nbsafeloader.base import torch_private

NAMES = [key for key, value in vars(torch_private).items() if isinstance(value, torch_private.Name)]
# Every process of the kernel runs this, and each start brings the variable up to date.
HIDE = """
import os, wrapt

@wrapt.when_imported("nbsafeloader.base.torch_private")
def hide(module):
    for kind in (module.Name, module.Attribute):
        def find(name, stock=kind.find):
            return None if name is vars(module).get(os.environ.get("HIDDEN_NAME")) else stock(name)
        kind.find = find
"""
USE_THEM_ALL = """
    import warnings
    from torch.utils.data.datapipes.iter import IterableWrapper
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that TorchScript is deprecated
        @torch.jit.script
        def double(x): return x * 2
        def sample(index):
            assert torch.are_deterministic_algorithms_enabled()
            return double(torch.full((2**15,), float(index))), torch.eye(2).to_sparse().to_dense()
        torch._C._set_deterministic_algorithms(True)  # the public function imports the compiler
        loader = DataLoader(Calls(sample, 4), 2, num_workers=1, persistent_workers=True)
        for _ in range(2):
            torch.testing.assert_close(list(loader), batches(loader.dataset, 0))
        del loader
        pipe = IterableWrapper([torch.eye(2).to_sparse()])
        assert values(pipe, 1)[0].to_dense().tolist() == [[1, 0], [0, 1]]
"""


@pytest.fixture(scope="module")
def module_kernel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernel")
    (site := folder / "site-packages").mkdir()
    (site / "sitecustomize.py").write_text(HIDE)
    with contextlib.closing(Kernel(folder, search_first=site)) as kernel:
        kernel.run(PRELUDE)
        yield kernel


def test_this_release_has_them_all():
    assert [name for name in torch_private.ALL if not name.find()] == [] and len(NAMES) > 15


@pytest.mark.parametrize("name", NAMES)
def test_one_notice_and_the_same_batches(notebook, name):
    printed = notebook.run(f"os.environ['HIDDEN_NAME'] = {name!r}")
    is_patched = name.startswith(("ITERATOR", "SET_WORKER"))  # so it is looked up only on loading
    if is_patched:
        printed += notebook.run("%reload_ext nbsafeloader")
    printed += notebook.run(USE_THEM_ALL)
    if name == "RANK_ENTRY":
        printed += notebook.run(
            "torch.multiprocessing.spawn(lambda rank: open('ran', 'w').close())"
        )
        assert (notebook.folder / "ran").exists()
    (notice,) = printed.splitlines()
    assert f"lacks {getattr(torch_private, name).path}, so" in notice
    if is_patched:
        notebook.run("del os.environ['HIDDEN_NAME']\n%reload_ext nbsafeloader")
