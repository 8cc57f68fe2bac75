"""Children start beside a debugger."""

import pytest
from kernel import UNDER_WINE


@pytest.mark.parametrize(
    "one, more",
    [
        pytest.param(
            "in_child(int)",
            "(process := mp.Process(target=int)).start(); process.join(); assert process.exitcode == 0",
            marks=[pytest.mark.slow, pytest.mark.no_torch],
            id="pools",
        ),
        pytest.param(
            "in_worker(int)",
            "assert values(range(2)) == [0, 1]; torch.multiprocessing.spawn(int)",
            marks=pytest.mark.soak,
            id="workers",
        ),
    ],
)
@pytest.mark.skipif(UNDER_WINE, reason="takes minutes there")
@pytest.mark.parametrize("attached", ["never", "first", "after a start"])
def test_a_debugger_neither_gets_a_notice_nor_holds_up_a_start(new_kernel, attached, one, more):
    kernel, is_attached = new_kernel(), attached != "never"
    kernel.run("import debugpy, debugpy.server.api, pydevd, psutil")
    if attached == "after a start":
        kernel.run(f"{one}; os.environ['OMP_NUM_THREADS'] = '1'  # which replaces the pool")
    if is_attached:
        kernel.ask_debugger("initialize", clientID="tests", adapterID="python", pathFormat="path")
        kernel.ask_debugger("attach")
    assert not kernel.run(f"""
        assert {one} == 0
        {more}
        assert not [each for each in psutil.Process().children() if "pydevd" in str(each.cmdline())]
    """)
    if is_attached:
        kernel.ask_debugger("disconnect", terminateDebuggee=False)
