"""Run each small notebook in cases/. docs/contributing.md has the format."""

import importlib.util
import multiprocessing
import re
import sys
from pathlib import Path

import pytest
from kernel import UNDER_WINE

CASES = Path(__file__).parent / "cases"
ALL = sorted(path.relative_to(CASES).with_suffix("").as_posix() for path in CASES.glob("*/*.ipy"))
# The README's command crosses the other modes with these. `nox -s modes` crosses them with all.
SAMPLE = [
    "core/local_class_inside_rank",
    "code/pool_and_executor",
    "code/shared_counter",
    "faults/kernel_killed",
    "state/environment_and_folder",
]
SYSTEMS = {"POSIX": sys.platform != "win32", "Linux": sys.platform == "linux"}

# These change or end their kernel, or need a new one. The rest share one, unless --isolated is given.
ALONE = """
    unload multiprocess_ main_without kernel_killed library_registry library_settings kept_batches
    many_small output_ status_ interrupt_while too_many temp_folder temp_files promises/ ecosystem/
    on_child_start reused_worker tf32_ library_upgraded platforms/ stop_names
""".split()


def play(name, start_kernel, systems=SYSTEMS):
    text = (CASES / f"{name}.ipy").read_text(encoding="utf-8")
    header, *parts = re.split(r"^# %% ?(.*)\n", text, flags=re.MULTILINE)
    for need in " ".join(re.findall(r"^# needs: (.*)", header, re.MULTILINE)).split():
        if not systems.get(need, True):
            pytest.skip(f"about {need} only")
        assert need in SYSTEMS or importlib.util.find_spec(need), f"install {need}"
    if UNDER_WINE and re.search(r"join_group|\.launch\(|private_megabytes", text):
        pytest.skip("Wine has neither gloo nor memory_full_info")
    if UNDER_WINE and re.search("collate_tensor_fn|fp32_precision", text):
        pytest.skip("under Wine, these calls crash torch without us too")
    kernel = start_kernel()
    for marker, source in zip(parts[::2], parts[1::2], strict=True):
        directive, _, expected = marker.partition(":")
        action = {"interrupt": kernel.interrupt, "kill": kernel.kill}.get(directive)
        outcome = kernel.execute(source.strip("\n"), when_ready=action)
        notices = re.findall("this release|do not get", outcome.printed)
        assert all(words in expected for words in notices), f"a feature is off: {outcome.printed}"
        if directive == "kill":
            assert not kernel.survivors()
        elif directive == "interrupt":
            assert outcome.error.startswith("KeyboardInterrupt"), outcome
        else:
            assert bool(outcome.error) == (directive == "raises"), outcome.traceback or outcome
            assert directive != "quiet" or not outcome.printed.strip()
        for words in filter(None, map(str.strip, expected.split("|"))):
            assert words in (outcome.error if directive == "raises" else outcome.printed)


@pytest.mark.parametrize("name", ALL)
def test_case(name, new_kernel, request, tmp_path):
    def start_kernel():
        if any(part in name for part in ALONE) or request.config.getoption("--isolated"):
            return new_kernel(prelude=False)
        kernel = request.getfixturevalue("module_kernel")
        kernel.clear(tmp_path)
        return kernel

    is_linux = SYSTEMS["Linux"] and not request.config.getoption("--macos")
    play(name, start_kernel, SYSTEMS | {"Linux": is_linux})


@pytest.mark.parametrize("name", SAMPLE)
def test_forkserver_with_cold_workers(name, new_kernel):
    if "forkserver" not in multiprocessing.get_all_start_methods():
        pytest.skip("this system has no forkserver")
    play(name, lambda: new_kernel(prelude=False, method="forkserver", NBSAFELOADER_WARM="off"))
