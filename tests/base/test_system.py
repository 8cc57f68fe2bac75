"""What differs on Windows and macOS, as far as any system can show it."""

import os
import sys
import threading
import time

import pytest
from kernel import MACOS

from nbsafeloader.base.errors import describe_error
from nbsafeloader.base.system import system
from nbsafeloader.processes import baseline_cache
from nbsafeloader.processes.child import runner


def test_ranks_can_meet_in_a_temp_folder_with_any_letters(notebook):
    notebook.run("""
        from nbsafeloader.base.system import system
        (folder := pathlib.Path("Zoë 一時").absolute()).mkdir()
        store = torch.distributed.FileStore(system.path_for_c_code(str(folder / "meeting")), 1)
        store.set("key", "value")
        assert store.get("key") == b"value" and os.listdir(folder) == ["meeting"]
    """)


def test_open_files_are_listed_without_waiting_for_a_pipe(tmp_path, monkeypatch):
    if sys.platform == "win32":
        monkeypatch.delattr("psutil.Process.open_files")
    reading, writing = os.pipe()
    (reader := threading.Thread(target=os.read, args=(reading, 1))).start()
    with open(tmp_path / "Zoë 一時", "w") as file:
        listed = system.open_paths()
    os.close(writing)
    reader.join()
    os.close(reading)
    assert os.path.realpath(file.name) in {*listed} - {*system.open_paths()}


@pytest.mark.parametrize("flags, mode", [(os.O_RDONLY, "r"), (os.O_WRONLY, "w"), (os.O_RDWR, "r+")])
def test_a_descriptors_mode(tmp_path, flags, mode):
    (tmp_path / "rows").touch()
    found = system.mode_of(fd := os.open(tmp_path / "rows", flags))
    os.close(fd)
    assert found == mode


def test_a_change_shows_though_the_files_time_is_put_back(tmp_path):
    (file := tmp_path / "library.py").write_text("A = 1")
    os.utime(file, (10**9, 10**9))
    before = baseline_cache.fingerprint(str(file))
    time.sleep(0.1)  # which is longer than a tick of any system's clock
    file.write_text("A = 2")
    os.utime(file, (10**9, 10**9))
    assert baseline_cache.fingerprint(str(file)) != before
    assert system.change_time_ns(file, file.stat()) / 1e9 == pytest.approx(time.time(), abs=600)


def test_the_commit_limit_is_explained():
    for error in (OSError("[WinError 1455] The paging file"), RuntimeError("error code: <1455>")):
        assert "np.memmap" in describe_error(error) and "commit limit" in runner.explain_error(
            error
        )
    assert describe_error(ValueError(1455)) == "ValueError: 1455"


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_only_buffers_are_mapped_copy_on_write(notebook):
    notebook.run("""
        from nbsafeloader.base.system.linux import Linux
        words, table = [str(n) * 9 for n in range(200_000)], np.ones(2**17)
        def private_bytes():
            table[0] = len(words)
            views = [each for each in Linux().maps() if "(deleted)" in each.path and each.access == 3]
            return sum(each.length for each in views)
        assert 2**20 <= in_worker(private_bytes) < 2**21
    """)


@pytest.mark.parametrize(
    "count", [pytest.param(4, marks=pytest.mark.slow), pytest.param(16, marks=pytest.mark.soak)]
)
@pytest.mark.skipif(sys.platform != "linux", reason="plays macOS on Linux")
def test_sixteen_workers_within_the_descriptors_of_macos(new_kernel, count):
    new_kernel(search_first=MACOS, NBSAFELOADER_WARM="reuse").run(f"""
        import resource, warnings
        from multiprocessing.connection import wait
        warnings.simplefilter("ignore")  # that there are more workers than cores
        assert resource.getrlimit(resource.RLIMIT_NOFILE) == (256, 256)
        in_place_of_the_rest = [os.open(os.devnull, os.O_RDONLY) for _ in range(8 * (16 - {count}))]
        rows = torch.rand(32, 50_000)
        for _ in range(2):
            running = iter(DataLoader(rows, num_workers={count}))
            assert not wait([(last := running._workers[-1]).sentinel], 0)
            assert torch.cat(list(running)).equal(rows) and wait([last.sentinel], 9)
            del running, last
    """)


@pytest.mark.no_torch
def test_shared_memory_is_found_after_the_user_has_frozen_the_collector(new_kernel):
    """Where the system lists no maps, they are looked for among the collector's objects."""
    new_kernel(search_first=MACOS if sys.platform == "linux" else "").run("""
        import gc, numpy as np
        counts = np.frombuffer(mp.RawArray("d", 4))
        gc.freeze()
        (child := mp.Process(target=counts.fill, args=[7])).start()
        child.join()
        assert counts.tolist() == [7] * 4
    """)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux reads links")
def test_open_files_are_listed_though_another_thread_closes_one(tmp_path, monkeypatch):
    def read_link(path, read=os.readlink):
        if path.endswith(f"/fd/{closing}"):
            os.close(closing)
        return read(path)

    with open(tmp_path / "kept", "w") as kept:
        closing = os.open(os.devnull, os.O_RDONLY)
        monkeypatch.setattr(os, "readlink", read_link)
        assert os.path.realpath(kept.name) in system.open_paths()
