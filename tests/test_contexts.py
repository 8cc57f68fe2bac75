"""get_context() needs no install(), and leaves no patch."""

import sys

import pytest

import nbsafeloader

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs fork")


@pytest.mark.parametrize("backend", ["multiprocessing", "multiprocess"])
def test_a_context_needs_no_install_and_leaves_no_patch(new_kernel, backend):
    new_kernel(extension=False, prelude=False).run(f"""
        import nbsafeloader, {backend}.reduction as reduction
        stock, STEP = vars(reduction.ForkingPickler)["dumps"], 4
        with nbsafeloader.get_context(backend={backend!r}).Pool(1) as pool:
            assert pool.map(lambda n: n + STEP, [1, 2]) == [5, 6]
        pool.join()
        assert vars(reduction.ForkingPickler)["dumps"] is stock
    """)


def test_another_librarys_start_method_is_left_alone(new_kernel):
    new_kernel(prelude=False, extension=False).run("""
        import joblib.externals.loky  # it adds a start method
        %load_ext nbsafeloader
        import nbsafeloader, pytest
        with pytest.raises(ValueError, match="must be one of"):
            nbsafeloader.get_context("loky")
        with nbsafeloader.get_context().Pool(1) as pool:
            assert pool.apply(lambda: 7) == 7
    """)


def test_bad_settings_and_contexts(monkeypatch):
    with pytest.raises(ValueError, match="'thread', but must be one of"):
        nbsafeloader.get_context("thread")
    with pytest.raises(ValueError, match="'loky', but must be one of"):
        nbsafeloader.get_context(backend="loky")
    monkeypatch.setenv("NBSAFELOADER_WARM", "hot")
    with pytest.raises(ValueError, match=r"NBSAFELOADER_WARM is 'hot'.*reuse"):
        nbsafeloader.install()


@posix
def test_tasks_are_sent_whole_while_a_contexts_only_worker_is_replaced(new_kernel):
    new_kernel(prelude=False, extension=False, method="fork").run("""
        import multiprocessing.reduction as reduction, nbsafeloader
        stock = vars(reduction.ForkingPickler)["dumps"]
        with nbsafeloader.get_context().Pool(1, maxtasksperchild=1) as pool:
            for n in range(4):
                worker = pool._pool[0] if pool._pool else None
                assert pool.apply_async(lambda: n).get(200) == n
                worker and worker._popen.wait()
        pool.join()
        del pool
        __import__("gc").collect()
        assert __import__("plainkit").eventually(lambda: vars(reduction.ForkingPickler)["dumps"] is stock)
    """)
