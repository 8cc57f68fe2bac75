"""on_child_start."""

import pytest


@pytest.mark.no_torch
def test_start_hooks_are_replaced_and_their_errors_fail_the_start(new_kernel):
    kernel = new_kernel()
    kernel.run("ran = []")
    for _ in range(2):
        kernel.run("for n in range(2): nbsafeloader.on_child_start(lambda n=n: ran.append(n))")
    for version in ("old", "new"):
        kernel.run(f"@nbsafeloader.on_child_start\ndef set_up(): ran.append({version!r})")
    kernel.run("assert in_child(lambda: ran) == [0, 1, 'new'] and not ran")
    assert "takes no arguments" in kernel.fail("nbsafeloader.on_child_start(lambda worker: 0)")
    kernel.run("@nbsafeloader.on_child_start\ndef set_up(): return 1 / 0")
    error = kernel.fail("with mp.Pool(1) as pool: pool.apply(int)")
    assert "on_child_start" in error and "return 1 / 0" in error and "ZeroDivisionError" in error


def test_a_start_hook_that_raises_fails_a_loader(notebook):
    error = notebook.fail("""
        @nbsafeloader.on_child_start
        def set_up(): return 1 / 0
        try:
            in_worker(int)
        finally:
            sys.modules["nbsafeloader.pickling.job_state"].current().start_hooks = []
    """)
    assert "on_child_start" in error and "return 1 / 0" in error
