"""Children find the DLLs that the notebook has found."""

import ctypes
import functools
import shutil
import subprocess
import sys

import pytest

from nbsafeloader.adapters import standard_library
from nbsafeloader.base.concurrency import HiddenThread
from nbsafeloader.base.patches import Patches


@pytest.mark.parametrize(
    "child, grandchild",
    [
        pytest.param(
            "in_child",
            "in_child(lambda: in_child(read))",
            marks=[pytest.mark.slow, pytest.mark.no_torch],
            id="pools",
        ),
        pytest.param(
            "in_worker",
            "torch.multiprocessing.spawn(lambda _: in_worker(read))",
            marks=pytest.mark.soak,
            id="workers",
        ),
    ],
)
@pytest.mark.parametrize("where", ["cell", "module", "before the extension"])
def test_a_library_finds_its_dll_as_it_did_in_the_notebook(
    new_kernel, tmp_path, where, child, grandchild
):
    """On Linux, the twin of os.add_dll_directory is to load the file first."""
    (folder := tmp_path / "bin").mkdir()
    if sys.platform == "win32":
        name = "slide_answers.dll"
        shutil.copy(f"{sys.base_prefix}/python3.dll", folder / name)
        made_loadable = f"with os.add_dll_directory({str(folder)!r}): import slide_answers"
    elif where == "before the extension" or not shutil.which("gcc"):
        pytest.skip("about Windows, or needs gcc")
    else:
        name = "libslide_answers.so"
        naming = "-install_name" if sys.platform == "darwin" else "-soname"
        build = ["gcc", "-shared", f"-Wl,{naming},{name}", "-o", folder / name, "-xc", "-"]
        subprocess.run(build, input=b"int answer;", check=True)
        made_loadable = f"ctypes.CDLL({str(folder / name)!r}); import slide_answers"
    kernel = new_kernel()
    kernel.install(
        "slide_answers",
        f"import ctypes\nctypes.CDLL({name!r})\ndef read(): return 42",
    )
    source = f"import ctypes, os\n{made_loadable}\ndef read(): return slide_answers.read()"
    kernel.write("mydata.py", source)
    if where == "before the extension":
        source = f"%unload_ext nbsafeloader\n{source}\n%load_ext nbsafeloader"
    kernel.run("from mydata import read" if where == "module" else source)
    assert not kernel.run(f"assert {child}(read) == 42")
    kernel.run(grandchild)


def test_a_library_loads_on_a_thread_with_no_caller_outside_this_package():
    loaded, name = [], "kernel32" if sys.platform == "win32" else None
    with Patches() as patches:
        standard_library.PATCHES["ctypes"](patches)
        HiddenThread(functools.partial(loaded.extend, map(ctypes.CDLL, [name]))).join()
    assert loaded
