"""What differs on Windows, macOS and Colab, as far as any system can show it."""

import shutil
import subprocess
import sys

import pytest
from kernel import MACOS, UNDER_WINE

from nbsafeloader.base.errors import describe
from nbsafeloader.processes.child import runner

# Jupyter's Stop on Windows: it sets a flag, and wakes no wait.
STOP = """
    import _thread, threading
    def stuck(*_):
        open("ready", "w").close()
        time.sleep(600)
    def press():
        eventually(lambda: os.path.exists("ready"))
        time.sleep(0.5)
        _thread.interrupt_main()
    threading.Thread(target=press, daemon=True).start()
"""
PINNING = """
    from unittest import mock
    accelerator = dict(is_available=lambda: True, current_device_index=lambda: 0, current_device=lambda: 0,
                       set_device_index=lambda index: None, current_accelerator=lambda: None)
    %config NBSafeLoader.exclude = "torch.accelerator, torch.cuda"
    mock.patch.multiple(getattr(torch, "accelerator", torch.cuda), create=True, **accelerator).start();
"""
EXECUTOR = """
    from concurrent.futures import ProcessPoolExecutor
    pool = ProcessPoolExecutor(1)
    try: {}
    finally: [process.kill() for process in mp.active_children()]
"""


@pytest.mark.parametrize(
    "wait",
    [
        "torch.multiprocessing.spawn(stuck)",
        "values(Calls(stuck), 1)",
        "process = mp.Process(target=stuck); process.start()\ntry: process.join()\nfinally: process.kill()",
        "with mp.Pool(1) as pool: pool.map(stuck, [0])",
        "with mp.Pool(1) as pool: list(pool.imap(stuck, [0]))",
        "with mp.Pool(1) as pool: pool.apply_async(stuck); pool.close(); pool.join()",
        EXECUTOR.format("pool.submit(stuck).result()"),
        EXECUTOR.format("pool.submit(stuck); pool.shutdown()"),
    ],
    ids=["mp.spawn", "loader", "join", "map", "imap", "Pool.join", "result", "shutdown"],
)
def test_a_wait_answers_a_stop_that_does_not_wake_it(notebook, wait):
    notebook.run(STOP)
    assert notebook.fail(wait).startswith("KeyboardInterrupt")


@pytest.mark.parametrize("body", ["list(pool.map(stuck, range(9)))", "pool.submit(stuck)"])
def test_a_stop_that_reaches_no_child_ends_the_block_of_an_executor(notebook, body):
    notebook.run(STOP)
    stopped = notebook.execute(f"""
        from concurrent.futures import ProcessPoolExecutor
        from unittest import mock
        with mock.patch.object(nbsafeloader.base.system.system, "stop_reaches_children", False):
            with ProcessPoolExecutor(2) as pool: {body}
    """)
    assert stopped.error.startswith("KeyboardInterrupt") and not stopped.printed
    assert not notebook.run("assert not mp.active_children(); time.sleep(0.5)")


def test_waits_still_time_out_and_tasks_still_raise(notebook):
    notebook.run("""
        import concurrent.futures as futures, pytest
        def late(_): raise mp.TimeoutError("the task's own")
        with mp.Pool(1) as pool:
            pytest.raises(mp.TimeoutError, next, pool.imap(late, [0])).match("own")
            pytest.raises(mp.TimeoutError, pool.imap(time.sleep, [99]).next, 0.3)
            pytest.raises(mp.TimeoutError, pool.apply_async(int).get, 0.3)
        with futures.ProcessPoolExecutor(1) as pool:
            pytest.raises(futures.TimeoutError, (slow := pool.submit(time.sleep, 1)).result, 0.3)
            assert slow.result() is None
        ranks = torch.multiprocessing.spawn(lambda _: time.sleep(1), join=False)
        assert not ranks.join(0.2) and ranks.join()
    """)


def test_with_a_pinning_thread_a_fault_gives_one_error(new_kernel):
    kernel = new_kernel()
    kernel.run(PINNING)
    died = kernel.execute("values(Calls(lambda _: os._exit(3)), 1, pin_memory=True, timeout=999)")
    assert "exit code 3" in died.error and not died.printed
    kernel.run(STOP)
    stopped = kernel.execute("values(Calls(stuck), 1, pin_memory=True, timeout=999)")
    assert stopped.error.startswith("KeyboardInterrupt") and not stopped.printed
    assert not kernel.run("time.sleep(0.5)")


def test_a_worker_whose_own_child_holds_its_pipe_is_seen_to_die(notebook):
    if sys.platform == "win32":
        pytest.skip("needs fork")
    error = notebook.fail("""
        def die(_):
            import ctypes
            if ctypes.PyDLL(None).fork() == 0:
                time.sleep(8)
            os._exit(3)
        values(Calls(die), 1)
    """)
    assert "exit code 3" in error


def test_the_default_device_keeps_its_name_and_starts_no_gpu(notebook):
    notebook.run("""
        def check(_rank):
            (mode,) = torch.overrides._get_current_function_mode_stack()
            assert str(mode.device) == "cuda" and not torch.cuda.is_initialized()
        with torch.device("cuda"):
            torch.multiprocessing.spawn(check)
        assert not torch.cuda.is_initialized()
    """)


@pytest.mark.parametrize("where", ["cell", "module", "before the extension"])
def test_a_library_finds_its_dll_as_it_did_in_the_notebook(new_kernel, tmp_path, where):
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
        build = ["gcc", "-shared", f"-Wl,-soname,{name}", "-o", folder / name, "-xc", "-"]
        subprocess.run(build, input=b"int answer;", check=True)
        made_loadable = f"ctypes.CDLL({str(folder / name)!r}); import slide_answers"
    kernel = new_kernel(search_first=tmp_path / "site-packages")
    kernel.write(
        "site-packages/slide_answers.py",
        f"import ctypes\nctypes.CDLL({name!r})\ndef read(): return 42",
    )
    source = f"import ctypes, os\n{made_loadable}\ndef read(): return slide_answers.read()"
    kernel.write("mydata.py", source)
    if where == "before the extension":
        source = f"%unload_ext nbsafeloader\n{source}\n%load_ext nbsafeloader"
    kernel.run("from mydata import read" if where == "module" else source)
    assert not kernel.run("assert in_worker(read) == 42")
    kernel.run("torch.multiprocessing.spawn(lambda _: in_worker(read))")


def test_ranks_can_meet_in_a_temp_folder_with_any_letters(notebook):
    notebook.run("""
        from nbsafeloader.base.system import system
        (folder := pathlib.Path("Zoë 一時").absolute()).mkdir()
        store = torch.distributed.FileStore(system.for_narrow_code(str(folder / "meeting")), 1)
        store.set("key", "value")
        assert store.get("key") == b"value" and os.listdir(folder) == ["meeting"]
    """)


def test_the_commit_limit_is_explained():
    for error in (OSError("[WinError 1455] The paging file"), RuntimeError("error code: <1455>")):
        assert "np.memmap" in describe(error) and "commit limit" in runner.explain(error)
    assert describe(ValueError(1455)) == "ValueError: 1455"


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


@pytest.mark.skipif(sys.platform != "linux", reason="plays macOS on Linux")
def test_sixteen_workers_within_the_descriptors_of_macos(new_kernel):
    new_kernel(search_first=MACOS, NBSAFELOADER_WARM="reuse").run("""
        import resource, warnings
        from multiprocessing.connection import wait
        warnings.simplefilter("ignore")  # that there are more workers than cores
        assert resource.getrlimit(resource.RLIMIT_NOFILE) == (256, 256)
        rows = torch.rand(32, 50_000)
        for _ in range(2):
            running = iter(DataLoader(rows, num_workers=16))
            assert not wait([(last := running._workers[-1]).sentinel], 0)
            assert torch.cat(list(running)).equal(rows) and wait([last.sentinel], 9)
            del running, last
    """)


@pytest.mark.skipif(UNDER_WINE, reason="takes minutes there")
@pytest.mark.parametrize("attached", ["never", "first", "after a start"])
def test_a_debugger_neither_gets_a_notice_nor_holds_up_a_start(new_kernel, attached):
    kernel, is_attached = new_kernel(), attached != "never"
    kernel.run("import debugpy, debugpy.server.api, pydevd, psutil")
    if attached == "after a start":
        kernel.run("in_worker(int); os.environ['OMP_NUM_THREADS'] = '1'  # which replaces the pool")
    if is_attached:
        kernel.ask_debugger("initialize", clientID="tests", adapterID="python", pathFormat="path")
        kernel.ask_debugger("attach")
    assert not kernel.run("""
        assert values(range(2)) == [0, 1]
        torch.multiprocessing.spawn(int)
        assert not [each for each in psutil.Process().children() if "pydevd" in str(each.cmdline())]
    """)
    if is_attached:
        kernel.ask_debugger("disconnect", terminateDebuggee=False)


@pytest.mark.skipif(UNDER_WINE, reason="takes minutes there")
def test_a_search_whose_jobs_have_loaders_and_jobs_that_need_no_torch(notebook):
    assert not notebook.run("""
        from joblib import Parallel, delayed
        from joblib.externals.loky import get_reusable_executor
        has_torch = eval("lambda: 'torch' in __import__('sys').modules", {})
        assert Parallel(2)([delayed(has_torch)()] * 2) == [False] * 2
        def job(gain):
            return [each.item() for each in DataLoader(range(2), num_workers=1, collate_fn=lambda rows: torch.tensor(rows) * gain)]
        assert Parallel(2)([delayed(job)(3)]) == [[0, 3]]
        get_reusable_executor().shutdown()
    """)
