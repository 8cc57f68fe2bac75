"""With any one of torch's private names hidden, there is one notice and the loader still works."""

import pytest
from kernel import SUPPORT

from nbsafeloader.base import torch_private

NAMES = [
    key
    for key, value in vars(torch_private).items()
    if isinstance(value, torch_private.PrivateName)
]
# These are looked up only as the extension loads.
PATCHED = [name for name in NAMES if name.startswith(("ITERATOR", "SET_WORKER"))]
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


def test_this_release_has_every_name():
    assert [name for name in torch_private.ALL if not name.find()] == [] and len(NAMES) > 15


@pytest.mark.slow
@pytest.mark.kernel_group("hidden names", search_first=SUPPORT / "hidden_names/site-packages")
@pytest.mark.parametrize("name", sorted(NAMES, key=PATCHED.__contains__))
def test_one_notice_and_the_same_batches(notebook, name):
    printed = notebook.run(f"os.environ['HIDDEN_NAME'] = {name!r}")
    if name in PATCHED:
        printed += notebook.run("%reload_ext nbsafeloader")
    printed += notebook.run(USE_THEM_ALL)
    if name == "RANK_ENTRY":
        printed += notebook.run(
            "torch.multiprocessing.spawn(lambda rank: open('ran', 'w').close())"
        )
        assert (notebook.folder / "ran").exists()
    (notice,) = printed.splitlines()
    assert f"lacks {getattr(torch_private, name).path}, so" in notice
    if name in PATCHED:
        notebook.run("del os.environ['HIDDEN_NAME']\n%reload_ext nbsafeloader")
