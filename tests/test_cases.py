"""Run each small notebook in cases/. docs/contributing.md has the format."""

import fnmatch
import importlib.util
import multiprocessing
import re
import sys
import tempfile
from pathlib import Path

import pytest
from kernel import UNDER_WINE
from kernel_fixtures import under_reuse, usual_mode  # noqa: F401  (a skipif's text names it)

CASES = Path(__file__).parent / "cases"
TEXTS = {
    path.relative_to(CASES).with_suffix("").as_posix(): path.read_text("utf-8")
    for path in sorted(CASES.glob("*/*.ipy"))
}
MARKER = re.compile(r"^# %% ?(.*)\n", re.MULTILINE)
SYSTEMS = {"POSIX": sys.platform != "win32", "Linux": sys.platform == "linux"}


def named(patterns):
    """The cases that these words match, in the order of the words."""
    matches = {pattern: fnmatch.filter(TEXTS, pattern) for pattern in patterns.split()}
    assert all(matches.values()), f"no such case: {matches}"
    return [name for names in matches.values() for name in names]


# Most cases leave nothing behind, and share one kernel. These change theirs for good, or need one
# that is new. Each list shares a kernel, in this order.
APART = [
    *([name] for name in named("ecosystem/* core/multiprocess_context core/unload")),
    *([name] for name in named("lifetimes/pool_temp_files* lifetimes/temp_folder*")),
    named("promises/public_names promises/stored_files_open"),
    named("promises/stored_by_5ae0924 promises/names_of_5ae0924"),
    named("scripts/spawnable_after_loading*"),
    named("""
        code/main_without_spec platforms/cuda_seed* faults/output_* state/library_registry
        fidelity/tf32_* platforms/shared_tensor* state/library_settings fidelity/on_child_start
        insight/check_lists*
    """),
    named("""
        resources/kept_batches resources/many_small* lifetimes/too_many* lifetimes/interrupt_while*
        launch/status_of_workers platforms/loader_inside_joblib
    """),
    named("""
        insight/stop_names* fidelity/library_upgraded_and_reloaded platforms/imported_for*
        platforms/library_that_needs* fidelity/library_upgraded_not_reloaded
    """),
    named("""
        fidelity/reused_worker* platforms/warm_after_an_error platforms/warm_with_file_system*
        platforms/unread_batches platforms/warm_after_an_import platforms/warm_after_a_trainer*
        platforms/workers_import*
    """),
    named("libraries/* random/* values/* safety/* reuse/*"),
]
KERNELS = {name: names[0] for names in APART for name in names}
# These make the warm processes start afresh, or end the kernel, so they go after the others.
LAST = named("""
    state/environment_and_folder spawnable/* scripts/export_* scripts/spawnable_traceback_line
    faults/kernel_killed
""")
ORDER = [*(name for name in TEXTS if name not in [*KERNELS, *LAST]), *LAST, *KERNELS]

SLOW = {
    *KERNELS,
    *named("""
        fidelity/* lifetimes/* resources/* insight/advice_* insight/plot_* launch/*
        faults/kernel_killed scripts/*
        spawnable/checkpoint_* state/environment_and_folder state/workers_know_their_rank
    """),
}
SOAK = named("safety/suspended_worker_survives")
# The real libraries that .ci/run tries.
SAMPLE = named("""
    ecosystem/torchvision_pipeline ecosystem/lightning_memmaps ecosystem/hf_datasets
    ecosystem/warm_with_hugging_face ecosystem/pandas_options
""")
LISTEN_EVERYWHERE = named("ecosystem/accelerate_launcher ecosystem/lightning_ddp_spawn")

# Where a kept interpreter could make a difference: what a job gets, holds and leaves, and how it ends.
# `nox -s modes` crosses every case with every mode.
QUICK_UNDER_REUSE = named("""
    code/globals_between_epochs code/rerun_class_cell code/worker_init_sets_global
    core/closure_collate core/large_memmaps faults/worker_exception state/epochs_start_clean
    state/random_streams
""")
SLOW_UNDER_REUSE = named("""
    code/notebook_types_come_back code/pool_and_executor code/shared_counter
    core/scripted_transform_inside_rank faults/breakpoint_in_worker faults/child_fails*
    faults/interrupt_ranks faults/kernel_killed faults/worker_killed
    fidelity/background_thread fidelity/hook_registered* fidelity/lazy_start_up*
    lifetimes/iterator_collected* lifetimes/worker_exit_handlers native/falls_back*
    resources/hdf5_* resources/lmdb_* resources/memmap_* resources/open_files* resources/sqlite
    resources/written_files* state/already_shared_tensor state/hashes_agree state/helper_*
    state/ranks_own* state/environment_and_folder
    faults/output_* state/library_registry fidelity/on_child_start platforms/shared_tensor*
    fidelity/library_upgraded_and_reloaded platforms/library_that_needs*
    libraries/[!f]* libraries/flag_* random/* reuse/* safety/fallback_* ecosystem/numba_seed*
""")
UNDER_FORKSERVER = named("""
    state/ranks_own_their_globals code/pool_and_executor code/shared_counter
    state/environment_and_folder faults/kernel_killed
""")


def case(name, is_slow):
    marks = [pytest.mark.kernel_group(KERNELS.get(name, "cases"))]
    if name.startswith("ecosystem/"):
        marks += [pytest.mark.ecosystem] + [pytest.mark.sample] * (name in SAMPLE)
    else:
        marks += [pytest.mark.soak] if name in SOAK else [pytest.mark.slow] * is_slow
        marks += [pytest.mark.no_torch] * (not re.search("torch|casekit", TEXTS[name]))
    return pytest.param(name, marks=marks)


@pytest.fixture
def skip_what_cannot_run(name, request):
    text = TEXTS[name]
    systems = SYSTEMS | ({"Linux": False} if request.config.getoption("--macos") else {})
    if name in LISTEN_EVERYWHERE:
        request.getfixturevalue("only_loopback")
    for need in " ".join(re.findall(r"^# needs: (.*)", text, re.MULTILINE)).split():
        if not systems.get(need, True):
            pytest.skip(f"about {need} only")
        assert need in SYSTEMS or importlib.util.find_spec(need), f"install {need}"
    if "joblib" in text and not tempfile.gettempdir().isascii():
        pytest.skip("joblib fails in such a temp folder without us too")
    if UNDER_WINE and "private_megabytes" in text:
        pytest.skip("Wine has no memory_full_info")


def play(name, kernel):
    header, *parts = MARKER.split(TEXTS[name])
    notices = re.findall(r"^# notice: (.+)", header, re.MULTILINE)
    for marker, source in zip(parts[::2], parts[1::2], strict=True):
        directive, _, expected = marker.partition(":")
        phrases = [*filter(None, map(str.strip, expected.split("|")))]
        action = {"interrupt": kernel.interrupt, "kill": kernel.kill}.get(directive)
        outcome = kernel.execute(source.strip("\n"), when_ready=action)
        for notice in re.split(r"(?m)^nbsafeloader: ", outcome.printed)[1:]:
            allowed = notices + phrases * (directive == "prints")
            assert any(words in notice for words in allowed), f"an unexpected notice: {notice}"
        if directive == "kill":
            assert not kernel.survivors()
        elif directive == "interrupt":
            assert outcome.error.startswith("KeyboardInterrupt"), outcome
        else:
            told = outcome.traceback or outcome.error or f"no error in\n{source}"
            assert bool(outcome.error) == (directive == "raises"), told
            assert directive != "quiet" or not outcome.printed.strip()
        for words in phrases:
            assert words in (outcome.error if directive == "raises" else outcome.printed)


def test_every_file_is_a_case_whose_cells_all_run():
    files = [path for path in CASES.rglob("[!.]*") if path.is_file()]
    assert set(files) == {CASES / f"{name}.ipy" for name in TEXTS}
    for name, text in TEXTS.items():
        header, *parts = MARKER.split(text)
        code = re.sub(r'""".*?"""|#[^\n]*', "", header, flags=re.DOTALL).strip()
        assert parts and not code, f"{name} has code before its first cell"
        for marker in re.findall(r"^# *%%.*", text, re.MULTILINE):
            assert re.fullmatch(r"# %%( (quiet|interrupt|kill|(raises|prints): .+))?", marker), name


@pytest.mark.parametrize("name", [case(name, name in SLOW) for name in ORDER])
def test_case(name, skip_what_cannot_run, shared_kernel):
    play(name, shared_kernel)


@pytest.mark.skipif("usual_mode(config) == 'reuse'", reason="test_case runs it under reuse")
@under_reuse
@pytest.mark.parametrize(
    "name",
    [
        case(name, name in SLOW_UNDER_REUSE)
        for name in ORDER
        if name in QUICK_UNDER_REUSE + SLOW_UNDER_REUSE
    ],
)
def test_case_under_reuse(name, skip_what_cannot_run, shared_kernel):
    play(name, shared_kernel)


@pytest.mark.slow
@pytest.mark.skipif(
    "forkserver" not in multiprocessing.get_all_start_methods(), reason="no forkserver"
)
@pytest.mark.kernel_group("forkserver", method="forkserver", NBSAFELOADER_WARM="off")
@pytest.mark.parametrize("name", UNDER_FORKSERVER)
def test_forkserver_with_cold_workers(name, skip_what_cannot_run, shared_kernel):
    play(name, shared_kernel)
